"""Defines a word as a case-insensitive run of letters and digits, and normalizes text so that tantivy agrees."""

from collections.abc import Iterable, Iterator
from itertools import islice

import polars as pl

WORD_PATTERN = r"[\p{Alphabetic}\p{N}]+"  # the same as tantivy's simple tokenizer

# Chinese and Japanese have no spaces between words, so each character counts as a word. So does a sign such as ² or ½,
# at which a regular expression's \b matches.
_SINGLE_CHARACTER_WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{No}]"

_TEXTS_PER_BATCH = 2000


def normalize_texts(texts: pl.Series) -> pl.Series:
    """Fold case independently of neighboring characters, and put spaces around single-character words."""
    folded = texts.str.to_lowercase().str.to_uppercase().str.to_lowercase().str.replace_all("ς", "σ", literal=True)
    return folded.str.replace_all(_SINGLE_CHARACTER_WORD, " $0 ")


def normalize_in_batches(texts: Iterable[str]) -> Iterator[pl.Series]:
    """Yield the normalized `texts` in batches of `_TEXTS_PER_BATCH`."""
    texts = iter(texts)
    while batch := list(islice(texts, _TEXTS_PER_BATCH)):
        yield normalize_texts(pl.Series(batch, dtype=pl.String))
