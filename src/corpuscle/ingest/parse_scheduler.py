"""Schedules parse jobs on the workers, and isolates the file or page that crashes a worker."""

import dataclasses
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from corpuscle.ingest.content_claims import ContentClaimTable
from corpuscle.ingest.executor import LossCause, TaskExecutor, WorkerContext, WorkerLost
from corpuscle.ingest.parse_jobs import (
    FILE_OVERHEAD_BYTES,
    PagesJob,
    ParsedBatch,
    ParseJob,
    ParseJobOutput,
    ParseRunContext,
    PendingDocument,
    parse_batch,
    parse_pages,
)
from corpuscle.ingest.stored_contents import format_parser_config
from corpuscle.parsing.context import Dependency
from corpuscle.parsing.document import PageText
from corpuscle.parsing.failures import KILLED
from corpuscle.parsing.passwords import read_passwords
from corpuscle.schemas.errors import UnavailableError
from corpuscle.sources.base import SourceReader

_MAX_BATCH_COST = 8_000_000
_BATCHES_PER_CPU = 24  # enough for the workers to finish together, and for frequent progress updates
_MIN_BATCH_COST = 100_000
_MAX_UNATTRIBUTED_CRASHES = 3
_MAX_CRASHING_PAGES = 16  # per document; above it, a crashing job is not bisected, as each step may cost a timeout
_MAX_NODE_FAILURES = 10  # per job
_MAX_SHARED_MEMORY_KILLS = 2  # per job; it then runs alone

_logger = logging.getLogger(__name__)


