"""Reads one segment through the local cache, opening each table and index on demand."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import NDArray

from corpuscle.index import archive
from corpuscle.index.bm25 import PassageIndex
from corpuscle.index.row_sets import RowSet
from corpuscle.index.word_index import WordIndex
from corpuscle.query.catalog.columns import ColumnTable
from corpuscle.schemas.errors import UnavailableError, summarize_error
from corpuscle.schemas.snapshot import ObjectRef, Segment
from corpuscle.schemas.tables import DOCUMENTS
from corpuscle.storage.disk_cache import DiskCache, map_array, write_arrays, write_table
from corpuscle.storage.object_store import ObjectStore
from corpuscle.storage.ranged_columns import RangedArray, RangedColumn, RangedTexts

if TYPE_CHECKING:
    from corpuscle.index.vectors import VectorIndex


class SegmentReader:
    """Keeps no reference to the cache entries that it opens, so that evicted entries are released."""

    def __init__(self, store: ObjectStore, cache: DiskCache, segment: Segment, dimensions: int) -> None:
        self._store = store
        self.cache = cache
        self.dimensions = dimensions
        self.manifest = segment

    def _open_table(self, name: str, build: Callable[[], pl.DataFrame]) -> ColumnTable:
        return self.cache.open_entry(
            name, lambda directory: write_table(directory, build()), ColumnTable.from_directory
        )

    @property
    def metadata_columns(self) -> ColumnTable:
        ref = self.manifest.indexes["facts"]
        return self._open_table(ref.sha256, lambda: self._store.read_table(ref))

    @property
    def document_metadata(self) -> pl.DataFrame:
        """The document table without the text."""
        return self.metadata_columns.table

    @property
    def texts(self) -> RangedTexts:
        ref = self.manifest.documents

        def build(directory: Path) -> None:
            offsets = np.concatenate([[0], self.metadata_columns["text_bytes"].cumsum()])
            write_arrays(directory, {"offsets": offsets})
            RangedColumn.create_files(directory, self._store, ref, offsets.take)

        def load(directory: Path) -> RangedTexts:
            column = RangedColumn(directory, self.cache, self._store, ref, "markdown")
            return RangedTexts(column, map_array(directory, "offsets"))

        return self.cache.open_entry(ref.sha256, build, load)

    @cached_property
    def documents(self) -> pl.DataFrame:
        """The full stored table. Unlike `document_metadata` and `texts`, it fetches all of the segment's text."""
        markdown = self.texts.read_series(np.arange(self.manifest.document_count))
        return self.document_metadata.with_columns(markdown=markdown).select(DOCUMENTS.names())

    @property
    def chunk_columns(self) -> ColumnTable:
        def build_chunk_table() -> pl.DataFrame:
            document_rows = self.document_metadata.select("content_id", document=pl.int_range(pl.len()))
            chunks = self._store.read_table(self.manifest.chunks)
            return chunks.join(document_rows, on="content_id", maintain_order="left").drop("content_id")

        return self._open_table(f"{self.manifest.id}-chunks", build_chunk_table)

    @property
    def chunks(self) -> pl.DataFrame:
        """The chunks in document order. `document` is the segment row of each chunk's document."""
        return self.chunk_columns.table

    @property
    def chunk_documents(self) -> NDArray[np.int64]:
        return self.chunk_columns["document"]

    def get_chunk_rows(self, documents: RowSet) -> RowSet:
        """Return the chunk rows of the segment rows `documents`."""
        find_first_chunks = self.chunk_documents.searchsorted
        if documents.mask is None:
            return RowSet(*find_first_chunks([documents.start, documents.end]).tolist())
        if len(runs := documents.to_runs()) > len(documents.mask) // 100:
            start, end = find_first_chunks([documents.start, documents.end]).tolist()
            return RowSet(start, end, documents.to_mask(documents.end).take(self.chunk_documents[start:end]))
        # Documents are stored in path order, so a directory consists of a few runs.
        bounds = find_first_chunks(runs.ravel())
        return RowSet(int(bounds[0]), int(bounds[-1]), (np.arange(len(bounds) - 1) % 2 == 0).repeat(np.diff(bounds)))

    def _open_archived_index[T](self, name: str, load: Callable[[Path], T]) -> T:
        ref = self.manifest.indexes[name]

        def build(directory: Path) -> None:
            self._store.download_object(ref, directory / "index.tar")
            archive.extract_archive(directory / "index.tar")

        return self._open_cached_index(ref, build, load)

    def _open_cached_index[T](self, ref: ObjectRef, build: Callable[[Path], object], load: Callable[[Path], T]) -> T:
        try:
            return self.cache.open_entry(ref.sha256, build, load)
        except (RuntimeError, ValueError) as error:  # for example, this tantivy or faiss release cannot read it
            remedy = "run `corpuscle compact --reindex`"
            raise UnavailableError(f"cannot open the index {ref.key} ({summarize_error(error)}); {remedy}") from error

    @property
    def word_index(self) -> WordIndex:
        return self._open_archived_index("words", WordIndex)

    @property
    def passage_index(self) -> PassageIndex:
        return self._open_archived_index("passages", lambda directory: PassageIndex(archive.open_index(directory)))

    @property
    def vector_index(self) -> VectorIndex:
        assert self.manifest.vectors
        ref = self.manifest.vectors.index

        def load(directory: Path) -> VectorIndex:
            from corpuscle.index.vectors import VectorIndex

            return VectorIndex(directory / "index.faiss")

        return self._open_cached_index(
            ref, lambda directory: self._store.download_object(ref, directory / "index.faiss"), load
        )

    @property
    def vectors(self) -> RangedArray:
        """One vector per chunk. Requires `manifest.vectors`."""
        assert self.manifest.vectors
        ref = self.manifest.vectors.table
        vector_dtype = np.dtype((np.float16, (self.dimensions,)))
        return self.cache.open_entry(
            ref.sha256,
            lambda directory: RangedColumn.create_files(
                directory, self._store, ref, lambda rows: rows * vector_dtype.itemsize
            ),
            lambda directory: RangedArray(
                RangedColumn(directory, self.cache, self._store, ref, "vector"), vector_dtype
            ),
        )

    def warm_cache(self) -> None:
        """Download every table and index that a query may need from this segment."""
        self.texts.read_series(np.arange(self.manifest.document_count))
        entries: list[object] = [self.chunk_columns, self.word_index, self.passage_index]
        if self.manifest.vectors:
            entries += [self.vectors[:], self.vector_index]
