"""Moves and deletes uploads. One snapshot commits the files, their shares and the audit event, even across mounts.

Content has no path, so only rows change: nothing is parsed, and every file keeps its id, and with it its tags.
"""

import logging
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import polars as pl

from corpuscle.access import directory_store
from corpuscle.access.audit_log import ChangeEvent
from corpuscle.access.directory import Relocation
from corpuscle.ingest.change_detection import IS_OBJECT, choose_mount, is_within_any, plan_changes
from corpuscle.ingest.file_tables import write_file_tables
from corpuscle.ingest.snapshot_tables import read_matching_files
from corpuscle.schemas.errors import BadRequestError, ConflictError
from corpuscle.schemas.snapshot import Snapshot, SourceRecord
from corpuscle.schemas.tables import FILES, LISTING
from corpuscle.sources.base import SourceListing
from corpuscle.sources.upload_source import UPLOADS_SCHEME, UploadVersion, read_uploaded_files
from corpuscle.storage import snapshots
from corpuscle.storage.checkpoints import CommitConflictError, RunCheckpoints, retry_on_conflict
from corpuscle.storage.object_store import ObjectStore
from corpuscle.storage.outbox import log_failure
from corpuscle.utils.paths import get_parent_path
from corpuscle.workspace.retired_versions import read_last_versions, retire_versions
from corpuscle.workspace.uploads import (
    find_stamp,
    lock_mounts,
    require_unused_path,
    require_version,
    resolve_upload_mount,
)

_logger = logging.getLogger(__name__)


class RelocationResult(NamedTuple):
    """The outcome of a committed move or delete."""

    snapshot: Snapshot
    file_count: int
    version: int | None  # the new version, if one file was moved


def relocate_uploads(store: ObjectStore, relocation: Relocation, author: str, version: int | None) -> RelocationResult:
    """Commit `relocation`. If `version` is given, its path must be a file at that version."""
    base = snapshots.load_snapshot(store)
    with lock_mounts(store, *(resolve_upload_mount(base, path) for path in (relocation.path, relocation.to) if path)):
        result = retry_on_conflict(store, lambda: _attempt_relocation(store, relocation, author, version))
    _logger.info("relocated %d files in snapshot %d", result.file_count, result.snapshot.number)
    with log_failure("store the relocated shares, which readers will apply from the outbox"):
        directory_store.deliver_relocations(store)
    return result


def _attempt_relocation(
    store: ObjectStore, relocation: Relocation, author: str, version: int | None
) -> RelocationResult:
    path = relocation.path
    to = relocation.to
    base = snapshots.load_snapshot(store)
    old_mount = resolve_upload_mount(base, path)
    new_mount = resolve_upload_mount(base, to) if to else old_mount
    old_source = base.sources.get(old_mount)
    old_rows = read_matching_files(store, old_source.files, is_within_any([path])) if old_source else FILES.to_frame()
    old_files = old_rows.filter(IS_OBJECT)
    if version is not None:
        require_version(path, find_stamp(old_files, path), version)
    if old_source is None or old_files.is_empty():
        raise ConflictError(f"{path} was moved or deleted by another request; list its folder again")
    listings = {
        mount: read_uploaded_files(store, base, mount).select(LISTING.names()) for mount in {old_mount, new_mount}
    }
    listings[old_mount] = listings[old_mount].filter(~is_within_any([path]))
    new_rows = FILES.to_frame()
    if to:
        require_unused_path(listings[new_mount], to)
        new_rows = _rename_rows(store, base, old_rows, path, to, author)
        listings[new_mount] = pl.concat([listings[new_mount], new_rows.filter(IS_OBJECT).select(LISTING.names())])
    action = "move" if to else "delete"

    with RunCheckpoints(store, base, action, path) as run:  # gc retains an open run's objects
        sources = {}
        for mount, listing in listings.items():
            source = base.sources.get(mount) or SourceRecord(uri=UPLOADS_SCHEME + mount, parser=old_source.parser)
            sources[mount] = _rewrite_source(store, source, listing, new_rows.filter(is_within_any([mount])))
            if source.parser != old_source.parser:  # the next refresh rechecks the moved files' parser config
                sources[mount] = sources[mount].model_copy(update={"parser": ""})
        retired_versions = retire_versions(store, base, old_mount, old_files)

        def build_change(latest: Snapshot | None) -> snapshots.SnapshotUpdate:
            run.check_conflicts(latest)
            if latest is None or any(latest.sources.get(mount) != base.sources.get(mount) for mount in sources):
                raise CommitConflictError
            choose_mount(UPLOADS_SCHEME + new_mount, new_mount, latest)
            return {
                "sources": dict(sorted({**latest.sources, **sources}.items())),
                "retired_versions": {**latest.retired_versions, old_mount: retired_versions},
                "last_relocation": latest.number + 1,
            }

        event = ChangeEvent(author, action, [path, to] if to else [path], {"files": old_files.height})
        stage = partial(directory_store.stage_relocation, store, relocation)
        snapshot = snapshots.commit_snapshot(store, f"{action} in {new_mount}, by {author}", build_change, event, stage)
    stamp = find_stamp(new_rows, to) if to else None
    return RelocationResult(snapshot, old_files.height, stamp.number if stamp else None)


def _rename_rows(
    store: ObjectStore, base: Snapshot, rows: pl.DataFrame, path: str, to: str, author: str
) -> pl.DataFrame:
    """Return `rows` below `to`, each at a version that neither the file nor its new path has had."""
    rows = rows.with_columns(
        (to + pl.col(name).str.strip_prefix(path)).alias(name) for name in ("path", "parent", "root")
    )
    files = rows.filter(IS_OBJECT)
    for new_path in files["path"]:
        if resolve_upload_mount(base, new_path) == new_path:
            raise BadRequestError(
                f"a file must be inside a folder; it cannot be directly in {get_parent_path(new_path)}"
            )
    now = datetime.now(UTC)
    last_versions = read_last_versions(store, base, resolve_upload_mount(base, to), files["path"])
    stamps = [
        str(UploadVersion(stamp.sha256, max(stamp.number, last_version) + 1, "move", base.number, now, author))
        for stamp, last_version in zip(map(UploadVersion.from_string, files["version"]), last_versions, strict=True)
    ]
    new_version = pl.coalesce("root", "path").replace_strict(files["path"], stamps, return_dtype=pl.String)
    return rows.with_columns(version=new_version).filter(~is_within_any(base.tombstones))


def _rewrite_source(
    store: ObjectStore, source: SourceRecord, listing: pl.DataFrame, new_rows: pl.DataFrame
) -> SourceRecord:
    """Return `source` with only the files of `listing`. `new_rows` has the rows of those that it lacks."""
    # Files that are listed as archived keep their rows, even if they failed to parse.
    source_listing = SourceListing(listing.sort("path").with_columns(archived=True), excluded_count=0)
    tables = write_file_tables(store, plan_changes(store, source.files, source_listing, None), new_rows)[0]
    return source.model_copy(update={"files": tuple(tables)})
