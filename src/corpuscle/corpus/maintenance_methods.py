"""The `Corpus` methods for snapshots, compaction, verification, purges and holds. See docs/reference/maintenance.md."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from corpuscle.access.permissions import OPERATOR
from corpuscle.diagnostics.results import DoctorReport
from corpuscle.ingest.results import IngestReportListing
from corpuscle.maintenance.results import (
    CommitReport,
    CompactReport,
    DiffListing,
    GcReport,
    HoldEntry,
    HoldReport,
    PurgeReport,
    SnapshotEntry,
    VerifyReport,
)
from corpuscle.schemas.results import Listing
from corpuscle.schemas.settings import Settings, load_settings

if TYPE_CHECKING:
    from corpuscle.corpus.view import View
    from corpuscle.ingest.executor import TaskExecutor
    from corpuscle.storage.object_store import ObjectStore

_logger = logging.getLogger(__name__)


class MaintenanceMethods:
    settings: Settings
    store: ObjectStore

    def view(self, user: str | None = None, snapshot: int | None = None) -> View:
        """Return a view of `snapshot` for `user`."""
        raise NotImplementedError

    def snapshots(
        self, *, limit: int = 50, cursor: str | None = None, all: bool = False, user: str | None = None
    ) -> Listing[SnapshotEntry]:
        """List the readable snapshots, newest first."""
        from corpuscle.maintenance.snapshot_history import list_snapshots

        return list_snapshots(self.store, limit, cursor, all, self.view(user).access if user else OPERATOR)

    def runs(self, *, limit: int = 20, all: bool = False) -> IngestReportListing:
        """List the reports of past ingests and refreshes, newest first."""
        from corpuscle.ingest import report_store
        from corpuscle.storage import snapshots

        snapshots.load_snapshot(self.store)
        return report_store.list_reports(self.store, None if all else limit)

    def diff(
        self,
        first: int,
        second: int | None = None,
        *,
        limit: int = 100,
        cursor: str | None = None,
        all: bool = False,
        user: str | None = None,
    ) -> DiffListing:
        """List the paths that differ between the snapshots `first` and `second` (default: the latest)."""
        from corpuscle.maintenance.snapshot_history import diff_snapshots

        return diff_snapshots(
            self.store, first, second, limit, cursor, all, self.view(user).access if user else OPERATOR
        )

    def rollback(self, snapshot: int) -> CommitReport:
        """Commit a new snapshot with the contents of an earlier one."""
        from corpuscle.maintenance.snapshot_history import restore_snapshot

        return restore_snapshot(self.store, snapshot)

    def unmount(self, mount: str) -> CommitReport:
        """Remove a source from the corpus. Earlier snapshots still contain it."""
        from corpuscle.maintenance.snapshot_history import unmount_source

        return unmount_source(self.store, mount)

    def compact(self, *, full: bool = False, reindex: bool = False) -> CompactReport:
        """Merge small segments and drop content that no path refers to. `reindex` rebuilds every index."""
        from corpuscle.maintenance.compaction import compact_corpus

        return self._run_with_executor(lambda executor: compact_corpus(self.settings, executor, full, reindex))

    def gc(self, *, keep_days: float | None = None, dry_run: bool = False) -> GcReport:
        """Expire the snapshots superseded more than `keep_days` ago, and delete unreferenced objects."""
        from corpuscle.maintenance.snapshot_history import collect_garbage
        from corpuscle.storage.checkpoints import retry_on_conflict

        days = self.settings.keep_days if keep_days is None else load_settings(keep_days=keep_days).keep_days
        return retry_on_conflict(
            self.store, lambda: collect_garbage(self.store, days, dry_run, self.settings.keep_answers_days)
        )

    def verify(self, snapshot: int | None = None) -> VerifyReport:
        """Verify the checksums of one snapshot, or of all by default. See `ok` and `problems` in the result.

        It also verifies this machine's cache of the corpus, and discards damaged entries.
        """
        from corpuscle.maintenance.verify import verify_corpus
        from corpuscle.storage.cache_verification import verify_cache
        from corpuscle.storage.checkpoints import retry_on_conflict

        report = retry_on_conflict(self.store, lambda: verify_corpus(self.store, snapshot))
        report.cache_entries, report.damaged_cache_entries = verify_cache(self.settings.cache_directory, self.store.uri)
        return report

    def doctor(self) -> DoctorReport:
        """Check the corpus, its sources, the disk, Ray, Prefect, the GPU, OCR and the model, changing nothing."""
        from corpuscle.diagnostics.runner import run_checks

        return run_checks(self.settings)

    def purge(self, path: str, *, dry_run: bool = False) -> PurgeReport:
        """Permanently erase a file or a folder from every snapshot, and exclude it from later refreshes."""
        from corpuscle.corpus.purge_hooks import PURGE_HOOKS
        from corpuscle.maintenance.object_versions import erase_old_versions
        from corpuscle.maintenance.purge import purge_path

        report = self._run_with_executor(
            lambda executor: purge_path(self.settings, executor, path, dry_run, PURGE_HOOKS)
        )
        if not dry_run:
            for source in self.view().snapshot.sources.values():  # opening a view clears this machine's cache
                shutil.rmtree(self._get_scratch_directory(source.uri), ignore_errors=True)
            report.old_versions = erase_old_versions(self.store)  # last, because Object Lock can make it fail
        return report

    def lift_purge(self, path: str) -> CommitReport:
        """Allow the next refresh to ingest a purged path again."""
        from corpuscle.maintenance.purge import lift_tombstone

        return lift_tombstone(self.store, path)

    def hold(self, path: str, reason: str = "") -> HoldReport:
        """Protect every version of a file or a folder from purge and gc, and store its originals."""
        from corpuscle.maintenance.holds import add_hold

        return add_hold(self.store, path, reason)

    def release(self, path: str) -> CommitReport:
        """Release the hold on a path."""
        from corpuscle.maintenance.holds import release_hold

        return release_hold(self.store, path)

    def holds(self) -> Listing[HoldEntry]:
        """List the active holds."""
        from corpuscle.storage import snapshots

        items = [HoldEntry(path=path, **dict(hold)) for path, hold in snapshots.load_snapshot(self.store).holds.items()]
        return Listing[HoldEntry](items=items, total=len(items))

    def _get_scratch_directory(self, source_uri: str) -> Path:
        """Return the directory for the text of a source that is read without being ingested."""
        return self.settings.cache_directory / "sources" / hashlib.sha256(source_uri.encode()).hexdigest()[:16]

    def _run_with_executor[T](self, operation: Callable[[TaskExecutor], T]) -> T:
        """Run `operation` with a task executor, retrying on commit conflicts.

        Rewriting segments parses nothing and needs no process isolation, so Ray is used only if `RAY_ADDRESS` is set.
        """
        from corpuscle.ingest.executor import LocalExecutor
        from corpuscle.storage.checkpoints import retry_on_conflict

        if not os.environ.get("RAY_ADDRESS"):
            _logger.debug("RAY_ADDRESS is not set; rewriting segments in this process")
            return retry_on_conflict(self.store, lambda: operation(LocalExecutor()))
        from corpuscle.ray_jobs.task_executor import RayExecutor

        with RayExecutor(0, self.settings.cluster_wait_seconds) as executor:
            return retry_on_conflict(self.store, lambda: operation(executor))
