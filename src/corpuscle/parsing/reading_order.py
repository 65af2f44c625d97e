"""Sorts positioned text into reading order: prose column by column, and tables row by row."""

import re
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

_MIN_PROSE_LINE_CHARS = 18  # shorter lines are treated as table cells
_HYPHENATED_LINE_BREAK = re.compile(r"(?<=[^\W\d_])[-\xad]\n(?=[a-zß-ÿ])")


class TextBox(NamedTuple):
    """Text with its bounding box. The y coordinate increases downward."""

    text: str
    left: float
    top: float
    right: float
    bottom: float

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2


def group_into_rows(boxes: Sequence[TextBox]) -> list[list[TextBox]]:
    """Group vertically aligned boxes into rows, sorted top to bottom and then left to right."""
    rows: list[list[TextBox]] = []
    for box in sorted(boxes, key=lambda box: box.top + box.bottom):
        if rows and box.middle - (first := rows[-1][0]).middle < 0.5 * min(box.height, first.height):
            rows[-1].append(box)
        else:
            rows.append([box])
    return [sorted(row, key=lambda box: box.left) for row in rows]


def render_in_reading_order(boxes: Sequence[TextBox]) -> str:
    """Render `boxes` as paragraphs in reading order, with insets last."""
    insets = _find_insets(boxes)
    parts = [box for box in boxes if box not in insets], list(insets)
    return "\n\n".join(render_prose(block) for part in parts if part for block in _split_into_blocks(part))


def _is_above(upper: TextBox, lower: TextBox) -> bool:
    if upper.bottom > lower.top or upper.top == lower.top:
        return False
    overlap_width = min(upper.right, lower.right) - max(upper.left, lower.left)
    return overlap_width > 0.5 * min(upper.right - upper.left, lower.right - lower.left)


def order_top_down(blocks: Sequence[TextBox]) -> Iterator[TextBox]:
    """Yield `blocks` in input order, but each after all blocks directly above it. This preserves column order."""
    remaining = list(blocks)
    stack = list[TextBox]()
    while remaining or stack:
        above_index = next(
            (index for index, block in enumerate(remaining) if not stack or _is_above(block, stack[-1])), None
        )
        if above_index is None:
            yield stack.pop()
        else:
            stack.append(remaining.pop(above_index))


def _find_insets(boxes: Sequence[TextBox]) -> set[TextBox]:
    """Find captions and pull quotes that span the gutter between two columns."""
    lines = [box for box in boxes if len(box.text) >= _MIN_PROSE_LINE_CHARS]
    gutters = [(row[0].right, row[1].left) for row in group_into_rows(lines) if len(row) == 2]

    def is_inset(box: TextBox) -> bool:
        if sum(box.left < left and right < box.right for left, right in gutters) < 3:
            return False
        adjacent_lines = [line for line in lines if line.top < box.bottom and box.top < line.bottom]
        return any(line.right < box.left for line in adjacent_lines) and any(
            line.left > box.right for line in adjacent_lines
        )

    return {*filter(is_inset, boxes)} if len(gutters) >= 3 else set()


def _split_into_strips(boxes: list[TextBox]) -> list[list[TextBox]]:
    """Split `boxes` at the vertical gaps that no box crosses."""
    strips: list[list[TextBox]] = []
    right_edge = float("-inf")
    for box in sorted(boxes, key=lambda box: box.left):
        margin = min(box.height, box.right - box.left) / 4  # a bounding box is slightly larger than its glyphs
        if box.left + margin > right_edge:
            strips.append([])
        strips[-1].append(box)
        right_edge = max(right_edge, box.right - margin)
    return strips


def split_into_columns(boxes: list[TextBox]) -> list[list[TextBox]]:
    """Split `boxes` into columns if at least two vertical strips contain prose; otherwise return one column.

    A strip without prose is merged into the column on its right.
    """
    columns: list[list[TextBox]] = [[]]
    for strip in _split_into_strips(boxes):
        columns[-1] += strip
        if len(strip) >= 3 and median(len(box.text) for box in strip) >= _MIN_PROSE_LINE_CHARS:
            columns.append([])
    *columns, trailing_boxes = columns
    return [*columns[:-1], columns[-1] + trailing_boxes] if columns else [trailing_boxes]


def _split_into_blocks(boxes: list[TextBox]) -> Iterator[list[TextBox]]:
    if len(columns := split_into_columns(boxes)) > 1:
        for column in columns:
            yield from _split_into_blocks(column)
        return
    bands: list[list[TextBox]] = []  # consecutive rows that share a gap; a full-width heading ends a band
    for row in group_into_rows(boxes):
        if bands and len(_split_into_strips(bands[-1])) > 1 and len(_split_into_strips(bands[-1] + row)) > 1:
            bands[-1] += row
        else:
            bands.append(row)
    single_column_boxes: list[TextBox] = []
    for band in bands:
        if len(split_into_columns(band)) > 1:
            yield from [single_column_boxes] if single_column_boxes else []
            yield from _split_into_blocks(band)
            single_column_boxes = []
        else:
            single_column_boxes += band
    yield from [single_column_boxes] if single_column_boxes else []


def join_lines(lines: Iterable[str]) -> str:
    """Join `lines` with spaces, and rejoin words that are hyphenated at a line break."""
    return _HYPHENATED_LINE_BREAK.sub("", "\n".join(lines)).replace("\n", " ")


def render_prose(boxes: Sequence[TextBox]) -> str:
    """Render one column as paragraphs. A line that reaches the margin is joined to the next, so grep finds phrases."""
    left = min(box.left for box in boxes)
    right = max(box.right for box in boxes)
    height = median(box.height for box in boxes)
    parts: list[str] = []
    previous_row: list[TextBox] = []
    for row in group_into_rows(boxes):
        text = " ".join(box.text for box in row)
        if previous_row:
            is_near = row[0].top - previous_row[-1].bottom < 0.8 * height
            margin = row[-1].right if text[:1].islower() else right  # an adjacent image narrows the column
            reaches_margin = (
                previous_row[-1].right > margin - 0.15 * (right - left)
                and len(previous_row[-1].text) >= _MIN_PROSE_LINE_CHARS
            )
            reaches_margin |= (
                len(previous_row[-1].text) >= 1.5 * _MIN_PROSE_LINE_CHARS
                and abs(previous_row[-1].right - row[-1].right) < 0.2 * height
            )
            is_indented = row[0].left > previous_row[0].left + 0.6 * height and not text[:1].islower()
            if is_near and _HYPHENATED_LINE_BREAK.search(f"{parts[-1][-2:]}\n{text[:1]}"):
                parts[-1] = parts[-1][:-1]
            else:
                parts.append("\n\n" if not is_near or is_indented else " " if reaches_margin else "\n")
        parts.append(text)
        previous_row = row
    return "".join(parts)
