"""The numbered versions of a corpus's directory, and the conditional write that adds one.

A move or a delete is committed by a snapshot, with its relocation of shares in the outbox. Until a version of the
directory includes that relocation, every reader applies it in memory, so files and shares always change together.
"""

import logging
import time
import uuid
from collections.abc import Callable
from pathlib import PurePosixPath

from pydantic import ValidationError

from corpuscle.access.audit_log import ChangeEvent
from corpuscle.access.directory import Directory, Relocation
from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.snapshot import Snapshot
from corpuscle.storage import outbox, snapshots
from corpuscle.storage.erasure import PurgeTarget
from corpuscle.storage.latest_version_cache import LatestVersionCache
from corpuscle.storage.local_store import LocalStore
from corpuscle.storage.numbered_objects import find_last_number
from corpuscle.storage.object_store import ObjectStore

_logger = logging.getLogger(__name__)

_REMOTE_TTL_SECONDS = 0.25
_OUTBOX_TOPIC = "relocation"


def _get_ttl_seconds(store: ObjectStore) -> float:
    """Return how long a reader may cache the directory. On a local store, revalidation is nearly free."""
    return 0 if isinstance(store, LocalStore) else _REMOTE_TTL_SECONDS


def _load_stored_directory(store: ObjectStore) -> Directory:
    if not (number := find_last_number(store, ObjectPrefix.PEOPLE)):
        return Directory()
    try:
        return Directory.model_validate_json(store.get_object(f"{ObjectPrefix.PEOPLE}/{number}.json"))
    except ValidationError as error:
        raise UnavailableError(f"{store.uri}/people/{number}.json is damaged; restore it from a backup") from error


def _load_relocated_directory(store: ObjectStore, last_relocation: int) -> Directory:
    """Load the latest version, with the relocations of the snapshots up to `last_relocation` applied."""
    # The outbox is read first: an entry is deleted only after a stored version includes it.
    entries = outbox.read_entries(store, _OUTBOX_TOPIC)[0]
    directory = _load_stored_directory(store)
    for entry in sorted(entries, key=_get_snapshot_number):
        if directory.last_relocation < _get_snapshot_number(entry) <= last_relocation:
            directory.apply_relocation(Relocation.model_validate(entry.payload))
    directory.last_relocation = max(directory.last_relocation, last_relocation)
    return directory


def _get_snapshot_number(entry: outbox.OutboxEntry) -> int:
    return int(PurePosixPath(entry.commit_key).stem)


def load_directory(store: ObjectStore) -> Directory:
    """Return the directory that applies to the latest snapshot."""
    snapshot = snapshots.find_latest_snapshot(store)  # also rejects a later format, whose fields an update would drop
    directory = _load_stored_directory(store)
    if snapshot and directory.last_relocation < snapshot.last_relocation:
        return _load_relocated_directory(store, snapshot.last_relocation)
    return directory


def _commit_directory(store: ObjectStore, directory: Directory, event: ChangeEvent | None = None) -> bool:
    directory.number += 1
    directory.commit_id = uuid.uuid4().hex
    commit = event.commit_object if event else outbox.commit_object
    return commit(store, f"{ObjectPrefix.PEOPLE}/{directory.number}.json", directory.model_dump_json().encode())


def commit_update(store: ObjectStore, change: Callable[[Directory], object], event: ChangeEvent) -> Directory:
    """Apply `change` to the latest version and commit it, retrying if another writer commits first.

    `event` is recorded atomically with the new version. The call waits for the cache TTL, so every reader sees the
    result once it returns.
    """
    while True:
        directory = load_directory(store)
        original_json = directory.model_dump_json()
        change(directory)
        if directory.model_dump_json() == original_json:
            event.record_event(store)
            return directory
        if _commit_directory(store, directory, event):
            time.sleep(_get_ttl_seconds(store))
            return Directory.model_validate_json(directory.model_dump_json())  # without stale cached properties
        _logger.info("another writer committed directory version %d first; retrying", directory.number)


def stage_relocation(store: ObjectStore, relocation: Relocation, snapshot_key: str, snapshot_data: bytes) -> None:
    """Make `relocation` conditional on a snapshot, which must set `last_relocation` to its own number."""
    outbox.stage_entry(store, _OUTBOX_TOPIC, snapshot_key, snapshot_data, relocation.model_dump())


def deliver_relocations(store: ObjectStore) -> None:
    """Store a version that includes every committed relocation, and delete their outbox entries."""
    committed, aborted = outbox.read_entries(store, _OUTBOX_TOPIC)
    last_relocation = max(map(_get_snapshot_number, committed), default=0)
    while committed and (stored := _load_stored_directory(store)).last_relocation < last_relocation:
        directory = _load_relocated_directory(store, last_relocation)
        if directory.number == stored.number and _commit_directory(store, directory):
            if directory.shares != stored.shares:  # a server may still be warming the snapshot
                time.sleep(_get_ttl_seconds(store))
            break
    outbox.delete_entries(store, [*committed, *aborted])


def erase_pending_relocations(store: ObjectStore, target: PurgeTarget) -> None:
    """Deliver and delete every pending relocation, because its outbox entry may contain a path of `target`."""
    deliver_relocations(store)


class CurrentDirectory:
    """Provides the directory that applies to a snapshot, cached for `_get_ttl_seconds`."""

    def __init__(self, store: ObjectStore, get_snapshot: Callable[[], Snapshot | None]) -> None:
        """Create the cache. `get_snapshot` returns the default snapshot of `get_directory`."""
        self._store = store
        self._get_snapshot = get_snapshot
        self._stored = LatestVersionCache(store, ObjectPrefix.PEOPLE, _load_stored_directory, _get_ttl_seconds(store))
        self._relocated: Directory | None = None

    def get_directory(self, snapshot: Snapshot | None = None) -> Directory:
        """Return the latest directory, with every relocation up to `snapshot` applied."""
        snapshot = snapshot or self._get_snapshot()
        last_relocation = snapshot.last_relocation if snapshot else 0
        stored = self._stored.get_latest()
        if stored.last_relocation >= last_relocation:
            return stored
        relocated = self._relocated
        if relocated is None or relocated.number < stored.number or relocated.last_relocation < last_relocation:
            relocated = _load_relocated_directory(self._store, last_relocation)
            self._relocated = relocated
        return relocated

    def get_accounts(self) -> Directory:
        """Return the directory for its users, tokens and groups only, which no relocation affects."""
        return self._stored.get_latest()

    def get_cached_accounts(self) -> Directory | None:
        """Return the result of `get_accounts`, or None if that call would block."""
        return self._stored.get_if_fresh()
