"""Maps the rows of an old catalog to those of a new one."""

from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

IndexArray = NDArray[np.int64]

ROW_DTYPE = pl.Int32
REMOVED_ROW = -1


class RowMapping:
    """The new catalog's rows, as runs of source rows: the old rows, followed by the added rows."""

    def __init__(self, runs: IndexArray, old_row_count: int) -> None:
        self.runs = runs  # (first source row, length) pairs
        self._old_row_count = old_row_count

    @classmethod
    def from_changes(cls, is_removed: NDArray[np.bool_], insertion_rows: IndexArray) -> RowMapping:
        """Build a mapping. `insertion_rows` has, for each added row in order, the count of old rows before it."""
        retained_rows = np.flatnonzero(~is_removed)
        old_row_count = len(is_removed)
        source_rows = np.insert(
            retained_rows, retained_rows.searchsorted(insertion_rows), old_row_count + np.arange(len(insertion_rows))
        )
        run_starts = np.flatnonzero(np.diff(source_rows, prepend=-2) != 1)
        return cls(
            np.column_stack([source_rows[run_starts], np.diff(run_starts, append=len(source_rows))]), old_row_count
        )

    @cached_property
    def _source_rows(self) -> IndexArray:
        run_starts, lengths = self.runs.T
        source_rows: IndexArray = np.arange(lengths.sum()) + (run_starts - (lengths.cumsum() - lengths)).repeat(lengths)
        return source_rows

    @cached_property
    def added_rows(self) -> IndexArray:
        """The new index of each added row."""
        return np.flatnonzero(self._source_rows >= self._old_row_count)

    @cached_property
    def old_to_new_rows(self) -> NDArray[np.int32]:
        """The new index of each old row, or `REMOVED_ROW`."""
        new_rows = np.full(self._old_row_count + len(self.added_rows), REMOVED_ROW, np.int32)
        new_rows[self._source_rows] = np.arange(len(self._source_rows), dtype=np.int32)
        return new_rows[: self._old_row_count]

    def splice_tables(self, old_table: pl.DataFrame, added_table: pl.DataFrame, copy: bool) -> pl.DataFrame:
        """Merge two tables that have one row per file into the new order.

        Without `copy`, each run becomes a Polars chunk, and many chunks make every read slow.
        """
        source_table = pl.concat([old_table, added_table], rechunk=False)
        if copy:
            return source_table[self._source_rows]
        return pl.concat(
            [source_table.clear(), *(source_table.slice(*run) for run in self.runs.tolist())], rechunk=False
        )

    def remap_retained_rows(self, old_table: pl.DataFrame) -> pl.DataFrame:
        """Convert the `row` column of `old_table` to new indexes, and drop the rows of removed files."""
        rows = self.old_to_new_rows.take(old_table["row"].to_numpy())
        return old_table.with_columns(row=pl.Series(rows)).filter(pl.Series(rows != REMOVED_ROW))

    def remap_added_rows(self, added_table: pl.DataFrame) -> pl.DataFrame:
        """Convert the `row` column of `added_table`, which indexes the added files, to new indexes."""
        return added_table.with_columns(
            row=pl.Series(self.added_rows.take(added_table["row"].to_numpy()), dtype=ROW_DTYPE)
        )
