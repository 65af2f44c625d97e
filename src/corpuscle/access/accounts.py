"""Administration of users, tokens and groups. `user` is the caller, or None for the operator."""

import secrets
from collections.abc import Callable
from datetime import UTC, datetime

from corpuscle.access.context import AccessContext
from corpuscle.access.directory import EVERYONE, Directory, UserRecord, get_home_path, hash_token
from corpuscle.access.results import CurrentUser, GranteeNames, NewToken, TokenEntry, User, UserGroup
from corpuscle.schemas.errors import ConflictError, NotFoundError
from corpuscle.schemas.results import Listing

_TOKEN_ID_CHARS = 8


def _describe_user(directory: Directory, name: str) -> User:
    record = directory.users[name]
    return User(
        name=name,
        admin=record.admin,
        home=get_home_path(name),
        groups=[] if record.removed else directory.get_groups(name),
        tokens=[TokenEntry(id=digest[:_TOKEN_ID_CHARS], created=created) for digest, created in record.tokens.items()],
        removed=record.removed,
    )


def _drop_shares(directory: Directory, name: str) -> None:
    remaining_shares = {
        path: {grantee: grant for grantee, grant in grants.items() if grantee != name}
        for path, grants in directory.shares.items()
    }
    directory.shares = {path: grants for path, grants in remaining_shares.items() if grants}


def _update_as_admin(
    context: AccessContext, user: str | None, change: Callable[[Directory], object], action: str, **details: object
) -> Directory:
    def apply_authorized_change(directory: Directory) -> None:
        directory.require_admin(user)
        change(directory)

    return context.update_directory(user, apply_authorized_change, action, **details)


def add_user(context: AccessContext, name: str, admin: bool, token: bool, user: str | None) -> NewToken:
    """Add the user `name`. With `token`, also create a token, which only this result contains."""
    secret = f"cps_{secrets.token_urlsafe(32)}" if token else None

    def add_record(directory: Directory) -> None:
        if name in directory.users:
            remedy = "restore" if directory.users[name].removed else "token"
            raise ConflictError(f"the user {name} already exists; see `corpuscle users {remedy} {name}`")
        directory.check_new_name(name)
        context.ensure_first_snapshot()
        now = datetime.now(UTC)
        directory.users[name] = UserRecord(admin=admin, created=now, tokens={hash_token(secret): now} if secret else {})

    directory = _update_as_admin(context, user, add_record, "users add", name=name, admin=admin)
    return NewToken(**dict(_describe_user(directory, name)), token=secret)


def create_token(context: AccessContext, name: str, user: str | None) -> NewToken:
    """Create an additional token for the user `name`. Only its hash is stored."""
    secret = f"cps_{secrets.token_urlsafe(32)}"

    def add_token(directory: Directory) -> None:
        directory.get_user(name).tokens[hash_token(secret)] = datetime.now(UTC)

    directory = _update_as_admin(
        context, user, add_token, "users token", name=name, id=hash_token(secret)[:_TOKEN_ID_CHARS]
    )
    return NewToken(**dict(_describe_user(directory, name)), token=secret)


def revoke_tokens(context: AccessContext, name: str, id: str | None, user: str | None) -> User:
    """Revoke the token `id` of the user `name`, or all of their tokens if `id` is None."""

    def remove_tokens(directory: Directory) -> None:
        record = directory.get_user(name)
        remaining_tokens = {
            digest: created for digest, created in record.tokens.items() if id and digest[:_TOKEN_ID_CHARS] != id
        }
        if id and remaining_tokens == record.tokens:
            raise NotFoundError(f"{name} has no token with that id; `corpuscle users list` lists the ids")
        record.tokens = remaining_tokens

    directory = _update_as_admin(context, user, remove_tokens, "users revoke", name=name, id=id)
    return _describe_user(directory, name)


