"""Builds FILES rows from parse outcomes, and merges them into a source's files tables."""

import hashlib
from collections.abc import Iterator, Sequence

import polars as pl

from corpuscle.ingest.change_detection import (
    IS_OBJECT,
    SOURCE_OBJECT,
    SourceChanges,
    count_statuses,
    is_in_sorted,
    is_within_any,
)
from corpuscle.ingest.stored_contents import build_member_rows, join_parse_statuses
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.snapshot import ObjectRef
from corpuscle.schemas.status import Status
from corpuscle.schemas.tables import FILES
from corpuscle.storage.object_store import ObjectStore

ROWS_PER_TABLE = 50_000  # a table is split at twice this size
# A hot table, one in which a few files change, is split into small tables, because each retained snapshot has its own
# copy of it. Every table costs each reader one request, which limits the number of tables per source.
_TARGET_HOT_TABLE_COUNT = 64
_HOT_TABLE_ROW_RANGE = (500, 5_000)
_ROWS_PER_JOIN = 200_000  # a join takes several times the memory of its rows

_NOT_FETCHED = pl.col("content_id").is_null() & pl.col("status").is_in([Status.FAILED.value, Status.ARCHIVED.value])


def build_file_rows(
    changes: SourceChanges, outcomes: pl.DataFrame, parse_statuses: pl.DataFrame, tombstones: Sequence[str], salt: int
) -> pl.DataFrame:
    """Return the FILES rows of the objects in `outcomes` and of their members.

    `parse_statuses` has a row for each content that they may contain. `salt` makes new file ids unique per snapshot.
    """
    null_string = pl.lit(None, pl.String)
    previous_objects = changes.replaced_rows.filter(IS_OBJECT)
    slices_with_status = (
        join_parse_statuses(part, parse_statuses.filter(pl.col("content_id").is_in(part["content_id"].implode())))
        for part in list(outcomes.iter_slices(_ROWS_PER_JOIN)) or [outcomes]
    )
    rows = pl.concat(slices_with_status).with_columns(parent=null_string, root=null_string, stale=pl.lit(False))
    rows = _assign_file_ids(rows, previous_objects, salt).select(FILES.names())
    stale = rows.filter(_NOT_FETCHED).join(previous_objects.drop_nulls("content_id"), on="path", how="semi")
    if stale.height:
        rows = rows.join(stale, on="path", how="anti")
    members = pl.concat(
        [
            build_member_rows(rows, _filter_container_statuses(parse_statuses)),
            _build_stale_rows(changes.replaced_rows, stale),
        ]
    )
    return pl.concat(
        [rows, _rename_colliding_members(members.filter(~is_within_any(tombstones)), changes.listed_paths)]
    )


