"""Selects the windows to classify: all of them, or enough to reach a recall target with a statistical bound."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from corpuscle.review.results import Recall, ScanRequest
from corpuscle.review.scan.state import SKIP, UNREAD, ScanState
from corpuscle.schemas.errors import BadRequestError

_logger = logging.getLogger(__name__)

MAX_RANKED_CHUNKS = 5_000_000  # their word features are kept in memory
_MIN_BATCH_SIZE = 8
_MIN_PLATEAU_WINDOWS = 40

AdvanceProgress = Callable[[int], None]


@dataclass
class RelevantCountBounds:
    """Bounds on the number of contents that the model would classify as relevant, whether found or not.

    `upper` and `estimate` include the contents with no usable verdict, but not those classified as "maybe".
    """

    lower: int
    upper: int
    estimate: float | None = None
    sampled_count: int = 0
    is_capped: bool = False

    def meets_target(self, state: ScanState, request: ScanRequest) -> bool:
        """Return whether the scan may stop: the bound meets `request.recall`, apart from what reading cannot resolve.

        That is the contents judged "maybe", and those with no usable verdict if they alone rule the target out.
        """
        relevant_count = int(state.relevant.sum())
        unknown_count = int(state.unknown.sum())
        allowed_misses = _compute_allowed_misses(relevant_count, request)
        max_misses = min(self.upper - relevant_count, int((state.incomplete | state.unknown).sum()))
        return max_misses - (unknown_count if unknown_count > allowed_misses else 0) <= allowed_misses

    def compute_recall(self, state: ScanState, request: ScanRequest, model_name: str) -> Recall:
        """Convert these bounds to a recall interval, counting unknown and undecided contents as missed."""
        relevant_count = int(state.relevant.sum())
        unknown_count = int(state.unknown.sum())
        undecided_count = int(state.undecided.sum())
        unresolved_count = int((state.incomplete | state.unknown | state.undecided).sum())
        upper = min(
            max(self.upper, relevant_count + unknown_count) + undecided_count, relevant_count + unresolved_count
        )
        lower = min(max(self.lower, relevant_count), upper)
        estimated_total = upper if self.estimate is None else min(max(self.estimate + undecided_count, lower), upper)
        estimate, low, high = (relevant_count / total if total else 1.0 for total in (estimated_total, upper, lower))
        return Recall(
            estimate=estimate,
            low=low,
            high=high,
            confidence=request.confidence,
            target=None if request.exhaustive else request.recall,
            relative_to=model_name,
            sampled=self.sampled_count,
            unreadable=state.windows.selection.unreadable_count,
            missed_estimate=estimated_total - relevant_count,
            missed=(lower - relevant_count, upper - relevant_count),
            unknown=unknown_count,
            undecided=undecided_count,
        )


def _compute_allowed_misses(relevant_count: int, request: ScanRequest) -> int:
    return math.floor(relevant_count * (1 - request.recall) / request.recall + 1e-9)


def scan_exhaustively(
    state: ScanState, request: ScanRequest, advance: AdvanceProgress, content_mask: NDArray[np.bool_] | None = None
) -> RelevantCountBounds:
    """Classify every content, or those in `content_mask`, in search rank order in case the token cap is reached."""
    windows = state.windows
    scores = windows.compute_window_scores(windows.search_chunks(request.criterion))
    order = windows.rank_contents(scores)
    is_finished = state.classify_windows(
        state.request_unread_windows(
            (content for content in order if content_mask is None or content_mask[content]), scores
        ),
        advance,
    )
    return RelevantCountBounds(0, windows.contents.height, is_capped=not is_finished)


def scan_to_recall_target(state: ScanState, request: ScanRequest, advance: AdvanceProgress) -> RelevantCountBounds:
    """Alternate between classifying top-ranked windows and a random sample of the rest, until the target is met."""
    windows = state.windows
    if windows.chunks.height > MAX_RANKED_CHUNKS:
        raise BadRequestError(
            f"a scan to a recall target supports at most {MAX_RANKED_CHUNKS:,} chunks, and {request.folder} has "
            f"{windows.chunks.height:,}; scan a subfolder, or pass --exhaustive"
        )
    if len(windows.spans) <= _MIN_PLATEAU_WINDOWS:
        return scan_exhaustively(state, request, advance)
    from corpuscle.review.scan.active_learning import ActiveLearningRanker
    from corpuscle.utils import sampling_bounds

    ranker = ActiveLearningRanker(windows, windows.search_chunks(request.criterion), request.seed)

    def score_windows() -> NDArray[np.float32]:
        skipped_chunks = np.flatnonzero(state.states[windows.window_of_chunk] == SKIP)
        return windows.compute_window_scores(
            ranker.score_chunks(np.sort(np.array(state.quoted_chunks, np.int64)), skipped_chunks)
        )

    bounds = RelevantCountBounds(0, windows.contents.height)
    round_number = 0
    unknown_in_bound = 0
    while True:
        round_number += 1
        if not _classify_top_windows(state, request, score_windows, round_number, advance):
            bounds.is_capped = True
            return bounds
        relevant_count = int(state.relevant.sum())
        remaining = np.flatnonzero(state.incomplete & ~state.unknown)
        # Contents with no usable verdict are not sampled: each one counts as a miss.
        unknown_before = int(state.unknown.sum())
        risk = sampling_bounds.compute_round_risk(request.confidence, round_number)
        allowed_misses = _compute_allowed_misses(relevant_count, request)
        tolerable_misses = allowed_misses - unknown_before if unknown_before <= allowed_misses else allowed_misses
        size = sampling_bounds.compute_sample_size(len(remaining), tolerable_misses, risk)
        _logger.info(
            "scan round %d: %d relevant; sampling %d of %d contents", round_number, relevant_count, size, len(remaining)
        )
        sample = np.random.default_rng([request.seed, round_number]).permutation(remaining)[:size]
        bounds.is_capped = not state.classify_windows(state.request_unread_windows(sample, score_windows()), advance)
        if bounds.is_capped:
            return bounds
        bounds.sampled_count += size
        # A sampled content with no verdict counts as irrelevant for `lower` and as relevant for `upper`.
        hit_count = int(state.relevant[sample].sum())
        unknown_count = int(state.unknown[sample].sum())
        remaining_lower = (
            sampling_bounds.compute_relevant_bounds(len(remaining), size, hit_count, risk)[0] if size else 0
        )
        bounds.lower = max(bounds.lower, relevant_count + remaining_lower)
        remaining_upper = (
            sampling_bounds.compute_relevant_bounds(len(remaining), size, hit_count + unknown_count, risk)[1]
            if size
            else len(remaining)
        )
        # An earlier round's bound does not cover the contents that have become unknown outside its sample.
        previous_upper = bounds.upper + unknown_before - unknown_in_bound
        bounds.upper = min(previous_upper, relevant_count + unknown_before + remaining_upper)
        unknown_in_bound = unknown_before + unknown_count
        bounds.estimate = (
            relevant_count + unknown_before + (hit_count + unknown_count) * len(remaining) / size if size else None
        )
        if bounds.meets_target(state, request) or not (state.incomplete & ~state.unknown).any():
            return bounds


def _classify_top_windows(
    state: ScanState,
    request: ScanRequest,
    score_windows: Callable[[], NDArray[np.float32]],
    round_number: int,
    advance: AdvanceProgress,
) -> bool:
    """Classify the best unread window of the top contents in growing batches, until the relevant count plateaus.

    Return False if the token cap was reached.
    """
    windows = state.windows
    history: list[tuple[int, int]] = []  # windows read, and contents found, after each batch
    read_count = 0
    while True:
        relevant_count = int(state.relevant.sum())
        history.append((read_count, relevant_count))
        plateau_length = max(_MIN_PLATEAU_WINDOWS * round_number, read_count // 3)
        earlier_counts = [count for position, count in history if position <= read_count - plateau_length]
        if earlier_counts and relevant_count - earlier_counts[-1] <= relevant_count * (1 - request.recall) / 5:
            return True
        candidates = np.flatnonzero(
            (state.states == UNREAD) & (state.incomplete & ~state.failed)[windows.content_of_window]
        )
        if not len(candidates):
            return True
        candidates = candidates[np.argsort(-score_windows()[candidates], kind="stable")]
        first_indexes = np.sort(np.unique(windows.content_of_window[candidates], return_index=True)[1])
        # In a large scope, the batch is large enough to keep the server saturated most of the time.
        size = max(_MIN_BATCH_SIZE, read_count // 6, min(4 * request.concurrency, windows.contents.height // 200))
        batch = candidates[first_indexes[:size]]
        if not state.classify_windows(
            ((windows.content_of_window[window], np.array([window])) for window in batch), advance
        ):
            return False
        read_count += len(batch)
