"""The numbered snapshots of a corpus, and the conditional write that commits a new one."""

import json
import logging
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, Protocol, TypedDict

from corpuscle.schemas.errors import CorpuscleError, NotFoundError, UnavailableError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.snapshot import (
    FORMAT_VERSION,
    EmbedderConfig,
    Erasures,
    Hold,
    ObjectRef,
    Segment,
    Snapshot,
    SourceRecord,
)
from corpuscle.storage import outbox
from corpuscle.storage.numbered_objects import find_last_number
from corpuscle.storage.object_store import ObjectStore

_logger = logging.getLogger(__name__)

_MAX_CONCURRENT_READS = 8


class CommitEvent(Protocol):
    """An event that is recorded atomically with a commit."""

    def commit_object(self, store: ObjectStore, key: str, data: bytes, **details: Any) -> bool:
        """Create `key` and record the event. Return False if another writer created `key` first."""
        ...


class SnapshotUpdate(TypedDict, total=False):
    """The fields of a snapshot that a commit sets. The others are carried forward."""

    embedder: EmbedderConfig
    sources: dict[str, SourceRecord]
    segments: tuple[Segment, ...]
    holds: dict[str, Hold]
    tombstones: tuple[str, ...]
    purges: int
    erasures: ObjectRef
    oldest: int
    held: tuple[int, ...]
    last_relocation: int
    retired_versions: dict[str, ObjectRef]


def get_snapshot_key(number: int) -> str:
    """Return the object key of snapshot `number`."""
    return f"{ObjectPrefix.SNAPSHOTS}/{number}.json"


def list_snapshot_numbers(store: ObjectStore) -> range:
    """Return the numbers of all snapshots, including expired ones."""
    return range(1, find_last_number(store, ObjectPrefix.SNAPSHOTS) + 1)


def _read_snapshot(store: ObjectStore, number: int) -> Snapshot:
    data = store.get_object(get_snapshot_key(number))
    try:
        format_version = json.loads(data)["format"]
        if format_version > FORMAT_VERSION:
            raise CorpuscleError(
                f"{store.uri} has storage format {format_version}, not {FORMAT_VERSION}; upgrade Corpuscle"
            )
        return Snapshot.model_validate_json(data)
    except (ValueError, KeyError, TypeError) as error:
        raise UnavailableError(
            f"{store.uri}/{get_snapshot_key(number)} is damaged; restore it from a backup"
        ) from error


def find_latest_snapshot(store: ObjectStore) -> Snapshot | None:
    """Return the latest snapshot, or None if the corpus has none."""
    numbers = list_snapshot_numbers(store)
    return _read_snapshot(store, numbers[-1]) if numbers else None


def load_snapshot(store: ObjectStore, number: int | None = None) -> Snapshot:
    """Return snapshot `number`, or the latest, without the content that was purged after it.

    Raises:
        NotFoundError: The corpus or the snapshot does not exist, or the snapshot has expired.
    """
    latest = find_latest_snapshot(store)
    if latest is None:
        raise NotFoundError(f"there is no corpus at {store.uri}; run `corpuscle ingest SOURCE`, or set --corpus")
    if number is None or number == latest.number:
        return latest
    if not 0 < number < latest.number:
        raise NotFoundError(f"there is no snapshot {number}; the newest is {latest.number}")
    if number < latest.oldest and number not in latest.held:
        raise NotFoundError(f"snapshot {number} has expired; the oldest is {latest.list_readable_numbers()[0]}")
    return _apply_latest_state(_read_snapshot(store, number), latest, load_erasures(store, latest))


def load_history(store: ObjectStore, latest: Snapshot, numbers: Sequence[int] | None = None) -> list[Snapshot]:
    """Return the snapshots `numbers`, as `load_snapshot` does. The default is all unexpired ones, oldest first."""
    requested_numbers = latest.list_readable_numbers() if numbers is None else numbers
    erasures = load_erasures(store, latest)
    with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
        return list(
            pool.map(
                lambda number: _apply_latest_state(_read_snapshot(store, number), latest, erasures), requested_numbers
            )
        )