def _filter_container_statuses(parse_statuses: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `parse_statuses` for containers and their members, which are usually few."""
    containers = parse_statuses.filter(pl.col("members").list.len() > 0)
    members = containers["members"].explode().struct.field("content_id")
    return parse_statuses.filter(pl.col("content_id").is_in(pl.concat([containers["content_id"], members]).implode()))


def _build_stale_rows(replaced_rows: pl.DataFrame, stale: pl.DataFrame) -> pl.DataFrame:
    """Return the previous rows of the objects in `stale`, which this run could not fetch, marked as stale."""
    failed_fetches = stale.select(object="path", new_version="version", stale_reason="stale: " + pl.col("reason"))
    rows = replaced_rows.with_columns(object=SOURCE_OBJECT).join(failed_fetches, on="object")
    return rows.with_columns(
        version="new_version", reason=pl.when(IS_OBJECT).then("stale_reason").otherwise("reason"), stale=pl.lit(True)
    ).select(FILES.names())


def _rename_colliding_members(rows: pl.DataFrame, listed_paths: pl.Series) -> pl.DataFrame:
    """Append " (member)" to the path of each member that collides with a source object in `listed_paths`."""
    while (has_collision := rows["root"].is_not_null() & is_in_sorted(rows["path"], listed_paths)).any():
        rows = rows.with_columns(path=pl.when(has_collision).then(pl.col("path") + " (member)").otherwise("path"))
    return rows


def _assign_file_ids(rows: pl.DataFrame, previous_objects: pl.DataFrame, salt: int) -> pl.DataFrame:
    """Add `file_id`. It survives an edit, and a rename: a removed path and a new path with the same content."""
    inherited_ids = pl.repeat(None, rows.height, dtype=pl.String, eager=True)
    if previous_objects.height:
        rows = rows.join(previous_objects.select("path", "file_id"), on="path", how="left").sort("path")
        copy_index = pl.int_range(pl.len()).over("content_id").alias("copy_index")
        removed_files = (
            previous_objects.join(rows, on="path", how="anti").sort("path").select("content_id", "file_id", copy_index)
        )
        new_rows = rows.filter(pl.col("file_id").is_null()).drop("file_id").with_columns(copy_index)
        rows = pl.concat(
            [
                rows.drop_nulls("file_id"),
                new_rows.join(removed_files, on=["content_id", "copy_index"], how="left").drop("copy_index"),
            ]
        )
        inherited_ids = rows["file_id"]

    # Ids depend only on the path and the snapshot number, so a resumed run assigns the same ids as a fresh one.
    def generate_ids(paths: pl.Series) -> pl.Series:
        ids = [hashlib.blake2b(f"{salt}{path}".encode(), digest_size=12).hexdigest() for path in paths]
        return pl.Series(ids, dtype=pl.String)

    generated_ids = [generate_ids(part["path"]) for part in rows.iter_slices(ROWS_PER_TABLE)]
    return rows.with_columns(
        file_id=inherited_ids.fill_null(pl.concat(generated_ids)) if generated_ids else inherited_ids
    )


def count_deleted_files(changes: SourceChanges, rows: pl.DataFrame) -> int:
    """Count the files that were removed from the source, excluding renamed files."""
    previous_objects = changes.replaced_rows.filter(IS_OBJECT)
    return previous_objects.join(rows, on="file_id", how="anti").height if previous_objects.height else 0


def write_file_tables(
    store: ObjectStore, changes: SourceChanges, rows: pl.DataFrame
) -> tuple[list[ObjectRef], pl.DataFrame]:
    """Merge `rows` into the source's files tables, and write only the tables that changed.

    Return the references of all the source's tables, and the status counts of all their rows.
    """
    refs: list[ObjectRef] = []
    status_counts = [count_statuses(FILES.to_frame())]

    min_rows, max_rows = _HOT_TABLE_ROW_RANGE
    hot_table_rows = min(max(min_rows, len(changes.listed_paths) // _TARGET_HOT_TABLE_COUNT), max_rows)

    def write_tables(files: pl.DataFrame, changed_count: int) -> None:
        status_counts.append(count_statuses(files))
        rows_per_table = (
            min(hot_table_rows, ROWS_PER_TABLE) if changed_count < 2 * files.height / hot_table_rows else ROWS_PER_TABLE
        )
        refs.extend(store.add_table(ObjectPrefix.FILES, part) for part in _split_table(files, rows_per_table))

    rows = rows.sort(SOURCE_OBJECT)
    replaced_paths = changes.replaced_rows["path"].filter(changes.replaced_rows["root"].is_null())
    object_paths = rows.select(SOURCE_OBJECT).to_series()
    start = replaced_start = 0
    for table in changes.tables:
        end = rows.height if table is changes.tables[-1] else object_paths.search_sorted(table.last_path, "right")
        replaced_end = replaced_paths.search_sorted(table.last_path, "right")
        new_rows = rows[start:end]
        dropped_paths = replaced_paths[replaced_start:replaced_end]
        start = end
        replaced_start = replaced_end
        if new_rows.height or len(dropped_paths):
            old_rows = store.read_table(table.ref)
            files = pl.concat([old_rows.filter(~SOURCE_OBJECT.is_in(dropped_paths.implode())), new_rows]).sort("path")
            if not files.equals(old_rows):
                write_tables(files, max(new_rows.height, len(dropped_paths)))
                continue
        refs.append(table.ref)
        status_counts.append(table.status_counts)
    if not changes.tables:
        write_tables(rows, rows.height)
    return refs, pl.concat(status_counts)


def _split_table(files: pl.DataFrame, min_rows: int) -> Iterator[pl.DataFrame]:
    """Yield tables of similar size, each sorted by path. A source object and its members stay in one table."""
    if files.height < 2 * min_rows:
        yield from [files.sort("path")] if files.height else []
        return
    files = files.sort(SOURCE_OBJECT)
    object_paths = files.select(SOURCE_OBJECT).to_series()
    table_count = files.height // min_rows
    rows_per_table = -(-files.height // table_count)  # rounds up
    start = 0
    while start < files.height:
        end = object_paths.search_sorted(object_paths[min(start + rows_per_table, files.height) - 1], "right")
        yield files[start:end].sort("path")
        start = end
