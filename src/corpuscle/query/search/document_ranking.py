"""Document ranking: base scores from text and names, then multi-hop expansion and pseudo-relevance feedback."""

import re
from collections import Counter
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from corpuscle.index.bm25 import stem_text
from corpuscle.query.references.title_mentions import find_title_mentions
from corpuscle.query.search import multi_hop, retrieval
from corpuscle.query.search.candidates import CandidateSet, select_within_budget
from corpuscle.query.search.name_matching import NameMatcher
from corpuscle.query.search.query import Scores, SearchQuery, Signals, combine_signals, normalize_by_max
from corpuscle.query.search.retrieval import Passage, RankedPassages
from corpuscle.utils.paths import get_base_name

# Each signal is roughly in [0, 1]. The weighted sum is a log-likelihood: 1 more makes a document e times as likely.
BASE_WEIGHTS = {
    "bm25": 2.5,
    "opening_bm25": 1.2,
    "cosine": 2.5,
    "opening_cosine": 3.0,
    "name": 1.2,
    "title_in_query": 1.2,
    "recency": 0.15,
    # Almost every long document has a passage with the query terms, so these signals weigh more among long documents.
    "long_name": 3.5,
    "long_name_coverage": 4.0,
    "long_cosine": 6.0,
    "long_opening_bm25": 2.5,
    "long_recency": 1.5,
}
FINAL_WEIGHTS = {
    "base": 0.35,
    "title_in_query": 2.5,
    "reference": 3.0,
    "bridge": 3.8,
    "feedback_bm25": 2.1,
    "feedback_cosine": 1.5,
    "neighbours": 0.5,
}
_MAX_CANDIDATES = 40
_MAX_NAME_MATCHES = 10
_LENGTH_SAMPLE_SIZE = 10  # top candidates whose median length determines the length factor
_MAX_HOP_SOURCES = 4
_MAX_BRIDGE_SOURCES = 2
_MAX_FEEDBACK_SOURCES = 5
_MIN_SOURCE_LIKELIHOOD = 0.1  # relative to the top document
_MAX_HOP_MATCHES = 10
_MAX_ADDED_CANDIDATES = 30
_BRIDGE_SATURATION_SCORE = 12.0  # the BM25 score of about two rare names
_MAX_FEEDBACK_TERMS = 20
_NEIGHBOUR_SHARPNESS = 2.2
_MIN_CANDIDATES_FOR_NEIGHBOURS = 20
_MIN_QUESTION_TERMS = 4  # a shorter query is taken literally and is not expanded
_RECENCY_INTENT = re.compile(r"(?i)\b(?:latest|newest|most recent|up.to.date)\b")
_RECENCY_INTENT_BOOST = 15
_MAX_AGE_YEARS = 10
_YEAR = re.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)")
_LONG_DOCUMENT_CHUNKS = 100

# The best passage of a top document, and that document's likelihood relative to the first.
type _SourcePassages = list[tuple[Passage, float]]


class RankedDocuments(NamedTuple):
    """The final candidates and their scores."""

    candidates: CandidateSet
    scores: Scores
    referrers: dict[int, int]  # maps each document that a reference boosted to the referring document


def _compute_recency(query: SearchQuery, document_indices: list[int]) -> Scores:
    """Score documents from 1 (the newest) down to 0, with a boost if the query asks for recent results.

    A file's date is a year in its name, else its `created` property, else its modification time.
    """
    catalog = query.context.catalog
    catalog_rows = np.array([query.get_catalog_row(document_index) for document_index in document_indices])
    created_dates = catalog.document_metadata["created"].gather(catalog_rows).to_list()
    paths = catalog.columns.get_values("path", catalog_rows)
    modified_dates = catalog.columns.get_values("modified", catalog_rows)
    years: list[float] = []
    for path, created, modified in zip(paths, created_dates, modified_dates, strict=True):
        if years_in_name := _YEAR.findall(get_base_name(path)):
            years.append(int(years_in_name[-1]) + 0.5)
        elif date := created or modified:
            years.append(date.year + date.month / 12)
        else:
            years.append(0)
    clipped_years = np.minimum(years, query.context.snapshot.created.year + 1)
    ages: Scores = np.minimum(clipped_years.max() - clipped_years, _MAX_AGE_YEARS)
    return 1 / (1 + ages) * _RECENCY_INTENT_BOOST if _RECENCY_INTENT.search(query.text) else 1 - ages / _MAX_AGE_YEARS


def _compute_length_factor(candidates: CandidateSet) -> float:
    """Return 0 if the top candidates are one chunk long, rising to 1 at `_LONG_DOCUMENT_CHUNKS` chunks."""
    scores = candidates.compute_document_maxima(candidates.relative_bm25 + candidates.cosines)
    top_indices = np.argsort(-scores)[:_LENGTH_SAMPLE_SIZE]
    median_chunk_count = np.median((candidates.ends - candidates.starts)[top_indices])
    return min(1, float(np.log(median_chunk_count) / np.log(_LONG_DOCUMENT_CHUNKS)))


