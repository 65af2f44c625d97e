"""BM25 and vector retrieval over a file selection. Each segment is searched separately, then the results are merged.

Functions that take `parts` may run on other machines. The merged result does not depend on how parts are sharded.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpuscle.index.bm25 import compute_idf, extract_query_terms
from corpuscle.index.row_sets import NO_SCORED_ROWS, ScoredRows, select_top_rows
from corpuscle.query.context import FileSelection, QueryContext
from corpuscle.query.segments.shards import SegmentPart
from corpuscle.utils.concurrency import map_in_parallel

_SEGMENT_SHIFT = 32  # a chunk key is (part.document_offset << _SEGMENT_SHIFT) + chunk_row
_MAX_BRUTE_FORCE_VECTORS = 600  # per segment; up to this count the vector index is no faster
_MIN_TERMS_TO_PRUNE = 4
_TYPICAL_CHUNK_BYTES = 600
_MAX_POSTINGS = 100_000
_MIN_RETAINED_WEIGHT_FRACTION = 0.6

# A part, the indices of its chunk keys in an array of keys, and the corresponding chunk rows in its segment.
type _PartKeys = tuple[SegmentPart, NDArray[np.intp], NDArray[np.int64]]


class Passage(NamedTuple):
    """A chunk's location. `start` and `length` are in characters of the document's Markdown."""

    document_index: int
    page: int
    start: int
    length: int
    heading: str | None


RankedPassages = list[tuple[Passage, float]]


class ScoredChunks(NamedTuple):
    """Chunks and their scores, as columns. `cosine` is NaN where there is no vector."""

    document_index: NDArray[np.int64]
    page: NDArray[np.int64]
    start: NDArray[np.int64]
    length: NDArray[np.int64]
    bm25: NDArray[np.float32]
    cosine: NDArray[np.float32]


def compute_candidate_count(limit: int) -> int:
    """Return how many candidate chunks to score exactly in order to find the top `limit`."""
    return 2 * limit + 60


def _convert_rows_to_keys(part: SegmentPart, hits: ScoredRows) -> ScoredRows:
    chunk_rows, scores = hits
    return chunk_rows + (part.document_offset << _SEGMENT_SHIFT), scores


def _merge_hits(partial_hits: Iterable[ScoredRows], limit: int) -> ScoredRows:
    keys, scores = zip(NO_SCORED_ROWS, *partial_hits, strict=True)
    return select_top_rows(np.concatenate(keys), np.concatenate(scores), limit)


def _group_keys_by_part(parts: Sequence[SegmentPart], keys: NDArray[np.int64]) -> Iterable[_PartKeys]:
    """Yield (part, indices into `keys`, chunk rows) for each part that contains one of `keys`."""
    document_offsets = keys >> _SEGMENT_SHIFT
    for part in parts:
        key_indices = (document_offsets == part.document_offset).nonzero()[0]
        if len(key_indices):
            yield part, key_indices, keys[key_indices] - (part.document_offset << _SEGMENT_SHIFT)


def _load_passages(parts: Sequence[SegmentPart], hits: ScoredRows) -> RankedPassages:
    keys, scores = hits
    ranking: RankedPassages = []
    for part, key_indices, chunk_rows in _group_keys_by_part(parts, keys):
        chunks = part.segment.chunk_columns
        document_indices = chunks["document"][chunk_rows] + part.document_offset
        columns = [document_indices, *(chunks[name][chunk_rows] for name in ("page", "start", "length"))]
        headings = chunks.get_values("heading", chunk_rows)
        passages = map(Passage, *(column.tolist() for column in columns), headings, strict=True)
        ranking += zip(passages, scores[key_indices].tolist(), strict=True)
    return ranking


def _merge_rankings(rankings: Iterable[RankedPassages], limit: int) -> RankedPassages:
    entries = [entry for ranking in rankings for entry in ranking]
    return sorted(entries, key=lambda entry: (-entry[1], entry[0].document_index, entry[0].start))[:limit]


def _count_term_frequencies(parts: Sequence[SegmentPart], terms: Sequence[str], exact: bool) -> list[int]:
    """Return the total chunk count, followed by the number of chunks that contain each of `terms`."""
    counts = (part.segment.passage_index.count_document_frequencies(terms, part.chunks, exact) for part in parts)
    return list(map(sum, zip(*counts, strict=True)))


def compute_term_weights(
    context: QueryContext, terms: Sequence[str], selection: FileSelection | None = None
) -> dict[str, float]:
    """Return the IDF of each of `terms`, over `selection` or by default over all visible files."""
    # Superseded text may be counted until compaction. Text hidden from the user never may: scores would leak its terms.
    exact = selection is not None or not context.access.is_unrestricted
    parts = (selection or context.all_files).parts
    shard_counts = context.shards.map_parts(_count_term_frequencies, parts, terms, exact)
    chunk_count, *frequencies = map(sum, zip([0] * (len(terms) + 1), *shard_counts, strict=True))
    return {term: compute_idf(frequency, chunk_count) for term, frequency in zip(terms, frequencies, strict=True)}


def compute_text_weights(context: QueryContext, text: str) -> dict[str, float]:
    """Return the IDF of each term in `text`."""
    return compute_term_weights(context, extract_query_terms(text))


def _find_bm25_candidates(parts: Sequence[SegmentPart], weights: dict[str, float], limit: int) -> ScoredRows:
    def search_part(part: SegmentPart) -> ScoredRows:
        return _convert_rows_to_keys(part, part.segment.passage_index.search_rows(weights, part.chunks, limit))

    return _merge_hits(map_in_parallel(search_part, parts), limit)


def _search_parts_bm25(
    parts: Sequence[SegmentPart], weights: dict[str, float], limit: int, keys: NDArray[np.int64] | None
) -> RankedPassages:
    """Return the top `limit` passages among the chunk `keys`, or among all chunks if `keys` is None."""
    if keys is None:
        return _load_passages(parts, _find_bm25_candidates(parts, weights, limit))

    def score_part(part_keys: _PartKeys) -> ScoredRows:
        part, key_indices, chunk_rows = part_keys
        return keys[key_indices], part.segment.passage_index.score_rows(weights, chunk_rows)

    partial_hits = map_in_parallel(score_part, list(_group_keys_by_part(parts, keys)))
    return _load_passages(parts, _merge_hits(partial_hits, limit))


def _prune_common_terms(selection: FileSelection, weights: dict[str, float]) -> dict[str, float]:
    """Drop the most common terms of a long query until the estimated postings are within `_MAX_POSTINGS`."""
    if len(weights) < _MIN_TERMS_TO_PRUNE:
        return weights
    chunk_count = selection.text_bytes / _TYPICAL_CHUNK_BYTES
    posting_counts = {term: chunk_count * math.exp(-weight) for term, weight in weights.items()}  # inverts the IDF
    retained_weights = dict(weights)
    min_total_weight = _MIN_RETAINED_WEIGHT_FRACTION * sum(weights.values())
    for term in sorted(weights, key=lambda term: (weights[term], term)):
        if sum(posting_counts.values()) <= _MAX_POSTINGS:
            break
        if sum(retained_weights.values()) - weights[term] < min_total_weight:
            break
        del retained_weights[term]
        del posting_counts[term]
    return retained_weights


def search_bm25(selection: FileSelection, weights: dict[str, float], limit: int) -> RankedPassages:
    """Return the top `limit` passages by BM25.

    For a long query over a large selection, the rarer terms select candidates, which are then scored with all terms.
    """
    shards = selection.context.shards
    keys = None
    pruned_weights = _prune_common_terms(selection, weights)
    if len(pruned_weights) < len(weights):
        depth = compute_candidate_count(limit)
        keys, _ = _merge_hits(shards.map_parts(_find_bm25_candidates, selection.parts, pruned_weights, depth), depth)
        keys = np.sort(keys) if len(keys) == depth else None
    return _merge_rankings(shards.map_parts(_search_parts_bm25, selection.parts, weights, limit, keys), limit)


def embed_query(context: QueryContext, query: str) -> NDArray[np.float32]:
    """Embed `query` with the snapshot's embedder."""
    from corpuscle.models.encoders.embedder import get_shared_embedder

    return get_shared_embedder(context.snapshot.embedder, context.settings.cache_directory).embed_query(query)


