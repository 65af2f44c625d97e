"""One pinned snapshot as one user sees it. Every tool reads the corpus only through a `QueryContext`."""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, Unpack

import numpy as np
import polars as pl
from numpy.typing import NDArray

from corpuscle.access.permissions import OPERATOR, Access
from corpuscle.index.row_sets import RowSet
from corpuscle.query.catalog.catalog import Catalog
from corpuscle.query.catalog.stored_rows import NO_DOCUMENT
from corpuscle.query.metadata.filters import apply_filters
from corpuscle.query.segments.document import LONG_TEXT_CACHE_SIZE, LONG_TEXT_CHARS, StoredDocument
from corpuscle.query.segments.reader import SegmentReader
from corpuscle.query.segments.shards import LocalShardExecutor, SegmentPart, ShardExecutor
from corpuscle.query.tools.arguments import Filters
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.results import Result
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import Snapshot
from corpuscle.storage.disk_cache import get_shared_cache
from corpuscle.storage.object_store import ObjectStore
from corpuscle.storage.ranged_columns import RangedTexts

_logger = logging.getLogger(__name__)

_SELECTION_CACHE_SIZE = 32
_FILE_FIELDS = ("path", "status", "reason", "content_id")
_DOCUMENT_FIELDS = ("title", "author", "created")
_read_long_text = lru_cache(maxsize=LONG_TEXT_CACHE_SIZE)(RangedTexts.__getitem__)


class QueryContext:
    """The catalog and the segments of one snapshot, limited to the paths that `access` allows."""

    def __init__(
        self,
        store: ObjectStore,
        settings: Settings,
        snapshot: Snapshot,
        access: Access = OPERATOR,
        *,
        shards: ShardExecutor | None = None,
    ) -> None:
        self.access = access
        self.store = store
        self.uri = store.uri
        self.settings = settings
        self.snapshot = snapshot
        self.cache = get_shared_cache(settings.cache_directory, store.uri, snapshot.purges, settings.cache_size)
        self.segments = [
            SegmentReader(store, self.cache, segment, snapshot.embedder.dimensions) for segment in snapshot.segments
        ]
        self.shards: ShardExecutor = shards or LocalShardExecutor()
        # The index of each segment's first document, followed by the total document count.
        self.document_starts = [0, *accumulate(segment.document_count for segment in snapshot.segments)]
        self.cache.check_loaded_entries()
        self._open_catalog()

    def _open_catalog(self) -> None:
        generation = self.cache.generation
        self.catalog = Catalog(self.store, self.cache, self.snapshot, self.access)
        self._selections = lru_cache(maxsize=_SELECTION_CACHE_SIZE)(self._build_selection)
        vars(self).pop("all_files", None)
        self._cache_generation = generation

    def drop_stale_tables(self) -> None:
        """Reopen the catalog if a cache file that this process has mapped was changed or removed."""
        self.cache.check_loaded_entries()
        if self._cache_generation != self.cache.generation:
            _logger.info("a mapped cache file changed; reopening the catalog of snapshot %d", self.snapshot.number)
            self._open_catalog()

    def record_audit_event(self, action: str, arguments: Mapping[str, Any], result: Result) -> None:
        """Record a tool call. This does nothing here; `AuditedView` overrides it."""

    @cached_property
    def all_files(self) -> FileSelection:
        return FileSelection(self, RowSet(0, len(self.catalog.paths)))

    def select_files(self, folder: str = "/", **filters: Unpack[Filters]) -> FileSelection:
        """Select the files at or below `folder` that pass `filters`."""
        filter_items = [(name, tuple(value) if isinstance(value, list) else value) for name, value in filters.items()]
        return self._selections(folder, *sorted(entry for entry in filter_items if entry[1] not in (None, ())))

    def _build_selection(self, directory: str, *filters: tuple[str, Any]) -> FileSelection:
        directory = self.catalog.resolve_path(directory)
        descendant_rows = self.catalog.find_rows_below(directory)
        rows = RowSet(descendant_rows.start, descendant_rows.stop)
        # The path is a file, which may also be a container.
        if (catalog_row := self.catalog.find_row(directory)) is not None:
            rows = RowSet.from_indexes(np.append(catalog_row, rows.to_indexes()))
        if filters:
            return FileSelection(
                self, *apply_filters(self.catalog, directory, rows, dict(filters), self.settings.path_patterns)
            )
        return self.all_files if rows.size == len(self.catalog.paths) else FileSelection(self, rows)

    def locate_document(self, document_index: int) -> tuple[SegmentReader, int]:
        """Return the segment that contains a document, and the document's row in that segment."""
        segment_index = bisect_right(self.document_starts, document_index) - 1
        return self.segments[segment_index], document_index - self.document_starts[segment_index]

    def read_document_text(self, document_index: int) -> str:
        """Return the Markdown of a document. Long texts are cached."""
        segment, segment_row = self.locate_document(document_index)
        texts = segment.texts
        text_bytes = texts.offsets[segment_row + 1] - texts.offsets[segment_row]
        return texts[segment_row] if text_bytes < LONG_TEXT_CHARS else _read_long_text(texts, segment_row)

    def read_document_at(self, catalog_row: int) -> StoredDocument:
        """Return the text and metadata of the file at `catalog_row`."""
        catalog_row = int(catalog_row)
        file_columns = self.catalog.columns.series
        file_fields = {name: file_columns[name].item(catalog_row) for name in _FILE_FIELDS}
        document_index = int(self.catalog.document_indexes[catalog_row])
        if document_index == NO_DOCUMENT:
            return StoredDocument(**file_fields)
        segment, segment_row = self.locate_document(document_index)
        metadata_columns = segment.metadata_columns.series
        document_fields = {name: metadata_columns[name].item(segment_row) for name in _DOCUMENT_FIELDS}
        return StoredDocument(
            **file_fields,
            markdown=self.read_document_text(document_index),
            page_starts=metadata_columns["page_starts"].item(segment_row).to_list(),
            **document_fields,
        )

    def read_document(self, path: str) -> StoredDocument:
        """Return the text and metadata of the file at `path`."""
        path = self.catalog.resolve_path(path)
        if (catalog_row := self.catalog.find_row(path)) is None:
            raise BadRequestError(f"{path} is a folder; use ls or preview on it")
        return self.read_document_at(catalog_row)

    def group_by_segment(self, document_indexes: NDArray[np.int64]) -> list[SegmentPart]:
        """Group `document_indexes` by segment. They may be unordered and contain duplicates."""
        starts = self.document_starts
        is_selected = np.zeros(starts[-1] + 1, np.bool_)  # NO_DOCUMENT (-1) indexes the extra element
        is_selected[document_indexes] = True
        row_sets = (RowSet.from_mask(is_selected[start:end]) for start, end in pairwise(starts))
        return [SegmentPart(*entry) for entry in zip(self.segments, starts, row_sets, strict=False) if entry[2].end]