def _compute_base_signals(
    candidates: CandidateSet, name_matcher: NameMatcher, title_scores: dict[int, float], length_factor: float
) -> Signals:
    """Compute the signals of `BASE_WEIGHTS`, which use each document's text, name and date."""
    vector = candidates.query.vector
    document_indices = candidates.document_indices
    name_scores = name_matcher.score_documents(document_indices)
    signals = {
        "bm25": candidates.compute_document_maxima(candidates.relative_bm25),
        "opening_bm25": candidates.compute_document_maxima(candidates.relative_bm25 * candidates.is_opening),
        "cosine": candidates.compute_document_maxima(candidates.cosines),
        "opening_cosine": (
            np.zeros(len(name_scores)) if vector is None else candidates.compute_opening_similarity(vector)
        ),
        "name": name_scores / max(float(name_scores.max()), float(candidates.chunks.bm25.max()), 1e-9),
        "title_in_query": np.array([title_scores.get(document_index, 0) for document_index in document_indices]),
        "recency": _compute_recency(candidates.query, document_indices),
    }
    if length_factor:
        coverage = name_matcher.compute_coverage(document_indices)
        opening_bm25 = candidates.compute_document_maxima(candidates.chunks.bm25 * candidates.is_opening)
        signals["long_name"] = length_factor * normalize_by_max(name_scores)
        signals["long_name_coverage"] = length_factor * coverage**3
        signals["long_cosine"] = length_factor * signals["cosine"]
        signals["long_recency"] = length_factor * signals["recency"]
        signals["long_opening_bm25"] = length_factor * opening_bm25 / 10
    return signals


def _compute_neighbour_scores(candidates: CandidateSet, base_scores: Scores) -> Scores:
    """Return the similarity-weighted mean score of the other candidates: documents on one topic share relevance."""
    similarity = candidates.opening_vectors @ candidates.opening_vectors.T
    similarity = (similarity - similarity.mean(axis=1, keepdims=True)) / max(float(similarity.std()), 1e-6)
    np.fill_diagonal(similarity, -np.inf)
    weights = np.exp(_NEIGHBOUR_SHARPNESS * (similarity - similarity.max(axis=1, keepdims=True)))
    mean_scores: Scores = weights @ base_scores / weights.sum(axis=1)
    return mean_scores


def _compute_feedback_signals(candidates: CandidateSet, base_scores: Scores, top_passages: _SourcePassages) -> Signals:
    """Compute the similarity to `top_passages`, which express the query in the vocabulary of the corpus."""
    query = candidates.query
    frequencies: Counter[str] = Counter()
    for passage, likelihood in top_passages:
        terms = stem_text(query.get_passage_text(passage))
        frequencies.update({term: count / len(terms) * likelihood**0.5 for term, count in Counter(terms).items()})
    frequent_terms = [term for term, _ in frequencies.most_common(4 * _MAX_FEEDBACK_TERMS)]
    idf_by_term = retrieval.compute_term_weights(query.context, frequent_terms)
    tf_idf = Counter({term: frequencies[term] * idf for term, idf in idf_by_term.items()})
    feedback_chunks = candidates.rescore_chunks(dict(tf_idf.most_common(_MAX_FEEDBACK_TERMS)))
    signals = {"feedback_bm25": normalize_by_max(candidates.compute_document_maxima(feedback_chunks.bm25))}
    if query.vector is not None:
        source_indices = [candidates.document_indices.index(passage.document_index) for passage, _ in top_passages]
        source_weights = [likelihood**0.5 for _, likelihood in top_passages]
        centroid = np.average(candidates.opening_vectors[source_indices], 0, source_weights)
        signals["feedback_cosine"] = candidates.compute_opening_similarity(centroid)
        if len(base_scores) >= _MIN_CANDIDATES_FOR_NEIGHBOURS:
            signals["neighbours"] = _compute_neighbour_scores(candidates, base_scores)
    return signals


def _compute_bridge_scores(candidates: CandidateSet, source_index: int, bridge: multi_hop.BridgeQuery) -> Scores:
    """Score each candidate as the second hop from the document `source_index`."""
    entity_scores = candidates.compute_document_maxima(candidates.rescore_chunks(bridge.entity_weights).bm25)
    unmatched_bm25 = candidates.compute_document_maxima(candidates.rescore_chunks(bridge.unmatched_weights).bm25)
    unmatched_scores = unmatched_bm25 / max(float(candidates.chunks.bm25.max()), 1e-9)
    # Terms that the source document matches in another passage need no second document.
    gains = np.maximum(0, unmatched_scores - unmatched_scores[candidates.document_indices.index(source_index)])
    scores: Scores = np.sqrt(np.minimum(1, entity_scores / _BRIDGE_SATURATION_SCORE) * gains)
    return scores


