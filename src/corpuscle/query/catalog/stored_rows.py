"""Reads a catalog's rows from the stored tables: all of them, or those that differ from another snapshot's."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from corpuscle.access.permissions import Access
from corpuscle.query.catalog.columns import find_insertion_index
from corpuscle.query.catalog.row_mapping import IndexArray, RowMapping
from corpuscle.schemas.snapshot import ObjectRef, Snapshot
from corpuscle.schemas.tables import DOCUMENTS, FILES, compact_strings
from corpuscle.storage.object_store import ObjectStore
from corpuscle.utils.paths import get_descendant_bounds

NO_DOCUMENT = -1

_TEXT_SIZE_SCHEMA = pl.Schema({"content_id": pl.String, "text_bytes": pl.Int64})


class StoredRows:
    """The stored file tables and document metadata of one snapshot, limited by `access`."""

    def __init__(self, store: ObjectStore, snapshot: Snapshot, access: Access) -> None:
        self._store = store
        self._access = access
        self.tables = snapshot.list_file_tables()
        self.segments = [segment.indexes["facts"] for segment in snapshot.segments]
        self._document_starts = np.cumsum([0, *(segment.document_count for segment in snapshot.segments)])

    def read_all_files(self) -> pl.DataFrame:
        """Return every visible file in path order, with its document index."""
        return self._add_document_indexes(self._read_files(self.tables), 0)

    def _read_files(self, tables: Sequence[ObjectRef]) -> pl.DataFrame:
        files = self._store.read_tables(tables, FILES)
        return self.filter_visible_files(files if files["path"].is_sorted() else files.sort("path"))

    def _add_document_indexes(self, files: pl.DataFrame, first_segment: int) -> pl.DataFrame:
        """Add the columns `document` and `text_bytes`, using the segments from `first_segment` on."""
        documents = self._store.read_tables(self.segments[first_segment:], _TEXT_SIZE_SCHEMA)
        documents = documents.with_columns(document=pl.int_range(pl.len()) + int(self._document_starts[first_segment]))
        joined = files.join(documents, on="content_id", how="left", maintain_order="left")
        if joined.height > files.height:  # reparsed content is in two segments; use the later one
            joined = joined.filter(pl.col("document").eq_missing(pl.col("document").max().over("path")))
        return joined.with_columns(pl.col("document").fill_null(NO_DOCUMENT), pl.col("text_bytes").fill_null(0))

    def _mask_visible_paths(self, sorted_paths: pl.Series) -> NDArray[np.bool_]:
        is_visible = np.zeros(len(sorted_paths), np.bool_)
        for root in self._access.roots:
            for bounds in ((root, f"{root}\0"), get_descendant_bounds(root)):
                is_visible[slice(*(find_insertion_index(sorted_paths, bound) for bound in bounds))] = True
        return is_visible

    def filter_visible_files(self, files: pl.DataFrame) -> pl.DataFrame:
        """Drop the hidden rows of `files`, which is in path order, and clear references to hidden containers."""
        if self._access.is_unrestricted:
            return files
        files = compact_strings(files.filter(self._mask_visible_paths(files["path"])))
        containers = pl.concat([files["parent"], files["root"]]).drop_nulls().unique().sort()
        visible_containers = containers.filter(self._mask_visible_paths(containers)).implode()
        return files.with_columns(
            pl.when(pl.col(name).is_in(visible_containers)).then(name) for name in ("parent", "root")
        )

    def read_document_metadata(self, document_indexes: IndexArray, columns: Sequence[str]) -> pl.DataFrame:
        """Return `columns` for each of `document_indexes`, reading only the segments that contain one."""
        is_missing = document_indexes == NO_DOCUMENT
        segment_indexes = self._document_starts.searchsorted(document_indexes, "right") - 1
        is_needed = np.bincount(segment_indexes[~is_missing], minlength=len(self.segments)) > 0
        skipped_counts = np.cumsum([0, *np.where(is_needed, 0, np.diff(self._document_starts))])
        refs = [ref for ref, needed in zip(self.segments, is_needed, strict=True) if needed]
        table = self._store.read_tables(refs, pl.Schema({name: DOCUMENTS[name] for name in columns}))
        rows = pl.Series(document_indexes - skipped_counts[segment_indexes]).scatter(np.flatnonzero(is_missing), None)
        table = table.select(pl.all().gather(rows))
        return compact_strings(table) if table.height < self._document_starts[-1] // 2 else table

    def is_similar_to(self, previous: StoredRows) -> bool:
        """Return whether most documents are in segments that `previous` also has, in the same order."""
        old_segments = set(previous.segments)
        new_segments = set(self.segments)
        shared_count = sum(
            count
            for ref, count in zip(self.segments, np.diff(self._document_starts), strict=True)
            if ref in old_segments
        )
        old_order = [ref for ref in previous.segments if ref in new_segments]
        new_order = [ref for ref in self.segments if ref in old_segments]
        return old_order == new_order and 2 * int(shared_count) > self._document_starts[-1]

    def remap_document_indexes(self, previous: StoredRows, document_indexes: IndexArray) -> IndexArray:
        """Convert indexes of `previous` to this snapshot's. Those of removed segments become `NO_DOCUMENT`."""
        start_by_segment = dict(zip(self.segments, self._document_starts.tolist(), strict=False))
        # NO_DOCUMENT (-1) indexes the extra element.
        new_indexes = np.full(previous._document_starts[-1] + 1, NO_DOCUMENT)
        for ref, start, end in zip(
            previous.segments, previous._document_starts, previous._document_starts[1:], strict=False
        ):
            if ref in start_by_segment:
                new_indexes[start:end] = np.arange(end - start) + start_by_segment[ref]
        return new_indexes.take(document_indexes)

    def compute_changes(self, previous: StoredRows, files: pl.DataFrame) -> tuple[RowMapping, pl.DataFrame]:
        """Return the row mapping from `files`, the catalog of `previous`, and the new or changed rows.

        A row whose document moved to another segment counts as changed.
        """
        shared_tables = set(self.tables) & set(previous.tables)
        old_files, new_files = (
            self._read_files([ref for ref in stored_rows.tables if ref not in shared_tables])
            for stored_rows in (previous, self)
        )
        old_files, new_files = (table.with_columns(digest=table.hash_rows()) for table in (old_files, new_files))
        old_keys = old_files.select("path", "digest")
        removed_paths = old_keys.join(new_files, on=["path", "digest"], how="anti")["path"]
        added_files = new_files.join(old_keys, on=["path", "digest"], how="anti").drop("digest")
        is_removed = np.zeros(files.height, np.bool_)
        is_removed[files["path"].search_sorted(removed_paths).to_numpy()] = True

        added_segments = [index for index, ref in enumerate(self.segments) if ref not in previous.segments]
        added_refs = [self.segments[index] for index in added_segments]
        added_content_ids = self._store.read_tables(added_refs, _TEXT_SIZE_SCHEMA)["content_id"]
        document_indexes = files["document"].to_numpy()
        new_indexes = self.remap_document_indexes(previous, document_indexes)
        has_moved = (document_indexes != NO_DOCUMENT) & (new_indexes == NO_DOCUMENT)
        has_moved |= files["content_id"].is_in(added_content_ids.implode()).fill_null(False).to_numpy()
        rows = compact_strings(
            pl.concat([added_files, files.select(FILES.names()).filter(has_moved & ~is_removed)]).sort("path")
        )
        changed_files = self._add_document_indexes(rows, min(added_segments, default=len(self.segments)))
        # A copy or a rename refers to an older segment.
        if changed_files.filter(pl.col("content_id").is_not_null(), document=NO_DOCUMENT).height:
            changed_files = self._add_document_indexes(rows, 0)
        insertion_rows = files["path"].search_sorted(changed_files["path"]).to_numpy().astype(np.int64)
        return RowMapping.from_changes(is_removed | has_moved, insertion_rows), changed_files
