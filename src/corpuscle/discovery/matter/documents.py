"""Determines which files are documents, and the family, custodian and date of each.

A mailbox or a loose archive is a container, not a document. A workbook's sheets, and the files that a load file's
record references, are parts of one document.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from corpuscle.discovery.matter import load_file_records
from corpuscle.discovery.matter.definition import MatterDefinition, load_matter
from corpuscle.query.catalog.columns import ColumnTable
from corpuscle.query.context import QueryContext
from corpuscle.schemas.status import READABLE, Status
from corpuscle.utils.globs import escape_regex

RowMask = NDArray[np.bool_]  # one value per catalog row
RowIndices = NDArray[np.int64]  # catalog row numbers

MAIL_FORMATS = ("eml", "msg")
CONTAINER_FORMATS = ("mbox", "pst", "zip", "tar", "7z", "gz", "bz2", "xz", "slack", "notion", "dat", "opt")
NO_ROW = -1

_CONTAINER_SUFFIX = r"(?i)(\.(pst|ost|mbox|zip|tar|tgz|7z|gz|bz2|xz))+$"


def select_header(name: str) -> pl.Expr:
    """Select a mail's header `name`, or the corresponding field of a load file's record."""
    return pl.coalesce(pl.col("metadata").str.json_path_match(f'${prefix}["{name}"]') for prefix in (".record", ""))


class MatterDocuments:
    """The documents of a matter. Arrays are indexed by catalog row, so they cover only what the user may see."""

    def __init__(self, context: QueryContext) -> None:
        self.context = context
        self.matter = load_matter(context.store)
        self.cache_key = hashlib.sha256(self.matter.model_dump_json(exclude={"dedupe"}).encode()).hexdigest()[:16]
        self.columns = context.catalog.get_derived_table(
            f"matter-{self.cache_key}", lambda: _build_table(context, self.matter)
        )

    @property
    def table(self) -> pl.DataFrame:
        """`is_document`, `is_listed` (on the hash list), `parent`, `family`, `custodian`, `date` and `family_date`."""
        return self.columns.table

    @property
    def is_document(self) -> RowMask:
        """The mask of all documents."""
        return self.columns["is_document"]

    @property
    def family_rows(self) -> RowIndices:
        """The catalog row of the head of each document's family."""
        return self.columns["family"]

    @cached_property
    def parts(self) -> ColumnTable:
        """One row per part, the document itself included: the document's `row`, and the part's `file` row, `role`
        and `content` (its document index)."""
        return self.context.catalog.get_derived_table(f"matter-parts-{self.cache_key}", self._build_parts)

    def _build_parts(self) -> pl.DataFrame:
        table = self.table.select("owner", file=pl.int_range(pl.len()))
        references = (
            load_file_records.get_referenced_files(self.context).drop_nulls("file").select("row", "file", "role")
        )
        images = references.join(load_file_records.match_image_records(self.context), on="row")
        images = images.select(row="dat_row", file="file", role="role")
        direct_parts = pl.concat([table.select(row="file", file="file", role=pl.lit("self")), references, images])
        sheets = direct_parts.join(table.select(owner="owner", sheet_file="file"), left_on="file", right_on="owner")
        parts = pl.concat([direct_parts, sheets.select("row", file="sheet_file", role=pl.lit("sheet"))])
        parts = parts.filter(self.is_document[parts["row"].to_numpy()]).sort("row", maintain_order=True)
        return parts.with_columns(content=self.context.catalog.files["document"].gather(parts["file"]))

    @cached_property
    def is_unsearchable(self) -> RowMask:
        """The mask of documents that have no text other than a load file's fields."""

        def build_table() -> pl.DataFrame:
            catalog = self.context.catalog
            has_text = catalog.files["status"].is_in(READABLE) & catalog.document_metadata["format"].ne_missing(
                "record"
            )
            return pl.DataFrame({"unsearchable": self.is_document & ~self.find_owners(has_text.to_numpy())})

        return self.context.catalog.get_derived_table(f"matter-unsearchable-{self.cache_key}", build_table)[
            "unsearchable"
        ]

    def build_mask(self, rows: RowIndices) -> RowMask:
        """Return a mask that is true at `rows`."""
        mask = np.zeros(len(self.is_document), np.bool_)
        mask[rows] = True
        return mask

    def find_owners(self, file_mask: RowMask) -> RowMask:
        """Return the documents that are, or have as a part, a file in `file_mask`."""
        return self.build_mask(self.parts["row"][file_mask[self.parts["file"]]])

    def expand_to_families(self, mask: RowMask) -> RowMask:
        """Return the documents of `mask` together with the other members of their families."""
        return self.build_mask(self.family_rows[mask])[self.family_rows] & self.is_document

    def iter_parts(self, catalog_row: int) -> Iterator[tuple[str, int]]:
        """Yield the role and the catalog row of each part of the document at `catalog_row`."""
        indices = range(*self.parts["row"].searchsorted([catalog_row, catalog_row + 1]))
        return ((self.parts.series["role"].item(index), int(self.parts["file"][index])) for index in indices)

    def read_text(self, catalog_row: int) -> str:
        """Return a document's text. For a load file's record, prefer the text file, then the native, then images."""
        catalog = self.context.catalog
        parts = [(role, int(catalog.document_indexes[file_row])) for role, file_row in self.iter_parts(catalog_row)]
        is_record = len(parts) > 1 and catalog.document_metadata["format"].item(catalog_row) == "record"
        role_groups: Sequence[str] = ("text", "native sheet", "image", "self") if is_record else ("self sheet",)
        for roles in role_groups:
            texts = [self.context.read_document_text(index) for role, index in parts if role in roles and index >= 0]
            if any(texts):
                return "\n\n".join(texts)
        return ""

    def sort_by_family(self, mask: RowMask) -> RowIndices:
        """Return the rows of `mask` grouped by family, with each attachment after its parent."""
        rows = np.flatnonzero(mask)
        ancestors = rows
        levels = [rows]
        while True:
            ancestors = np.where(ancestors >= 0, self.columns["parent"][ancestors], NO_ROW)
            if not (ancestors >= 0).any():
                break
            levels.insert(0, ancestors)
        root_paths = pl.select(pl.concat_list(map(pl.Series, levels)).list.filter(pl.element() >= 0)).to_series()
        return rows.take(root_paths.arg_sort().to_numpy())


