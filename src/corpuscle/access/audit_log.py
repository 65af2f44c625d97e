"""The audit log: append-only objects, which only a purge rewrites."""

import atexit
import hashlib
import json
import logging
import re
import threading
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from corpuscle.access.audit_spool import Spool, SpoolLocation, replay_orphans
from corpuscle.schemas.errors import MissingObjectError, UnavailableError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.storage import outbox, snapshots
from corpuscle.storage.erasure import PurgeTarget
from corpuscle.storage.object_store import ObjectStore
from corpuscle.utils.paths import is_within

OPERATOR_NAME = "(operator)"  # a user name cannot contain parentheses
FILE_SYSTEM = "(file system)"

_FLUSH_INTERVAL_SECONDS = 1.0
_MAX_BUFFERED_EVENTS = 100_000
_KEY_TIME_FORMAT = "%Y%m%dT%H%M%S.%fZ"
_LISTING_WINDOW_DAYS = (1, 10, 100)  # a final listing covers all older events
_MAX_CONCURRENT_READS = 16
_OUTBOX_TOPIC = "audit"
_SHARING_ACTIONS = ("share", "unshare")  # their details name grantees and contain no document text

_logger = logging.getLogger(__name__)

AuditRecord = dict[str, Any]


def _create_event(user: str | None, action: str, paths: Sequence[str], details: Mapping[str, Any]) -> AuditRecord:
    return {
        "time": datetime.now(UTC),
        "user": user or OPERATOR_NAME,
        "action": action,
        "paths": list(paths),
        "details": dict(details),
    }


def _make_key(last_event: AuditRecord) -> str:
    return f"{ObjectPrefix.AUDIT}/{last_event['time']:{_KEY_TIME_FORMAT}}-{uuid.uuid4().hex[:12]}.jsonl"


def _write_events(store: ObjectStore, events: Sequence[AuditRecord]) -> None:
    store.create_object(_make_key(events[-1]), _serialize_events(events))


def _serialize_events(events: Sequence[AuditRecord]) -> bytes:
    return "".join(json.dumps(event, default=str) + "\n" for event in events).encode()


def _read_log_object(store: ObjectStore, key: str) -> bytes:
    try:
        return store.get_object(key)
    except MissingObjectError:
        _logger.debug("%s is missing; reading the object with which a purge replaced it", key)
    return store.get_object(_get_replacement_key(key))


def _get_replacement_key(key: str) -> str:
    return f"{key.rpartition('-')[0]}-{hashlib.sha256(key.encode()).hexdigest()[:12]}.jsonl"


def _find_superseded_keys(keys: Collection[str]) -> set[str]:
    """Return the objects that an interrupted purge replaced but did not delete."""
    listed_keys = set(keys)
    return {key for key in listed_keys if _get_replacement_key(key) in listed_keys}


def record_event(store: ObjectStore, user: str | None, action: str, paths: Sequence[str] = (), **details: Any) -> None:
    """Store an event synchronously.

    A purge selects events by `paths`, so `details` must contain no text of any other document.
    """
    _write_events(store, [_create_event(user, action, paths, details)])


@dataclass(frozen=True)
class ChangeEvent:
    """The audit event of a change. It is recorded if, and only if, the change's conditional write succeeds."""

    user: str | None
    action: str
    paths: Sequence[str] = ()
    details: Mapping[str, Any] = field(default_factory=dict)  # as for `record_event`, no text of any other document

    def commit_object(self, store: ObjectStore, key: str, data: bytes, **details: Any) -> bool:
        """Create `key` and record this event atomically. Return False if another writer created `key` first."""
        event = _create_event(self.user, self.action, self.paths, {**self.details, **details})
        payload = {"key": _make_key(event), "lines": _serialize_events([event]).decode()}
        entry = outbox.stage_entry(store, _OUTBOX_TOPIC, key, data, payload)
        is_committed = outbox.commit_object(store, key, data)
        with outbox.log_failure(f"deliver {entry.key} to the audit log, which `corpuscle audit` will retry"):
            if is_committed:
                _deliver_entry(store, entry)
            outbox.delete_entries(store, [entry])
        return is_committed

    def record_event(self, store: ObjectStore) -> None:
        """Record the event of a request that changed nothing, and so has no conditional write."""
        record_event(store, self.user, self.action, self.paths, **self.details)


