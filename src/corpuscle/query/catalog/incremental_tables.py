"""Computes a catalog's tables from another snapshot's, so that a small change to a large corpus is cheap.

A catalog whose tables are all written to the cache is an anchor. Any other catalog compares its stored rows with the
nearest anchor's, processes the rows that differ, and reuses the rest. If the delta is small, it reads the anchor's
tables without copying them; otherwise it writes its own and becomes an anchor. The resulting tables are the same with
any anchor or with none.
"""

import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import polars as pl

from corpuscle.query.catalog.columns import ColumnTable
from corpuscle.query.catalog.row_mapping import RowMapping
from corpuscle.query.catalog.stored_rows import StoredRows
from corpuscle.schemas.errors import MissingObjectError, NotFoundError
from corpuscle.schemas.tables import compact_strings
from corpuscle.storage.disk_cache import DiskCache, map_array, write_arrays, write_table

_logger = logging.getLogger(__name__)

MIN_ANCHOR_ROWS = 20_000  # a smaller catalog is as fast to build from scratch
MAX_SMALL_DELTA_RUNS = 256
_MAX_SMALL_DELTA_ROWS = 5000


class CatalogProtocol(Protocol):
    """The part of `Catalog` that building its tables requires. `Catalog` imports this module, not the reverse."""

    id: str
    snapshot_number: int
    stored_rows: StoredRows

    @property
    def table_builder(self) -> IncrementalTableBuilder[Self]: ...

    @property
    def files(self) -> pl.DataFrame: ...

    def open_anchor(self, number: int) -> Self:
        """Open the same user's catalog of snapshot `number`."""

    def create_subset(self, id: str, rows: ColumnTable) -> Self:
        """Return a catalog of only `rows`."""

    def get_derived_table(self, name: str, build: Callable[[], pl.DataFrame]) -> ColumnTable:
        """Return the cached table `name`, calling `build` if it is missing."""


class CatalogDelta[C](NamedTuple):
    """The difference between a catalog and its anchor."""

    anchor: C
    changed: C  # a catalog of the new and changed rows
    row_mapping: RowMapping
    is_small: bool

    def splice_tables(self, anchor_table: pl.DataFrame, changed_table: pl.DataFrame) -> pl.DataFrame:
        """Merge two tables that have one row per file. A small delta is merged without copying."""
        return self.row_mapping.splice_tables(anchor_table, changed_table, copy=not self.is_small)


type BuildTable[C] = Callable[[C], pl.DataFrame]
# The last argument is the anchor's table.
type UpdateTable[C] = Callable[[C, CatalogDelta[C], pl.DataFrame], pl.DataFrame]


class IncrementalTableBuilder[C: CatalogProtocol]:
    """Builds the tables of one catalog, from an anchor's tables where possible."""

    def __init__(self, catalog: C, cache: DiskCache, anchor_group: str, *, incremental: bool) -> None:
        """`anchor_group` names the cache marks that list the anchors of users who see the same files.

        If `incremental` is false, no table is computed from an anchor's.
        """
        self._incremental = incremental
        self._catalog = catalog
        self._cache = cache
        self._anchor_group = anchor_group
        self._in_memory_tables: dict[str, ColumnTable] = {}

    @cached_property
    def delta(self) -> CatalogDelta[C] | None:
        """The difference from the nearest anchor, or None if there is no usable anchor."""
        if not self._incremental:
            return None
        catalog = self._catalog
        marks = (mark.split("-") for mark in self._cache.list_marks(self._anchor_group))
        anchor_ids = {int(number): anchor_id for number, anchor_id in marks}
        snapshot_numbers = [
            number
            for number, anchor_id in anchor_ids.items()
            if anchor_id != catalog.id and self._cache.has_entry(f"{anchor_id}-files")
        ]
        if not snapshot_numbers:
            return None
        nearest_number = min(snapshot_numbers, key=lambda number: abs(number - catalog.snapshot_number))
        try:
            anchor = catalog.open_anchor(nearest_number)
            if anchor.id == anchor_ids[nearest_number] and catalog.stored_rows.is_similar_to(anchor.stored_rows):
                return self._compute_delta(anchor, is_anchor=catalog.id in anchor_ids.values())
        except NotFoundError, MissingObjectError:
            _logger.debug("anchor snapshot %d has expired; building the catalog from scratch", nearest_number)
        return None

    def _compute_delta(self, anchor: C, is_anchor: bool) -> CatalogDelta[C]:
        def write_delta(directory: Path) -> None:
            row_mapping, changed_files = self._catalog.stored_rows.compute_changes(anchor.stored_rows, anchor.files)
            write_arrays(directory, {"runs": row_mapping.runs})
            write_table(directory, changed_files)

        cache_key = f"{self._catalog.id}-since-{anchor.id}"
        runs, changed_rows = self._cache.open_entry(
            cache_key,
            write_delta,
            lambda directory: (map_array(directory, "runs"), ColumnTable.from_directory(directory)),
        )
        is_small = (
            not is_anchor and len(runs) <= MAX_SMALL_DELTA_RUNS and changed_rows.table.height <= _MAX_SMALL_DELTA_ROWS
        )
        return CatalogDelta(
            anchor,
            self._catalog.create_subset(cache_key, changed_rows),
            RowMapping(runs, anchor.files.height),
            is_small,
        )

    def get_table(self, name: str, build: BuildTable[C], update: UpdateTable[C], *, shared: bool) -> ColumnTable:
        """Return the table `name`, computed by `update` from the anchor's if possible, otherwise by `build`.

        A `shared` table is cheap to update, so after a small delta it is kept in memory and not written to the cache.
        """
        catalog = self._catalog

        def update_from_anchor() -> pl.DataFrame | None:
            # An anchor never waits for another catalog's table, so two processes cannot deadlock.
            delta = self.delta
            if delta and (delta.is_small or self._cache.has_entry(f"{delta.anchor.id}-{name}")):
                try:
                    anchor_table = delta.anchor.table_builder.get_table(name, build, update, shared=shared)
                    return update(catalog, delta, anchor_table.table)
                except MissingObjectError:
                    _logger.debug("an object of the anchor is missing; building table %s from scratch", name)
            return None

        def update_or_build() -> pl.DataFrame:
            table = update_from_anchor()
            return build(catalog) if table is None else compact_strings(table)

        if name in self._in_memory_tables:
            return self._in_memory_tables[name]
        is_missing = shared and not self._cache.has_entry(f"{catalog.id}-{name}")
        if is_missing and self.delta and self.delta.is_small and (table := update_from_anchor()) is not None:
            return self._in_memory_tables.setdefault(name, ColumnTable(table))
        return catalog.get_derived_table(name, update_or_build)

    def get_file_table(self, build: BuildTable[C], update: UpdateTable[C]) -> ColumnTable:
        """Return the catalog's file rows. Once they are written to the cache, mark the catalog as an anchor."""
        files = self.get_table("files", build, update, shared=True)
        if "files" not in self._in_memory_tables and files.table.height >= MIN_ANCHOR_ROWS:
            self._cache.add_mark(self._anchor_group, f"{self._catalog.snapshot_number}-{self._catalog.id}")
        return files