def set_admin(context: AccessContext, name: str, admin: bool, user: str | None) -> User:
    """Grant or revoke the admin role of the user `name`."""

    def set_flag(directory: Directory) -> None:
        directory.get_user(name).admin = admin

    directory = _update_as_admin(context, user, set_flag, "users admin", name=name, admin=admin)
    return _describe_user(directory, name)


def remove_user(context: AccessContext, name: str, user: str | None) -> User:
    """Remove the user `name`, with their tokens, group memberships and shares. The name remains reserved."""

    def remove_record(directory: Directory) -> None:
        directory.users[name] = UserRecord(removed=True, created=directory.get_user(name).created)
        directory.groups = {
            group: [member for member in members if member != name] for group, members in directory.groups.items()
        }
        _drop_shares(directory, name)

    directory = _update_as_admin(context, user, remove_record, "users remove", name=name)
    return _describe_user(directory, name)


def restore_user(context: AccessContext, name: str, user: str | None) -> User:
    """Reactivate the removed user `name`, without their former tokens, groups or shares."""

    def restore_record(directory: Directory) -> None:
        record = directory.users.get(name) or directory.get_user(name)  # `get_user` raises for an unknown name
        record.removed = False

    directory = _update_as_admin(context, user, restore_record, "users restore", name=name)
    return _describe_user(directory, name)


def list_users(context: AccessContext, user: str | None) -> Listing[User]:
    """List all users, including removed ones. The caller must be an admin."""
    directory = context.directory.get_directory()
    directory.require_admin(user)
    items = [_describe_user(directory, name) for name in sorted(directory.users)]
    return Listing[User](items=items, total=len(items))


def add_to_group(context: AccessContext, group: str, members: list[str], user: str | None) -> UserGroup:
    """Add `members` to `group`, and create the group if it does not exist."""

    def add_members(directory: Directory) -> None:
        if group not in directory.groups:
            directory.check_new_name(group)
        for member in members:
            directory.get_user(member)
        directory.groups[group] = sorted({*directory.groups.get(group, []), *members})

    directory = _update_as_admin(context, user, add_members, "groups add", group=group, members=members)
    return UserGroup(name=group, members=directory.groups[group])


def remove_from_group(context: AccessContext, group: str, members: list[str] | None, user: str | None) -> UserGroup:
    """Remove `members` from `group`. Without `members`, delete the group and its shares."""

    def remove_members(directory: Directory) -> None:
        if group not in directory.groups:
            raise NotFoundError(f"there is no group {group!r}; `corpuscle groups list` lists the groups")
        if non_members := set(members or ()) - set(directory.groups[group]):
            raise NotFoundError(
                f"{group} has no member {min(non_members)!r}; `corpuscle groups list` lists the members"
            )
        if members:
            directory.groups[group] = [member for member in directory.groups[group] if member not in members]
        else:
            del directory.groups[group]
            _drop_shares(directory, group)

    directory = _update_as_admin(context, user, remove_members, "groups remove", group=group, members=members)
    return UserGroup(name=group, members=directory.groups.get(group, []))


def list_groups(context: AccessContext, user: str | None) -> Listing[UserGroup]:
    """List the groups and their members. The caller must be an admin."""
    directory = context.directory.get_directory()
    directory.require_admin(user)
    items = [UserGroup(name=name, members=members) for name, members in sorted(directory.groups.items())]
    return Listing[UserGroup](items=items, total=len(items))


def get_caller(context: AccessContext, user: str | None) -> CurrentUser:
    """Return the caller's account and upload limit."""
    caller = (
        _describe_user(context.directory.get_directory(), user)
        if user
        else User(name="operator", admin=True, home=None)
    )
    return CurrentUser(**dict(caller), max_upload_bytes=context.settings.max_upload_bytes)


def list_grantees(context: AccessContext, user: str | None) -> GranteeNames:
    """Return the names of the users and groups with which a path can be shared."""
    directory = context.directory.get_directory()
    return GranteeNames(users=sorted(directory.active_users), groups=[EVERYONE, *sorted(directory.groups)])
