"""Caches model responses in the corpus, so that a rerun does not repeat requests."""

import hashlib
import io
import json
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import polars as pl

from corpuscle.schemas.errors import ConflictError, MissingObjectError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.snapshot import Snapshot
from corpuscle.storage import snapshots
from corpuscle.storage.object_store import ObjectStore

_logger = logging.getLogger(__name__)

# Purge finds entries under reviews/ by content id and path, so each key or value must name its dependencies.
ENTRY_SCHEMA = pl.Schema({"key": pl.String(), "value": pl.String()})

_FLUSH_INTERVAL_SECONDS = 0.5
_MAX_TABLE_COUNT = 16


def compute_digest(*parts: object) -> str:
    """Return a 128-bit hexadecimal hash of the JSON encoding of `parts`."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def discard_if_purged(store: ObjectStore, snapshot: Snapshot, keys: Sequence[str]) -> None:
    """Delete `keys` and raise ConflictError if a purge was committed after `snapshot`.

    Call it after storing data derived from `snapshot`, because a purge erases only the objects that already exist.
    """
    if snapshots.load_snapshot(store).purges != snapshot.purges:
        store.delete_objects(keys)
        raise ConflictError("documents were purged during the review; rerun it")


def _read_tables(store: ObjectStore, prefix: str) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield the key and contents of each table under `prefix`, oldest first."""
    for stored_object in sorted(store.list_objects(f"{prefix}/"), key=lambda stored_object: stored_object.modified):
        if stored_object.key.endswith(".parquet"):
            try:
                data = store.get_object(stored_object.key)
            except MissingObjectError:
                _logger.debug("%s was compacted by another run after it was listed", stored_object.key)
                continue
            yield stored_object.key, pl.read_parquet(io.BytesIO(data))


class ResponseCache:
    """JSON values by key. Inside `flush_in_background`, new entries are stored within a second."""

    def __init__(self, store: ObjectStore, snapshot: Snapshot, kind: str, *identity: object) -> None:
        # With another parser or a new password, the same content may have other text.
        parsers = sorted({source.parser for source in snapshot.sources.values()})
        self._store = store
        self._snapshot = snapshot
        self._prefix = f"{ObjectPrefix.REVIEWS}/{kind}/{compute_digest(*identity, parsers)}"
        self._conflict_error: ConflictError | None = None
        tables = dict(_read_tables(store, self._prefix))
        self._table_keys = list(tables)
        self._loaded_entries = (
            pl.concat([ENTRY_SCHEMA.to_frame(), *tables.values()]).unique("key", keep="last").sort("key")
        )
        self._keys = self._loaded_entries["key"]
        self._values = self._loaded_entries["value"]
        self._pending_entries: list[tuple[str, str]] = []

    @property
    def is_empty(self) -> bool:
        return not len(self._keys)

    def get_value(self, key: str) -> Any:
        """Return the value that an earlier run stored for `key`, or None."""
        if len(self._keys) and (index := self._keys.search_sorted(key)) < len(self._keys) and self._keys[index] == key:
            return json.loads(self._values[index])
        return None

    def put_value(self, key: str, value: object) -> None:
        """Queue `value` for the next flush. Raise ConflictError if a flush has detected a purge."""
        if self._conflict_error:
            raise self._conflict_error
        self._pending_entries.append((key, json.dumps(value, ensure_ascii=False)))

    def _write_table(self, table: pl.DataFrame) -> None:
        try:
            discard_if_purged(self._store, self._snapshot, [self._store.add_table(self._prefix, table).key])
        except ConflictError as error:
            self._conflict_error = error
            raise

    def _flush_entries(self) -> None:
        if entries := self._pending_entries[:]:
            self._write_table(pl.DataFrame(entries, ENTRY_SCHEMA, orient="row"))
            del self._pending_entries[: len(entries)]

    @contextmanager
    def flush_in_background(self) -> Iterator[None]:
        """Compact the tables if there are many, then flush pending entries periodically and when the block exits."""
        if len(self._table_keys) > _MAX_TABLE_COUNT:
            _logger.info("compacting %d response cache tables", len(self._table_keys))
            self._write_table(self._loaded_entries)
            self._store.delete_objects(self._table_keys)
        stop_event = threading.Event()

        def flush_periodically() -> None:
            while not stop_event.wait(_FLUSH_INTERVAL_SECONDS):
                try:
                    self._flush_entries()
                except Exception as error:  # the entries stay pending, and the final flush raises
                    _logger.debug("flushing the response cache failed: %s", type(error).__name__)

        writer = threading.Thread(target=flush_periodically, daemon=True)
        writer.start()
        try:
            yield
        finally:
            stop_event.set()
            writer.join()
            self._flush_entries()