def _deliver_entry(store: ObjectStore, entry: outbox.OutboxEntry) -> None:
    """Copy a committed event into the log. The key is fixed when the entry is staged, so this is idempotent."""
    store.create_object(entry.payload["key"], entry.payload["lines"].encode())


def _deliver_outbox(store: ObjectStore) -> list[outbox.OutboxEntry]:
    """Deliver the events that interrupted writers committed, and return the entries that can now be deleted."""
    committed, aborted = outbox.read_entries(store, _OUTBOX_TOPIC)
    for entry in committed:
        _deliver_entry(store, entry)
    return [*committed, *aborted]


class EventBuffer:
    """Batches the events of reads, which are too many to get one object each. Thread-safe."""

    def __init__(self) -> None:
        self._pending: dict[str, tuple[ObjectStore, list[AuditRecord]]] = {}  # by corpus URI
        self._spools: dict[str, Spool] = {}  # by corpus URI; each has the events in `_pending`
        self._lock = threading.Lock()
        self._flush_lock = threading.Lock()

    def append_event(self, store: ObjectStore, event: AuditRecord, spool_location: SpoolLocation | None) -> None:
        """Buffer `event` and spool it. Raise UnavailableError if `_MAX_BUFFERED_EVENTS` are already pending."""
        with self._lock:
            if not self._pending:
                self._schedule_flush()
            events = self._pending.setdefault(store.uri, (store, []))[1]
            if len(events) >= _MAX_BUFFERED_EVENTS:
                raise UnavailableError(
                    f"the audit log in {store.uri} cannot be written; check the storage's permissions"
                )
            events.append(event)
            if spool_location and store.uri not in self._spools:
                self._spools[store.uri] = Spool(spool_location, store.uri)
            if spool := self._spools.get(store.uri):
                spool.append_lines(_serialize_events([event]))

    def flush_events(self, reschedule: bool = False) -> None:
        """Store the pending events. With `reschedule`, schedule another flush if any remain."""
        with self._flush_lock:
            with self._lock:
                batches = [(store, list(events)) for store, events in self._pending.values()]
            for store, events in batches:
                try:
                    _write_events(store, events)
                except UnavailableError as error:
                    _logger.warning("cannot write the audit log: %s", error)
                    continue
                with self._lock:
                    unstored_events = self._pending[store.uri][1]
                    del unstored_events[: len(events)]
                    self._rotate_spool(store.uri, unstored_events)
                    if not unstored_events:
                        del self._pending[store.uri]
        with self._lock:
            if self._pending and reschedule:
                self._schedule_flush()

    def _schedule_flush(self) -> None:
        timer = threading.Timer(_FLUSH_INTERVAL_SECONDS, self.flush_events, kwargs={"reschedule": True})
        timer.daemon = True
        timer.start()

    def _rotate_spool(self, corpus_uri: str, unstored_events: Sequence[AuditRecord]) -> None:
        """Replace the corpus's spool with one that has only `unstored_events`. The caller holds `_lock`."""
        if old_spool := self._spools.pop(corpus_uri, None):
            if unstored_events:
                self._spools[corpus_uri] = Spool(old_spool.location, corpus_uri)
                self._spools[corpus_uri].append_lines(_serialize_events(unstored_events))
            old_spool.delete_file()


# One per process, so that a purge or an audit through one `Corpus` sees the events buffered through another.
_event_buffer = EventBuffer()


def buffer_event(
    store: ObjectStore,
    user: str | None,
    action: str,
    paths: Sequence[str],
    details: Mapping[str, Any],
    spool_location: SpoolLocation | None = None,
) -> None:
    """Buffer the event of a read. It is stored within a second, or when the process ends.

    With `spool_location`, the event also survives a kill, and `replay_spools` stores it.
    """
    _event_buffer.append_event(store, _create_event(user, action, paths, details), spool_location)


@atexit.register
def flush_events() -> None:
    """Store the events that this process has buffered."""
    _event_buffer.flush_events()


