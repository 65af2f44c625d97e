"""Erases a path from every snapshot. This is the only operation that modifies existing snapshots.

Every object that contains the path's content is rewritten without it. One commit publishes the replacements and the
tombstone together, and only then are the old objects deleted. Rerunning an interrupted purge completes it.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from corpuscle.access import audit_log
from corpuscle.ingest.change_detection import SOURCE_OBJECT, is_within_any
from corpuscle.ingest.executor import TaskExecutor, create_worker_context
from corpuscle.ingest.snapshot_tables import list_file_tables, read_content_ids, read_matching_files
from corpuscle.maintenance import garbage_collection
from corpuscle.maintenance.compaction import RewriteJob, rewrite_segments
from corpuscle.maintenance.results import CommitReport, PurgeReport
from corpuscle.schemas.errors import BadRequestError, NotFoundError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import Erasures, ObjectRef, Segment, Snapshot
from corpuscle.storage import snapshots
from corpuscle.storage.checkpoints import CommitConflictError, RunCheckpoints
from corpuscle.storage.erasure import EraseFunction, PurgeTarget
from corpuscle.storage.locations import open_corpus_store
from corpuscle.storage.object_store import ObjectStore
from corpuscle.utils.paths import is_within, normalize_path

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PurgeHooks:
    """The callbacks through which other features take part in a purge."""

    before_purge: Callable[[ObjectStore], None]  # runs while every snapshot still has the purged files
    erase_functions: Sequence[tuple[ObjectPrefix, EraseFunction]]  # called in order, before and after the commit
    retire_versions: Callable[[ObjectStore, Snapshot, pl.Expr], dict[str, ObjectRef]]


@dataclass(frozen=True)
class _PurgeExtent:
    paths: list[str]  # including the previous paths of renamed files
    content_ids: list[str]  # to erase
    surviving_paths: list[str]  # other current or held paths that share content, which is therefore retained
    file_ids: list[str]  # excluding files that were moved out of the purged path


def _find_purge_extent(store: ObjectStore, history: list[Snapshot], path: str) -> _PurgeExtent:
    latest = history[-1]
    tables = list_file_tables(history)
    is_inside = is_within_any([path])
    rows = read_matching_files(store, tables, is_inside)
    is_purged_file = pl.col("file_id").is_in(rows["file_id"].implode())
    moved_file_ids = read_matching_files(store, latest.list_file_tables(), is_purged_file & ~is_inside)["file_id"]
    former_rows = read_matching_files(
        store, tables, is_purged_file & ~is_inside & ~pl.col("file_id").is_in(moved_file_ids.implode())
    )
    rows = pl.concat([rows, former_rows])
    shares_content = pl.col("content_id").is_in(rows["content_id"].drop_nulls().implode()) & ~is_inside
    surviving_rows = read_matching_files(store, latest.list_file_tables(), shares_content)
    if latest.holds:
        surviving_rows = pl.concat(
            [surviving_rows, read_matching_files(store, tables, shares_content & is_within_any(latest.holds))]
        )
    # All empty files share one content, which has no text to erase.
    erased_rows = (
        rows.drop_nulls("content_id")
        .filter(pl.col("size").ne_missing(0))
        .join(surviving_rows, on="content_id", how="anti")
    )
    file_ids = rows["file_id"].filter(~rows["file_id"].is_in(moved_file_ids.implode()))
    return _PurgeExtent(
        *(
            column.unique().sort().to_list()
            for column in (rows["path"], erased_rows["content_id"], surviving_rows["path"], file_ids)
        )
    )


def purge_path(
    settings: Settings, executor: TaskExecutor, raw_path: str, dry_run: bool, hooks: PurgeHooks
) -> PurgeReport:
    """Erase `raw_path` from every snapshot and add a tombstone for it. With `dry_run`, only report the effect."""
    store = open_corpus_store(settings)
    path = normalize_path(raw_path)
    if path == "/":
        raise BadRequestError("purging / would erase the whole corpus; name a file or a folder")
    base = snapshots.load_snapshot(store)
    history = snapshots.load_history(store, base)
    for held_path in base.holds:
        if is_within(path, held_path) or is_within(held_path, path):
            raise BadRequestError(
                f"{held_path} is under a legal hold, so {path} was not purged; release the hold first"
            )
    extent = _find_purge_extent(store, history, path)
    if not extent.paths and path not in base.tombstones and not _is_in_old_versions(store, path):
        raise NotFoundError(f"no snapshot has anything at {path}; `ls` shows what is there")
    report = PurgeReport(
        snapshot=base.number,
        path=path,
        dry_run=dry_run,
        files=len(extent.paths),
        erased=len(extent.content_ids),
        kept=extent.surviving_paths,
    )
    if dry_run:
        return report
    previous_erasures = snapshots.load_erasures(store, base)
    content_ids = sorted({*previous_erasures.contents.get(path, ()), *extent.content_ids})
    former_paths = [name for name in extent.paths if not is_within(name, path)]
    target = PurgeTarget(path, former_paths, frozenset(content_ids), extent.file_ids)

    def erase_derived_data() -> None:
        report.saved_results += sum(erase_function(store, target) or 0 for _, erase_function in hooks.erase_functions)

    hooks.before_purge(store)
    erase_derived_data()  # while `former_paths` can still be computed
    with RunCheckpoints(store, base, "purge", path) as checkpoints:
        file_replacements = _rewrite_files(store, history, path, extent.content_ids)
        segment_replacements = _rewrite_segments(settings, executor, checkpoints, history, extent.content_ids)
        erasures = Erasures(
            files={
                **{key: ref and file_replacements.get(ref.key, ref) for key, ref in previous_erasures.files.items()},
                **file_replacements,
            },
            segments={
                **{
                    id: segment and segment_replacements.get(segment.id, segment)
                    for id, segment in previous_erasures.segments.items()
                },
                **segment_replacements,
            },
            contents={**previous_erasures.contents, path: content_ids},
        )
        change: snapshots.SnapshotUpdate = {
            **snapshots.replace_erased_objects(base, erasures),
            "tombstones": tuple(sorted({*base.tombstones, path})),
            "retired_versions": hooks.retire_versions(store, base, is_within_any([path])),
            "purges": base.purges + 1,
            "erasures": store.add_object(ObjectPrefix.ERASURES, ".json", erasures.model_dump_json().encode()),
        }

        def build_update(latest: Snapshot) -> snapshots.SnapshotUpdate:
            checkpoints.check_conflicts(latest)
            if latest.number != base.number:
                raise CommitConflictError
            return change

        event = audit_log.ChangeEvent(None, "purge", [path])
        report.snapshot = snapshots.commit_update(store, f"purge {path}", build_update, event).number
    # Garbage collection would skip these if another writer opened a run in the same second of the store's clock.
    replaced_keys = {
        ref.key
        for snapshot in history
        for segment in snapshot.segments
        if segment.id in segment_replacements
        for ref in segment.list_objects()
    }
    store.delete_objects(
        [*file_replacements, *replaced_keys, *(f"{ObjectPrefix.ORIGINALS}/{id}" for id in content_ids)]
    )
    _logger.info(
        "committed the purge: snapshot=%d replaced_file_tables=%d replaced_segments=%d",
        report.snapshot,
        len(file_replacements),
        len(segment_replacements),
    )
    garbage_collection.delete_unreferenced_objects(store)
    erase_derived_data()  # again, for data saved during the purge
    return report


def _is_in_old_versions(store: ObjectStore, path: str) -> bool:
    """Return whether a versioned bucket still contains `path`, after gc expired every snapshot that had it."""
    versions = (
        version for version in store.list_old_versions([f"{ObjectPrefix.FILES}/"]) if not version.is_delete_marker
    )
    tables = (
        pl.read_parquet(store.read_version(version), columns=["path"])
        for version in versions
        if garbage_collection.GENERATED_KEY.fullmatch(version.key)
    )
    return any(table.select(is_within_any([path]).any()).item() for table in tables)


def _rewrite_files(
    store: ObjectStore, history: list[Snapshot], path: str, content_ids: list[str]
) -> dict[str, ObjectRef | None]:
    replacements: dict[str, ObjectRef | None] = {}
    tables = list_file_tables(history)
    for ref, files in zip(tables, store.iter_tables(tables), strict=True):
        is_purged = is_within_any([path]) | pl.col("content_id").is_in(content_ids).fill_null(False)
        if removed_paths := files.filter(is_purged)["path"].to_list():
            retained_rows = files.filter(~is_purged & ~SOURCE_OBJECT.is_in(removed_paths))
            replacements[ref.key] = store.add_table(ObjectPrefix.FILES, retained_rows) if retained_rows.height else None
    return replacements


def _rewrite_segments(
    settings: Settings,
    executor: TaskExecutor,
    checkpoints: RunCheckpoints,
    history: list[Snapshot],
    content_ids: list[str],
) -> dict[str, Segment | None]:
    store = open_corpus_store(settings)
    # A segment appears first without vectors and then with them; one replacement with vectors covers both.
    occurrences = [(segment, snapshot) for snapshot in history for segment in snapshot.segments]
    occurrences_by_id = {
        segment.id: (segment, snapshot)
        for segment, snapshot in sorted(occurrences, key=lambda pair: pair[0].vectors is not None)
    }
    replacements: dict[str, Segment | None] = {}
    jobs = []
    for segment, snapshot in occurrences_by_id.values():
        segment_contents = read_content_ids(store, [segment]).to_frame()
        retained_contents = segment_contents.filter(~pl.col("content_id").is_in(content_ids)).with_columns(
            segment=pl.lit(segment.id)
        )
        if retained_contents.is_empty():
            replacements[segment.id] = None
        elif retained_contents.height < segment_contents.height:
            jobs.append(
                RewriteJob(
                    create_worker_context(settings, snapshot.embedder), checkpoints.prefix, [segment], retained_contents
                )
            )
    return replacements | {
        job.segments[0].id: new_segment for job, new_segment in executor.run_jobs(rewrite_segments, jobs)
    }


def lift_tombstone(store: ObjectStore, raw_path: str) -> CommitReport:
    """Remove the tombstone of `raw_path`, so that the next refresh reads it again. Erased data is not restored."""
    path = normalize_path(raw_path)

    def build_update(latest: Snapshot) -> snapshots.SnapshotUpdate:
        if path not in latest.tombstones:
            raise NotFoundError(
                f"{path} has not been purged; the purged paths are: {', '.join(latest.tombstones) or 'none'}"
            )
        erasures = snapshots.load_erasures(store, latest)
        del erasures.contents[path]
        return {
            "tombstones": tuple(other_path for other_path in latest.tombstones if other_path != path),
            "erasures": store.add_object(ObjectPrefix.ERASURES, ".json", erasures.model_dump_json().encode()),
            # Resetting `parser` makes the next refresh recheck containers of purged members, and excluded copies.
            "sources": {mount: source.model_copy(update={"parser": ""}) for mount, source in latest.sources.items()},
        }

    with RunCheckpoints(store, snapshots.load_snapshot(store), "lift", path):
        snapshot_number = snapshots.commit_update(
            store, f"lift {path}", build_update, audit_log.ChangeEvent(None, "lift", [path])
        ).number
    return CommitReport(snapshot=snapshot_number, summary=f"the next refresh may read {path} again")
