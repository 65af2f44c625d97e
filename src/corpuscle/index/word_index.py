"""The positional word index of one segment's documents: case-folded, unstemmed, and including stop words."""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import tantivy
from numpy.typing import NDArray
from tantivy import Occur, Query

from corpuscle.index import archive
from corpuscle.index.tokenization import normalize_in_batches, normalize_texts

_WORD_ANALYZER = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple()).build()
_LONG_WORD_CHARS = 8000  # tantivy drops words of 64 kB or more, which span a full window of this length
_TERMS_FILE = "terms.txt"

# Above these limits, scanning the text is faster than querying the index.
_MAX_EXPANDED_TERMS = 1000
_MAX_PHRASE_WORDS = 12

MAX_ALTERNATION_BYTES = 600  # of the terms at one position of a phrase; tantivy limits the size of its automata


class PhraseWord(NamedTuple):
    """A case-folded word. On an open side, the word in the document may have more characters."""

    text: str
    open_left: bool = False
    open_right: bool = False


@dataclass(frozen=True)
class PhraseQuery:
    """Matches consecutive words, separated by any non-word characters."""

    words: tuple[PhraseWord, ...]


@dataclass(frozen=True)
class AndQuery:
    """Matches if all operands match. With no operands, it matches every document."""

    operands: tuple[IndexQuery, ...]


@dataclass(frozen=True)
class OrQuery:
    """Matches if at least one operand matches."""

    operands: tuple[IndexQuery, ...]


IndexQuery = PhraseQuery | AndQuery | OrQuery


def build_phrases(literals: list[str]) -> Iterator[PhraseQuery]:
    """Yield, for each of `literals`, a phrase that every document containing it in any case must match."""
    for text in normalize_texts(pl.Series(literals, dtype=pl.String)):
        words = _WORD_ANALYZER.analyze(text)
        last_index = len(words) - 1
        yield PhraseQuery(
            tuple(
                PhraseWord(word, index == 0 and text.startswith(word), index == last_index and text.endswith(word))
                for index, word in enumerate(words)
            )
        )


def _build_document(row: int, text: str) -> tantivy.Document:
    window_starts = range(0, len(text) - _LONG_WORD_CHARS, _LONG_WORD_CHARS)
    if any(text.find(" ", start, start + _LONG_WORD_CHARS) < 0 for start in window_starts):
        return tantivy.Document(text=text, row=row, incomplete=True)
    return tantivy.Document(text=text, row=row)


def build_index(texts: Iterable[str]) -> bytes:
    """Build the word index of the document `texts`, and return it as a tar archive."""
    schema = tantivy.SchemaBuilder()
    schema.add_text_field("text", tokenizer_name="ours", index_option="position")
    schema.add_integer_field("row", fast=True)
    schema.add_boolean_field("incomplete", indexed=True)

    def write_index(directory: Path) -> None:
        index = tantivy.Index(schema.build(), str(directory))
        documents = (_build_document(*entry) for entry in enumerate(chain.from_iterable(normalize_in_batches(texts))))
        archive.add_documents(index, _WORD_ANALYZER, documents)
        # A substring search of this file is 50 times faster than a regex query that starts with `.*`.
        terms = (term for term, _ in index.searcher().terms_with_prefix("text", ""))
        (directory / _TERMS_FILE).write_text("\n".join(["", *terms, ""]), encoding="utf-8")

    return archive.build_archive(write_index)


def build_phrase_query(schema: tantivy.Schema, positions: Sequence[tuple[int, list[str]]], slop: int = 0) -> Query:
    """Build a query for one of the listed terms at each of two or more positions.

    Each position is its word offset and its terms, which must fit in `MAX_ALTERNATION_BYTES` if there are several.
    """
    if not all(terms for _, terms in positions):
        return Query.empty_query()
    build_query = Query.phrase_query if all(len(terms) == 1 for _, terms in positions) else Query.regex_phrase_query
    return build_query(schema, "text", [(offset, "|".join(terms)) for offset, terms in positions], slop)


def intersect_queries(queries: Sequence[Query]) -> Query:
    """Build a query that requires all of `queries`. With none, it matches every document."""
    return Query.boolean_query([(Occur.Must, query) for query in queries]) if queries else Query.all_query()


