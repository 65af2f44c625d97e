"""The user directory: users, groups and shares. It is stored outside the snapshots, so it applies to all of them."""

import hashlib
import re
from datetime import datetime
from functools import cached_property
from typing import Literal

from pydantic import BaseModel

from corpuscle.access.permissions import HOME_ROOT, Access, find_outermost_paths
from corpuscle.schemas.errors import BadRequestError, ConflictError, ForbiddenError, NotFoundError
from corpuscle.utils.paths import is_within

EVERYONE = "everyone"
Role = Literal["reader", "owner"]

_NAME_PATTERN = re.compile(r"\w[\w.@+|:'-]{0,127}")


def get_home_path(user: str) -> str:
    """Return the path of the home folder of `user`."""
    return f"{HOME_ROOT}/{user}"


def hash_token(token: str) -> str:
    """Return the SHA-256 of `token`. A token is 256 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class UserRecord(BaseModel):
    """The stored account of one user."""

    admin: bool = False
    removed: bool = False  # the name remains reserved, so that a new user cannot inherit the home folder
    created: datetime
    tokens: dict[str, datetime] = {}  # creation times, by token hash
    claimed_groups: list[str] = []  # the identity provider's latest groups claim
    claimed_at: float = 0  # the time of that claim


class Grant(BaseModel):
    """The role that a share gives to one user or group."""

    role: Role
    by: str
    created: datetime


class FolderRecord(BaseModel):
    """The stored attributes of a corpus folder."""

    description: str = ""
    template: str = ""
    made: bool = False  # created by `mkdir`, so it exists even when empty


class Relocation(BaseModel):
    """The effect of a move or a delete on the directory."""

    path: str
    to: str | None  # None for a delete
    emptied_parent: str | None = None  # this folder remains visible, with its shares
    keeps_folder_records: bool = False  # only the shares are affected, as when a source is unmounted


class Directory(BaseModel):
    """One version of the user directory. Mutate only the copy that `directory_store.commit_update` provides."""

    number: int = 0
    commit_id: str = ""
    last_relocation: int = 0  # the relocations of the snapshots up to this number have been applied
    users: dict[str, UserRecord] = {}
    groups: dict[str, list[str]] = {}
    shares: dict[str, dict[str, Grant]] = {}  # by path, then by user or group
    folders: dict[str, FolderRecord] = {}

    @property
    def active_users(self) -> dict[str, UserRecord]:
        """The users who have not been removed, by name."""
        return {name: record for name, record in self.users.items() if not record.removed}

    def get_user(self, name: str) -> UserRecord:
        """Return the record of the active user `name`, or raise NotFoundError."""
        if (record := self.users.get(name)) is None or record.removed:
            raise NotFoundError(f"this corpus has no user {name!r}; `corpuscle users list` lists the users")
        return record

    def check_new_name(self, name: str) -> None:
        """Raise unless `name` is valid and, ignoring case, unused by any user or group."""
        if not _NAME_PATTERN.fullmatch(name):
            raise BadRequestError(f"cannot use the name {name[:200]!r}; use at most 128 letters, digits and ._@+|:'-")
        for existing_name in (EVERYONE, *self.users, *self.groups):
            if existing_name.casefold() == name.casefold():
                raise ConflictError(f"the name {existing_name} is already in use; choose another")

    @cached_property
    def _users_by_token_hash(self) -> dict[str, str]:
        return {digest: name for name, record in self.active_users.items() for digest in record.tokens}

    def find_token_user(self, token: str) -> str | None:
        """Return the name of the active user who owns `token`, or None."""
        return self._users_by_token_hash.get(hash_token(token))

    def get_groups(self, user: str) -> list[str]:
        """Return the groups of `user`: those that list the user, and those that the identity provider claims."""
        claimed_groups = self.get_user(user).claimed_groups
        return sorted(group for group, members in self.groups.items() if user in members or group in claimed_groups)

    def is_admin(self, user: str | None) -> bool:
        """Return whether `user` is an admin. None is the operator, who always is."""
        return user is None or self.get_user(user).admin

    def require_admin(self, user: str | None) -> None:
        """Raise ForbiddenError unless `user` is an admin."""
        if not self.is_admin(user):
            raise ForbiddenError("only an admin can do that")

    def _get_granted_roots(self, user: str | None, *roles: Role) -> tuple[str, ...]:
        if user is None or self.is_admin(user):
            return ("/",)
        grantees = {user, EVERYONE, *self.get_groups(user)}
        shared_paths = (
            path
            for path, grants in self.shares.items()
            if any(name in grantees and grant.role in roles for name, grant in grants.items())
        )
        return find_outermost_paths([get_home_path(user), *shared_paths])

    def is_owner(self, user: str | None, path: str) -> bool:
        """Return whether `user` has the owner role on `path` or on one of its ancestors."""
        return any(is_within(path, root) for root in self._get_granted_roots(user, "owner"))

    def require_owner(self, user: str | None, path: str) -> None:
        """Raise ForbiddenError unless `user` owns `path`. The error does not reveal whether `path` exists."""
        if not self.is_owner(user, path):
            raise ForbiddenError(
                f"only an owner or an admin can change or share {path}; your home is {HOME_ROOT}/{user}"
            )

    @cached_property
    def _access_cache(self) -> dict[str | None, Access]:
        return {}

    def get_access(self, user: str | None) -> Access:
        """Return the read permissions of `user`, from their home folder and their shares."""
        if user not in self._access_cache:
            roots = self._get_granted_roots(user, "reader", "owner")
            is_visible = Access(roots=roots).is_visible
            explicit_folders = {
                *map(get_home_path, self.active_users),
                *(path for path, folder in self.folders.items() if folder.made),
            }
            descriptions = ((path, folder.description) for path, folder in self.folders.items() if folder.description)
            self._access_cache[user] = Access(
                user,
                self.is_admin(user),
                roots,
                tuple(sorted(filter(is_visible, explicit_folders))),
                tuple(sorted(entry for entry in descriptions if is_visible(entry[0]))),
            )
        return self._access_cache[user]

    def find_template(self, user: str | None, path: str) -> str | None:
        """Return the template of the nearest folder at or above `path` that has one and is visible to `user`."""
        is_visible = self.get_access(user).is_visible
        ancestors = [
            folder_path
            for folder_path, folder in self.folders.items()
            if folder.template and is_within(path, folder_path) and is_visible(folder_path)
        ]
        return self.folders[max(ancestors, key=len)].template if ancestors else None

    def apply_relocation(self, relocation: Relocation) -> None:
        """Move the shares and folder records under `relocation.path`, or delete them if it has no destination."""
        path = relocation.path
        destination = relocation.to
        if relocation.emptied_parent:
            self.folders.setdefault(relocation.emptied_parent, FolderRecord()).made = True
        for table in (self.shares,) if relocation.keeps_folder_records else (self.shares, self.folders):
            for old_path in [old_path for old_path in table if is_within(old_path, path)]:
                entry = table.pop(old_path)
                if destination:
                    table[destination + old_path.removeprefix(path)] = entry  # type: ignore[assignment]
