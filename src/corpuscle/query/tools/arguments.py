"""Arguments that many tools share."""

from datetime import date, datetime
from typing import Annotated, TypedDict

from pydantic import Field

MAX_TEXT_CHARS = 10_000  # of a pattern, query or question


class Flag:
    """Gives the command-line option names of an argument. With no names, the argument is positional."""

    def __init__(self, *names: str) -> None:
        self.names = names


_OneOrMore = str | list[str] | None
_Date = str | datetime | date | int | None
_Size = int | str | None


class Filters(TypedDict, total=False):
    """A tool accepts these as `**filters: Unpack[Filters]`, and passes them to `QueryContext.select_files`."""

    glob: Annotated[
        _OneOrMore, Field(description="Only paths that match this glob; a leading ! negates it."), Flag("--glob", "-g")
    ]
    type: Annotated[_OneOrMore, Field(description="Only these extensions, such as pdf."), Flag("--type", "-t")]
    since: Annotated[_Date, Field(description="Only files dated in or after 2024, 2024-03 or 2024-03-15.")]
    until: Annotated[_Date, Field(description="Only files dated in or before a year, month or day.")]
    min_size: Annotated[_Size, Field(description="Only files of at least this size, such as 10kB.")]
    max_size: Annotated[_Size, Field(description="Only files of at most this size.")]
    where: Annotated[
        _OneOrMore,
        Field(
            description="FIELD=VALUE (also != < <= > >= and ~ for contains) on title, author, a metadata or path field."
        ),
        Flag("--where", "-w"),
    ]
    path_pattern: Annotated[str | None, Field(description="Maps folder names to fields, such as {client}/{year}/**.")]
