"""Checkpoints of a writer's uncommitted work, and the retry of commit conflicts.

A run is stored under `runs/<purge count>/<topic>/<attempt>/`. Its objects let the next run resume after a crash, and
protect the uncommitted outputs from gc. Attempts at the same work share a topic, and each loads the checkpoints of the
others. A checkpoint is written after the objects that it references, so those objects are complete.
"""

import hashlib
import logging
import re
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from pydantic import BaseModel

from corpuscle.schemas.errors import MissingObjectError, UnavailableError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.snapshot import Snapshot
from corpuscle.storage import snapshots
from corpuscle.storage.object_store import ObjectStore
from corpuscle.storage.outbox import log_failure

_logger = logging.getLogger(__name__)

RUN_KEY = re.compile(rf"{ObjectPrefix.RUNS}/(?P<topic>(?P<purges>\d+)/[0-9a-f]{{16}})/[0-9a-f]{{32}}/.+")
_MAX_ATTEMPTS = 8
_MAX_CONCURRENT_READS = 16


class CommitConflictError(UnavailableError):
    """Another writer changed the state that this operation depends on, so the operation must be planned again."""

    def __init__(self, message: str = "the commit conflicts with concurrent writers; rerun the command") -> None:
        super().__init__(message)


def hash_names(*names: str) -> str:
    """Return a hash of `names` as 16 hexadecimal digits."""
    return hashlib.sha256("\0".join(names).encode(errors="surrogateescape")).hexdigest()[:16]


class RunCheckpoints:
    """The checkpoints of one attempt. The `with` block deletes them on success and retains them on an error."""

    def __init__(self, store: ObjectStore, base: Snapshot | None, *topic: str) -> None:
        self._store = store
        self._purge_count = base.purges if base else 0
        self._topic_prefix = f"{ObjectPrefix.RUNS}/{self._purge_count}/{hash_names(*topic)}/"
        self.prefix = self._topic_prefix + uuid.uuid4().hex
        self._marker_keys = {f"{self.prefix}/open"}  # `load_checkpoints` adds the markers of earlier attempts
        self._earlier_keys = self._list_keys()

    def _list_keys(self) -> set[str]:
        return {stored.key for stored in self._store.list_objects(self._topic_prefix)}

    def __enter__(self) -> Self:
        self._store.create_object(f"{self.prefix}/open", b"")
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.delete_checkpoints()
        elif isinstance(error, MissingObjectError):
            self._require_markers()

    def save_checkpoint(self, kind: str, name: str, checkpoint: BaseModel) -> None:
        """Store `checkpoint` under `kind` and `name`. The objects that it references must already be stored."""
        self._store.create_object(f"{self.prefix}/{kind}-{name}.json", checkpoint.model_dump_json().encode())

    def load_checkpoints[Checkpoint: BaseModel](self, kind: str, model: type[Checkpoint]) -> dict[str, Checkpoint]:
        """Return the checkpoints of `kind` that earlier attempts saved, by name."""
        matches = (re.search(rf"/{kind}-(\w+)\.json$", key) for key in sorted(self._earlier_keys))
        keys = {match[1]: match.string for match in matches if match}
        self._marker_keys |= {f"{key.rpartition('/')[0]}/open" for key in keys.values()} & self._earlier_keys
        if keys:
            _logger.info("loading %s checkpoints of earlier attempts: %d", kind, len(keys))
        with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
            checkpoints = map(model.model_validate_json, pool.map(self._store.get_object, keys.values()))
            return dict(zip(keys, checkpoints, strict=True))

    def check_conflicts(self, latest: Snapshot | None) -> None:
        """Raise CommitConflictError if a purge has run or the outputs were deleted. Call it during the commit."""
        if (latest.purges if latest else 0) != self._purge_count:
            raise CommitConflictError
        self._require_markers()

    def _require_markers(self) -> None:
        if not self._marker_keys <= self._list_keys():
            raise CommitConflictError

    def delete_checkpoints(self) -> None:
        """Delete this attempt, and the attempts that have written nothing since it started.

        This runs after the commit, so a failure is only logged. `gc` deletes the remaining objects.
        """
        with log_failure(f"delete the finished run {self.prefix}"):
            keys = self._list_keys()
            active_prefixes = {key.rpartition("/")[0] for key in keys - self._earlier_keys} - {self.prefix}
            delete_runs(self._store, [key for key in keys if key.rpartition("/")[0] not in active_prefixes])


def delete_runs(store: ObjectStore, keys: list[str]) -> None:
    """Delete `keys` in a crash-safe order: markers, then checkpoints, then the objects that they reference."""
    for suffix in ("/open", ".json"):
        store.delete_objects([key for key in keys if key.endswith(suffix)])
    store.delete_objects([key for key in keys if not key.endswith(("/open", ".json"))])


def retry_on_conflict[T](
    store: ObjectStore, operation: Callable[[], T], on_conflict: Callable[[], object] = lambda: None
) -> T:
    """Call `operation` until it commits without a conflict, at most `_MAX_ATTEMPTS` times.

    `operation` must start from the latest snapshot. `on_conflict` is called before each retry.
    """
    for attempt in range(1, _MAX_ATTEMPTS):
        initial_numbers = snapshots.list_snapshot_numbers(store)
        try:
            return operation()
        except CommitConflictError:
            _logger.info("commit conflict in attempt %d of %d; retrying", attempt, _MAX_ATTEMPTS)
        except MissingObjectError:
            if snapshots.list_snapshot_numbers(store) == initial_numbers:  # no commit, so gc did not delete the object
                raise
            _logger.info("a concurrent writer deleted an object in attempt %d of %d; retrying", attempt, _MAX_ATTEMPTS)
        on_conflict()
    return operation()
