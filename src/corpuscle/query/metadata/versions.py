"""Finds versions of a document: similar texts whose paths differ only by markers such as `v2` or `2024`.

Both conditions are required. Similar text alone indicates a shared template, and a similar name alone a series.
"""

import re
import threading
from datetime import datetime

import numpy as np
import polars as pl
from cachetools import LRUCache, cached
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from corpuscle.query.catalog.catalog import Catalog
from corpuscle.query.catalog.derived_tables import declare_derived_table, declare_row_table
from corpuscle.query.catalog.row_mapping import ROW_DTYPE
from corpuscle.query.context import QueryContext
from corpuscle.utils.concurrency import select_in_parallel

_MIN_SIMILARITY = 0.6  # the Jaccard similarity of two texts' shingles
_MAX_COMPARED_FILES = 24
_SKETCH_SIZE = 256
_SKETCH_CACHE_SIZE = 4096
_MONTH = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:tember)?|oct(?:ober)?|"
    "nov(?:ember)?|dec(?:ember)?"
)
_DATE = rf"(?:(?:{_MONTH}) )?(?:19|20)[0-9]{{2}}(?: ?[01][0-9](?: ?[0-3][0-9])?)?"
_EARLY = "drafts?|old|older|archived?|backup|bak|previous|superseded|original|redline"
_LATE = "final|signed|executed|new|latest|current|revised|updated|amended|clean"
_NUMBERED = r"(?:v|ver|version|rev|revision|draft) ?[0-9]{1,3}(?: [0-9]{1,3})*|rev [a-z]"
_VERSION_MARKER = (
    rf"(?-u:\b)(?:{_NUMBERED}|{_DATE}|{_EARLY}|{_LATE}|copy(?: of| [0-9]+)?|versions)(?-u:\b)|\([0-9]{{1,2}}\)"
)
_SEPARATORS = r"[\s_.,\-]+"


class DocumentVersion(BaseModel):
    path: str
    modified: datetime | None
    newer: bool = Field(description="Whether this version is newer than the file that it is listed with.")


@declare_row_table(name="families")
def _get_family_table(catalog: Catalog) -> pl.DataFrame:
    """Return `family`: the hash of the path without version markers, or 0 if the file cannot have versions."""
    spaced_path = (
        pl.col("path").str.replace(r"\.[A-Za-z0-9]{1,5}$", "").str.to_lowercase().str.replace_all(_SEPARATORS, " ")
    )
    unmarked_path = (
        spaced_path.str.replace_all(_VERSION_MARKER, "").str.replace_all(r"[ ()\[\]]+", "").str.replace_all("//+", "/")
    )
    files = select_in_parallel(catalog.files, "document", unmarked_path=unmarked_path)
    has_name = ~pl.col("unmarked_path").str.ends_with("/")  # a name that consists only of markers does not count
    return files.select(
        family=pl.when(has_name, pl.col("document") >= 0).then(pl.col("unmarked_path").hash()).fill_null(0)
    )


@declare_derived_table(name="by_family")
def _get_family_lookup(catalog: Catalog) -> pl.DataFrame:
    """Return the `family` and `row` of each file that shares its family with another file."""
    table = _get_family_table(catalog).table.with_columns(row=pl.int_range(pl.len(), dtype=ROW_DTYPE))
    return table.filter(pl.col("family") != 0, pl.col("family").is_duplicated()).sort("family", "row")


def _compute_sketch(markdown: str) -> NDArray[np.uint64]:
    """Return a bottom-k sketch: the smallest hashes of the 16-byte shingles that start at each word."""
    text = np.frombuffer(f" {' '.join(markdown.lower().split())}{' ' * 17}".encode(), np.uint8)
    windows = np.ndarray(len(text) - 8, np.uint64, text, strides=(1,))
    starts = np.flatnonzero(text[:-17] == ord(" ")) + 1
    hashes = (windows[starts] * np.uint64(0x9E3779B97F4A7C15) ^ windows[starts + 8]) * np.uint64(0xBF58476D1CE4E5B9)
    return np.unique(hashes)[:_SKETCH_SIZE].copy()


