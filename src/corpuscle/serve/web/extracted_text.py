"""Renders the text that a parser extracted from a file that is not Markdown.

Parsers write Markdown's syntax for headings, tables and links, but store the document's own punctuation unescaped. So
only those constructs are interpreted, and every other character is displayed, list markers included.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from markdown_it.common.utils import escapeHtml

from corpuscle.discovery.matter.documents import MAIL_FORMATS
from corpuscle.parsing.formats.tables import LINE_BREAK, TABLE_FORMATS
from corpuscle.serve.web.markup import LinkResolver, get_link_attributes, render_link_tag

_FORMATS_WITHOUT_LINKS = ("pdf", "image", "record", *TABLE_FORMATS)
_FORMATS_WITH_AMBIGUOUS_HEADINGS = (*MAIL_FORMATS, "tnef", "slack", "record", *TABLE_FORMATS)
_FORMATS_WITH_CODE_BLOCKS = ("html", "epub", "asciidoc", "latex", "boxnote", "jats")
_FORMATS_WITH_PIPE_ENTITIES = ("docx", "pptx", "odt", "odp", "epub")  # Docling writes a cell's | as &#124;

_HEADING = re.compile(r"(#{1,6}) (\S.*)")
_FENCE = re.compile(r"(`{3,})[\w+#-]*")
_TABLE_ROW = re.compile(r" *\| .* \|")
_TABLE_DELIMITER = re.compile(r" *\|(?: :?-+:? \|)+")
_CELL_SEPARATOR = re.compile(r"(?<= )\|(?= )")
_LIST_MARKER = re.compile(r" *(?:[-+*•]|\d{1,3}[.)]) ")
_ESCAPE = re.compile(r"\\([!-/:-@\[-`{-~])")
_LINK = re.compile(
    r"(?<!\\)\[(?P<label>(?:[^\[\]\\]|\\.){1,500})\]"
    r'\((?:<(?P<bracketed>[^<>]{1,2000})>|(?P<bare>(?:[^\s()]|\([^\s()]*\)){1,2000}))(?: "[^"]{0,500}")?\)'
)
_HTML_BODY_ESCAPE = re.compile(r"\\\[[^\[\]\n]{0,500}\\\]|\\<[^<>\s]{1,500}>")
_UNESCAPED_MARK = re.compile(r"(?<!\\)(?:\[(?![x ]\])|<(?!https?:|mailto:|br>|[^<>\s]+@)[A-Za-z])")


@dataclass(frozen=True)
class TextDialect:
    """The syntax that the parser of `format` writes. `has_escapes` is true for text converted from HTML."""

    format: str
    has_escapes: bool = False

    @classmethod
    def from_text(cls, format: str, text: str) -> TextDialect:
        """Detect the dialect. A mail does not record whether its body was HTML, so its escapes are the evidence."""
        if format not in MAIL_FORMATS:
            return cls(format, has_escapes=format == "html")
        body = text.partition("\n\n")[2]
        return cls(format, bool(_HTML_BODY_ESCAPE.search(body)) and not _UNESCAPED_MARK.search(_LINK.sub("", body)))

    @property
    def has_code_blocks(self) -> bool:
        """Whether the parser of `format` writes fenced code blocks."""
        return self.format in _FORMATS_WITH_CODE_BLOCKS


def render_extracted_text(text: str, first_line: int, dialect: TextDialect, resolve: LinkResolver) -> str:
    """Return `text` as HTML. Each line's element has its line number, counted from `first_line`, as `data-line`."""
    renderer = _Renderer(text.removesuffix("\n").split("\n"), first_line, dialect, resolve)
    return f'<div class="extracted">{"".join(renderer.render_blocks())}</div>'


