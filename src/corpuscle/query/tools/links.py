"""The links tool."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from corpuscle.query.catalog.columns import ColumnTable
from corpuscle.query.context import QueryContext
from corpuscle.query.metadata.summaries import summarize_files
from corpuscle.query.references import graph
from corpuscle.query.references.listing import Reference, build_references
from corpuscle.query.references.suggestions import Suggestion, suggest_links
from corpuscle.query.tools.declaration import Flag, declare_tool
from corpuscle.query.tools.pagination import All, Cursor, Limit, PageWindow
from corpuscle.schemas.errors import BadArgumentsError
from corpuscle.schemas.results import Listing, Result
from corpuscle.utils.formatting import format_count

_MAX_SUGGESTION_FILES = 200  # per call, because each file is read to find the titles that it mentions


class LinkNode(Result):
    path: str
    target: None = None
    text: str = Field(description="The title of the file.")
    backlinks: int = Field(description="The number of files that refer to it.")
    links: int = Field(description="The number of files that it refers to.")

    def render(self) -> str:
        """Format the path, the title and the reference counts."""
        return f"{self.path}  {self.text + '  ' if self.text else ''}({self.backlinks} in, {self.links} out)"


class LinkListing(Listing[Reference | LinkNode | Suggestion]):
    pass


def _find_rows_in_ranges(columns: ColumnTable, name: str, ranges: list[range]) -> NDArray[np.int64]:
    """Return the rows whose value in the sorted column `name` is in one of `ranges`."""
    row_slices = (columns.find_value_range(name, value_range.start, value_range.stop - 1) for value_range in ranges)
    return np.concatenate([np.arange(rows.start, rows.stop) for rows in row_slices])


def _build_nodes(context: QueryContext, rows: list[int]) -> list[LinkNode]:
    paths = context.catalog.paths
    degrees = graph.get_degrees(context.catalog)
    return [
        LinkNode(path=paths[row], text=summary.title or "", **degrees.table.row(row, named=True))
        for row, summary in zip(rows, summarize_files(context, rows), strict=True)
    ]


def _list_suggestions(context: QueryContext, rows: list[int], start: int, limit: int | None) -> LinkListing:
    """Return a page of link suggestions. The cursor counts files, because suggestions are computed on demand."""
    items: list[Suggestion] = []
    end = start
    while end < len(rows) and (limit is None or (len(items) < limit and end - start < _MAX_SUGGESTION_FILES)):
        items += suggest_links(context, rows[end])
        end += 1
    if end >= len(rows):
        return LinkListing(items=[*items], total=None if start else len(items))
    notes = [f"{format_count(len(rows) - end, 'file')} not examined yet, so there may be more suggestions"]
    return LinkListing(items=[*items], total=None, next=str(end), notes=notes)


@declare_tool(name="links")
def list_links(
    context: QueryContext,
    path: Annotated[str, Field(description="A file, or a folder for every file below it."), Flag()] = "/",
    back: Annotated[bool, Field(description="List incoming references instead.")] = False,
    dead: Annotated[bool, Field(description="List references whose target is not in the corpus.")] = False,
    orphans: Annotated[bool, Field(description="List files with no incoming references.")] = False,
    hubs: Annotated[bool, Field(description="List the files with the most incoming and outgoing references.")] = False,
    suggest: Annotated[bool, Field(description="Suggest links to add or repair.")] = False,
    folder: Annotated[
        str | None, Field(description="Equivalent to passing a folder as the path."), Flag("--in")
    ] = None,
    limit: Limit = 100,
    cursor: Cursor = None,
    all: All = False,
) -> LinkListing:
    """List what a document refers to: links, attachments, exhibits and documents that it names."""
    if back + dead + orphans + hubs + suggest > 1:
        raise BadArgumentsError("pass at most one of back, dead, orphans, hubs and suggest")
    if folder and path != "/":
        raise BadArgumentsError("give a path or a folder, not both")
    path = context.catalog.resolve_path(folder or path)
    catalog_row = context.catalog.find_row(path)
    descendant_rows = context.catalog.find_rows_below(path)
    row_ranges = [descendant_rows] if catalog_row is None else [range(catalog_row, catalog_row + 1)]
    if catalog_row is not None and (dead or orphans or hubs or suggest):
        row_ranges.append(descendant_rows)  # a container's members

    if orphans or hubs or suggest:
        rows = np.concatenate([np.arange(row_range.start, row_range.stop) for row_range in row_ranges])
        if suggest:
            return _list_suggestions(context, rows.tolist(), int(cursor or 0), None if all else limit)
        backlink_counts, link_counts = (
            graph.get_degrees(context.catalog)[name][rows] for name in ("backlinks", "links")
        )
        if hubs:
            degrees = backlink_counts + link_counts
            rows = rows[np.argsort(-degrees, kind="stable")[: np.count_nonzero(degrees)]]
        else:
            rows = rows[backlink_counts == 0]
            rows = rows[~np.isin(rows, context.catalog.unreadable_rows)]
        window = PageWindow(len(rows), limit, cursor, all)
        return LinkListing(
            items=[*_build_nodes(context, rows[window.slice].tolist())], total=window.total, next=window.next
        )

    if back:
        incoming_edges = graph.get_incoming_edges(context.catalog)
        edge_rows = incoming_edges["edge"][_find_rows_in_ranges(incoming_edges, "target_row", row_ranges)]
    else:
        edge_rows = _find_rows_in_ranges(graph.get_edges(context.catalog), "row", row_ranges)
        if dead:
            is_dead = graph.get_edges(context.catalog).table.select(graph.IS_DEAD).to_series()
            edge_rows = edge_rows[is_dead.gather(edge_rows).to_numpy()]
    window = PageWindow(len(edge_rows), limit, cursor, all)
    references = build_references(context, graph.get_edges(context.catalog).table[edge_rows[window.slice]])
    return LinkListing(items=[*references], total=window.total, next=window.next)
