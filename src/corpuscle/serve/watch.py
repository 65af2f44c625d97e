"""Watches local sources and ingests external changes as they happen."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import watchfiles

from corpuscle.access import audit_log
from corpuscle.ingest.executor import TaskExecutor, create_worker_context
from corpuscle.ingest.source_update import SourceUpdate
from corpuscle.maintenance.snapshot_history import diff_snapshots
from corpuscle.schemas.errors import BadRequestError, CorpuscleError
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import Snapshot
from corpuscle.sources.registry import open_source
from corpuscle.storage import snapshots
from corpuscle.storage.checkpoints import retry_on_conflict
from corpuscle.storage.locations import open_corpus_store
from corpuscle.utils.paths import is_within
from corpuscle.workspace.uploads import embed_and_compact

_logger = logging.getLogger(__name__)

_DEBOUNCE_MILLISECONDS = 200  # saving a file emits several events
_MAX_BATCH_MILLISECONDS = 2000  # a long copy is ingested in several batches
_POLL_INTERVAL_MILLISECONDS = 5000  # to detect new sources and retry failed updates
_MAX_AUDITED_PATHS = 1000


def get_local_sources(snapshot: Snapshot) -> dict[str, Path]:
    """Return the directory of each local source, keyed by mount."""
    return {mount: Path(source.uri) for mount, source in snapshot.sources.items() if Path(source.uri).is_absolute()}


def require_local_source(settings: Settings) -> None:
    """Raise `BadRequestError` unless the corpus has a local source to watch."""
    if not get_local_sources(snapshots.load_snapshot(open_corpus_store(settings))):
        raise BadRequestError("--watch needs a source that is a local directory; for S3, run `refresh` on a schedule")


class _SourceWatcher:
    def __init__(self, settings: Settings, executor: TaskExecutor, print_message: Callable[[str], None]) -> None:
        self._settings = settings
        self._executor = executor
        self._print_message = print_message
        self._store = open_corpus_store(settings)
        self._internal_directories = [Path(settings.corpus), settings.cache_directory.resolve()]
        self._last_errors: dict[str, str] = {}
        self.stop_event = threading.Event()

    def _load_sources(self) -> dict[str, Path]:
        return {
            mount: directory
            for mount, directory in get_local_sources(snapshots.load_snapshot(self._store)).items()
            if directory.is_dir()
        }

    def _ingest_changes(self, mount: str) -> None:
        def publish_update() -> tuple[Snapshot, Snapshot]:
            before = snapshots.load_snapshot(self._store)
            source = before.sources[mount]
            update = SourceUpdate(self._settings, open_source(source.uri, mount, source.options))
            worker_context = create_worker_context(self._settings, before.embedder)
            operation = f"watch {mount}, by {audit_log.FILE_SYSTEM}"
            if update.changes.is_empty:
                return before, before
            return before, update.publish_text(worker_context, self._executor, False, False, operation)

        before, after = retry_on_conflict(self._store, publish_update)
        if after.sources[mount] != before.sources[mount]:
            changes = diff_snapshots(self._store, before.number, after.number, _MAX_AUDITED_PATHS, None, False)
            counts = changes.model_dump(include={"added", "changed", "removed", "renamed"})
            _logger.info("ingested changes to %s in snapshot %d", mount, after.number)
            paths = [change.path for change in changes.items if is_within(change.path, mount)]
            audit_log.record_event(self._store, audit_log.FILE_SYSTEM, "watch", paths, snapshot=after.number, **counts)
            embed_and_compact(
                self._settings,
                self._executor,
                {segment.id for segment in after.segments} - {segment.id for segment in before.segments},
            )

    def _report_error(self, subject: str, error: Exception) -> None:
        _logger.debug("watching %s failed with %s", subject, type(error).__name__)
        if self._last_errors.get(subject) != str(error):
            self._print_message(f"Cannot watch {subject}: {error}")
        self._last_errors[subject] = str(error)

    def _watch_directories(self, sources: dict[str, Path]) -> None:
        """Ingest changes until `stop_event` is set or the set of sources changes."""
        pending_mounts = set(sources)  # they may have changed before the watch started

        def is_source_change(change: object, path: str) -> bool:
            return not any(
                Path(path).is_relative_to(internal_directory)
                and not any(directory.is_relative_to(internal_directory) for directory in sources.values())
                for internal_directory in self._internal_directories
            )

        for events in watchfiles.watch(
            *sources.values(),
            watch_filter=is_source_change,
            debounce=_MAX_BATCH_MILLISECONDS,
            step=_DEBOUNCE_MILLISECONDS,
            stop_event=self.stop_event,
            rust_timeout=_POLL_INTERVAL_MILLISECONDS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            pending_mounts |= {
                mount
                for mount, directory in sources.items()
                if any(Path(event_path).is_relative_to(directory) for _, event_path in events)
            }
            for mount in sorted(pending_mounts):
                try:
                    self._ingest_changes(mount)
                    self._last_errors.pop(mount, None)
                except CorpuscleError as error:
                    self._report_error(mount, error)
                    if not isinstance(error, BadRequestError):  # retry an outage; a rejection awaits the next edit
                        continue
                pending_mounts.remove(mount)
            if not events and self._load_sources() != sources:
                return

    def run_until_stopped(self) -> None:
        """Watch the local sources until `stop_event` is set."""
        while not self.stop_event.is_set():
            try:
                if sources := self._load_sources():
                    self._watch_directories(sources)
                    continue
            except Exception as error:  # the watcher must keep running for as long as the server does
                self._report_error("the sources", error)
            self.stop_event.wait(_POLL_INTERVAL_MILLISECONDS / 1000)


@contextmanager
def watch_sources(settings: Settings, executor: TaskExecutor, print_message: Callable[[str], None]) -> Iterator[None]:
    """Watch the local sources in a background thread for the duration of the context."""
    watcher = _SourceWatcher(settings, executor, print_message)
    thread = threading.Thread(target=watcher.run_until_stopped, name="watch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        watcher.stop_event.set()
        thread.join(10)  # the next run resumes an interrupted one
