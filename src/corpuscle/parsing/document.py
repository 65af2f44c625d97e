"""The types that parsers return, and helpers that build their Markdown."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple

from corpuscle.parsing.failures import is_transient
from corpuscle.schemas.status import Status, UnreadableError

PAGE_SEPARATOR = "\n\n"
OCR_OFF = "needs OCR, which is off"
OCR_LOW_CONFIDENCE = "OCR is unsure"
LOW_CONFIDENCE_THRESHOLD = 0.6

_DECOMPOSED_LETTER = re.compile(r"\w[\u0300-\u036f\u3099\u309a]+")
# In Thai and Khmer a zero-width space separates words, so it is preserved.
_INVISIBLE_CHARACTER = re.compile(r"[\xad\u200b\u2060](?<![\u0e00-\u17ff]\u200b)")
_TYPOGRAPHIC_REPLACEMENTS = {"\xa0": " ", "\u2007": " ", "\u202f": " ", "\u2011": "-"} | {
    ligature: unicodedata.normalize("NFKC", ligature) for ligature in map(chr, range(0xFB00, 0xFB07))
}
_MAX_LISTED_NAMES = 20


class ContainerMember(NamedTuple):
    """One file in a container. `name` may include directories."""

    name: str
    data: bytes | UnreadableError
    modified: datetime | None = None
    format: str | None = None  # overrides format detection
    parent_name: str | None = None  # an earlier member that is this one's parent; None means the container


class PageText(NamedTuple):
    """The Markdown of one page."""

    markdown: str
    ocr_confidence: float | None = None
    failure_reason: str | None = None  # why some or all of the page is missing


class PageGroup(NamedTuple):
    """Page numbers deferred to another worker."""

    numbers: list[int]
    prefers_gpu: bool


@dataclass
class ParsedFile:
    """One file converted to Markdown. A format without pagination has a single page."""

    format: str
    pages: list[str]
    status: Status = Status.OK
    reason: str | None = None
    title: str | None = None
    author: str | None = None
    created: datetime | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    members: Iterable[ContainerMember] = ()  # single-use; `status` is final only after it is exhausted
    deferred: list[PageGroup] = field(default_factory=list)
    needs_ocr: bool = False  # some content was skipped because OCR is off

    def join_pages(self) -> tuple[str, list[int]]:
        """Return the normalized Markdown of all pages, and the character offset of each page."""
        page_offsets = []
        offset = 0
        pages = list(map(normalize_text, self.pages))
        for page in pages:
            page_offsets.append(offset)
            offset += len(page) + len(PAGE_SEPARATOR)
        return PAGE_SEPARATOR.join(pages), page_offsets

    def mark_partial(self, reason: str) -> None:
        """Set `status` to partial, and append `reason`, which says what is missing from the text."""
        self.status = Status.PARTIAL
        self.reason = f"{self.reason}; {reason}" if self.reason else reason

    def set_pages(self, pages: Mapping[int, PageText]) -> None:
        """Store `pages` by 1-based page number, and record their OCR confidence and failure reasons."""
        numbers_by_reason: dict[str, list[int]] = {}
        for number, (markdown, confidence, reason) in sorted(pages.items()):
            self.pages[number - 1] = markdown
            if confidence is not None:
                self.metadata.setdefault("ocr", {})[str(number)] = round(confidence, 3)
                reason = reason or (OCR_LOW_CONFIDENCE if markdown and confidence < LOW_CONFIDENCE_THRESHOLD else None)
            if reason:
                numbers_by_reason.setdefault(reason, []).append(number)
        self.needs_ocr |= OCR_OFF in numbers_by_reason
        for reason, numbers in numbers_by_reason.items():
            self.mark_partial(f"{'page' if len(numbers) == 1 else 'pages'} {format_page_ranges(numbers)}: {reason}")

    def finalize_status(self, has_members: bool) -> None:
        """Set the final status of a file that produced no text, members or deferred pages."""
        if has_members or self.deferred or any(page and not page.isspace() for page in self.pages):
            return
        if self.status == Status.OK:
            self.status = Status.EMPTY
            self.reason = "no text"
        elif self.status == Status.PARTIAL and is_transient(self.reason):
            self.status = Status.FAILED
        elif self.status == Status.PARTIAL:
            self.status = Status.UNSUPPORTED if self.needs_ocr else Status.CORRUPT


def normalize_text(text: str) -> str:
    """Normalize `text` to match search queries: no soft hyphens, decomposed accents, ligatures or no-break spaces."""
    if text.isascii():
        return text
    for typographic, replacement in _TYPOGRAPHIC_REPLACEMENTS.items():
        text = text.replace(typographic, replacement)
    if not unicodedata.is_normalized("NFC", text := _INVISIBLE_CHARACTER.sub("", text)):
        return _DECOMPOSED_LETTER.sub(lambda letter: unicodedata.normalize("NFC", letter[0]), text)
    return text


def format_page_ranges(numbers: Iterable[int]) -> str:
    """Format ascending `numbers` as ranges, such as `1-3,7`."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def format_name_list(names: list[str]) -> str:
    """Join the first `_MAX_LISTED_NAMES` names with commas, followed by the number omitted."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def join_paragraphs(*parts: str | None) -> str:
    """Join the non-empty `parts` with blank lines."""
    return "\n\n".join(part for part in parts if part)


def format_section(heading: str, lines: Iterable[str]) -> str:
    """Format `lines` as paragraphs under a level 2 `heading`. Return "" if all are empty."""
    return f"## {heading}\n\n{body}" if (body := join_paragraphs(*lines)) else ""
