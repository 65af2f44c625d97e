"""Finds rows of numbers by their position on the page, and renders them as tables."""

import re
from collections.abc import Iterator, Sequence
from statistics import median

from corpuscle.parsing.coverage import keep_alphanumerics
from corpuscle.parsing.document import join_paragraphs
from corpuscle.parsing.formats.tables import render_table
from corpuscle.parsing.reading_order import TextBox, group_into_rows, render_prose

_CURRENCIES = "$€£¥"
_NUMBER = r"[-+−–(]{0,2}[$€£¥]? ?\(?\.?\d[\d,.]*(?: ?[%)]){0,2}x?|[$€£¥]? ?[-–—−]+(?: ?%)?"
_NUMBER_SEQUENCE = re.compile(rf"(?:(?:{_NUMBER}|[$€£¥%)]+)(?: +|$|(?=[$€£¥])))++")
_SINGLE_NUMBER = re.compile(rf"(?:[$€£¥] ?)?(?:{_NUMBER})(?=[ $€£¥]|$)")
_WELL_FORMED_NUMBER = re.compile(r"[$€£¥]?\(?\d{1,3}(,\d{3})*(\.\d+)?\)?%?")
_NUMBER_SUFFIX = re.compile(r"[%) ]*")
_DIGIT = re.compile(r"\d")
_MAX_ROW_GAP = 3
_MAX_LABEL_CHARS = 100
_MIN_WRAPPED_CELL_CHARS = 30
_MIN_PROSE_SPACES = 8


def _is_number(cell: TextBox) -> bool:
    return bool(_SINGLE_NUMBER.fullmatch(cell.text))


def _split_box(box: TextBox) -> Iterator[TextBox]:
    """Split a box that contains several numbers, or that ends with the currency symbol of the next box."""
    text = box.text
    character_width = (box.right - box.left) / len(box.text)
    if _NUMBER_SEQUENCE.fullmatch(text):
        offsets = [offset for match in _SINGLE_NUMBER.finditer(text) for offset in match.span()]
    else:
        offsets = [len(text) - 1] if text[-2:-1] == " " and text[-1] in _CURRENCIES else []
    for start, end in zip([0, *offsets], [*offsets, len(text)], strict=True):
        if piece := text[start:end].strip():
            yield TextBox(
                piece, box.left + character_width * start, box.top, box.left + character_width * end, box.bottom
            )


def merge_into_cells(row: Sequence[TextBox]) -> list[TextBox]:
    """Convert a row's boxes to cells: join adjacent words, separate numbers, and attach currency symbols."""
    cells: list[TextBox] = []
    currency = ""
    for piece in (piece for box in row for piece in _split_box(box)):
        if piece.text in _CURRENCIES:
            currency += piece.text
            continue
        if cells and not currency:
            previous = cells[-1]
            gap = (piece.left - cells[-1].right) / max(1, piece.height)
            is_suffix = _NUMBER_SUFFIX.fullmatch(piece.text) and _is_number(previous)
            if _is_number(piece) and _is_number(previous):
                is_same_cell = gap < 0.1 and bool(_WELL_FORMED_NUMBER.fullmatch(previous.text + piece.text))
            else:
                is_same_cell = gap < (0.4 if _is_number(piece) else 0.7)
            if is_suffix or is_same_cell:
                space = "" if is_suffix or gap < 0.1 else " "
                cells[-1] = previous._replace(
                    text=previous.text + space + piece.text, right=previous.right if is_suffix else piece.right
                )
                continue
        cells.append(piece._replace(text=currency + piece.text))
        currency = ""
    return [*cells, row[-1]._replace(text=currency)] if currency else cells


def _is_numeric_row(cells: list[TextBox]) -> bool:
    return len(cells) > 2 and sum(map(_is_number, cells[1:])) >= 2


def _compute_row_signature(cells: Sequence[str]) -> tuple[str, int]:
    return keep_alphanumerics("".join(cells)), sum(bool(_DIGIT.search(cell)) for cell in cells)


def find_broken_tables(
    boxes: list[TextBox], table_rows: list[list[str]], block_index_by_box: dict[TextBox, int]
) -> list[set[int]]:
    """Return the groups of block indices in which a row of numbers is not one table row with a cell per number."""
    if sum(bool(_NUMBER_SEQUENCE.fullmatch(box.text)) for box in boxes) < 2:
        return []
    table_signatures = {*map(_compute_row_signature, table_rows)}
    rows = group_into_rows(boxes)
    groups = list[tuple[set[int], list[bool]]]()
    previous_index = -1 - _MAX_ROW_GAP
    for row_index, row in enumerate(rows):
        if len(row) < 2 or not _is_numeric_row(cells := merge_into_cells(row)):
            continue
        is_near = row_index - previous_index <= _MAX_ROW_GAP
        block_indices = {
            block_index_by_box[box]
            for line in rows[previous_index + 1 if is_near else row_index : row_index + 1]
            for box in line
            if box in block_index_by_box
        }
        text, number_count = _compute_row_signature([cell.text for cell in cells])
        is_labelled = any(map(str.isalpha, text))
        broken_flags = [
            is_labelled
            and not any(
                _is_same_row(text, table_text) and count >= number_count for table_text, count in table_signatures
            )
        ]
        for group in [group for group in groups if group[0] & block_indices or (is_near and group is groups[-1])]:
            groups.remove(group)
            block_indices |= group[0]
            broken_flags += group[1]
        groups.append((block_indices, broken_flags))
        previous_index = row_index
    return [blocks for blocks, broken_flags in groups if blocks and any(broken_flags)]


