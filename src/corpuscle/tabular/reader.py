"""Reads a user's sheet, tolerating title rows, any common delimiter or encoding, and header variants."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from pathlib import PurePosixPath
from typing import Any

import polars as pl

from corpuscle.parsing.decoding import decode_input_file
from corpuscle.parsing.document import normalize_text
from corpuscle.schemas.errors import BadRequestError, summarize_error
from corpuscle.schemas.status import UnreadableError
from corpuscle.utils.text_patterns import normalize_header

MAX_ROWS = 1_000_000
_MAX_HEADER_SEARCH_ROWS = 50
_CODE_FENCE = re.compile(r"```\w*(\n.*\n)```", re.DOTALL)
_PARSE_ERRORS = ValueError, KeyError, TypeError, OSError, csv.Error
_MAX_EXACT_INTEGER = 2**53

# The accepted header names for each column role. The first role's column is required, and identifies the header row.
ColumnRoles = Mapping[str, Sequence[str]]

QUESTION_ROLES: ColumnRoles = {
    "question": ("question", "questions"),
    "folder": ("folder",),
    "type": ("type", "answertype"),
    "choices": ("choices",),
    "expected": ("expected", "expectedanswer", "answer"),
}


@dataclass(frozen=True)
class InputSheet:
    table: pl.DataFrame  # the input's columns and rows, without blank rows
    roles: ColumnRoles

    def find_column(self, role: str) -> str | None:
        """Return the name of the column with `role`, or None if there is none."""
        for header in self.roles[role]:
            names = [name for name in self.table.columns if normalize_header(name) == header]
            if len(names) > 1:
                raise BadRequestError(f"the columns {' and '.join(map(repr, names))} both name the {role}; rename one")
            if names:
                return names[0]
        return None

    def get_texts(self, role: str) -> list[str]:
        """Return the column with `role` as text. An empty cell or a missing column gives empty strings."""
        if (name := self.find_column(role)) is None:
            return [""] * self.table.height
        return [_format_cell(cell) for cell in self.table[name].to_list()]


def _format_cell(cell: object) -> str:
    if cell is None:
        return ""
    return "|".join(map(str, cell)) if isinstance(cell, list) else normalize_text(str(cell)).strip()


def read_sheet(data: bytes, name: str, roles: ColumnRoles = QUESTION_ROLES, *, headerless: bool = False) -> InputSheet:
    """Parse `data` by the suffix of `name`. With `headerless`, a single column without a header has the first role."""
    role = next(iter(roles))
    key = _KeyColumn(role, roles[role], headerless)
    readers = {
        ".csv": _read_csv,
        ".tsv": _read_csv,
        ".txt": _read_csv,
        ".xlsx": _read_xlsx,
        ".jsonl": _read_jsonl,
        ".parquet": _read_parquet,
    }
    if (suffix := PurePosixPath(name).suffix.lower()) not in readers:
        raise BadRequestError(f"cannot read {name}; expected a .csv, .xlsx, .jsonl or .parquet file")
    try:
        sheet = InputSheet(readers[suffix](data, key), roles)
    except (UnreadableError, *_PARSE_ERRORS, pl.exceptions.PolarsError) as error:
        cause = error.reason if isinstance(error, UnreadableError) else summarize_error(error)
        raise BadRequestError(f"cannot read {name}: {cause}") from error
    if sheet.find_column(role) is None:
        raise BadRequestError(f"{name} has no column named {role}; add that header")
    if not 0 < sheet.table.height <= MAX_ROWS:
        raise BadRequestError(f"{name} has {sheet.table.height:,} {role}s; expected 1 to {MAX_ROWS:,}")
    return sheet


def _is_blank(cell: object) -> bool:
    return cell is None or not str(cell).strip()


@dataclass(frozen=True)
class _KeyColumn:
    role: str
    headers: Sequence[str]
    headerless: bool

    def find_header_row(self, rows: Sequence[Sequence[object]]) -> int | None:
        """Return the index of the fullest leading row that names this column. A title may be the same word."""
        leading_rows = rows[:_MAX_HEADER_SEARCH_ROWS]
        candidates = [
            index
            for index, row in enumerate(leading_rows)
            if any(normalize_header(cell) in self.headers and not {*"?*~"} & {*str(cell)} for cell in row)
        ]
        cell_counts = [sum(not _is_blank(cell) for cell in row) for row in leading_rows]
        if self.headerless:  # the word is a value, unless it follows a title or starts a wider table
            after_title = [
                index for index in candidates if sum(cell_counts[:index]) <= 2 and not cell_counts[index - 1]
            ]
            widest = [index for index in candidates if cell_counts[index] > max(cell_counts[:index], default=0)]
            candidates = [*after_title, *widest]
        return max(reversed(candidates), key=cell_counts.__getitem__, default=None)

    def read_single_column(self, rows: Sequence[Sequence[object]]) -> pl.DataFrame:
        """Return `rows` as a one-column table if `headerless` allows that, or else an empty table."""
        cells = [[cell for cell in row if not _is_blank(cell)] for row in rows]
        is_single_column = self.headerless and max(map(len, cells), default=0) == 1
        return _build_table([self.headers[0]], cells) if is_single_column else pl.DataFrame()


def _build_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> pl.DataFrame:
    body = [row for row in rows if not all(map(_is_blank, row))]
    columns: dict[str, pl.Series] = {}
    for index in range(max(map(len, [header, *body]))):
        cells = [row[index] if index < len(row) and row[index] != "" else None for row in body]
        name = "" if index >= len(header) or _is_blank(header[index]) else str(header[index]).strip()
        if name in columns:
            raise ValueError(f"two columns are named {name!r}; rename one")
        if name or not all(map(_is_blank, cells)):
            columns[name or f"column {index + 1}"] = _build_series(cells)
    return pl.DataFrame(columns)


def _build_series(cells: list[Any]) -> pl.Series:
    """Preserve the type of uniform cells. Convert mixed or nested cells to text, so that no value is lost."""
    types = {type(cell) for cell in cells if cell is not None}
    if types == {int, float}:
        return pl.Series(cells, dtype=pl.Float64, strict=False)
    if len(types) == 1 and not types & {list, dict}:
        return pl.Series(cells)
    texts = (
        json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else None if cell is None else str(cell)
        for cell in cells
    )
    return pl.Series(list(texts), dtype=pl.String)


def _decode_text(data: bytes) -> str:
    """Decode `data` and remove the code fence of text pasted from a chat, preserving line numbers."""
    text = decode_input_file(data) if data else ""
    return fenced[1] if (fenced := _CODE_FENCE.fullmatch(text.strip())) else text


def _read_parquet(data: bytes, key: _KeyColumn) -> pl.DataFrame:
    return pl.read_parquet(data)


def _read_csv(data: bytes, key: _KeyColumn) -> pl.DataFrame:
    text = _decode_text(data)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # an oversized cell must not fail the whole sheet
    candidates = []
    for delimiter in ",;\t|":
        leading_rows = list(
            csv.reader(text.split("\n", _MAX_HEADER_SEARCH_ROWS)[:_MAX_HEADER_SEARCH_ROWS], delimiter=delimiter)
        )
        if (index := key.find_header_row(leading_rows)) is not None:
            candidates.append((len(leading_rows[index]), delimiter, index))
    if not candidates:
        return key.read_single_column(list(csv.reader(io.StringIO(text))))
    width, delimiter, _ = max(candidates, key=lambda candidate: candidate[0])
    # A single column has no delimiter, so a comma in it is part of the value.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter if width > 1 else "\x1f", skipinitialspace=True)
    numbered_rows = [(reader.line_num, row) for row in reader]
    (_, header), *body = numbered_rows[key.find_header_row([row for _, row in numbered_rows]) or 0 :]
    for line_number, row in body:
        if not all(map(_is_blank, row[width:])):
            raise ValueError(
                f"line {line_number} has {len(row)} cells but the header has {width}; "
                f"quote text that contains {delimiter!r}"
            )
    if text.count('"') % 2 and any(cell.count("\n") for cell in numbered_rows[-1][1]):
        raise ValueError(f"a quote opened after line {numbered_rows[-2][0]} is never closed")
    return _build_table(header, (row for _, row in body))


def _read_worksheets(data: bytes) -> Iterator[tuple[str, list[list[object]]]]:
    """Yield the name and the rows of each worksheet, starting at cell A1."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        for metadata in workbook.sheets_metadata:
            if metadata.typ != SheetTypeEnum.ChartSheet:
                worksheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
                rows = worksheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
                yield metadata.name, [[_normalize_cell(cell) for cell in row] for row in rows]
    except CalamineError as error:
        raise ValueError(summarize_error(error)) from error


