"""Runs many jobs against a chat model concurrently, within a token cap."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

from corpuscle.access.permissions import Access
from corpuscle.agent.json_schemas import build_enum_schema, build_object_schema
from corpuscle.models.chat.protocol import ChatModel, Message, ModelServerError, ModelServerTimeoutError
from corpuscle.query.context import QueryContext
from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.usage import RunUsage

_logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_FAILURES = 20
# A failure this long after the last success triggers a probe, because each failed call has exhausted its retries.
_MAX_SECONDS_WITHOUT_SUCCESS = 5
_MAX_FAILURE_RATE = 0.05


def has_too_many_failures(failure_count: int, total_count: int) -> bool:
    """Return whether a run has failed: every item failed, or more than one and over `_MAX_FAILURE_RATE` of them."""
    return 0 < failure_count == total_count or failure_count > max(1, _MAX_FAILURE_RATE * total_count)


class HasTokenEstimate(Protocol):
    @property
    def estimated_tokens(self) -> int: ...


class HasTokenUsage(Protocol):
    calls: int
    input_tokens: int
    output_tokens: int


type JobFunction[Job, Output] = Callable[[QueryContext, ChatModel, Job], Output]


class LlmExecutor(Protocol):
    """Runs job functions concurrently, passing each a query context and the chat model."""

    @property
    def max_in_flight(self) -> int:
        """The number of jobs to keep submitted."""

    def submit_job[Job, Output](self, job_function: JobFunction[Job, Output], job: Job) -> Future[Output]:
        """Schedule `job_function` on `job`, and return its future."""


class ThreadLlmExecutor:
    """An LlmExecutor on a thread pool in this process."""

    def __init__(self, context: QueryContext, model: ChatModel, pool: ThreadPoolExecutor, max_in_flight: int) -> None:
        self._context = context
        self._model = model
        self._pool = pool
        self.max_in_flight = max_in_flight

    def submit_job[Job, Output](self, job_function: JobFunction[Job, Output], job: Job) -> Future[Output]:
        """Schedule `job_function` on `job`, in a copy of the caller's context variables."""
        return self._pool.submit(copy_context().run, job_function, self._context, self._model, job)


@contextmanager
def open_thread_executor(context: QueryContext, model: ChatModel, max_in_flight: int) -> Iterator[ThreadLlmExecutor]:
    """Yield an executor of `max_in_flight` threads. Exiting does not wait for requests to an unresponsive server."""
    pool = ThreadPoolExecutor(max_in_flight, "llm-worker")
    try:
        yield ThreadLlmExecutor(context, model, pool, max_in_flight)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass
class _ProbeJob:
    estimated_tokens: int = 20
    calls: int = 1
    input_tokens: int = 0
    output_tokens: int = 0


def _probe_model(context: QueryContext, model: ChatModel, probe: _ProbeJob) -> _ProbeJob:
    """Send a minimal structured-output request that a working server has no reason to refuse."""
    messages = [Message(role="system", content="Reply in JSON."), Message(role="user", content="Are you there?")]
    reply = model.complete(
        messages, {"type": "object", "anyOf": [build_object_schema({"there": build_enum_schema(["yes"])})]}, 16
    )
    return _ProbeJob(input_tokens=reply.input_tokens, output_tokens=reply.output_tokens)