class FileSelection:
    """A subset of a context's files and their documents. Its cost depends on its own size, not the corpus's."""

    def __init__(self, context: QueryContext, row_set: RowSet, notes: Sequence[str] = ()) -> None:
        self.context = context
        self.row_set = row_set  # catalog rows
        self.notes = list(notes)  # explains an empty selection

    @cached_property
    def rows(self) -> NDArray[np.int64]:
        return self.row_set.to_indexes()

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        """One element per catalog row, set if the file is selected."""
        return self.row_set.to_mask(len(self.context.catalog.paths))

    def filter_table(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return the selected rows of `table`, which has one row per catalog row."""
        rows = table[self.row_set.start : self.row_set.end]
        return rows if self.row_set.mask is None else rows.filter(self.row_set.mask)

    @property
    def files(self) -> pl.DataFrame:
        return self.filter_table(self.context.catalog.files)

    @cached_property
    def unreadable_count(self) -> int:
        return int(np.count_nonzero(self.row_set.contains_rows(self.context.catalog.unreadable_rows)))

    @cached_property
    def text_bytes(self) -> int:
        return int(self.row_set.select_values(self.context.catalog.columns["text_bytes"]).sum())

    @cached_property
    def parts(self) -> list[SegmentPart]:
        """The selected documents of each segment that has any."""
        return self.context.group_by_segment(self.row_set.select_values(self.context.catalog.document_indexes))

    def iter_document_masks(self) -> Iterator[tuple[int, SegmentReader, NDArray[np.bool_]]]:
        """Yield each part's document offset, its segment, and a mask over all of the segment's documents."""
        return (
            (part.document_offset, part.segment, part.documents.to_mask(part.segment.manifest.document_count))
            for part in self.parts
        )

    @cached_property
    def chunk_masks(self) -> list[tuple[int, SegmentReader, NDArray[np.bool_]]]:
        """The same as `iter_document_masks`, with masks over chunks."""
        parts_with_chunks = (part for part in self.parts if part.chunks.size)
        return [
            (part.document_offset, part.segment, part.chunks.to_mask(part.segment.manifest.chunk_count))
            for part in parts_with_chunks
        ]

    def find_document_rows(self, document_index: int) -> Sequence[int]:
        """Return the selected catalog rows of a document. Copies outside the selection are not revealed."""
        start, end, mask = self.row_set
        rows = self.context.catalog.find_document_rows(document_index).tolist()
        return [row for row in rows if start <= row < end and (mask is None or mask[row - start])]

    def restrict_to_documents(self, document_indexes: Sequence[int]) -> FileSelection:
        """Select the files of this selection whose document is in the short list `document_indexes`."""
        rows = sorted({row for document_index in document_indexes for row in self.find_document_rows(document_index)})
        return FileSelection(self.context, RowSet.from_indexes(np.array(rows, np.int64)))
