"""Commands that upload, write and organize files."""

import sys
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Annotated, Any

import typer
from typer import Argument, Option

from corpuscle.cli.command_factory import define_command
from corpuscle.cli.options import CorpusOption, LimitOption, SnapshotOption, UserOption, UserOptions
from corpuscle.corpus.corpus import Corpus
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.results import Result
from corpuscle.workspace.notes import decode_note

PathArgument = Annotated[str, Argument(help="A path in the corpus.")]
ExpectedVersionOption = Annotated[
    int | None, Option(help="The version that you read. If it is stale, nothing is changed.")
]
DescriptionOption = Annotated[str | None, Option(help="A description of the folder's purpose.")]
TemplateOption = Annotated[str | None, Option(help="The initial Markdown of new notes in and below the folder.")]


@define_command(UserOptions)
def upload_file(
    corpus: Corpus,
    file: Annotated[Path, Argument(exists=True, dir_okay=False, help="A file on this machine.")],
    path: Annotated[str, Argument(help="The destination path or folder in the corpus.")],
    version: ExpectedVersionOption = None,
    **options: Any,
) -> Result:
    """Run `upload`. If `path` is a folder, the file keeps its name."""
    if path.endswith("/") or (not PurePath(path).suffix and corpus.is_folder(path, **options)):
        path = f"{path}/{file.name}"
    with file.open("rb") as stream:
        data = stream.read(corpus.settings.max_upload_bytes + 1)  # one extra byte triggers the size check
    return corpus.upload(path, data, version, **options)


@define_command(UserOptions)
def write_note(
    corpus: Corpus,
    path: Annotated[str, Argument(help="The note's path, ending in .md.")],
    text: Annotated[
        str | None, Argument(help="The note's text. Defaults to standard input, or else the folder's template.")
    ] = None,
    version: ExpectedVersionOption = None,
    **options: Any,
) -> Result:
    """Run `write`, reading standard input if `text` is `-`, or is omitted and input is piped."""
    if text == "-" or (text is None and not sys.stdin.isatty()):
        text = decode_note(sys.stdin.buffer.read(), "standard input") or None
    return corpus.write(path, text, version, **options)


@define_command(UserOptions)
def edit_note(
    corpus: Corpus,
    path: PathArgument,
    old: Annotated[str, Option(help="The text to replace, which must occur exactly once.")],
    new: Annotated[str, Option(help="The replacement text.")],
    version: ExpectedVersionOption = None,
    **options: Any,
) -> Result:
    """Run `edit`."""
    return corpus.edit(path, old, new, version, **options)


@define_command(UserOptions)
def create_folder(
    corpus: Corpus,
    path: PathArgument,
    description: DescriptionOption = None,
    template: TemplateOption = None,
    **options: Any,
) -> Result:
    """Run `mkdir`."""
    return corpus.mkdir(path, description, template, **options)


@define_command(UserOptions)
def describe_folder(
    corpus: Corpus,
    path: PathArgument,
    description: DescriptionOption = None,
    template: TemplateOption = None,
    **options: Any,
) -> Result:
    """Run `describe`."""
    return corpus.describe(path, description, template, **options)


@define_command(UserOptions)
def move_path(
    corpus: Corpus,
    path: PathArgument,
    to: Annotated[str, Argument(help="The full destination path.")],
    version: ExpectedVersionOption = None,
    **options: Any,
) -> Result:
    """Run `move`."""
    return corpus.move(path, to, version, **options)


@define_command(UserOptions)
def rename_path(
    corpus: Corpus,
    path: PathArgument,
    name: Annotated[str, Argument(help="The new name.")],
    version: ExpectedVersionOption = None,
    **options: Any,
) -> Result:
    """Run `rename`."""
    return corpus.rename(path, name, version, **options)


@define_command(UserOptions)
def delete_path(
    corpus: Corpus,
    path: PathArgument,
    recursive: Annotated[bool, Option("--recursive", "-r", help="Delete a folder and its contents.")] = False,
    version: ExpectedVersionOption = None,
    **options: Any,
) -> Result:
    """Run `delete`."""
    return corpus.delete(path, recursive, version, **options)


@define_command(UserOptions)
def get_details(corpus: Corpus, path: PathArgument, **options: Any) -> Result:
    """Run `details`."""
    return corpus.details(path, **options)


@define_command(UserOptions)
def list_versions(corpus: Corpus, path: PathArgument, limit: LimitOption = 50, **options: Any) -> Result:
    """Run `history`."""
    return corpus.history(path, limit, **options)


def download_file(
    path: PathArgument,
    out: Annotated[Path, Option(help="A new file on this machine, or - for standard output.")],
    corpus: CorpusOption = None,
    snapshot: SnapshotOption = None,
    user: UserOption = None,
) -> None:
    """Run `download`. An existing file at `out` is never overwritten."""
    data = Corpus(corpus).download(path, snapshot, user=user)
    try:
        with sys.stdout.buffer if str(out) == "-" else out.open("xb") as file:
            file.write(data)
    except OSError as error:
        raise BadRequestError(f"cannot write to {out}: {error.strerror}; pass a different --out") from error


def register_commands(app: typer.Typer) -> None:
    """Add the workspace commands to `app`. Their help texts are the docstrings of the `Corpus` methods."""
    commands: dict[str, Callable[..., None]] = {
        "upload": upload_file,
        "write": write_note,
        "edit": edit_note,
        "mkdir": create_folder,
        "describe": describe_folder,
        "move": move_path,
        "rename": rename_path,
        "delete": delete_path,
        "details": get_details,
        "history": list_versions,
        "download": download_file,
    }
    for name, function in commands.items():
        app.command(name, help=getattr(Corpus, name).__doc__, rich_help_panel="Uploads and notes")(function)
