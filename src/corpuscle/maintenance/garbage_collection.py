"""Deletes the objects that no readable snapshot and no open run needs."""

import logging
import re
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import polars as pl

from corpuscle.schemas.object_keys import (
    ObjectPrefix,
    PurgePolicy,
    find_prefixes,
)
from corpuscle.schemas.snapshot import Snapshot
from corpuscle.sources.upload_source import UPLOADED_ID
from corpuscle.storage import snapshots
from corpuscle.storage.checkpoints import RUN_KEY, delete_runs
from corpuscle.storage.object_store import ObjectStore, StoredObject

_logger = logging.getLogger(__name__)

ABANDONED_RUN_AGE = timedelta(days=7)
COLLECTED_PREFIXES = find_prefixes(PurgePolicy.COLLECT_GARBAGE)
GENERATED_KEY = re.compile(r"\w+/(?:[0-9a-f]{32}){1,2}(?:\.[\w.]+)?")  # a user's own file is never garbage


def classify_runs(store: ObjectStore) -> tuple[datetime | None, list[StoredObject]]:
    """Return the oldest open run's start time, by the store's clock, and the objects of runs that cannot commit."""
    topics = defaultdict[tuple[int, str], list[StoredObject]](list)
    for stored in store.list_objects(f"{ObjectPrefix.RUNS}/"):
        if match := RUN_KEY.fullmatch(stored.key):
            topics[int(match["purges"]), match["topic"]].append(stored)
    purge_count = snapshots.load_snapshot(store).purges
    start_times = []
    dead_objects: list[StoredObject] = []
    for (run_purge_count, _), objects in topics.items():
        modified_times = [stored.modified for stored in objects]
        if run_purge_count < purge_count or datetime.now(UTC) - max(modified_times) > ABANDONED_RUN_AGE:
            dead_objects += objects
        else:
            start_times.append(min(modified_times))
    return min(start_times, default=None), dead_objects


def delete_unreferenced_objects(
    store: ObjectStore, dry_run_change: snapshots.SnapshotUpdate | None = None
) -> list[StoredObject]:
    """Delete and return the unreferenced objects.

    With `dry_run_change`, delete nothing, and return the objects that would be unreferenced after that change.
    """
    # List objects, then runs, then snapshots, so that the writer of each listed object is open or has committed.
    objects = [
        stored
        for prefix in COLLECTED_PREFIXES
        for stored in store.list_objects(f"{prefix}/")
        if GENERATED_KEY.fullmatch(stored.key)
    ]
    open_since, dead_run_objects = classify_runs(store)
    history = snapshots.load_history(store, snapshots.load_snapshot(store).model_copy(update=dry_run_change))
    needed_keys = find_needed_keys(store, history, [stored.key for stored in objects])
    garbage = [
        stored
        for stored in objects
        if stored.key not in needed_keys and (open_since is None or stored.modified < open_since)
    ]
    if dry_run_change is None:
        delete_runs(store, [stored.key for stored in dead_run_objects])
        store.delete_objects([stored.key for stored in garbage])
        _logger.info("deleted unreferenced objects: data=%d checkpoints=%d", len(garbage), len(dead_run_objects))
    return [*dead_run_objects, *garbage]


def find_expired_answers(store: ObjectStore, cutoff: datetime) -> list[StoredObject]:
    """Return the saved answers that were written before `cutoff`."""
    answers = store.list_objects(f"{ObjectPrefix.ANSWERS}/")
    return [stored for stored in answers if stored.modified < cutoff and stored.key.endswith(".json")]


def find_needed_keys(store: ObjectStore, history: list[Snapshot], keys: list[str]) -> set[str]:
    """Return those of `keys` that a snapshot in `history` refers to."""
    needed_keys = {ref.key for snapshot in history for ref in snapshot.list_objects()}.intersection(keys)
    return needed_keys | _find_needed_originals(
        store, history, [key for key in keys if key.startswith(f"{ObjectPrefix.ORIGINALS}/")]
    )


def _find_needed_originals(store: ObjectStore, history: list[Snapshot], keys: list[str]) -> set[str]:
    tables = list({ref for snapshot in history for ref in snapshot.list_file_tables()}) if keys else []
    stored_keys = pl.Series(keys, dtype=pl.String).implode()
    needed_keys: set[str] = set()
    for files in store.iter_tables(tables, ["content_id", "version"]):
        referenced_keys = f"{ObjectPrefix.ORIGINALS}/" + pl.concat(
            [files["content_id"], files.select(UPLOADED_ID).to_series()]
        )
        needed_keys.update(referenced_keys.filter(referenced_keys.is_in(stored_keys)))
    return needed_keys
