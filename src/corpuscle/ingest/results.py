"""The results of an ingest or a refresh."""

from datetime import datetime

from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.results import Listing, Result
from corpuscle.schemas.standing_reports import StandingReport
from corpuscle.utils.formatting import format_bytes, format_count, format_counts


class IngestCounts(Result):
    added: int = 0
    changed: int = 0
    removed: int = 0
    unchanged: int = 0
    left_out: int = 0  # by globs and tombstones
    files_to_read: int = 0
    bytes_to_read: int = 0
    resumed: int = 0  # files that an interrupted run had already read
    parsed: int = 0
    pages: int = 0
    stale: int = 0
    statuses: dict[str, int] = {}
    error: str | None = None

    def render(self) -> str:
        """Format the counts of added, changed, removed and unchanged files."""
        left_out = f", {self.left_out:,} left out" if self.left_out else ""
        return (
            f"{self.added:,} added, {self.changed:,} changed, {self.removed:,} removed, "
            f"{self.unchanged:,} unchanged{left_out}"
        )


class SourceReport(IngestCounts):
    mount: str
    uri: str
    include: list[str] = []  # the persisted globs
    exclude: list[str] = []

    def render(self) -> str:
        """Format the source's counts, or its error, as one line."""
        return f"  {self.mount}: {self.error or super().render()}"


class IngestReport(IngestCounts):
    """The counts are totals over `sources`."""

    snapshot: int | None = None
    started: datetime
    dry_run: bool = False
    embedded: int = 0
    compacted: int = 0  # segments
    sources: list[SourceReport] = []
    standing: list[StandingReport] = []  # not stored with the report, because they contain answers
    text_seconds: float = 0.0
    seconds: float = 0.0

    def render(self) -> str:
        """Format the summary and the reports of the standing questions."""
        return "\n".join([self.render_summary(), *(question.render() for question in self.standing)])

    def render_summary(self) -> str:
        """Format the report without the standing questions, so that it contains no document text."""
        snapshot_label = f"Snapshot {self.snapshot}" if self.snapshot else "No snapshot"
        title = "Dry run" if self.dry_run else snapshot_label
        lines = [f"{title}: {super().render()}."]
        if len(self.sources) > 1:
            lines += [source.render() for source in self.sources]
        for source in self.sources:
            for verb, globs in (("includes only", source.include), ("excludes", source.exclude)):
                if globs:
                    lines.append(f"{source.mount} {verb} {', '.join(map(repr, globs))}.")
        if self.dry_run:
            lines.append(
                f"It would read {format_count(self.files_to_read, 'file')}, {format_bytes(self.bytes_to_read)}."
            )
            return "\n".join(lines)
        if self.resumed:
            lines.append(f"An interrupted run had already read {format_count(self.resumed, 'file')}.")
        lines.append(
            f"Parsed {format_count(self.parsed, 'document')} ({format_count(self.pages, 'page')}) and embedded "
            f"{format_count(self.embedded, 'chunk')} in {self.seconds:.1f} s; text was searchable after "
            f"{self.text_seconds:.1f} s."
        )
        stale = f"; {self.stale:,} could not be fetched and keep their earlier text" if self.stale else ""
        lines.append(f"Files: {format_counts(self.statuses)}{stale}.")
        if self.compacted:
            lines.append(f"Compacted {format_count(self.compacted, 'segment')}.")
        return "\n".join(lines)


class RunFailedError(UnavailableError):
    """A run failed, possibly after committing part of its work. `report` has the details."""

    def __init__(self, report: IngestReport) -> None:
        super().__init__(report.error)
        self.report = report


class IngestReportListing(Listing[IngestReport]):
    def render(self) -> str:
        """Format one line per run."""
        lines = (
            f"{run.started:%Y-%m-%d %H:%M} UTC  {run.seconds:7.1f} s  snapshot {run.snapshot or '-'}  "
            + (f"FAILED: {run.error}" if run.error else IngestCounts.render(run))
            for run in self.items
        )
        return "\n".join([*lines, *self.render_footer()])
