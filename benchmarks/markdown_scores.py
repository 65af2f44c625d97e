"""DP-Bench's three metrics as defined by OpenDataLoader's benchmark, for comparison with its published scores.

Text is scored by normalised insertion and deletion distance. Tables and headings are scored by tree edit distance.
"""

import html
import re
from statistics import mean
from typing import Any, NamedTuple

import lxml.html
from apted import APTED, Config
from rapidfuzz.distance import Indel, Levenshtein

_PIPE_TABLE = re.compile(r"^(.*\|.*)\n(?=.*\|)[ |]*[-:][-:| ]*$((?:\n.*\|.*)*)", re.MULTILINE)


class Node(NamedTuple):
    kind: Any
    text: str
    children: list[Node]


class _EditCosts(Config):
    def rename(self, source: Node, target: Node) -> float:
        return 1.0 if source.kind != target.kind else Levenshtein.normalized_distance(source.text, target.text)


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _convert_tables_to_html(markdown: str) -> str:
    def convert_table(match: re.Match[str]) -> str:
        rows = [
            line.strip().removeprefix("|").removesuffix("|").split("|") for line in (match[1] + match[2]).split("\n")
        ]
        width = len(rows[0])
        rows = [[html.escape(cell.strip()) for cell in [*row, *[""] * width][:width]] for row in rows]
        rows = rows[1:] if len(rows) > 1 and not any(rows[0]) else rows
        tags = ["th", *["td"] * len(rows)]
        lines = ("".join(f"<{tag}>{cell}</{tag}>" for cell in row) for row, tag in zip(rows, tags, strict=False))
        return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"

    return _PIPE_TABLE.sub(convert_table, markdown)


def _parse_first_table(markdown: str) -> tuple[Node, int] | None:
    """Return the tree and its element count. The benchmark scores only a page's first table."""
    if not (match := re.search(r"<table.*?</table>", markdown, re.DOTALL)):
        return None
    table = lxml.html.fromstring(re.sub("</?t(head|body)>", "", match[0]))

    def parse_cell(element: Any) -> Node:
        text = re.sub(r"<br\s*/?>", " ", " ".join(element.itertext()))
        return Node((element.get("colspan", "1"), element.get("rowspan", "1")), _collapse_whitespace(text), [])

    return Node("table", "", [Node("tr", "", [*map(parse_cell, row)]) for row in table]), len(table.xpath(".//*"))


def _parse_outline(markdown: str) -> tuple[Node, int] | None:
    lead, *sections = re.split(r"^#{1,6}[ \t]+(.*)$", markdown, flags=re.MULTILINE)

    def parse_content(text: str) -> list[Node]:
        return [Node("content", _collapse_whitespace(text), [])] if text.strip() else []

    headings = [
        Node("heading", _collapse_whitespace(heading), parse_content(body))
        for heading, body in zip(sections[::2], sections[1::2], strict=True)
    ]
    top_nodes = parse_content(lead) + headings
    return (Node("page", "", top_nodes), 1 + sum(1 + len(top.children) for top in top_nodes)) if headings else None


def score_markdown(expected: str, actual: str) -> dict[str, float]:
    """Score `actual` against `expected`. `tables` and `headings` are scored only if `expected` contains them."""
    expected = _convert_tables_to_html(expected)
    actual = _convert_tables_to_html(actual)
    result = {"text": Indel.normalized_similarity(_collapse_whitespace(expected), _collapse_whitespace(actual))}
    for name, parse_tree in (("tables", _parse_first_table), ("headings", _parse_outline)):
        if expected_tree := parse_tree(expected):
            actual_tree = parse_tree(actual)
            distance = (
                APTED(actual_tree[0], expected_tree[0], _EditCosts()).compute_edit_distance()
                / max(actual_tree[1], expected_tree[1])
                if actual_tree
                else 1
            )
            result[name] = max(0.0, 1 - distance)
    return result | {"overall": mean(result.values())}
