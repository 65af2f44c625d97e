"""Splits Markdown into the chunks that are embedded and ranked.

A chunk fits within one page and within the embedder's window. Boundaries are content-defined, so an edit changes only
nearby chunks, and boilerplate is split identically in every document.
"""

import hashlib
import re
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

MAX_CHARS = 1100
MIN_CHARS = 350

# In order of preference: paragraph, line, sentence, word.
_BOUNDARY_PATTERNS = [re.compile(pattern) for pattern in (r"\n[ \t]*\n\s*", r"\n\s*", r"[.!?;]\s+|[。！？]", r"\s+")]
HEADING = re.compile(r"^(#{1,6}) +(\S.*)", re.MULTILINE)

CharacterSpan = tuple[int, int]
FitsWindow = Callable[[Sequence[str]], list[bool]]


class Chunk(NamedTuple):
    page: int
    start: int
    length: int
    heading: str | None
    text_hash: bytes


def split_into_chunks(markdown: str, page_starts: Sequence[int], check_fit: FitsWindow) -> list[Chunk]:
    """Split `markdown` into chunks. `check_fit` returns, for each text, whether it fits the embedder's window."""
    pages = zip(page_starts, [*page_starts[1:], len(markdown)], strict=False)
    pending = [span for page in pages for span in _pack_page(markdown, page)]
    spans: list[CharacterSpan] = []
    while pending := _trim_spans(markdown, pending):
        fit_results = list(zip(pending, check_fit([markdown[start:end] for start, end in pending]), strict=True))
        spans += [(start, end) for (start, end), is_fitting in fit_results if is_fitting or end - start == 1]
        pending = [
            half
            for span, is_fitting in fit_results
            if not is_fitting and span[1] - span[0] > 1
            for half in _bisect_span(markdown, span)
        ]
    headings = list(HEADING.finditer(markdown))
    heading_starts = [heading.start() for heading in headings]
    return [
        Chunk(
            bisect_right(page_starts, start),
            start,
            end - start,
            headings[heading_count - 1][2][:200] if (heading_count := bisect_right(heading_starts, start)) else None,
            hashlib.blake2b(markdown[start:end].encode(), digest_size=16).digest(),
        )
        for start, end in sorted(spans)
    ]


def _pack_page(text: str, page: CharacterSpan) -> Iterator[CharacterSpan]:
    """Merge the pieces of `page` into spans. A heading, or a piece selected by its hash, starts a new span."""
    start = page[0]
    if page[1] - start > MAX_CHARS:
        for left, right in _split_span(text, page, 0):
            is_anchor = text.startswith("#", left) or zlib.crc32(text[left : min(right, left + 64)].encode()) % 4 == 0
            if left > start and (right - start > MAX_CHARS or (is_anchor and left - start >= MIN_CHARS)):
                yield start, left
                start = left
    yield start, page[1]


def _split_span(text: str, span: CharacterSpan, level: int) -> Iterator[CharacterSpan]:
    """Split `span` at the coarsest boundaries that give pieces short enough to follow a heading in one chunk."""
    start, end = span
    if end - start <= MAX_CHARS - MIN_CHARS:
        yield span
    elif level == len(_BOUNDARY_PATTERNS):
        yield from ((left, min(left + MIN_CHARS, end)) for left in range(start, end, MIN_CHARS))
    else:
        for boundary in [*(match.end() for match in _BOUNDARY_PATTERNS[level].finditer(text, start, end)), end]:
            if boundary > start:
                yield from _split_span(text, (start, boundary), level + 1)
            start = boundary


def _bisect_span(text: str, span: CharacterSpan) -> tuple[CharacterSpan, CharacterSpan]:
    start, end = span
    middle = (start + end) // 2
    quarter = (end - start) // 4
    for pattern in _BOUNDARY_PATTERNS:
        matches = pattern.finditer(text, start + quarter, end - quarter)
        if boundaries := [match.end() for match in matches if match.end() < end]:
            boundary = min(boundaries, key=lambda position: abs(position - middle))
            return (start, boundary), (boundary, end)
    return (start, middle), (middle, end)


def _trim_spans(text: str, spans: list[CharacterSpan]) -> list[CharacterSpan]:
    """Strip the whitespace around each of `spans`, and drop the blank ones."""
    return [span for start, end in spans if (span := _trim_span(text, start, end))]


def _trim_span(text: str, start: int, end: int) -> CharacterSpan | None:
    tail = text[start:end].lstrip()
    return (end - len(tail), end - len(tail) + len(tail.rstrip())) if tail else None
