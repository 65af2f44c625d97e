"""Multi-hop expansion: documents that a top passage refers to, and documents about the entities that it names."""

import re
from typing import NamedTuple

from corpuscle.index.bm25 import extract_query_terms, stem_text
from corpuscle.query.references import graph
from corpuscle.query.references.title_mentions import find_title_mentions
from corpuscle.query.search import retrieval
from corpuscle.query.search.query import SearchQuery
from corpuscle.query.search.retrieval import Passage

_MAX_REFERENCES = 500  # edges per document that are searched for in its passage
_DISTINCTIVE_TITLE_IDF = 6.0  # the summed IDF at which a title match in body text gets full confidence
_CAPITALISED = re.compile(r"(?<![.#] )(?<!\n)\b[A-ZÀ-ÖØ-Þ][^\W_]+")
_MAX_ENTITY_TERMS = 16


class BridgeQuery(NamedTuple):
    """A query for a second document: the entities that a passage introduces, and the query terms that it lacks."""

    entity_weights: dict[str, float]
    unmatched_weights: dict[str, float]


def find_referenced_documents(query: SearchQuery, passage: Passage) -> dict[int, float]:
    """Map each selected document that `passage` refers to, to a confidence between 0 and 1."""
    context = query.context
    text = query.get_passage_text(passage)
    confidences: dict[int, float] = {}
    rows_by_title = find_title_mentions(context, text)
    weights = retrieval.compute_text_weights(context, " ".join(rows_by_title))
    for title, catalog_rows in rows_by_title.items():
        title_idf = sum(weights.get(term, 0) for term in extract_query_terms(title))
        confidence = min(1, title_idf / _DISTINCTIVE_TITLE_IDF) / len(catalog_rows) ** 0.5
        confidences |= dict.fromkeys(query.list_selected_documents(catalog_rows), confidence)
    edges = graph.get_edges(context.catalog)
    span = edges.find_value_range("row", query.get_catalog_row(passage.document_index))
    if span.stop > span.start:
        outgoing_edges = edges.table[span][:_MAX_REFERENCES, ["kind", "text", "target_row"]].iter_rows()
        target_rows = [
            target_row
            for kind, reference_text, target_row in outgoing_edges
            if target_row is not None and (kind == "attachment" or reference_text in text)
        ]
        target_indices = query.list_selected_documents(target_rows)
        # A long list of links is weak evidence for each of them.
        confidences |= dict.fromkeys(target_indices, min(1, 3 / max(1, len(target_indices))))
    confidences.pop(passage.document_index, None)
    return confidences


def build_bridge_query(query: SearchQuery, passage: Passage) -> BridgeQuery | None:
    """Build the second-hop query for `passage`, or return None if it has no new entity or matches every term."""
    text = query.get_passage_text(passage)
    passage_terms = set(stem_text(text))
    unmatched_weights = {term: weight for term, weight in query.weights.items() if term not in passage_terms}
    entity_weights = retrieval.compute_text_weights(query.context, " ".join(_CAPITALISED.findall(text)))
    new_terms = [term for term in entity_weights if term not in query.weights]
    new_terms.sort(key=lambda term: -entity_weights[term])
    if not new_terms or not unmatched_weights:
        return None
    return BridgeQuery({term: entity_weights[term] for term in new_terms[:_MAX_ENTITY_TERMS]}, unmatched_weights)
