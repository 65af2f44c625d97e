"""A table wrapper for fast access to columns and cells."""

from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from corpuscle.storage.disk_cache import map_table

_MIN_GATHER_ROWS = 100


class ColumnTable:
    """A table with cached column lookups. A lookup through Polars costs more than most reads."""

    def __init__(self, table: pl.DataFrame) -> None:
        self.table = table
        self.series = table.to_dict()
        self._arrays: dict[str, NDArray[Any]] = {}

    @classmethod
    def from_directory(cls, directory: Path) -> ColumnTable:
        """Memory-map the table that is stored in the cache entry `directory`."""
        return cls(map_table(directory))

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._arrays:
            self._arrays[name] = self.series[name].to_numpy()
        return self._arrays[name]

    def get_values(self, name: str, rows: NDArray[np.int64]) -> list[Any]:
        """Return the values of the column `name` at `rows`. A gather costs as much as dozens of single reads."""
        column = self.series[name]
        return list(map(column.item, rows.tolist())) if len(rows) < _MIN_GATHER_ROWS else column.gather(rows).to_list()

    def get_records(self, names: Sequence[str], rows: NDArray[np.int64]) -> list[dict[str, Any]]:
        """Return one dictionary of the columns `names` for each of `rows`."""
        columns = (self.series[name].gather(rows).to_list() for name in names) if len(rows) else ()
        return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]

    def find_value_range(self, name: str, first: int, last: int | None = None) -> slice:
        """Return the rows whose value is between `first` and `last`, inclusive. The column `name` must be sorted."""
        values = self[name]
        scalar_type = values.dtype.type  # with a Python int, NumPy would convert the entire column
        end = values.searchsorted(scalar_type(first if last is None else last), "right")
        return slice(int(values.searchsorted(scalar_type(first))), int(end))


def find_insertion_index(sorted_values: pl.Series, value: str) -> int:
    """Return the leftmost index at which `value` can be inserted. For one value, this is faster than Polars."""
    return bisect_left(range(len(sorted_values)), value, key=sorted_values.item)
