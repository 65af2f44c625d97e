"""Filters the audit log."""

from datetime import UTC, datetime
from itertools import islice

from corpuscle.access import audit_log
from corpuscle.access.context import AccessContext
from corpuscle.access.results import AuditEvent
from corpuscle.schemas.results import Listing
from corpuscle.utils.paths import is_within, normalize_path


def list_audit_events(
    context: AccessContext,
    by: str | None,
    action: str | None,
    path: str | None,
    since: datetime | None,
    limit: int,
    all: bool,
    user: str | None,
) -> Listing[AuditEvent]:
    """List the events that match every specified filter, latest first. The caller, `user`, must be an admin."""
    context.directory.get_directory().require_admin(user)
    context.load_snapshot()  # raises for a mistyped corpus, instead of returning an empty log
    audit_log.replay_spools(context.store, context.settings.cache_directory)
    start = since and since.replace(tzinfo=since.tzinfo or UTC)
    matching_events = (
        event
        for event in map(AuditEvent.model_validate, audit_log.iter_events(context.store, start))
        if by in (None, event.user)
        and action in (None, event.action)
        and (start is None or event.time >= start)
        and (path is None or any(is_within(event_path, normalize_path(path)) for event_path in event.paths))
    )
    items = sorted(islice(matching_events, None if all else limit + 1), key=lambda event: event.time, reverse=True)
    if all or len(items) <= limit:
        return Listing[AuditEvent](items=items, total=len(items))
    return Listing[AuditEvent](items=items[:limit], total=None, notes=["there are older events; --all lists them"])
