"""Finds the documents of earlier volumes that the privilege rules would now withhold."""

import logging
from dataclasses import dataclass

import numpy as np
import polars as pl

from corpuscle.discovery.matter.documents import MatterDocuments
from corpuscle.discovery.privilege import screening
from corpuscle.discovery.production.numbering import IDENTITY_COLUMNS, BatesRegistry, get_identities
from corpuscle.discovery.results import ClawbackItem
from corpuscle.discovery.tags import history
from corpuscle.query.catalog.catalog import hash_strings
from corpuscle.query.catalog.columns import ColumnTable
from corpuscle.query.catalog.stored_rows import NO_DOCUMENT
from corpuscle.query.context import QueryContext
from corpuscle.schemas.status import Status
from corpuscle.schemas.tables import FILES
from corpuscle.storage import snapshots
from corpuscle.utils.formatting import format_count

_logger = logging.getLogger(__name__)

# Sorts after every real path, so appending rows below it changes no existing row number.
_RESTORED_ROOT = "/\U0010ffff\U0010ffff"
_MAX_NUMBERS_IN_NOTE = 100


@dataclass(frozen=True)
class Clawback:
    """The produced documents to retrieve.

    Attributes:
        documents: The matter, plus a row for each produced document that has since been deleted or edited.
        table: One row per Bates number: its registry entry, its `row` in `documents`, `path` (null if the file was
            deleted), `withheld`, `cause` and `basis`.
        unchecked_numbers: Bates numbers that could be compared only by hash, because their text is no longer stored.
    """

    documents: MatterDocuments
    table: pl.DataFrame
    unchecked_numbers: list[str]

    def list_items(self) -> list[ClawbackItem]:
        """Return one item per Bates number, in production order."""
        return [ClawbackItem(**row) for row in self.table.select(list(ClawbackItem.model_fields)).iter_rows(named=True)]

    def build_notes(self) -> list[str]:
        """Return the notes for a command's report."""
        notes = []
        if self.unchecked_numbers:
            numbers = _format_numbers(self.unchecked_numbers, max_count=len(self.unchecked_numbers))
            notes.append(f"Already produced, but no longer stored in full, so check the volume: {numbers}.")
        if self.table.height:
            numbers = _format_numbers(self.table["bates"].to_list(), _MAX_NUMBERS_IN_NOTE)
            notes.append(f"Already produced, and to be clawed back: {numbers}.")
        return notes


def _format_numbers(numbers: list[str], max_count: int) -> str:
    remainder = f" and {len(numbers) - max_count:,} more" if len(numbers) > max_count else ""
    return f"{format_count(len(numbers), 'document')} ({', '.join(numbers[:max_count])}{remainder})"


def open_latest_context(context: QueryContext) -> QueryContext:
    """Return the same user's context on the latest snapshot, because a volume may postdate `context`'s snapshot."""
    latest = snapshots.load_snapshot(context.store)
    if latest.number == context.snapshot.number:
        return context
    return QueryContext(context.store, context.settings, latest, context.access)


def find_clawback(documents: MatterDocuments, decisions: pl.DataFrame) -> Clawback | None:
    """Apply the privilege rules to every finished volume. Return None if there is no volume or no privilege tag.

    For a user who cannot see the whole matter, only the tags and documents that are visible to that user count.
    """
    context = documents.context
    produced = BatesRegistry(context.store).list_produced_documents()
    produced = produced.filter(pl.col("form") != "placeholder").with_row_index("order")
    if not context.access.is_unrestricted:
        decisions = decisions.join(history.locate_entries(context, decisions), on=IDENTITY_COLUMNS, how="semi")
    privileged = history.filter_by_tag(decisions, history.is_privilege)
    if produced.is_empty() or privileged.is_empty():
        return None
    _logger.info("checking %d produced documents for clawback", produced.height)
    live_row_count = len(documents.is_document)
    produced = _locate_rows(documents, produced, privileged)
    if context.access.is_unrestricted and produced["row"].has_nulls():
        documents, produced = _restore_documents(context, produced)
    produced = produced.drop_nulls("row")

    catalog = documents.context.catalog
    earlier_contents = produced.filter("is_earlier_version")["content_id"].implode()
    has_earlier_content = catalog.files["content_id"].is_in(earlier_contents).fill_null(False).to_numpy()
    is_restored = np.arange(len(documents.is_document)) >= live_row_count
    is_earlier_version = has_earlier_content & documents.is_document & is_restored
    family_mask = documents.expand_to_families(documents.build_mask(produced["row"].to_numpy()))
    result = screening.screen_families(documents, decisions, family_mask, is_earlier_version)

    row = pl.col("row")
    is_in_full = row.is_in(list(result.document_causes))
    is_withheld = is_in_full | (row.is_in(list(result.native_causes)) & (pl.col("form") == "native"))
    # The native and the text of a load file's record are separate files, which the Bates registry does not identify.
    is_incomplete = (catalog.files["document"] == NO_DOCUMENT) | catalog.document_metadata["format"].eq_missing(
        "record"
    )
    is_unchecked = pl.lit(is_incomplete).gather(row) & (row >= live_row_count) & (pl.col("content_id") != "")
    table = produced.filter(is_withheld).with_columns(
        path=pl.when(row < live_row_count).then(pl.lit(catalog.paths).gather(row)),
        withheld=pl.when(is_in_full).then(pl.lit(screening.IN_FULL)).otherwise(pl.lit(screening.NATIVE_ONLY)),
        cause=row.replace_strict(result.document_causes | result.native_causes, default=None, return_dtype=pl.String),
        basis=row.replace_strict(result.bases, default=None, return_dtype=pl.String),
    )
    return Clawback(documents, table, produced.filter(is_unchecked, ~is_withheld)["bates"].to_list())


