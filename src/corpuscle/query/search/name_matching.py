"""Name matching: scores a query against each file's directories, name and title."""

import math
import re
from pathlib import PurePosixPath

import numpy as np
import polars as pl
from numpy.typing import NDArray

from corpuscle.index.bm25 import compute_idf, extract_query_terms, stem_text
from corpuscle.index.row_sets import ScoredRows, select_top_rows
from corpuscle.query.catalog.catalog import Catalog
from corpuscle.query.catalog.derived_tables import declare_incremental_table
from corpuscle.query.catalog.incremental_tables import CatalogDelta
from corpuscle.query.catalog.row_mapping import ROW_DTYPE
from corpuscle.query.context import QueryContext
from corpuscle.query.references import name_keys
from corpuscle.query.references.names import get_titles
from corpuscle.query.search.query import Scores, SearchQuery, extract_content_terms
from corpuscle.utils.concurrency import select_in_parallel

# File names often concatenate words, so SalesReport2023Q2 is also indexed as Sales, Report, 2023 and Q2.
_SUBWORD = re.compile(r"[A-Z]?[a-z]{2,}|[A-Z]{2,}|[A-Za-z][0-9]+|[0-9]{2,}")
_SUBWORD_BOUNDARY = re.compile(r"[a-z][A-Z]|[A-Za-z][0-9]|[0-9][A-Za-z]")
WORD = re.compile(r"[^\W_]+")
_MAX_NGRAM_WORDS = 3
_MAX_NGRAM_INPUT_WORDS = 200
_MAX_CANDIDATES_PER_TERM = 20_000
_WORD_SEPARATOR = "0qq0"


def _stem_words(words: pl.Series) -> pl.DataFrame:
    """Stem `words` in one call and return (`subword`, `term`) pairs. A Chinese word yields several terms."""
    words = words.filter(~words.str.contains(f"(?i){_WORD_SEPARATOR}"))
    terms = pl.Series("term", stem_text(words.str.join(f" {_WORD_SEPARATOR} ").item()), pl.String)
    is_separator = terms == _WORD_SEPARATOR
    return pl.DataFrame({"subword": words.gather(is_separator.cum_sum()), "term": terms}).filter(~is_separator)


def _update_postings(_: Catalog, delta: CatalogDelta[Catalog], anchor_postings: pl.DataFrame) -> pl.DataFrame:
    """Merge the postings of the changed files into `anchor_postings`, preserving the sort order."""
    retained_postings = delta.row_mapping.remap_retained_rows(anchor_postings)
    added_postings = delta.row_mapping.remap_added_rows(_get_postings(delta.changed).table)
    retained_terms = retained_postings["term"].to_numpy()
    retained_rows = retained_postings["row"].to_numpy()
    added_terms = added_postings["term"].to_numpy()
    added_rows = added_postings["row"].to_numpy()
    low = retained_terms.searchsorted(added_terms)
    high = retained_terms.searchsorted(added_terms, "right")
    # A vectorized binary search for each added row among the retained rows of its term.
    while len(pending := np.flatnonzero(low < high)):
        middle = (low[pending] + high[pending]) // 2
        is_after = retained_rows[middle] < added_rows[pending]
        low[pending[is_after]] = middle[is_after] + 1
        high[pending[~is_after]] = middle[~is_after]
    return pl.DataFrame(
        {"term": np.insert(retained_terms, low, added_terms), "row": np.insert(retained_rows, low, added_rows)}
    )


def _extract_term_hashes(texts: pl.Series) -> pl.DataFrame:
    """Return a row for each term in `texts`: its `text_index` and the hash of the `term`."""
    word = pl.col("word")
    words = select_in_parallel(texts.to_frame("word"), word.str.extract_all(r"[\p{L}\p{M}\p{N}]+"))
    words = words.with_columns(text_index=pl.int_range(pl.len(), dtype=ROW_DTYPE)).explode("word").drop_nulls()
    # Numbers skip the stemmer: it does not change them, and in most archives nearly every file has a distinct one.
    is_number = words["word"].str.contains("^[0-9]+$")
    numbers = words.filter(is_number).select("text_index", term=word.hash())
    words = words.filter(~is_number)
    distinct_words = words.select(word.unique())
    subwords = distinct_words.filter(word.str.contains(_SUBWORD_BOUNDARY.pattern))
    subwords = subwords.with_columns(subword=word.str.extract_all(_SUBWORD.pattern)).explode("subword").drop_nulls()
    subwords = pl.concat([distinct_words.with_columns(subword=word), subwords])
    terms = subwords.join(_stem_words(subwords["subword"].unique()), on="subword").select("word", pl.col("term").hash())
    return pl.concat([numbers, words.join(terms, on="word").drop("word")])


@declare_incremental_table(_update_postings, name="postings")
def _get_postings(catalog: Catalog) -> pl.DataFrame:
    """Return the inverted index of paths and titles: (`term` hash, catalog `row`) pairs, sorted by both."""
    files = get_titles(catalog).table.with_columns(catalog.paths, catalog.names.series["name"])
    name = pl.concat_str(name_keys.strip_extension(pl.col("name")), "title", separator=" ", ignore_nulls=True)
    files = files.select(name=name, directory=pl.col("path").str.strip_suffix(pl.col("name")))
    # Consecutive files share a directory, so each run's directory is tokenized once.
    runs = files.select(
        text_index=pl.col("directory").rle_id().cast(ROW_DTYPE), row=pl.int_range(pl.len(), dtype=ROW_DTYPE)
    )
    directory_terms = _extract_term_hashes(files["directory"].rle().struct.field("value"))
    name_terms = _extract_term_hashes(files["name"])
    # Sorting one packed (rank, row) column is several times faster than sorting by two columns.
    hashes = pl.concat([directory_terms["term"], name_terms["term"]]).unique().sort().to_frame().with_row_index("rank")
    directory_terms = directory_terms.join(hashes, on="term").drop("term")
    name_terms = name_terms.join(hashes, on="term").drop("term")
    pairs = pl.concat(
        [directory_terms.join(runs, on="text_index").select("rank", "row"), name_terms.select("rank", row="text_index")]
    )
    packed = pairs["rank"].to_numpy().astype(np.int64) << 32 | pairs["row"].to_numpy()
    packed.sort()
    packed = packed[np.diff(packed, prepend=-1) > 0]
    return pl.DataFrame({"term": hashes["term"].to_numpy()[packed >> 32], "row": packed.astype(np.int32)})


