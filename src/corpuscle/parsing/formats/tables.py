"""Parses CSV files, and renders rows of cells as Markdown tables."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.decoding import decode_document, normalize_newlines
from corpuscle.parsing.document import ParsedFile, join_paragraphs

TABLE_FORMATS = ("csv", "sheet")
LINE_BREAK = "<br>"

_DELIMITERS = "\t;,|"  # ties go to the earlier one, which is less likely to occur in a value
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_MAX_TITLE_ROWS = 10

csv.field_size_limit(2**31 - 1)


def render_table(rows: Sequence[Sequence[str]]) -> str:
    """Render `rows` as a Markdown table, with the first row as the header."""
    if not rows:
        return ""
    column_count = max(map(len, rows))
    # Join on control characters that no cell contains, so that escaping is one pass over the whole table.
    lines = ["\0".join(row) + "\0" * (column_count - max(1, len(row))) for row in rows]
    lines.insert(1, "\0".join(["---"] * column_count))
    body = "\1".join(lines).replace("|", "\\|").replace("\n", LINE_BREAK)
    return "| " + body.replace("\0", " | ").replace("\1", " |\n| ") + " |"


def render_sheet(rows: Iterable[Sequence[str]]) -> str:
    """Render a sheet without its blank rows and columns. Title rows above the header become paragraphs."""
    nonblank_rows = [cells for row in rows if any(cells := [cell.strip() for cell in row])]
    column_count = max(map(len, nonblank_rows), default=0)
    used_columns = [
        column for column in range(column_count) if any(column < len(row) and row[column] for row in nonblank_rows)
    ]
    if len(used_columns) < column_count:
        nonblank_rows = [[row[column] for column in used_columns if column < len(row)] for row in nonblank_rows]
    cell_counts = [sum(map(bool, row)) for row in nonblank_rows[: _MAX_TITLE_ROWS + 1]]
    header_index = next((index for index, cells in enumerate(cell_counts) if cells > 1), 0)
    titles = ("".join(row).replace("\n", " ") for row in nonblank_rows[:header_index])
    return join_paragraphs(*titles, render_table(nonblank_rows[header_index:]))


def parse_csv(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse delimited text. The format `sheet` is UTF-8 CSV produced by the workbook parser."""
    rows = (
        _read_rows(normalize_newlines(data.decode()), ",")
        if format == "sheet"
        else _read_delimited_rows(decode_document(data, context))
    )
    return ParsedFile(format, [render_sheet(rows)])


def _read_delimited_rows(text: str) -> Iterable[list[str]]:
    if declared := _DECLARED_DELIMITER.match(text):
        return _read_rows(text[declared.end() :], declared[1])
    return _read_rows(text, _detect_delimiter(text[:65_536]))


def _read_rows(text: str, delimiter: str) -> Iterable[list[str]]:
    return csv.reader(io.StringIO(text.replace("\0", "").replace("\1", "")), delimiter=delimiter, skipinitialspace=True)


def _detect_delimiter(sample: str) -> str:
    """Return the delimiter that splits the most rows of `sample` into the same number of cells."""

    def count_consistent_rows(delimiter: str) -> int:
        widths = [len(row) for row in islice(_read_rows(sample, delimiter), 100) if row]
        row_count = max((row_count for width, row_count in Counter(widths).items() if width > 1), default=0)
        return row_count if row_count * 2 >= widths.count(1) else 0

    best = max(_DELIMITERS, key=count_consistent_rows)
    return best if count_consistent_rows(best) else "\t"
