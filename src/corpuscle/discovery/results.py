"""The requests and results of legal discovery."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from corpuscle.schemas.results import Listing, Result
from corpuscle.utils.formatting import format_count, format_counts

Dedupe = Literal["none", "matter", "custodian"]

# The scan verdicts that count as found in both `tag` and `sample`, so that the validated set is the produced one.
FOUND_VERDICTS = ("relevant",)

_FileNameComponent = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,39}$")]
_Delimiter = Annotated[str, Field(pattern=r"^[^A-Za-z0-9\r\n ]$")]


def _format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Right-align every column except the last."""
    widths = [max(len(row[index]) for row in rows) for index in range(len(rows[0]) - 1)]
    return ["  ".join([*map(str.rjust, row, widths, strict=False), row[-1]]) for row in rows]


def _format_family_count(family_count: int) -> str:
    return f"{family_count:,} {'family' if family_count == 1 else 'families'}"


class DiscoveryRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class DocumentFilter(DiscoveryRequest):
    """Selects the documents that meet all of these conditions."""

    folder: str = "/"
    since: str | int | None = None
    until: str | int | None = None
    query: str | None = None
    tag: list[str] | str = Field([], description="Select documents that have any of these tags.")
    dedupe: Dedupe | None = Field(None, description="Defaults to the matter's setting.")


class MatterRequest(DiscoveryRequest):
    """Changes to a matter. Omitted fields are unchanged, and an empty file name removes that list."""

    timezone: str | None = None
    custodian_level: int | None = Field(None, ge=0, le=20)
    dedupe: Dedupe | None = None
    custodians: str | None = None
    families: str | None = None
    hashes: str | None = None


class VolumeSummary(Result):
    volume: str
    first: str
    last: str
    documents: int
    snapshot: int
    time: datetime
    by: str


class MatterReport(Result):
    snapshot: int
    timezone: str
    custodian_level: int
    dedupe: Dedupe
    documents: int
    families: int
    unsearchable: int
    undated: int
    excluded: int = Field(description="Files on the hash list.")
    hashes: int
    custodians: dict[str, int]
    volumes: list[VolumeSummary]

    def render(self) -> str:
        """Format the result as text."""
        return "\n".join(
            [
                f"Snapshot {self.snapshot}: {format_count(self.documents, 'document')} "
                f"in {_format_family_count(self.families)}; "
                f"{self.unsearchable:,} unsearchable, {self.undated:,} undated.",
                f"Time zone: {self.timezone}. Duplicates removed across: {self.dedupe}.",
                f"Hash list: {self.hashes:,} {'entry' if self.hashes == 1 else 'entries'}, "
                f"{format_count(self.excluded, 'file')} excluded.",
                f"Custodians (folder level {self.custodian_level}): {format_counts(self.custodians)}.",
                *(
                    f"{volume.volume}: {volume.first} to {volume.last}, on {volume.time:%Y-%m-%d} by {volume.by}"
                    for volume in self.volumes
                ),
            ]
        )


class DocumentItem(Result):
    control_number: str
    path: str
    family: str = Field(description="The control number of the family's head.")
    parent: str | None
    custodian: str | None
    date: datetime | None
    status: str
    md5: str | None
    sha256: str | None
    duplicate_of: str | None
    all_custodians: list[str]
    all_paths: list[str]
    tags: list[str]
    thread: str | None = None
    inclusive: str | None = Field(None, description="What this mail contains that no later mail in its thread does.")
    near_group: str | None = None
    similarity: float | None = None

    def render(self) -> str:
        """Format the result as text."""
        labels = [
            self.duplicate_of and f"duplicate of {self.duplicate_of}",
            self.thread and f"thread {self.thread}{f', inclusive: {self.inclusive}' if self.inclusive else ''}",
            self.near_group and f"{self.similarity:.0%} similar to {self.near_group}",
            *self.tags,
        ]
        date = f"{self.date:%Y-%m-%d}" if self.date else "undated"
        indent = "  " if self.parent else ""
        annotation = "; ".join(filter(None, labels))
        suffix = f"  ({annotation})" if annotation else ""
        return f"{self.control_number}  {date:10}  {indent}{self.path}{suffix}"


class TermItem(Result):
    query: str
    documents: int
    with_family: int
    unique: int = Field(description="Documents that no other term matches.")
    read_as: str


class TermReport(Listing[TermItem]):
    union: int
    union_with_family: int
    searched: int
    unsearchable: int
    proximity_rule: str
    timezone: str
    dedupe: Dedupe
    scope: str
    snapshot: int

    def get_summary(self) -> dict[str, str | int]:
        """Return the counts and settings that apply to the whole report, by label."""
        return {
            "Documents searched": self.searched,
            "Unsearchable files": self.unsearchable,
            "Scope": self.scope,
            "Duplicates removed across": self.dedupe,
            "Time zone": self.timezone,
            "Proximity rule": self.proximity_rule,
            "Snapshot": self.snapshot,
        }

    def render(self) -> str:
        """Format the result as text."""
        rows = [("documents", "with family", "unique", "term, as parsed")]
        rows += [
            (f"{item.documents:,}", f"{item.with_family:,}", f"{item.unique:,}", item.read_as) for item in self.items
        ]
        rows += [(f"{self.union:,}", f"{self.union_with_family:,}", "", "(any term)")]
        summary = (
            f"{name}: {value:,}" if isinstance(value, int) else f"{name}: {value}"
            for name, value in self.get_summary().items()
        )
        return "\n".join([*_format_table(rows), "", *summary, *self.notes])