def _build_table(context: QueryContext, matter: MatterDefinition) -> pl.DataFrame:
    files = context.catalog.files
    formats = context.catalog.document_metadata["format"].fill_null("")
    status = files["status"]
    rows = np.arange(files.height)
    row_by_path = files.select(parent="path", number=pl.int_range(pl.len()))
    containers = files.select("parent").join(row_by_path, on="parent", how="left", maintain_order="left")
    container_rows = containers["number"].fill_null(NO_ROW).to_numpy()
    is_container = formats.is_in(CONTAINER_FORMATS).to_numpy() & (
        np.isin(rows, container_rows) | (status == "empty").to_numpy()
    )
    is_sheet = (formats == "sheet").to_numpy() & (container_rows >= 0)
    is_record = (formats == "record").to_numpy()
    is_listed = _match_hash_list(context, matter)

    references = load_file_records.get_referenced_files(context).drop_nulls("file")
    member_parents = np.full(files.height, NO_ROW)  # the document to which each file's members belong
    parents = np.full(files.height, NO_ROW)
    owners = np.full(files.height, NO_ROW)
    member_parents[references["file"].to_numpy()[::-1]] = references["row"].to_numpy()[::-1]
    is_referenced = member_parents >= 0
    is_dropped = (status == Status.EXCLUDED.value).to_numpy().copy()
    native_content_ids = files["content_id"].gather(references.filter(role="native")["file"])
    is_native_copy = files["content_id"].is_in(native_content_ids.implode()).fill_null(False).to_numpy()
    links = _find_external_parents(context, matter)
    is_listed[np.concatenate([links["row"], links["parent"]])] = False

    # Breadth-first over containment: `level` has the rows at one depth.
    is_document = np.zeros(files.height, np.bool_)
    level = np.flatnonzero(container_rows < 0)
    while len(level):
        level_containers = container_rows[level]
        is_member = level_containers >= 0
        level_parents = np.where(is_member, member_parents[level_containers], NO_ROW)
        has_parent = level_parents >= 0
        is_loose_listed = is_listed[level] & ~has_parent & ~is_referenced[level]
        is_listed[level] = is_loose_listed | (is_member & is_listed[level_containers])
        # In a received production, a mail's attachments have their own records.
        has_separate_record = is_native_copy[level] & has_parent & is_record[level_parents]
        is_dropped[level] |= is_listed[level] | has_separate_record | (is_member & is_dropped[level_containers])
        is_part = (is_sheet[level] | is_record[level]) & has_parent & ~is_referenced[level]
        is_loose_container = is_container[level] & ~has_parent
        is_document[level] = ~(is_dropped[level] | is_part | is_referenced[level] | is_loose_container)
        owners[level] = np.where(is_part & ~is_dropped[level], level_containers, NO_ROW)
        parents[level] = np.where(is_document[level], level_parents, NO_ROW)
        inherited_parents = np.where(is_referenced[level], member_parents[level], level_parents)
        member_parents[level] = np.where(is_document[level], level, inherited_parents)
        level = np.flatnonzero(np.isin(container_rows, level))
    is_document[load_file_records.match_image_records(context)["row"].to_numpy()] = False

    links = links.filter(is_document[links["row"].to_numpy()] & is_document[links["parent"].to_numpy()])
    parents[links["row"].to_numpy()] = links["parent"].to_numpy()
    parents[~is_document[parents]] = NO_ROW
    family_rows = _find_family_heads(parents)
    dates = _compute_dates(context, matter)
    table = pl.DataFrame(
        {"is_document": is_document, "is_listed": is_listed, "owner": owners, "parent": parents, "family": family_rows}
    )
    return table.with_columns(
        custodian=_assign_custodians(context, matter).gather(family_rows),
        date=dates,
        family_date=dates.gather(family_rows),
    )


