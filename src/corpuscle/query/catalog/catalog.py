"""The paths of one snapshot that one user can see, with the document at each: sorted, and mapped from the cache."""

import difflib
import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from corpuscle.access.permissions import OPERATOR, Access
from corpuscle.query.catalog.columns import ColumnTable, find_insertion_index
from corpuscle.query.catalog.derived_tables import declare_derived_table, declare_row_table
from corpuscle.query.catalog.incremental_tables import CatalogDelta, IncrementalTableBuilder
from corpuscle.query.catalog.stored_rows import StoredRows
from corpuscle.query.patterns import list_unicode_variants
from corpuscle.schemas.errors import NotFoundError
from corpuscle.schemas.snapshot import Snapshot
from corpuscle.schemas.status import READABLE
from corpuscle.storage import snapshots
from corpuscle.storage.disk_cache import DiskCache, write_table
from corpuscle.storage.object_store import ObjectStore
from corpuscle.utils.concurrency import select_in_parallel
from corpuscle.utils.paths import get_base_name, get_descendant_bounds, get_parent_path, normalize_path

_MAX_COMPARED_NAMES = 2000


def select_directory(name: pl.Expr) -> pl.Expr:
    """Build an expression for the parent directory of the `path` column, given its base `name`."""
    return pl.col("path").str.strip_suffix("/" + name).replace("", "/")


NAME = pl.col("path").str.split("/").list.last()
DIRECTORY = select_directory(NAME)
EXTENSION = pl.col("path").str.extract(r"[^/]\.([^./]+)$").str.to_lowercase()
DEPTH = pl.col("path").str.count_matches("/", literal=True).cast(pl.Int16)


def hash_strings(texts: Sequence[str]) -> str:
    """Return a short hash of `texts`, for use in cache keys."""
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:32]


def list_path_and_ancestors(path: str) -> list[str]:
    """Return `path` and each of its ancestors, ending with the root."""
    return [path] if path == "/" else [path, *list_path_and_ancestors(get_parent_path(path))]


@declare_row_table(name="names")
def _get_name_table(catalog: Catalog) -> pl.DataFrame:
    names = select_in_parallel(catalog.files, name=NAME, extension=EXTENSION.fill_null(""), depth=DEPTH)
    return names.with_columns(length=pl.col("name").str.len_chars())


@declare_row_table(name="facts")
def _get_metadata_table(catalog: Catalog) -> pl.DataFrame:
    return catalog.stored_rows.read_document_metadata(
        catalog.document_indexes, ("format", "title", "author", "created", "metadata")
    )


@declare_derived_table(name="unreadable")
def _get_unreadable_table(catalog: Catalog) -> pl.DataFrame:
    return catalog.files.select(row=pl.arg_where(~pl.col("status").is_in(READABLE)).cast(pl.Int64))


@declare_derived_table(name="by_document")
def _get_document_lookup(catalog: Catalog) -> pl.DataFrame:
    rows = catalog.document_indexes.argsort(kind="stable")  # fast, because documents are stored nearly in path order
    return pl.DataFrame({"document": catalog.document_indexes[rows], "row": rows})


class CatalogSubset(NamedTuple):
    id: str  # replaces the catalog's id in cache keys
    rows: ColumnTable


