"""The results of the commands for users, groups, shares and the audit log."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic import ConfigDict, Field

from corpuscle.access.directory import Role
from corpuscle.schemas.results import Listing, Result


class TokenEntry(Result):
    id: str = Field(description="A prefix of the token's hash.")
    created: datetime


class User(Result):
    name: str
    admin: bool
    home: str | None = Field(description="The user's home folder. Null for the operator.")
    groups: list[str] = []
    tokens: list[TokenEntry] = []
    removed: bool = False

    def render(self) -> str:
        """Render the user's name, home folder, role, groups and token ids on one line."""
        attributes = [
            *(["removed"] if self.removed else ["admin"] if self.admin else []),
            *([f"in {', '.join(self.groups)}"] if self.groups else []),
            f"tokens: {', '.join(token.id for token in self.tokens) or 'none'}",
        ]
        return f"{self.name}  {self.home or ''}  ({'; '.join(attributes)})"


class NewToken(User):
    token: str | None = Field(description="The token. It is shown only once, because only its hash is stored.")

    def render(self) -> str:
        """Render the user, followed by the token if one was created."""
        return super().render() + (f"\ntoken: {self.token}\nIt is shown only once." if self.token else "")


class CurrentUser(User):
    max_upload_bytes: int


class UserGroup(Result):
    name: str
    members: list[str]

    def render(self) -> str:
        """Render the group's name and members on one line."""
        return f"{self.name}: {', '.join(self.members) or 'no members'}"


class GranteeNames(Result):
    users: list[str]
    groups: list[str]


class Share(Result):
    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    folder: str
    to: str = Field(alias="with")
    role: Role
    by: str
    created: datetime

    def render(self) -> str:
        """Render the share on one line."""
        return f"{self.folder}  {self.to} ({self.role}), by {self.by} on {self.created:%Y-%m-%d}"


class ShareListing(Listing[Share]):
    def render_footer(self) -> Sequence[str]:
        """Return the notes, and a message if there is no share."""
        return [*self.notes, *([] if self.items else ["no share applies to this path or to any path below it"])]


class AuditEvent(Result):
    time: datetime
    user: str
    action: str
    paths: list[str]
    details: dict[str, Any]

    def render(self) -> str:
        """Render the event on one line, with its first three paths."""
        suffix = f" and {len(self.paths) - 3:,} more" if len(self.paths) > 3 else ""
        details = json.dumps(self.details, ensure_ascii=False) if self.details else ""
        fields = f"{self.time:%Y-%m-%d %H:%M:%S}", self.user, self.action, ", ".join(self.paths[:3]) + suffix, details
        return " ".join("  ".join(filter(None, fields)).splitlines())  # a line break in a name must not forge an event