def replay_spools(store: ObjectStore, cache_directory: Path) -> None:
    """Store the events that killed processes left in `cache_directory`."""

    def store_lines(lines: list[bytes], purge_count: int) -> None:
        events = []
        for line in lines:
            try:
                event = json.loads(line)
                events.append({**event, "time": datetime.fromisoformat(event["time"])})
            except ValueError:  # a power failure can damage a line
                _logger.info("skipping a damaged line of an audit spool")
        # A later purge could not redact the spooled events, and its paths are unknown.
        if snapshots.load_snapshot(store).purges != purge_count:
            events = [{**event, "paths": [], "details": _redact_details(event["details"])} for event in events]
        if events:
            _write_events(store, events)

    with outbox.log_failure("store the audit events of a killed process"):
        replay_orphans(cache_directory, store.uri, store_lines)


def _redact_details(details: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in details.items() if isinstance(value, int)} | {"purged": True}


def _iter_key_batches(store: ObjectStore, since: datetime | None) -> Iterator[list[str]]:
    """Yield batches of keys, latest first. Most callers stop early, so recent days are listed first."""
    earliest_key = (
        f"{ObjectPrefix.AUDIT}/{since.astimezone(UTC):{_KEY_TIME_FORMAT}}" if since and 1970 < since.year < 9999 else ""
    )
    window_starts = (
        f"{ObjectPrefix.AUDIT}/{datetime.now(UTC) - timedelta(days):{_KEY_TIME_FORMAT}}"
        for days in _LISTING_WINDOW_DAYS
    )
    end = None
    for start in [*(start for start in window_starts if start > earliest_key), earliest_key]:
        listed_keys = {stored.key for stored in store.list_objects(f"{ObjectPrefix.AUDIT}/", after=start)}
        listed_keys -= _find_superseded_keys(listed_keys)
        keys = sorted(
            (key for key in listed_keys if key.endswith(".jsonl") and (end is None or key < end)), reverse=True
        )
        yield from (keys[index : index + _MAX_CONCURRENT_READS] for index in range(0, len(keys), _MAX_CONCURRENT_READS))
        end = start


def iter_events(store: ObjectStore, since: datetime | None = None) -> Iterator[AuditRecord]:
    """Yield the events of the objects written after `since`, latest first. A key has its last event's time."""
    flush_events()
    finished_entries = _deliver_outbox(store)
    with outbox.log_failure("delete delivered outbox entries"):
        outbox.delete_entries(store, finished_entries)
    with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
        for keys in _iter_key_batches(store, since):
            for data in pool.map(lambda key: _read_log_object(store, key), keys):
                yield from map(json.loads, reversed(data.splitlines()))


def redact_events(store: ObjectStore, target: PurgeTarget) -> None:
    """Redact the events that refer to `target`.

    Such an event retains its user, action and time, and its purged paths become `target.path`. The text in its details
    is removed, because a query that matched a document contains words of that document.
    """
    mention_pattern = re.compile(rf"(?<![\w-]){target.path_pattern.pattern}")

    def redact_event(event: AuditRecord) -> AuditRecord:
        paths = [
            target.path if any(is_within(path, name) for name in target.paths) else path for path in event["paths"]
        ]
        details = event["details"]
        if target.path not in paths and not any(mention_pattern.search(str(value)) for value in details.values()):
            return event
        if event["action"] not in _SHARING_ACTIONS:
            details = _redact_details(details)
        return {**event, "paths": list(dict.fromkeys([*paths, target.path])), "details": details}

    def rewrite_object(key: str) -> None:
        data = _read_log_object(store, key)
        if not target.path_pattern.search(data.decode()):
            return
        redacted_data = _serialize_events([redact_event(json.loads(line)) for line in data.splitlines()])
        if redacted_data != data:
            store.create_object(_get_replacement_key(key), redacted_data)
            store.delete_objects([key])

    flush_events()
    outbox.delete_entries(store, _deliver_outbox(store))  # an entry left behind would restore the purged paths
    keys = {stored.key for stored in store.list_objects(f"{ObjectPrefix.AUDIT}/") if stored.key.endswith(".jsonl")}
    superseded_keys = _find_superseded_keys(keys)
    store.delete_objects(sorted(superseded_keys))
    with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
        list(pool.map(rewrite_object, sorted(keys - superseded_keys)))
