"""Loads a sheet, CSV file or Notion database as a table, which a query references by its path."""

import logging
import re
from collections.abc import Iterator

import polars as pl

from corpuscle.parsing.formats.tables import LINE_BREAK, TABLE_FORMATS
from corpuscle.query.catalog.stored_rows import NO_DOCUMENT
from corpuscle.query.context import FileSelection
from corpuscle.schemas.errors import BadRequestError

_logger = logging.getLogger(__name__)

_TABLE_PATH = re.compile(
    r"""(?:\bfrom|\bjoin|\bdescribe|\bsummarize|,)\s*(?:'(/(?:[^']|'')*)'|"(/(?:[^"]|"")*)")""", re.I
)
# A column is converted only if every value matches the pattern, so 007 and the ambiguous 01/02/2024 remain text.
_TYPE_CONVERSIONS: dict[str, pl.Expr] = {
    r"-?(0|[1-9]\d{0,17})": pl.all().cast(pl.Int64),
    r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[+-]\d+)?": pl.all().cast(pl.Float64),
    r"\d{4}-\d\d-\d\d": pl.all().str.to_date("%F"),
    r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?": pl.all()
    .str.pad_end(19, "_")
    .str.replace("_+$", " 00:00:00")
    .str.to_datetime("%F %T"),
    r"(?i)true|false": pl.all().str.to_lowercase() == "true",
}


def load_referenced_sheets(query: str, selection: FileSelection) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield the path and table of each sheet in `selection` that the SQL `query` references."""
    context = selection.context
    for match in _TABLE_PATH.finditer(query):
        path = match[1].replace("''", "'") if match[1] else match[2].replace('""', '"')
        is_table_reference = not match[0].startswith(",")  # after a comma, it may be an ordinary string
        catalog_row = context.catalog.find_row(path)
        document_index = NO_DOCUMENT
        if catalog_row is not None and selection.mask[catalog_row]:
            document_index = int(context.catalog.document_indexes[catalog_row])
        if document_index != NO_DOCUMENT:
            segment, segment_row = context.locate_document(document_index)
            is_table = segment.document_metadata["format"].item(segment_row) in TABLE_FORMATS
            if is_table and (text := context.read_document_text(document_index)):
                yield path, _parse_markdown_table(text)
                continue
        if is_table_reference:
            context.catalog.resolve_path(path)
            raise BadRequestError(f"{path} is not a sheet or a CSV file in scope; `ls` on a workbook lists its sheets")


def _parse_markdown_table(markdown: str) -> pl.DataFrame:
    """Parse the table in the last paragraph of `markdown`. Any titles precede it."""
    lines = pl.Series(markdown.rpartition("\n\n")[2].split("\n")).str.strip_prefix("| ").str.strip_suffix(" |")
    cells = lines.str.split(" | ")
    names: dict[str, str] = {}
    for column_number, header in enumerate(_unescape_cells(cells[0]), 1):
        name = " ".join(header.split()) or f"column{column_number}"
        while name.lower() in names:
            name += f"_{column_number}"
        names[name.lower()] = name
    columns = (
        _unescape_cells(cells[2:].list.get(index)).replace("", None).alias(name)
        for index, name in enumerate(names.values())
    )
    return pl.DataFrame([_infer_column_type(column) for column in columns])


def _unescape_cells(cells: pl.Series) -> pl.Series:
    return cells.str.replace_many(["\\|", LINE_BREAK], ["|", "\n"])


def _infer_column_type(column: pl.Series) -> pl.Series:
    values = column.drop_nulls()
    for pattern, conversion in _TYPE_CONVERSIONS.items():
        if len(values) and values.str.contains(f"^(?:{pattern})$").all():
            try:
                return column.to_frame().select(conversion).to_series()
            except pl.exceptions.InvalidOperationError:  # for example, February 31
                _logger.debug("a sheet column failed type conversion and remains text")
                break
    return column