def _match_hash_list(context: QueryContext, matter: MatterDefinition) -> RowMask:
    if not matter.hashes:
        return np.zeros(len(context.catalog.paths), np.bool_)
    hashes = context.store.read_table(matter.hashes)["hash"].implode()
    md5_hashes = load_file_records.get_document_column(context, "md5")
    is_listed = md5_hashes.is_in(hashes) | context.catalog.files["content_id"].is_in(hashes)
    return is_listed.fill_null(False).to_numpy().copy()


def _find_external_parents(context: QueryContext, matter: MatterDefinition) -> pl.DataFrame:
    """Return the `row` and `parent` of each attachment that is stored outside its parent."""
    links = load_file_records.find_record_parents(context)
    if not matter.families:
        return links
    rows = context.catalog.files.select("file_id", row=pl.int_range(pl.len()))
    mapped_links = context.store.read_table(matter.families).join(rows, on="file_id")
    mapped_links = mapped_links.join(rows.select(parent_id="file_id", parent="row"), on="parent_id")
    return pl.concat([links, mapped_links.select("row", "parent")])


def _find_family_heads(parents: RowIndices) -> RowIndices:
    """Return each row's root, by pointer jumping.

    A load file or a mapping can create a cycle, which is broken at its lowest row by modifying `parents`.
    """
    rows = np.arange(len(parents))
    while True:
        heads = np.where(parents < 0, rows, parents)
        min_rows = rows
        for _ in range(len(rows).bit_length()):
            if (parents[heads] < 0).all():
                break
            min_rows = np.minimum(min_rows, min_rows[heads])
            heads = heads[heads]
        cycle_rows = heads[parents[heads] >= 0]
        if not len(cycle_rows):
            return heads
        parents[min_rows[cycle_rows]] = NO_ROW


def _compute_dates(context: QueryContext, matter: MatterDefinition) -> pl.Series:
    """Return each row's date. An undated mail gets null, because its file's mtime is only the collection time."""
    metadata = context.catalog.document_metadata
    records = load_file_records.get_records(context)
    is_dated_by_file = ~metadata["format"].is_in([*MAIL_FORMATS, "record"]).fill_null(False)
    file_dates = pl.when(is_dated_by_file).then(context.catalog.files["modified"])
    dates = pl.select(pl.coalesce(metadata["created"], file_dates))
    naive_rows = records.filter(~pl.col("date").str.contains(r"\+"))["row"]  # the load file has no time zone
    naive_dates = metadata["created"].gather(naive_rows).dt.replace_time_zone(None)
    local_dates = naive_dates.dt.replace_time_zone(matter.timezone, ambiguous="earliest", non_existent="null")
    return dates.to_series().scatter(naive_rows, local_dates.dt.convert_time_zone("UTC"))


def _assign_custodians(context: QueryContext, matter: MatterDefinition) -> pl.Series:
    """Return each row's custodian: from the longest mapped prefix, else a load file, else `custodian_level`."""
    paths = context.catalog.paths
    records = load_file_records.get_records(context)
    mounts = "|".join(
        escape_regex(mount.rstrip("/")) for mount in sorted(context.catalog.mounts, key=len, reverse=True)
    )
    if matter.custodian_level:
        names = paths.str.extract(f"^(?:{mounts})/(?:[^/]+/){{{matter.custodian_level - 1}}}([^/]+)/")
    else:
        names = paths.str.extract(f"^({mounts})/").str.extract("([^/]+)$")
    names = names.str.replace(_CONTAINER_SUFFIX, "").scatter(records["row"], records["custodian"])
    if not matter.custodians:
        return names
    mapping = context.store.read_table(matter.custodians)
    candidates = [names]
    for depth in mapping["path"].str.count_matches("/").unique().sort():
        prefixes = paths.str.extract(f"^((?:/[^/]+){{{depth}}})")
        candidates.insert(0, prefixes.replace_strict(mapping["path"], mapping["custodian"], default=None))
    return pl.select(pl.coalesce(candidates)).to_series()
