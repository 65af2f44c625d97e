"""The built-in SQL tables, which contain only a selection's rows and are streamed from the mapped segments."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from corpuscle.query.catalog.catalog import select_directory
from corpuscle.query.context import FileSelection
from corpuscle.query.segments.reader import SegmentReader
from corpuscle.schemas.tables import CHUNKS, DOCUMENTS, FILES

_FILES_PER_BATCH = 2048
# The columns are not named `from` and `to` because those are SQL keywords.
_MAIL_HEADER_BY_COLUMN = {
    "sender": "from",
    "recipients": "to",
    "cc": "cc",
    "bcc": "bcc",
    "subject": "subject",
    "message_id": "message-id",
}


class StreamedTable:
    """A table that DuckDB can scan any number of times. Each scan generates it in batches."""

    def __init__(self, schema: pl.Schema, frames: Callable[[], Iterator[pl.DataFrame]]) -> None:
        self._schema = schema
        self._frames = frames
        self._arrow_schema = schema.to_frame().to_arrow().schema

    def __arrow_c_schema__(self) -> object:
        return self._arrow_schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        batches = (
            batch for frame in self._frames() for batch in frame.select(self._schema.names()).to_arrow().to_batches()
        )
        return pa.RecordBatchReader.from_batches(self._arrow_schema, batches).__arrow_c_stream__(requested_schema)


def _iter_file_batches(selection: FileSelection) -> Iterator[tuple[SegmentReader, pl.DataFrame]]:
    """Yield batches of selected paths by segment. `document` is the row of the path's document in that segment."""
    for document_offset, segment, mask in selection.iter_document_masks():
        files = selection.files.select("path", pl.col("document") - document_offset)
        for batch in files.filter(pl.col("document").is_between(0, len(mask) - 1)).iter_slices(_FILES_PER_BATCH):
            yield segment, batch


def _add_derived_columns(documents: pl.DataFrame) -> pl.DataFrame:
    is_mail = pl.col("format").is_in(("eml", "msg"))
    headers = (
        pl.when(is_mail)
        .then("metadata")
        .str.json_decode(pl.Struct(dict.fromkeys(_MAIL_HEADER_BY_COLUMN.values(), pl.String)))
    )
    return (
        documents.with_columns(pages=pl.col("page_starts").list.len(), headers=headers)
        .with_columns(
            **{name: pl.col("headers").struct.field(header) for name, header in _MAIL_HEADER_BY_COLUMN.items()}
        )
        .drop("headers", "members", "parser")
    )


def _stream_documents(selection: FileSelection) -> Iterator[pl.DataFrame]:
    for segment, files in _iter_file_batches(selection):
        rows = files["document"]
        unique_rows, inverse_indexes = np.unique(rows.to_numpy(), return_inverse=True)
        markdown = segment.texts.read_series(unique_rows).gather(inverse_indexes)
        yield _add_derived_columns(segment.document_metadata[rows].with_columns(files["path"], markdown=markdown))


def _stream_chunks(selection: FileSelection) -> Iterator[pl.DataFrame]:
    for segment, files in _iter_file_batches(selection):
        chunks = files.join(segment.chunks, on="document", maintain_order="left_right")
        # Python slices by character in constant time; Polars and DuckDB would scan a long document once per chunk.
        get_markdown = functools.lru_cache(maxsize=1)(segment.texts.__getitem__)
        spans = chunks.select("document", "start", "length").iter_rows()
        yield chunks.with_columns(
            segment.document_metadata["content_id"].gather(chunks["document"]),
            text=pl.Series(
                [get_markdown(row)[start : start + length] for row, start, length in spans], dtype=pl.String
            ),
        )


def _add_name_columns(files: pl.DataFrame, names: pl.DataFrame) -> pl.DataFrame:
    files = files.select(FILES.names()).drop("key").hstack(names.select("name", "extension"))
    return files.select(
        pl.exclude("extension"),
        folder=select_directory(pl.col("name")),
        extension=pl.col("extension").replace("", None),
    )


def _stream_files(selection: FileSelection) -> Iterator[pl.DataFrame]:
    tables = selection.files, selection.filter_table(selection.context.catalog.names.table)
    return map(_add_name_columns, *(table.iter_slices(65_536) for table in tables), strict=True)


@functools.cache
def _get_schemas() -> tuple[pl.Schema, pl.Schema, pl.Schema]:
    documents = _add_derived_columns(pl.Schema({"path": pl.String(), **DOCUMENTS}).to_frame())
    return (
        _add_name_columns(FILES.to_frame(), pl.Schema({"name": pl.String, "extension": pl.String}).to_frame()).schema,
        documents.schema,
        pl.Schema({"path": pl.String(), **CHUNKS, "text": pl.String()}),
    )


def build_sql_tables(selection: FileSelection) -> dict[str, StreamedTable]:
    """Return the tables `files`, `documents` and `chunks` of `selection`."""
    files, documents, chunks = _get_schemas()
    return {
        "files": StreamedTable(files, lambda: _stream_files(selection)),
        "documents": StreamedTable(documents, lambda: _stream_documents(selection)),
        "chunks": StreamedTable(chunks, lambda: _stream_chunks(selection)),
    }
