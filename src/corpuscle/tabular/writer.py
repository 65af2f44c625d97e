"""Encodes a table as CSV, XLSX, JSONL or Parquet. No text cell becomes a formula or a link."""

import io
import json
from datetime import date
from pathlib import PurePath

import polars as pl
import polars.selectors as cs

from corpuscle.schemas.errors import BadRequestError

SUFFIXES = (".csv", ".xlsx", ".jsonl", ".parquet")

_MAX_EXCEL_ROWS = 1_048_575  # excluding the header
_MAX_EXCEL_CELL_CHARS = 32_767
# Text that a spreadsheet would evaluate on opening a CSV. A plain signed number is harmless.
_FORMULA_PATTERN = r"^\s*[=+\-@]|^[\t\r]"
_SIGNED_NUMBER_PATTERN = r"^[+\-][0-9][0-9,]*(\.[0-9]+)?%?$"


def get_sheet_suffix(name: str | PurePath) -> str:
    """Return the lowercase suffix of `name`. Raise BadRequestError if it is not one of `SUFFIXES`."""
    if (suffix := PurePath(name).suffix.lower()) not in SUFFIXES:
        raise BadRequestError(f"cannot write {name}; its suffix must be one of {', '.join(SUFFIXES)}")
    return suffix


def encode_sheet(table: pl.DataFrame, name: str | PurePath) -> bytes:
    """Encode `table` in the format of the suffix of `name`. In CSV and XLSX, lists and structs become JSON."""
    suffix = get_sheet_suffix(name)
    buffer = io.BytesIO()
    if suffix == ".parquet":
        table.write_parquet(buffer)
    elif suffix == ".jsonl":
        table.write_ndjson(buffer)
    elif suffix == ".xlsx":
        _write_xlsx(_flatten_columns(table), buffer)
    else:
        table = _flatten_columns(table).with_columns(_escape_formulas(cs.string()).name.keep())
        names = (
            pl.DataFrame({"name": table.columns}, {"name": pl.String})
            .select(_escape_formulas(pl.col("name")))
            .to_series()
        )
        # Without the byte-order mark, Excel reads UTF-8 as Windows-1252.
        table.rename(dict(zip(table.columns, names, strict=True))).write_csv(buffer, include_bom=True)
    return buffer.getvalue()


def _escape_formulas(text: pl.Expr) -> pl.Expr:
    return (
        pl.when(text.str.contains(_FORMULA_PATTERN) & ~text.str.contains(_SIGNED_NUMBER_PATTERN))
        .then(text.str.replace("^", "'"))
        .otherwise(text)
    )


def _flatten_columns(table: pl.DataFrame) -> pl.DataFrame:
    def encode_json(column: pl.Series) -> pl.Series:
        values = [
            None if value is None else json.dumps(value, ensure_ascii=False, default=str) for value in column.to_list()
        ]
        return pl.Series(column.name, values, pl.String)

    return table.with_columns(
        *(encode_json(column) for column in table if column.dtype.is_nested()),
        cs.binary().bin.encode("hex"),
        (cs.categorical() | cs.enum()).cast(pl.String),
    )


def _write_xlsx(table: pl.DataFrame, buffer: io.BytesIO) -> None:
    import xlsxwriter

    if table.height > _MAX_EXCEL_ROWS:
        raise BadRequestError(
            f"{table.height:,} rows do not fit in a workbook ({_MAX_EXCEL_ROWS:,}); write a .csv file"
        )
    options = {"nan_inf_to_errors": True, "remove_timezone": True, "default_date_format": "yyyy-mm-dd hh:mm:ss"}
    with xlsxwriter.Workbook(buffer, options) as workbook:
        sheet = workbook.add_worksheet()
        date_format = workbook.add_format({"num_format": "yyyy-mm-dd"})
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, max(0, table.width - 1), 24)
        for row_index, values in enumerate([tuple(table.columns), *table.iter_rows()]):
            for column_index, value in enumerate(values):
                if isinstance(value, int) and abs(value) >= 10**15:  # Excel stores 15 significant digits
                    value = str(value)
                if isinstance(value, date) and value.year < 1900:  # Excel has no earlier dates
                    value = value.isoformat()
                if type(value) is date:
                    sheet.write(row_index, column_index, value, date_format)
                elif not isinstance(value, str):
                    sheet.write(row_index, column_index, value)
                elif len(value) <= _MAX_EXCEL_CELL_CHARS:
                    sheet.write_string(row_index, column_index, value)
                else:
                    marker = f"… [cut from {len(value):,} characters]"
                    sheet.write_string(row_index, column_index, value[: _MAX_EXCEL_CELL_CHARS - len(marker)] + marker)
