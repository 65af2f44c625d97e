"""The `exceptions` tool, which lists the files that were not read in full."""

from itertools import groupby
from typing import Annotated, Unpack

import polars as pl
from pydantic import Field

from corpuscle.discovery.matter.load_file_records import find_file_exceptions
from corpuscle.query.catalog.catalog import DIRECTORY
from corpuscle.query.context import QueryContext
from corpuscle.query.tools.declaration import Filters, Folder, declare_tool
from corpuscle.query.tools.pagination import All, Cursor, Limit, PageWindow
from corpuscle.schemas.results import Listing, Result
from corpuscle.schemas.status import Status
from corpuscle.utils.formatting import format_count, format_counts
from corpuscle.utils.paths import get_base_name


class ExceptionItem(Result):
    path: str
    status: str
    reason: str | None
    folder: str
    size: int | None
    parent: str | None


class ExceptionListing(Listing[ExceptionItem]):
    """`statuses` counts every file in scope, including `ok`, and sums to `files`."""

    files: int
    statuses: dict[str, int]

    def render(self) -> str:
        """Format the exceptions as text, grouped by folder and reason."""
        lines = []
        for folder, files in groupby(self.items, lambda file: file.folder):
            lines.append(folder)
            for (status, reason), group in groupby(files, lambda file: (file.status, file.reason)):
                lines += [f"  {status}: {reason}", *(f"    {get_base_name(file.path)}" for file in group)]
        footer = self.render_footer() if self.items else ["no exceptions", *self.notes]
        return "\n".join([*lines, *footer, f"{format_count(self.files, 'file')}: {format_counts(self.statuses)}"])


@declare_tool(name="exceptions")
def list_exceptions(
    context: QueryContext,
    folder: Folder = "/",
    reason: Annotated[str | None, Field(max_length=200, description="Only where the reason has these words.")] = None,
    limit: Limit = 200,
    cursor: Cursor = None,
    all: All = False,
    **filters: Unpack[Filters],
) -> ExceptionListing:
    """List every file that was not read in full, by folder and reason."""
    selection = context.select_files(folder, **filters)
    files = selection.files
    exceptions = files.filter(pl.col("status") != Status.OK.value)
    reference_exceptions = find_file_exceptions(context)
    if reference_exceptions.height:
        is_selected = selection.row_set.contains_rows(reference_exceptions["row"].to_numpy())
        exceptions = pl.concat([exceptions, reference_exceptions.filter(is_selected)], how="diagonal")
    exceptions = exceptions.with_columns(folder=DIRECTORY)
    if reason:
        exceptions = exceptions.filter(pl.col("reason").str.to_lowercase().str.contains(reason.lower(), literal=True))
    window = PageWindow(exceptions.height, limit, cursor, all)
    page = exceptions.select(list(ExceptionItem.model_fields)).sort("folder", "status", "reason", "path")[window.slice]
    return ExceptionListing(
        items=[ExceptionItem(**row) for row in page.iter_rows(named=True)],
        total=exceptions.height,
        next=window.next,
        notes=selection.notes,
        files=files.height,
        statuses=dict(files["status"].value_counts().sort("count", "status", descending=[True, False]).iter_rows()),
    )
