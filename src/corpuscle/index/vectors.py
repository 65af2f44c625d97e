"""Approximate nearest-neighbor search over the unit vectors of one segment. The caller computes exact scores."""

import math
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import faiss
import numpy as np
from numpy.typing import NDArray

from corpuscle.index.row_sets import RowSet, ScoredRows

MIN_IVF_VECTORS = 20_000  # a segment with fewer vectors gets a flat index
_PROBE_FACTOR = 2.0  # nprobe is this times sqrt(nlist): 13% of the lists at 60,000 vectors, and 9% at 300,000


def build_index(vectors: NDArray[np.float16]) -> bytes:
    """Build the faiss index of `vectors`, and return it serialized."""
    vector_count, dimensions = vectors.shape
    list_count = int(vector_count**0.5)
    # For unit vectors, L2 distance ranks the same as cosine similarity, and RaBitQ estimates it better.
    index = faiss.index_factory(dimensions, "SQfp16" if vector_count < MIN_IVF_VECTORS else f"IVF{list_count},RaBitQfs")
    if isinstance(index, faiss.IndexIVF):
        index.cp.niter = 10
    index.train(vectors[np.random.default_rng(0).permutation(vector_count)[: list_count * 64]].astype(np.float32))
    for start in range(0, vector_count, 65_536):
        index.add(vectors[start : start + 65_536].astype(np.float32))
    return bytes(faiss.serialize_index(index))


@contextmanager
def _use_one_thread() -> Generator[None]:
    """Limit faiss to the calling thread, because segments are already searched in parallel.

    The limit is restored, because torch shares the OpenMP runtime and would otherwise run a local model on one core.
    """
    thread_count = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(thread_count)


@_use_one_thread()
def compute_cosines(vectors: NDArray[np.float16], query: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the cosine of each of `vectors` with `query`, summed per row so that other rows cannot affect it."""
    # faiss converts float16 to float32 several times faster than NumPy.
    float32_vectors = faiss.ScalarQuantizer(len(query), faiss.ScalarQuantizer.QT_fp16).decode(vectors.view(np.uint8))
    return np.vecdot(float32_vectors, query)  # type: ignore[no-any-return]


class VectorIndex:
    """The faiss index of one segment, with one row per chunk."""

    def __init__(self, file: Path) -> None:
        self._index = faiss.read_index(str(file))

    @_use_one_thread()
    def search_rows(self, query: NDArray[np.float32], rows: RowSet, limit: int) -> ScoredRows:
        """Return approximately the `limit` nearest of `rows`, with estimates of their cosines."""
        vector_count = self._index.ntotal
        selected_count = rows.size
        selector = None
        if selected_count < vector_count:
            bitmap = np.packbits(rows.to_mask(vector_count), bitorder="little")  # the selector borrows this buffer
            selector = faiss.IDSelectorBitmap(bitmap)
        if isinstance(self._index, faiss.IndexIVF):
            probe_count = min(
                self._index.nlist, math.ceil(_PROBE_FACTOR * self._index.nlist**0.5 * vector_count / selected_count)
            )
            params = faiss.SearchParametersIVF(sel=selector, nprobe=probe_count)
        else:
            params = faiss.SearchParameters(sel=selector)
        distances, neighbor_rows = self._index.search(query[None], min(limit, selected_count), params=params)
        return neighbor_rows[neighbor_rows >= 0], 1 - distances[neighbor_rows >= 0] / 2
