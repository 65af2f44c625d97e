"""The dependencies of operations on uploads, notes, directories and shares."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from corpuscle.access.context import AccessContext
from corpuscle.schemas.settings import Settings

if TYPE_CHECKING:
    from corpuscle.ingest.executor import TaskExecutor
    from corpuscle.query.context import QueryContext


@dataclass(frozen=True)
class WorkspaceContext(AccessContext):
    get_view: Callable[[str | None, int | None], QueryContext]  # by user and snapshot number
    get_latest_view: Callable[[str | None], QueryContext]  # the view that a user's change is checked against
    open_parse_executor: Callable[[str], AbstractContextManager[TaskExecutor]]  # by the path to parse
    embed_and_compact: Callable[[Settings, TaskExecutor, Collection[str]], None]  # takes the ids of new segments
