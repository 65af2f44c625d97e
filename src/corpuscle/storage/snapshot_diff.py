"""Compares the files tables of two snapshots, and detects renames by `file_id`."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import polars as pl

from corpuscle.schemas.snapshot import ObjectRef
from corpuscle.schemas.tables import FILES
from corpuscle.storage.object_store import ObjectStore


class SnapshotDiff(NamedTuple):
    """Each table has a `path` column. A renamed file is in neither `added` nor `removed`."""

    changed: pl.DataFrame
    added: pl.DataFrame
    removed: pl.DataFrame
    renamed: pl.DataFrame  # also has `previous`, the path before the rename


def diff_file_tables(
    store: ObjectStore,
    before: Set[ObjectRef],
    after: Set[ObjectRef],
    compared_columns: Sequence[str],
    row_filter: pl.Expr | bool = True,
) -> SnapshotDiff:
    """Compare two sets of files tables, reading only the tables that are not in both.

    A path is changed if any of `compared_columns` differs. Rows that fail `row_filter` are treated as absent.
    """
    schema = pl.Schema({name: FILES[name] for name in ("path", "file_id", *compared_columns)})
    old_rows = store.read_tables(list(before - after), schema).filter(row_filter)
    new_rows = store.read_tables(list(after - before), schema).filter(row_filter)
    is_changed = pl.any_horizontal(pl.col(name).ne_missing(pl.col(f"{name}_old")) for name in compared_columns)
    only_new = new_rows.join(old_rows, on="path", how="anti")
    only_old = old_rows.join(new_rows, on="path", how="anti")
    return SnapshotDiff(
        changed=new_rows.join(old_rows, on="path", suffix="_old").filter(is_changed).select("path"),
        added=only_new.join(only_old, on="file_id", how="anti").select("path"),
        removed=only_old.join(only_new, on="file_id", how="anti").select("path"),
        renamed=only_new.join(only_old, on="file_id", suffix="_old").select("path", previous="path_old"),
    )
