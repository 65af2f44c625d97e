"""First-stage retrieval: the top passages by BM25, by vector similarity, or by a fusion of both."""

from collections import defaultdict

from corpuscle.query.search import retrieval
from corpuscle.query.search.query import ResultUnit, SearchMode, SearchQuery
from corpuscle.query.search.rank_fusion import compute_reciprocal_ranks
from corpuscle.query.search.retrieval import Passage, RankedPassages

_MIN_FUSION_DEPTH = 50


def get_result_key(passage: Passage, unit: ResultUnit) -> tuple[int, int]:
    """Return the key of the document or page, depending on `unit`, that contains `passage`."""
    return passage.document_index, passage.page if unit == "page" else 0


def retrieve_first_stage(query: SearchQuery, mode: SearchMode, unit: ResultUnit, min_count: int) -> RankedPassages:
    """Return the best passage per document or page: at least `min_count` passages, if that many units match."""
    depth = max(_MIN_FUSION_DEPTH, 3 * min_count) if mode == "hybrid" else 2 * min_count
    while True:
        rankings = []
        if mode != "semantic":
            rankings.append(retrieval.search_bm25(query.selection, query.weights, depth))
        if query.vector is not None:
            rankings.append(retrieval.search_vectors(query.selection, query.vector, depth))
        best_by_key: dict[tuple[int, int], tuple[Passage, float]] = {}
        for passage, score in rankings[0] if len(rankings) == 1 else _fuse_rankings(rankings):
            best_by_key.setdefault(get_result_key(passage, unit), (passage, score))
        if len(best_by_key) >= min_count or all(len(ranking) < depth for ranking in rankings):
            return list(best_by_key.values())
        if unit == "document" and len(best_by_key) == sum(part.documents.size for part in query.selection.parts):
            return list(best_by_key.values())
        depth *= 4  # the chunks of a few long documents filled the rankings


def _fuse_rankings(rankings: list[RankedPassages]) -> RankedPassages:
    scores: defaultdict[Passage, float] = defaultdict(float)
    for ranking in rankings:
        reciprocal_ranks = compute_reciprocal_ranks(len(ranking), first_rank=1).tolist()
        for (passage, _), reciprocal_rank in zip(ranking, reciprocal_ranks, strict=True):
            scores[passage] += reciprocal_rank
    return sorted(scores.items(), key=lambda entry: -entry[1])
