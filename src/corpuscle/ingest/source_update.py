"""One attempt to update the text of one source: list, compare, parse, index, commit."""

import logging
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import polars as pl

from corpuscle.access.audit_log import ChangeEvent
from corpuscle.access.permissions import HOME_ROOT
from corpuscle.ingest import persisted_settings
from corpuscle.ingest.change_detection import (
    SourceChanges,
    check_mass_delete,
    choose_mount,
    is_within_any,
    plan_changes,
)
from corpuscle.ingest.executor import TaskExecutor, WorkerContext, run_checkpointed_jobs
from corpuscle.ingest.file_tables import build_file_rows, count_deleted_files, write_file_tables
from corpuscle.ingest.parse_jobs import ParsedBatch
from corpuscle.ingest.parse_scheduler import parse_files
from corpuscle.ingest.results import SourceReport
from corpuscle.ingest.resume import resume_batches, sort_batches_by_path
from corpuscle.ingest.segments import build_segment, plan_segment_jobs
from corpuscle.ingest.snapshot_tables import read_content_ids, read_document_metadata
from corpuscle.ingest.stored_contents import PARSE_STATUS_SCHEMA, check_parsers, find_reusable_ids, format_parser_config
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import Segment, Snapshot, SourceRecord
from corpuscle.schemas.status import PURGED_REASON, Status
from corpuscle.schemas.tables import FILES, OUTCOMES
from corpuscle.sources.base import ListingCallback, SourceReader
from corpuscle.sources.upload_source import UPLOADS_SCHEME
from corpuscle.storage import snapshots
from corpuscle.storage.checkpoints import CommitConflictError, RunCheckpoints, hash_names
from corpuscle.storage.locations import open_corpus_store
from corpuscle.utils.progress import track_progress

_logger = logging.getLogger(__name__)


def _has_containers(documents: pl.DataFrame) -> bool:
    return bool(documents["members"].list.len().sum())


