"""The table schemas of a corpus. docs/reference/storage-format.md describes each column."""

import polars as pl

TIME = pl.Datetime("us", "UTC")

LISTING = pl.Schema(
    {
        "path": pl.String(),
        "key": pl.Binary(),  # the raw name in the source; null unless the path escapes it
        "version": pl.String(),
        "size": pl.Int64(),
        "modified": TIME,
    }
)

# The result of reading a listed object.
OUTCOMES = pl.Schema({**LISTING, "content_id": pl.String(), "status": pl.String(), "reason": pl.String()})

FILES = pl.Schema(
    {**OUTCOMES, "file_id": pl.String(), "parent": pl.String(), "root": pl.String(), "stale": pl.Boolean()}
)

# One file in a container. With a content id, it takes its status from that document.
MEMBER = pl.Struct(
    {
        "name": pl.String(),
        "within": pl.String(),  # the parent member, if the parent is not the container itself
        **{key: OUTCOMES[key] for key in ("size", "modified", "content_id", "status", "reason")},
    }
)

MENTION = pl.Struct({"kind": pl.String(), "text": pl.String(), "target": pl.String()})

DOCUMENTS = pl.Schema(
    {
        "content_id": pl.String(),
        "md5": pl.String(),
        "status": pl.String(),
        "reason": pl.String(),
        "format": pl.String(),
        "parser": pl.String(),
        "title": pl.String(),
        "author": pl.String(),
        "created": TIME,
        "metadata": pl.String(),  # a JSON object
        "members": pl.List(MEMBER),
        "heading": pl.String(),  # the document's name according to its own text
        "mentions": pl.List(MENTION),
        "page_starts": pl.List(pl.Int64()),
        "markdown": pl.String(),
    }
)

CHUNKS = pl.Schema(
    {
        "content_id": pl.String(),
        "page": pl.Int32(),
        "start": pl.Int64(),
        "length": pl.Int32(),
        "heading": pl.String(),
        "text_hash": pl.Binary(),
    }
)


def build_vectors_schema(dimensions: int) -> pl.Schema:
    """Return the schema of a vector table whose vectors have `dimensions` components."""
    return pl.Schema({"text_hash": pl.Binary(), "vector": pl.Array(pl.Float16(), dimensions)})


def compact_strings(table: pl.DataFrame) -> pl.DataFrame:
    """Copy the string columns of `table` into new buffers.

    Filtered rows still reference all of the original table's string buffers, which a write would copy too.
    """
    return table.with_columns(pl.col(pl.String) + "")


# The stored Markdown of a workbook starts with a section of this title, which lists its sheets.
SHEET_LIST_TITLE = "Sheets"
