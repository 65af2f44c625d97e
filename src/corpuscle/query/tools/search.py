"""The search tool."""

from typing import Annotated, Unpack

from pydantic import Field

from corpuscle.query.context import QueryContext
from corpuscle.query.metadata.summaries import FileSummary, summarize_files
from corpuscle.query.metadata.versions import DocumentVersion, list_other_versions
from corpuscle.query.search import retrieval
from corpuscle.query.search.pipeline import rank_by_name, rank_results
from corpuscle.query.search.query import ResultUnit, SearchMode, SearchQuery
from corpuscle.query.search.snippets import build_snippet
from corpuscle.query.search.version_grouping import ResultGroup
from corpuscle.query.segments.document import get_line_number
from corpuscle.query.tools.arguments import MAX_TEXT_CHARS, Filters, Flag
from corpuscle.query.tools.declaration import Folder, declare_tool
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.results import Listing, Result
from corpuscle.schemas.status import Status
from corpuscle.utils.formatting import format_count

_MAX_LISTED_COPIES = 10


class SearchHit(Result):
    path: str
    page: int
    line: int
    start: int = Field(description="The 0-based character offset of the matching passage in the Markdown.")
    end: int
    score: float = Field(description="Orders the hits of one search. It is not comparable across searches.")
    snippet: str
    highlights: list[tuple[int, int]] = Field(description="The start and end offsets of query words in the snippet.")
    heading: str | None
    title: str | None
    status: str
    backlinks: int = Field(description="The number of files that refer to this one.")
    copies: list[str] = Field(description="Up to ten other paths in scope with the same content.")
    versions: list[DocumentVersion] = Field(description="Its near-identical versions in scope, newest first.")
    via: str | None = Field(description="A higher-ranked hit whose passage refers to this file.")

    def render(self) -> str:
        """Format the path, the page, related files and the highlighted snippet."""
        text = self.snippet
        for start, end in reversed(self.highlights):
            text = f"{text[:start]}**{text[start:end]}**{text[end:]}"
        related_paths = {
            "also at": self.copies,
            "newer:": [version.path for version in self.versions if version.newer],
            "older:": [version.path for version in self.versions if not version.newer],
            "via": [self.via] if self.via else [],
        }
        details = [
            self.title,
            self.status != Status.OK and self.status,
            self.backlinks and format_count(self.backlinks, "backlink"),
        ]
        details += [f"{label} {', '.join(paths)}" for label, paths in related_paths.items() if paths]
        summary = "; ".join(str(detail) for detail in details if detail)
        header = f"{self.path}  p. {self.page}{f'  ({summary})' if summary else ''}"
        return f"{header}\n  {text.replace('** **', ' ').replace('****', '')}".rstrip()


class SearchResult(Listing[SearchHit]):
    vector_coverage: float = Field(description="The fraction of the searched text that has vectors, from 0 to 1.")


def _build_hit(
    query: SearchQuery,
    group: ResultGroup,
    summary: FileSummary,
    via_document_index: int | None,
    term_weights: dict[str, float],
) -> SearchHit:
    passage, score, catalog_rows, version_rows = group
    paths = query.context.catalog.paths
    markdown = query.get_markdown(passage.document_index)
    end = min(len(markdown), passage.start + passage.length)
    text, highlights = build_snippet(markdown[passage.start : end], term_weights)
    return SearchHit(
        path=paths.item(catalog_rows[0]),
        page=passage.page,
        line=get_line_number(markdown, passage.start),
        start=passage.start,
        end=end,
        score=score,
        snippet=text,
        highlights=highlights,
        heading=passage.heading,
        **summary._asdict(),
        copies=[paths.item(copy_row) for copy_row in catalog_rows[1 : _MAX_LISTED_COPIES + 1]],
        versions=list_other_versions(query.context, version_rows, catalog_rows[0]) if len(version_rows) > 1 else [],
        via=None if via_document_index is None else paths.item(query.get_catalog_row(via_document_index)),
    )


@declare_tool(name="search")
def search_documents(
    context: QueryContext,
    query: Annotated[str, Field(pattern=r"\S", max_length=MAX_TEXT_CHARS, description="Words, or a question.")],
    folder: Folder = "/",
    top: Annotated[int, Field(ge=1, le=1000, description="The number of results."), Flag("--top", "-k")] = 10,
    mode: Annotated[
        SearchMode, Field(description="Rank by keywords, by vectors, by both, or by names and titles.")
    ] = "hybrid",
    per: Annotated[ResultUnit, Field(description="Return one result per document or per page.")] = "document",
    rerank: Annotated[
        bool,
        Field(description="In hybrid mode, rerank by names, structure and references."),
        Flag("--rerank/--no-rerank"),
    ] = True,
    cross_encoder: Annotated[
        bool, Field(description="Rerank the top passages with a cross-encoder model. Slow.")
    ] = False,
    **filters: Unpack[Filters],
) -> SearchResult:
    """Rank documents or pages by their words, meaning, names and references."""
    selection = context.select_files(folder, **filters)
    vector_coverage = retrieval.compute_vector_coverage(selection)
    notes = list(selection.notes)
    uses_vectors = mode in ("hybrid", "semantic")
    if vector_coverage < 1 and uses_vectors:
        if not vector_coverage and mode == "semantic":
            raise BadRequestError(
                "no selected file has vectors yet; use --mode keyword, or ingest without --no-vectors"
            )
        notes.append(f"{int(vector_coverage * 100)}% of the scope has vectors; the rest is found by its words alone")
    search_query = SearchQuery(
        selection, query, with_vectors=uses_vectors and vector_coverage > 0 and bool(selection.parts)
    )
    if mode == "names":
        groups, term_weights = rank_by_name(search_query, top)
        via_by_document = dict[int, int]()
    else:
        groups, via_by_document = rank_results(search_query, mode, per, top, rerank=rerank, cross_encoder=cross_encoder)
        term_weights = search_query.weights if groups else {}
    summaries = summarize_files(context, [group.catalog_rows[0] for group in groups])
    hits = [
        _build_hit(search_query, group, summary, via_by_document.get(group.passage.document_index), term_weights)
        for group, summary in zip(groups, summaries, strict=True)
    ]
    return SearchResult(items=hits, total=len(hits), notes=notes, vector_coverage=vector_coverage)
