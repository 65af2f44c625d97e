"""Configures a matter, summarizes it, and lists its documents."""

import logging
from collections.abc import Callable
from zoneinfo import available_timezones

import numpy as np
import polars as pl

from corpuscle.access import audit_log
from corpuscle.discovery import input_files
from corpuscle.discovery.dedupe.exact_duplicates import describe_duplicates, find_primary_rows, get_native_rows
from corpuscle.discovery.dedupe.near_duplicates import find_near_duplicates
from corpuscle.discovery.matter.definition import update_matter
from corpuscle.discovery.matter.documents import MatterDocuments, RowIndices
from corpuscle.discovery.matter.load_file_records import get_document_column
from corpuscle.discovery.production.numbering import BatesRegistry, assign_control_numbers
from corpuscle.discovery.results import DocumentFilter, DocumentItem, MatterReport, MatterRequest
from corpuscle.discovery.selection import require_admin, select_documents
from corpuscle.discovery.tags import history
from corpuscle.query.context import QueryContext
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.object_keys import ObjectPrefix

_logger = logging.getLogger(__name__)


def _resolve_timezone(raw_name: str) -> str:
    zones = {zone.lower(): zone for zone in available_timezones() if "/" in zone or zone in ("UTC", "GMT")}
    zone = zones.get(raw_name.strip().lower().replace(" ", "_"))
    if zone is None:
        raise BadRequestError(f"unknown time zone {raw_name!r}; use UTC or a name such as America/Chicago")
    return zone


def configure_matter(context: QueryContext, request: MatterRequest) -> MatterReport:
    """Apply the fields of `request` that are set, and return a summary of the matter."""
    require_admin(context, "see or change the whole matter")
    store = context.store
    if arguments := request.model_dump(exclude_none=True):
        readers: dict[str, Callable[[str], pl.DataFrame]] = {
            "custodians": lambda location: input_files.read_custodians(context, location),
            "families": lambda location: input_files.read_families(context, location),
            "hashes": lambda location: input_files.read_hashes(location, store.s3_options),
        }
        changes = arguments.copy()
        if request.timezone is not None:
            changes["timezone"] = _resolve_timezone(request.timezone)
        tables = {
            field: read_table(arguments[field]) if arguments[field] else None
            for field, read_table in readers.items()
            if field in arguments
        }
        for field, table in tables.items():
            changes[field] = None if table is None else store.add_table(f"{ObjectPrefix.DISCOVERY}/lists", table)
        update_matter(store, changes, audit_log.ChangeEvent(context.access.user, "matter", details=arguments))
        _logger.info("updated the matter's %s", ", ".join(changes))
    documents = MatterDocuments(context)
    matter = documents.matter
    table = documents.table.filter("is_document")
    custodians = table["custodian"].fill_null("(none)").value_counts().sort("custodian")
    return MatterReport(
        snapshot=context.snapshot.number,
        **matter.model_dump(include={"timezone", "custodian_level", "dedupe"}),
        documents=table.height,
        families=table["family"].n_unique(),
        unsearchable=int(documents.is_unsearchable.sum()),
        undated=table["family_date"].null_count(),
        excluded=int(documents.table["is_listed"].sum()),
        hashes=store.read_table(matter.hashes).height if matter.hashes else 0,
        custodians=dict(custodians.iter_rows()),
        volumes=BatesRegistry(store).list_volumes(),
    )


def describe_documents(documents: MatterDocuments, rows: RowIndices, control_numbers: pl.Series) -> pl.DataFrame:
    """Return, for `rows`, the columns that the inventory, the load file and the privilege log have in common."""
    catalog = documents.context.catalog
    native_rows = get_native_rows(documents)[rows]
    table = documents.table[rows]
    parent_rows = table["parent"].replace(-1, None)
    # A load file's record without a native has no bytes to hash.
    has_bytes = pl.lit(catalog.document_metadata["format"].gather(native_rows).ne_missing("record"))
    return pl.select(
        row=rows,
        control_number=control_numbers.gather(rows),
        path=catalog.paths.gather(rows),
        family=control_numbers.gather(table["family"]),
        parent=control_numbers.gather(parent_rows),
        custodian=table["custodian"],
        date=table["date"].dt.convert_time_zone(documents.matter.timezone),
        status=catalog.files["status"].gather(native_rows),
        md5=pl.when(has_bytes).then(get_document_column(documents.context, "md5").gather(native_rows)),
        sha256=pl.when(has_bytes).then(catalog.files["content_id"].gather(native_rows)),
    )


def build_inventory(
    context: QueryContext, document_filter: DocumentFilter, threads: bool, near: float | None, page: slice
) -> tuple[pl.DataFrame, int, list[str]]:
    """Return one row per document of `page`, the total document count, and notes.

    Duplicates are marked, unless the matter or `document_filter` removes them.
    """
    require_admin(context, "number the documents")
    selection = select_documents(context, document_filter)
    documents = selection.documents
    control_numbers = assign_control_numbers(documents)
    selected_rows = documents.sort_by_family(selection.remove_duplicates(selection.mask))
    rows = selected_rows[page]
    dedupe = "matter" if selection.dedupe == "none" else selection.dedupe
    primary_rows = find_primary_rows(documents, selection.mask, dedupe)[rows]
    tags = history.load_current_tags(context).group_by("row").agg(tags=pl.col("tag").unique().sort())
    table = describe_documents(documents, rows, control_numbers).hstack(describe_duplicates(documents, rows, dedupe))
    is_duplicate = pl.Series(primary_rows != rows)
    table = table.with_columns(duplicate_of=pl.when(is_duplicate).then(control_numbers.gather(primary_rows)))
    extra_tables = [tags]
    if threads:
        from corpuscle.discovery.dedupe.email_threads import find_threads

        _logger.info("finding mail threads among %d documents", len(selected_rows))
        messages = find_threads(documents, selected_rows)
        extra_tables.append(messages.with_columns(thread=control_numbers.gather(messages["first_row"])))
    if near is not None:
        _logger.info("finding near-duplicates among %d documents", len(selected_rows))
        groups = find_near_duplicates(documents, np.sort(selected_rows), near)
        extra_tables.append(groups.with_columns(near_group=control_numbers.gather(groups["pivot"])))
    for extra_table in extra_tables:
        table = table.join(extra_table, on="row", how="left", maintain_order="left")
    table = table.with_columns(pl.col("tags").fill_null([]))
    table = table.select(name for name in DocumentItem.model_fields if name in table.columns)
    return table, len(selected_rows), selection.notes