def load_erasures(store: ObjectStore, latest: Snapshot | None) -> Erasures:
    """Return the replacement objects that purges recorded up to `latest`."""
    return (
        Erasures.model_validate_json(store.fetch_object(latest.erasures)) if latest and latest.erasures else Erasures()
    )


def replace_erased_objects(snapshot: Snapshot, erasures: Erasures) -> SnapshotUpdate:
    """Return the sources and segments of `snapshot`, with each erased object replaced or removed."""

    def replace_file_tables(source: SourceRecord) -> tuple[ObjectRef, ...]:
        return tuple(filter(None, (erasures.files.get(ref.key, ref) for ref in source.files)))

    def replace_segment(original: Segment) -> Segment | None:
        replacement = erasures.segments.get(original.id, original)
        return replacement.model_copy(update={"vectors": None}) if replacement and not original.vectors else replacement

    return SnapshotUpdate(
        sources={
            mount: source.model_copy(update={"files": replace_file_tables(source)})
            for mount, source in snapshot.sources.items()
        },
        segments=tuple(filter(None, map(replace_segment, snapshot.segments))),
    )


def _apply_latest_state(snapshot: Snapshot, latest: Snapshot, erasures: Erasures) -> Snapshot:
    corpus_state = {
        name: getattr(latest, name) for name in ("holds", "tombstones", "purges", "erasures", "last_relocation")
    }
    return snapshot.model_copy(update={**replace_erased_objects(snapshot, erasures), **corpus_state})


def commit_snapshot(
    store: ObjectStore,
    operation: str,
    change: Callable[[Snapshot | None], SnapshotUpdate],
    event: CommitEvent | None = None,
    before_write: Callable[[str, bytes], object] | None = None,
) -> Snapshot:
    """Commit the latest snapshot with the fields that `change` returns, and return the new snapshot.

    If another writer commits first, `change` is called again with that writer's snapshot. `event` is recorded
    atomically with the snapshot. `before_write` receives the key and the bytes of each attempt, to stage other outbox
    entries.
    """
    while True:
        base = find_latest_snapshot(store)
        if base is None:
            _require_conditional_writes(store)
        base_state = dict(base or {})
        state = {**base_state, **change(base)}
        if base and state == base_state:
            return base
        snapshot = Snapshot.model_validate(
            {
                **state,
                "number": base.number + 1 if base else 1,
                "commit_id": uuid.uuid4().hex,
                "created": datetime.now(UTC),
                "operation": operation,
            }
        )
        key = get_snapshot_key(snapshot.number)
        data = snapshot.model_dump_json().encode()
        if before_write:
            before_write(key, data)
        if event:
            is_committed = event.commit_object(store, key, data, snapshot=snapshot.number)
        else:
            is_committed = outbox.commit_object(store, key, data)
        if is_committed:
            _logger.info("committed snapshot %d", snapshot.number)
            return snapshot
        _logger.info("another writer committed snapshot %d first; retrying", snapshot.number)


def commit_update(
    store: ObjectStore, operation: str, change: Callable[[Snapshot], SnapshotUpdate], event: CommitEvent | None = None
) -> Snapshot:
    """Call `commit_snapshot` on an existing corpus. Raise NotFoundError if it has no snapshot."""
    return commit_snapshot(store, operation, lambda base: change(base or load_snapshot(store)), event)


def _require_conditional_writes(store: ObjectStore) -> None:
    key = f"{ObjectPrefix.DRAFTS}/{uuid.uuid4().hex}"
    store.create_object(key, b"")
    is_overwritten = store.create_object(key, b"")
    store.delete_objects([key])
    if is_overwritten:
        raise UnavailableError(f"{store.uri} ignores If-None-Match, so writers could lose data; use another store")
