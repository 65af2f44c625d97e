"""The stages of an ingest or refresh, in order: the text of each source, vectors, then maintenance."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import islice

import polars as pl

from corpuscle.ingest import report_store
from corpuscle.ingest.change_detection import choose_mount
from corpuscle.ingest.embedding.publish import needs_embedding, publish_vectors
from corpuscle.ingest.executor import TaskExecutor, WorkerContext, create_worker_context
from corpuscle.ingest.parse_scheduler import split_into_batches
from corpuscle.ingest.results import IngestCounts, IngestReport, RunFailedError, SourceReport
from corpuscle.ingest.source_options import SourceOptionChanges
from corpuscle.ingest.source_update import SourceUpdate
from corpuscle.ingest.stored_contents import check_parsers
from corpuscle.maintenance import garbage_collection
from corpuscle.maintenance.compaction import compact_if_needed, has_too_many_small_segments
from corpuscle.maintenance.holds import store_held_originals
from corpuscle.models.encoders.model_cache import resolve_embedder_config
from corpuscle.schemas.errors import BadRequestError, CorpuscleError, NotFoundError, summarize_error
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import Snapshot, SourceOptions
from corpuscle.sources.base import ListingCallback, SourceReader
from corpuscle.sources.registry import open_source
from corpuscle.storage import snapshots
from corpuscle.storage.checkpoints import retry_on_conflict
from corpuscle.storage.locations import normalize_location, open_corpus_store
from corpuscle.utils.paths import is_within

_logger = logging.getLogger(__name__)

StageRunner = Callable[[str, Callable[[], None]], None]  # called with a stage's name and function


@dataclass(frozen=True)
class IngestRequest(SourceOptionChanges):
    """The options of one run. If `source` is None, every source of the corpus is refreshed."""

    source: str | None = None
    at: str | None = None
    vectors: bool = True
    allow_mass_delete: bool = False
    progress: bool = False


class IngestPipeline:
    """One ingest or refresh. A flow can run each of its stages as a task."""

    def __init__(self, settings: Settings, request: IngestRequest) -> None:
        """Validate the source, the corpus and the parsers, so that an error is raised before Ray or Prefect starts."""
        self._start_time = time.monotonic()
        self.settings = settings
        self.request = request
        self.store = open_corpus_store(settings)
        check_parsers(settings)
        self.report = IngestReport(started=datetime.now(UTC))
        if request.source is None:
            mounted_sources = snapshots.load_snapshot(self.store).sources
            self.sources = [
                open_source(source.uri, mount, source.options, self.store) for mount, source in mounted_sources.items()
            ]
        else:
            self.sources = [self._open_source(normalize_location(request.source))]
        self._planned_updates: dict[str, SourceUpdate | CorpuscleError] = {}

    def _open_source(self, uri: str) -> SourceReader:
        if uri == self.store.uri or any(is_within(uri, f"{self.store.uri}/{name}") for name in ObjectPrefix):
            raise BadRequestError(f"{uri} cannot be both the source and the corpus; set --corpus to another location")
        base = snapshots.find_latest_snapshot(self.store)
        mount = choose_mount(uri, self.request.at, base)
        mounted_source = base.sources.get(mount) if base else None
        persisted_options = mounted_source.options if mounted_source else SourceOptions()
        self.request.check_removals(persisted_options)
        source = open_source(uri, mount, self.request.apply_changes(persisted_options), self.store)
        if not source.has_entries() and not mounted_source:
            raise NotFoundError(f"there are no files in {uri}; check the source")
        return source

    def _create_worker_context(self, base: Snapshot | None) -> WorkerContext:
        return create_worker_context(
            self.settings, resolve_embedder_config(self.settings, base.embedder if base else None)
        )

    def _plan_update(self, source: SourceReader, on_listing: ListingCallback | None = None) -> SourceUpdate:
        update = self._planned_updates.pop(source.mount, None) or SourceUpdate(self.settings, source, on_listing)
        if isinstance(update, CorpuscleError):
            raise update
        mounted_source = update.base.sources.get(source.mount) if update.base else None
        if mounted_source and (options := self.request.apply_changes(mounted_source.options)) != source.options:
            # Another writer changed the options after `source` was opened; committing the old ones would undo that.
            _logger.info("the options of %s changed concurrently; listing it again", source.mount)
            return self._plan_update(open_source(source.uri, source.mount, options, self.store), on_listing)
        if update.report.left_out and update.changes.listed_paths.is_empty() and not update.changes.tables:
            options = source.options
            base = update.base
            if (options.include or options.exclude) and not (base and source.mount in base.sources):
                raise NotFoundError(f"--include and --exclude leave none of the files in {source.uri}; check them")
        return update

    def needs_executor(self, on_work_likely: Callable[[], object] = lambda: None) -> bool:
        """Return whether there is anything to parse, embed or compact. `run_stages` reuses the listings made here.

        `on_work_likely` is called, long before a large listing ends, if it contains a file newer than the latest
        snapshot.
        """
        base = snapshots.find_latest_snapshot(self.store)
        if base is None:
            on_work_likely()
        worker_context = self._create_worker_context(base)
        if base and (
            (self.request.vectors and needs_embedding(worker_context, base))
            or has_too_many_small_segments(self.settings, base)
        ):
            return True

        def check_for_new_files(listed_files: pl.DataFrame) -> None:
            if base and listed_files["modified"].is_between(base.created, self.report.started).any():
                on_work_likely()

        for source in self.sources:
            try:
                update = self._planned_updates[source.mount] = self._plan_update(source, check_for_new_files)
            except CorpuscleError as error:
                self._planned_updates[source.mount] = error  # `run_stages` reports it
            else:
                if update.changes.files_to_read.height:
                    return True
        return False

    def count_initial_batches(self, cpu_count: int) -> int:
        """Count the parse batches of the updates planned so far, up to `cpu_count`."""
        plans = (plan for plan in self._planned_updates.values() if isinstance(plan, SourceUpdate))
        batches = (batch for plan in plans for batch in split_into_batches(plan.changes.files_to_read, cpu_count))
        return len(list(islice(batches, cpu_count)))

    def preview_changes(self) -> IngestReport:
        """Report what `run_stages` would do, without fetching files or writing to the corpus."""
        self.report.dry_run = True
        for source in self.sources:
            report = SourceReport(mount=source.mount, uri=source.uri)
            try:
                update = self._plan_update(source)
                report = update.report
                if not self.request.allow_mass_delete:
                    update.precheck_mass_delete()
            except CorpuscleError as error:
                report.error = str(error)
            self.report.sources.append(report)
        self._update_totals()
        if self.report.error:
            raise RunFailedError(self.report)
        return self.report

    def run_stages(
        self,
        executor: TaskExecutor,
        run_stage: StageRunner = lambda name, stage_function: stage_function(),
        run_standing_questions: Callable[[], None] | None = None,
    ) -> IngestReport:
        """Run every stage through `run_stage`, and return the report.

        A failed source does not stop the other sources. The report is also stored, if possible, when the run fails.
        """

        def run_logged_stage(name: str, stage_function: Callable[[], None]) -> None:
            _logger.info("stage %r started", name)
            start_time = time.monotonic()
            try:
                run_stage(name, stage_function)
            except BaseException as error:
                _logger.info(
                    "stage %r failed after %.2f s: %s", name, time.monotonic() - start_time, type(error).__name__
                )
                raise
            _logger.info("stage %r finished in %.2f s", name, time.monotonic() - start_time)

        def run_retried_stage(name: str, stage_function: Callable[[], None]) -> None:
            run_logged_stage(name, partial(self._retry_stage_on_conflict, stage_function))

        failures = []
        try:
            for source in self.sources:
                try:
                    run_retried_stage(f"text {source.mount}", partial(self._update_text, source, executor))
                except CorpuscleError as error:
                    failures.append(error)
                    self.report.sources.append(SourceReport(mount=source.mount, uri=source.uri, error=str(error)))
            self.report.text_seconds = round(time.monotonic() - self._start_time, 2)
            if failures and len(failures) == len(self.sources):
                raise failures[0]
            if self.request.vectors:
                run_retried_stage("vectors", partial(self._update_vectors, executor))
            run_retried_stage("upkeep", partial(self._run_maintenance, executor))
            if run_standing_questions:
                run_logged_stage("standing questions", run_standing_questions)
        except BaseException as error:
            self.report.error = summarize_error(error)
            try:
                self._save_report()
            except CorpuscleError as save_error:
                _logger.info("cannot store the report of the failed run: %s", type(save_error).__name__)
            raise
        self._save_report()
        if self.report.error:
            raise RunFailedError(self.report)
        return self.report

    def _retry_stage_on_conflict(self, stage_function: Callable[[], None]) -> None:
        base = snapshots.find_latest_snapshot(self.store)

        def delete_purged_outputs() -> None:
            """Delete this run's outputs after a concurrent purge, as they may contain the purged text."""
            if base and snapshots.load_snapshot(self.store).purges != base.purges:
                garbage_collection.delete_unreferenced_objects(self.store)

        retry_on_conflict(self.store, stage_function, delete_purged_outputs)

    def _update_text(self, source: SourceReader, executor: TaskExecutor) -> None:
        update = self._plan_update(source)
        # New text is chunked for the current embedder; the vectors stage applies a change of embedder.
        worker_context = (
            create_worker_context(self.settings, update.base.embedder)
            if update.base
            else self._create_worker_context(None)
        )
        update.publish_text(worker_context, executor, self.request.allow_mass_delete, self.request.progress)
        report = update.report
        failed_count = update.failed_count
        file_count = sum(report.statuses.values())
        if failed_count > max(self.settings.max_failed_files, self.settings.max_failed_share * file_count):
            report.error = (
                f"{failed_count:,} of the {file_count:,} files in {source.mount} could not be read, though the rest "
                "are published; see `corpuscle exceptions`, or raise --max-failed"
            )
        self.report.sources.append(report)

    def _update_vectors(self, executor: TaskExecutor) -> None:
        base = snapshots.load_snapshot(self.store)
        self.report.embedded += publish_vectors(
            self._create_worker_context(base), base, executor, self.request.progress
        )
        _logger.info("updated vectors: embedded_chunks=%d", self.report.embedded)

    def _run_maintenance(self, executor: TaskExecutor) -> None:
        base = snapshots.load_snapshot(self.store)
        stored_count, missing_paths = store_held_originals(self.store, base, list(base.holds))
        self.report.compacted = compact_if_needed(self.settings, executor, base)
        _logger.info(
            "ran maintenance: stored_originals=%d missing_originals=%d compacted_segments=%d",
            stored_count,
            len(missing_paths),
            self.report.compacted,
        )

    def _update_totals(self) -> None:
        report = self.report
        for name in IngestCounts.model_fields.keys() - {"statuses", "error"}:
            setattr(report, name, sum(getattr(source, name) for source in report.sources))
        report.statuses = dict(sum((Counter(source.statuses) for source in report.sources), Counter()).most_common())
        report.error = report.error or "; ".join(source.error for source in report.sources if source.error) or None
        report.seconds = round(time.monotonic() - self._start_time, 2)
        report.snapshot = len(snapshots.list_snapshot_numbers(self.store)) or None

    def _save_report(self) -> None:
        self._update_totals()
        if self.report.snapshot:
            report_store.save_report(self.store, self.report)
