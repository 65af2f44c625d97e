"""Adds, removes and lists tags."""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np
import polars as pl

from corpuscle.access import audit_log
from corpuscle.discovery.dedupe.exact_duplicates import compute_fingerprints
from corpuscle.discovery.matter.documents import MatterDocuments, RowMask
from corpuscle.discovery.privilege import screening
from corpuscle.discovery.privilege.clawback import find_clawback, open_latest_context
from corpuscle.discovery.production.numbering import IDENTITY_COLUMNS, get_identities
from corpuscle.discovery.results import DocumentFilter, TagItem, TagListing, TagReport, TagRequest
from corpuscle.discovery.selection import get_author_name, require_admin, select_documents
from corpuscle.discovery.tags import history
from corpuscle.query.context import QueryContext
from corpuscle.schemas.errors import BadArgumentsError, BadRequestError

_logger = logging.getLogger(__name__)

_MAX_AUDITED_PATHS = 1000


def _select_by_paths(documents: MatterDocuments, paths: Sequence[str]) -> RowMask:
    """Select only the document for a document's path, and every document below a folder's or a container's path."""
    catalog = documents.context.catalog
    file_mask = np.zeros(len(documents.is_document), np.bool_)
    is_part = documents.build_mask(documents.parts["file"])
    for path in map(catalog.resolve_path, paths):
        catalog_row = catalog.find_row(path)
        if catalog_row is not None and is_part[catalog_row]:
            file_mask[catalog_row] = True
            continue
        rows = catalog.find_rows_below(path)
        if not is_part[rows.start : rows.stop].any():
            raise BadRequestError(f"{path} is not a document of the matter and contains no documents")
        file_mask[rows.start : rows.stop] = True
    return documents.find_owners(file_mask)


def apply_tag(context: QueryContext, request: TagRequest, scan_mask: RowMask | None = None) -> TagReport:
    """Add or remove a tag on the documents that match `request` and, if it is passed, a scan's `scan_mask`."""
    name = history.normalize_tag(request.tag)
    is_privilege = history.is_privilege(name)
    if not request.paths and request.query is None and scan_mask is None:
        raise BadArgumentsError("select the documents to tag with paths, a query or a scan's result")
    is_releasing = is_privilege if request.remove else history.is_release(name)
    is_withholding = history.is_release(name) if request.remove else is_privilege
    if is_releasing:
        require_admin(context, "release a document for production")
    selection = select_documents(context, DocumentFilter(folder=request.folder, query=request.query, dedupe="none"))
    documents = selection.documents
    mask = selection.mask
    if request.paths:
        mask = mask & _select_by_paths(documents, request.paths)
    if scan_mask is not None:
        mask = mask & scan_mask
    rows = np.flatnonzero(documents.expand_to_families(mask) if request.family else mask)
    fingerprints = compute_fingerprints(documents, rows) if is_privilege else pl.lit(None, pl.String)
    targets = get_identities(context)[rows].with_columns(fingerprints.alias(history.FINGERPRINT_COLUMN))

    def build_events(events: pl.DataFrame) -> pl.DataFrame:
        entries = history.get_active_entries(events.filter(tag=name))
        located = history.locate_entries(context, entries)
        if request.remove:
            # A tag on a deleted file still withholds its copies, so untagging a copy removes that tag too.
            orphaned = entries.join(located, on=IDENTITY_COLUMNS, how="anti")
            orphaned = orphaned.join(targets, on=history.FINGERPRINT_COLUMN, how="semi")
            changed = located.join(targets, on="row", how="semi").drop("row").vstack(orphaned).unique(IDENTITY_COLUMNS)
        else:
            unchanged = entries.filter((pl.col("note") == request.note) | (not request.note))
            changed = targets.join(unchanged, on=IDENTITY_COLUMNS, how="anti")
        event = {"tag": name, "by": get_author_name(context), "note": request.note, "removed": request.remove}
        return changed.with_columns(time=datetime.now(UTC), **{key: pl.lit(value) for key, value in event.items()})

    paths = context.catalog.paths.gather(rows[:_MAX_AUDITED_PATHS]).to_list()
    details = {"tag": name, "documents": len(rows), "changed": 0, "query": request.query}
    audit_event = audit_log.ChangeEvent(context.access.user, "untag" if request.remove else "tag", paths, details)
    tag_events = history.open_tag_events(context.store)
    changed_count = tag_events.append_rows(build_events, audit_event).height
    if changed_count:
        tag_events.append_rows(build_events)  # appends nothing, unless a purge rewrote the table concurrently
    else:
        audit_event.record_event(context.store)
    _logger.info("appended %d tag events for %d selected documents", changed_count, len(rows))
    notes = []
    if is_privilege and not request.remove and len(rows):
        notes.append("Productions will withhold these documents, their attachments and their copies.")
    report = TagReport(tag=name, documents=len(rows), changed=changed_count, privileged=is_privilege, notes=notes)
    if len(rows) and is_withholding:
        latest_documents = MatterDocuments(open_latest_context(context))
        if clawback := find_clawback(latest_documents, screening.load_privilege_decisions(latest_documents)):
            report.clawback = clawback.list_items()
            report.notes += clawback.build_notes()
    return report


def list_tags(context: QueryContext, path: str = "/", include_history: bool = False) -> TagListing:
    """List the tags of the documents at or below `path`, or with `include_history` every change to them."""
    documents = MatterDocuments(context)
    events = history.open_tag_events(context.store).read_rows()
    current_entries = history.locate_entries(context, history.get_active_entries(events))
    mask = documents.is_document if context.catalog.resolve_path(path) == "/" else _select_by_paths(documents, [path])
    entries = history.locate_entries(context, events) if include_history else current_entries
    entries = entries.filter(mask[entries["row"].to_numpy()]).sort("time")
    keys = ["time", "tag"] if include_history else ["tag"]
    latest_values = pl.col(name for name in ("time", "by", "note", "removed") if name not in keys).last()
    rows = entries.group_by(keys).agg(latest_values, documents=pl.col("row").n_unique()).sort(keys)
    items = [TagItem(**row) for row in rows.iter_rows(named=True)]
    return TagListing(items=items, total=len(items), known=sorted(current_entries["tag"].unique()))
