"""Evaluates search terms against the documents of a matter."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import polars as pl

from corpuscle.discovery.matter.documents import MatterDocuments, RowMask
from corpuscle.discovery.terms.fields import get_field_values, match_date
from corpuscle.discovery.terms.occurrences import find_occurrences
from corpuscle.discovery.terms.spans import TokenizedTexts
from corpuscle.discovery.terms.syntax_tree import AndNode, DateNode, FieldNode, NotNode, OrNode, TermNode, has_positions


def match_terms(documents: MatterDocuments, mask: RowMask, terms: Sequence[TermNode]) -> Iterator[RowMask]:
    """Yield, for each of `terms`, the documents of `mask` that it matches."""
    context = documents.context
    is_selected_part = mask[documents.parts["row"]]
    rows = documents.parts["row"][is_selected_part]
    document_indices = documents.parts["content"][is_selected_part]
    leaves = dict.fromkeys(leaf for term in terms for leaf in _iter_leaves(term))

    @functools.cache
    def load_field(name: str) -> tuple[pl.DataFrame, TokenizedTexts]:
        values = get_field_values(documents, name).group_by(pl.col("value").str.normalize("NFC")).agg("row")
        return values, TokenizedTexts(values["value"])

    def match_field(name: str, node: TermNode) -> RowMask:
        values, texts = load_field(name)
        return documents.build_mask(values["row"].gather(texts.find_matches(node)).explode().drop_nulls().to_numpy())

    def match_leaf(leaf: TermNode) -> RowMask:
        if isinstance(leaf, DateNode):
            return match_date(documents, leaf)
        if isinstance(leaf, FieldNode):
            return _evaluate_node(leaf.part, functools.partial(match_field, leaf.name))
        is_match = np.zeros(context.document_starts[-1] + 1, np.bool_)  # NO_DOCUMENT (-1) indexes the extra element
        is_match[occurrences[leaf]] = True
        return documents.build_mask(rows[is_match[document_indices]])

    occurrences = find_occurrences(context, document_indices, [leaf for leaf in leaves if has_positions(leaf)])
    return (_evaluate_node(term, match_leaf) & mask for term in terms)


def _iter_leaves(node: TermNode) -> Iterator[TermNode]:
    if has_positions(node) or isinstance(node, FieldNode | DateNode):
        yield node
    elif isinstance(node, AndNode | OrNode):
        for part in node.parts:
            yield from _iter_leaves(part)
    else:
        assert isinstance(node, NotNode)
        yield from _iter_leaves(node.part)


def _evaluate_node(node: TermNode, match_leaf: Callable[[TermNode], RowMask]) -> RowMask:
    if isinstance(node, NotNode):
        return ~_evaluate_node(node.part, match_leaf)
    if isinstance(node, AndNode | OrNode) and not has_positions(node):
        operator = np.logical_and if isinstance(node, AndNode) else np.logical_or
        return functools.reduce(operator, (_evaluate_node(part, match_leaf) for part in node.parts))
    return match_leaf(node)