def append_subwords(text: str) -> str:
    """Return the words of `text`, followed by the subwords of each concatenated word."""
    words = WORD.findall(text)
    return " ".join([*words, *_SUBWORD.findall(" ".join(filter(_SUBWORD_BOUNDARY.search, words)))])


def join_adjacent_words(words: list[str]) -> dict[tuple[int, int], str]:
    """Concatenate each n-gram of `words`, keyed by (start, end). A file name may spell Best Buy as BESTBUY."""
    word_count = min(len(words), _MAX_NGRAM_INPUT_WORDS)
    return {
        (start, end): "".join(words[start:end])
        for start in range(word_count)
        for end in range(start + 2, min(start + _MAX_NGRAM_WORDS, word_count) + 1)
    }


def extract_name_terms(context: QueryContext, catalog_row: int) -> list[set[str]]:
    """Return the term set of a file's name and, if it has a title, the term set of the title."""
    name = PurePosixPath(context.catalog.paths.item(catalog_row)).stem
    title = get_titles(context.catalog).series["title"].item(catalog_row)
    return [set(extract_query_terms(append_subwords(text))) for text in (name, title) if text]


class NameMatcher:
    """Scores each file by the summed IDF of the terms that its path and title share with the query."""

    def __init__(self, query: SearchQuery) -> None:
        self._query = query
        self._postings = _get_postings(query.context.catalog)
        self._file_count = len(query.context.catalog.paths)
        ngrams = " ".join(join_adjacent_words(WORD.findall(query.text)).values())
        terms = list(dict.fromkeys([*extract_content_terms(append_subwords(query.text)), *stem_text(ngrams)]))
        self._rows_by_term = {term: rows for term, rows in zip(terms, self._find_rows(terms), strict=True) if len(rows)}
        self.weights = {term: compute_idf(len(rows), self._file_count) for term, rows in self._rows_by_term.items()}

    def _find_rows(self, terms: list[str]) -> list[NDArray[np.int32]]:
        indexed_hashes = self._postings["term"]
        hashes = pl.Series(terms, dtype=pl.String).hash().to_numpy()
        spans = zip(indexed_hashes.searchsorted(hashes), indexed_hashes.searchsorted(hashes, "right"), strict=True)
        return [self._postings["row"][start:end] for start, end in spans]

    def _score_rows(self, catalog_rows: NDArray[np.int32]) -> Scores:
        scores = np.zeros(len(catalog_rows))
        for term, term_rows in self._rows_by_term.items():
            has_term = term_rows.take(term_rows.searchsorted(catalog_rows), mode="clip") == catalog_rows
            scores += self.weights[term] * has_term
        return scores

    def find_best_rows(self, limit: int) -> ScoredRows:
        """Return the top `limit` selected catalog rows and their scores. Ties go to the shorter name."""
        row_set = self._query.selection.row_set
        candidates = [np.zeros(0, np.int32)]
        for rows in sorted(self._rows_by_term.values(), key=len):
            rows = rows[slice(*rows.searchsorted(np.array([row_set.start, row_set.end], np.int32)))]
            # If rarer terms produced `limit` candidates, a common term adds to their scores but adds no candidates.
            if len(rows) <= _MAX_CANDIDATES_PER_TERM or sum(map(len, candidates)) < limit:
                candidates.append(rows if row_set.mask is None else rows[row_set.contains_rows(rows.astype(np.int64))])
        rows = np.sort(np.concatenate(candidates))
        rows = rows[np.diff(rows, prepend=-1) > 0]
        scores = self._score_rows(rows) / (1 + self._query.context.catalog.names["length"][rows] / 10_000)
        return select_top_rows(rows.astype(np.int64), scores.astype(np.float32), limit)

    def score_documents(self, document_indices: list[int]) -> Scores:
        """Return each document's highest name score among the selected files with that content."""
        rows_by_document = [self._query.selection.find_document_rows(index) for index in document_indices]
        scores = self._score_rows(np.concatenate(rows_by_document).astype(np.int32))
        return np.maximum.reduceat(scores, np.cumsum([0, *map(len, rows_by_document[:-1])]))

    def compute_coverage(self, document_indices: list[int]) -> Scores:
        """Return the IDF-weighted fraction of each document's file name or title that the query contains."""
        term_sets_by_document = [
            extract_name_terms(self._query.context, self._query.get_catalog_row(index)) for index in document_indices
        ]
        terms = list({term for term_sets in term_sets_by_document for term_set in term_sets for term in term_set})
        idf_by_term = {
            term: compute_idf(len(rows), self._file_count)
            for term, rows in zip(terms, self._find_rows(terms), strict=True)
        }

        def compute_fraction(term_set: set[str]) -> float:
            # `fsum` is exact, so the result does not depend on the iteration order of the set.
            matched_idf = math.fsum(self.weights.get(term, 0) for term in term_set)
            return matched_idf / math.fsum(map(idf_by_term.__getitem__, term_set)) if term_set else 0

        return np.array([max(map(compute_fraction, term_sets), default=0) for term_sets in term_sets_by_document])
