"""The results of maintenance commands and of `corpuscle models`."""

import shlex
from datetime import datetime
from typing import Literal

from pydantic import Field, computed_field

from corpuscle.schemas.results import Listing, Result
from corpuscle.utils.formatting import format_bytes, format_count


class SnapshotEntry(Result):
    snapshot: int
    created: datetime
    # The remaining fields are set only for an admin.
    operation: str | None = None
    segments: int | None = None
    bytes: int | None = None
    embedder: str | None = None

    def render(self) -> str:
        """Format the snapshot as one line."""
        line = f"{self.snapshot:>5}  {self.created:%Y-%m-%d %H:%M} UTC"
        if self.segments is None or self.bytes is None:
            return line
        return f"{line}  {self.operation}  ({format_count(self.segments, 'segment')}, {format_bytes(self.bytes)})"


class DiffEntry(Result):
    path: str
    change: Literal["added", "changed", "removed", "renamed"]
    previous: str | None = None  # the path before a rename

    def render(self) -> str:
        """Format the change as one line."""
        return f"{self.change:<8} {self.path}" + (f"  (was {self.previous})" if self.previous else "")


class DiffListing(Listing[DiffEntry]):
    added: int = 0
    changed: int = 0
    removed: int = 0
    renamed: int = 0

    def render(self) -> str:
        """Format one line per changed path."""
        return super().render() if self.total else "no differences"


class CommitReport(Result):
    snapshot: int
    summary: str

    def render(self) -> str:
        """Format the snapshot number and the summary."""
        return f"Snapshot {self.snapshot}: {self.summary}."


class CompactReport(Result):
    snapshot: int
    segments_before: int
    segments_after: int
    rewritten: int = 0
    documents_dropped: int = 0

    def render(self) -> str:
        """Format the segment counts before and after compaction."""
        if not self.rewritten:
            return f"Snapshot {self.snapshot} needs no compaction."
        return (
            f"Snapshot {self.snapshot}: compacted {format_count(self.segments_before, 'segment')} into "
            f"{self.segments_after:,}, and dropped {format_count(self.documents_dropped, 'unreferenced document')}."
        )


class GcReport(Result):
    snapshot: int
    dry_run: bool
    expired: int  # snapshots
    held: int  # snapshots retained for a legal hold
    objects: int
    bytes: int

    def render(self) -> str:
        """Format the numbers of expired snapshots and deleted objects."""
        expire_verb, delete_verb = ("Would expire", "delete") if self.dry_run else ("Expired", "deleted")
        hold_note = f" Legal holds retain {format_count(self.held, 'older snapshot')}." if self.held else ""
        return (
            f"{expire_verb} {format_count(self.expired, 'snapshot')} and {delete_verb} "
            f"{format_count(self.objects, 'object')}, {format_bytes(self.bytes)}.{hold_note}"
        )


class VerifyReport(Result):
    snapshot: int
    ok: bool
    objects: int
    bytes: int
    problems: list[str]
    cache_entries: int = 0  # checked on this machine
    damaged_cache_entries: list[str] = []  # they were discarded, so they do not affect `ok`

    def render(self) -> str:
        """Format one line per problem, followed by a summary."""
        summary = "no problems found" if self.ok else format_count(len(self.problems), "problem")
        if self.ok and self.damaged_cache_entries:
            summary = "the corpus is intact, but the local cache was damaged"
        lines = [f"{path} was damaged and has been discarded" for path in self.damaged_cache_entries]
        lines += [
            *self.problems,
            f"Checked {format_count(self.objects, 'object')}, {format_bytes(self.bytes)}: {summary}.",
        ]
        return "\n".join(lines)


class PurgeReport(Result):
    snapshot: int
    path: str
    dry_run: bool
    files: int
    erased: int  # contents
    saved_results: int = 0  # answers and review outputs that were deleted
    old_versions: int = 0  # object versions and delete markers that were erased from a versioned bucket
    kept: list[str]  # other paths that share some of the content, which is therefore retained

    def render(self) -> str:
        """Format what was erased, and the paths that still have the same content."""
        verb = "Would purge" if self.dry_run else "Purged"
        lines = [
            f"{verb} {self.path}: {format_count(self.files, 'path')} and {format_count(self.erased, 'text')}, "
            "in every snapshot."
        ]
        if self.saved_results:
            lines.append(f"Deleted {format_count(self.saved_results, 'saved result')} derived from it.")
        if self.old_versions:
            lines.append(f"Erased {format_count(self.old_versions, 'old object version')} from the bucket.")
        if self.kept:
            lines += [
                f"The same content remains at {format_count(len(self.kept), 'other path')}:",
                *(f"  {path}" for path in self.kept),
            ]
        return "\n".join(lines)


class HoldEntry(Result):
    path: str
    reason: str
    created: datetime

    def render(self) -> str:
        """Format the hold as one line."""
        return f"{self.path}  since {self.created:%Y-%m-%d}  {self.reason}".rstrip()


class HoldReport(Result):
    snapshot: int
    path: str
    originals: int  # newly stored
    missing: list[str]  # files whose original has changed or could not be fetched

    def render(self) -> str:
        """Format the number of stored originals, and the paths of the missing ones."""
        lines = [
            f"Snapshot {self.snapshot}: {self.path} is on hold; stored {format_count(self.originals, 'original')}."
        ]
        if self.missing:
            lines += [
                "These files have changed or cannot be fetched; their text is held:",
                *(f"  {path}" for path in self.missing),
            ]
        return "\n".join(lines)


ModelRole = Literal["embedder", "reranker", "chat", "layout", "tables", "ocr"]
ModelAvailability = Literal["fetched", "present", "missing"]


class ModelState(Result):
    role: ModelRole
    name: str
    state: ModelAvailability
    folder: str | None = None
    size: int | None = None
    note: str | None = None

    def render(self) -> str:
        """Format the model's state as one line."""
        details = "; ".join(filter(None, [format_bytes(self.size) if self.size else None, self.note]))
        return f"{self.role:<9} {self.state:<8} {self.name}{f' ({details})' if details else ''}"


class ModelListing(Listing[ModelState]):
    environment: dict[str, str] = Field(description="The environment variables for using these models offline.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return all(model.state != "missing" for model in self.items)

    def render_footer(self) -> list[str]:
        """Return the lines that export `environment`, if no model is missing."""
        if not self.ok:
            return []
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in self.environment.items())
        return ["", *self.notes, f"  export {variables}"]
