"""Grants and revokes access to directories."""

from datetime import UTC, datetime

from corpuscle.access.audit_log import OPERATOR_NAME
from corpuscle.access.directory import EVERYONE, Directory, Grant, Role
from corpuscle.access.results import Share, ShareListing
from corpuscle.schemas.errors import BadRequestError, NotFoundError
from corpuscle.utils.paths import is_within, normalize_path
from corpuscle.workspace.context import WorkspaceContext


def _select_shares(directory: Directory, path: str, user: str | None) -> ShareListing:
    is_visible = directory.get_access(user).is_visible
    items = [
        Share.model_validate({"folder": shared_path, "with": to, **dict(grant)})
        for shared_path, grants in sorted(directory.shares.items())
        if (is_within(shared_path, path) or is_within(path, shared_path)) and is_visible(shared_path)
        for to, grant in sorted(grants.items())
    ]
    return ShareListing(items=items, total=len(items))


def add_share(context: WorkspaceContext, folder: str, to: str, role: Role, user: str | None) -> ShareListing:
    """Grant the user or group `to` a `role` in `folder`, and return the shares that affect the folder."""
    context.directory.get_directory().require_owner(user, normalize_path(folder))
    view = context.get_latest_view(user)
    path = view.catalog.resolve_path(folder)
    grant = Grant(role=role, by=user or OPERATOR_NAME, created=datetime.now(UTC))

    def add_grant(directory: Directory) -> None:
        directory.require_owner(user, path)
        if directory.last_relocation > view.snapshot.number:  # a share of a vacated path would expose its next file
            context.get_latest_view(user).catalog.resolve_path(path)
        if to not in (EVERYONE, *directory.active_users, *directory.groups):
            raise NotFoundError(f"there is no user or group {to!r}; pass an existing name or {EVERYONE}")
        directory.shares.setdefault(path, {})[to] = grant

    return _select_shares(context.update_directory(user, add_grant, "share", path, to=to, role=role), path, user)


def remove_share(context: WorkspaceContext, folder: str, to: str, user: str | None) -> ShareListing:
    """Revoke the share of `folder` with `to`, and return the remaining shares that affect the folder."""
    path = normalize_path(folder)

    def remove_grant(directory: Directory) -> None:
        directory.require_owner(user, path)
        if directory.shares.get(path, {}).pop(to, None) is None:
            if ancestor_paths := [
                share.folder
                for share in list_shares(context, path, user).items
                if share.to == to and share.folder < path
            ]:
                raise BadRequestError(f"{to} inherits {path} from the share of {ancestor_paths[0]}; unshare that")
            raise NotFoundError(f"{path} is not shared with {to!r}; `corpuscle shares` lists the shares")
        if not directory.shares[path]:
            del directory.shares[path]

    directory = context.update_directory(user, remove_grant, "unshare", path, to=to)
    remaining = _select_shares(directory, path, user)
    remaining.notes.append(f"revoked the share of {path} with {to}")
    if to in directory.active_users and directory.get_access(to).get_roots_within(path):
        remaining.notes.append(f"{to} still sees some or all of {path}: through another share, or as its owner")
    return remaining


def list_shares(context: WorkspaceContext, folder: str, user: str | None) -> ShareListing:
    """Return the shares of `folder`, its ancestors and its descendants that `user` can see."""
    return _select_shares(context.directory.get_directory(), normalize_path(folder), user)