def _locate_rows(documents: MatterDocuments, produced: pl.DataFrame, privileged: pl.DataFrame) -> pl.DataFrame:
    """Add `is_earlier_version`, and the `row` of the same file or else of a copy; null if the matter has neither."""
    live = get_identities(documents.context).filter(documents.is_document)
    copies = live.filter(~pl.col("content_id").is_in(["", screening.EMPTY_CONTENT_ID]))
    copies = copies.unique("content_id", keep="first")
    located = produced.join(live.unique(IDENTITY_COLUMNS, keep="first"), on=IDENTITY_COLUMNS, how="left")
    located = located.join(copies.select("content_id", copy_row="row"), on="content_id", how="left").sort("order")
    tagged = history.filter_editable(privileged)
    is_earlier_version = (
        pl.col("row").is_null()
        & pl.col("file_id").is_in(tagged["file_id"].implode())
        & ~pl.col("content_id").is_in(tagged["content_id"].implode())
    )
    return located.with_columns(
        is_earlier_version=is_earlier_version,
        row=pl.coalesce("row", pl.when(~is_earlier_version).then("copy_row")),
    )


def _restore_documents(context: QueryContext, produced: pl.DataFrame) -> tuple[MatterDocuments, pl.DataFrame]:
    """Append the contents that have no `row` to a private copy of the catalog, with their members, and fill `row`.

    They are children of one empty document, because a loose archive or a hash-listed file would not be a document.
    """
    columns = [
        segment.document_metadata.select("content_id", "status", "reason", "members") for segment in context.segments
    ]
    stored = pl.concat(columns).with_row_index("document").unique("content_id", keep="last")
    path = pl.format(f"{_RESTORED_ROOT}/{{}}", pl.col("content_id").replace("", "none"))
    level = produced.filter(pl.col("row").is_null()).select(pl.col("content_id").replace("", None), path=path).unique()
    level = level.with_columns(parent=pl.lit(_RESTORED_ROOT), root="path")
    restored = level.clear()
    while level.height:
        restored = restored.vstack(level)
        members = level.join(stored, on="content_id").explode("members")
        level = members.select(pl.col("members").struct.field("content_id"), "path", parent="path", root="root")
        # One row per distinct content below each root, which bounds an archive that repeats itself.
        level = level.drop_nulls().sort("parent").unique(["root", "content_id"], keep="first")
        level = level.join(restored, on=["root", "content_id"], how="anti")
        level = level.with_columns(path=pl.format("{}/{}", "parent", "content_id"))
    restored = restored.join(stored.select("content_id", "status", "reason"), on="content_id", how="left")
    restored = pl.concat([FILES.to_frame(), pl.DataFrame({"path": [_RESTORED_ROOT]}), restored], how="diagonal")
    restored = restored.with_columns(pl.col("status").fill_null(Status.OK.value), file_id="path")
    restored = restored.join(stored.select("content_id", "document"), on="content_id", how="left").sort("path")
    restored = restored.with_columns(pl.col("document").cast(pl.Int64).fill_null(NO_DOCUMENT), text_bytes=0)

    live = context.catalog.files
    files = live.vstack(restored.select(live.columns).cast(live.schema))
    extended = QueryContext(context.store, context.settings, context.snapshot, context.access)
    extended.catalog = context.catalog.create_subset(
        hash_strings([context.catalog.id, *restored["path"]]), ColumnTable(files)
    )
    rows = path.replace_strict(restored["path"], np.arange(live.height, files.height), default=None)
    return MatterDocuments(extended), produced.with_columns(row=pl.coalesce("row", rows))
