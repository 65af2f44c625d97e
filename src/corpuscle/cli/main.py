"""The `corpuscle` command."""

import errno
import io
import os
import sys
from typing import Annotated

import typer

from corpuscle.cli.commands import access, ask, discovery, ingest, maintenance, review, serve, tools, workspace
from corpuscle.cli.output import print_message
from corpuscle.cli.termination import exit_on_sigterm
from corpuscle.cli.verbose import VerboseGroup
from corpuscle.schemas.errors import BadArgumentsError, CorpuscleError

app = typer.Typer(cls=VerboseGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for commands in (
    ingest,
    tools,
    ask,
    review,
    discovery,
    workspace,
    access,
    serve,
    maintenance,
):
    commands.register_commands(app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"corpuscle {version('corpuscle')}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Explore a bucket of documents like a file system, and get answers with checked citations."""


def main() -> None:
    """Run the CLI. An expected error prints one line and exits with 1, or with 2 for bad arguments."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # JSON requires UTF-8 in every locale
    try:
        with exit_on_sigterm():
            app(prog_name="corpuscle")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        location = error.filename or "TMPDIR, the cache or the output directory"
        print_message(
            f"corpuscle: cannot write to {location} ({os.strerror(error.errno)}); free space and rerun the command"
        )
        sys.exit(1)
    except CorpuscleError as error:
        print_message(f"corpuscle: {' '.join(str(error).splitlines())}")
        sys.exit(2 if isinstance(error, BadArgumentsError) else 1)
