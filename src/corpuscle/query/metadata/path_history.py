"""The changes to a path across snapshots, followed back through its renames."""

import logging
from datetime import datetime
from typing import Literal

import polars as pl
from pydantic import BaseModel, Field

from corpuscle.query.catalog.catalog import hash_strings
from corpuscle.query.catalog.columns import find_insertion_index
from corpuscle.query.context import QueryContext
from corpuscle.schemas.errors import MissingObjectError
from corpuscle.schemas.snapshot import ObjectRef, Snapshot
from corpuscle.schemas.tables import TIME, compact_strings
from corpuscle.storage import snapshots
from corpuscle.storage.snapshot_diff import diff_file_tables

_logger = logging.getLogger(__name__)

MAX_HISTORY_SNAPSHOTS = 100
MAX_HISTORY_CHANGES = 20
_MAX_COMPARED_BYTES = 300_000_000  # of stored tables; about two refreshes that each change a million scattered files
_CHANGE_SCHEMA = pl.Schema(
    {**dict.fromkeys(("path", "change", "former"), pl.String()), "snapshot": pl.Int64(), "time": TIME}
)


class PathChange(BaseModel):
    snapshot: int
    time: datetime
    change: Literal["added", "changed", "renamed", "removed", "present"] = Field(
        description="`present` means that the file existed in the oldest snapshot that was examined."
    )
    former: str | None = Field(None, description="The path before a rename.")

    def render(self) -> str:
        """Format the change as one line."""
        former = f" from {self.former}" if self.former else ""
        return f"{self.change}{former} in snapshot {self.snapshot} ({self.time:%Y-%m-%d})"


def _build_diff_cache_key(before: set[ObjectRef], after: set[ObjectRef]) -> str:
    return hash_strings([" ".join(sorted(ref.sha256 for ref in refs)) for refs in (before, after)]) + "-difference"


def _get_diff_table(context: QueryContext, before: set[ObjectRef], after: set[ObjectRef]) -> pl.DataFrame:
    """Return the columns `path`, `change` and `former`. Only differing tables are read, once per machine."""

    def build_diff_table() -> pl.DataFrame:
        diff = diff_file_tables(context.store, before, after, ("content_id",))
        changes = [
            diff.added.with_columns(change=pl.lit("added")),
            diff.renamed.unique("path").select("path", change=pl.lit("renamed"), former="previous"),
            diff.changed.with_columns(change=pl.lit("changed")),
            diff.removed.with_columns(change=pl.lit("removed")),
            # In the history of the previous path, a rename is a removal.
            diff.renamed.unique("previous").select(path="previous", change=pl.lit("removed")),
        ]
        return compact_strings(pl.concat(changes, how="diagonal"))

    return context.cache.open_table(_build_diff_cache_key(before, after), build_diff_table)


def _collect_changes(context: QueryContext) -> pl.DataFrame:
    """Return all changes, by path and then newest first.

    The row with an empty path represents every file of the oldest snapshot examined.
    """

    def add_snapshot_columns(table: pl.DataFrame, snapshot: Snapshot) -> pl.DataFrame:
        return table.with_columns(snapshot=pl.lit(snapshot.number, pl.Int64), time=pl.lit(snapshot.created, TIME))

    tables = [_CHANGE_SCHEMA.to_frame()]
    after = context.snapshot
    remaining_bytes = _MAX_COMPARED_BYTES
    recent_snapshot = after.model_copy(
        update={"oldest": max(after.oldest, after.number - MAX_HISTORY_SNAPSHOTS), "held": ()}
    )
    for before in snapshots.load_history(context.store, recent_snapshot)[-2::-1]:
        old_tables = set(before.list_file_tables())
        new_tables = set(after.list_file_tables())
        remaining_bytes -= sum(ref.size for ref in old_tables ^ new_tables)
        if (
            remaining_bytes < 0
            and old_tables != new_tables
            and not context.cache.has_entry(_build_diff_cache_key(old_tables, new_tables))
        ):
            break
        try:
            if old_tables != new_tables:
                tables.append(add_snapshot_columns(_get_diff_table(context, old_tables, new_tables), after))
        except MissingObjectError:
            _logger.debug("snapshot %d has expired; path history ends at snapshot %d", before.number, after.number)
            break
        after = before
    tables.append(
        add_snapshot_columns(pl.DataFrame({"path": "", "change": "added" if after.number == 1 else "present"}), after)
    )
    return pl.concat(tables, how="diagonal").sort("path", maintain_order=True)


def get_path_history(context: QueryContext, path: str) -> list[PathChange]:
    """Return up to `MAX_HISTORY_CHANGES` changes to `path`, newest first."""
    table = context.cache.open_table(f"{context.snapshot.commit_id}-history", lambda: _collect_changes(context))
    changes: list[PathChange] = []
    while True:
        start, end = (find_insertion_index(table["path"], bound) for bound in (path, f"{path}\0"))
        for row in table[start:end].iter_rows(named=True):
            if not changes or row["snapshot"] < changes[-1].snapshot:
                previous_path = row["former"]
                # Do not reveal history in a hidden directory.
                if previous_path and not context.access.is_visible(previous_path):
                    return [*changes, PathChange(**row | {"change": "added", "former": None})][:MAX_HISTORY_CHANGES]
                changes.append(PathChange(**row))
                if previous_path:
                    path = previous_path
                    break
        else:
            if not changes or changes[-1].change != "added":
                changes.append(PathChange(**table.row(0, named=True)))
            return changes[:MAX_HISTORY_CHANGES]