def _compute_cosines(
    part: SegmentPart, chunk_rows: NDArray[np.int64], vector: NDArray[np.float32]
) -> NDArray[np.float32]:
    from corpuscle.index.vectors import compute_cosines

    return compute_cosines(part.segment.vectors[chunk_rows], vector)


def _find_vector_candidates(parts: Sequence[SegmentPart], vector: NDArray[np.float32], depth: int) -> ScoredRows:
    def search_part(part: SegmentPart) -> ScoredRows:
        if part.chunks.size > _MAX_BRUTE_FORCE_VECTORS:
            return _convert_rows_to_keys(part, part.segment.vector_index.search_rows(vector, part.chunks, depth))
        chunk_rows = part.chunks.to_indexes()
        return _convert_rows_to_keys(part, (chunk_rows, _compute_cosines(part, chunk_rows, vector)))

    return _merge_hits(map_in_parallel(search_part, parts), depth)


def _rescore_vector_candidates(
    parts: Sequence[SegmentPart], keys: NDArray[np.int64], vector: NDArray[np.float32], limit: int
) -> RankedPassages:
    exact_hits = (
        (keys[key_indices], _compute_cosines(part, chunk_rows, vector))
        for part, key_indices, chunk_rows in _group_keys_by_part(parts, keys)
    )
    return _load_passages(parts, _merge_hits(exact_hits, limit))


