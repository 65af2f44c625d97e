"""The `Corpus` methods for views, users, tokens, groups, shares and the audit log.

`user` is the caller. None means the operator, who has the bucket's credentials and therefore every permission. See
docs/reference/service.md.
"""

import functools
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from corpuscle.access.directory import Role
from corpuscle.access.permissions import Access
from corpuscle.access.results import AuditEvent, CurrentUser, GranteeNames, NewToken, ShareListing, User, UserGroup
from corpuscle.corpus.runtime import CorpusRuntime
from corpuscle.schemas.results import Listing
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import Snapshot
from corpuscle.utils.paths import is_within

if TYPE_CHECKING:
    from corpuscle.access.context import AccessContext
    from corpuscle.access.directory_store import CurrentDirectory
    from corpuscle.corpus.view import View
    from corpuscle.storage.object_store import ObjectStore
    from corpuscle.workspace.context import WorkspaceContext

Grantee = Annotated[str, Field(alias="with", description="A user, a group or `everyone`.")]


class AccessMethods:
    """The base class of `Corpus`. It owns the object store, the settings and the runtime."""

    def __init__(self, store: ObjectStore, settings: Settings, runtime: CorpusRuntime) -> None:
        self.store = store
        self.settings = settings
        self._runtime = runtime

    @functools.cached_property
    def directory(self) -> CurrentDirectory:
        from corpuscle.access.directory_store import CurrentDirectory

        return CurrentDirectory(self.store, lambda: self._runtime.get_default_snapshot(self.store))

    @property
    def _access_context(self) -> AccessContext:
        from corpuscle.access.context import AccessContext

        return AccessContext(
            store=self.store,
            settings=self.settings,
            directory=self.directory,
            load_snapshot=lambda: self._runtime.load_snapshot(self.store, None),
            ensure_first_snapshot=lambda: self._runtime.ensure_first_snapshot(self.store, self.settings),
        )

    @property
    def _workspace_context(self) -> WorkspaceContext:
        from corpuscle.workspace.context import WorkspaceContext

        return WorkspaceContext(
            **vars(self._access_context),
            get_view=self.view,
            get_latest_view=self._get_latest_view,
            open_parse_executor=self._runtime.open_parse_executor,
            embed_and_compact=self._runtime.embed_and_compact,
        )

    def view(self, user: str | None = None, snapshot: int | None = None) -> View:
        """Return a view of `snapshot` (default: the latest), limited by the current shares of `user`."""
        loaded_snapshot = self._runtime.load_snapshot(self.store, snapshot)
        return self.view_at(loaded_snapshot, self.directory.get_directory(loaded_snapshot).get_access(user))

    def _get_latest_view(self, user: str | None) -> View:
        """Return the view that a change is checked against."""
        self._runtime.advance_to_latest_snapshot()
        return self.view(user)

    def view_at(self, snapshot: Snapshot, access: Access) -> View:
        """Return the view of an already loaded `snapshot` under `access`, from the view cache if possible."""
        cache_key = snapshot.commit_id, snapshot.purges, access
        if (view := self._runtime.view_cache.get_view(access.user, cache_key)) is None:

            def is_retained(path: str) -> bool:
                return not any(is_within(path, purged_path) for purged_path in snapshot.tombstones)

            remaining_access = replace(access, folders=tuple(filter(is_retained, access.folders)))
            view = self._runtime.open_view(self.store, self.settings, snapshot, remaining_access)
            self._runtime.view_cache.put_view(access.user, cache_key, view)
        return view

    def add_user(self, name: str, admin: bool = False, token: bool = True, *, user: str | None = None) -> NewToken:
        """Add a user with a home folder and a token. Other folders are hidden until they are shared."""
        from corpuscle.access.accounts import add_user

        return add_user(self._access_context, name, admin, token, user)

    def new_token(self, name: str, *, user: str | None = None) -> NewToken:
        """Create an additional token for a user."""
        from corpuscle.access.accounts import create_token

        return create_token(self._access_context, name, user)

    def revoke(self, name: str, id: str | None = None, *, user: str | None = None) -> User:
        """Revoke one of a user's tokens, or all of them."""
        from corpuscle.access.accounts import revoke_tokens

        return revoke_tokens(self._access_context, name, id, user)

    def set_admin(self, name: str, admin: bool = True, *, user: str | None = None) -> User:
        """Grant or revoke the admin role. An admin can read and change everything."""
        from corpuscle.access.accounts import set_admin

        return set_admin(self._access_context, name, admin, user)

    def remove_user(self, name: str, *, user: str | None = None) -> User:
        """Remove a user's tokens, group memberships and shares. The user's files are kept."""
        from corpuscle.access.accounts import remove_user

        return remove_user(self._access_context, name, user)

    def restore_user(self, name: str, *, user: str | None = None) -> User:
        """Restore a removed user's access to their home folder and to folders shared with everyone."""
        from corpuscle.access.accounts import restore_user

        return restore_user(self._access_context, name, user)

    def users(self, *, user: str | None = None) -> Listing[User]:
        """List the users, with their groups and the ids of their tokens."""
        from corpuscle.access.accounts import list_users

        return list_users(self._access_context, user)

    def add_to_group(self, group: str, members: list[str], *, user: str | None = None) -> UserGroup:
        """Add users to a group, creating the group if it does not exist."""
        from corpuscle.access.accounts import add_to_group

        return add_to_group(self._access_context, group, members, user)

    def remove_from_group(self, group: str, members: list[str] | None = None, *, user: str | None = None) -> UserGroup:
        """Remove users from a group. If no users are given, delete the group and its shares."""
        from corpuscle.access.accounts import remove_from_group

        return remove_from_group(self._access_context, group, members, user)

    def groups(self, *, user: str | None = None) -> Listing[UserGroup]:
        """List the groups and their members."""
        from corpuscle.access.accounts import list_groups

        return list_groups(self._access_context, user)

    def me(self, *, user: str | None = None) -> CurrentUser:
        """Return the identity of the caller."""
        from corpuscle.access.accounts import get_caller

        return get_caller(self._access_context, user)

    def people(self, *, user: str | None = None) -> GranteeNames:
        """List the users and groups that a folder can be shared with."""
        from corpuscle.access.accounts import list_grantees

        return list_grantees(self._access_context, user)

    def share(self, folder: str, to: Grantee, role: Role = "reader", *, user: str | None = None) -> ShareListing:
        """Grant read access to a folder and its contents in every snapshot. An owner can also change and share it."""
        from corpuscle.workspace.sharing import add_share

        return add_share(self._workspace_context, folder, to, role, user)

    def unshare(self, folder: str, to: Grantee, *, user: str | None = None) -> ShareListing:
        """Remove a share. The result lists the remaining shares, and reports if one of them still grants access."""
        from corpuscle.workspace.sharing import remove_share

        return remove_share(self._workspace_context, folder, to, user)

    def shares(self, folder: str = "/", *, user: str | None = None) -> ShareListing:
        """List the shares of a folder, its ancestors and its descendants."""
        from corpuscle.workspace.sharing import list_shares

        return list_shares(self._workspace_context, folder, user)

    def audit(
        self,
        by: str | None = None,
        action: str | None = None,
        path: str | None = None,
        since: Annotated[datetime | None, Field(description="In UTC, unless it includes a time zone.")] = None,
        limit: Annotated[int, Field(ge=1, le=1_000_000)] = 100,
        all: bool = False,
        *,
        user: str | None = None,
    ) -> Listing[AuditEvent]:
        """List the audit events for reads, questions, changes, shares and exports, newest first."""
        from corpuscle.access.audit_search import list_audit_events

        return list_audit_events(self._access_context, by, action, path, since, limit, all, user)
