"""Builds the search-term report."""

import logging
from collections.abc import Sequence

import numpy as np
import polars as pl

from corpuscle.discovery.results import DocumentFilter, TermItem, TermReport
from corpuscle.discovery.selection import select_documents, serialize_filter
from corpuscle.discovery.terms.evaluation import match_terms
from corpuscle.discovery.terms.syntax_tree import PROXIMITY_RULE, TermNode
from corpuscle.query.context import QueryContext

_logger = logging.getLogger(__name__)


def report_terms(
    context: QueryContext, terms: Sequence[tuple[str, TermNode]], document_filter: DocumentFilter
) -> TermReport:
    """Count each term's documents, documents with family and unique hits among those that pass `document_filter`."""
    selection = select_documents(context, document_filter)
    documents = selection.documents
    nodes = list(dict.fromkeys(node for _, node in terms))
    _logger.info("evaluating %d distinct terms", len(nodes))
    row_count = len(documents.is_document)
    family_sizes = np.bincount(documents.family_rows[documents.is_document], minlength=row_count)

    def count_with_family(rows: np.ndarray) -> int:
        return int(family_sizes[documents.build_mask(documents.family_rows[rows])].sum())

    hits = [np.flatnonzero(selection.remove_duplicates(mask)) for mask in match_terms(documents, selection.mask, nodes)]
    hit_counts = np.bincount(np.concatenate(hits), minlength=row_count)
    counts_by_node = {
        node: {
            "documents": len(rows),
            "with_family": count_with_family(rows),
            "unique": int((hit_counts[rows] == 1).sum()),
        }
        for node, rows in zip(nodes, hits, strict=True)
    }
    notes = list(selection.notes)
    if repeated_count := len(terms) - len(nodes):
        notes.append(f"{repeated_count:,} of the terms repeat another, and count once for unique hits")
    conditions = [f"{name} {value}" for name, value in serialize_filter(document_filter).items() if name != "dedupe"]
    return TermReport(
        items=[TermItem(query=raw_term, read_as=str(node), **counts_by_node[node]) for raw_term, node in terms],
        total=len(terms),
        notes=notes,
        union=int(np.count_nonzero(hit_counts)),
        union_with_family=count_with_family(np.flatnonzero(hit_counts)),
        searched=int(selection.remove_duplicates(selection.mask).sum()),
        unsearchable=int(selection.remove_duplicates(selection.mask & documents.is_unsearchable).sum()),
        proximity_rule=PROXIMITY_RULE,
        timezone=documents.matter.timezone,
        dedupe=selection.dedupe,
        scope="; ".join(conditions) or "everything",
        snapshot=context.snapshot.number,
    )


def build_term_table(report: TermReport) -> pl.DataFrame:
    """Return `report` as a table: one row per term, then the union, the summary and the notes."""
    rows = [item.model_dump() for item in report.items]
    rows.append({"query": "(any term)", "documents": report.union, "with_family": report.union_with_family})
    for name, value in [*report.get_summary().items(), *(("Note", note) for note in report.notes)]:
        is_count = isinstance(value, int) and name != "Snapshot"
        rows.append({"query": f"({name.lower()})", **({"documents": value} if is_count else {"read_as": str(value)})})
    return pl.DataFrame(rows, infer_schema_length=None)
