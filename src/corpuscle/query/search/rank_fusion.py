"""Reciprocal rank fusion: an item's score is the sum of its reciprocal ranks in several rankings."""

import numpy as np
from numpy.typing import NDArray

_RANK_OFFSET = 60


def compute_reciprocal_ranks(item_count: int, *, first_rank: int) -> NDArray[np.float64]:
    """Return the score that each position of a ranking contributes, best first."""
    return 1 / (_RANK_OFFSET + first_rank + np.arange(item_count, dtype=np.float64))
