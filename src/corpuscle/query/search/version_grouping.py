"""Version grouping: collapses the versions of a document into one search result."""

from typing import NamedTuple

from corpuscle.index.bm25 import stem_text
from corpuscle.query.metadata.versions import find_version_rows
from corpuscle.query.search.first_stage import get_result_key
from corpuscle.query.search.name_matching import append_subwords
from corpuscle.query.search.query import ResultUnit, SearchQuery
from corpuscle.query.search.retrieval import Passage, RankedPassages


class ResultGroup(NamedTuple):
    """One search result, with the copies and versions that it represents."""

    passage: Passage
    score: float
    catalog_rows: list[int]  # the selected files whose content is the passage's document
    version_rows: list[int]  # the first of `catalog_rows` and its selected versions, newest first


def _find_matched_terms(query: SearchQuery, passage: Passage) -> set[str]:
    """Return the query terms that occur in `passage` or in its file's path."""
    path = query.context.catalog.paths[query.get_catalog_row(passage.document_index)]
    return query.weights.keys() & stem_text(f"{append_subwords(path)} {query.get_passage_text(passage)}")


def _select_representative(
    query: SearchQuery, ranking: RankedPassages, version_indices: list[int], top_passage: Passage
) -> Passage:
    """Return the best passage of the newest version that matches every query term that `top_passage` matches."""
    best_passages = {
        passage.document_index: passage for passage, _ in reversed(ranking) if passage.document_index in version_indices
    }
    required_terms = _find_matched_terms(query, top_passage)
    return next(
        best_passages[index]
        for index in version_indices
        if index in best_passages and _find_matched_terms(query, best_passages[index]) >= required_terms
    )


def group_versions(query: SearchQuery, ranking: RankedPassages, unit: ResultUnit, top: int) -> list[ResultGroup]:
    """Collapse the versions in `ranking` and return the first `top` groups.

    A group takes the rank of its best member. The newest version represents it, unless an older one matches more
    query terms.
    """
    document_indices = query.context.catalog.document_indexes
    groups: list[ResultGroup] = []
    collapsed_indices: set[int] = set()
    rows_by_representative: dict[int, list[int]] = {}
    emitted_keys: set[tuple[int, int]] = set()
    for passage, score in ranking:
        if len(groups) == top:
            break
        if passage.document_index not in collapsed_indices and passage.document_index not in rows_by_representative:
            version_rows = find_version_rows(query.context, query.get_catalog_row(passage.document_index))
            if len(version_rows) > 1:
                version_rows = [
                    catalog_row
                    for catalog_row in version_rows
                    if query.list_selected_documents([catalog_row])
                    and document_indices[catalog_row] not in rows_by_representative
                ]
                version_indices = list(dict.fromkeys(document_indices[version_rows].tolist()))
                passage = _select_representative(query, ranking, version_indices, passage)
                collapsed_indices.update(version_indices)
                collapsed_indices.discard(passage.document_index)
                version_rows = [query.get_catalog_row(index) for index in version_indices]
            rows_by_representative[passage.document_index] = version_rows
        result_key = get_result_key(passage, unit)
        if passage.document_index not in collapsed_indices and result_key not in emitted_keys:
            emitted_keys.add(result_key)
            catalog_rows = list(query.selection.find_document_rows(passage.document_index))
            groups.append(ResultGroup(passage, score, catalog_rows, rows_by_representative[passage.document_index]))
    return groups