class JobDispatcher:
    """Submits jobs to an executor within `max_tokens`, sums their usage and detects outages."""

    def __init__(self, executor: LlmExecutor, model_name: str, max_tokens: int | None) -> None:
        self._executor = executor
        self._max_tokens = max_tokens
        self.usage = RunUsage(model=model_name)
        self._last_failure: UnavailableError | None = None
        self._consecutive_failures = 0
        self._last_success_time = time.monotonic()
        self._completed_token_estimate = 0  # the sum of `estimated_tokens` over successful jobs

    def run_jobs[Job: HasTokenEstimate, Output: HasTokenUsage](
        self, job_function: JobFunction[Job, Output], jobs: Iterable[Job]
    ) -> Iterator[tuple[Job, Output | None]]:
        """Yield each job and its output in completion order, with None for a failed job. An outage raises."""
        running: dict[Future[Output], Job] = {}
        reserved_tokens = 0  # the sum of `estimated_tokens` over running jobs

        finished: SimpleQueue[Future[Output]] = SimpleQueue()

        def wait_for_next_job() -> tuple[Job, Output | None]:
            nonlocal reserved_tokens
            future = finished.get()
            job = running.pop(future)
            reserved_tokens -= job.estimated_tokens
            return job, self._collect_result(job, future)

        for job in jobs:
            while running and (
                len(running) >= self._executor.max_in_flight
                or self._exceeds_token_cap(reserved_tokens + job.estimated_tokens)
            ):
                yield wait_for_next_job()
            # The first job always runs, so that every run makes progress.
            if self._completed_token_estimate and self._exceeds_token_cap(job.estimated_tokens):
                _logger.info("token cap of %s reached; no more jobs are submitted", self._max_tokens)
                self.usage.capped = True
                break
            future = self._executor.submit_job(job_function, job)
            running[future] = job
            future.add_done_callback(finished.put)
            reserved_tokens += job.estimated_tokens
        while running:
            yield wait_for_next_job()

    def raise_on_outage(self) -> None:
        """Raise if the last jobs failed and so does a probe.

        Call it only for a run without results: a run with cached results may be retrying only its failed rows.
        """
        if self._last_failure and self._consecutive_failures > 1:
            self._check_server(self._last_failure)

    def describe_last_failure(self, access: Access) -> str:
        """Return the last error message. Only an admin sees the details, which name the server or the bucket."""
        return str(self._last_failure) if access.admin else "the model or the storage failed; tell an admin"

    def _check_server(self, failure: UnavailableError) -> None:
        """Raise unless a probe succeeds. Consecutive failures are not proof of an outage: a filter can cause them."""
        if not isinstance(failure, ModelServerError):
            raise failure
        _logger.info("probing the model server; consecutive failures: %d", self._consecutive_failures)
        self._add_usage(self._executor.submit_job(_probe_model, _ProbeJob()).result())
        self._record_success()

    def _record_success(self) -> None:
        self._consecutive_failures = 0
        self._last_success_time = time.monotonic()

    def _add_usage(self, output: HasTokenUsage) -> None:
        self.usage.calls += output.calls
        self.usage.input_tokens += output.input_tokens
        self.usage.output_tokens += output.output_tokens

    def _exceeds_token_cap(self, estimate: int) -> bool:
        """Return whether `estimate`, scaled by the observed ratio of used to estimated tokens, would exceed the cap."""
        used_tokens = self.usage.input_tokens + self.usage.output_tokens
        expected = (
            estimate * used_tokens / self._completed_token_estimate if self._completed_token_estimate else estimate
        )
        return self._max_tokens is not None and used_tokens + expected > self._max_tokens

    def _collect_result[Output: HasTokenUsage](self, job: HasTokenEstimate, future: Future[Output]) -> Output | None:
        try:
            output = future.result()
        except ModelServerTimeoutError:
            raise  # every further call would wait for the same timeout
        except UnavailableError as error:
            _logger.debug("a model job failed: %s", type(error).__name__)
            self._last_failure = error
            self._consecutive_failures += 1
            self.usage.failures += 1
            is_stalled = time.monotonic() - self._last_success_time > _MAX_SECONDS_WITHOUT_SUCCESS
            if self._consecutive_failures >= _MAX_CONSECUTIVE_FAILURES or (
                is_stalled and isinstance(error, ModelServerError)
            ):
                self._check_server(error)
            return None
        self._record_success()
        self._completed_token_estimate += job.estimated_tokens
        self._add_usage(output)
        return output
