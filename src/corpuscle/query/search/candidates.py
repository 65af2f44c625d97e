"""The candidate set for reranking: a few dozen documents in which every chunk is scored."""

from collections.abc import Iterable
from functools import cached_property
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from corpuscle.query.search import retrieval
from corpuscle.query.search.query import Scores, SearchQuery, Vector, normalize_by_max
from corpuscle.query.search.retrieval import Passage, ScoredChunks

_OPENING_CHUNKS = 3
_MAX_SCORED_TEXT_BYTES = 12_000_000
_MIN_SCORED_DOCUMENTS = 3


def select_within_budget(query: SearchQuery, document_indices: Iterable[int], max_count: int) -> list[int]:
    """Return up to `max_count` distinct documents, in order, skipping those that exceed the remaining text budget."""
    selected_indices: list[int] = []
    remaining_bytes = _MAX_SCORED_TEXT_BYTES
    for document_index in dict.fromkeys(document_indices):
        text_bytes = query.context.catalog.columns["text_bytes"][query.get_catalog_row(document_index)]
        selected_count = len(selected_indices)
        if selected_count < max_count and (text_bytes <= remaining_bytes or selected_count < _MIN_SCORED_DOCUMENTS):
            selected_indices.append(document_index)
            # The lower bound ensures that short documents always fit.
            remaining_bytes = max(remaining_bytes - text_bytes, _MAX_SCORED_TEXT_BYTES // 100)
    return selected_indices


def impute_missing_cosines(cosines: Scores) -> Scores:
    """Replace each NaN, which marks a chunk that is not embedded yet, with the median cosine."""
    is_missing = np.isnan(cosines)
    if not is_missing.any():
        return cosines
    return np.where(is_missing, 0 if is_missing.all() else np.median(cosines[~is_missing]), cosines)


class CandidateSet:
    """Candidate documents with the BM25 score and cosine of each chunk.

    Per-chunk arrays are aligned with `chunks`, and per-document arrays with `document_indices`. The chunks of
    candidate `i` are `starts[i]:ends[i]`.
    """

    def __init__(self, query: SearchQuery, document_indices: list[int]) -> None:
        self.query = query
        self.chunks = retrieval.score_document_chunks(query.context, document_indices, query.weights, query.vector)
        self.starts = np.flatnonzero(np.diff(self.chunks.document_index, prepend=-1))
        self.ends = np.append(self.starts[1:], len(self.chunks.document_index))[: len(self.starts)]
        self.document_indices: list[int] = self.chunks.document_index[self.starts].tolist()
        self.relative_bm25 = normalize_by_max(self.chunks.bm25)
        self.cosines = impute_missing_cosines(self.chunks.cosine)

    def rescore_chunks(self, weights: dict[str, float], vector: Vector | None = None) -> ScoredChunks:
        """Score the same chunks against other term `weights` and another query `vector`."""
        return retrieval.score_document_chunks(self.query.context, self.document_indices, weights, vector)

    def compute_document_maxima(self, chunk_scores: Scores) -> Scores:
        """Return the maximum of `chunk_scores` in each document."""
        return np.maximum.reduceat(chunk_scores, self.starts)

    @cached_property
    def is_opening(self) -> NDArray[np.bool_]:
        """A mask of the first `_OPENING_CHUNKS` chunks of each document."""
        return np.arange(len(self.relative_bm25)) - self.starts.repeat(self.ends - self.starts) < _OPENING_CHUNKS

    def build_passages(self, chunk_indices: NDArray[np.intp]) -> list[Passage]:
        """Build passages for `chunk_indices`. Headings are omitted, because only the final results need them."""
        columns = (self.chunks.document_index, self.chunks.page, self.chunks.start, self.chunks.length)
        return list(map(Passage, *(column[chunk_indices].tolist() for column in columns), repeat(None)))

    def find_best_passage(self, candidate_index: int) -> Passage:
        """Return the top-scoring passage of the document `document_indices[candidate_index]`."""
        span = slice(self.starts[candidate_index], self.ends[candidate_index])
        best_offset = np.argmax(self.relative_bm25[span] + self.cosines[span], keepdims=True)
        return self.build_passages(span.start + best_offset)[0]

    @cached_property
    def opening_vectors(self) -> Vector:
        """One row per document: the normalized sum of its first chunk vectors, or zeros if it has no vectors."""
        context = self.query.context
        sums = np.zeros((len(self.document_indices), context.snapshot.embedder.dimensions), np.float32)
        chunk_counts = np.minimum(self.ends - self.starts, _OPENING_CHUNKS).tolist()
        for total, document_index, chunk_count in zip(sums, self.document_indices, chunk_counts, strict=True):
            segment, document_row = context.locate_document(document_index)
            if segment.manifest.vectors:
                start = int(segment.chunk_documents.searchsorted(document_row))
                segment.vectors[start : start + chunk_count].sum(axis=0, dtype=np.float32, out=total)
        sums /= np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-9)
        return sums

    def compute_opening_similarity(self, vector: Vector) -> Scores:
        """Return the dot product of `vector` with each document's opening vector."""
        return impute_missing_cosines(np.where(self.opening_vectors.any(axis=1), self.opening_vectors @ vector, np.nan))
