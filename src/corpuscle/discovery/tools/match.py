"""The `match` tool, which evaluates a Boolean or proximity query exactly."""

from typing import Annotated, Unpack

import numpy as np
from pydantic import Field

from corpuscle.query.context import QueryContext
from corpuscle.query.tools.declaration import MAX_TEXT_CHARS, Filters, Folder, declare_tool
from corpuscle.query.tools.pagination import All, Cursor, Limit, PageWindow
from corpuscle.schemas.results import Listing, Result
from corpuscle.utils.formatting import format_count


class MatchedDocument(Result):
    path: str

    def render(self) -> str:
        """Return the document's path."""
        return self.path


class MatchListing(Listing[MatchedDocument]):
    read_as: str = Field(description="The query in canonical form, with explicit parentheses.")

    def render_footer(self) -> list[str]:
        """Return the hit count, followed by the standard footer without its line for an empty listing."""
        footer = super().render_footer()
        return [
            f"{format_count(self.total or 0, 'document')} for {self.read_as}",
            *(footer if self.items else footer[1:]),
        ]


@declare_tool(name="match")
def match_documents(
    context: QueryContext,
    query: Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARS, description='Such as: a* w/5 ("b c" OR d)')],
    folder: Folder = "/",
    family: Annotated[bool, Field(description="Add the mail and the attachments that go with each hit.")] = False,
    limit: Limit = 50,
    cursor: Cursor = None,
    all: All = False,
    **filters: Unpack[Filters],
) -> MatchListing:
    """Find and count every document that matches exactly: AND, OR, NOT, phrases, wildcards, w/N, pre/N and fields."""
    from corpuscle.discovery.matter.documents import MatterDocuments
    from corpuscle.discovery.matter.population import select_population
    from corpuscle.discovery.terms.evaluation import match_terms
    from corpuscle.discovery.terms.parser import parse_term

    term = parse_term(query)
    documents = MatterDocuments(context)
    mask, notes = select_population(documents, folder, filters)
    (hits,) = match_terms(documents, mask, [term])
    rows = np.flatnonzero(documents.expand_to_families(hits) if family else hits)
    if unsearchable_count := int(np.count_nonzero(mask & documents.is_unsearchable)):
        notes.append(f"{format_count(unsearchable_count, 'document')} in scope had no text to search")
    window = PageWindow(len(rows), limit, cursor, all)
    items = [MatchedDocument(path=path) for path in context.catalog.paths.gather(rows[window.slice])]
    return MatchListing(items=items, total=len(rows), next=window.next, notes=notes, read_as=str(term))