def split_into_batches(files: pl.DataFrame, cpu_count: int) -> Iterator[pl.DataFrame]:
    """Yield contiguous slices of `files` of about equal cost."""
    costs = files["size"].to_numpy() + FILE_OVERHEAD_BYTES
    batch_cost = np.clip(costs.sum() // (cpu_count * _BATCHES_PER_CPU), _MIN_BATCH_COST, _MAX_BATCH_COST)
    cumulative_costs = np.concatenate([[0], costs.cumsum()])
    start = 0
    while start < files.height:
        end = max(start + 1, int(cumulative_costs.searchsorted(cumulative_costs[start] + batch_cost, "right")) - 1)
        yield files[start:end]
        start = end


def parse_files(
    worker_context: WorkerContext,
    executor: TaskExecutor,
    source: SourceReader,
    files: pl.DataFrame,
    reusable_ids: pl.Series,
    output_prefix: str,
    on_batch: Callable[[ParsedBatch], None],
) -> list[ParsedBatch]:
    """Parse `files`, except contents in `reusable_ids`, and return the batch checkpoints in path order.

    `on_batch` receives a batch's checkpoint only after those of all its follow-up work.
    """
    parser_config = format_parser_config(worker_context.settings)
    passwords = read_passwords(worker_context.settings.password_file)
    claims = executor.share_claims(ContentClaimTable(reusable_ids))
    scheduler = _ParseScheduler(
        ParseRunContext(
            worker_context, source, claims, output_prefix, parser_config, passwords, executor.gpu_count > 0
        ),
        on_batch,
    )
    for batch in split_into_batches(files, executor.cpu_count):
        scheduler.add_batch(None, batch)
    scheduler.run_jobs(executor)
    return [checkpoint for _, checkpoint in sorted(scheduler.completed_batches, key=lambda entry: entry[0])]


@dataclass
class _BatchState:
    """A batch, which is complete once its own job and all its follow-up work have finished."""

    parent: _BatchState | None
    sort_key: tuple[int, ...]
    first_path: str  # of the source files in the top-level batch
    pending_count: int = 1
    crash_count: int = 0
    checkpoint: ParsedBatch | None = None


@dataclass
class _DocumentState:
    """A document whose pages are being parsed by `PagesJob`s."""

    batch: _BatchState
    pending_document: PendingDocument
    remaining_page_count: int
    crashing_page_count: int = 0


def _run_job(job: ParseJob | PagesJob) -> Any:
    return parse_batch(job) if isinstance(job, ParseJob) else parse_pages(job)


def _needs_gpu(job: ParseJob | PagesJob) -> bool:
    return isinstance(job, PagesJob) and job.gpu


def _is_isolated(job: ParseJob | PagesJob) -> bool:
    return job.loss_causes.count(LossCause.MEMORY_PRESSURE) >= _MAX_SHARED_MEMORY_KILLS


class _ParseScheduler:
    """Queues parse jobs and their follow-up work, and retries jobs whose worker was lost."""

    def __init__(self, run_context: ParseRunContext, on_batch: Callable[[ParsedBatch], None]) -> None:
        self._run_context = run_context
        self._on_batch = on_batch
        self._batch_ids = itertools.count()
        self._batches: dict[int, _BatchState] = {}
        self._documents: dict[str, _DocumentState] = {}  # by the key of the original
        self._queues: dict[bool, deque[ParseJob | PagesJob]] = {False: deque(), True: deque()}  # by `_needs_gpu`
        self._isolated_queue: deque[ParseJob | PagesJob] = deque()  # run one at a time, when no other job is running
        self.completed_batches: list[tuple[tuple[int, ...], ParsedBatch]] = []

    def add_batch(self, parent: _BatchState | None, work: Any) -> None:
        """Queue a `ParseJob` for `work`. Follow-up work, which has a `parent`, goes to the front of the queue."""
        batch_id = next(self._batch_ids)
        first_path = parent.first_path if parent else work["path"][0]
        self._batches[batch_id] = _BatchState(parent, (*(parent.sort_key if parent else ()), batch_id), first_path)
        queue = self._queues[False]
        job = ParseJob(self._run_context, batch_id, work)
        if parent:
            queue.appendleft(job)
        else:
            queue.append(job)

    def run_jobs(self, executor: TaskExecutor) -> None:
        """Run the queued jobs, and the jobs that they produce, until every queue is empty."""
        while any(self._queues.values()) or self._isolated_queue:
            for gpu, queue in self._queues.items():
                jobs = iter(lambda queue=queue: queue.popleft() if queue else None, None)  # type: ignore[misc]
                for job, output in executor.attempt_jobs(_run_job, jobs, gpu=gpu) if queue else ():
                    self._handle_output(job, output)
            if self._isolated_queue:
                isolated_job = self._isolated_queue.popleft()
                for job, output in executor.attempt_jobs(_run_job, [isolated_job], gpu=_needs_gpu(isolated_job)):
                    self._handle_output(job, output)

    def _handle_output(self, job: ParseJob | PagesJob, output: Any) -> None:
        if not isinstance(output, WorkerLost):
            if isinstance(job, PagesJob):
                self._store_pages(job, *output)
            else:
                self._handle_batch_output(self._batches.pop(job.batch_id), output)
            return
        _logger.info("lost a job of the batch at %s: %s", self._get_batch(job).first_path, output.cause)
        # A job that exhausts a node's memory while it runs alone is treated as a parser crash.
        if output.cause == LossCause.CRASH or (output.cause == LossCause.MEMORY_PRESSURE and _is_isolated(job)):
            if isinstance(job, PagesJob):
                self._handle_page_crash(job)
            else:
                self._handle_batch_crash(job)
        else:
            self._retry_interrupted_job(job, output.cause)

    def _get_batch(self, job: ParseJob | PagesJob) -> _BatchState:
        return self._documents[job.original.key].batch if isinstance(job, PagesJob) else self._batches[job.batch_id]

    def _get_queue(self, job: ParseJob | PagesJob) -> deque[ParseJob | PagesJob]:
        return self._isolated_queue if _is_isolated(job) else self._queues[_needs_gpu(job)]

    def _retry_interrupted_job(self, job: ParseJob | PagesJob, cause: LossCause) -> None:
        """Queue `job` again without attributing the loss to any file or page."""
        if isinstance(job, ParseJob) and job.track_current_content:
            # Clear the current content, so that a later crash is not attributed to it.
            self._run_context.claims.pop_current_content(job.batch_id)
        job = dataclasses.replace(job, loss_causes=(*job.loss_causes, cause))
        if job.loss_causes.count(LossCause.NODE_FAILURE) >= _MAX_NODE_FAILURES:
            raise UnavailableError(
                f"{cause} {_MAX_NODE_FAILURES} times while reading the batch that starts at "
                f"{self._get_batch(job).first_path}; check the nodes and their memory, then rerun the command to resume"
            )
        queue = self._get_queue(job)
        if isinstance(job, ParseJob) and cause == LossCause.NODE_FAILURE:
            # It must claim its contents before later batches with copies do, or documents are stored out of path order.
            queue.appendleft(job)
        else:
            queue.append(job)

    def _handle_batch_output(self, batch: _BatchState, output: ParseJobOutput) -> None:
        batch.checkpoint = output.checkpoint
        batch.pending_count += len(output.packs) + len(output.pending_documents)
        for pack in output.packs:
            self.add_batch(batch, pack)
        for document in output.pending_documents:
            groups = document.parsed.deferred
            self._documents[document.original.key] = _DocumentState(
                batch, document, sum(len(group.numbers) for group in groups)
            )
            for page_numbers, prefers_gpu in groups:
                gpu = prefers_gpu and self._run_context.has_gpus
                self._queues[gpu].appendleft(
                    PagesJob(self._run_context, document.original, document.parsed.format, page_numbers, gpu)
                )
        self._complete_work_item(batch)

    def _complete_work_item(self, batch: _BatchState) -> None:
        batch.pending_count -= 1
        if not batch.pending_count and batch.checkpoint:
            self.completed_batches.append((batch.sort_key, batch.checkpoint))
            self._on_batch(batch.checkpoint)
            if batch.parent:
                self._complete_work_item(batch.parent)

    def _handle_batch_crash(self, job: ParseJob) -> None:
        """Retry `job` with content tracking. A worker can die for unrelated reasons, so one crash fails no file."""
        batch = self._batches[job.batch_id]
        if crashed_content_id := self._run_context.claims.pop_current_content(job.batch_id):
            _logger.info("content %s crashed its worker and will be marked as failed", crashed_content_id)
            job = dataclasses.replace(job, crashed_content_ids=job.crashed_content_ids | {crashed_content_id})
        else:
            batch.crash_count += 1
        if batch.crash_count > _MAX_UNATTRIBUTED_CRASHES:
            raise UnavailableError(
                f"workers crashed {batch.crash_count} times outside any parser, in the batch that starts at "
                f"{batch.first_path}; check their memory and Ray's logs"
            )
        self._get_queue(job).appendleft(dataclasses.replace(job, track_current_content=True))

    def _handle_page_crash(self, job: PagesJob) -> None:
        """Retry `job` once, then bisect it to find the pages that crash."""
        document = self._documents[job.original.key]
        queue = self._get_queue(job)
        if LossCause.CRASH not in job.loss_causes:  # a node that shuts down can kill all of its workers first
            queue.append(dataclasses.replace(job, loss_causes=(*job.loss_causes, LossCause.CRASH)))
        elif len(job.page_numbers) > 1 and document.crashing_page_count < _MAX_CRASHING_PAGES:
            middle = len(job.page_numbers) // 2
            queue.extendleft(
                dataclasses.replace(job, page_numbers=half)
                for half in (job.page_numbers[:middle], job.page_numbers[middle:])
            )
        else:
            _logger.info("pages %s of %s crashed their worker again; skipping them", job.page_numbers, job.original.key)
            document.crashing_page_count += len(job.page_numbers)
            self._store_pages(job, dict.fromkeys(job.page_numbers, PageText("", failure_reason=KILLED)), set())

    def _store_pages(self, job: PagesJob, pages: dict[int, PageText], depends_on: set[Dependency]) -> None:
        document = self._documents[job.original.key]
        document.pending_document.pages |= pages
        document.pending_document.depends_on |= depends_on
        document.remaining_page_count -= len(job.page_numbers)
        if not document.remaining_page_count:
            self.add_batch(document.batch, self._documents.pop(job.original.key).pending_document)
