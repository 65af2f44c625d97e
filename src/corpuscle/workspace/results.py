"""The result models of operations on uploads, notes and directories."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from corpuscle.schemas.results import Result
from corpuscle.utils.formatting import format_count

_ACTION_LABELS = {"write": "Wrote", "edit": "Edited", "upload": "Uploaded", "move": "Moved to", "delete": "Deleted"}
_ACTION_LABELS |= {"mkdir": "Created folder", "describe": "Described"}


class BrokenLink(Result):
    path: str = Field(description="The file that contains the link.")
    text: str
    href: str | None = None


class ChangeResult(Result):
    action: str
    path: str
    by: str
    snapshot: int
    version: int | None = Field(None, description="Pass it with the next change to this file.")
    status: str | None = None
    reason: str | None = None
    files: int = Field(0, description="How many files were written, moved or deleted.")
    broken_links: list[BrokenLink] = Field([], description="Broken links in the file, or caused by the change.")
    orphan: bool = Field(False, description="Whether it is new, and nothing refers to it.")
    hub: str | None = Field(None, description="A file to link an orphan from.")
    duplicates: list[str] = Field([], description="Other files with the same bytes.")

    def render(self) -> str:
        """Summarize the change and its warnings."""
        details = []
        if self.version:
            details = [f"version {self.version}"]
        elif self.files:
            details = [format_count(self.files, "file")]
        lines = [f"{_ACTION_LABELS[self.action]} {self.path} ({', '.join([*details, f'snapshot {self.snapshot}'])})."]
        if self.status not in (None, "ok"):
            lines.append(f"Its status is {self.status}: {self.reason}")
        lines += [f"Broken link in {link.path}: {link.href or link.text}" for link in self.broken_links]
        if self.orphan:
            lines.append(f"Nothing links to it yet{f'; consider a link from {self.hub}' if self.hub else ''}.")
        return "\n".join([*lines, *(f"It duplicates {path}" for path in self.duplicates)])


class PathDetails(Result):
    path: str
    kind: Literal["file", "folder"]
    can_write: bool
    can_share: bool
    description: str | None = None
    template: str | None = Field(None, description="Offered for new notes here.")
    version: int | None = None
    changed_by: str | None = None
    changed: datetime | None = None
    has_original: bool = False

    def render(self) -> str:
        """Format each field that is set on its own line."""
        return "\n".join(f"{name}: {value}" for name, value in self if value is not None)


class FileVersion(Result):
    version: int
    action: str
    by: str
    time: datetime
    path: str
    snapshot: int = Field(description="A snapshot to read this version in.")

    def render(self) -> str:
        """Format the version as one line."""
        timestamp = f"{self.time:%Y-%m-%d %H:%M} UTC"
        return f"{self.version:>4}  {timestamp}  {self.action} by {self.by}  {self.path}  (snapshot {self.snapshot})"