def search_vectors(selection: FileSelection, vector: NDArray[np.float32], limit: int) -> RankedPassages:
    """Return the top `limit` passages by cosine. Approximate candidates are rescored with the stored vectors."""
    parts = [part for part in selection.parts if part.segment.manifest.vectors]
    shards = selection.context.shards
    depth = compute_candidate_count(limit)
    keys, _ = _merge_hits(shards.map_parts(_find_vector_candidates, parts, vector, depth), depth)
    return _merge_rankings(shards.map_parts(_rescore_vector_candidates, parts, keys, vector, limit), limit)


def _score_parts(
    parts: Sequence[SegmentPart], weights: dict[str, float], vector: NDArray[np.float32] | None
) -> list[ScoredChunks]:
    scored_parts = []
    for part in parts:
        chunks = part.segment.chunk_columns
        chunk_rows = part.chunks.to_indexes()
        cosine = np.full(len(chunk_rows), np.nan, np.float32)
        if vector is not None and part.segment.manifest.vectors:
            cosine = _compute_cosines(part, chunk_rows, vector)
        scored_parts.append(
            ScoredChunks(
                document_index=chunks["document"][chunk_rows] + part.document_offset,
                page=chunks["page"][chunk_rows],
                start=chunks["start"][chunk_rows],
                length=chunks["length"][chunk_rows],
                bm25=part.segment.passage_index.score_rows(weights, chunk_rows),
                cosine=cosine,
            )
        )
    return scored_parts


def score_document_chunks(
    context: QueryContext,
    document_indices: Sequence[int],
    weights: dict[str, float],
    vector: NDArray[np.float32] | None,
) -> ScoredChunks:
    """Return every chunk of a few documents with its BM25 score and cosine, ordered by document index."""
    parts = context.group_by_segment(np.array(document_indices, np.int64))
    shard_results = context.shards.map_parts(_score_parts, parts, weights, vector)
    scored_parts = [chunks for shard_result in shard_results for chunks in shard_result if len(chunks.document_index)]
    scored_parts.sort(key=lambda chunks: int(chunks.document_index[0]))
    no_rows, no_scores = NO_SCORED_ROWS
    no_chunks = ScoredChunks(no_rows, no_rows, no_rows, no_rows, no_scores, no_scores)
    return ScoredChunks(*map(np.concatenate, zip(no_chunks, *scored_parts, strict=True)))


def load_passage(context: QueryContext, document_index: int, start: int) -> Passage:
    """Load the chunk of a document that starts at character offset `start`."""
    segment, document_row = context.locate_document(document_index)
    chunks = segment.chunk_columns
    first_row, end_row = chunks["document"].searchsorted([document_row, document_row + 1]).tolist()
    chunk_row = first_row + int(chunks["start"][first_row:end_row].searchsorted(start))
    values = (chunks.series[name].item(chunk_row) for name in ("page", "start", "length", "heading"))
    return Passage(document_index, *values)


def _count_part_chunks(parts: Sequence[SegmentPart]) -> tuple[int, int]:
    chunk_count = sum(part.chunks.size for part in parts)
    embedded_count = sum(part.chunks.size for part in parts if part.segment.manifest.vectors)
    return chunk_count, embedded_count


def count_chunks(selection: FileSelection) -> tuple[int, int]:
    """Return the number of chunks in `selection`, and how many of them have vectors."""
    shard_counts = selection.context.shards.map_parts(_count_part_chunks, selection.parts)
    return sum(counts[0] for counts in shard_counts), sum(counts[1] for counts in shard_counts)


def compute_vector_coverage(selection: FileSelection) -> float:
    """Return the fraction of the chunks in `selection` that have vectors."""
    if all(part.segment.manifest.vectors for part in selection.parts):
        return 1.0
    chunk_count, embedded_count = count_chunks(selection)
    return embedded_count / chunk_count if chunk_count else 1.0
