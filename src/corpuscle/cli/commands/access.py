"""Commands that manage users, groups, shares and the audit log."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from corpuscle.cli.command_factory import define_command
from corpuscle.cli.options import AllOption, LimitOption, UserOptions
from corpuscle.corpus.corpus import Corpus
from corpuscle.schemas.results import Result

GranteeOption = Annotated[str, Option("--with", help="A user, a group or `everyone`.", metavar="NAME")]
UserNameArgument = Annotated[str, Argument(help="The user's name.")]
GroupNameArgument = Annotated[str, Argument(help="The group's name.")]
FolderArgument = Annotated[str, Argument(help="A folder in the corpus.")]
RoleOption = Annotated[
    Literal["reader", "owner"], Option(help="A reader can read the folder; an owner can also change and share it.")
]
MembersArgument = Annotated[list[str] | None, Argument(help="User names.")]

users_app = typer.Typer(no_args_is_help=True, help="Manage users and their tokens.")
groups_app = typer.Typer(no_args_is_help=True, help="Manage groups of users, for sharing.")


@users_app.command("add", help=Corpus.add_user.__doc__)
@define_command(UserOptions)
def add_user(
    corpus: Corpus,
    name: UserNameArgument,
    admin: Annotated[bool, Option("--admin", help="Let the user read and change everything.")] = False,
    token: Annotated[bool, Option(help="Create a token. A user who signs in with OIDC does not need one.")] = True,
    **options: Any,
) -> Result:
    """Run `users add`."""
    return corpus.add_user(name, admin, token, **options)


@users_app.command("list", help=Corpus.users.__doc__)
@define_command(UserOptions)
def list_users(corpus: Corpus, **options: Any) -> Result:
    """Run `users list`."""
    return corpus.users(**options)


@users_app.command("token", help=Corpus.new_token.__doc__)
@define_command(UserOptions)
def create_token(corpus: Corpus, name: UserNameArgument, **options: Any) -> Result:
    """Run `users token`."""
    return corpus.new_token(name, **options)


@users_app.command("revoke", help=Corpus.revoke.__doc__)
@define_command(UserOptions)
def revoke_tokens(
    corpus: Corpus,
    name: UserNameArgument,
    id: Annotated[str | None, Option(help="Revoke only the token with this id from `users list`.")] = None,
    **options: Any,
) -> Result:
    """Run `users revoke`."""
    return corpus.revoke(name, id, **options)


@users_app.command("admin", help=Corpus.set_admin.__doc__)
@define_command(UserOptions)
def set_admin(
    corpus: Corpus,
    name: UserNameArgument,
    off: Annotated[bool, Option("--off", help="Remove the user's admin role.")] = False,
    **options: Any,
) -> Result:
    """Run `users admin`."""
    return corpus.set_admin(name, not off, **options)


@users_app.command("remove", help=Corpus.remove_user.__doc__)
@define_command(UserOptions)
def remove_user(corpus: Corpus, name: UserNameArgument, **options: Any) -> Result:
    """Run `users remove`."""
    return corpus.remove_user(name, **options)


@users_app.command("restore", help=Corpus.restore_user.__doc__)
@define_command(UserOptions)
def restore_user(corpus: Corpus, name: UserNameArgument, **options: Any) -> Result:
    """Run `users restore`."""
    return corpus.restore_user(name, **options)


@groups_app.command("add", help=Corpus.add_to_group.__doc__)
@define_command(UserOptions)
def add_to_group(corpus: Corpus, group: GroupNameArgument, members: MembersArgument = None, **options: Any) -> Result:
    """Run `groups add`."""
    return corpus.add_to_group(group, members or [], **options)


@groups_app.command("remove", help=Corpus.remove_from_group.__doc__)
@define_command(UserOptions)
def remove_from_group(
    corpus: Corpus, group: GroupNameArgument, members: MembersArgument = None, **options: Any
) -> Result:
    """Run `groups remove`."""
    return corpus.remove_from_group(group, members, **options)


@groups_app.command("list", help=Corpus.groups.__doc__)
@define_command(UserOptions)
def list_groups(corpus: Corpus, **options: Any) -> Result:
    """Run `groups list`."""
    return corpus.groups(**options)


@define_command(UserOptions)
def share_folder(
    corpus: Corpus, folder: FolderArgument, to: GranteeOption, role: RoleOption = "reader", **options: Any
) -> Result:
    """Run `share`."""
    return corpus.share(folder, to, role, **options)


@define_command(UserOptions)
def unshare_folder(corpus: Corpus, folder: FolderArgument, to: GranteeOption, **options: Any) -> Result:
    """Run `unshare`."""
    return corpus.unshare(folder, to, **options)


@define_command(UserOptions)
def list_shares(corpus: Corpus, folder: FolderArgument = "/", **options: Any) -> Result:
    """Run `shares`."""
    return corpus.shares(folder, **options)


@define_command(UserOptions)
def list_audit_events(
    corpus: Corpus,
    by: Annotated[str | None, Option(help="Show only this user's events.", metavar="USER")] = None,
    action: Annotated[str | None, Option(help="Show only this action, such as read, ask, share or download.")] = None,
    path: Annotated[str | None, Option("--in", help="Show only events on this file or folder.")] = None,
    since: Annotated[datetime | None, Option(help="Show only events since this time, in UTC.")] = None,
    limit: LimitOption = 100,
    all: AllOption = False,
    **options: Any,
) -> Result:
    """Run `audit`."""
    return corpus.audit(by, action, path, since, limit, all, **options)


def register_commands(app: typer.Typer) -> None:
    """Add the access commands to `app`. Their help texts are the docstrings of the `Corpus` methods."""
    app.add_typer(users_app, name="users", rich_help_panel="People")
    app.add_typer(groups_app, name="groups", rich_help_panel="People")
    commands: dict[str, Callable[..., None]] = {
        "share": share_folder,
        "unshare": unshare_folder,
        "shares": list_shares,
        "audit": list_audit_events,
    }
    for name, function in commands.items():
        app.command(name, help=getattr(Corpus, name).__doc__, rich_help_panel="People")(function)
