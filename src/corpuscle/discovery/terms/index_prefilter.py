"""Queries the word index for the documents that may match a term. The result has no false negatives."""

from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
from tantivy import Query

from corpuscle.discovery.terms.spans import IndexArray, TermVocabulary
from corpuscle.discovery.terms.syntax_tree import OrNode, PhraseNode, ProximityNode, TermNode, TermWord
from corpuscle.index.word_index import (
    MAX_ALTERNATION_BYTES,
    WordIndex,
    build_phrase_query,
    intersect_queries,
    union_queries,
)

_MAX_TERM_SET_SIZE = 50_000
_SORTED_VOCABULARIES = WeakKeyDictionary[WordIndex, pl.Series]()


def is_decided_by_index(node: TermNode) -> bool:
    """Return whether the index's candidates for `node` are exact, so that no text has to be read."""
    if isinstance(node, OrNode):
        return all(map(is_decided_by_index, node.parts))
    return isinstance(node, PhraseNode) and (len(node.words) == 1 or all(word.is_plain for word in node.words))


def _get_sorted_vocabulary(index: WordIndex) -> pl.Series:
    if index not in _SORTED_VOCABULARIES:
        _SORTED_VOCABULARIES[index] = index.vocabulary.sort()
    return _SORTED_VOCABULARIES[index]


class IndexPrefilter:
    """Compiles positional nodes to queries on one segment's word index."""

    def __init__(self, index: WordIndex) -> None:
        self._index = index
        self._schema = index.schema
        self._vocabulary = TermVocabulary(_get_sorted_vocabulary(index))
        self.partly_indexed_rows = self._run_query(Query.empty_query())  # every query returns these

    def find_candidates(self, node: TermNode) -> IndexArray:
        """Return the sorted indices of the segment's documents that may match `node`."""
        return self._run_query(self._build_query(node))

    def _run_query(self, query: Query) -> IndexArray:
        rows = self._index.find_matching_rows(query)
        assert rows is not None
        return np.sort(rows)

    def _expand_words(self, *words: TermWord) -> pl.Series:
        return self._vocabulary.terms.gather(np.unique(np.concatenate([self._vocabulary[word] for word in words])))

    def _build_query(self, node: TermNode) -> Query:
        if isinstance(node, OrNode):
            return union_queries([self._build_query(part) for part in node.parts])
        if isinstance(node, PhraseNode):
            return self._compile_phrase(node)
        assert isinstance(node, ProximityNode)
        if node.negated:
            return self._build_query(node.left)
        queries = [self._build_query(node.left), self._build_query(node.right)]
        orders = [(node.left, node.right)]
        if not node.ordered:
            orders.append((node.right, node.left))
        pairs = [
            [self._expand_words(*_get_boundary_words(first, -1)), self._expand_words(*_get_boundary_words(second, 0))]
            for first, second in orders
        ]
        # Slop lets the second word move in either direction, so the query matches a superset of the proximity rule.
        slop_queries = [
            self._build_positional_query(list(enumerate(pair)), node.distance - 1)
            for pair in pairs
            if all(map(_is_within_alternation_limit, pair))
        ]
        if len(slop_queries) == len(orders):
            queries.append(union_queries(slop_queries))
        return intersect_queries(queries)

    def _compile_phrase(self, phrase: PhraseNode) -> Query:
        """Require words with few expansions at their offsets, and other words anywhere in the document."""
        expansions = list(enumerate(map(self._expand_words, phrase.words)))
        if len(expansions) == 1:
            return Query.term_set_query(self._schema, "text", expansions[0][1].to_list())
        positional = [(offset, terms) for offset, terms in expansions if _is_within_alternation_limit(terms)]
        if len(positional) < 2:
            positional = []
        positional_offsets = {offset for offset, _ in positional}
        queries = [
            Query.term_set_query(self._schema, "text", terms.to_list())
            for offset, terms in expansions
            if offset not in positional_offsets and len(terms) <= _MAX_TERM_SET_SIZE
        ]
        if positional:
            queries.append(self._build_positional_query(positional, 0))
        return intersect_queries(queries)

    def _build_positional_query(self, expansions: list[tuple[int, pl.Series]], slop: int) -> Query:
        return build_phrase_query(self._schema, [(offset, terms.to_list()) for offset, terms in expansions], slop)


def _is_within_alternation_limit(terms: pl.Series) -> bool:
    return len(terms) <= 1 or terms.str.len_bytes().sum() + len(terms) <= MAX_ALTERNATION_BYTES


def _get_boundary_words(node: TermNode, word_index: int) -> list[TermWord]:
    """Return the words that a match of `node` can start with (`word_index` 0) or end with (-1)."""
    if isinstance(node, PhraseNode):
        return [node.words[word_index]]
    assert isinstance(node, OrNode | ProximityNode)
    parts = node.parts if isinstance(node, OrNode) else (node.left, node.right)
    return [word for part in parts for word in _get_boundary_words(part, word_index)]
