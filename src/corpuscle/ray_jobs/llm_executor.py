"""Runs chat model jobs on Ray actors, each with its own query context and model client."""

from concurrent.futures import Future
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from corpuscle.ray_jobs.cluster import connect_to_ray  # isort: skip (it sets what Ray reads on import)

import ray

from corpuscle.access.permissions import Access
from corpuscle.models.chat.factory import open_chat_model
from corpuscle.query.context import QueryContext
from corpuscle.ray_jobs.log_forwarding import LogTarget, forward_logs, get_log_target
from corpuscle.review.llm_executor import JobFunction
from corpuscle.schemas.errors import CorpuscleError, UnavailableError
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import Snapshot
from corpuscle.storage.locations import open_corpus_store

_MIN_REQUESTS_PER_ACTOR = 32  # with fewer, another process adds start-up time and no throughput


class LlmWorkerActor:
    """Runs jobs concurrently against one snapshot, with one user's access."""

    def __init__(self, settings: Settings, snapshot: Snapshot, access: Access, log_target: LogTarget | None) -> None:
        forward_logs(log_target)
        self._context = QueryContext(open_corpus_store(settings), settings, snapshot, access)

    def run_job[Job, Output](self, job_function: JobFunction[Job, Output], job: Job) -> Output:
        """Call `job_function` with this actor's context and chat model."""
        # The model is not opened in __init__, where Ray would report a model server error as the actor's death.
        return job_function(self._context, open_chat_model(self._context.settings), job)


class RayLlmExecutor:
    """An `LlmExecutor` that starts Ray and its actors at the first job, and stops them when `exit_stack` closes."""

    def __init__(self, context: QueryContext, concurrency: int, exit_stack: ExitStack) -> None:
        self._context = context
        self._concurrency = concurrency
        self._exit_stack = exit_stack
        self._pending_calls: set[Any] = set()  # Ray object references
        # Jobs beyond `concurrency` queue at the actors, ready for the next free thread.
        self.max_in_flight = concurrency + concurrency // 2

    @cached_property
    def _actors(self) -> list[tuple[Any, set[Future[Any]]]]:
        """The actors, each paired with the futures of its unfinished jobs."""
        self._exit_stack.enter_context(connect_to_ray())
        actor_count = max(
            1, min(int(ray.cluster_resources().get("CPU", 1)), self._concurrency // _MIN_REQUESTS_PER_ACTOR)
        )
        # The actors mostly wait on the model, so they reserve no CPU. A lost actor restarts on any node.
        actor_class: Any = ray.remote(num_cpus=0, max_restarts=3, max_task_retries=3, scheduling_strategy="SPREAD")(
            LlmWorkerActor
        )
        context = self._context
        thread_counts = (len(range(actor_index, self._concurrency, actor_count)) for actor_index in range(actor_count))
        arguments = context.settings, context.snapshot, context.access, get_log_target()
        actors = [
            actor_class.options(max_concurrency=thread_count).remote(*arguments) for thread_count in thread_counts
        ]
        for actor in actors:
            self._exit_stack.callback(ray.kill, actor)
        self._exit_stack.callback(self._cancel_pending_calls)  # runs before the kills
        return [(actor, set()) for actor in actors]

    def _cancel_pending_calls(self) -> None:
        """Keep Ray from retrying the calls of a killed actor, which it announces on standard output."""
        for reference in self._pending_calls.copy():
            ray.cancel(reference)

    def submit_job[Job, Output](self, job_function: JobFunction[Job, Output], job: Job) -> Future[Output]:
        """Submit `job` to the actor with the fewest unfinished jobs, and return its future."""
        actor, pending_futures = min(self._actors, key=lambda pair: len(pair[1]))
        future: Future[Output] = Future()
        pending_futures.add(future)
        reference = actor.run_job.remote(job_function, job)
        self._pending_calls.add(reference)

        def resolve_future(call: Future[Output]) -> None:
            pending_futures.discard(future)
            self._pending_calls.discard(reference)
            if (error := call.exception()) is None:
                future.set_result(call.result())
            elif isinstance(error, ray.exceptions.RayActorError):
                future.set_exception(
                    UnavailableError("a Ray actor died repeatedly; see Ray's logs, then rerun the command")
                )
            else:
                cause = getattr(error, "cause", None)
                future.set_exception(cause if isinstance(cause, CorpuscleError) else error)

        reference.future().add_done_callback(resolve_future)
        return future
