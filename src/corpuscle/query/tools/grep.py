"""The grep tool."""

from typing import Annotated, Unpack

from pydantic import Field

from corpuscle.query.context import QueryContext
from corpuscle.query.grep.file_search import find_matching_files
from corpuscle.query.grep.line_matching import LineMatch, build_line_regex, find_matches_per_document
from corpuscle.query.metadata.summaries import summarize_files
from corpuscle.query.tools.declaration import MAX_TEXT_CHARS, Filters, Flag, Folder, declare_tool
from corpuscle.query.tools.pagination import All, Cursor, Limit
from corpuscle.schemas.results import Listing, Result
from corpuscle.schemas.status import Status
from corpuscle.utils.formatting import format_count

_DOCUMENTS_PER_BATCH = 200

ContextLines = Annotated[
    int, Field(ge=0, le=50, description="Lines to show around each match."), Flag("--context", "-C")
]


class GrepHit(Result):
    path: str
    title: str | None
    status: str
    backlinks: int = Field(description="The number of other files that refer to it.")
    matches: list[LineMatch] = []
    match_count: int | None = Field(None, description="The number of matching lines, including those not shown.")

    def render(self) -> str:
        """Format the path and its matching lines."""
        omitted_count = (self.match_count or 0) - len(self.matches)
        omission_note = (
            [f"  … and {format_count(omitted_count, 'more line')}; read the file with this pattern"]
            if omitted_count
            else []
        )
        details = [
            self.title,
            self.status != Status.OK and self.status,
            self.backlinks and format_count(self.backlinks, "backlink"),
        ]
        # Empty if only paths are listed.
        summary = "; ".join(str(detail) for detail in details if detail and self.matches)
        return "\n".join(
            [
                f"{self.path}  ({summary})" if summary else self.path,
                *(match.render() for match in self.matches),
                *omission_note,
            ]
        )


@declare_tool(name="grep")
def grep_documents(
    query_context: QueryContext,
    pattern: Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARS, description="A regular expression.")],
    folder: Folder = "/",
    ignore_case: Annotated[bool, Field(description="Ignore case."), Flag("--ignore-case", "-i")] = False,
    fixed: Annotated[
        bool, Field(description="Treat the pattern as literal text."), Flag("--fixed-strings", "-F")
    ] = False,
    files_only: Annotated[bool, Field(description="List paths only."), Flag("--files-with-matches", "-l")] = False,
    context: ContextLines = 0,
    max_count: Annotated[
        int, Field(ge=1, description="The maximum number of lines per file."), Flag("--max-count", "-m")
    ] = 10,
    limit: Limit = 50,
    cursor: Cursor = None,
    all: All = False,
    total: Annotated[bool, Field(description="Count all matching files, even if that is slow.")] = False,
    **filters: Unpack[Filters],
) -> Listing[GrepHit]:
    """Find the lines that match a regular expression, in every document."""
    regex = build_line_regex(pattern, ignore_case, fixed)
    selection = query_context.select_files(folder, **filters)
    matching_files = find_matching_files(selection, regex, int(cursor or 0), None if all else limit, total)
    summaries = zip(
        query_context.catalog.columns.get_values("path", matching_files.rows),
        summarize_files(query_context, matching_files.rows),
        strict=True,
    )
    hits = [GrepHit(path=path, **summary._asdict()) for path, summary in summaries]
    hits_to_read = 0 if files_only else len(hits)
    for start in range(0, hits_to_read, _DOCUMENTS_PER_BATCH):
        documents = list(map(query_context.read_document_at, matching_files.rows[start : start + _DOCUMENTS_PER_BATCH]))
        for index, matches_and_count in enumerate(
            find_matches_per_document(documents, regex, context, None if all else max_count), start
        ):
            hits[index].matches, hits[index].match_count = matches_and_count
    notes = (
        [f"{format_count(selection.unreadable_count, 'file')} in scope had no text to search"]
        if selection.unreadable_count
        else []
    )
    return Listing[GrepHit](items=hits, total=matching_files.total, next=matching_files.cursor, notes=notes)
