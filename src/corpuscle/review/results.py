"""The request and result models of scans and batches."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.results import Listing, Result
from corpuscle.schemas.usage import RunUsage
from corpuscle.utils.formatting import format_count, format_counts

Verdict = Literal["relevant", "maybe", "skip", "unreadable"]

DEFAULT_CONCURRENCY = 64
DEFAULT_RECALL = 0.9
DEFAULT_CONFIDENCE = 0.95
DEFAULT_SEED = 0
MAX_RETURNED_ITEMS = 1000
BATCH_TRUNCATION_NOTE = f"The first {MAX_RETURNED_ITEMS:,} rows are returned; pass --all to return every row."


def format_scan_truncation_note(listed_count: int, total_count: int) -> str:
    """Return the note of a scan report that lists only `listed_count` of `total_count` files."""
    return f"The first {listed_count:,} of {total_count:,} files are listed."


# The HTTP request bodies inherit the three *Options models, so none of their fields may name a local file or a URL.
class ReviewOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    folder: str = "/"
    max_tokens: int | None = Field(None, ge=1)


class ScanOptions(BaseModel):
    criterion: str = Field(pattern=r"\S", max_length=2000)
    exhaustive: bool = False
    recall: float = Field(DEFAULT_RECALL, gt=0, lt=1)
    confidence: float = Field(DEFAULT_CONFIDENCE, ge=0.5, lt=1)
    seed: int = Field(DEFAULT_SEED, ge=0)


class BatchOptions(BaseModel):
    each: str | None = Field(None, description="Ask every question of every file that matches this glob.")


class _ReviewRequest(ReviewOptions):
    model_config = ConfigDict(frozen=True)

    out: str | None = None
    concurrency: int = Field(DEFAULT_CONCURRENCY, ge=1, le=4096)


class ScanRequest(ScanOptions, _ReviewRequest):
    pass


class BatchRequest(BatchOptions, _ReviewRequest):
    questions: str
    wide: bool = False


class Estimate(Result):
    """The estimated cost of a run, at four characters per token, excluding cached responses."""

    snapshot: int
    jobs: int
    input_tokens: int
    basis: str

    def render(self) -> str:
        """Return the estimate as one line."""
        return f"About {self.input_tokens:,} input tokens, {self.basis}. Nothing was sent."


class ScanItem(Result):
    path: str
    verdict: Verdict
    by: Literal["model", "ranker"] | None = Field(description="Null if there is no usable verdict; see `reason`.")
    quote: str | None
    page: int | None
    reason: str | None
    content_id: str | None

    def render(self) -> str:
        """Return the verdict, path, quote and reason on one line."""
        detail = f'  p. {self.page}: "{" ".join(self.quote.split())}"' if self.quote else ""
        return f"{self.verdict:10} {self.path}{detail}{f'  ({self.reason})' if self.reason else ''}"


class Recall(Result):
    """The fraction found of the readable documents that the model would classify as relevant.

    `estimate` and `low` count every `unknown` and `undecided` document as relevant and missed.
    """

    estimate: float
    low: float
    high: float
    confidence: float
    target: float | None
    relative_to: str = Field(description="The model's name. Its false negatives are not counted as missed.")
    sampled: int
    unreadable: int
    missed_estimate: float
    missed: tuple[int, int] = Field(description="Lower and upper bounds on the number of relevant documents missed.")
    unknown: int = Field(0, description="Documents for which the model gave no usable verdict.")
    undecided: int = Field(0, description="Documents for which the model's verdict is `maybe`.")

    def render(self) -> str:
        """Return the recall, its bounds and the documents that it does not cover."""
        bounds = f"{self.low:.3f} to {self.high:.3f}"
        if self.low == self.high:
            recall = f"{self.estimate:.3f} (exact)"
        elif self.sampled:
            recall = f"{self.estimate:.3f} ({self.confidence:.0%} interval {bounds}, from a sample of {self.sampled:,})"
        else:
            recall = bounds
        sentences = [
            f"Recall {recall}, relative to the judge, {self.relative_to}, "
            f"and beside {format_count(self.unreadable, 'unreadable file')}."
        ]
        if self.unknown or self.undecided:
            sentences.append(
                f"The lower bound counts as missed {format_count(self.unknown, 'document')} with no usable verdict "
                f"and {self.undecided:,} judged maybe."
            )
        return " ".join(sentences)


class ScanReport(Listing[ScanItem]):
    criterion: str
    snapshot: int
    verdicts: dict[str, int]
    recall: Recall
    usage: RunUsage

    def render_items(self, render_item: Callable[[Result], str]) -> str:
        """Return the files that were not skipped, each formatted by `render_item`, and then the totals."""
        item_lines = [render_item(item) for item in self.items if item.verdict != "skip"]
        return "\n".join(
            [
                *item_lines,
                f"Files: {format_counts(self.verdicts)}.",
                self.recall.render(),
                self.usage.render(),
                *self.notes,
            ]
        )


class Score(Result):
    right: int
    scored: int

    def render(self) -> str:
        """Return the score as one line."""
        return f"Score: {self.right:,} of {self.scored:,} match the expected answer ({self.right / self.scored:.0%})."


class BatchReport(Listing[dict[str, Any]]):
    snapshot: int
    out: str | None
    statuses: dict[str, int]
    score: Score | None
    usage: RunUsage

    def render(self) -> str:
        """Return the status counts, score, usage and notes."""
        rows = format_count(sum(self.statuses.values()), "row")
        lines = [f"{rows}{f' written to {self.out}' if self.out else ''}: {format_counts(self.statuses)}."]
        return "\n".join([*lines, *([self.score.render()] if self.score else []), self.usage.render(), *self.notes])


class ReviewFailedError(UnavailableError):
    """The model gave no usable reply for too many documents or questions. `report` has the partial results.

    The message names no server or bucket unless the run's user is an admin.
    """

    def __init__(self, message: str, report: ScanReport | BatchReport) -> None:
        super().__init__(message)
        self.report = report