@dataclass(frozen=True)
class _Renderer:
    lines: list[str]
    first_line: int
    dialect: TextDialect
    resolve: LinkResolver

    def render_blocks(self) -> Iterator[str]:
        """Yield the HTML of each table, code block, heading and line."""
        index = 0
        while index < len(self.lines):
            if end := self._find_table_end(index):
                yield self._render_table(index, end)
            elif end := self._find_code_end(index):
                code = escapeHtml("\n".join(self.lines[index + 1 : end - 1]))
                yield f"<pre data-line={self.first_line + index}><code>{code}</code></pre>"
            elif self.lines[index].strip():
                yield self._render_heading(index) or self._render_line(index)
            index = end or index + 1

    def _get_line(self, index: int) -> str:
        return self.lines[index] if 0 <= index < len(self.lines) else ""

    def _find_table_end(self, index: int) -> int | None:
        if not (_TABLE_DELIMITER.fullmatch(self._get_line(index + 1)) and _TABLE_ROW.fullmatch(self.lines[index])):
            return None
        end = index + 2
        while _TABLE_ROW.fullmatch(self._get_line(end)):
            end += 1
        return end

    def _find_code_end(self, index: int) -> int | None:
        if not (self.dialect.has_code_blocks and (fence := _FENCE.fullmatch(self.lines[index]))):
            return None
        return next((end + 1 for end in range(index + 1, len(self.lines)) if self.lines[end] == fence[1]), None)

    def _render_table(self, start: int, end: int) -> str:
        body = "".join(self._render_row(index, "td") for index in range(start + 2, end))
        head = self._render_row(start, "th")
        return f"<table data-line={self.first_line + start}><thead>{head}</thead><tbody>{body}</tbody></table>"

    def _render_row(self, index: int, tag: str) -> str:
        cells = [cell.strip() for cell in _CELL_SEPARATOR.split(self.lines[index].strip()[1:-1])]
        if not self.dialect.has_escapes:
            pipe = "&#124;" if self.dialect.format in _FORMATS_WITH_PIPE_ENTITIES else "|"
            cells = [cell.replace("\\|", "|").replace(pipe, "|") for cell in cells]
        line_break = re.compile(rf"(?<!\\){LINE_BREAK}" if self.dialect.has_escapes else LINE_BREAK)
        contents = ("<br>".join(map(self._render_inline, line_break.split(cell))) for cell in cells)
        return f"<tr data-line={self.first_line + index}>{''.join(f'<{tag}>{c}</{tag}>' for c in contents)}</tr>"

    def _render_heading(self, index: int) -> str | None:
        """Return None for a line that is not a heading. A `#` that may be literal, as in "# Shares", is shown."""
        heading = _HEADING.fullmatch(self.lines[index])
        if not heading or self._get_line(index - 1).strip() or self._get_line(index + 1).strip():
            return None
        marks, title = heading.groups()
        if marks == "#" and title[0].islower():
            return None
        is_first_block = not any(self.lines[:index])
        is_certain = title[0].isupper() and is_first_block if marks == "#" else title[0].isalnum()
        is_certain &= self.dialect.format not in _FORMATS_WITH_AMBIGUOUS_HEADINGS
        prefix = "" if is_certain else f'<span class="muted">{marks}</span> '
        return (
            f"<h{len(marks)} data-line={self.first_line + index}>{prefix}{self._render_inline(title)}</h{len(marks)}>"
        )

    def _render_line(self, index: int) -> str:
        line = self.lines[index]
        classes = ["item"] if _LIST_MARKER.match(line) else []
        classes += [] if self._get_line(index - 1).strip() else ["paragraph"]
        return f'<div data-line={self.first_line + index} class="{" ".join(classes)}">{self._render_inline(line)}</div>'

    def _render_inline(self, text: str) -> str:
        pieces = []
        position = 0
        for link in () if self.dialect.format in _FORMATS_WITHOUT_LINKS else _LINK.finditer(text):
            href = link["bracketed"] or link["bare"]
            # "Section [5](a)" is prose: a link's target is an address, a file of the corpus, or an HTML anchor.
            is_address = self.dialect.format == "html" or (href[0] != "#" and re.search(r"[.:/]\S", href))
            if is_address and (attributes := get_link_attributes(href, self.resolve)):
                label = self._render_text(link["label"])
                pieces += [self._render_text(text[position : link.start()]), render_link_tag(attributes), label, "</a>"]
                position = link.end()
        return "".join([*pieces, self._render_text(text[position:])])

    def _render_text(self, text: str) -> str:
        return escapeHtml(_ESCAPE.sub(r"\1", text) if self.dialect.has_escapes else text)
