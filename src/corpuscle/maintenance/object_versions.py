"""Erases the old versions that a versioned bucket retains of deleted objects, since they may contain purged text."""

import logging
from collections import Counter

from corpuscle.maintenance import garbage_collection
from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.object_keys import ObjectPrefix, PurgePolicy, find_prefixes
from corpuscle.storage import snapshots
from corpuscle.storage.object_store import ObjectStore, ObjectVersion
from corpuscle.utils.formatting import format_count

_logger = logging.getLogger(__name__)

_ERASED_PREFIXES = find_prefixes(*(policy for policy in PurgePolicy if policy != PurgePolicy.RETAIN))


def erase_old_versions(store: ObjectStore) -> int:
    """Delete the noncurrent versions and delete markers of objects that can contain text, and return their number.

    Objects that a snapshot refers to contain no purged text. Their versions are retained, as one may be
    the only intact copy.

    Raises:
        UnavailableError: Some versions remain, as under Object Lock or without s3:DeleteObjectVersion.
    """
    old_versions = store.list_old_versions([f"{name}/" for name in _ERASED_PREFIXES])
    if not (versions := [version for version in old_versions if _is_erasable(version)]):
        return 0
    history = snapshots.load_history(store, snapshots.load_snapshot(store))
    needed_keys = garbage_collection.find_needed_keys(store, history, [version.key for version in versions])
    versions = [version for version in versions if version.key not in needed_keys]
    remaining = store.delete_versions([version for version in versions if not version.is_delete_marker])
    # Deleting the marker above a version that remains would make that version current again.
    remaining_keys = {version.key for version in remaining}
    markers = [version for version in versions if version.is_delete_marker and version.key not in remaining_keys]
    remaining |= store.delete_versions(markers)
    if remaining:
        raise UnavailableError(_describe_remaining(store, remaining))
    _logger.info("erased old object versions: count=%d", len(versions))
    return len(versions)


def _is_erasable(version: ObjectVersion) -> bool:
    prefix = version.key.partition("/")[0]
    if prefix in garbage_collection.COLLECTED_PREFIXES and not garbage_collection.GENERATED_KEY.fullmatch(version.key):
        return False  # a user's own file
    # With versioning suspended, a new object takes over the id "null" of the marker at its key, so deleting that id
    # could delete a concurrent write. Such a marker is empty, and stays if its key can be written again.
    has_random_key = prefix in garbage_collection.COLLECTED_PREFIXES and prefix != ObjectPrefix.ORIGINALS
    return has_random_key or not (version.is_delete_marker and version.version_id == "null")


def _describe_remaining(store: ObjectStore, remaining: dict[ObjectVersion, str]) -> str:
    counts_by_prefix = Counter(version.key.partition("/")[0] for version in remaining)
    breakdown = ", ".join(f"{version_count} in {prefix}/" for prefix, version_count in sorted(counts_by_prefix.items()))
    example, error = next(iter(remaining.items()))
    return (
        f"the purge is incomplete: {store.uri} keeps {format_count(len(remaining), 'old object version')} "
        f"that may contain the text ({breakdown}), such as "
        f"{example.key} version {example.version_id} ({error}); grant s3:DeleteObjectVersion or end the Object Lock, "
        "and run the same purge again"
    )
