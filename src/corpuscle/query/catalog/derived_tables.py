"""Decorators for tables derived from a catalog, which are built once per machine and then memory-mapped."""

from collections.abc import Callable

import polars as pl

from corpuscle.query.catalog.columns import ColumnTable
from corpuscle.query.catalog.incremental_tables import BuildTable, CatalogDelta, CatalogProtocol, UpdateTable

type TableGetter[C] = Callable[[C], ColumnTable]

# Increment the number when any derived table changes. Some contain Polars hashes, which differ between its releases.
TABLE_FORMAT_VERSION = f"r4-{pl.__version__.replace('.', '_')}"


def _get_cache_key(name: str) -> str:
    return f"{name}-{TABLE_FORMAT_VERSION}"


def declare_derived_table[C: CatalogProtocol](*, name: str) -> Callable[[BuildTable[C]], TableGetter[C]]:
    """Declare a table that each catalog builds in full, which must therefore be fast.

    In every decorator of this module, `name` identifies the table in the disk cache and must be unique.
    """
    cache_key = _get_cache_key(name)

    def decorate(build: BuildTable[C]) -> TableGetter[C]:
        return lambda catalog: catalog.get_derived_table(cache_key, lambda: build(catalog))

    return decorate


def declare_incremental_table[C: CatalogProtocol](
    update: UpdateTable[C], *, name: str, shared: bool = False
) -> Callable[[BuildTable[C]], TableGetter[C]]:
    """Declare a table that `update` can compute from another snapshot's."""
    cache_key = _get_cache_key(name)

    def decorate(build: BuildTable[C]) -> TableGetter[C]:
        return lambda catalog: catalog.table_builder.get_table(cache_key, build, update, shared=shared)

    return decorate


def declare_row_table[C: CatalogProtocol](*, name: str) -> Callable[[BuildTable[C]], TableGetter[C]]:
    """Declare a table with one row per catalog row, which depends on that file alone."""

    def decorate(build: BuildTable[C]) -> TableGetter[C]:
        def update_table(_: C, delta: CatalogDelta[C], anchor_table: pl.DataFrame) -> pl.DataFrame:
            return delta.splice_tables(anchor_table, get_table(delta.changed).table)

        get_table = declare_incremental_table(update_table, name=name, shared=True)(build)
        return get_table

    return decorate


def declare_file_table[C: CatalogProtocol](*, name: str) -> Callable[[BuildTable[C]], TableGetter[C]]:
    """Declare a table with any number of unordered rows per file, and a `row` column. See `declare_row_table`."""

    def decorate(build: BuildTable[C]) -> TableGetter[C]:
        def update_table(_: C, delta: CatalogDelta[C], anchor_table: pl.DataFrame) -> pl.DataFrame:
            return pl.concat(
                [
                    delta.row_mapping.remap_retained_rows(anchor_table),
                    delta.row_mapping.remap_added_rows(get_table(delta.changed).table),
                ]
            )

        get_table = declare_incremental_table(update_table, name=name, shared=True)(build)
        return get_table

    return decorate
