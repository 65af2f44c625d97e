"""A corpus for a long-running server: the latest snapshot is kept warm, and slow work runs in the background."""

import logging
import threading
import time
import weakref
from collections.abc import Collection, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import override

from corpuscle.access import audit_log
from corpuscle.access.permissions import Access
from corpuscle.corpus.access_methods import AccessMethods
from corpuscle.corpus.audited_view import AuditedView
from corpuscle.corpus.corpus import Corpus
from corpuscle.corpus.runtime import CorpusRuntime
from corpuscle.corpus.view import View
from corpuscle.ingest.executor import TaskExecutor
from corpuscle.query.cache_warming import warm_catalog
from corpuscle.query.segments.shards import LocalShardExecutor, ShardExecutor
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import Snapshot
from corpuscle.storage import snapshots
from corpuscle.storage.latest_version_cache import LatestVersionCache
from corpuscle.storage.object_store import ObjectStore

_POLL_INTERVAL_SECONDS = 0.5
_WARM_UP_DEBOUNCE_SECONDS = 2
_SNAPSHOT_CACHE_SIZE = 8

_logger = logging.getLogger(__name__)


class ServerRuntime(CorpusRuntime):
    """Keeps the served snapshot in memory, audits every view, and embeds and compacts in the background."""

    def __init__(self, store: ObjectStore, executor: TaskExecutor | None, shards: ShardExecutor) -> None:
        self._executor = executor
        self._shards = shards
        self._latest_snapshot = LatestVersionCache(
            store, ObjectPrefix.SNAPSHOTS, snapshots.load_snapshot, ttl_seconds=0
        )
        self._load_older_snapshot = lru_cache(_SNAPSHOT_CACHE_SIZE)(
            lambda number, served_number: snapshots.load_snapshot(store, number)
        )
        self._background_pool = ThreadPoolExecutor(1, "indexing")
        self._snapshot_lock = threading.Lock()
        self.last_change_time = 0.0  # a time.monotonic() value
        self.served_snapshot = self._latest_snapshot.get_latest()

    def fetch_latest_snapshot(self) -> Snapshot:
        """Return the latest snapshot in the store, which may not be served yet."""
        return self._latest_snapshot.refresh_latest()

    def serve_snapshot(self, snapshot: Snapshot) -> None:
        """Move new requests to `snapshot`, if it is newer than the served one."""
        with self._snapshot_lock:
            previous = self.served_snapshot
            if snapshot.number > previous.number:
                _logger.info("serving snapshot %d", snapshot.number)
                self.served_snapshot = snapshot
                if snapshot.purges != previous.purges:
                    self.view_cache.clear()

    def wait_for_background_work(self) -> None:
        """Block until the embedding and compaction submitted so far have finished."""
        self._background_pool.submit(lambda: None).result()

    @override
    def get_default_snapshot(self, store: ObjectStore) -> Snapshot:
        return self.served_snapshot

    @override
    def load_snapshot(self, store: ObjectStore, number: int | None) -> Snapshot:
        served = self.served_snapshot
        return served if number in (None, served.number) else self._load_older_snapshot(number, served.number)

    @override
    def advance_to_latest_snapshot(self) -> None:
        """Serve the latest snapshot without a warm-up: a change builds only the tables that it needs."""
        self.last_change_time = time.monotonic()
        self.serve_snapshot(self.fetch_latest_snapshot())

    @override
    def open_view(self, store: ObjectStore, settings: Settings, snapshot: Snapshot, access: Access) -> View:
        return AuditedView(store, settings, snapshot, access, shards=self._shards)

    @override
    def ensure_first_snapshot(self, store: ObjectStore, settings: Settings) -> None:
        """Do nothing: a served corpus has a snapshot."""

    @override
    @contextmanager
    def open_parse_executor(self, path: str) -> Generator[TaskExecutor]:
        if self._executor:
            yield self._executor
        else:
            with super().open_parse_executor(path) as executor:
                yield executor

    @override
    def embed_and_compact(self, settings: Settings, executor: TaskExecutor, segment_ids: Collection[str]) -> None:
        embed_and_compact = super().embed_and_compact

        def run_in_background() -> None:
            try:
                embed_and_compact(settings, executor, segment_ids)
            except Exception as error:  # the change is committed, and the next refresh repeats this work
                _logger.warning("cannot embed or compact after a change: %s", error)

        self._background_pool.submit(run_in_background)


