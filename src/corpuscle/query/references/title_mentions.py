"""Detection of file titles in a text, whether or not they are linked."""

import re

import polars as pl

from corpuscle.query.catalog.catalog import Catalog
from corpuscle.query.catalog.derived_tables import declare_derived_table, declare_row_table
from corpuscle.query.catalog.row_mapping import ROW_DTYPE
from corpuscle.query.context import QueryContext
from corpuscle.query.references import name_keys
from corpuscle.query.references.names import get_titles
from corpuscle.utils.concurrency import select_in_parallel

_MAX_TITLE_WORDS = 8
_MAX_FILES_PER_TITLE = 8  # a title shared by more files identifies none of them
_QUALIFIER = r"\s*\([^()]*\)$"  # "Mercury (planet)" is "Mercury" in a sentence
_WORD = re.compile(r"[^\W_]+")


@declare_row_table(name="title_hashes")
def _get_title_hashes(catalog: Catalog) -> pl.DataFrame:
    """Return the `hash` of each file's normalized title or stem; null if it is too long or has no letter."""
    files = get_titles(catalog).table.with_columns(catalog.names.series["name"])
    title = pl.coalesce("title", name_keys.strip_extension(pl.col("name")))
    title = title.str.replace(_QUALIFIER, "").str.to_lowercase()
    words = select_in_parallel(files, words=title.str.extract_all(r"[\p{L}\p{N}]+"))
    words = select_in_parallel(words, length=pl.col("words").list.len(), words=pl.col("words").list.join(" "))
    is_title = pl.col("length").is_between(1, _MAX_TITLE_WORDS) & pl.col("words").str.contains(r"\p{L}")
    return words.select(hash=pl.when(is_title).then(pl.col("words").hash()))


@declare_derived_table(name="by_title")
def _get_title_index(catalog: Catalog) -> pl.DataFrame:
    """Return sorted (title `hash`, catalog `row`) pairs."""
    files = _get_title_hashes(catalog).table.with_columns(row=pl.int_range(pl.len(), dtype=ROW_DTYPE)).drop_nulls()
    return files.filter(pl.len().over("hash") <= _MAX_FILES_PER_TITLE).sort("hash", "row")


def find_title_mentions(context: QueryContext, text: str) -> dict[str, list[int]]:
    """Map each title in `text` to the catalog rows of the files with that title.

    A match inside a longer match is omitted. A match must not start with a lower-case letter, unless it has several
    words and all of `text` is lower case.
    """
    words = _WORD.findall(text)
    title_index = _get_title_index(context.catalog)
    is_lowercase = text.islower()
    min_words = 2 if is_lowercase else 1
    spans = [
        (start, end)
        for start, word in enumerate(words)
        if is_lowercase or not word[0].islower()
        for end in range(min(start + _MAX_TITLE_WORDS, len(words)), start + min_words - 1, -1)
    ]
    ngrams = [" ".join(words[start:end]) for start, end in spans]
    hashes = pl.Series([ngram.lower() for ngram in ngrams], dtype=pl.String).hash().to_numpy()
    lower_bounds = title_index["hash"].searchsorted(hashes)
    upper_bounds = title_index["hash"].searchsorted(hashes, "right")
    rows_by_title = {}
    last_match_end = 0
    for index in (lower_bounds < upper_bounds).nonzero()[0].tolist():
        _, end = spans[index]
        if end > last_match_end:
            rows_by_title[ngrams[index]] = title_index["row"][lower_bounds[index] : upper_bounds[index]].tolist()
            last_match_end = end
    return rows_by_title