class Catalog:
    """The visible files of one snapshot, with one row per path.

    `files` has the stored columns and `document`, the index of the file's document counted across all segments.
    """

    def __init__(
        self,
        store: ObjectStore,
        cache: DiskCache,
        snapshot: Snapshot,
        access: Access = OPERATOR,
        *,
        incremental: bool = True,
        subset: CatalogSubset | None = None,
    ) -> None:
        """`incremental` allows computing tables from another snapshot's. `subset` replaces the stored rows."""
        self._store = store
        self._cache = cache
        self._snapshot = snapshot
        self._access = access
        self.snapshot_number = snapshot.number
        self.mounts = [mount for mount in snapshot.sources if access.get_roots_within(mount)]
        self.explicit_directories = {
            ancestor for directory in access.folders for ancestor in list_path_and_ancestors(directory)
        }
        self.stored_rows = StoredRows(store, snapshot, access)
        self._subset = subset
        object_hashes = [ref.sha256 for ref in (*self.stored_rows.tables, *self.stored_rows.segments)]
        self.id = subset.id if subset else hash_strings([*object_hashes, *access.roots])
        self.table_builder = IncrementalTableBuilder(self, cache, f"anchors-{access.key}", incremental=incremental)

    def open_anchor(self, number: int) -> Catalog:
        """Open the same user's catalog of another snapshot as an anchor, which depends on no further anchor."""
        return Catalog(
            self._store, self._cache, snapshots.load_snapshot(self._store, number), self._access, incremental=False
        )

    def create_subset(self, id: str, rows: ColumnTable) -> Catalog:
        """Return a catalog of only `rows`, which uses `id` in its cache keys."""
        subset = CatalogSubset(id, rows)
        return Catalog(self._store, self._cache, self._snapshot, self._access, incremental=False, subset=subset)

    def get_derived_table(self, name: str, build: Callable[[], pl.DataFrame]) -> ColumnTable:
        """Return the table `name` of this catalog. `build` runs only if this machine has not cached it."""
        return self._cache.open_entry(
            f"{self.id}-{name}", lambda directory: write_table(directory, build()), ColumnTable.from_directory
        )

    @cached_property
    def columns(self) -> ColumnTable:
        if self._subset:
            return self._subset.rows
        return self.table_builder.get_file_table(Catalog._read_files, Catalog._update_files)

    def _read_files(self) -> pl.DataFrame:
        if self._access.is_unrestricted:
            return self.stored_rows.read_all_files()
        return self.stored_rows.filter_visible_files(Catalog(self._store, self._cache, self._snapshot).files)

    def _update_files(self, delta: CatalogDelta[Catalog], anchor_files: pl.DataFrame) -> pl.DataFrame:
        document_indexes = self.stored_rows.remap_document_indexes(
            delta.anchor.stored_rows, delta.anchor.document_indexes
        )
        return delta.splice_tables(anchor_files.with_columns(document=pl.Series(document_indexes)), delta.changed.files)

    @property
    def files(self) -> pl.DataFrame:
        return self.columns.table

    @property
    def paths(self) -> pl.Series:
        return self.columns.series["path"]

    @property
    def document_indexes(self) -> NDArray[np.int64]:
        return self.columns["document"]

    @property
    def names(self) -> ColumnTable:
        """For each row of `files`: `name`, the name's `length`, `extension`, and the path's `depth`."""
        return _get_name_table(self)

    @property
    def document_metadata(self) -> pl.DataFrame:
        """For each row of `files`: the format, title, author, creation time and metadata of its document."""
        return _get_metadata_table(self).table

    @property
    def unreadable_rows(self) -> NDArray[np.int64]:
        return _get_unreadable_table(self)["row"]

    def _find_insertion_row(self, path: str) -> int:
        return find_insertion_index(self.paths, path)

    def find_row(self, path: str) -> int | None:
        """Return the row of the file at `path`, or None if there is no such file."""
        row = self._find_insertion_row(path)
        return row if row < len(self.paths) and self.paths.item(row) == path else None

    def find_rows_below(self, directory: str) -> range:
        """Return the rows of all files below `directory`, at any depth."""
        return range(*map(self._find_insertion_row, get_descendant_bounds(directory)))

    def find_rows_with_prefix(self, prefix: str) -> range:
        """Return the rows whose path starts with `prefix`."""
        return range(self._find_insertion_row(prefix), self._find_insertion_row(prefix + "\U0010ffff"))

    def find_document_rows(self, document_index: int) -> NDArray[np.int64]:
        """Return the rows of all files whose content is the document `document_index`."""
        table = _get_document_lookup(self)
        return table["row"][table.find_value_range("document", document_index)]

    def has_path(self, path: str) -> bool:
        """Return whether `path` is a visible file or directory."""
        return (
            path == "/"
            or path in self.explicit_directories
            or self.find_row(path) is not None
            or bool(self.find_rows_below(path))
        )

    def _list_entry_names(self, directory: str, start_name: str) -> Sequence[str]:
        """Return up to `_MAX_COMPARED_NAMES` names of direct children of `directory`, from `start_name` on."""
        prefix = get_descendant_bounds(directory)[0]
        end = self.find_rows_below(directory).stop
        names = list[str]()
        row = self._find_insertion_row(prefix + start_name)
        while row < end and len(names) < _MAX_COMPARED_NAMES:
            name, is_directory, _ = self.paths.item(row).removeprefix(prefix).partition("/")
            names.append(name)
            row = self._find_insertion_row(get_descendant_bounds(prefix + name)[1]) if is_directory else row + 1
        return names

    def resolve_path(self, raw_path: str) -> str:
        """Return the stored form of the file or directory path `raw_path`.

        Raises `NotFoundError`, which suggests the most similar path, if it does not exist.
        """
        path = missing_path = normalize_path(raw_path)
        if stored_path := next(filter(self.has_path, list_unicode_variants(path)), None):
            return stored_path
        while not self.has_path(get_parent_path(missing_path)):
            missing_path = get_parent_path(missing_path)
        directory = get_parent_path(missing_path)
        name = get_base_name(missing_path)
        names = self._list_entry_names(directory, "")
        if len(names) == _MAX_COMPARED_NAMES:
            names = self._list_entry_names(directory, name[: len(name) // 2])
        path_by_name = {entry.lower(): get_descendant_bounds(directory)[0] + entry for entry in names}
        similar_names = difflib.get_close_matches(name.lower()[:300], path_by_name, n=1)
        remedy = (
            f"did you mean {path_by_name[similar_names[0]]}?"
            if similar_names
            else f"`ls {directory}` shows what is there"
        )
        raise NotFoundError(f"no such path: {path}; {remedy}")
