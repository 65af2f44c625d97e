"""Evaluates positional terms exactly on tokenized texts. The index prefilter only selects the texts to evaluate."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl
import tantivy
from numpy.typing import NDArray

from corpuscle.discovery.terms.syntax_tree import OrNode, PhraseNode, ProximityNode, TermNode, TermWord
from corpuscle.discovery.terms.tokens import encode_words
from corpuscle.query.catalog.columns import find_insertion_index
from corpuscle.schemas.errors import BadRequestError

IndexArray = NDArray[np.int64]

# A position is `text_index << _WORD_OFFSET_BITS | word_offset`, so words of different texts are never near each other.
_WORD_OFFSET_BITS = 32
_MAX_SPAN_PAIRS = 50_000_000


@functools.cache
def _get_stemmer() -> tantivy.TextAnalyzer:
    return tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.whitespace()).filter(tantivy.Filter.stemmer("english")).build()


class TermVocabulary:
    """Sorted, distinct terms. Indexing by a word returns the ids of the terms that its wildcards or stem match."""

    def __init__(self, terms: pl.Series) -> None:
        self.terms = terms
        self._term_ids_by_word: dict[TermWord, IndexArray] = {}

    def __getitem__(self, word: TermWord) -> IndexArray:
        if word not in self._term_ids_by_word:
            # Words with one stem may share only their first letter, as "dying" and "die" do.
            prefix = word.text[0] if word.stemmed else word.prefix
            start = find_insertion_index(self.terms, prefix)
            end = start + 1 if word.is_plain else find_insertion_index(self.terms, prefix + "\U0010ffff")
            terms = self.terms[start:end]
            if word.stemmed:
                stem, *stems = _get_stemmer().analyze(" ".join([word.text, *terms.to_list()]))
                is_match = pl.Series(stems, dtype=pl.String) == stem
            else:
                is_match = terms == word.text if word.is_plain else terms.str.contains(f"^{word.regex}$")
            self._term_ids_by_word[word] = start + np.flatnonzero(is_match.to_numpy())
        return self._term_ids_by_word[word]


class _MatchSpans(NamedTuple):
    """The first and last position of each match."""

    first: IndexArray
    last: IndexArray


def concatenate_ranges(starts: IndexArray, counts: IndexArray) -> IndexArray:
    """Return the concatenation of `range(start, start + count)` for each pair of `starts` and `counts`."""
    return np.asarray(np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts))


class TokenizedTexts:
    """Texts that are tokenized once and searched for many terms."""

    def __init__(self, texts: pl.Series) -> None:
        terms, self._term_ids, self._lengths = encode_words(texts)
        self._vocabulary = TermVocabulary(terms)
        self._starts = self._lengths.cumsum() - self._lengths

    def find_matches(self, node: TermNode, text_indices: IndexArray | None = None) -> IndexArray:
        """Return the indices of the texts in which the positional `node` occurs, among `text_indices` or else all."""
        if text_indices is None:
            matcher = _SpanMatcher(self._vocabulary, self._term_ids, self._lengths)
            return np.unique(matcher.find_spans(node).first >> _WORD_OFFSET_BITS)
        lengths = self._lengths[text_indices]
        term_ids = self._term_ids[concatenate_ranges(self._starts[text_indices], lengths)]
        matcher = _SpanMatcher(self._vocabulary, term_ids, lengths)
        return text_indices.take(np.unique(matcher.find_spans(node).first >> _WORD_OFFSET_BITS))


class _SpanMatcher:
    def __init__(self, vocabulary: TermVocabulary, term_ids: NDArray[np.uint32], lengths: IndexArray) -> None:
        self._vocabulary = vocabulary
        self._term_ids = term_ids
        self._lengths = lengths
        self._ends = lengths.cumsum()

    def find_spans(self, node: TermNode) -> _MatchSpans:
        """Return every match of the positional `node`."""
        if isinstance(node, PhraseNode):
            return self._find_phrase_spans(node)
        if isinstance(node, OrNode):
            return _concatenate_spans(map(self.find_spans, node.parts))
        assert isinstance(node, ProximityNode)
        left = self.find_spans(node.left)
        right = self.find_spans(node.right)
        right = _MatchSpans(*(positions[right.first.argsort()] for positions in right))
        # For each left span: the range of right spans that start within the distance after it, in order of `first`,
        # and the range of those that end within the distance before it, in order of `last`.
        after_starts = right.first.searchsorted(left.last + 1)
        after_counts = right.first.searchsorted(left.last + node.distance, "right") - after_starts
        order_by_last = right.last.argsort()
        sorted_lasts = right.last[order_by_last]
        before_starts = sorted_lasts.searchsorted(left.first - node.distance)
        if node.ordered:
            before_counts = np.zeros_like(after_counts)
        else:
            before_counts = sorted_lasts.searchsorted(left.first) - before_starts
        if node.negated:
            return _MatchSpans(*(positions[after_counts + before_counts == 0] for positions in left))
        if after_counts.sum() + before_counts.sum() > _MAX_SPAN_PAIRS:
            raise BadRequestError(f"{node} has more than {_MAX_SPAN_PAIRS:,} matches; use rarer words or a smaller N")
        after_indices = concatenate_ranges(after_starts, after_counts)
        forward = _MatchSpans(left.first.repeat(after_counts), right.last[after_indices])
        before_indices = order_by_last[concatenate_ranges(before_starts, before_counts)]
        backward = _MatchSpans(right.first[before_indices], left.last.repeat(before_counts))
        return _concatenate_spans([forward, backward])

    def _match_word(self, word: TermWord, term_ids: NDArray[np.uint32]) -> NDArray[np.bool_]:
        matching_ids = self._vocabulary[word]
        if len(matching_ids) == 1:
            return term_ids == int(matching_ids[0])  # type: ignore[no-any-return]
        is_match = np.zeros(len(self._vocabulary.terms), np.bool_)
        is_match[matching_ids] = True
        return is_match.take(term_ids)

    def _find_phrase_spans(self, phrase: PhraseNode) -> _MatchSpans:
        starts = np.flatnonzero(self._match_word(phrase.words[0], self._term_ids))
        for offset, word in enumerate(phrase.words[1:], 1):
            starts = starts[self._match_word(word, self._term_ids.take(starts + offset, mode="clip"))]
        text_indices = self._ends.searchsorted(starts, "right")
        text_ends = self._ends[text_indices]
        positions = (text_indices << _WORD_OFFSET_BITS) + starts - text_ends + self._lengths[text_indices]
        first = positions[starts + len(phrase.words) <= text_ends]
        return _MatchSpans(first, first + len(phrase.words) - 1)


def _concatenate_spans(spans: Iterable[_MatchSpans]) -> _MatchSpans:
    return _MatchSpans(*map(np.concatenate, zip(*spans, strict=True)))
