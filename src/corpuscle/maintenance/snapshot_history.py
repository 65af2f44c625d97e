"""Lists, compares, restores and expires snapshots."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import polars as pl

from corpuscle.access import directory_store
from corpuscle.access.audit_log import ChangeEvent
from corpuscle.access.directory import Relocation
from corpuscle.access.permissions import OPERATOR, Access
from corpuscle.discovery.privilege import retention
from corpuscle.ingest.change_detection import choose_mount, is_within_any
from corpuscle.ingest.snapshot_tables import read_content_ids, read_referenced_ids
from corpuscle.maintenance import garbage_collection
from corpuscle.maintenance.holds import find_held_snapshots
from corpuscle.maintenance.results import CommitReport, DiffEntry, DiffListing, GcReport, SnapshotEntry
from corpuscle.query.tools.pagination import PageWindow
from corpuscle.schemas.errors import BadRequestError, NotFoundError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.results import Listing
from corpuscle.schemas.snapshot import Snapshot, SourceRecord
from corpuscle.storage import snapshots
from corpuscle.storage.checkpoints import CommitConflictError
from corpuscle.storage.object_store import ObjectStore
from corpuscle.storage.outbox import log_failure
from corpuscle.storage.snapshot_diff import diff_file_tables
from corpuscle.utils.formatting import format_count
from corpuscle.utils.paths import is_within, normalize_path

_logger = logging.getLogger(__name__)


def list_snapshots(
    store: ObjectStore, limit: int, cursor: str | None, all: bool, access: Access = OPERATOR
) -> Listing[SnapshotEntry]:
    """Return one page of the readable snapshots, newest first."""
    latest = snapshots.load_snapshot(store)
    numbers = latest.list_readable_numbers()[::-1]
    window = PageWindow(len(numbers), limit, cursor, all)

    def build_entry(snapshot: Snapshot) -> SnapshotEntry:
        if not access.admin:  # the other fields reveal other users' paths and file counts
            return SnapshotEntry(snapshot=snapshot.number, created=snapshot.created)
        return SnapshotEntry(
            snapshot=snapshot.number,
            created=snapshot.created,
            operation=snapshot.operation,
            segments=len(snapshot.segments),
            bytes=sum(ref.size for ref in snapshot.list_objects()),
            embedder=snapshot.embedder.model,
        )

    items = list(map(build_entry, snapshots.load_history(store, latest, numbers[window.slice])))
    return Listing[SnapshotEntry](items=items, total=len(numbers), next=window.next)


def diff_snapshots(
    store: ObjectStore,
    first: int,
    second: int | None,
    limit: int,
    cursor: str | None,
    all: bool,
    access: Access = OPERATOR,
) -> DiffListing:
    """Return one page of the paths that differ between snapshots `first` and `second`.

    A file moved from a path that `access` cannot see is reported as added, and one moved to such a path as removed.
    """
    first_tables, second_tables = (
        set(snapshots.load_snapshot(store, number).list_file_tables()) for number in (first, second)
    )
    is_visible = pl.lit(True) if access.is_unrestricted else is_within_any(access.roots)
    changes = diff_file_tables(store, first_tables, second_tables, ("content_id", "status"), is_visible)
    rows_by_kind = {
        "changed": changes.changed,
        "added": changes.added,
        "removed": changes.removed,
        "renamed": changes.renamed,
    }
    rows = pl.concat([rows.with_columns(change=pl.lit(kind)) for kind, rows in rows_by_kind.items()], how="diagonal")
    window = PageWindow(rows.height, limit, cursor, all)
    return DiffListing(
        items=[DiffEntry(**row) for row in rows.sort("path")[window.slice].iter_rows(named=True)],
        total=rows.height,
        next=window.next,
        **{kind: rows.height for kind, rows in rows_by_kind.items()},
    )


def _commit_source_change(
    store: ObjectStore, operation: str, build_update: Callable[[Snapshot], snapshots.SnapshotUpdate], event: ChangeEvent
) -> tuple[Snapshot, str]:
    """Commit `build_update`, and revoke the shares within each mount that it removes, in the same commit.

    A share of a vacated path would expose the next source mounted there. Return the snapshot and a summary suffix.
    """
    removed_mounts: list[str] = []
    shares = directory_store.load_directory(store).shares

    def build_update_with_relocation(latest: Snapshot) -> snapshots.SnapshotUpdate:
        update = build_update(latest)
        removed_mounts[:] = latest.sources.keys() - update["sources"].keys()
        if removed_mounts:
            update["last_relocation"] = latest.number + 1
        return update

    def stage_relocations(snapshot_key: str, snapshot_data: bytes) -> None:
        for mount in removed_mounts:
            relocation = Relocation(path=mount, to=None, keeps_folder_records=True)
            directory_store.stage_relocation(store, relocation, snapshot_key, snapshot_data)

    snapshot = snapshots.commit_snapshot(
        store,
        operation,
        lambda latest: build_update_with_relocation(latest or snapshots.load_snapshot(store)),
        event,
        stage_relocations,
    )
    with log_failure("store the revoked shares, which readers will apply from the outbox"):
        directory_store.deliver_relocations(store)
    revoked_count = sum(
        len(grants) for path, grants in shares.items() if any(is_within(path, mount) for mount in removed_mounts)
    )
    return snapshot, f"; revoked {format_count(revoked_count, 'share')}" if revoked_count else ""


def _retain_exclusions(source: SourceRecord, latest: SourceRecord | None) -> SourceRecord:
    """Return `source` with globs under which a refresh reads no file that the globs of `latest` omit."""
    if latest is None or latest.uri != source.uri:
        return source
    shared_includes = tuple(glob for glob in source.options.include if glob in latest.options.include)
    globs = {
        "include": shared_includes or latest.options.include or source.options.include,
        "exclude": tuple(dict.fromkeys((*source.options.exclude, *latest.options.exclude))),
    }
    return source.model_copy(update={"options": source.options.model_copy(update=globs)})


def restore_snapshot(store: ObjectStore, number: int) -> CommitReport:
    """Commit the sources and segments of snapshot `number` as a new snapshot, so that a rollback can be undone.

    Holds, purges, uploads and notes are not rolled back, nor are globs that omit files.
    """
    target = snapshots.load_snapshot(store, number)

    def build_update(latest: Snapshot) -> snapshots.SnapshotUpdate:
        nonlocal target
        target = snapshots.load_snapshot(store, number)  # a concurrent purge or gc can change it
        uploads = {mount: source for mount, source in latest.sources.items() if source.is_uploads}
        sources = {
            mount: _retain_exclusions(source, latest.sources.get(mount))
            for mount, source in target.sources.items()
            if not source.is_uploads
        }
        for mount, source in sources.items():
            choose_mount(source.uri, mount, latest.model_copy(update={"sources": uploads}))
        missing_ids = read_referenced_ids(store, [ref for source in uploads.values() for ref in source.files])
        if len(missing_ids):
            missing_ids = missing_ids.filter(~missing_ids.is_in(read_content_ids(store, target.segments).implode()))
        upload_segments = [
            segment
            for segment in latest.segments
            if len(missing_ids) and read_content_ids(store, [segment]).is_in(missing_ids.implode()).any()
        ]
        if upload_segments and latest.embedder.id != target.embedder.id:
            raise BadRequestError(
                f"there are uploads since snapshot {number}, which used a different embedder; "
                f"run `corpuscle refresh --embedder {target.embedder.model}` first"
            )
        return {
            "embedder": target.embedder,
            "sources": dict(sorted({**sources, **uploads}.items())),
            "segments": (*upload_segments, *target.segments),  # if both have a content, the later segment is used
        }

    snapshot, suffix = _commit_source_change(
        store, f"rollback to {number}", build_update, ChangeEvent(None, "rollback", details={"to": number})
    )
    for mount, source in target.sources.items():
        if not source.is_uploads and snapshot.sources[mount].options != source.options:
            suffix += f"; {mount} keeps its later globs, which the next refresh applies"
    return CommitReport(snapshot=snapshot.number, summary=f"the corpus is as it was in snapshot {number}{suffix}")


def unmount_source(store: ObjectStore, raw_mount: str) -> CommitReport:
    """Remove the source mounted at `raw_mount` from the next snapshot, and revoke its shares."""
    mount = normalize_path(raw_mount)

    def build_update(latest: Snapshot) -> snapshots.SnapshotUpdate:
        if mount not in latest.sources:
            raise NotFoundError(
                f"no source is mounted at {mount}; the mounts are: {', '.join(latest.sources) or 'none'}"
            )
        if latest.sources[mount].is_uploads:
            raise BadRequestError(f"{mount} contains uploads, which exist nowhere else; remove them with `delete -r`")
        if held_path := next((path for path in latest.holds if is_within(path, mount) or is_within(mount, path)), None):
            raise BadRequestError(
                f"{held_path} is under a legal hold, so {mount} was not unmounted; release the hold first"
            )
        return {
            "sources": {other_mount: source for other_mount, source in latest.sources.items() if other_mount != mount}
        }

    snapshot, suffix = _commit_source_change(
        store, f"unmount {mount}", build_update, ChangeEvent(None, "unmount", [mount])
    )
    return CommitReport(snapshot=snapshot.number, summary=f"unmounted {mount}{suffix}")


def collect_garbage(
    store: ObjectStore, keep_days: float, dry_run: bool, keep_answers_days: float | None = None
) -> GcReport:
    """Expire the snapshots superseded over `keep_days` days ago, then delete the objects that only they referenced."""
    base = snapshots.load_snapshot(store)
    modified_times = {stored.key: stored.modified for stored in store.list_objects(f"{ObjectPrefix.SNAPSHOTS}/")}
    cutoff = datetime.now(UTC) - timedelta(days=keep_days)
    # An open run still reads the snapshot that it started from.
    open_since, _ = garbage_collection.classify_runs(store)
    cutoff = min(cutoff, open_since or cutoff)
    oldest = base.oldest
    while oldest < base.number and modified_times[snapshots.get_snapshot_key(oldest + 1)] < cutoff:
        oldest += 1
    history = snapshots.load_history(store, base)
    expiring = [snapshot for snapshot in history if snapshot.number < oldest]
    held_numbers = tuple(find_held_snapshots(store, history[len(expiring) :], expiring))
    change: snapshots.SnapshotUpdate = {"oldest": oldest, "held": held_numbers}

    def build_update(latest: Snapshot) -> snapshots.SnapshotUpdate:
        if latest.number != base.number:
            raise CommitConflictError
        return change

    # The snapshot that gc commits supersedes its predecessor, which alone must not cause the next gc to commit.
    is_idle = all(
        snapshot.list_objects() == base.list_objects() for snapshot in expiring if snapshot.number not in held_numbers
    )
    if is_idle and base.operation == "gc":
        change = {}
        expiring = [snapshot for snapshot in expiring if snapshot.number in held_numbers]
    if expiring and not dry_run:
        retention.record_tagged_versions(store)
    event = ChangeEvent(None, "gc", details={"oldest": oldest})
    snapshot_number = base.number if dry_run else snapshots.commit_update(store, "gc", build_update, event).number
    _logger.info(
        "selected snapshots to expire: expired=%d held=%d dry_run=%s",
        len(expiring) - len(held_numbers),
        len(held_numbers),
        dry_run,
    )
    garbage = garbage_collection.delete_unreferenced_objects(store, change if dry_run else None)
    if keep_answers_days is not None and not base.holds:  # an answer may be evidence too
        answers = garbage_collection.find_expired_answers(store, datetime.now(UTC) - timedelta(days=keep_answers_days))
        garbage += answers
        if not dry_run:
            store.delete_objects([stored.key for stored in answers])
    return GcReport(
        snapshot=snapshot_number,
        dry_run=dry_run,
        expired=len(expiring) - len(held_numbers),
        held=len(held_numbers),
        objects=len(garbage),
        bytes=sum(stored.size for stored in garbage),
    )
