"""Helpers for tantivy indexes. An index is a directory, which is stored as one tar object."""

import io
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import tantivy
from numpy.typing import NDArray

_WRITER_HEAP_BYTES = 512_000_000
_MAX_UNION_TERMS = 40


def add_documents(index: tantivy.Index, analyzer: tantivy.TextAnalyzer, documents: Iterable[tantivy.Document]) -> None:
    """Index `documents` with `analyzer`, and commit."""
    index.register_tokenizer("ours", analyzer)
    writer = index.writer(_WRITER_HEAP_BYTES, num_threads=1)
    for document in documents:
        writer.add_document(document)
    writer.commit()
    writer.wait_merging_threads()
    index.reload()


def build_archive(build: Callable[[Path], object]) -> bytes:
    """Call `build` on a temporary directory, and return the directory's files as a tar archive."""
    buffer = io.BytesIO()
    with tempfile.TemporaryDirectory() as directory:
        build(Path(directory))
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for path in sorted(Path(directory).iterdir()):
                archive.add(path, path.name)
    return buffer.getvalue()


def extract_archive(file: Path) -> None:
    """Extract the archive `file` into its directory, and delete it."""
    with tarfile.open(file) as archive:
        archive.extractall(file.parent, filter="data")
    file.unlink()


def open_index(directory: Path) -> tantivy.Index:
    """Open the index in `directory` for reading."""
    index = tantivy.Index.open(str(directory))
    index.config_reader(reload_policy="manual")  # the index is immutable, so it needs no watcher thread
    return index


def build_any_term_query(schema: tantivy.Schema, field: str, terms: Sequence[str | int]) -> tantivy.Query:
    """Build a query that matches any of `terms`.

    A term set query has a fixed cost of 0.3 ms, so up to `_MAX_UNION_TERMS` terms use a boolean query instead.
    """
    if len(terms) > _MAX_UNION_TERMS:
        return tantivy.Query.term_set_query(schema, field, terms)
    term_queries = (tantivy.Query.term_query(schema, field, term, "basic") for term in terms)
    return tantivy.Query.boolean_query([(tantivy.Occur.Should, query) for query in term_queries])


def get_rows(searcher: tantivy.Searcher, addresses: list[tantivy.DocAddress]) -> NDArray[np.int64]:
    """Return the `row` field of the documents at `addresses`."""
    return np.array(searcher.fast_field_values("row", addresses), np.int64)
