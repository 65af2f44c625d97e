"""Splits a document into sheets small enough for a browser, and renders those around a target offset."""

import re
from bisect import bisect_right
from functools import cache
from itertools import accumulate, pairwise
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, Field

from corpuscle.agent.verification.quotes import find_quote
from corpuscle.query.context import QueryContext
from corpuscle.query.metadata.outline import find_section_span
from corpuscle.query.references.listing import get_outgoing_edges
from corpuscle.query.segments.document import StoredDocument
from corpuscle.query.tools.arguments import MAX_TEXT_CHARS
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.results import Result
from corpuscle.serve.web.extracted_text import TextDialect, render_extracted_text
from corpuscle.serve.web.markup import LinkResolver, render_markdown, render_plain_text
from corpuscle.utils.text_patterns import FRONT_MATTER

SHEET_CHARS = 20_000
_MAX_SHEETS_PER_RESPONSE = 20
_VERBATIM_FORMATS = ("text", "json", "xml")
_YAML_KEY = re.compile(r"\w[^\n:]*:")
_TABLE_HEAD = re.compile(r"^\|.*\n\|[ :|-]+\n", re.MULTILINE)
_FENCE = re.compile(r"^`{3,}", re.MULTILINE)


class RenderRequest(BaseModel):
    """The target is the first of `sheet`, `line`, `section` and `page` that is set. `quote` is searched from there."""

    model_config = ConfigDict(extra="forbid")

    path: str
    snapshot: int | None = None
    sheet: int | None = Field(None, ge=1)
    line: int | None = Field(None, ge=1)
    section: str | None = Field(None, max_length=MAX_TEXT_CHARS)
    page: int = Field(1, ge=1)
    quote: str | None = Field(None, max_length=MAX_TEXT_CHARS)
    before: bool = Field(False, description="Return the sheets before the target, not those after it.")
    plain: bool = Field(False, description="Show the stored text without formatting.")


class RenderedSheet(BaseModel):
    number: int
    page: int
    starts_page: bool
    html: str


class RenderedDocument(Result):
    path: str
    sheets: list[RenderedSheet]
    sheet_count: int
    page_count: int
    sheet: int = Field(description="The number of the sheet that contains the target.")
    line: int = Field(description="The target's line number.")
    quote: str | None = Field(description="The quote as it is stored, or null if the text does not contain it.")


def find_sheet_starts(document: StoredDocument) -> list[int]:
    """Return the start offset of each sheet: a page, or part of a long page split at a paragraph or line break."""
    text = document.markdown
    starts = []
    for start, end in pairwise(dict.fromkeys([0, *document.page_starts, len(text)])):
        starts.append(start)
        while end - start > SHEET_CHARS:
            span = start + SHEET_CHARS // 2, start + SHEET_CHARS
            start = text.rfind("\n\n", *span) + 1 or text.rfind("\n", *span) + 1 or span[1]
            starts.append(start)
    return starts or [0]


def _find_open_fence(text: str, start: int, end: int) -> str:
    """Return the fence of the code block that is open at `end`, or an empty string."""
    fence = ""
    for marker in _FENCE.findall(text, start, end):
        fence = "" if fence and len(marker) >= len(fence) else fence or marker
    return fence


def _find_table_head(text: str, page_start: int, start: int) -> str:
    """Return the header and delimiter rows of the table that continues at `start`, or an empty string."""
    if start > page_start and text.startswith("|", start):
        block_start = max(page_start, text.rfind("\n\n", page_start, start))
        return head[0] if (head := _TABLE_HEAD.search(text, block_start, start)) else ""
    return ""


def _detect_dialect(context: QueryContext, document: StoredDocument) -> TextDialect:
    catalog = context.catalog
    catalog_row = catalog.find_row(document.path)
    assert catalog_row is not None
    format = catalog.document_metadata["format"].item(catalog_row) or "text"
    # A Slack thread is stored as a Markdown file, but its messages are not written in Markdown.
    parent = catalog.files["parent"].item(catalog_row)
    parent_row = catalog.find_row(parent) if parent and format == "markdown" else None
    is_slack = parent_row is not None and catalog.document_metadata["format"].item(parent_row) == "slack"
    return TextDialect.from_text("slack" if is_slack else format, document.markdown)