def union_queries(queries: Sequence[Query]) -> Query:
    """Build a query that requires at least one of `queries`."""
    return Query.boolean_query([(Occur.Should, query) for query in queries])


class WordIndex:
    """The word index of one segment, with one row per document."""

    def __init__(self, directory: Path) -> None:
        index = archive.open_index(directory)
        self.schema = index.schema
        self.searcher = index.searcher()
        with (directory / _TERMS_FILE).open("rb") as file:
            self._terms = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    @cached_property
    def vocabulary(self) -> pl.Series:
        return pl.Series(self._terms[:].decode().split("\n")[1:-1], dtype=pl.String)

    def find_matching_rows(self, query: Query, max_count: int | None = None) -> NDArray[np.int64] | None:
        """Return the rows that match `query` on the field `text`, or None if there are more than `max_count`.

        Rows that may contain a word too long to be indexed are always included.
        """
        if self.searcher.doc_freq("incomplete", True):
            query = query.or_should_match(Query.term_query(self.schema, "incomplete", True))
        limit = min(max_count or self.searcher.num_docs, self.searcher.num_docs)
        result = self.searcher.search(Query.const_score_query(query, 1), max(1, limit))
        if result.count > limit:  # type: ignore[attr-defined]
            return None
        return archive.get_rows(self.searcher, [address for _, address in result.hits])

    def find_candidate_rows(self, index_query: IndexQuery, max_count: int | None = None) -> NDArray[np.int64] | None:
        """Return a superset of the rows that match `index_query`.

        Returns None if the index cannot narrow the query, or if there are more than `max_count` rows.
        """
        query = self._compile_query(index_query)
        return None if query is None else self.find_matching_rows(query, max_count)

    def _compile_query(self, index_query: IndexQuery) -> Query | None:
        if isinstance(index_query, PhraseQuery):
            return self._compile_phrase(index_query)
        operands = list(map(self._compile_query, index_query.operands))
        compiled_operands = [operand for operand in operands if operand is not None]
        if not compiled_operands or (isinstance(index_query, OrQuery) and len(compiled_operands) < len(operands)):
            return None
        return (
            union_queries(compiled_operands)
            if isinstance(index_query, OrQuery)
            else intersect_queries(compiled_operands)
        )

    def expand_word(self, word: PhraseWord) -> list[str] | None:
        """Return the indexed terms that `word` matches, or None if there are more than `_MAX_EXPANDED_TERMS`."""
        if not word.open_left:
            if not word.open_right:
                return [word.text] if self.searcher.doc_freq("text", word.text) else []
            entries = self.searcher.terms_with_prefix("text", word.text, limit=_MAX_EXPANDED_TERMS + 1)
            terms = [term for term, _ in entries]
        else:
            terms = []
            substring = word.text.encode() + (b"" if word.open_right else b"\n")
            term_end = 0
            while len(terms) <= _MAX_EXPANDED_TERMS and (offset := self._terms.find(substring, term_end)) >= 0:
                term_start = self._terms.rfind(b"\n", 0, offset) + 1
                term_end = self._terms.find(b"\n", offset)
                terms.append(self._terms[term_start:term_end].decode())
        return terms if len(terms) <= _MAX_EXPANDED_TERMS else None

    def _compile_phrase(self, phrase: PhraseQuery) -> Query | None:
        """Require words with few expansions at their positions, and words with more anywhere in the document."""
        positions: list[tuple[int, list[str]]] = []
        clauses = []
        # Iterate backwards: only the first word needs a scan of the terms file, which a missing later word avoids.
        for offset, word in reversed(list(enumerate(phrase.words[:_MAX_PHRASE_WORDS]))):
            if (terms := self.expand_word(word)) == []:
                return Query.empty_query()
            if terms and len("|".join(terms).encode()) <= MAX_ALTERNATION_BYTES:
                positions.insert(0, (offset, terms))
            elif terms:
                clauses.append(archive.build_any_term_query(self.schema, "text", terms))
        if len(positions) == 1:
            clauses.append(archive.build_any_term_query(self.schema, "text", positions[0][1]))
        elif positions:
            clauses.append(build_phrase_query(self.schema, positions))
        return intersect_queries(clauses) if clauses else None
