"""Reads a snapshot's files tables and document metadata, without document text."""

from collections.abc import Iterable, Sequence

import polars as pl

from corpuscle.schemas.snapshot import ObjectRef, Segment, Snapshot
from corpuscle.schemas.tables import FILES, compact_strings
from corpuscle.storage.object_store import ObjectStore

_CONTENT_ID_SCHEMA = pl.Schema({"content_id": pl.String()})


def list_file_tables(history: Sequence[Snapshot]) -> list[ObjectRef]:
    """Return the distinct files tables of the snapshots in `history`, in order of first use."""
    return list(dict.fromkeys(ref for snapshot in history for ref in snapshot.list_file_tables()))


def read_document_metadata(store: ObjectStore, segments: Iterable[Segment], schema: pl.Schema) -> pl.DataFrame:
    """Read the `schema` columns of the documents of `segments`, in order."""
    return store.read_tables([segment.indexes["facts"] for segment in segments], schema)


def read_content_ids(store: ObjectStore, segments: Iterable[Segment]) -> pl.Series:
    """Read the content ids of the documents of `segments`, in order."""
    return read_document_metadata(store, segments, _CONTENT_ID_SCHEMA).to_series()


def read_referenced_ids(store: ObjectStore, file_tables: Sequence[ObjectRef]) -> pl.Series:
    """Read the distinct content ids in `file_tables`, in order of first occurrence."""
    return store.read_tables(file_tables, _CONTENT_ID_SCHEMA).to_series().drop_nulls().unique(maintain_order=True)


def read_matching_files(store: ObjectStore, file_tables: Sequence[ObjectRef], condition: pl.Expr) -> pl.DataFrame:
    """Read the FILES rows that satisfy `condition`, with only a few tables in memory at a time."""
    return pl.concat(
        [FILES.to_frame(), *(compact_strings(table.filter(condition)) for table in store.iter_tables(file_tables))]
    )
