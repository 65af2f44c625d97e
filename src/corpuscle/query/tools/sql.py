"""The sql tool."""

import threading
from typing import Annotated, Any, Unpack

from pydantic import Field
from pydantic_core import to_jsonable_python

from corpuscle.query.context import QueryContext
from corpuscle.query.sql.sheets import load_referenced_sheets
from corpuscle.query.sql.tables import build_sql_tables
from corpuscle.query.tools.declaration import MAX_TEXT_CHARS, Filters, Folder, declare_tool
from corpuscle.query.tools.pagination import All, Cursor, Limit, PageWindow
from corpuscle.schemas.errors import BadRequestError, summarize_error
from corpuscle.schemas.results import Listing

TIMEOUT_SECONDS = 60
_MAX_CELL_CHARS = 20_000
_RENDERED_CELL_CHARS = 200
_SANDBOX_CONFIG: dict[str, Any] = {
    "memory_limit": "2GB",
    "temp_directory": "",
    "secret_directory": "-",  # the default is in the home directory, whose path a query could then read
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}


class SqlResult(Listing[dict[str, Any]]):
    columns: list[str]

    def render(self) -> str:
        """Format the rows as an aligned table, truncating long cells."""

        def format_cell(value: object) -> str:
            text = "NULL" if value is None else " ".join(str(value).split())
            return text if len(text) <= _RENDERED_CELL_CHARS else text[:_RENDERED_CELL_CHARS] + "…"

        table = [self.columns, *([format_cell(value) for value in row.values()] for row in self.items)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [" | ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in table]
        return "\n".join([*lines, *self.render_footer()])


def _truncate_long_cells(items: list[dict[str, Any]]) -> int:
    """Truncate strings longer than `_MAX_CELL_CHARS` in place, and return how many there were."""
    truncated_count = 0
    for item in items:
        for column, value in item.items():
            if isinstance(value, str) and len(value) > _MAX_CELL_CHARS:
                item[column] = value[:_MAX_CELL_CHARS]
                truncated_count += 1
    return truncated_count


@declare_tool(name="sql")
def run_sql(
    context: QueryContext,
    query: Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARS, description="One SELECT, in DuckDB's SQL.")],
    folder: Folder = "/",
    limit: Limit = 200,
    cursor: Cursor = None,
    all: All = False,
    **filters: Unpack[Filters],
) -> SqlResult:
    """Query files (path, size, status), documents (path, markdown), chunks, or a sheet: FROM '/a.xlsx/Q1'."""
    import duckdb

    start = int(cursor or 0)
    rows: list[dict[str, Any]] = []
    selection = context.select_files(folder, **filters)
    with duckdb.connect(config=_SANDBOX_CONFIG) as connection:
        for name, table in build_sql_tables(selection).items():
            connection.register(name, table)
        for path, sheet in dict(load_referenced_sheets(query, selection)).items():
            connection.register(path, sheet.to_arrow())
        connection.execute("SET TimeZone = 'UTC'; SET enable_external_access = false; SET lock_configuration = true")
        timer = threading.Timer(TIMEOUT_SECONDS, connection.interrupt)
        timer.start()
        try:
            statements = connection.extract_statements(query)
            if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                raise BadRequestError("sql is read-only and takes one statement; write a single SELECT")
            # `select("*")` gives columns with duplicate names distinct names.
            reader = connection.sql(query).select("*").to_arrow_reader(2048)
            total = 0
            for batch in reader:
                rows += batch.slice(max(0, start - total), None if all else limit - len(rows)).to_pylist()
                total += batch.num_rows
        except (duckdb.Error, OSError) as error:  # Arrow raises OSError for a failure during streaming
            if timer.finished.is_set() or "interrupt" in str(error).lower():
                raise BadRequestError(f"the query ran past {TIMEOUT_SECONDS} s; narrow it") from error
            raise BadRequestError(f"SQL failed: {summarize_error(error)}") from error
        except OverflowError as error:
            raise BadRequestError("a date lies outside the years 1 to 9999; cast it to VARCHAR") from error
        finally:
            timer.cancel()
    items = to_jsonable_python(rows, bytes_mode="hex", inf_nan_mode="strings", fallback=str)
    notes = []
    if not all and (truncated_count := _truncate_long_cells(items)):
        notes.append(f"{truncated_count:,} values were cut at {_MAX_CELL_CHARS:,} characters; `all` lifts the cap")
    return SqlResult(
        items=items,
        total=total,
        next=PageWindow(total, limit, cursor, all).next,
        columns=reader.schema.names,
        notes=[*selection.notes, *notes],
    )
