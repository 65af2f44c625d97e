import faiss
import numpy as np
import pytest

from corpuscle.index import vectors
from corpuscle.index.row_sets import RowSet


@pytest.mark.parametrize("min_ivf_vectors", [10**6, 1000])
@pytest.mark.parametrize("allowed_fraction", [1.0, 0.3, 0.01])
def test_search_returns_the_nearest_allowed_rows(tmp_path, monkeypatch, min_ivf_vectors, allowed_fraction):
    monkeypatch.setattr(vectors, "MIN_IVF_VECTORS", min_ivf_vectors)
    rng = np.random.default_rng(0)
    points = rng.normal(size=(30, 64))[rng.integers(30, size=6000)] + rng.normal(size=(6000, 64))
    points = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float16)
    (tmp_path / "index").write_bytes(vectors.build_index(points))
    index = vectors.VectorIndex(tmp_path / "index")
    allowed = rng.random(6000) < allowed_fraction
    recalled_count = 0
    for query in points[:20].astype(np.float32):
        rows, _ = index.search_rows(query, RowSet.from_mask(allowed), 80)
        assert allowed[rows].all()
        recalled_count += len(set(rows) & set(np.argsort(-np.where(allowed, points @ query, -9))[:10]))
    assert recalled_count >= 190


def test_search_restores_the_openmp_thread_count(tmp_path):
    points = np.eye(8, dtype=np.float16)
    query = points[0].astype(np.float32)
    (tmp_path / "index").write_bytes(vectors.build_index(points))
    original_count = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(3)
    try:
        vectors.VectorIndex(tmp_path / "index").search_rows(query, RowSet.from_mask(np.ones(8, bool)), 2)
        vectors.compute_cosines(points, query)
        assert faiss.omp_get_max_threads() == 3
    finally:
        faiss.omp_set_num_threads(original_count)
