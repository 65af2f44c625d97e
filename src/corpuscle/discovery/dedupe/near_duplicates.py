"""Finds near-duplicates with MinHash and locality-sensitive hashing over word shingles."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from corpuscle.discovery.dedupe.exact_duplicates import get_mail_body
from corpuscle.discovery.matter.documents import MAIL_FORMATS, MatterDocuments, RowIndices
from corpuscle.discovery.terms.spans import concatenate_ranges
from corpuscle.discovery.terms.tokens import encode_words

_WORDS_PER_SHINGLE = 3
_MIN_WORD_COUNT = 10
_HASH_COUNT = 128
_HASHES_PER_BAND = 4
_MAX_PIVOTS_PER_BUCKET = 50
_CHARS_PER_BATCH = 4_000_000
_MULTIPLIERS = np.random.default_rng(0).integers(0, 2**63, _HASH_COUNT, np.uint64) * np.uint64(2) + np.uint64(1)


def _read_text_without_headers(documents: MatterDocuments, catalog_row: int) -> str:
    """Return a document's text without mail headers, which differ even between otherwise equal mails."""
    text = documents.read_text(catalog_row)
    is_mail = documents.context.catalog.document_metadata["format"].item(catalog_row) in MAIL_FORMATS
    return get_mail_body(text) if is_mail else text


def batch_texts(texts: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield at least one batch, each with the index of its first text.

    Batches bound memory, because tokenized words take many times the size of their text.
    """
    start_index = 0
    batch: list[str] = []
    char_count = 0
    for text in texts:
        if char_count > _CHARS_PER_BATCH:
            yield start_index, batch
            start_index += len(batch)
            batch = []
            char_count = 0
        batch.append(text)
        char_count += len(text)
    yield start_index, batch


class Shingles(NamedTuple):
    hashes: NDArray[np.uint64]  # one per shingle, concatenated in text order
    counts: NDArray[np.int64]  # the number of shingles in each text


def compute_shingles(texts: list[str], word_count: int, max_word_count: int = 0, min_bytes: int = 0) -> Shingles:
    """Hash every sequence of `word_count` words in `texts`.

    A shingle shorter than `min_bytes` is extended word by word, and dropped if it is still short at `max_word_count`.
    """
    terms, term_ids, lengths = encode_words(pl.Series(texts, dtype=pl.String))
    word_hashes = terms.hash().to_numpy()[term_ids]
    counts = np.maximum(0, lengths - word_count + 1)
    window_count = max(0, len(word_hashes) - word_count + 1)
    hashes = np.zeros(window_count, np.uint64)
    for offset in range(word_count):
        hashes = hashes * _MULTIPLIERS[0] + word_hashes[offset : offset + window_count]
    text_ends = lengths.cumsum()
    starts = concatenate_ranges(text_ends - lengths, counts)
    byte_offsets = np.concatenate([[0], terms.str.len_bytes().to_numpy()[term_ids].cumsum(dtype=np.int64)])
    text_indices = np.arange(len(texts)).repeat(counts)
    hashes = hashes[starts]
    is_short = byte_offsets[starts + word_count] - byte_offsets[starts] < min_bytes
    short_indices = np.flatnonzero(is_short)
    for offset in range(word_count, max_word_count):
        short_indices = short_indices[starts[short_indices] + offset < text_ends[text_indices[short_indices]]]
        short_starts = starts[short_indices]
        hashes[short_indices] = hashes[short_indices] * _MULTIPLIERS[0] + word_hashes[short_starts + offset]
        is_short[short_indices] = byte_offsets[short_starts + offset + 1] - byte_offsets[short_starts] < min_bytes
        short_indices = short_indices[is_short[short_indices]]
    return Shingles(hashes[~is_short], np.bincount(text_indices[~is_short], minlength=len(texts)))


def _compute_signatures(texts: list[str]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
    """Return each text's MinHash signature and word count.

    The fraction of equal values in two signatures estimates the Jaccard similarity of the texts' shingles.
    """
    hashes, counts = compute_shingles(texts, _WORDS_PER_SHINGLE)
    signatures = np.zeros((len(texts), _HASH_COUNT), np.uint32)
    starts = (counts.cumsum() - counts)[counts > 0]
    if len(hashes):
        for index, multiplier in enumerate(_MULTIPLIERS):
            signatures[counts > 0, index] = np.minimum.reduceat(hashes * multiplier, starts) >> np.uint64(32)
    return signatures, counts + _WORDS_PER_SHINGLE - 1


def find_near_duplicates(documents: MatterDocuments, rows: RowIndices, threshold: float) -> pl.DataFrame:
    """Return one row per document with a near-duplicate: its `row`, its group's `pivot`, and their `similarity`.

    The longest text is a group's pivot. Members are compared with the pivot only, so that a chain of similar pairs
    cannot join dissimilar texts.
    """
    texts = (_read_text_without_headers(documents, catalog_row) for catalog_row in rows.tolist())
    batches = [_compute_signatures(batch) for _, batch in batch_texts(texts)]
    signatures, word_counts = (np.concatenate(arrays) for arrays in zip(*batches, strict=True))
    band_values = signatures.reshape(-1, _HASH_COUNT // _HASHES_PER_BAND, _HASHES_PER_BAND)
    bands = (band_values * _MULTIPLIERS.reshape(-1, _HASHES_PER_BAND)).sum(axis=2)
    is_shared = pl.Series(bands.ravel()).is_duplicated().to_numpy().reshape(bands.shape)
    order = np.argsort(-word_counts, kind="stable")
    pivots_by_bucket = defaultdict[int, list[int]](list)
    assignments: dict[int, tuple[int, float]] = {}
    for text_index in order[(word_counts[order] >= _MIN_WORD_COUNT) & is_shared[order].any(axis=1)].tolist():
        buckets = bands[text_index, is_shared[text_index]].tolist()
        candidates = sorted(
            {pivot for bucket in buckets for pivot in pivots_by_bucket[bucket][-_MAX_PIVOTS_PER_BUCKET:]}
        )
        similarities = (signatures[candidates] == signatures[text_index]).mean(axis=1)
        if candidates and similarities.max() >= threshold:
            pivot = candidates[similarities.argmax()]
            assignments |= {text_index: (pivot, float(similarities.max())), pivot: (pivot, 1.0)}
        else:
            for bucket in buckets:
                pivots_by_bucket[bucket].append(text_index)
    records = [(rows[index], rows[pivot], round(similarity, 2)) for index, (pivot, similarity) in assignments.items()]
    return pl.DataFrame(records, {"row": pl.Int64, "pivot": pl.Int64, "similarity": pl.Float64}, orient="row")
