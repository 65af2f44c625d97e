"""The tools that return a document's text: read and preview."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Annotated

from pydantic import Field

from corpuscle.query.context import QueryContext
from corpuscle.query.grep.line_matching import LineMatch, build_line_regex, find_matching_lines
from corpuscle.query.metadata.outline import (
    MAX_OUTLINE_HEADINGS,
    Heading,
    build_outline,
    find_section_span,
    parse_sections,
)
from corpuscle.query.metadata.path_history import PathChange, get_path_history
from corpuscle.query.metadata.versions import DocumentVersion, find_version_rows, list_other_versions
from corpuscle.query.references.listing import Reference, build_reference, get_outgoing_edges, list_referrer_rows
from corpuscle.query.references.names import get_titles
from corpuscle.query.segments.document import StoredDocument
from corpuscle.query.tools.declaration import MAX_TEXT_CHARS, Flag, declare_tool
from corpuscle.query.tools.grep import ContextLines
from corpuscle.query.tools.pagination import All, Cursor, Limit, PageWindow
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.results import Listing, Result
from corpuscle.schemas.status import Status
from corpuscle.utils.formatting import format_count

_RANGE = re.compile(r"\s*([0-9]{0,12})\s*(?:([:-])\s*([0-9]{0,12}))?\s*")
_MAX_MATCHES = 100
_MAX_REFERENCES = 30
_MAX_BACKLINKS = 20


class ReadResult(Result):
    path: str
    status: str
    reason: str | None
    markdown: str
    title: str | None
    author: str | None
    created: datetime | None
    modified: datetime | None = None
    content_id: str | None
    page_count: int
    line_count: int
    pages: tuple[int, int] | None = Field(None, description="The first and last page shown.")
    lines: tuple[int, int] | None = Field(None, description="The first and last line shown.")
    matches: list[LineMatch] | None = None
    outline: list[Heading] = []
    heading_count: int = 0
    references: list[Reference] = Field([], description="References that occur in the returned text come first.")
    reference_count: int = 0
    backlinks: list[str] = Field([], description="Files that refer to this one.")
    backlink_count: int = 0
    versions: list[DocumentVersion] = []
    history: list[PathChange] = []
    next: str | None = None
    notes: list[str] = []

    def _render_briefing(self) -> list[str]:
        def format_section(label: str, entries: list[str], total: int = 0) -> list[str]:
            omission_note = [f"and {total - len(entries):,} more"] if total > len(entries) else []
            return [f"{label}: {'; '.join([*entries, *omission_note])}"] if entries else []

        dates = {"created": self.created, "modified": self.modified}
        details = [self.title, self.author, *(f"{name} {date:%Y-%m-%d}" for name, date in dates.items() if date)]
        heading_labels = [
            f"{heading.title} ({f'p. {heading.page}' if self.page_count > 1 else f'line {heading.line}'})"
            for heading in self.outline
        ]
        is_complete = self.lines == (1, self.line_count)
        return [
            *format_section("About", [detail for detail in details if detail]),
            *format_section("Newer versions", [version.path for version in self.versions if version.newer]),
            *format_section("Older versions", [version.path for version in self.versions if not version.newer]),
            *format_section("Outline", [] if is_complete else heading_labels, self.heading_count),
            *format_section(
                "Refers to",
                [f"{reference.text} -> {reference.format_target()}" for reference in self.references],
                self.reference_count,
            ),
            *format_section("Referred to by", self.backlinks, self.backlink_count),
            *format_section("History", [change.render() for change in self.history]),
        ]

    def render(self) -> str:
        """Format the header, the briefing, the text and the notes."""
        details = [] if self.status == Status.OK else [f"{self.status}: {self.reason}"]
        if self.pages and self.lines:
            details.append(f"pages {self.pages[0]}-{self.pages[1]} of {self.page_count}")
            details.append(f"lines {self.lines[0]}-{self.lines[1]} of {self.line_count}")
        header = [
            f"{self.path}  ({', '.join(details)})" if details else self.path,
            *(f"  {line}" for line in self._render_briefing()),
        ]
        body = (
            self.markdown.strip("\n") if self.matches is None else "\n".join(match.render() for match in self.matches)
        )
        return "\n".join([*header, *(["", body] if body else []), *self.notes])


def _parse_range(raw_range: str, unit: str, total: int, get_start_offset: Callable[[int], int]) -> tuple[int, int]:
    """Convert the inclusive range `A:B`, `A:`, `:B` or `A`, counted in `unit`s, to character offsets."""
    match = _RANGE.fullmatch(raw_range)
    if not match or not (match[1] or match[2]):
        raise BadRequestError(f"cannot read {unit}s {raw_range!r}; write A:B, A:, :B or A")
    first = int(match[1] or 1)
    last = int(match[3] or max(first, total)) if match[2] else first
    if not 1 <= first <= last:
        raise BadRequestError(
            f"cannot read {unit}s {raw_range!r}; they count from 1, and the first comes before the last"
        )
    if first > total:
        raise BadRequestError(f"there is no {unit} {first}; the file has {format_count(total, unit)}")
    return get_start_offset(first), get_start_offset(last + 1)


def _find_truncation_offset(document: StoredDocument, start: int, end: int, max_chars: int) -> int:
    """Return the end offset for at most `max_chars` characters, after a line break if the second half has one."""
    if end - start <= max_chars:
        return end
    return document.markdown.rfind("\n", start + max_chars // 2, start + max_chars) + 1 or start + max_chars


def _add_briefing(context: QueryContext, document: StoredDocument, result: ReadResult, all: bool) -> None:
    catalog_row = context.catalog.find_row(document.path)
    assert catalog_row is not None
    result.title = get_titles(context.catalog).series["title"][catalog_row]
    result.modified = context.catalog.columns.series["modified"][catalog_row]
    result.outline = build_outline(document, None if all else MAX_OUTLINE_HEADINGS)
    result.heading_count = len(parse_sections(document.markdown))

    edges = get_outgoing_edges(context, catalog_row).to_dicts()
    if len(edges) > _MAX_REFERENCES and not all:
        edges.sort(key=lambda edge: edge["text"] not in result.markdown)
    result.references = [build_reference(context, edge, document) for edge in edges[: None if all else _MAX_REFERENCES]]
    result.reference_count = len(edges)
    referrer_rows = list_referrer_rows(context, catalog_row)
    result.backlinks = [
        context.catalog.paths[referrer_row] for referrer_row in referrer_rows[: None if all else _MAX_BACKLINKS]
    ]
    result.backlink_count = len(referrer_rows)

    result.versions = list_other_versions(context, find_version_rows(context, catalog_row), catalog_row)
    result.history = get_path_history(context, document.path)


@declare_tool(name="read")
def read_document(
    query_context: QueryContext,
    path: Annotated[str, Field(description="A file.")],
    pages: Annotated[str | None, Field(description="A page or a page range, such as 3, 3:5 or 3:.")] = None,
    lines: Annotated[str | None, Field(description="A line range, such as 120:180.")] = None,
    section: Annotated[str | None, Field(pattern=r"\S", description="A heading, or words from a heading.")] = None,
    chars: Annotated[str | None, Field(description="A character range, such as 5001:6000.")] = None,
    tail: Annotated[int | None, Field(ge=1, description="The number of lines to read from the end.")] = None,
    grep: Annotated[str | None, Field(max_length=MAX_TEXT_CHARS, description="Only lines matching this regex.")] = None,
    context: ContextLines = 0,
    max_chars: Annotated[int, Field(ge=1, description="The maximum number of characters to return.")] = 20_000,
    briefing: Annotated[
        bool, Field(description="Add its outline, references, versions and history."), Flag("--briefing/--no-briefing")
    ] = True,
    cursor: Cursor = None,
    all: All = False,
) -> ReadResult:
    """Read a document as Markdown: the whole, some pages or lines, a section or the end."""
    if sum(map(bool, (pages, lines, section, chars, tail))) > 1:
        raise BadRequestError("give only one of pages, lines, section, chars and tail")
    document = query_context.read_document(path)
    result = ReadResult(
        **{**vars(document), "markdown": ""}, page_count=len(document.page_starts), line_count=document.line_count
    )
    length = len(document.markdown)
    start = 0
    end = length
    if pages and length:
        start, end = _parse_range(pages, "page", result.page_count, document.get_page_start)
    elif lines and length:
        start, end = _parse_range(lines, "line", result.line_count, document.get_line_start)
    elif chars and length:
        start, end = _parse_range(chars, "character", length, lambda number: min(number - 1, length))
    elif tail:
        start = document.get_line_start(max(1, result.line_count - tail + 1))
    elif section and length:
        start, end, other_lines = find_section_span(document, section)
        if other_lines:
            result.notes.append(f"other sections of that name start at lines {', '.join(map(str, other_lines))}")
    if grep and length:
        first_line = document.get_line_number(start)
        last_line = document.get_line_number(end - 1)
        matches, _ = find_matching_lines(
            document, build_line_regex(grep, False, False), context, None if all else result.line_count
        )
        matches = [match for match in matches if first_line <= match.line <= last_line]
        window = PageWindow(len(matches), _MAX_MATCHES, cursor, all)
        result.matches = matches[window.slice]
        result.next = window.next
        result.markdown = "\n".join(
            line for match in result.matches for line in (*match.before, match.text, *match.after)
        )
        result.notes.append(format_count(len(matches), "matching line"))
    elif length:
        start = min(max(start, int(cursor or 0)), end)
        stop = end if all else _find_truncation_offset(document, start, end, max_chars)
        result.markdown = document.markdown[start:stop]
        result.next = str(stop) if stop < end else None
        result.pages = document.get_page_number(start), document.get_page_number(max(start, stop - 1))
        result.lines = document.get_line_number(start), document.get_line_number(max(start, stop - 1))
    if result.next:
        result.notes.append(f"cut here; go on with cursor {result.next}")
    if briefing:
        _add_briefing(query_context, document, result, all)
    return result


class Preview(Result):
    path: str
    status: str
    reason: str | None
    title: str | None
    page_count: int
    markdown: str
    cut: bool = Field(description="Whether the document has more text.")

    def render(self) -> str:
        """Format the path, the page count or status, and the text."""
        detail = format_count(self.page_count, "page") if self.status == Status.OK else f"{self.status}: {self.reason}"
        return f"{self.path}  ({detail})\n{self.markdown}{' …' if self.cut else ''}\n"


@declare_tool(name="preview")
def preview_files(
    context: QueryContext,
    path: Annotated[str, Field(description="A file, or a folder.")],
    max_chars: Annotated[int, Field(ge=1, le=100_000, description="The maximum number of characters per file.")] = 2000,
    limit: Limit = 20,
    cursor: Cursor = None,
    all: All = False,
) -> Listing[Preview]:
    """Show the first page of a file, or of each file below a folder."""
    rows = context.select_files(path).rows
    window = PageWindow(len(rows), limit, cursor, all)
    items = []
    for catalog_row in rows[window.slice].tolist():
        document = context.read_document_at(catalog_row)
        start = len(document.markdown) - len(document.markdown.lstrip())  # skips blank leading pages
        stop = _find_truncation_offset(
            document, start, document.get_page_start(document.get_page_number(start) + 1), max_chars
        )
        fields = {
            **vars(document),
            "markdown": document.markdown[start:stop].rstrip(),
            "title": get_titles(context.catalog).series["title"][catalog_row],
        }
        items.append(Preview(**fields, page_count=len(document.page_starts), cut=stop < len(document.markdown)))
    return Listing[Preview](items=items, total=window.total, next=window.next)
