"""Renders a page's text layer as Markdown from LiteParse's blocks, repairing them by text position."""

import re
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from statistics import median

from liteparse import ParsedPage
from liteparse.types import LayoutBlock, LayoutCell

from corpuscle.parsing.coverage import keep_alphanumerics
from corpuscle.parsing.document import join_paragraphs
from corpuscle.parsing.formats.pdf.table_repair import (
    find_broken_tables,
    is_prose,
    merge_wrapped_rows,
    render_by_position,
)
from corpuscle.parsing.formats.tables import render_table
from corpuscle.parsing.reading_order import (
    TextBox,
    group_into_rows,
    join_lines,
    order_top_down,
    render_in_reading_order,
    render_prose,
    split_into_columns,
)

_EMPHASIS = re.compile(r"(?<![\\*])(\*{1,3})(?=[^\s*])(.+?)(?<![\s\\])\1|~~(?=\S)(.+?)~~")
_TAG = re.compile(r"</?(?:u|su[bp])>")
_ESCAPE = re.compile(r"\\([\\*_#`\[\]<>|~+.)-])")
_MAX_HEADING_WORDS = 22
_TOP_MARGIN = 0.065  # fraction of the page height


def render_page(page: ParsedPage, get_raw_text: Callable[[], str]) -> tuple[str, bool]:
    """Return the page's Markdown, and whether its layout is complex: it has a table or needed repair.

    `get_raw_text` returns the page's lines in content stream order.
    """
    item_boxes = [
        TextBox(item.text.strip(), item.x, item.y, item.x + item.width, item.y + item.height)
        for item in page.text_items
    ]
    fonts = {box: item.font_name or "" for box, item in zip(item_boxes, page.text_items, strict=True)}
    boxes = [box for box in item_boxes if box.text]
    blocks = [block for block in page.blocks or () if block.kind not in ("rule", "figure")]
    boxes_by_block = _assign_boxes_to_blocks(blocks, item_boxes)
    for block in blocks:
        if block.kind == "heading" and block.bbox and block.bbox.y + block.bbox.height < _TOP_MARGIN * page.height:
            block.kind = "paragraph"  # a running head
    tables = [_extract_cell_texts(_get_table_rows(block)) for block in blocks]
    block_index_by_box = {box: index for index, block_boxes in enumerate(boxes_by_block) for box in block_boxes}
    broken_groups = find_broken_tables(boxes, [row for table in tables for row in table], block_index_by_box)
    if not broken_groups and _has_inflated_heights(boxes):
        return _render_raw_lines(get_raw_text(), blocks), True
    texts = [_render_block(*arguments, fonts) for arguments in zip(blocks, tables, boxes_by_block, strict=True)]
    for indices in broken_groups:
        for index in indices:
            texts[index] = ""
        boxes_by_block[min(indices)] = [box for index in indices for box in boxes_by_block[index]]
        texts[min(indices)] = render_by_position(boxes_by_block[min(indices)])
    # LiteParse can misclassify centered lines as a column, and put them after the rest of the page.
    markdown = join_paragraphs(
        *(block.text for block in order_top_down(list(_iter_block_bounds(texts, boxes_by_block))))
    )
    rendered_text = keep_alphanumerics(markdown)
    missing_boxes = [
        box for box in boxes if keep_alphanumerics(box.text) not in rendered_text and not _has_words(rendered_text, box)
    ]
    return join_paragraphs(markdown, render_in_reading_order(missing_boxes)), bool(
        missing_boxes or broken_groups or any(tables)
    )


def _iter_block_bounds(texts: list[str], boxes_by_block: list[list[TextBox]]) -> Iterator[TextBox]:
    for text, boxes in zip(texts, boxes_by_block, strict=True):
        if text:
            _, lefts, tops, rights, bottoms = zip(*boxes or [TextBox("", 0, 0, 0, 0)], strict=True)
            yield TextBox(text, min(lefts), min(tops), max(rights), max(bottoms))


def _has_words(rendered_text: str, box: TextBox) -> bool:
    return all(keep_alphanumerics(word) in rendered_text for word in box.text.split())


def _assign_boxes_to_blocks(blocks: list[LayoutBlock], item_boxes: list[TextBox]) -> list[list[TextBox]]:
    """Return the boxes of each block. Tables list no text items, so each unassigned box goes to the nearest table."""
    boxes_by_block = [
        [item_boxes[index] for index in block.text_item_indices if item_boxes[index].text] for block in blocks
    ]
    unassigned_boxes = dict.fromkeys(box for box in item_boxes if box.text)
    for box in (box for block_boxes in boxes_by_block for box in block_boxes):
        unassigned_boxes.pop(box, None)
    tables = [
        (block_boxes, block.bbox)
        for block_boxes, block in zip(boxes_by_block, blocks, strict=True)
        if not block_boxes and block.bbox
    ]
    for box in unassigned_boxes if tables else ():
        x = (box.left + box.right) / 2
        y = box.middle
        distances = [
            max(0, bbox.x - x, x - bbox.x - bbox.width) + max(0, bbox.y - y, y - bbox.y - bbox.height)
            for _, bbox in tables
        ]
        tables[distances.index(min(distances))][0].append(box)
    return boxes_by_block


