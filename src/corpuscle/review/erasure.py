"""Erases the scan and batch results that may quote purged documents."""

from collections.abc import Iterable

import polars as pl

from corpuscle.review.response_cache import ENTRY_SCHEMA
from corpuscle.schemas.object_keys import JOB_RESULTS_PREFIX, STANDING_QUESTIONS_PREFIX, ObjectPrefix
from corpuscle.storage.erasure import PurgeTarget, delete_matching_objects, find_json_values
from corpuscle.storage.object_store import ObjectStore

# A key among a result's dependencies. It means that SQL or a scan ran, so the result may depend on any document.
WHOLE_SCOPE = "*"


def erase_cached_responses(store: ObjectStore, target: PurgeTarget) -> int:
    """Erase the cached verdicts and answers that depend on `target`, and return the count of deleted objects."""
    other_prefixes = (f"{STANDING_QUESTIONS_PREFIX}/", f"{JOB_RESULTS_PREFIX}/")
    keys = (stored_object.key for stored_object in store.list_objects(f"{ObjectPrefix.REVIEWS}/"))
    return _erase_results(store, target, (key for key in keys if not key.startswith(other_prefixes)))


def erase_standing_questions(store: ObjectStore, target: PurgeTarget) -> int:
    """Erase the definitions and outcomes that depend on `target`, and return the count of deleted objects."""
    return _erase_results(
        store, target, (stored_object.key for stored_object in store.list_objects(f"{STANDING_QUESTIONS_PREFIX}/"))
    )


def erase_job_results(store: ObjectStore, target: PurgeTarget) -> int:
    """Delete every job result, because its encoded table may quote any document, and return their count."""
    keys = [stored_object.key for stored_object in store.list_objects(f"{JOB_RESULTS_PREFIX}/")]
    store.delete_objects(keys)
    return len(keys)


def _erase_results(store: ObjectStore, target: PurgeTarget, keys: Iterable[str]) -> int:
    def depends_on_target(text: str) -> bool:
        return target.is_mentioned_in(text) or bool(find_json_values(text, WHOLE_SCOPE))

    def prepare_deletion(key: str, data: bytes) -> bool:
        """Return whether `key` must be deleted, after copying its unaffected entries to a new table."""
        if not key.endswith(".parquet"):
            return depends_on_target(data.decode(errors="replace"))
        table = pl.read_parquet(data)
        is_retained = [not any(depends_on_target(str(cell)) for cell in row) for row in table.iter_rows()]
        retained_rows = table.filter(pl.Series(is_retained, dtype=pl.Boolean))
        # Entries are independent, and the next run resumes from and compares with those that remain.
        if 0 < retained_rows.height < table.height and table.columns == ENTRY_SCHEMA.names():
            store.add_table(key.rpartition("/")[0], retained_rows)
        return retained_rows.height < table.height

    return delete_matching_objects(store, keys, prepare_deletion)