def _get_content_id(context: QueryContext, catalog_row: int) -> str:
    content_id: str = context.catalog.columns.series["content_id"][catalog_row]
    return content_id


@cached(LRUCache(_SKETCH_CACHE_SIZE), key=_get_content_id, lock=threading.Lock())
def _get_sketch(context: QueryContext, catalog_row: int) -> NDArray[np.uint64]:
    return _compute_sketch(context.read_document_at(catalog_row).markdown)


def _estimate_similarity(sketch: NDArray[np.uint64], other_sketch: NDArray[np.uint64]) -> float:
    union = np.union1d(sketch, other_sketch)[:_SKETCH_SIZE]
    return float((np.isin(union, sketch) & np.isin(union, other_sketch)).mean()) if len(union) else 0.0


def _parse_version_markers(path: str) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None, int]:
    """Return the date and version number in `path`, if any, and its count of late minus early markers."""
    spaced_path = re.sub(_SEPARATORS, " ", path.lower())
    dates, numbers = (re.findall(rf"\b(?:{pattern})\b", spaced_path) for pattern in (_DATE, _NUMBERED))
    date = number = None
    if dates:
        digits = re.sub(r"\D", "", dates[-1])
        months = [
            month_number for month_number, month in enumerate(_MONTH.split("|"), 1) if dates[-1].startswith(month[:3])
        ]
        date = (int(digits[:4]), *months, *(int(digits[offset : offset + 2]) for offset in range(4, len(digits), 2)))
    if numbers:
        number = tuple(map(int, re.findall("[0-9]+", numbers[-1]))) or (ord(numbers[-1][-1]),)
    return (
        date,
        number,
        len(re.findall(rf"\b(?:{_LATE})\b", spaced_path)) - len(re.findall(rf"\b(?:{_EARLY})\b", spaced_path)),
    )


def _sort_newest_first(context: QueryContext, rows: list[int]) -> list[int]:
    """Sort by path markers before modification times, because copying a file resets its time."""
    markers = {catalog_row: _parse_version_markers(context.catalog.paths[catalog_row]) for catalog_row in rows}
    all_have_dates = all(date for date, _, _ in markers.values())
    all_have_numbers = all(number for _, number, _ in markers.values())

    def get_sort_key(catalog_row: int) -> tuple[object, ...]:
        date, number, stage = markers[catalog_row]
        modified = context.catalog.columns.series["modified"][catalog_row]
        marker_key = (date if all_have_dates else (), number if all_have_numbers else (), stage, number or ())
        return *marker_key, modified.timestamp() if modified else 0, catalog_row

    return sorted(rows, key=get_sort_key, reverse=True)


def find_version_rows(context: QueryContext, catalog_row: int) -> list[int]:
    """Return `catalog_row` and the rows of its versions, newest first. Identical copies are excluded."""
    families = _get_family_lookup(context.catalog)
    family = _get_family_table(context.catalog)["family"][catalog_row]
    family_rows = families["row"][families.find_value_range("family", family)]
    if not len(family_rows):
        return [catalog_row]
    centered_start = int(family_rows.searchsorted(catalog_row)) - _MAX_COMPARED_FILES // 2
    start = max(0, min(centered_start, len(family_rows) - _MAX_COMPARED_FILES))
    document_indexes = context.catalog.document_indexes
    sketch = _get_sketch(context, catalog_row)
    similar_rows = [
        other_row
        for other_row in family_rows[start : start + _MAX_COMPARED_FILES].tolist()
        if document_indexes[other_row] != document_indexes[catalog_row]
        and _estimate_similarity(sketch, _get_sketch(context, other_row)) >= _MIN_SIMILARITY
    ]
    return _sort_newest_first(context, [catalog_row, *similar_rows])


def list_other_versions(context: QueryContext, rows: list[int], catalog_row: int) -> list[DocumentVersion]:
    """Describe `rows`, which are sorted newest first, as versions of `catalog_row`, which is left out."""
    files = context.catalog.files
    current_index = rows.index(catalog_row)
    return [
        DocumentVersion(
            path=files["path"][other_row], modified=files["modified"][other_row], newer=index < current_index
        )
        for index, other_row in enumerate(rows)
        if other_row != catalog_row
    ]
