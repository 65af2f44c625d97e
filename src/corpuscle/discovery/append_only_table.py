"""An append-only table outside snapshots. Each append is one conditional write, so concurrent writers are safe."""

import io
import logging
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import polars as pl

from corpuscle.access.audit_log import ChangeEvent
from corpuscle.schemas.errors import MissingObjectError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.storage.object_store import ObjectStore
from corpuscle.storage.outbox import commit_object, log_failure

_logger = logging.getLogger(__name__)

_ENTRIES_PER_CHECKPOINT = 50


class AppendOnlyTable:
    """A sequence of numbered Parquet entries. A checkpoint, `N.sum.parquet`, has the rows of entries 1 to N."""

    def __init__(self, store: ObjectStore, name: str, schema: pl.Schema) -> None:
        self._store = store
        self._prefix = f"{ObjectPrefix.DISCOVERY}/{name}/"
        self._schema = schema

    def read_rows(self) -> pl.DataFrame:
        """Return all rows, in the order in which they were appended."""
        return self._read_state()[1]

    def append_rows(
        self, build_rows: Callable[[pl.DataFrame], pl.DataFrame], event: ChangeEvent | None = None
    ) -> pl.DataFrame:
        """Append and return the rows that `build_rows` computes from the existing rows; call it again on a conflict.

        If any row is appended, `event` is recorded atomically with it, with the row count as `changed`.
        """
        while True:
            entry_count, table = self._read_state()
            rows = build_rows(table).select(self._schema.names()).cast(self._schema)
            if rows.is_empty():
                return rows
            entry_number = entry_count + 1
            key = f"{self._prefix}{entry_number:010}"
            data = _encode_parquet(rows)
            if event:
                is_committed = event.commit_object(self._store, f"{key}.parquet", data, changed=rows.height)
            else:
                is_committed = commit_object(self._store, f"{key}.parquet", data)
            if is_committed:
                if entry_number % _ENTRIES_PER_CHECKPOINT == 0:
                    with log_failure(f"write the checkpoint {key}.sum.parquet"):
                        self._store.create_object(f"{key}.sum.parquet", _encode_parquet(pl.concat([table, rows])))
                        # The previous checkpoint is retained for concurrent readers.
                        outdated_number = entry_number - 2 * _ENTRIES_PER_CHECKPOINT
                        self._store.delete_objects([f"{self._prefix}{outdated_number:010}.sum.parquet"])
                return rows
            _logger.debug("another writer created %s.parquet; retrying the append", key)

    def rewrite_rows(self, transform: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
        """Write the result of `transform` as a checkpoint and delete every earlier object. Purge uses this.

        An `append_rows` call that began earlier may then take a freed entry number, which is never read, so its
        caller must append once more.
        """
        while True:
            entry_count, table = self._read_state()
            name = f"{entry_count + 1:010}"
            if self._store.create_object(f"{self._prefix}{name}.parquet", _encode_parquet(table.clear())):
                self._store.create_object(f"{self._prefix}{name}.sum.parquet", _encode_parquet(transform(table)))
                self._store.delete_objects(
                    [self._prefix + old_name for old_name in self._list_names() if old_name < name]
                )
                return
            _logger.debug("another writer created %s%s.parquet; retrying the rewrite", self._prefix, name)

    def _list_names(self) -> list[str]:
        return [stored.key.removeprefix(self._prefix) for stored in self._store.list_objects(self._prefix)]

    def _read_state(self) -> tuple[int, pl.DataFrame]:
        """Return the entry count and all rows."""
        while True:
            names = self._list_names()
            try:
                return self._read_entries(names)
            except MissingObjectError:
                if self._list_names() == names:
                    raise
                _logger.debug("%s was rewritten during a read; retrying", self._prefix)

    def _read_entries(self, names: list[str]) -> tuple[int, pl.DataFrame]:
        entry_count = max((int(name[:10]) for name in names if name.endswith(".parquet")), default=0)
        checkpoint_number = max((int(name[:10]) for name in names if name.endswith(".sum.parquet")), default=0)
        stems = [f"{checkpoint_number:010}.sum"] if checkpoint_number else []
        # Numbers are generated, not taken from the listing, so that a missing entry raises instead of being skipped.
        stems += [f"{number:010}" for number in range(checkpoint_number + 1, entry_count + 1)]
        with ThreadPoolExecutor(8) as pool:
            tables = pool.map(
                lambda stem: pl.read_parquet(self._store.get_object(f"{self._prefix}{stem}.parquet")), stems
            )
            return entry_count, pl.concat([self._schema.to_frame(), *tables])


def _encode_parquet(table: pl.DataFrame) -> bytes:
    """Serialize `table` with a random id, so that no two writes have the same bytes."""
    buffer = io.BytesIO()
    table.write_parquet(buffer, metadata={"write": uuid.uuid4().hex})
    return buffer.getvalue()