class TagRequest(DiscoveryRequest):
    tag: str = Field(max_length=100)
    paths: list[str] = Field(
        [], max_length=100_000, description="Documents to tag. A folder or mailbox selects all of its documents."
    )
    query: str | None = Field(None, description="A query in the syntax of `match`.")
    folder: str = "/"
    family: bool = Field(False, description="Include the families of the selected documents.")
    remove: bool = False
    note: str = Field("", max_length=2000, description="For a privileged document, its basis on the privilege log.")


class ClawbackItem(Result):
    """A document of an earlier volume that the privilege rules would now withhold."""

    bates: str
    volume: str
    path: str | None = Field(description="The path of the file or of a copy. Null if it was deleted or edited.")
    withheld: str = Field(description="`in full`, or `native only`.")
    cause: str

    def render(self) -> str:
        """Format the result as text."""
        return f"  {self.bates}  {self.volume}  {self.path or '(deleted or edited since)'}  ({self.cause})"


class TagReport(Result):
    tag: str
    documents: int
    changed: int
    privileged: bool = Field(description="Whether productions withhold documents with this tag.")
    clawback: list[ClawbackItem] = Field([], description="Produced documents that would now be withheld.")
    notes: list[str]

    def render(self) -> str:
        """Format the result as text."""
        summary = f"{self.tag}: changed on {self.changed:,} of {format_count(self.documents, 'document')}"
        return "\n".join([summary, *self.notes, *(item.render() for item in self.clawback)])


class TagItem(Result):
    tag: str
    documents: int
    by: str
    time: datetime
    note: str
    removed: bool = False

    def render(self) -> str:
        """Format the result as text."""
        summary = f"{self.tag} {'removed from' if self.removed else 'on'} {format_count(self.documents, 'document')}"
        return f"{self.time:%Y-%m-%d %H:%M}  {self.by}  {summary}{f'  ({self.note})' if self.note else ''}"


class TagListing(Listing[TagItem]):
    known: list[str] = Field(description="Every tag in use.")


class SampleRequest(DocumentFilter):
    out: str
    size: int = Field(400, ge=1, le=100_000, description="The sample size per stratum.")
    seed: int = Field(0, ge=0)
    terms: str | None = Field(None, description="The term list that culled the documents.")
    scan: str | None = Field(None, description="The output file of a scan.")
    verdict: list[str] = list(FOUND_VERDICTS)
    found: str | None = Field(None, description="Instead of `scan`, the tag of the documents that were found.")


class Stratum(Result):
    name: str
    documents: int
    sampled: int
    responsive: int | None = None


class IntervalEstimate(Result):
    estimate: float
    low: float
    high: float


class SampleReport(Result):
    sample: str
    snapshot: int
    seed: int
    strata: list[Stratum]
    confidence: float | None = None
    recall: IntervalEstimate | None = None
    precision: IntervalEstimate | None = None
    richness: IntervalEstimate | None = None
    elusion: IntervalEstimate | None = None
    elusion_of_terms: IntervalEstimate | None = None
    elusion_of_review: IntervalEstimate | None = None
    notes: list[str] = []

    def render(self) -> str:
        """Format the result as text."""
        rows = [("documents", "sampled", "responsive", "stratum")]
        for stratum in self.strata:
            responsive = "" if stratum.responsive is None else f"{stratum.responsive:,}"
            rows.append((f"{stratum.documents:,}", f"{stratum.sampled:,}", responsive, stratum.name))
        metrics = [
            f"{name.replace('_', ' ')}: {metric.estimate:.1%} "
            f"({metric.low:.1%} to {metric.high:.1%}, at {self.confidence:.0%})"
            for name, metric in self
            if isinstance(metric, IntervalEstimate)
        ]
        title = f"Sample {self.sample}, of snapshot {self.snapshot} with seed {self.seed}"
        return "\n".join([title, *_format_table(rows), *metrics, *self.notes])


class ProductionRequest(DocumentFilter):
    out: str
    prefix: _FileNameComponent
    volume: _FileNameComponent | None = None
    start: int | None = Field(None, ge=1, le=10**12)
    digits: int = Field(7, ge=1, le=13)
    again: bool = Field(False, description="Include the families that an earlier volume contains.")
    fields: list[str] | str | None = Field(None, description="Each is FIELD, or FIELD=HEADER.")
    separator: _Delimiter = "\x14"
    quote: _Delimiter = "þ"
    newline: _Delimiter = "®"
    encoding: Literal["utf-8", "utf-8-sig", "utf-16"] = "utf-8-sig"
    date_format: str = "%m/%d/%Y"
    path_separator: Literal["\\", "/"] = "\\"


class ProductionReport(Result):
    volume: str
    load_file: str | None
    privilege_log: str
    first: str | None
    last: str | None
    documents: int = Field(description="Rows of the load file, placeholders included.")
    families: int
    natives: int
    placeholders: int
    withheld: dict[str, int] = Field(description="Entries of the privilege log, by cause.")
    clawback: list[ClawbackItem] = Field([], description="Produced documents that would now be withheld.")
    snapshot: int
    notes: list[str]

    def render(self) -> str:
        """Format the result as text."""
        summary = (
            f"{self.volume}: {self.first} to {self.last}; {format_count(self.documents, 'document')} "
            f"in {_format_family_count(self.families)}, with {format_count(self.natives, 'native')} "
            f"and {format_count(self.placeholders, 'placeholder')}\n"
            f"Load file: {self.load_file}"
        )
        withheld = (f"  {number:,} {cause}" for cause, number in self.withheld.items())
        log = f"Privilege log, which is not part of the volume: {self.privilege_log}"
        return "\n".join(
            [
                summary if self.documents else "No volume was written: every document is withheld or already produced.",
                log,
                *withheld,
                *self.notes,
            ]
        )
