"""Erases the saved answers that may quote purged documents."""

from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.storage.erasure import PurgeTarget, delete_matching_objects, find_json_values
from corpuscle.storage.object_store import ObjectStore


def erase_saved_answers(store: ObjectStore, target: PurgeTarget) -> int:
    """Delete the answers that mention `target` or have `Sources.anywhere` set, and return their count."""

    def is_affected(key: str, data: bytes) -> bool:
        # Not validated as a `SavedAnswer`, so that an answer in another release's schema is erased too.
        text = data.decode(errors="replace")
        return target.is_mentioned_in(text) or any(find_json_values(text, "anywhere"))

    keys = (stored.key for stored in store.list_objects(f"{ObjectPrefix.ANSWERS}/"))
    return delete_matching_objects(store, keys, is_affected)