def _render_sheet(
    document: StoredDocument, start: int, end: int, line: int, resolve: LinkResolver, dialect: TextDialect
) -> str:
    text = document.markdown[start:end]
    if dialect.format in _VERBATIM_FORMATS:
        return render_plain_text(text, line)
    is_markdown = dialect.format == "markdown"
    page_start = document.get_page_start(document.get_page_number(start))
    # A sheet that starts inside a code block or a table needs that block's first lines to be parsed as one.
    fence = _find_open_fence(document.markdown, page_start, start) if is_markdown or dialect.has_code_blocks else ""
    prefix = f"{fence}\n" if fence else _find_table_head(document.markdown, page_start, start)
    line -= prefix.count("\n")
    if is_markdown:
        return render_markdown(prefix + text if start else _convert_front_matter_to_code_block(text), line, resolve)
    if dialect.has_code_blocks and end < len(document.markdown):
        text += _find_open_fence(document.markdown, page_start, end) if text.endswith("\n") else ""
    return render_extracted_text(prefix + text, line, dialect, resolve)


def _convert_front_matter_to_code_block(text: str) -> str:
    """Return `text` with its front matter delimiters replaced by code fences, which preserves line numbers."""
    match = FRONT_MATTER.match(text)
    if not match or not _YAML_KEY.match(match[1]):  # without a key, the delimiters are horizontal rules
        return text
    return f"```\n{match[1]}\n```\n{text[match.end() :]}"


def _build_link_resolver(context: QueryContext, path: str) -> LinkResolver:
    @cache  # most documents have no link, and need no graph
    def load_link_targets() -> dict[str, str | None]:
        catalog_row = context.catalog.find_row(path)
        assert catalog_row is not None
        edges = get_outgoing_edges(context, catalog_row).select("written", "target").iter_rows()
        return {unquote(written).replace("\\", ""): target for written, target in edges if written}

    return lambda href: load_link_targets().get(href.replace("\\", ""))


def _find_target_offset(document: StoredDocument, starts: list[int], request: RenderRequest) -> int:
    if request.sheet:
        return starts[min(request.sheet, len(starts)) - 1]
    if request.line:
        return document.get_line_start(request.line)
    if request.section:
        try:
            return find_section_span(document, request.section)[0]
        except BadRequestError:  # an unknown section opens the top, as an unknown anchor does in a browser
            return 0
    return document.get_page_start(min(request.page, len(document.page_starts) or 1))


def render_document(context: QueryContext, request: RenderRequest) -> RenderedDocument:
    """Render the sheets around the target of `request` as HTML."""
    document = context.read_document(request.path)
    starts = find_sheet_starts(document)
    target_offset = _find_target_offset(document, starts, request)
    span = find_quote(document, request.quote, target_offset) if request.quote else None
    target_offset, target_end = span or (target_offset, target_offset)
    target_index = bisect_right(starts, target_offset) - 1
    bounds = [*starts, len(document.markdown)]
    start_index = target_index
    end_index = target_index + 1

    def has_capacity() -> bool:
        return (
            bounds[end_index] - bounds[start_index] < SHEET_CHARS and end_index - start_index < _MAX_SHEETS_PER_RESPONSE
        )

    # A target near the top includes the top. A client that requests a sheet by number already has the earlier ones.
    if request.before or (not request.sheet and bounds[target_index] < SHEET_CHARS // 2):
        while start_index and has_capacity():
            start_index -= 1
    while not request.before and end_index < len(starts) and (has_capacity() or bounds[end_index] < target_end):
        end_index += 1
    resolve = _build_link_resolver(context, document.path)
    dialect = TextDialect("text") if request.plain else _detect_dialect(context, document)
    newline_counts = (
        document.markdown.count("\n", *bounds[index : index + 2]) for index in range(start_index, end_index)
    )
    first_lines = dict(
        enumerate(accumulate(newline_counts, initial=document.get_line_number(bounds[start_index])), start_index)
    )
    return RenderedDocument(
        path=document.path,
        sheets=[
            RenderedSheet(
                number=index + 1,
                page=(page := document.get_page_number(starts[index])),
                starts_page=starts[index] == document.get_page_start(page) or not index,
                html=_render_sheet(document, bounds[index], bounds[index + 1], first_lines[index], resolve, dialect),
            )
            for index in range(start_index, end_index)
        ],
        sheet_count=len(starts),
        page_count=len(document.page_starts),
        sheet=target_index + 1,
        line=document.get_line_number(target_offset),
        quote=document.markdown[slice(*span)] if span else None,
    )
