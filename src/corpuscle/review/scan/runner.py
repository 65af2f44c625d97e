"""Runs one scan, from its verdict cache to its report."""

import functools
import logging
from collections.abc import Callable, Iterable

import polars as pl

from corpuscle.query.context import QueryContext
from corpuscle.review.llm_executor import JobDispatcher
from corpuscle.review.response_cache import ResponseCache
from corpuscle.review.results import MAX_RETURNED_ITEMS, Estimate, Recall, ReviewFailedError, ScanReport, ScanRequest
from corpuscle.review.scan import strategy
from corpuscle.review.scan.classifier import PROMPT_VERSION, WindowVerdict, classify_document
from corpuscle.review.scan.report import build_scan_report, describe_scan_failure
from corpuscle.review.scan.state import ScanState
from corpuscle.review.scan.windows import ScanWindows
from corpuscle.storage.object_store import ObjectStore
from corpuscle.tabular.files import check_output, write_table
from corpuscle.utils.formatting import format_count

_logger = logging.getLogger(__name__)


class _StoredVerdictCache:
    def __init__(self, cache: ResponseCache) -> None:
        self._cache = cache

    def get_verdict(self, content_id: str, window: tuple[int, int]) -> WindowVerdict | None:
        cached_value = self._cache.get_value(f"{content_id}:{window}")
        return cached_value and WindowVerdict(cached_value[0], cached_value[1] and tuple(cached_value[1]))

    def put_verdict(self, content_id: str, window: tuple[int, int], verdict: WindowVerdict) -> None:
        self._cache.put_value(f"{content_id}:{window}", verdict[:2])


class ScanRunner:
    """A planned scan of one snapshot."""

    kind = "scan"

    def __init__(
        self, store: ObjectStore, context: QueryContext, model_name: str, request: ScanRequest, *, model_key: str
    ) -> None:
        if request.out:
            check_output(request.out, context.settings.s3_options)
        self.context = context
        self.request = request
        self.model_name = model_name
        self._windows = ScanWindows(context.select_files(request.folder))
        self._criterion = " ".join(request.criterion.split())
        self.model_key = model_key
        self.writes_failed_output = True
        self._cache = ResponseCache(store, context.snapshot, "scans", self._criterion, PROMPT_VERSION, model_key)
        self.size = self._windows.contents.height, "documents" if request.exhaustive else "documents, at most"
        self.all_items = False
        self.table = pl.DataFrame()
        self._previous_run: tuple[Iterable[str], Recall] | None = None

    def reuse_previous_run(self, skipped_ids: Iterable[str], recall: Recall) -> None:
        """Skip the contents that the previous run's ranker skipped. Its `recall` bound on them is still valid."""
        if not self._cache.is_empty:  # an empty cache means that the parser, prompt or model has changed
            self._previous_run = skipped_ids, recall

    def estimate_cost(self) -> Estimate:
        """Estimate the input tokens for reading every uncached window."""
        state = ScanState(self._windows, self._criterion, lambda _: iter(()), _StoredVerdictCache(self._cache))
        window_requests = (
            state.apply_cached_verdicts((content, self._windows.get_content_windows(content)))
            for content in range(self._windows.contents.height)
        )
        token_estimates = [
            state.build_job(window_request).estimated_tokens for window_request in window_requests if window_request
        ]
        caveat = "" if self.request.exhaustive else "; a scan to a recall target reads less"
        basis = f"to read {format_count(len(token_estimates), 'document')} to the end{caveat}"
        return Estimate(
            snapshot=self.context.snapshot.number,
            jobs=len(token_estimates),
            input_tokens=sum(token_estimates),
            basis=basis,
        )

    def _scan_incrementally(
        self, state: ScanState, advance: Callable[[int], None], skipped_ids: Iterable[str], previous: Recall
    ) -> strategy.RelevantCountBounds:
        """Classify every content except `skipped_ids`, and derive the bounds from the `previous` run's recall."""
        request = self.request
        skipped = pl.Series(list(skipped_ids), dtype=pl.String)
        content_mask = ~self._windows.contents["content_id"].is_in(skipped.implode()).to_numpy()
        bounds = strategy.scan_exhaustively(state, request, advance, content_mask)
        relevant_count = int(state.relevant.sum())
        removed_count = len(skipped) - int((~content_mask).sum())
        bounds.lower = relevant_count + max(0, previous.missed[0] - removed_count)
        # The previous bound included the contents classified as "maybe", which `compute_recall` adds again.
        unresolved_count = int(((state.incomplete | state.unknown) & content_mask).sum())
        bounds.upper = relevant_count + unresolved_count + previous.missed[1] - previous.undecided
        bounds.estimate = relevant_count + unresolved_count + max(0, previous.missed_estimate - previous.undecided)
        bounds.sampled_count = previous.sampled
        if bounds.is_capped or request.exhaustive or bounds.meets_target(state, request):
            return bounds
        # The target is no longer met, as when many of the relevant documents were removed.
        return strategy.scan_to_recall_target(state, request, advance)

    def run_review(self, dispatcher: JobDispatcher, advance: Callable[[int], None]) -> ScanReport:
        """Run the scan and write `request.out`. Raise ReviewFailedError if too many documents have no verdict."""
        request = self.request
        _logger.info("scanning %d distinct contents with %s", self._windows.contents.height, self.model_name)
        state = ScanState(
            self._windows,
            self._criterion,
            functools.partial(dispatcher.run_jobs, classify_document),
            _StoredVerdictCache(self._cache),
        )
        with self._cache.flush_in_background():
            if self._previous_run:
                bounds = self._scan_incrementally(state, advance, *self._previous_run)
            elif request.exhaustive:
                bounds = strategy.scan_exhaustively(state, request, advance)
            else:
                bounds = strategy.scan_to_recall_target(state, request, advance)
        report, self.table = build_scan_report(
            state, bounds, request, dispatcher, None if self.all_items else MAX_RETURNED_ITEMS
        )
        _logger.info("scan finished: verdicts %s, model calls %d", report.verdicts, report.usage.calls)
        failure = describe_scan_failure(state, dispatcher)
        if request.out and (self.writes_failed_output or not failure):
            write_table(request.out, self.table, self.context.settings.s3_options)
        if failure:
            raise ReviewFailedError(failure, report)
        return report