def _is_same_row(row_text: str, table_text: str) -> bool:
    """Return whether `table_text` has exactly the numbers of `row_text`. Its label may include adjacent lines."""
    label = row_text.rstrip("0123456789")
    if table_text.endswith(row_text):
        return True
    head = table_text.removesuffix(row_text[len(label) :])
    return head != table_text and label in head and not head[-1:].isdigit()


def is_prose(line: TextBox) -> bool:
    """Return whether `line` has enough words to be prose, and is not a sequence of numbers."""
    return line.text.count(" ") >= _MIN_PROSE_SPACES and not _NUMBER_SEQUENCE.fullmatch(line.text)


def render_by_position(boxes: list[TextBox]) -> str:
    """Render consecutive multi-cell rows as tables, and the other rows as prose."""
    rows = [merge_into_cells(row) for row in group_into_rows(boxes)]
    runs: list[list[int]] = []
    for row_index, cells in enumerate(rows):
        if len(cells) > 2 or (len(cells) == 2 and _is_number(cells[1])):
            between = rows[runs[-1][1] + 1 : row_index] if runs else []
            if runs and len(between) <= _MAX_ROW_GAP and all(len(row[0].text) < _MAX_LABEL_CHARS for row in between):
                runs[-1][1] = row_index
            else:
                runs.append([row_index, row_index])
    parts = []
    next_index = 0
    for first, last in [*runs, [len(rows), len(rows)]]:
        if first > next_index:
            parts.append(render_prose([cell for cells in rows[next_index:first] for cell in cells]))
        parts.append(render_table(merge_wrapped_rows(_align_columns(rows[first : last + 1]))))
        next_index = last + 1
    return join_paragraphs(*parts)


def _align_columns(rows: list[list[TextBox]]) -> list[list[str]]:
    """Assign each cell to a column. The rows with the most cells define the column positions."""
    column_count = max(map(len, rows), default=0)
    full_rows = [row for row in rows if len(row) == column_count]
    spans = [
        (median(row[index].left for row in full_rows), median(row[index].right for row in full_rows))
        for index in range(column_count)
    ]
    grid = []
    for row in rows:
        cells = [""] * column_count
        column = 0
        for cell_index, cell in enumerate(row):
            candidate_columns = range(column, column_count - (len(row) - cell_index) + 1)
            column = max(
                candidate_columns, key=lambda index: min(cell.right, spans[index][1]) - max(cell.left, spans[index][0])
            )
            cells[column] = cell.text
            column += 1
        grid.append(cells)
    return grid


def merge_wrapped_rows(rows: list[list[str]]) -> list[list[str]]:
    """Merge each row that only continues wrapped cell text into the previous row."""
    merged_rows: list[list[str]] = []
    for row in rows:
        previous_row = merged_rows[-1] if merged_rows else []
        nonempty_cells = [cell for cell in row if cell]
        has_number = any(_SINGLE_NUMBER.fullmatch(cell) for cell in nonempty_cells)
        is_aligned = len(row) == len(previous_row) and all(
            previous_cell for previous_cell, cell in zip(previous_row, row, strict=True) if cell
        )
        in_header = len(merged_rows) == 1 and not row[0] and all(previous_row)
        is_continuation = is_aligned and all(cell[0].islower() or cell[0] == "(" for cell in nonempty_cells)
        is_continuation = is_continuation and (
            len(nonempty_cells) < len(row)
            or all(len(previous_cell) > _MIN_WRAPPED_CELL_CHARS for previous_cell in previous_row)
        )
        if (
            is_aligned
            and (in_header or is_continuation)
            and not (has_number and not in_header)
            and not _has_multiple_numbers(nonempty_cells)
        ):
            merged_rows[-1] = [
                f"{previous_cell} {cell}".strip() for previous_cell, cell in zip(previous_row, row, strict=True)
            ]
        elif (
            len(row) == len(previous_row)
            and previous_row[0]
            and not any(previous_row[1:])
            and has_number
            and row[0][:1].islower()
        ):
            merged_rows[-1] = [f"{previous_row[0]} {row[0]}", *row[1:]]
        else:
            merged_rows.append(row)
    return merged_rows


def _has_multiple_numbers(cells: list[str]) -> bool:
    return sum(bool(_SINGLE_NUMBER.fullmatch(cell)) for cell in cells) > 1