def _normalize_cell(cell: object) -> object:
    """Return whole numbers as int, dates as datetime (so that a column has one type) and error cells as their text."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= _MAX_EXACT_INTEGER:
        return int(cell)
    if type(cell) is date:
        return datetime.combine(cell, time())
    return getattr(cell, "value", cell)


def _read_xlsx(data: bytes, key: _KeyColumn) -> pl.DataFrame:
    tables = {}
    headerless_tables = {}
    for name, rows in _read_worksheets(data):
        if (index := key.find_header_row(rows)) is not None:
            tables[name] = _build_table(rows[index], rows[index + 1 :])
        elif (column := key.read_single_column(rows)).height:
            headerless_tables[name] = column
    tables = tables or headerless_tables
    if len(tables) > 1:
        raise ValueError(f"the sheets {', '.join(tables)} each have a {key.role} column; keep one")
    return next(iter(tables.values()), pl.DataFrame())


def _read_jsonl(data: bytes, key: _KeyColumn) -> pl.DataFrame:
    records = []
    for number, line in enumerate(_decode_text(data).split("\n"), 1):
        if line.strip():
            try:
                records.append({**json.loads(line)})
            except (ValueError, TypeError) as error:
                raise ValueError(f"line {number} is not one JSON object") from error
    names = list(dict.fromkeys(name for record in records for name in record))
    return _build_table(names, ([record.get(name) for name in names] for record in records))
