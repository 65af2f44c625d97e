"""The pagination arguments that tools share."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from corpuscle.query.tools.declaration import Flag
from corpuscle.schemas.errors import BadArgumentsError

_CURSOR = "^[0-9]{1,15}$"

Limit = Annotated[
    int, Field(ge=1, le=10_000, description="The maximum number of items to return."), Flag("--limit", "-n")
]
Cursor = Annotated[str | None, Field(pattern=_CURSOR, description="The `next` value of the previous result.")]
All = Annotated[bool, Field(description="Return everything, with no limit.")]


@dataclass(frozen=True)
class PageWindow:
    """The page that a call requests from a list of `total` items."""

    total: int
    limit: int
    cursor: str | None
    all: bool

    def __post_init__(self) -> None:
        if self.cursor and not re.match(_CURSOR, self.cursor):
            raise BadArgumentsError(f"cursor must be the `next` value of the previous result, got {self.cursor!r}")

    @property
    def slice(self) -> slice:
        start = min(int(self.cursor or 0), self.total)
        return slice(start, self.total if self.all else min(start + self.limit, self.total))

    @property
    def next(self) -> str | None:
        return str(self.slice.stop) if self.slice.stop < self.total else None
