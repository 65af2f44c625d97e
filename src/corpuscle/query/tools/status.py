"""The status tool."""

from datetime import datetime

from corpuscle.query.context import QueryContext
from corpuscle.query.search import retrieval
from corpuscle.query.tools.declaration import declare_tool
from corpuscle.schemas.results import Result
from corpuscle.utils.formatting import format_bytes, format_count, format_counts


class CorpusStatus(Result):
    corpus: str
    snapshot: int
    created: datetime
    sources: dict[str, str | None]
    files: int
    bytes: int
    statuses: dict[str, int]
    documents: int
    chunks: int
    embedder: str
    vector_coverage: float

    def render(self) -> str:
        """Format the status as a few lines."""
        return "\n".join(
            [
                f"{self.corpus}: snapshot {self.snapshot}, of {self.created:%Y-%m-%d %H:%M} UTC",
                *(f"  {mount} from {uri}" if uri else f"  {mount}" for mount, uri in self.sources.items()),
                f"{format_count(self.files, 'file')}, {format_bytes(self.bytes)}: {format_counts(self.statuses)}",
                f"{format_count(self.documents, 'distinct document')} in {format_count(self.chunks, 'chunk')}",
                f"{int(self.vector_coverage * 100)}% have vectors, from {self.embedder}",
            ]
        )


@declare_tool(name="status")
def get_status(context: QueryContext) -> CorpusStatus:
    """Summarize the corpus: its sources, its file counts by status, and its vector coverage."""
    all_files = context.select_files()
    snapshot = context.snapshot
    return CorpusStatus(
        corpus=context.uri if context.access.admin else "corpus",
        snapshot=snapshot.number,
        created=snapshot.created,
        sources={
            mount: snapshot.sources[mount].uri if context.access.admin else None for mount in context.catalog.mounts
        },
        files=all_files.files.height,
        bytes=int(all_files.files["size"].sum()),
        statuses=dict(all_files.files["status"].value_counts(sort=True).iter_rows()),
        documents=sum(part.documents.size for part in all_files.parts),
        chunks=retrieval.count_chunks(all_files)[0],
        embedder=snapshot.embedder.model,
        vector_coverage=retrieval.compute_vector_coverage(all_files),
    )
