"""The directories that a catalog's paths imply, and the direct children of each."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import polars as pl

from corpuscle.query.catalog.catalog import DEPTH, DIRECTORY, Catalog, hash_strings, select_directory
from corpuscle.query.catalog.columns import ColumnTable
from corpuscle.query.catalog.row_mapping import IndexArray
from corpuscle.schemas.tables import compact_strings
from corpuscle.utils.paths import get_descendant_bounds

SortOrder = Literal["name", "date", "size"]

_MAX_LISTED_TYPES = 12
_MAX_UNCACHED_SORT_ENTRIES = 5000
_FILE_COLUMNS = ("path", "size", "modified", "status", "reason")
_DIRECTORY_COLUMNS = ("path", "size", "modified", "files")


def _build_cache_key(catalog: Catalog, *names: str) -> str:
    """Return a cache key that includes the explicit directories, because no snapshot records empty ones."""
    return f"folders-{hash_strings([*names, *sorted(catalog.explicit_directories)])}"


def get_directory_table(catalog: Catalog) -> ColumnTable:
    """Return one row per directory or container, sorted by `path`.

    `files`, `size`, `modified` and `types` aggregate all descendants. A container has `depth` 0, because it is listed
    as a file.
    """
    return catalog.get_derived_table(_build_cache_key(catalog), lambda: _aggregate_directories(catalog))


def _aggregate_directories(catalog: Catalog) -> pl.DataFrame:
    totals = pl.col("files").sum(), pl.col("size").sum(), pl.col("modified").max()
    level = catalog.files.select("path", "size", "modified").hstack(catalog.names.table.select("name", "extension"))
    parent_path = select_directory(pl.col("name"))
    levels = [level.with_columns(parent_path, files=pl.lit(1, pl.Int64)).group_by("path", "extension").agg(*totals)]
    while (level := levels[-1].filter(pl.col("path") != "/")).height:
        levels.append(level.with_columns(DIRECTORY).group_by("path", "extension").agg(*totals))
    by_type = pl.concat(levels).group_by("path", "extension").agg(*totals)
    by_type = by_type.sort("path", "files", "extension", descending=[False, True, False])
    types = pl.struct("extension", "files").head(_MAX_LISTED_TYPES)
    directories = by_type.group_by("path", maintain_order=True).agg(*totals, types=types)
    empty_directories: list[tuple[object, ...]] = [
        (path, 0, 0, None, []) for path in catalog.explicit_directories if not catalog.find_rows_below(path)
    ]
    empty_table = pl.DataFrame(empty_directories, directories.schema, orient="row")
    directories = pl.concat([directories, empty_table]).sort("path")
    containers = catalog.paths.filter(catalog.paths.is_in(directories["path"].implode()))
    is_listed = ~pl.col("path").is_in(containers.implode()) & (pl.col("path") != "/")
    depth = pl.when(is_listed).then(DEPTH).otherwise(pl.lit(0, pl.Int16))
    return compact_strings(directories.with_columns(depth=depth))


def get_file_records(catalog: Catalog, rows: IndexArray) -> list[dict[str, Any]]:
    """Return the fields that a listing shows for the files at `rows`."""
    return catalog.columns.get_records(_FILE_COLUMNS, rows)


class DirectoryLister:
    """Lists directories in a sort order.

    An entry is an integer: a file's catalog row, or the complement (`~`) of a directory's row in the directory table.
    """

    def __init__(self, catalog: Catalog, sort: SortOrder, reverse: bool) -> None:
        self._catalog = catalog
        self._directories = get_directory_table(catalog)
        self._sort = sort
        self._reverse = reverse

    def list_entries(self, directories: Sequence[str]) -> dict[str, IndexArray]:
        """Return the sorted entries of each of `directories`."""
        bounds = [bound for directory in directories for bound in get_descendant_bounds(directory)]

        def find_child_rows(paths: pl.Series, depths: IndexArray) -> Iterator[IndexArray]:
            bound_rows = paths.search_sorted(pl.Series(bounds)).to_list()
            for prefix, start, end in zip(bounds[::2], bound_rows[::2], bound_rows[1::2], strict=True):
                yield np.flatnonzero(depths[start:end] == prefix.count("/")) + start

        directory_rows = find_child_rows(self._directories.series["path"], self._directories["depth"])
        file_rows = find_child_rows(self._catalog.paths, self._catalog.names["depth"])
        return dict(
            zip(directories, map(self._sort_entries, directories, directory_rows, file_rows, strict=True), strict=True)
        )

    def _sort_entries(self, directory: str, directory_rows: IndexArray, file_rows: IndexArray) -> IndexArray:
        entries = np.concatenate([~directory_rows, file_rows])

        def build_sorted_table() -> pl.DataFrame:
            key = "modified" if self._sort == "date" else "size"
            values = pl.concat(
                [self._directories.series[key].gather(directory_rows), self._catalog.files[key].gather(file_rows)]
            )
            table = pl.DataFrame({"entry": entries, key: values})
            return table.sort(key, descending=True, nulls_last=True, maintain_order=True).select("entry")

        if self._sort != "name" and len(entries) > _MAX_UNCACHED_SORT_ENTRIES:
            cache_key = _build_cache_key(self._catalog, directory, self._sort)
            entries = self._catalog.get_derived_table(cache_key, build_sorted_table)["entry"]
        elif self._sort != "name":
            entries = build_sorted_table()["entry"].to_numpy()
        return entries[::-1] if self._reverse else entries

    def get_records(self, entries: IndexArray) -> list[dict[str, Any]]:
        """Return the fields of each of `entries`. A container is listed once, as a file with a file count."""
        file_records = get_file_records(self._catalog, entries[entries >= 0])
        totals = self._directories.series
        if file_records:
            paths = [record["path"] for record in file_records]
            directory_rows = totals["path"].search_sorted(pl.Series(paths)).to_numpy().clip(max=len(totals["path"]) - 1)
            for record, directory_row, path in zip(
                file_records, directory_rows.tolist(), self._directories.get_values("path", directory_rows), strict=True
            ):
                record["files"] = totals["files"].item(directory_row) if path == record["path"] else None
        directory_records = (
            {**record, "kind": "folder"}
            for record in self._directories.get_records(_DIRECTORY_COLUMNS, ~entries[entries < 0])
        )
        file_iterator = iter(file_records)
        return [next(directory_records if entry < 0 else file_iterator) for entry in entries.tolist()]