class SourceUpdate:
    """The planned changes of one source, relative to the snapshot `base`."""

    def __init__(self, settings: Settings, source: SourceReader, on_listing: ListingCallback | None = None) -> None:
        """List `source` and compare it with the latest snapshot, without fetching files or writing to the corpus."""
        self._source = source
        self._store = open_corpus_store(settings)
        self.base = snapshots.find_latest_snapshot(self._store)
        self._mounted_source = self._get_mounted_source(self.base)
        self._tombstones = self.base.tombstones if self.base else ()
        # Uploads come from many users, so they use the settings of the process that receives them.
        self._persisted_settings = (
            {}
            if source.uri.startswith(UPLOADS_SCHEME)
            else persisted_settings.merge_parser_settings(settings, self._mounted_source)
        )
        self._settings = persisted_settings.apply_parser_settings(settings, self._persisted_settings)
        self._parser_config = format_parser_config(self._settings)
        if self._settings != settings:
            check_parsers(self._settings)
        start_time = time.monotonic()
        listing = source.list_files([self._store.uri, str(settings.cache_directory.resolve())], on_listing)
        files = listing.files.filter(~is_within_any(self._tombstones))
        if source.mount == "/" and files.select(is_within_any([HOME_ROOT]).any()).item():
            # A user with the same name as one of the source's directories would get that directory as a home.
            raise BadRequestError(
                f"{HOME_ROOT} is reserved for users' homes, but {source.uri} contains that path; "
                "--exclude it, or change --at"
            )
        has_new_parser_config = self._mounted_source is not None and self._mounted_source.parser != self._parser_config
        self.changes: SourceChanges = plan_changes(
            self._store,
            self._mounted_source.files if self._mounted_source else (),
            replace(listing, files=files),
            (lambda: self._reusable_ids) if has_new_parser_config else None,
        )
        self.failed_count = 0  # set by `publish_text`: the paths that a failure left unread, incomplete or stale
        self.report = SourceReport(
            mount=source.mount,
            uri=source.uri,
            include=list(source.options.include),
            exclude=list(source.options.exclude),
            left_out=listing.excluded_count + listing.files.height - files.height,
            files_to_read=self.changes.files_to_read.height,
            bytes_to_read=int(self.changes.files_to_read["size"].sum()),
            added=self.changes.added_count,
            changed=self.changes.changed_count,
            removed=self.changes.removed_count,
            unchanged=self.changes.unchanged_count,
        )
        _logger.info(
            "listed %s in %.2f s: added=%d changed=%d removed=%d unchanged=%d files_to_read=%d bytes_to_read=%d",
            source.mount,
            time.monotonic() - start_time,
            self.report.added,
            self.report.changed,
            self.report.removed,
            self.report.unchanged,
            self.report.files_to_read,
            self.report.bytes_to_read,
        )

    def _get_mounted_source(self, snapshot: Snapshot | None) -> SourceRecord | None:
        return snapshot.sources.get(self._source.mount) if snapshot else None

    @property
    def _segments(self) -> tuple[Segment, ...]:
        return self.base.segments if self.base else ()

    @cached_property
    def _parse_statuses(self) -> pl.DataFrame:
        return read_document_metadata(self._store, self._segments, PARSE_STATUS_SCHEMA)

    def _read_known_content_statuses(self) -> pl.DataFrame | None:
        """Read the statuses of only the contents to be ingested, so that an upload does not load every status.

        Return None if the source does not know the hashes, or if one is a container, whose members may be in any
        segment.
        """
        if (hashes := self._source.get_known_hashes(self.changes.files_to_read)) is None:
            return None
        is_requested = pl.col("content_id").is_in(hashes.implode())
        matching_segments = [
            segment
            for segment in self._segments
            if read_content_ids(self._store, [segment]).to_frame().filter(is_requested).height
        ]
        parse_statuses = read_document_metadata(self._store, matching_segments, PARSE_STATUS_SCHEMA).filter(
            is_requested
        )
        return None if _has_containers(parse_statuses) else parse_statuses

    @cached_property
    def _reusable_ids(self) -> pl.Series:
        return find_reusable_ids(self._parse_statuses, self._settings).sort()

    def precheck_mass_delete(self) -> None:
        """Check for a mass delete before any file is read, assuming that every added path is a rename."""
        check_mass_delete(self._source.uri, self.changes, self.changes.removed_count - self.changes.added_count)

    def publish_text(
        self,
        worker_context: WorkerContext,
        executor: TaskExecutor,
        allow_mass_delete: bool,
        show_progress: bool,
        operation: str | None = None,
        event: ChangeEvent | None = None,
    ) -> Snapshot:
        """Parse, index and commit the changes. Every tool except semantic search sees them after this commit."""
        changes = self.changes
        source = self._source
        worker_context = replace(
            worker_context,
            settings=persisted_settings.apply_parser_settings(worker_context.settings, self._persisted_settings),
        )
        operation = operation or f"ingest {source.mount}"
        if not allow_mass_delete:
            self.precheck_mass_delete()
        checkpoints = RunCheckpoints(
            self._store, self.base, "text", source.mount, source.uri, self._parser_config, worker_context.embedder.id
        )
        if changes.is_empty:
            snapshot = self._commit_changes(worker_context, operation, FILES.to_frame(), [], lambda latest: None, event)
            checkpoints.delete_checkpoints()
            return snapshot
        with checkpoints:
            rows = FILES.to_frame()
            segments: list[Segment] = []
            if changes.files_to_read.height:
                rows, segments = self._parse_and_index(
                    worker_context,
                    executor,
                    checkpoints,
                    show_progress,
                    list(checkpoints.load_checkpoints("batch", ParsedBatch).values()),
                )
            if not allow_mass_delete:
                check_mass_delete(source.uri, changes, count_deleted_files(changes, rows))
            return self._commit_changes(worker_context, operation, rows, segments, checkpoints.check_conflicts, event)

    def _parse_and_index(
        self,
        worker_context: WorkerContext,
        executor: TaskExecutor,
        checkpoints: RunCheckpoints,
        show_progress: bool,
        completed_batches: list[ParsedBatch],
    ) -> tuple[pl.DataFrame, list[Segment]]:
        """Return the new FILES rows and segments. `completed_batches` have been parsed already."""
        start_time = time.monotonic()
        store = self._store
        files_to_read = self.changes.files_to_read
        erased_ids = {
            content_id
            for content_ids in snapshots.load_erasures(store, self.base).contents.values()
            for content_id in content_ids
        }
        erased_id_series = pl.Series("content_id", sorted(erased_ids), pl.String)
        selected_statuses = None if completed_batches else self._read_known_content_statuses()
        stored_statuses = self._parse_statuses if selected_statuses is None else selected_statuses
        resumed = resume_batches(worker_context, checkpoints, completed_batches, files_to_read, stored_statuses)
        batches = []
        if resumed.outcomes.height:
            files_to_read = files_to_read.join(resumed.outcomes, on="path", how="anti", maintain_order="left")
        if files_to_read.height:
            with track_progress(show_progress, "Parsing", files_to_read.height, "files") as advance:

                def record_batch(batch: ParsedBatch) -> None:
                    checkpoints.save_checkpoint("batch", uuid.uuid4().hex, batch)
                    advance(batch.file_count)

                skipped_ids = pl.concat([resumed.reusable_ids, erased_id_series])
                batches = parse_files(
                    worker_context, executor, self._source, files_to_read, skipped_ids, checkpoints.prefix, record_batch
                )
        if selected_statuses is not None and any(
            map(_has_containers, store.iter_tables([batch.documents for batch in batches], ["members"]))
        ):
            # Repeat with the statuses of all contents, so that members that are already stored keep their text.
            return self._parse_and_index(worker_context, executor, checkpoints, show_progress, batches)
        self.report.resumed = resumed.outcomes.height
        self.report.parsed = sum(batch.document_count for batch in batches)
        self.report.pages = sum(batch.page_count for batch in batches)

        _logger.info(
            "parsed %s in %.2f s: files=%d documents=%d pages=%d resumed_files=%d",
            self._source.mount,
            time.monotonic() - start_time,
            files_to_read.height,
            self.report.parsed,
            self.report.pages,
            self.report.resumed,
        )

        start_time = time.monotonic()
        jobs = plan_segment_jobs(
            worker_context,
            sort_batches_by_path(worker_context, [*resumed.batches, *batches]) if resumed.batches else batches,
        )
        jobs_by_name = {hash_names(*sorted(ref.key for ref in job.documents)): job for job in jobs}
        segments = list(run_checkpointed_jobs(checkpoints, executor, build_segment, jobs_by_name, Segment).values())
        _logger.info(
            "indexed %s in %.2f s: segments=%d chunks=%d",
            self._source.mount,
            time.monotonic() - start_time,
            len(segments),
            sum(segment.chunk_count for segment in segments),
        )

        purged_statuses = erased_id_series.to_frame().with_columns(
            status=pl.lit(Status.EXCLUDED.value), reason=pl.lit(PURGED_REASON)
        )
        parse_statuses = pl.concat(
            [stored_statuses, read_document_metadata(store, segments, PARSE_STATUS_SCHEMA), purged_statuses],
            how="diagonal",
        )
        outcomes = pl.concat([resumed.outcomes, store.read_tables([batch.outcomes for batch in batches], OUTCOMES)])
        rows = build_file_rows(
            self.changes, outcomes, parse_statuses, self._tombstones, self.base.number if self.base else 0
        )
        is_erased = pl.col("content_id").is_in(erased_id_series.implode())
        return rows.with_columns(content_id=pl.when(~is_erased).then("content_id")), segments

    def _commit_changes(
        self,
        worker_context: WorkerContext,
        operation: str,
        rows: pl.DataFrame,
        segments: list[Segment],
        check_conflicts: Callable[[Snapshot | None], None],
        event: ChangeEvent | None,
    ) -> Snapshot:
        start_time = time.monotonic()
        mount = self._source.mount
        uri = self._source.uri
        tables, status_counts = write_file_tables(self._store, self.changes, rows)
        source = SourceRecord(
            uri=uri,
            options=self._source.options,
            parser=self._parser_config,
            parser_settings=self._persisted_settings,
            files=tuple(tables),
        )

        def add_text(latest: Snapshot | None) -> snapshots.SnapshotUpdate:
            check_conflicts(latest)
            if latest is None:
                return {"embedder": worker_context.embedder, "sources": {mount: source}, "segments": tuple(segments)}
            choose_mount(uri, mount, latest)
            if (
                self._get_mounted_source(latest) != self._mounted_source
                or latest.embedder.id != worker_context.embedder.id
            ):
                raise CommitConflictError
            if self.base and {segment.id for segment in self.base.segments} - {
                segment.id for segment in latest.segments
            }:
                # A compaction or rollback may have dropped content that this run skipped as already stored.
                available_ids = read_content_ids(self._store, [*latest.segments, *segments])
                if not rows["content_id"].drop_nulls().is_in(available_ids.implode()).all():
                    raise CommitConflictError
            sources = dict(sorted({**latest.sources, mount: source}.items()))
            return {"sources": sources, "segments": (*latest.segments, *segments)}

        snapshot = snapshots.commit_snapshot(self._store, operation, add_text, event)
        statuses = (
            status_counts.group_by("status").agg(pl.col("len").sum()).sort("len", "status", descending=[True, False])
        )
        self.report.statuses = dict(statuses.iter_rows())
        self.report.stale = int(status_counts.filter("stale")["len"].sum())
        is_failed = pl.col("stale") | pl.col("has_transient_failure") | (pl.col("status") == Status.FAILED.value)
        self.failed_count = int(status_counts.filter(is_failed)["len"].sum())
        _logger.info(
            "published %s in %.2f s: snapshot=%d file_tables=%d failed_files=%d",
            mount,
            time.monotonic() - start_time,
            snapshot.number,
            len(tables),
            self.failed_count,
        )
        return snapshot
