"""Tokenizes many texts at once, exactly as the word index does."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from corpuscle.index.tokenization import WORD_PATTERN, normalize_texts


def extract_words(texts: pl.Series) -> pl.Series:
    """Return the list of normalized words in each of `texts`."""
    return normalize_texts(texts).str.extract_all(WORD_PATTERN)


class EncodedWords(NamedTuple):
    terms: pl.Series  # distinct and sorted
    term_ids: NDArray[np.uint32]  # each word's index in `terms`, concatenated in text order
    lengths: NDArray[np.int64]  # the number of words in each text


def encode_words(texts: pl.Series) -> EncodedWords:
    """Dictionary-encode the words of `texts`.

    Splitting on whitespace is ten times faster than the word pattern, so the pattern runs only on distinct pieces.
    """
    import pyarrow.compute as pc

    pieces_by_text = pc.ascii_split_whitespace(texts.fill_null("").rechunk().to_arrow())
    pieces = pieces_by_text.flatten().dictionary_encode()
    words_by_piece = extract_words(pl.Series(pieces.dictionary)).rechunk().to_arrow()
    words = words_by_piece.flatten().dictionary_encode()
    terms = pl.Series(words.dictionary)
    term_ids = (terms.rank("ordinal") - 1).to_numpy()[words.indices.to_numpy()]
    ids_by_piece = pa.LargeListArray.from_arrays(words_by_piece.offsets, term_ids).take(pieces.indices)
    lengths = np.diff(ids_by_piece.offsets.to_numpy()[pieces_by_text.offsets.to_numpy()])
    return EncodedWords(terms.sort(), ids_by_piece.flatten().to_numpy(), lengths)


def split_by_size(sizes: NDArray[np.int64], target_size: int) -> list[slice]:
    """Split `sizes` into consecutive slices that each add up to about `target_size`."""
    boundaries = [0, *(np.flatnonzero(np.diff(sizes.cumsum() // target_size)) + 1).tolist(), len(sizes)]
    return [slice(start, end) for start, end in pairwise(boundaries) if start < end]
