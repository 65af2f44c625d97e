"""The ranking pipeline: first-stage retrieval, optional reranking, and version grouping."""

import logging

import numpy as np

from corpuscle.query.references.names import get_titles
from corpuscle.query.search import retrieval
from corpuscle.query.search.document_ranking import rank_documents
from corpuscle.query.search.first_stage import get_result_key, retrieve_first_stage
from corpuscle.query.search.name_matching import NameMatcher
from corpuscle.query.search.page_ranking import rank_pages
from corpuscle.query.search.query import ResultUnit, SearchMode, SearchQuery
from corpuscle.query.search.retrieval import Passage, RankedPassages
from corpuscle.query.search.version_grouping import ResultGroup, group_versions

_CROSS_ENCODER_DEPTH = 20
# The weight of one logit, as a fraction of the score range of the passages that the cross-encoder scores.
_LOGIT_WEIGHT_AFTER_RERANK = 0.04
_LOGIT_WEIGHT_WITHOUT_RERANK = 1.0
_OPENING_CHARS = 320

_logger = logging.getLogger(__name__)


def rank_by_name(query: SearchQuery, top: int) -> tuple[list[ResultGroup], dict[str, float]]:
    """Rank files by name, including files without text.

    Also returns the term weights, so that snippets can be built without opening a text index.
    """
    catalog = query.context.catalog
    name_matcher = NameMatcher(query)
    catalog_rows, scores = name_matcher.find_best_rows(top)
    groups = []
    for catalog_row, score in zip(catalog_rows.tolist(), scores.tolist(), strict=True):
        opening = Passage(int(catalog.document_indexes[catalog_row]), 1, 0, _OPENING_CHARS, None)
        groups.append(ResultGroup(opening, score, [catalog_row], [catalog_row]))
    return groups, name_matcher.weights


def _rerank_by_structure(
    query: SearchQuery, first_stage: RankedPassages, unit: ResultUnit
) -> tuple[RankedPassages, dict[int, int]]:
    """Rank documents, then their pages. Also returns `RankedDocuments.referrers`."""
    ranked_documents = rank_documents(query, first_stage)
    if ranked_documents is None:
        return first_stage, {}
    candidates, scores, referrers = ranked_documents
    ranking = rank_pages(candidates, scores)
    if unit == "document":
        best_passages = {passage.document_index: passage for passage, _ in reversed(ranking)}
        ranking = [
            (best_passages[candidates.document_indices[index]], float(scores[index]))
            for index in np.argsort(-scores, kind="stable")
        ]
    # Passages that were not reranked follow in their first-stage order.
    reranked_keys = {get_result_key(passage, unit) for passage, _ in ranking}
    min_score = ranking[-1][1]
    remaining_passages = [passage for passage, _ in first_stage if get_result_key(passage, unit) not in reranked_keys]
    tail = [(passage, min_score - 0.001 * rank) for rank, passage in enumerate(remaining_passages, 1)]
    return [*ranking, *tail], referrers


def _rerank_with_cross_encoder(query: SearchQuery, ranking: RankedPassages, logit_weight: float) -> RankedPassages:
    """Add cross-encoder logits to the top scores. They do not replace them: the model sees no path or reference."""
    from corpuscle.models.encoders.reranker import get_shared_reranker

    context = query.context
    head = ranking[:_CROSS_ENCODER_DEPTH]
    catalog_rows = np.array([query.get_catalog_row(passage.document_index) for passage, _ in head], np.int64)
    titles = get_titles(context.catalog).get_values("title", catalog_rows)
    texts = [
        f"{title or ''}\n{query.get_passage_text(passage)}" for title, (passage, _) in zip(titles, head, strict=True)
    ]
    reranker = get_shared_reranker(context.settings.reranker, context.settings.cache_directory)
    logits = reranker.score_texts(query.text, texts)
    score_range = max(head[0][1] - head[-1][1], 1e-6)  # each search mode has a different score scale
    gains = ((logits - logits.min()) * score_range * logit_weight).tolist()
    rescored = [(passage, score + gain) for (passage, score), gain in zip(head, gains, strict=True)]
    return [*sorted(rescored, key=lambda entry: -entry[1]), *ranking[_CROSS_ENCODER_DEPTH:]]


def _load_heading(query: SearchQuery, group: ResultGroup) -> ResultGroup:
    """Reload the passage of `group` with its heading, which structural reranking omits."""
    passage = retrieval.load_passage(query.context, group.passage.document_index, group.passage.start)
    return group._replace(passage=passage)


def rank_results(
    query: SearchQuery, mode: SearchMode, unit: ResultUnit, top: int, *, rerank: bool, cross_encoder: bool
) -> tuple[list[ResultGroup], dict[int, int]]:
    """Return the `top` results, and a map from each document that a reference boosted to the referring document."""
    min_count = top
    uses_structure = mode == "hybrid" and rerank
    while True:
        first_stage = retrieve_first_stage(query, mode, unit, min_count)
        _logger.debug("First-stage retrieval: mode=%s, requested=%d, retrieved=%d", mode, min_count, len(first_stage))
        ranking = first_stage
        referrers: dict[int, int] = {}
        if uses_structure:
            ranking, referrers = _rerank_by_structure(query, first_stage, unit)
        if cross_encoder and ranking:
            logit_weight = _LOGIT_WEIGHT_AFTER_RERANK if uses_structure else _LOGIT_WEIGHT_WITHOUT_RERANK
            ranking = _rerank_with_cross_encoder(query, ranking, logit_weight)
        groups = group_versions(query, ranking, unit, top)
        if len(groups) == top or len(first_stage) < min_count:
            break
        min_count = 2 * len(first_stage)  # grouping versions left fewer than `top` results
    if uses_structure:
        groups = [_load_heading(query, group) for group in groups]
    return groups, referrers
