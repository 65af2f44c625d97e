"""A column of a Parquet object, decoded on demand into a sparse local file, one row group at a time."""

import io
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.snapshot import ObjectRef
from corpuscle.storage.disk_cache import DiskCache, map_array, write_arrays
from corpuscle.storage.object_store import DamagedObjectError, ObjectStore
from corpuscle.storage.sparse_file import SparseFile

_MAX_CONCURRENT_FETCHES = 8
# Below both limits, copying the texts is faster than creating a zero-copy view.
_MAX_COPIED_TEXTS = 50
_MAX_COPIED_BYTES = 100_000

RowOffsetLookup = Callable[[NDArray[np.int64]], NDArray[np.int64]]  # maps row indexes to their byte offsets


def add_ranged_table(
    store: ObjectStore, prefix: str, table: pl.DataFrame, rows_per_group: int | Sequence[int]
) -> ObjectRef:
    """Store `table` with a checksum on every page. `rows_per_group` is one group size, or the size of each group."""
    from pyarrow import parquet

    group_sizes = (
        [rows_per_group] * -(-table.height // rows_per_group) if isinstance(rows_per_group, int) else rows_per_group
    )
    arrow_table = table.to_arrow()
    buffer = io.BytesIO()
    with parquet.ParquetWriter(
        buffer,
        arrow_table.schema,
        compression="zstd",
        compression_level=1,
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    ) as writer:
        for start, end in pairwise(np.cumsum([0, *group_sizes]).tolist()):
            writer.write_table(arrow_table[start:end], end - start)
    return store.add_object(prefix, ".parquet", buffer.getvalue())


def _read_parquet(store: ObjectStore, ref: ObjectRef, read: Callable[[Any], Any], metadata: Any = None) -> Any:
    from pyarrow.parquet import ParquetFile

    try:
        with store.open_object(ref) as file:
            return read(ParquetFile(file, metadata=metadata, pre_buffer=False, page_checksum_verification=True))
    except (OSError, pa.ArrowException) as error:
        raise DamagedObjectError(
            f"{store.uri}/{ref.key} does not match its checksum; restore it from a backup"
        ) from error


def read_row_groups(store: ObjectStore, ref: ObjectRef, rows: Sequence[int]) -> pl.DataFrame:
    """Read the row groups that contain `rows`, or the entire table if those are more than half of its groups."""
    footer = _read_parquet(store, ref, lambda file: file.metadata)
    groups = np.unique(np.searchsorted(_get_group_start_rows(footer), rows, "right") - 1).tolist()
    if len(groups) > footer.num_row_groups / 2:
        return store.read_table(ref)
    return pl.DataFrame(_read_parquet(store, ref, lambda file: file.read_row_groups(groups, use_threads=False), footer))


def _get_group_start_rows(footer: Any) -> NDArray[np.int64]:
    """Return the index of each row group's first row, followed by the row count."""
    return np.cumsum([0, *(footer.row_group(index).num_rows for index in range(footer.num_row_groups))])


def _flatten_values(values: pa.Array) -> Any:
    """Return the bytes of `values` as one contiguous buffer."""
    if pa.types.is_fixed_size_list(values.type):
        return values.flatten().to_numpy()
    text = values.cast(pa.large_string())
    offsets = np.frombuffer(text.buffers()[1], np.int64)[text.offset :]
    return memoryview(text.buffers()[2])[offsets[0] : offsets[len(text)]]


class RangedColumn:
    """A lazily fetched column. `data` contains the rows that any process has fetched, and zeros elsewhere."""

    @staticmethod
    def create_files(directory: Path, store: ObjectStore, ref: ObjectRef, offsets: RowOffsetLookup) -> None:
        """Create the files of an empty column in `directory`. `offsets` maps row indexes to byte offsets."""
        start_rows = _get_group_start_rows(_read_parquet(store, ref, lambda file: file.metadata))
        write_arrays(directory, {"groups": start_rows})
        SparseFile.create_files(directory, offsets(start_rows).tolist())

    def __init__(self, directory: Path, cache: DiskCache, store: ObjectStore, ref: ObjectRef, column: str) -> None:
        self._cache = cache
        self._store = store
        self._ref = ref
        self._column = column
        self._group_start_rows = map_array(directory, "groups").tolist()
        self._file = cache.open_sparse_file(directory)  # one block for each row group
        self._group_locks: dict[int, threading.Lock] = {}  # so that a slow fetch delays only the readers of its group
        self.data = self._file.data

    def fetch_range(self, start: int = 0, end: int | None = None) -> None:
        """Fetch the rows from `start` up to `end`, exclusive, that are not yet in `data`."""
        end = self._group_start_rows[-1] if end is None else end
        groups = range(bisect_right(self._group_start_rows, start) - 1, bisect_left(self._group_start_rows, end))
        if start < end and self._file.filled.find(b"\0", groups.start, groups.stop) >= 0:
            self._fill_groups(groups)

    def fetch_rows(self, rows: NDArray[np.int64]) -> None:
        """Fetch those of `rows` that are not yet in `data`."""
        if 0 in self._file.filled:
            self._fill_groups(np.unique(np.searchsorted(self._group_start_rows, rows, "right") - 1).tolist())

    @cached_property
    def _footer(self) -> Any:
        return _read_parquet(self._store, self._ref, lambda file: file.metadata)

    def _fill_group(self, group: int) -> int:
        """Return the number of bytes written. Two processes may fetch one group at once; the first writes it."""

        def read_group(file: Any) -> Any:
            return file.read_row_group(group, [self._column], use_threads=False)[0].combine_chunks()

        with self._group_locks.setdefault(group, threading.Lock()):
            if self._file.filled[group]:
                return 0
            data = memoryview(_flatten_values(_read_parquet(self._store, self._ref, read_group, self._footer))).cast(
                "B"
            )
            return self._file.write_blocks({group: data})

    def _fill_groups(self, groups: Sequence[int]) -> None:
        if all(self._file.filled[group] for group in groups):
            return
        with ThreadPoolExecutor(_MAX_CONCURRENT_FETCHES) as pool:
            try:
                added_bytes = self._file.write_blocks({})  # reads what other processes have filled
                # A write that finds damage drops blocks, so the missing groups are listed again after it.
                while missing_groups := [group for group in groups if not self._file.filled[group]]:
                    self._footer  # noqa: B018 (fetched once, before the threads use it)
                    added_bytes += sum(pool.map(self._fill_group, missing_groups))
                    self._file.flush_data()
            except OSError as error:
                raise UnavailableError(
                    f"cannot write to {self._cache.root}: {error.strerror}; lower CORPUSCLE_CACHE_SIZE"
                ) from error
        self._cache.record_growth(added_bytes)


class RangedArray:
    """A column of vectors. Indexing it fetches the row groups of the requested rows."""

    def __init__(self, column: RangedColumn, dtype: np.dtype[Any]) -> None:
        self._column = column
        self._array = np.frombuffer(column.data, dtype)

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> NDArray[Any]:
        if isinstance(rows, slice):
            self._column.fetch_range(rows.start or 0, rows.stop)
            return self._array[rows]
        self._column.fetch_rows(rows)
        return self._array.take(rows, axis=0)


class RangedTexts:
    """A column of strings. Indexing it fetches the row group of the requested row."""

    def __init__(self, column: RangedColumn, offsets: NDArray[np.int64]) -> None:
        self._column = column
        self.offsets = offsets  # the byte offset of each text, followed by the total size

    def __getitem__(self, row: int) -> str:
        self._column.fetch_range(row, row + 1)
        return str(self._column.data[self.offsets[row] : self.offsets[row + 1]], "utf-8")

    def read_series(self, rows: NDArray[np.int64]) -> pl.Series:
        """Return the texts of `rows`, which must be ascending. A large result is a zero-copy view."""
        self._column.fetch_rows(rows)
        if len(rows) < _MAX_COPIED_TEXTS and (self.offsets[rows + 1] - self.offsets[rows]).sum() < _MAX_COPIED_BYTES:
            return pl.Series(list(map(self.__getitem__, rows.tolist())), dtype=pl.String)
        # The array alternates between requested texts and the gaps between them; `gather_every` skips the gaps.
        boundaries = np.stack([self.offsets[rows], self.offsets[rows + 1]], axis=1)
        buffers = [None, pa.py_buffer(boundaries), pa.py_buffer(self._column.data)]
        return pl.Series(pa.Array.from_buffers(pa.large_string(), 2 * len(rows) - 1, buffers)).gather_every(2)
