"""Sets of row indexes, and top-k selection over scored rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ScoredRows = tuple[NDArray[np.int64], NDArray[np.float32]]  # rows and their scores

NO_SCORED_ROWS: ScoredRows = np.zeros(0, np.int64), np.zeros(0, np.float32)


class RowSet(NamedTuple):
    """The rows from `start` up to `end` (exclusive): all of them, or those set in a `mask` of that length."""

    start: int
    end: int
    mask: NDArray[np.bool_] | None = None

    @classmethod
    def from_mask(cls, mask: NDArray[np.bool_], offset: int = 0) -> RowSet:
        """Return the rows that are set in `mask`, whose first element is row `offset`, in the shortest range."""
        mask_bytes = mask.tobytes()  # NumPy has no fast reverse search
        start = mask_bytes.find(1)
        end = mask_bytes.rfind(1) + 1
        if not end:
            return cls(0, 0)
        return cls(offset + start, offset + end, mask[start:end] if mask_bytes.find(0, start, end) >= 0 else None)

    @classmethod
    def from_indexes(cls, indexes: NDArray[np.int64]) -> RowSet:
        """Return the set of the ascending `indexes`."""
        if not len(indexes):
            return cls(0, 0)
        mask = np.zeros(indexes[-1] - indexes[0] + 1, np.bool_)
        mask[indexes - indexes[0]] = True
        return cls.from_mask(mask, int(indexes[0]))

    @property
    def size(self) -> int:
        return self.end - self.start if self.mask is None else int(np.count_nonzero(self.mask))

    def to_indexes(self) -> NDArray[np.int64]:
        """Return the row indexes in ascending order."""
        return np.arange(self.start, self.end) if self.mask is None else np.flatnonzero(self.mask) + self.start

    def to_runs(self) -> NDArray[np.int64]:
        """Return the (start, end) pair of each run of consecutive rows."""
        if self.mask is None:
            return np.array([[self.start, self.end]])
        return np.flatnonzero(np.diff(self.mask, prepend=False, append=False)).reshape(-1, 2) + self.start

    def select_values(self, column: NDArray[Any]) -> NDArray[Any]:
        """Return the elements of `column` at these rows."""
        return column[self.start : self.end] if self.mask is None else column[self.start : self.end][self.mask]

    def contains_rows(self, indexes: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return, for each of `indexes`, whether it is in the set."""
        is_member = (indexes >= self.start) & (indexes < self.end)
        if self.mask is not None:
            is_member[is_member] = self.mask[indexes[is_member] - self.start]
        return is_member

    def to_mask(self, length: int) -> NDArray[np.bool_]:
        """Return a boolean array of `length` elements in which these rows are set."""
        full_mask = np.zeros(length, np.bool_)
        full_mask[self.start : self.end] = True if self.mask is None else self.mask
        return full_mask


def select_top_rows(rows: NDArray[np.int64], scores: NDArray[np.float32], limit: int) -> ScoredRows:
    """Return the `limit` highest-scoring rows, best first. Ties go to the lower row."""
    order = np.lexsort((rows, -scores))[:limit]
    return rows[order], scores[order]
