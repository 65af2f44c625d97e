"""The tools that find files by path: glob, find and locate."""

import re
from typing import Annotated, Unpack

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from corpuscle.query.catalog.stored_rows import NO_DOCUMENT
from corpuscle.query.context import FileSelection, QueryContext
from corpuscle.query.patterns import (
    build_glob_regex,
    build_literal_regex,
    build_path_regex,
    match_texts,
    validate_regex,
)
from corpuscle.query.tools.browse import DirectoryEntry, build_file_entries
from corpuscle.query.tools.declaration import MAX_TEXT_CHARS, Filters, Folder, declare_tool
from corpuscle.query.tools.pagination import All, Cursor, Limit, PageWindow
from corpuscle.schemas.results import Listing
from corpuscle.utils.paths import normalize_path

_TEXT = Field(min_length=1, max_length=MAX_TEXT_CHARS)


def _find_matching_rows(selection: FileSelection, column: pl.Series, regex: str, prefix: str = "") -> NDArray[np.int64]:
    """Return the selected rows whose path starts with `prefix` and whose value in `column` matches `regex`."""
    row_set = selection.row_set
    prefix_rows = selection.context.catalog.find_rows_with_prefix(prefix)
    start = max(row_set.start, prefix_rows.start)
    end = min(row_set.end, prefix_rows.stop)
    rows = np.flatnonzero(match_texts(column[start : max(start, end)], regex)) + start
    return rows if row_set.mask is None else rows[row_set.contains_rows(rows)]


def _build_listing(
    context: QueryContext, rows: NDArray[np.int64], limit: int, cursor: str | None, all: bool
) -> Listing[DirectoryEntry]:
    window = PageWindow(len(rows), limit, cursor, all)
    return Listing[DirectoryEntry](
        items=build_file_entries(context.catalog, rows[window.slice]), total=window.total, next=window.next
    )


@declare_tool(name="glob")
def glob_files(
    context: QueryContext,
    pattern: Annotated[
        str, _TEXT, Field(description="A glob such as /docs/**/*.pdf. Without a leading /, it matches at any depth.")
    ],
    folder: Folder = "/",
    limit: Limit = 100,
    cursor: Cursor = None,
    all: All = False,
    **filters: Unpack[Filters],
) -> Listing[DirectoryEntry]:
    """List the files whose path matches a glob pattern."""
    regex = build_path_regex(pattern, normalize_path(folder))
    # The literal prefix ends before the first wildcard, extension, or letter that may have a Unicode variant.
    prefix = re.split(r"[*?\[{\\.]|.?[^\x00-\x7f]", pattern)[0] if pattern.startswith("/") else ""
    rows = _find_matching_rows(context.select_files(folder, **filters), context.catalog.paths, regex, prefix)
    return _build_listing(context, rows, limit, cursor, all)


@declare_tool(name="find")
def find_files(
    context: QueryContext,
    name: Annotated[str, _TEXT, Field(description="Words of the name, in any order and case, or a glob pattern.")],
    folder: Folder = "/",
    limit: Limit = 100,
    cursor: Cursor = None,
    all: All = False,
    **filters: Unpack[Filters],
) -> Listing[DirectoryEntry]:
    """List the files whose name holds some words. Shorter names come first."""
    if "*" in name or "?" in name:
        regexes = [f"^{build_glob_regex(name)}$"]
    else:
        regexes = sorted(map(build_literal_regex, name.split() or [name]), key=len, reverse=True)
    first_regex, *other_regexes = (validate_regex(f"(?i){regex}", name) for regex in regexes)
    names = context.catalog.names
    rows = _find_matching_rows(context.select_files(folder, **filters), names.series["name"], first_regex)
    for regex in other_regexes:
        rows = rows[match_texts(names.series["name"].gather(rows), regex)]
    # A stable sort of 16-bit numbers is a radix sort.
    return _build_listing(
        context, rows[names["length"][rows].astype(np.uint16).argsort(kind="stable")], limit, cursor, all
    )


@declare_tool(name="locate")
def locate_file(
    context: QueryContext,
    path: Annotated[str, _TEXT, Field(description="A file's path, or any part of a path, in any case.")],
    folder: Folder = "/",
    limit: Limit = 100,
    cursor: Cursor = None,
    all: All = False,
    **filters: Unpack[Filters],
) -> Listing[DirectoryEntry]:
    """Locate a file. A full path lists the file and its identical copies; a substring lists every matching path."""
    selection = context.select_files(folder, **filters)
    catalog = context.catalog
    catalog_row = catalog.find_row(normalize_path(path))
    if catalog_row is not None and (document_index := int(catalog.document_indexes[catalog_row])) != NO_DOCUMENT:
        rows = np.array(
            sorted(selection.find_document_rows(document_index), key=lambda copy_row: copy_row != catalog_row), np.int64
        )
    else:
        rows = _find_matching_rows(selection, catalog.paths, validate_regex(f"(?i){build_literal_regex(path)}", path))
    if not len(rows) and path.startswith("/"):
        catalog.resolve_path(path)  # raises the same error for a missing path as every other tool
    return _build_listing(context, rows, limit, cursor, all)
