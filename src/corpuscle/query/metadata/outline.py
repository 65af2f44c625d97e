"""Parses a document's headings into sections."""

import difflib
import re
from functools import lru_cache
from typing import NamedTuple

from pydantic import BaseModel

from corpuscle.query.segments.document import LONG_TEXT_CACHE_SIZE, StoredDocument
from corpuscle.schemas.errors import BadRequestError

MAX_OUTLINE_HEADINGS = 40
# Starting with the literal \n is many times faster than starting with ^.
_HEADING_OR_CODE = re.compile(r"\n(?: *```(?s:.*?)\n *```|(#{1,6}) +(\S.*))")
# These match only complete constructs, so that "[***]", "5*3*2", "<Date>" and "C#" are preserved. The group `text` is
# the displayed text.
_MARKUP = (
    re.compile(r"(?<![\w*])(\*{1,3})(?P<text>[\w\"“`][^*]*)(?<!\s)\1(?![\w*])"),
    re.compile(r"`(?P<text>[^`]+)`"),
    re.compile(r"!?\[(?P<text>[^\]]*)\]\([^)]*[#./][^)]*\)"),
    re.compile(r"(?P<text>)(?:</?(?:a|b|i|u|br|em|img|span|strong|sub|sup|code)\b[^<>]*>|\s#+\s*$)"),
    re.compile(r"\\(?P<text>[\[\]<#&`~!])"),
)
_MARKUP_CHARACTER = re.compile(r"[*`\[<#\\]")
_MAX_TITLE_CHARS = 120
_MAX_HEADING_CHARS = 2000


class Section(NamedTuple):
    level: int
    title: str
    start: int


class Heading(BaseModel):
    level: int
    title: str
    page: int
    line: int


def _strip_markup(heading: str) -> str:
    title = heading[:_MAX_HEADING_CHARS]
    for pattern in _MARKUP if _MARKUP_CHARACTER.search(title) else ():
        title = pattern.sub(r"\g<text>", title)
    return title.strip()[:_MAX_TITLE_CHARS]


@lru_cache(maxsize=LONG_TEXT_CACHE_SIZE)
def parse_sections(markdown: str) -> list[Section]:
    """Return the level, title and character offset of each heading outside code blocks."""
    matches = _HEADING_OR_CODE.finditer(f"\n{markdown}")
    return [Section(len(match[1]), _strip_markup(match[2]), match.start()) for match in matches if match[1]]


@lru_cache(maxsize=LONG_TEXT_CACHE_SIZE)
def _limit_sections(markdown: str, max_count: int | None) -> list[Section]:
    """Return at most `max_count` sections. Deep levels are dropped first; if too few remain, sample evenly instead."""
    sections = parse_sections(markdown)
    while max_count and len(sections) > max_count:
        deepest_level = max(section.level for section in sections)
        upper_sections = [section for section in sections if section.level < deepest_level]
        if len(upper_sections) > max_count // 4:
            sections = upper_sections
        else:
            sections = [sections[index * len(sections) // max_count] for index in range(max_count)]
    return sections


def build_outline(document: StoredDocument, max_count: int | None) -> list[Heading]:
    """Return up to `max_count` headings of `document`, each with its page and line."""
    return [
        Heading(level=level, title=title, page=document.get_page_number(start), line=document.get_line_number(start))
        for level, title, start in _limit_sections(document.markdown, max_count)
    ]


def _normalize_title(title: str) -> str:
    return " ".join(re.findall(r"[^\W_]+(?:\.[0-9]+)*", title.casefold()))


def find_section_span(document: StoredDocument, raw_title: str) -> tuple[int, int, list[int]]:
    """Return the start and end offsets of the section that best matches `raw_title`, a title or link anchor.

    The third element lists the line numbers of up to ten other sections that match equally well.
    """
    sections = parse_sections(document.markdown)
    requested_title = _normalize_title(raw_title)
    titles = [_normalize_title(section.title) for section in sections]
    matching_indexes = (
        [index for index, title in enumerate(titles) if title == requested_title]
        or [index for index, title in enumerate(titles) if title.startswith(f"{requested_title} ")]
        or [index for index, title in enumerate(titles) if f" {requested_title} " in f" {title} "]
    )
    if not matching_indexes:
        similar_titles = [
            sections[titles.index(title)].title
            for title in difflib.get_close_matches(requested_title, titles, cutoff=0.5)
        ]
        remedy = f"did you mean {' or '.join(map(repr, similar_titles))}?" if similar_titles else "see its outline"
        raise BadRequestError(
            f"{document.path} has no section {raw_title!r}; {remedy if sections else 'it has no headings'}"
        )
    best_section = sections[matching_indexes[0]]
    end_offsets = (
        section.start for section in sections[matching_indexes[0] + 1 :] if section.level <= best_section.level
    )
    other_lines = [document.get_line_number(sections[index].start) for index in matching_indexes[1:11]]
    return best_section.start, next(end_offsets, len(document.markdown)), other_lines