def _collect_references(
    query: SearchQuery, sources: _SourcePassages, excluded_indices: set[int]
) -> dict[int, tuple[float, int]]:
    """Map each document that `sources` refer to, to its strongest reference: (strength, referring document)."""
    references: dict[int, tuple[float, int]] = {}
    for passage, likelihood in sources:
        for document_index, confidence in multi_hop.find_referenced_documents(query, passage).items():
            if document_index not in excluded_indices:
                reference = (likelihood * confidence, passage.document_index)
                references[document_index] = max(references.get(document_index, (0, 0)), reference)
    return references


def rank_documents(query: SearchQuery, first_stage: RankedPassages) -> RankedDocuments | None:
    """Score the documents in `first_stage`, those matched by name, and those reachable from the top ones.

    Returns:
        The scored candidates, or None if no selected document matches.
    """
    name_matcher = NameMatcher(query)
    title_scores = {
        document_index: 1 / len(catalog_rows)
        for catalog_rows in find_title_mentions(query.context, query.text).values()
        for document_index in query.list_selected_documents(catalog_rows)
    }
    name_matches = query.list_selected_documents(name_matcher.find_best_rows(_MAX_NAME_MATCHES)[0].tolist())
    text_matches = [passage.document_index for passage, _ in first_stage]
    interleaved = chain(*zip_longest(text_matches, [*title_scores, *name_matches]))
    initial_indices = select_within_budget(
        query, (index for index in interleaved if index is not None), _MAX_CANDIDATES
    )
    candidates = CandidateSet(query, initial_indices)
    if not candidates.document_indices:
        return None
    length_factor = _compute_length_factor(candidates)
    base_signals = _compute_base_signals(candidates, name_matcher, title_scores, length_factor)
    base_scores = combine_signals(base_signals, BASE_WEIGHTS)
    order = np.argsort(-base_scores, kind="stable")[:_MAX_FEEDBACK_SOURCES].tolist()
    top_passages = [
        (candidates.find_best_passage(index), float(np.exp(base_scores[index] - base_scores[order[0]])))
        for index in order
    ]
    sources = [(passage, likelihood) for passage, likelihood in top_passages if likelihood >= _MIN_SOURCE_LIKELIHOOD]
    is_question = len(query.weights) >= _MIN_QUESTION_TERMS and length_factor < 1

    top_document_index = candidates.document_indices[order[0]]
    references = _collect_references(query, sources[:_MAX_HOP_SOURCES], {*title_scores, top_document_index})
    bridge_sources = sources[:_MAX_BRIDGE_SOURCES] if is_question else []
    bridges = [
        (passage.document_index, likelihood, bridge)
        for passage, likelihood in bridge_sources
        if (bridge := multi_hop.build_bridge_query(query, passage))
    ]
    hop_indices = sorted(references, key=lambda index: -references[index][0])[:_MAX_HOP_MATCHES]
    for _, _, bridge in bridges:
        bridge_weights = bridge.entity_weights | bridge.unmatched_weights
        bridge_matches = retrieval.search_bm25(query.selection, bridge_weights, _MAX_HOP_MATCHES)
        hop_indices += [passage.document_index for passage, _ in bridge_matches]
    new_indices = [index for index in hop_indices if index not in candidates.document_indices]
    if added_indices := select_within_budget(query, new_indices, _MAX_ADDED_CANDIDATES):
        candidates = CandidateSet(query, [*candidates.document_indices, *added_indices])
        base_signals = _compute_base_signals(candidates, name_matcher, title_scores, length_factor)
        base_scores = combine_signals(base_signals, BASE_WEIGHTS)

    reference_strengths = np.array([references.get(index, (0, 0))[0] for index in candidates.document_indices])
    signals: Signals = {
        "base": base_scores,
        "title_in_query": (1 - length_factor) * base_signals["title_in_query"],
        "reference": (1 - length_factor / 2) * reference_strengths,
    }
    if bridges:
        bridge_scores = [
            likelihood * _compute_bridge_scores(candidates, source_index, bridge)
            for source_index, likelihood, bridge in bridges
        ]
        signals["bridge"] = (1 - length_factor) * np.max(bridge_scores, axis=0)
    if is_question:
        # Feedback helps a topical query more than a query for a long document or for a document that it names.
        feedback_weight = (1 - length_factor) ** 2 / (2 if title_scores else 1)
        feedback_signals = _compute_feedback_signals(candidates, base_scores, top_passages)
        signals |= {name: feedback_weight * values for name, values in feedback_signals.items()}
    scores = combine_signals(signals, FINAL_WEIGHTS)
    # Multi-hop signals can move a document near the top, but the first rank is decided without them.
    direct_signals = {name: values for name, values in signals.items() if name not in ("reference", "bridge")}
    top_index = int(combine_signals(direct_signals, FINAL_WEIGHTS).argmax())
    scores[top_index] = scores.max() + 0.01
    referrers = {index: source_index for index, (strength, source_index) in references.items() if strength >= 0.5}
    referrers.pop(candidates.document_indices[top_index], None)
    return RankedDocuments(candidates, scores, referrers)
