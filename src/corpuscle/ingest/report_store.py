"""Stores and lists the reports of ingests and refreshes."""

import uuid

from corpuscle.ingest.results import IngestReport, IngestReportListing
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.storage.object_store import ObjectStore


def save_report(store: ObjectStore, report: IngestReport) -> None:
    """Store `report` without its `standing` field, which contains answers."""
    key = f"{ObjectPrefix.REPORTS}/{report.started:%Y%m%dT%H%M%S.%fZ}-{uuid.uuid4().hex[:8]}.json"
    store.create_object(key, report.model_dump_json(indent=1, exclude={"standing"}).encode())


def list_reports(store: ObjectStore, limit: int | None) -> IngestReportListing:
    """Return the latest `limit` reports, newest first, or all of them if `limit` is None."""
    keys = sorted(
        (stored.key for stored in store.list_objects(f"{ObjectPrefix.REPORTS}/") if stored.key.endswith(".json")),
        reverse=True,
    )
    items = [IngestReport.model_validate_json(store.get_object(key)) for key in keys[:limit]]
    notes = [f"the latest {len(items):,} of {len(keys):,}; --all shows the rest"] if len(items) < len(keys) else []
    return IngestReportListing(items=items, total=len(keys), notes=notes)
