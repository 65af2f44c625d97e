"""The parts of a Corpus that differ between a command and a server."""

import functools
import threading
from collections.abc import Collection, Generator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cachetools import LRUCache

from corpuscle.access.permissions import Access
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import Snapshot
from corpuscle.workspace.notes import NOTE_SUFFIXES

if TYPE_CHECKING:
    from corpuscle.corpus.view import View
    from corpuscle.ingest.executor import TaskExecutor
    from corpuscle.storage.object_store import ObjectStore

_VIEW_CACHE_SIZE = 256

type _ViewKey = tuple[str, int, Access]  # the snapshot's commit id, its purge count, and the user's access


class ViewCache:
    """A thread-safe cache of each user's latest view. Older views are dropped because they keep files open."""

    def __init__(self) -> None:
        self._by_user: LRUCache[str | None, tuple[_ViewKey, View]] = LRUCache(_VIEW_CACHE_SIZE)
        self._lock = threading.Lock()

    def get_view(self, user: str | None, key: _ViewKey) -> View | None:
        """Return the cached view of `user` if it was stored under `key`, otherwise None."""
        with self._lock:
            cached_key, view = self._by_user.get(user, (None, None))
        return view if cached_key == key else None

    def put_view(self, user: str | None, key: _ViewKey, view: View) -> None:
        """Replace the cached view of `user`."""
        with self._lock:
            self._by_user[user] = (key, view)

    def clear(self) -> None:
        """Drop every cached view."""
        with self._lock:
            self._by_user.clear()


class CorpusRuntime:
    """Loads snapshots on demand, and finishes all of a change's work before returning. A server passes a subclass."""

    @functools.cached_property
    def view_cache(self) -> ViewCache:
        return ViewCache()

    def get_default_snapshot(self, store: ObjectStore) -> Snapshot | None:
        """Return the snapshot that reads use by default, or None if the corpus has none."""
        from corpuscle.storage import snapshots

        return snapshots.find_latest_snapshot(store)

    def load_snapshot(self, store: ObjectStore, number: int | None) -> Snapshot:
        """Return snapshot `number`, or the default snapshot for None."""
        from corpuscle.storage import snapshots

        return snapshots.load_snapshot(store, number)

    def advance_to_latest_snapshot(self) -> None:
        """Make the latest snapshot the default, as a change requires. Without a cached snapshot, it already is."""

    def open_view(self, store: ObjectStore, settings: Settings, snapshot: Snapshot, access: Access) -> View:
        """Return a new view, which is audited unless it is the operator's."""
        from corpuscle.corpus.audited_view import AuditedView
        from corpuscle.corpus.view import View

        return (AuditedView if access.user else View)(store, settings, snapshot, access)

    def ensure_first_snapshot(self, store: ObjectStore, settings: Settings) -> None:
        """Commit an empty snapshot if there is none, so that a corpus can start from uploads alone."""
        from corpuscle.storage import snapshots

        if not snapshots.list_snapshot_numbers(store):
            from corpuscle.models.encoders.model_cache import resolve_embedder_config

            embedder = resolve_embedder_config(settings, None)
            snapshots.commit_snapshot(store, "create", lambda base: {} if base else {"embedder": embedder})

    @contextmanager
    def open_parse_executor(self, path: str) -> Generator[TaskExecutor]:
        """Yield the executor that parses `path`. Any file but a note can crash its parser, so it gets a Ray worker."""
        if path.lower().endswith(NOTE_SUFFIXES):
            from corpuscle.ingest.executor import LocalExecutor

            yield LocalExecutor()
        else:
            from corpuscle.ray_jobs.task_executor import RayExecutor

            with RayExecutor() as executor:
                yield executor

    def embed_and_compact(self, settings: Settings, executor: TaskExecutor, segment_ids: Collection[str]) -> None:
        """Embed the segments that a change added, and compact the corpus."""
        from corpuscle.workspace.uploads import embed_and_compact

        embed_and_compact(settings, executor, segment_ids)