class ServedCorpus(Corpus):
    """A corpus whose background thread polls for new snapshots, and warms each up before serving it.

    A request or question keeps the view that it started with. Every view is audited, including the operator's.
    """

    _runtime: ServerRuntime

    def __init__(
        self,
        settings: Settings,
        executor: TaskExecutor | None,
        shards: ShardExecutor | None = None,
        user: str | None = None,
    ) -> None:
        """Start polling for snapshots. Warm-ups build the tables for the view of `user`."""
        corpus = Corpus(settings.corpus, **settings.model_dump(exclude={"corpus"}))
        runtime = ServerRuntime(corpus.store, executor, shards or LocalShardExecutor())
        AccessMethods.__init__(self, corpus.store, corpus.settings, runtime)  # Corpus.__init__ accepts only settings
        self._user = user
        self._warm_up_pool = ThreadPoolExecutor(1, "warming")
        self._warm_up_future: Future[None] | None = None
        self._warm_commit_id = ""
        audit_log.replay_spools(self.store, self.settings.cache_directory)
        threading.Thread(target=_poll_snapshots, args=[weakref.ref(self)], name="snapshots", daemon=True).start()

    @property
    def served_snapshot(self) -> Snapshot:
        """The snapshot that new requests read."""
        return self._runtime.served_snapshot

    def _warm_up_and_serve(self, snapshot: Snapshot) -> None:
        if snapshot.commit_id != self._warm_commit_id:
            _logger.info("warming up snapshot %d", snapshot.number)
            access = self.directory.get_directory(snapshot).get_access(self._user)
            warm_catalog(self._runtime.open_view(self.store, self.settings, snapshot, access))
            self._warm_commit_id = snapshot.commit_id
        self._runtime.serve_snapshot(snapshot)

    def serve_latest_snapshot(self) -> None:
        """Warm up the latest snapshot and serve it, blocking until both are done."""
        self._warm_up_pool.submit(self._warm_up_and_serve, self._runtime.fetch_latest_snapshot()).result()

    def poll_snapshot(self) -> None:
        """Start warming up the latest snapshot if it is due. Re-raise the error of the previous warm-up, if any."""
        snapshot = self._runtime.fetch_latest_snapshot()
        if snapshot.purges != self.served_snapshot.purges:
            self._runtime.serve_snapshot(snapshot)  # stop serving purged text now, even if requests must wait
        if (future := self._warm_up_future) and future.done():
            self._warm_up_future = None
            future.result()
        # Debounce: during a series of uploads, each would invalidate the warm-up for the previous one.
        idle_seconds = time.monotonic() - self._runtime.last_change_time
        is_due = snapshot.number > self.served_snapshot.number or idle_seconds > _WARM_UP_DEBOUNCE_SECONDS
        if not self._warm_up_future and snapshot.commit_id != self._warm_commit_id and is_due:
            self._warm_up_future = self._warm_up_pool.submit(self._warm_up_and_serve, snapshot)

    def is_warm(self) -> bool:
        """Return whether the latest snapshot in the store has been warmed up."""
        return self._warm_commit_id == self._runtime.fetch_latest_snapshot().commit_id

    def wait_for_background_work(self) -> None:
        """Block until the embedding and compaction submitted so far have finished."""
        self._runtime.wait_for_background_work()


def _poll_snapshots(corpus_reference: weakref.ref[ServedCorpus]) -> None:
    last_error = None
    while corpus := corpus_reference():
        try:
            corpus.poll_snapshot()
            if last_error and corpus.is_warm():
                last_error = None
        except Exception as error:  # the served snapshot remains valid after any error
            if str(error) != last_error:
                _logger.warning("cannot serve the latest snapshot: %s", error)
            last_error = str(error)
        del corpus
        time.sleep(_POLL_INTERVAL_SECONDS)