def _strip_formatting(text: str) -> str:
    """Remove emphasis markers and escapes, which would prevent grep from matching a phrase."""
    if "*" in text or "~~" in text:
        text = _EMPHASIS.sub(lambda match: match[2] or match[3], text)
    return _ESCAPE.sub(r"\1", _TAG.sub("", text))


def _get_table_rows(block: LayoutBlock) -> list[list[LayoutCell]]:
    return [*([block.header] if block.header else []), *(block.rows or ())]


def _extract_cell_texts(rows: Iterable[list[LayoutCell]]) -> list[list[str]]:
    return [cells for row in rows if any(cells := [_TAG.sub("", cell.text) for cell in row])]


def _render_table_block(block: LayoutBlock, boxes: list[TextBox]) -> str:
    """Render a table block. Adjacent paragraphs that LiteParse split across its columns are rendered by position."""
    rows = _get_table_rows(block)
    lines = [box for box in boxes if is_prose(box)]
    row_bounds = [next((cell.bbox for cell in row if cell.bbox), None) for row in rows]
    cells = "|".join(keep_alphanumerics(cell) for row in _extract_cell_texts(rows) for cell in row) if lines else ""
    split_lines = [line for line in lines if keep_alphanumerics(line.text) not in cells]
    if not split_lines or None in row_bounds:
        return render_table(merge_wrapped_rows(_extract_cell_texts(rows)))
    edges = [bbox.y for bbox in row_bounds if bbox] + [max(bbox.y + bbox.height for bbox in row_bounds if bbox)]
    prose_rows = {bisect(edges, line.middle) - 1 for line in split_lines}
    parts = []
    for is_prose_run, run in groupby(range(len(rows)), prose_rows.__contains__):
        first = (indices := list(run))[0]
        end = indices[-1] + 1
        if is_prose_run:
            parts.append(render_by_position([box for box in boxes if edges[first] <= box.middle < edges[end]]))
        else:
            parts.append(render_table(merge_wrapped_rows(_extract_cell_texts(rows[first:end]))))
    return join_paragraphs(*parts)


def _render_block(block: LayoutBlock, table: list[list[str]], boxes: list[TextBox], fonts: dict[TextBox, str]) -> str:
    if block.kind == "table":
        return (
            render_in_reading_order(boxes)
            if boxes and _is_justified_prose(table)
            else _render_table_block(block, boxes)
        )
    if block.lines is not None:
        return "\n".join(block.lines)
    text = _strip_formatting(block.text or "")
    if block.kind == "list_item":
        return f"{'  ' * (block.level or 0)}{block.marker if block.ordered else '-'} {text}"
    if len(boxes) > 5 and len(split_into_columns(boxes)) > 1:
        return render_in_reading_order(boxes)
    return _render_heading(text, block.level or 1, boxes, fonts) if block.kind == "heading" else text


def _is_justified_prose(table: list[list[str]]) -> bool:
    """Return whether `table` is a narrow justified column whose word gaps were detected as cell boundaries."""
    cells = [cell for row in table for cell in row if cell]
    return sum(cell[0].islower() and " " not in cell for cell in cells) > 0.45 * len(cells) and not any(
        cell.isdigit() for cell in cells
    )


def _render_heading(text: str, level: int, boxes: list[TextBox], fonts: dict[TextBox, str]) -> str:
    """Render a heading up to the first font change. A sentence in a large font is rendered as a paragraph."""
    rows = group_into_rows(boxes)
    body = ""
    heading_rows = next(
        (list(run) for _, run in groupby(rows, lambda row: fonts[max(row, key=lambda box: len(box.text))])), []
    )
    if len(heading_rows) < len(rows):
        text, body = (
            render_prose([box for row in part for box in row]) for part in (heading_rows, rows[len(heading_rows) :])
        )
        text = " ".join(text.split())
    is_sentence = (
        len(text.split()) > _MAX_HEADING_WORDS or text.count(",") > 2 or (text.endswith(".") and len(text.split()) > 10)
    )
    return join_paragraphs(text if is_sentence or not any(map(str.isalpha, text)) else f"{'#' * level} {text}", body)


def _has_inflated_heights(boxes: list[TextBox]) -> bool:
    """Return whether fonts report several times their real height, so that position cannot separate lines."""
    lines = [box for box in boxes if len(box.text) > 8]
    tall_count = sum(box.height > 6 * (box.right - box.left) / len(box.text) for box in lines)
    return tall_count >= max(3, 0.2 * len(lines))


def _render_raw_lines(raw_text: str, blocks: list[LayoutBlock]) -> str:
    levels = {
        keep_alphanumerics(_strip_formatting(block.text or "")): block.level or 1
        for block in blocks
        if block.kind == "heading"
    }
    lines = [line for raw_line in raw_text.replace("\ufffe", "").splitlines() if (line := " ".join(raw_line.split()))]
    full_line_length = 0.8 * median(sorted(map(len, lines))[-5:] or [0])
    parts: list[list[str]] = [[]]
    for line in lines:
        if level := levels.get(keep_alphanumerics(line)):
            parts += [[f"{'#' * level} {line}"], []]
        else:
            parts[-1].append(line)
            parts += [[]] if len(line) < full_line_length else []
    return join_paragraphs(*map(join_lines, parts))
