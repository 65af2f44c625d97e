"""A view that records every tool call and question in the audit log, including the agent's own calls."""

from collections.abc import Mapping
from typing import Any

from corpuscle.access import audit_log
from corpuscle.access.audit_spool import SpoolLocation
from corpuscle.corpus.view import View
from corpuscle.schemas.results import Result

_MAX_AUDITED_PATHS = 100


class AuditedView(View):
    def record_audit_event(self, action: str, arguments: Mapping[str, Any], result: Result) -> None:
        """Queue an audit event with the call's arguments and the paths in `result`."""
        items = getattr(result, "citations", None) or getattr(result, "items", [])
        audited_items = [result] if hasattr(result, "path") else items[:_MAX_AUDITED_PATHS]
        item_paths = (
            item.get("path") if isinstance(item, dict) else getattr(item, "path", None) for item in audited_items
        )
        paths = [path for path in dict.fromkeys(map(str, filter(None, item_paths))) if path.startswith("/")]
        logged_arguments = {
            name: value for name, value in arguments.items() if value is not None and value is not False
        }
        details = {**logged_arguments, "snapshot": self.snapshot.number}
        spool_location = SpoolLocation(self.settings.cache_directory, self.snapshot.purges)
        audit_log.buffer_event(self.store, self.access.user, action, paths, details, spool_location)
