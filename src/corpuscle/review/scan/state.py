"""Tracks the model's verdict on each window, and derives each file's verdict."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from corpuscle.review.scan.classifier import ClassificationJob, ClassificationResult, WindowVerdict
from corpuscle.review.scan.windows import ScanWindows
from corpuscle.schemas.errors import UnavailableError

UNREAD, SKIP, MAYBE, UNUSABLE, RELEVANT = range(5)  # a content's state is the maximum over its windows
_MAX_UNUSABLE_BEFORE_FIRST_VERDICT = 200  # windows; stops the scan early if the model never returns a verdict
_STATE_BY_VERDICT = {"skip": SKIP, "maybe": MAYBE, "relevant": RELEVANT}
_UNREAD_REASONS = {
    "capped": "not read: the scan stopped at its token cap",
    "failed": "not read: the model server failed on it",
}

WindowRequest = tuple[int, NDArray[np.int64]]  # a content index and its windows to classify, best first
ClassifyJobs = Callable[
    [Iterable[ClassificationJob]], Iterator[tuple[ClassificationJob, ClassificationResult | None]]
]  # None: the model failed on that job


class VerdictCache(Protocol):
    """Window verdicts that persist between runs."""

    def get_verdict(self, content_id: str, window: tuple[int, int]) -> WindowVerdict | None:
        """Return the cached verdict on `window` of `content_id`, or None."""

    def put_verdict(self, content_id: str, window: tuple[int, int], verdict: WindowVerdict) -> None:
        """Cache `verdict` for `window` of `content_id`."""


class ScanState:
    """The state of each window in a scan. Its boolean properties are masks over contents."""

    def __init__(
        self,
        windows: ScanWindows,
        criterion: str,
        classify_jobs: ClassifyJobs,
        verdict_cache: VerdictCache | None = None,
    ) -> None:
        self.windows = windows
        self._criterion = criterion
        self._classify_jobs = classify_jobs
        self._verdict_cache = verdict_cache
        self.states = np.zeros(len(windows.spans), np.int8)
        # By content: the verdict that has a quote or a failure reason.
        self.verdict_details: dict[int, WindowVerdict] = {}
        self.quoted_chunks: list[int] = []
        self.failed = np.zeros(windows.contents.height, np.bool_)
        self._has_verdict = False
        self._unusable_count = 0
        self._content_ids = windows.contents["content_id"]
        self._catalog_rows = windows.contents["row"].to_numpy()

    def _reduce_by_content(self, ufunc: np.ufunc) -> NDArray[np.int8]:
        return ufunc.reduceat(self.states, self.windows.first_windows[:-1]) if len(self.states) else self.states

    @property
    def relevant(self) -> NDArray[np.bool_]:
        return np.equal(self._reduce_by_content(np.maximum), RELEVANT)

    @property
    def incomplete(self) -> NDArray[np.bool_]:
        """The contents that are not known to be relevant, and have an unread window."""
        return np.equal(self._reduce_by_content(np.minimum), UNREAD) & ~self.relevant

    @property
    def unknown(self) -> NDArray[np.bool_]:
        """The contents that are not known to be relevant, and had a failed call or an unusable reply."""
        return (self.failed | np.equal(self._reduce_by_content(np.maximum), UNUSABLE)) & ~self.relevant

    @property
    def undecided(self) -> NDArray[np.bool_]:
        """The contents for which the model's own verdict is "maybe"."""
        return np.equal(self._reduce_by_content(np.maximum), MAYBE) & ~self.failed

    @property
    def attempted(self) -> NDArray[np.bool_]:
        """The contents that were sent to the model, in this run or in a cached one."""
        return self.failed | np.not_equal(self._reduce_by_content(np.maximum), UNREAD)

    def request_unread_windows(self, contents: Iterable[int], scores: NDArray[np.float32]) -> Iterator[WindowRequest]:
        """Yield a request for all unread windows of each of `contents`, by descending `scores`."""
        for content in contents:
            windows = self.windows.get_content_windows(content)
            windows = windows[self.states[windows] == UNREAD]
            yield content, windows[np.argsort(-scores[windows], kind="stable")]

    def apply_cached_verdicts(self, request: WindowRequest) -> WindowRequest | None:
        """Record the cached verdicts for `request`, and return what remains to classify, or None."""
        content, windows = request
        uncached_windows = []
        for window in windows:
            verdict = (
                self._verdict_cache.get_verdict(self._content_ids[int(content)], self._get_span(window))
                if self._verdict_cache
                else None
            )
            if verdict is None:
                uncached_windows.append(window)
            elif self._record_verdict(content, window, verdict) == RELEVANT:
                return None
        return (content, np.array(uncached_windows)) if uncached_windows else None

    def build_job(self, request: WindowRequest) -> ClassificationJob:
        """Return the model job for `request`."""
        return ClassificationJob(
            self._criterion, int(self._catalog_rows[request[0]]), [self._get_span(window) for window in request[1]]
        )

    def classify_windows(
        self, requests: Iterable[WindowRequest], advance: Callable[[int], None] = lambda _: None
    ) -> bool:
        """Classify `requests`, which name each content at most once. Return False if the token cap stopped it."""
        pending_requests: dict[int, WindowRequest] = {}
        is_exhausted = False

        def generate_jobs() -> Iterator[ClassificationJob]:
            nonlocal is_exhausted
            for request in map(self.apply_cached_verdicts, requests):
                if request is None:
                    advance(1)
                else:
                    job = self.build_job(request)
                    pending_requests[job.catalog_row] = request
                    yield job
            is_exhausted = True

        for job, result in self._classify_jobs(generate_jobs()):
            content, windows = pending_requests.pop(job.catalog_row)
            self.failed[content] = result is None
            for window, verdict in zip(windows, result.window_verdicts if result else [], strict=False):
                self._record_verdict(content, window, verdict)
                if self._verdict_cache and not verdict.reason:  # unusable replies are retried by the next run
                    self._verdict_cache.put_verdict(self._content_ids[int(content)], self._get_span(window), verdict)
            if not self._has_verdict and self._unusable_count >= _MAX_UNUSABLE_BEFORE_FIRST_VERDICT:
                reason = next(iter(self.verdict_details.values())).reason
                raise UnavailableError(
                    f"the model gave no usable verdict for the first {self._unusable_count} passages ({reason}); "
                    "check the model server or use another model, then rerun"
                )
            advance(1)
        return is_exhausted and not pending_requests

    def _get_span(self, window: int) -> tuple[int, int]:
        start, end = self.windows.spans[window].tolist()
        return start, end

    def _record_verdict(self, content: int, window: int, verdict: WindowVerdict) -> int:
        code = UNUSABLE if verdict.reason else _STATE_BY_VERDICT[verdict.verdict]
        self.states[window] = code
        self._has_verdict |= code != UNUSABLE
        self._unusable_count += code == UNUSABLE
        if verdict.quote:
            first_chunk, end = self.windows.first_chunks[window : window + 2]
            starts = self.windows.chunks["start"][first_chunk:end].to_numpy()
            self.quoted_chunks.append(first_chunk + max(0, starts.searchsorted(sum(verdict.quote) // 2, "right") - 1))
        if verdict.quote or verdict.reason:
            self.verdict_details[int(content)] = verdict
        return code

    def build_verdict_table(self, is_capped: bool) -> pl.DataFrame:
        """Return one row per selected file, with the columns of ScanItem, sorted by verdict and then by path."""
        selection = self.windows.selection
        is_incomplete = self.incomplete
        content_states = self._reduce_by_content(np.maximum)
        is_interrupted = is_incomplete & (self.failed | is_capped)
        codes = np.where(is_interrupted, MAYBE, np.maximum(content_states, SKIP))
        has_no_verdict = self.unknown | (is_interrupted & (content_states < MAYBE))
        decider_codes = np.where(has_no_verdict, 2, is_incomplete & (content_states < MAYBE))
        details = []
        for content, verdict in self.verdict_details.items():
            quote = None
            page = None
            if verdict.quote:
                document = selection.context.read_document_at(self._catalog_rows[content])
                quote = document.markdown[slice(*verdict.quote)]
                page = document.get_page_number(verdict.quote[0])
            details.append((self._content_ids[content], quote, page, verdict.reason))
        contents = pl.DataFrame(
            {
                "content_id": self._content_ids,
                "verdict": pl.Series(["", "skip", "maybe", "maybe", "relevant"]).gather(codes),
                "by": pl.Series(["model", "ranker", None]).gather(decider_codes),
                "unread": pl.Series([None, *_UNREAD_REASONS.values()]).gather(
                    np.where(is_interrupted, 1 + self.failed, 0)
                ),
            }
        ).join(
            pl.DataFrame(
                details,
                {"content_id": pl.String, "quote": pl.String, "page": pl.Int64, "problem": pl.String},
                orient="row",
            ),
            on="content_id",
            how="left",
        )
        status_reason = pl.concat_str("status", "reason", separator=": ", ignore_nulls=True)
        is_not_fully_parsed = pl.col("verdict").is_null() | (pl.col("status") != "ok")
        return (
            selection.files.select("path", "content_id", "status", "reason")
            .join(contents, on="content_id", how="left")
            .select(
                "path",
                pl.col("verdict").fill_null("unreadable"),
                "by",
                "quote",
                "page",
                pl.coalesce("problem", "unread", pl.when(is_not_fully_parsed).then(status_reason)).alias("reason"),
                "content_id",
            )
            .sort(pl.col("verdict").cast(pl.Enum(["relevant", "maybe", "unreadable", "skip"])), "path")
        )
