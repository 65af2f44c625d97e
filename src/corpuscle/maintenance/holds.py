"""Legal holds: files at or below a held path are protected from purge and gc, and their originals are stored."""

import hashlib
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Any

import polars as pl

from corpuscle.access.audit_log import ChangeEvent
from corpuscle.ingest.change_detection import IS_OBJECT, is_within_any
from corpuscle.ingest.snapshot_tables import list_file_tables, read_matching_files
from corpuscle.maintenance.results import CommitReport, HoldReport
from corpuscle.schemas.errors import CorpuscleError, NotFoundError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.snapshot import Hold, ObjectRef, Snapshot
from corpuscle.schemas.status import UnreadableError
from corpuscle.schemas.tables import compact_strings
from corpuscle.sources.base import SourceReader
from corpuscle.sources.registry import open_source
from corpuscle.storage import snapshots
from corpuscle.storage.object_store import ObjectStore
from corpuscle.utils.paths import is_within, normalize_path

_logger = logging.getLogger(__name__)

_MAX_CONCURRENT_FETCHES = 8
_VERSION_SCHEMA = pl.Schema({"path": pl.String(), "content_id": pl.String()})


def add_hold(store: ObjectStore, raw_path: str, reason: str) -> HoldReport:
    """Place a legal hold on `raw_path`, and store the originals of the files below it."""
    path = normalize_path(raw_path)

    def build_update(latest: Snapshot) -> snapshots.SnapshotUpdate:
        # Without this check, a mistyped path would silently protect nothing.
        tables = reversed(list_file_tables(snapshots.load_history(store, latest)))
        if not any(store.read_table(ref, ["path"]).filter(is_within_any([path])).height for ref in tables):
            raise NotFoundError(f"no snapshot has anything at {path}; `ls` shows what is there")
        previous_hold = latest.holds.get(path) or Hold(reason="", created=datetime.now(UTC))
        return {
            "holds": {**latest.holds, path: Hold(reason=reason or previous_hold.reason, created=previous_hold.created)}
        }

    snapshot = snapshots.commit_update(store, f"hold {path}", build_update, ChangeEvent(None, "hold", [path]))
    stored_count, missing_paths = store_held_originals(store, snapshot, [path])
    return HoldReport(snapshot=snapshot.number, path=path, originals=stored_count, missing=missing_paths)


def release_hold(store: ObjectStore, raw_path: str) -> CommitReport:
    """Remove the legal hold on `raw_path`."""
    path = normalize_path(raw_path)

    def build_update(latest: Snapshot) -> snapshots.SnapshotUpdate:
        if path not in latest.holds:
            raise NotFoundError(f"there is no hold on {path}; `corpuscle hold` lists them")
        return {"holds": {held_path: entry for held_path, entry in latest.holds.items() if held_path != path}}

    snapshot = snapshots.commit_update(store, f"release {path}", build_update, ChangeEvent(None, "release", [path]))
    return CommitReport(snapshot=snapshot.number, summary=f"released {path}")


def store_held_originals(store: ObjectStore, snapshot: Snapshot, paths: Sequence[str]) -> tuple[int, list[str]]:
    """Copy the files below `paths` that are not yet in `originals/`.

    Return the number of files copied, and the paths that could not be fetched or have changed.
    """
    if not paths:
        return 0, []
    stored_ids = [
        stored.key.removeprefix(f"{ObjectPrefix.ORIGINALS}/")
        for stored in store.list_objects(f"{ObjectPrefix.ORIGINALS}/")
    ]
    # A hold on a member also stores its container.
    containers = [path[:end] for path in paths for end, character in enumerate(path) if end and character == "/"]
    needs_copy = (
        IS_OBJECT & (is_within_any(paths) | pl.col("path").is_in(containers)) & ~pl.col("content_id").is_in(stored_ids)
    )
    stored_count = 0
    missing_paths: list[str] = []
    for mount, source in snapshot.sources.items():
        if not any(is_within(path, mount) or is_within(mount, path) for path in paths):
            continue
        copy_original = partial(_copy_original, store, open_source(source.uri, mount, source.options, store))
        files = read_matching_files(store, source.files, needs_copy).unique("content_id", maintain_order=True)
        with ThreadPoolExecutor(_MAX_CONCURRENT_FETCHES) as pool:
            is_copied = pl.Series(list(pool.map(copy_original, files.iter_rows(named=True))), dtype=pl.Boolean)
        stored_count += int(is_copied.sum())
        missing_paths += files["path"].filter(~is_copied).to_list()
    return stored_count, missing_paths


def _copy_original(store: ObjectStore, source: SourceReader, file: dict[str, Any]) -> bool:
    try:
        data = source.fetch_file(file["path"], file["key"], file["version"])
    except (UnreadableError, CorpuscleError) as error:
        _logger.info("cannot fetch the original of %s: %s", file["path"], type(error).__name__)
        return False
    if is_unchanged := hashlib.sha256(data).hexdigest() == file["content_id"]:
        store.create_object(f"{ObjectPrefix.ORIGINALS}/{file['content_id']}", data)
    return bool(is_unchanged)


def find_held_snapshots(store: ObjectStore, retained: Sequence[Snapshot], expiring: Sequence[Snapshot]) -> list[int]:
    """Return the numbers of the `expiring` snapshots that are needed to read every version of every held file."""
    paths = list(retained[-1].holds)
    held_numbers = []
    if not paths:
        return []

    def read_held_versions(tables: Sequence[ObjectRef]) -> pl.DataFrame:
        distinct_versions = _VERSION_SCHEMA.to_frame()
        for table in store.iter_tables(tables, _VERSION_SCHEMA.names()):
            # Most rows recur in every snapshot's table, so deduplicate after each table.
            held_rows = table.filter(is_within_any(paths)).fill_null("")
            distinct_versions = pl.concat(
                [
                    distinct_versions,
                    compact_strings(held_rows.join(distinct_versions, on=_VERSION_SCHEMA.names(), how="anti")),
                ]
            )
        return distinct_versions

    visited_tables = set(list_file_tables(retained))
    covered_versions = read_held_versions(list(visited_tables))
    for snapshot in reversed(expiring):
        tables = [ref for ref in snapshot.list_file_tables() if ref not in visited_tables]
        visited_tables.update(tables)
        if (
            uncovered_versions := read_held_versions(tables).join(
                covered_versions, on=["path", "content_id"], how="anti"
            )
        ).height:
            held_numbers.append(snapshot.number)
            covered_versions = pl.concat([covered_versions, uncovered_versions])
    return sorted(held_numbers)
