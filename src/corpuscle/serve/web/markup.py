"""Renders Markdown as safe HTML: no raw HTML, no images, and links only to the web, mail or the corpus."""

import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import unquote

from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine, table
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_EXTERNAL_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_WIKI_LINK = re.compile(r"\[\[([^\[\]|\n]{1,500})(?:\|([^\[\]\n]{1,500}))?\]\]")
# A product such as 5*3*2 or (a+b)*c, and a redaction mark such as [***], which CommonMark reads as emphasis.
_LITERAL_ASTERISKS = re.compile(r"(?<=[A-Za-z0-9)])\*(?=[A-Za-z0-9(])|(?<=[0-9])\*\*(?=[0-9])|(?<=[\[(])\*+(?=[\])])")

# Returns the corpus path that a link's href resolves to, or None.
LinkResolver = Callable[[str], str | None]


def _parse_wiki_link(state: StateInline, silent: bool) -> bool:
    if state.linkLevel or not (match := _WIKI_LINK.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("link_open", "a", 1).attrSet("href", match[1].strip())
        state.push("text", "", 0).content = match[2] or match[1]
        state.push("link_close", "a", -1)
    state.pos = match.end()
    return True


def _parse_literal_asterisks(state: StateInline, silent: bool) -> bool:
    if not (match := _LITERAL_ASTERISKS.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def _parse_table(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a table, unless a row has more cells than the header: the standard rule would drop those cells."""
    token_count = len(state.tokens)
    if not (is_table := table(state, start_line, end_line, silent)) or silent:
        return is_table
    rows = (getLine(state, line).strip().removeprefix("|").removesuffix("|") for line in range(start_line, state.line))
    header_width, *widths = (len(escapedSplit(row)) for row in rows)
    if max(widths) <= header_width:
        return True
    del state.tokens[token_count:]
    state.line = start_line
    return False


def get_link_attributes(href: str, resolve: LinkResolver) -> dict[str, str] | None:
    """Return None for a broken link. A link into the corpus carries a path, from which the page builds the address."""
    if _EXTERNAL_LINK.match(href):
        return {"href": href, "title": href, "target": "_blank", "rel": "noopener noreferrer"}
    if href.startswith("#"):
        return {"data-anchor": unquote(href[1:])}
    if target := resolve(unquote(href)):
        return {"data-path": target, "data-anchor": unquote(href.partition("#")[2])}
    return None


def render_link_tag(attributes: dict[str, str]) -> str:
    """Return the opening tag of a link."""
    return f"<a{RendererHTML.renderAttrs(Token('link_open', 'a', 1, attrs={**attributes}))}>"


def _render_link(renderer: RendererHTML, tokens: Sequence[Token], index: int, options: Any, env: dict[str, Any]) -> str:
    href = str(tokens[index].attrs["href"])
    broken_link_attributes = {"class": "broken-link", "title": f"Not found: {unquote(href)}"}
    return render_link_tag(get_link_attributes(href, env["resolve"]) or broken_link_attributes)


def _render_definition(
    renderer: RendererHTML, tokens: Sequence[Token], index: int, options: Any, env: dict[str, Any]
) -> str:
    """Display a link reference definition, because a footnote such as "[1]: Unaudited" has the same syntax."""
    return f'<p class="muted"{renderer.renderAttrs(tokens[index])}>{escapeHtml(tokens[index].content)}</p>'


def _render_image(
    renderer: RendererHTML, tokens: Sequence[Token], index: int, options: Any, env: dict[str, Any]
) -> str:
    return f'<span class="image">{escapeHtml(tokens[index].content or "image")}</span>'


def _build_parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"html": False, "inline_definitions": True})
    parser.block.ruler.at("table", _parse_table, {"alt": ["paragraph", "reference"]})
    parser.inline.ruler.before("link", "wiki_link", _parse_wiki_link)
    parser.inline.ruler.before("emphasis", "literal_asterisks", _parse_literal_asterisks)
    parser.add_render_rule("link_open", _render_link)
    parser.add_render_rule("image", _render_image)
    parser.add_render_rule("definition", _render_definition)
    return parser


_PARSER = _build_parser()


def _preserve_item_numbers(tokens: Sequence[Token]) -> None:
    """Give each item of an ordered list its written number. A list written as "1. 1. 1." is still counted."""
    open_lists: list[list[Token]] = []
    for token in tokens:
        if token.type == "ordered_list_open":
            open_lists.append([])
        elif token.type == "list_item_open" and token.info:
            open_lists[-1].append(token)
        elif token.type == "ordered_list_close":
            items = open_lists.pop()
            for item in items if any(item.info != "1" for item in items) else ():
                item.attrSet("value", int(item.info))


def render_markdown(markdown: str, first_line: int, resolve: LinkResolver) -> str:
    """Render a Markdown file. Each block carries the number of its first line as `data-line`."""
    env = {"resolve": resolve}
    tokens = _PARSER.parse(markdown, env)
    lines = markdown.split("\n")
    _preserve_item_numbers(tokens)
    for token in tokens:
        if token.map and token.type != "inline":
            token.attrSet("data-line", first_line + token.map[0])
        if token.map and token.type == "definition":
            token.content = "\n".join(lines[slice(*token.map)])
        if style := token.attrs.pop("style", None):  # a column's alignment; the page's policy allows no inline style
            token.attrSet("class", str(style).removeprefix("text-align:"))
    return str(_PARSER.renderer.render(tokens, _PARSER.options, env))


def render_plain_text(text: str, first_line: int) -> str:
    """Render `text` verbatim. Each line carries its number, counted from `first_line`, as `data-line`."""
    lines = enumerate(text.removesuffix("\n").split("\n"), first_line)
    return f'<div class="plain">{"".join(f"<div data-line={n}>{escapeHtml(line)}</div>" for n, line in lines)}</div>'
