"""The tools that list directories: ls and tree."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from corpuscle.query.catalog.catalog import Catalog
from corpuscle.query.catalog.columns import find_insertion_index
from corpuscle.query.catalog.directories import DirectoryLister, SortOrder, get_directory_table, get_file_records
from corpuscle.query.context import QueryContext
from corpuscle.query.metadata.summaries import get_directory_description
from corpuscle.query.tools.declaration import Flag, declare_tool
from corpuscle.query.tools.pagination import All, Cursor, Limit, PageWindow
from corpuscle.schemas.results import Listing, Result
from corpuscle.schemas.status import Status
from corpuscle.utils.formatting import format_bytes, format_count, format_counts
from corpuscle.utils.paths import get_base_name

DirectoryPath = Annotated[str, Field(description="A folder."), Flag()]
Sort = Annotated[SortOrder, Field(description="By name with folders first, newest first, or largest first.")]
Reverse = Annotated[bool, Field(description="Reverse the order."), Flag("--reverse", "-r")]


class DirectoryEntry(Result):
    path: str
    kind: Literal["file", "folder"] = "file"
    size: int
    modified: datetime | None
    status: str | None = None
    reason: str | None = None
    files: int | None = Field(None, description="The number of files below it, at any depth.")

    def format_line(self, label: str) -> str:
        """Format the entry as `label` followed by its file count, size, date and status."""
        details = [format_count(self.files, "file")] if self.files is not None else []
        details += [format_bytes(self.size), *([f"{self.modified:%Y-%m-%d}"] if self.modified else [])]
        if self.status not in (None, Status.OK):
            details.append(f"{self.status}: {self.reason}")
        return f"{label}{'/' if self.kind == 'folder' else ''}  ({', '.join(details)})"

    def render(self) -> str:
        """Format the entry with its full path."""
        return self.format_line(self.path)


class TreeEntry(DirectoryEntry):
    depth: int
    omitted: int = Field(0, description="The number of its entries omitted because of the limit.")

    def render(self) -> str:
        """Format the entry indented by its depth."""
        line = "  " * (self.depth - 1) + self.format_line(get_base_name(self.path) if self.depth > 1 else self.path)
        return f"{line}  [{self.omitted:,} more inside]" if self.omitted else line


class DirectoryListing(Listing[DirectoryEntry]):
    path: str
    description: str | None = Field(None, description="The first paragraph of its README.")
    files: int = Field(0, description="This and the next three fields cover all files below it, at any depth.")
    size: int = 0
    modified: datetime | None = None
    types: dict[str, int] = Field({}, description="File counts for the most common extensions.")

    def render_items(self, render_item: Callable[[Result], str]) -> str:
        """Format the directory's summary and description, then its entries."""
        changed = f", last changed {self.modified:%Y-%m-%d}" if self.modified else ""
        types = format_counts({extension or "without extension": files for extension, files in self.types.items()})
        summary = f"{self.path}: {format_count(self.files, 'file')} ({types}), {format_bytes(self.size)}{changed}"
        entries = super().render_items(render_item)
        return "\n".join(filter(None, [summary if self.files else "", self.description, entries]))


def build_file_entries(catalog: Catalog, rows: NDArray[np.int64]) -> list[DirectoryEntry]:
    """Return a listing entry for each of the catalog `rows`."""
    return [DirectoryEntry(**record) for record in get_file_records(catalog, rows)]


@declare_tool(name="ls")
def list_directory(
    context: QueryContext,
    path: DirectoryPath = "/",
    sort: Sort = "name",
    reverse: Reverse = False,
    limit: Limit = 100,
    cursor: Cursor = None,
    all: All = False,
) -> DirectoryListing:
    """List the folders and files in a folder."""
    catalog = context.catalog
    path = context.catalog.resolve_path(path)
    lister = DirectoryLister(catalog, sort, reverse)
    if not len(entries := lister.list_entries([path])[path]):
        items = build_file_entries(catalog, context.select_files(path).rows)
        return DirectoryListing(path=path, items=items, total=len(items))
    window = PageWindow(len(entries), limit, cursor, all)
    directories = get_directory_table(catalog)
    summary = directories.table.row(find_insertion_index(directories.series["path"], path), named=True)
    summary["types"] = {entry["extension"]: entry["files"] for entry in summary["types"]}
    summary["description"] = get_directory_description(context, path)
    items = [DirectoryEntry(**record) for record in lister.get_records(entries[window.slice])]
    return DirectoryListing(**summary, items=items, total=window.total, next=window.next)


@declare_tool(name="tree")
def list_tree(
    context: QueryContext,
    path: DirectoryPath = "/",
    depth: Annotated[int, Field(ge=1, le=100, description="The number of levels to show.")] = 3,
    sort: Sort = "name",
    reverse: Reverse = False,
    limit: Limit = 200,
    all: All = False,
) -> Listing[TreeEntry]:
    """Show the folders and files below a folder as an outline. Upper levels get the room first."""
    root = context.catalog.resolve_path(path)
    lister = DirectoryLister(context.catalog, sort, reverse)
    children: dict[str, list[TreeEntry]] = {}
    omitted_counts: dict[str, int] = {}
    directories = [root]
    remaining_count = limit
    for level in range(1, depth + 1):
        entries = lister.list_entries(directories)
        # The smallest directories go first, so that larger ones get their unused share of the limit.
        for index, directory in enumerate(sorted(directories, key=lambda directory: len(entries[directory]))):
            entry_count = len(entries[directory])
            if not all:
                entries[directory] = entries[directory][: remaining_count // (len(directories) - index)]
            omitted_counts[directory] = entry_count - len(entries[directory])
            remaining_count -= len(entries[directory])
        records = iter(lister.get_records(np.concatenate([entries[directory] for directory in directories])))
        for directory in directories:
            children[directory] = [TreeEntry(**next(records), depth=level) for _ in entries[directory]]
        directories = [
            entry.path for directory in directories for entry in children[directory] if entry.files is not None
        ]
        if not directories:
            break

    def flatten_tree(directory: str) -> list[TreeEntry]:
        for entry in children.get(directory, []):
            entry.omitted = omitted_counts.get(entry.path, 0)
        return [item for entry in children.get(directory, []) for item in (entry, *flatten_tree(entry.path))]

    items = flatten_tree(root)
    omitted_total = sum(omitted_counts.values())
    notes = []
    if omitted_total:
        notes.append(f"at least {omitted_total:,} entries left out; use ls on a folder, or raise the limit")
    # Omitted directories may contain more entries, so the total is then unknown.
    return Listing[TreeEntry](items=items, total=None if omitted_total else len(items), notes=notes)
