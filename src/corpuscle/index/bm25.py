"""BM25 over the chunks of one segment, on tantivy.

tantivy computes a term's IDF and the average chunk length per index. Both are overridden here so that a score does not
depend on the segment: a boost replaces the segment's IDF with the corpus's, and padding documents fix the average
length.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl
import tantivy
from numpy.typing import NDArray
from tantivy import Occur, Query

from corpuscle.index import archive
from corpuscle.index.row_sets import NO_SCORED_ROWS, RowSet, ScoredRows, select_top_rows
from corpuscle.index.tokenization import WORD_PATTERN, normalize_in_batches, normalize_texts

AVERAGE_CHUNK_WORDS = 110
_ACCENT = r"[\p{M}--\p{Alphabetic}]"  # a combining character
_NON_ASCII_LETTER = re.compile(r"[^\W\x00-\x7f]|[\u0300-\u036f]")
_PADDING = "QQ"  # uppercase, so it occurs in no normalized text or query
_SCORE_DECIMALS = 4  # further digits are rounding error, which differs between segments

# tantivy has no bitmap filter. Each chunk is indexed under its row and under the blocks of 16, 256 and 4096 rows that
# contain it, so that a few `block` terms select a directory's run of rows exactly.
_BLOCK_LEVELS = 4
_BITS_PER_LEVEL = 4
_MAX_FILTER_RUNS = 3000
_MAX_SUBTRACTED_RUNS = 200
_MIN_POST_FILTER_FRACTION = 0.5  # above this fraction of the rows, it is faster to fetch extra hits and discard some


def _build_analyzer(keep_stop_words: bool) -> tantivy.TextAnalyzer:
    builder = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple()).filter(tantivy.Filter.ascii_fold())
    if not keep_stop_words:
        builder = builder.filter(tantivy.Filter.stopword("english"))
    return builder.filter(tantivy.Filter.stemmer("english")).build()


_STEM_ANALYZER = _build_analyzer(keep_stop_words=True)
_STOP_WORD_ANALYZER = _build_analyzer(keep_stop_words=False)


def _normalize_text(text: str) -> str:
    if text.isascii() or not _NON_ASCII_LETTER.search(text):  # skips Polars, which takes 1 ms for one text
        return text.lower()
    return str(normalize_texts(pl.Series([text])).str.replace_all(_ACCENT, "").item())


def stem_text(text: str) -> list[str]:
    """Return the stem of each word of `text`, including stop words."""
    return _STEM_ANALYZER.analyze(_normalize_text(text))


def extract_query_terms(query: str) -> list[str]:
    """Return the distinct stems of `query`. Stop words are dropped unless the query has no other words."""
    return list(dict.fromkeys(_STOP_WORD_ANALYZER.analyze(_normalize_text(query)) or stem_text(query)))


def compute_idf(chunks_with_term: int, chunk_count: int) -> float:
    """Return the BM25 inverse document frequency of a term."""
    return math.log(1 + (chunk_count - chunks_with_term + 0.5) / (chunks_with_term + 0.5))


def _generate_documents(texts: Iterable[str], average_words: int) -> Iterator[tantivy.Document]:
    """Yield one document per text, then the padding that makes the average length `average_words`."""
    row_count = word_count = 0
    for batch in normalize_in_batches(texts):
        batch = batch.str.replace_all(_ACCENT, "")
        word_count += int(batch.str.count_matches(WORD_PATTERN).sum())
        for text in batch:
            blocks = [(row_count >> level * _BITS_PER_LEVEL) * _BLOCK_LEVELS + level for level in range(_BLOCK_LEVELS)]
            yield tantivy.Document(text=text, row=row_count, block=blocks)
            row_count += 1
    empty_count = max(0, word_count // average_words - row_count)
    yield from (tantivy.Document(row=-1) for _ in range(empty_count))
    yield tantivy.Document(text=f"{_PADDING} " * ((row_count + empty_count + 1) * average_words - word_count), row=-1)


def _write_index(texts: Iterable[str], average_words: int, directory: Path) -> tantivy.Index:
    schema = tantivy.SchemaBuilder()
    schema.add_text_field("text", tokenizer_name="ours", index_option="freq")
    schema.add_integer_field("row", fast=True)
    schema.add_integer_field("block", indexed=True)
    index = tantivy.Index(schema.build(), str(directory))
    archive.add_documents(index, _STEM_ANALYZER, _generate_documents(texts, average_words))
    return index


def build_index(texts: Iterable[str], average_words: int = AVERAGE_CHUNK_WORDS) -> bytes:
    """Build the BM25 index of the chunk `texts`, and return it as a tar archive."""
    return archive.build_archive(lambda directory: _write_index(texts, average_words, directory))


def _cover_with_blocks(runs: Iterable[Sequence[int]]) -> list[int]:
    """Return the fewest `block` terms that cover exactly the (start, end) row ranges in `runs`."""
    blocks: list[int] = []
    for start, end in runs:
        for level in range(_BLOCK_LEVELS):
            parent_start = -(-start >> _BITS_PER_LEVEL)
            parent_end = end >> _BITS_PER_LEVEL
            if level == _BLOCK_LEVELS - 1 or parent_start >= parent_end:
                blocks += range(start * _BLOCK_LEVELS + level, end * _BLOCK_LEVELS, _BLOCK_LEVELS)
                break
            blocks += range(
                start * _BLOCK_LEVELS + level, (parent_start << _BITS_PER_LEVEL) * _BLOCK_LEVELS, _BLOCK_LEVELS
            )
            blocks += range((parent_end << _BITS_PER_LEVEL) * _BLOCK_LEVELS + level, end * _BLOCK_LEVELS, _BLOCK_LEVELS)
            start = parent_start
            end = parent_end
    return blocks


class PassageIndex:
    """The BM25 index of one segment, with one row per chunk."""

    def __init__(self, index: tantivy.Index) -> None:
        self._schema = index.schema
        self._searcher = index.searcher()
        top_block_count = (self._searcher.num_docs >> (_BLOCK_LEVELS - 1) * _BITS_PER_LEVEL) + 1
        self.row_count = sum(
            self._searcher.doc_freq("block", (block + 1) * _BLOCK_LEVELS - 1) for block in range(top_block_count)
        )

    def count_rows_with_term(self, term: str) -> int:
        """Return the number of rows that contain `term`."""
        return self._searcher.doc_freq("text", term)

    def count_document_frequencies(self, terms: Sequence[str], rows: RowSet, exact: bool = True) -> list[int]:
        """Return the size of `rows`, followed by the number of those rows that contain each of `terms`.

        If `exact` is false and the excluded rows are a widely scattered minority, they are counted too, which is much
        faster.
        """
        counts = [self.row_count, *map(self.count_rows_with_term, terms)]
        selected_count = rows.size
        if selected_count == self.row_count:
            return counts
        is_majority = selected_count > self.row_count / 2
        runs = (RowSet.from_mask(~rows.to_mask(self.row_count)) if is_majority else rows).to_runs()
        if is_majority and not exact and len(runs) > _MAX_SUBTRACTED_RUNS:
            return counts
        block_filter = self._build_block_filter(_cover_with_blocks(runs.tolist()))
        queries = (block_filter.and_must_match(self._build_term_query(term)) for term in terms)
        match_counts = np.array([self._searcher.search(query, 1).count for query in queries])  # type: ignore[attr-defined]
        return [selected_count, *(counts[1:] - match_counts if is_majority else match_counts).tolist()]

    def _build_term_query(self, term: str) -> Query:
        return Query.term_query(self._schema, "text", term, "freq")

    def _build_block_filter(self, blocks: list[int]) -> Query:
        return Query.const_score_query(archive.build_any_term_query(self._schema, "block", blocks), 0)

    def _build_weighted_clauses(self, weights: Mapping[str, float]) -> list[tuple[Occur, Query]]:
        document_count = self._searcher.num_docs
        return [
            (
                Occur.Should,
                Query.boost_query(self._build_term_query(term), weight / compute_idf(frequency, document_count)),
            )
            for term, weight in sorted(weights.items())  # sorted, so that sums round the same in every process
            if (frequency := self.count_rows_with_term(term))
        ]

    def _fetch_top_hits(self, query: Query, limit: int) -> ScoredRows:
        if not (hits := self._searcher.search(query, limit, count=False).hits):
            return NO_SCORED_ROWS
        scores, addresses = zip(*hits, strict=True)
        return archive.get_rows(self._searcher, list(addresses)), np.array(scores, np.float32).round(_SCORE_DECIMALS)

    def score_rows(self, weights: Mapping[str, float], rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the BM25 score of each of `rows`, which must be ascending."""
        scores = np.zeros(len(rows), np.float32)
        if len(rows) and (clauses := self._build_weighted_clauses(weights)):
            block_filter = self._build_block_filter(
                (rows * _BLOCK_LEVELS).tolist()
                if len(rows) < 100
                else _cover_with_blocks(RowSet.from_indexes(rows).to_runs().tolist())
            )
            hit_rows, hit_scores = self._fetch_top_hits(
                Query.boolean_query([(Occur.Must, block_filter), *clauses]), len(rows)
            )
            scores[rows.searchsorted(hit_rows)] = hit_scores
        return scores

    def search_rows(self, weights: Mapping[str, float], rows: RowSet, limit: int) -> ScoredRows:
        """Return the `limit` best of `rows` with their scores. `weights` maps each term to its corpus-wide IDF."""
        selected_count = rows.size
        if not selected_count or not (clauses := self._build_weighted_clauses(weights)):
            return NO_SCORED_ROWS
        margin = 1 if selected_count == self.row_count else 1.5
        fetch_count = math.ceil(limit * self.row_count / selected_count * margin)
        is_selective = selected_count < self.row_count * _MIN_POST_FILTER_FRACTION
        if is_selective and len(runs := rows.to_runs()) <= _MAX_FILTER_RUNS:
            clauses = [(Occur.Must, self._build_block_filter(_cover_with_blocks(runs.tolist()))), *clauses]
            fetch_count = limit
        while True:
            hit_rows, scores = self._fetch_top_hits(Query.boolean_query(clauses), fetch_count)
            is_match = rows.contains_rows(hit_rows) & (scores > 0)
            if len(hit_rows) < fetch_count or not scores[-1] or np.count_nonzero(is_match) >= limit:
                return select_top_rows(hit_rows[is_match], scores[is_match], limit)
            fetch_count *= 4
