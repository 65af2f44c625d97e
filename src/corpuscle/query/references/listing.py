"""Conversion of graph edges to the `Reference` results that the tools return."""

import re
from typing import Any, Literal

import polars as pl
from pydantic import Field

from corpuscle.query.context import QueryContext
from corpuscle.query.references import graph
from corpuscle.query.segments.document import StoredDocument
from corpuscle.schemas.results import Result

_KINDS_WITH_HREF = ("link", "wiki")
_END_OF_ADDRESS = re.compile(r"[)\]|>\"'\s\\]|$")
_END_OF_NAME = re.compile(r"(?![.\-]?\w)")
_END_OF_LINE = re.compile(r"(?m) *$")


class Reference(Result):
    """A reference from a file to another file or a folder."""

    path: str = Field(description="The file that contains the reference.")
    target: str | None = Field(description="The referenced file or folder; null if it is missing or ambiguous.")
    text: str
    kind: Literal["link", "wiki", "file", "attachment", "label", "name", "number"]
    state: Literal["resolved", "ambiguous", "dead"]
    candidates: list[str] = Field([], description="Up to ten possible targets of an ambiguous reference.")
    href: str | None = Field(None, description="A link's address, as written.")
    anchor: str | None = None
    page: int | None = Field(None, description="The page of the first occurrence.")
    line: int | None = None
    target_page: int | None = Field(None, description="The first page of an exhibit that is embedded in the target.")

    def format_target(self) -> str:
        """Format the target, the candidates of an ambiguous reference, or "missing" for a dead one."""
        if self.target is None:
            missing = f"missing ({self.href})" if self.href and self.href != self.text else "missing"
            return f"one of {', '.join(self.candidates)}" if self.candidates else missing
        return self.target + (f" p. {self.target_page}" if self.target_page else "")

    def render(self) -> str:
        """Render the reference on one line."""
        return f"{self.path}{f':{self.line}' if self.line else ''}  {self.text} -> {self.format_target()}"


def _find_offset(edge: dict[str, Any], markdown: str) -> int | None:
    """Return the character offset of the first occurrence of `edge`. `str.find` is much faster than a regex search."""
    if edge["kind"] == "attachment":
        return None
    has_href = edge["kind"] in _KINDS_WITH_HREF
    text = edge["written"] if has_href else edge["text"]
    terminator = _END_OF_ADDRESS if has_href else _END_OF_NAME
    offset = -1
    while (offset := markdown.find(text, offset + 1)) >= 0:
        if terminator.match(markdown, offset + len(text)):
            return offset
    return None


def _find_heading_page(document: StoredDocument, heading: str) -> int | None:
    """Return the page of the last line that equals `heading`. An earlier one belongs to the table of contents."""
    markdown = document.markdown
    offset = len(markdown)
    while (offset := markdown.rfind(heading, 0, offset)) >= 0:
        line_prefix = markdown[markdown.rfind("\n", 0, offset) + 1 : offset]
        if not line_prefix.strip(" ") and _END_OF_LINE.match(markdown, offset + len(heading)):
            return document.get_page_number(offset)
    return None


def _format_display_text(edge: dict[str, Any]) -> str:
    return " ".join(re.sub(r"[*`]|#+ ", "", edge["written" if edge["kind"] == "label" else "text"]).split())


def build_reference(context: QueryContext, edge: dict[str, Any], source: StoredDocument) -> Reference:
    """Convert `edge`, which originates in `source`, to a result."""
    href = edge["written"] if edge["kind"] in _KINDS_WITH_HREF else None
    candidates = context.catalog.paths.gather(edge["candidates"]).to_list() if edge["candidates"] else []
    reference = Reference(
        path=source.path,
        target=edge["target"],
        text=_format_display_text(edge),
        kind=edge["kind"],
        state="resolved" if edge["target"] else "ambiguous" if candidates else "dead",
        candidates=candidates,
        href=href,
        anchor=(href or "").partition("#")[2] or None,
    )
    if (offset := _find_offset(edge, source.markdown)) is not None:
        reference.page = source.get_page_number(offset)
        reference.line = source.get_line_number(offset)
    if edge["part"]:
        container = source if edge["target_row"] == edge["row"] else context.read_document_at(edge["target_row"])
        reference.target_page = _find_heading_page(container, edge["part"])
    return reference


def build_references(context: QueryContext, edges: pl.DataFrame) -> list[Reference]:
    """Convert `edges` to results, reading each source document once."""
    references = []
    for (catalog_row,), file_edges in edges.group_by("row", maintain_order=True):
        source = context.read_document_at(catalog_row)
        references += [build_reference(context, edge, source) for edge in file_edges.iter_rows(named=True)]
    return references


def get_outgoing_edges(context: QueryContext, catalog_row: int) -> pl.DataFrame:
    """Return the edges that originate in the file at `catalog_row`."""
    edges = graph.get_edges(context.catalog)
    return edges.table[edges.find_value_range("row", catalog_row)]


def list_referrer_rows(context: QueryContext, catalog_row: int) -> list[int]:
    """Return the catalog rows of the other files that refer to the file at `catalog_row`."""
    edges = graph.get_incoming_edges(context.catalog)
    return list(dict.fromkeys(edges["row"][edges.find_value_range("target_row", catalog_row)].tolist()))


def list_references_in_span(context: QueryContext, source: StoredDocument, start: int, end: int) -> list[Reference]:
    """Return the references of `source` that occur or are named between offsets `start` and `end`, in text order."""
    catalog_row = context.catalog.find_row(source.path)
    assert catalog_row is not None
    first_line = source.get_line_number(start)
    last_line = source.get_line_number(end - 1)
    lines = source.markdown[source.get_line_start(first_line) : source.get_line_start(last_line + 1)]
    normalized_text = " ".join(source.markdown[start:end].lower().split())

    def is_in_span(edge: dict[str, Any]) -> bool:
        if _find_offset(edge, lines) is not None:
            return True
        display_text = _format_display_text(edge)
        return bool(display_text) and display_text.lower() in normalized_text

    edges = get_outgoing_edges(context, catalog_row).iter_rows(named=True)
    return [build_reference(context, edge, source) for edge in edges if is_in_span(edge)]
