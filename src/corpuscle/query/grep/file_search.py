"""Finds the files with a matching line. The word index selects candidates, and their text is then verified."""

import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from corpuscle.index.word_index import IndexQuery
from corpuscle.query.context import FileSelection, QueryContext
from corpuscle.query.grep.line_matching import split_lines
from corpuscle.query.grep.regex_planner import plan_regex
from corpuscle.query.segments.shards import SegmentPart
from corpuscle.schemas.errors import BadRequestError
from corpuscle.utils.concurrency import CORE_COUNT, map_in_parallel

# The total is counted without being requested if at most this many files and bytes remain to be read.
_MAX_COUNTED_FILES = 2000
_MAX_COUNTED_BYTES = 32_000_000
_BASE_CANDIDATE_LIMIT = 3000  # per segment; tantivy takes 1 ms to return this many rows
_MAX_UNFILTERED_BATCH_FILES = 20_000
_FIRST_SLICE_BYTES = 256_000
_MAX_UNSPLIT_BYTES = 2_000_000
_TARGET_SLICE_SECONDS = 0.2
_GROWTH_FACTOR = 8


class MatchingFiles(NamedTuple):
    rows: NDArray[np.int64]  # catalog rows
    total: int | None
    cursor: str | None


def _find_segment_candidates(
    parts: Sequence[SegmentPart], index_query: IndexQuery, thorough: bool
) -> list[tuple[int, int, NDArray[np.int64]]]:
    """Return the document offset, document count and candidate rows of each segment that the index narrows."""

    def query_word_index(part: SegmentPart) -> NDArray[np.int64] | None:
        max_count = max(_BASE_CANDIDATE_LIMIT, part.documents.size // 4) if thorough else _BASE_CANDIDATE_LIMIT
        return part.segment.word_index.find_candidate_rows(index_query, max_count)

    results = zip(parts, map_in_parallel(query_word_index, parts), strict=True)
    return [
        (part.document_offset, part.segment.manifest.document_count, rows) for part, rows in results if rows is not None
    ]


def _find_candidate_rows(
    selection: FileSelection, index_query: IndexQuery, thorough: bool
) -> tuple[NDArray[np.int64], bool]:
    """Return the catalog rows that may match, and whether the index narrowed every segment."""
    context = selection.context
    narrowed_count = 0
    is_candidate = np.ones(context.document_starts[-1] + 1, np.bool_)
    is_candidate[-1] = False  # NO_DOCUMENT
    shard_results = context.shards.map_parts(_find_segment_candidates, selection.parts, index_query, thorough)
    for offset, document_count, rows in chain.from_iterable(shard_results):
        is_candidate[offset : offset + document_count] = False
        is_candidate[offset + rows] = True
        narrowed_count += 1
    is_candidate_file = is_candidate.take(selection.row_set.select_values(context.catalog.document_indexes))
    return selection.rows[np.flatnonzero(is_candidate_file)], narrowed_count == len(selection.parts)


def _has_matching_line(texts: pl.Series, regex: str) -> NDArray[np.bool_]:
    """Return whether each of `texts` has a line that matches `regex`.

    Splitting texts into lines is slow, so only the texts whose first match is inconclusive are split.
    """
    _, prefilter_regex, multiline_regex = plan_regex(regex)
    has_match = np.zeros(len(texts), np.bool_)
    undecided_rows = np.flatnonzero(
        (texts.str.contains(prefilter_regex) if prefilter_regex else texts != "").to_numpy()
    )
    if multiline_regex and len(undecided_rows):
        first_matches = texts.gather(undecided_rows).str.extract(multiline_regex, 0)
        is_single_line = first_matches.str.count_matches(r"\A[^\n]+\z").to_numpy()  # NaN where there is no match
        has_match[undecided_rows[is_single_line == 1]] = True
        undecided_rows = undecided_rows[is_single_line == 0]
    if len(undecided_rows):
        lines, line_counts = split_lines(texts.gather(undecided_rows))
        has_match[undecided_rows.repeat(line_counts.to_numpy())[lines.str.contains(regex).to_numpy()]] = True
    return has_match


def _read_texts(parts: Sequence[SegmentPart]) -> Iterator[tuple[NDArray[np.int64], pl.Series]]:
    """Yield pairs of document indexes and texts: one per long document, split into lines, then one for the rest."""
    document_indexes = []
    texts = []
    for part in parts:
        stored_texts = part.segment.texts
        rows = part.documents.to_indexes()
        lengths = stored_texts.offsets[rows + 1] - stored_texts.offsets[rows]
        short_rows = rows[(lengths > 0) & (lengths <= _MAX_UNSPLIT_BYTES)]
        document_indexes.append(short_rows + part.document_offset)
        texts.append(stored_texts.read_series(short_rows))
        for row in rows[lengths > _MAX_UNSPLIT_BYTES]:
            lines = stored_texts.read_series(np.array([row])).str.split("\n", inclusive=True).explode()
            yield np.full(len(lines), row + part.document_offset), lines
    yield np.concatenate(document_indexes), pl.concat(texts, rechunk=True)


def _find_matching_documents(
    parts: Sequence[SegmentPart], regex: str, timeout_seconds: float
) -> tuple[NDArray[np.int64], float]:
    """Return the indexes of the matching documents, and the seconds spent matching (excluding fetches).

    It returns no documents once that time exceeds `timeout_seconds`. A match cannot be interrupted, so the text is
    processed in slices that start small and grow while they finish quickly.
    """
    matching_indexes = [np.zeros(0, np.int64)]
    elapsed_seconds = 0.0
    slice_bytes = _FIRST_SLICE_BYTES
    for document_indexes, texts in _read_texts(parts):
        end_offsets = texts.str.len_bytes().to_numpy().cumsum(dtype=np.int64)
        position = 0
        while position < len(texts):
            start_time = time.monotonic()
            batch_start = position
            slices = list[pl.Series]()
            while position < len(texts) and len(slices) < CORE_COUNT:
                end = int(end_offsets.searchsorted(end_offsets[position] + slice_bytes, "right"))
                slices.append(texts[position:end])
                position = end
            match_masks = map_in_parallel(lambda text_slice: _has_matching_line(text_slice, regex), slices)
            matching_indexes.append(document_indexes[batch_start:position][np.concatenate(match_masks)])
            batch_seconds = time.monotonic() - start_time
            elapsed_seconds += batch_seconds
            if elapsed_seconds > timeout_seconds:
                return matching_indexes[0], elapsed_seconds
            if batch_seconds * _GROWTH_FACTOR < _TARGET_SLICE_SECONDS and position < len(texts):
                slice_bytes *= _GROWTH_FACTOR
    return np.concatenate(matching_indexes), elapsed_seconds


class _MatchVerifier:
    """Filters catalog rows by matching their text. All calls share one time budget of `grep_seconds`."""

    def __init__(self, context: QueryContext, regex: str) -> None:
        self._context = context
        self._regex = regex
        self._remaining_seconds = context.settings.grep_seconds

    def __call__(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        context = self._context
        document_indexes = context.catalog.document_indexes[rows]
        has_match = np.zeros(context.document_starts[-1], np.bool_)
        results = context.shards.map_parts(
            _find_matching_documents, context.group_by_segment(document_indexes), self._regex, self._remaining_seconds
        )
        for matching_indexes, _ in results:
            has_match[matching_indexes] = True
        self._remaining_seconds -= max((seconds for _, seconds in results), default=0)
        if self._remaining_seconds < 0:
            raise BadRequestError(
                f"the pattern ran past {context.settings.grep_seconds:g} s; put a word in it, narrow the scope, "
                "or raise CORPUSCLE_GREP_SECONDS"
            )
        return rows[has_match[document_indexes]]


def find_matching_files(
    selection: FileSelection, regex: str, from_row: int, limit: int | None, must_count: bool
) -> MatchingFiles:
    """Return up to `limit` matching files in path order, starting at the catalog row `from_row`.

    The search stops when the page is full, unless `must_count` is set or the total is cheap to count.
    """
    catalog = selection.context.catalog
    index_query = plan_regex(regex).index_query
    verify_rows = _MatchVerifier(selection.context, regex)
    reads_all = limit is None or must_count
    candidate_rows, is_narrowed = _find_candidate_rows(selection, index_query, thorough=reads_all)
    matching_rows = candidate_rows[:0]
    next_row = from_row
    batch_size = len(candidate_rows) if limit is None or must_count else 3 * limit
    while limit is None or len(matching_rows) <= limit:
        batch_rows = candidate_rows[candidate_rows.searchsorted(next_row) :][:batch_size]
        if not len(batch_rows):
            break
        matching_rows = np.concatenate([matching_rows, verify_rows(batch_rows)])
        next_row = int(batch_rows[-1]) + 1
        batch_size *= _GROWTH_FACTOR
        # Common words usually fill a page in the first batch. Otherwise a long candidate list is worth fetching.
        needs_more_rows = limit and len(matching_rows) <= limit
        if not (is_narrowed or reads_all) and needs_more_rows and batch_size > _MAX_UNFILTERED_BATCH_FILES:
            candidate_rows, _ = _find_candidate_rows(selection, index_query, thorough=True)
            is_narrowed = True
    verified_start, verified_end = candidate_rows.searchsorted([from_row, next_row]).tolist()
    total = None
    is_small = selection.text_bytes <= _MAX_COUNTED_BYTES
    if reads_all or is_small or len(candidate_rows) - (verified_end - verified_start) <= _MAX_COUNTED_FILES:
        unverified_rows = np.concatenate([candidate_rows[:verified_start], candidate_rows[verified_end:]])
        if reads_all or catalog.columns["text_bytes"][unverified_rows].sum() <= _MAX_COUNTED_BYTES:
            total = len(matching_rows) + (len(verify_rows(unverified_rows)) if len(unverified_rows) else 0)
    cursor = str(matching_rows[limit]) if limit is not None and len(matching_rows) > limit else None
    return MatchingFiles(matching_rows[:limit], total, cursor)
