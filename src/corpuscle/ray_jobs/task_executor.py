"""Runs a stage's jobs as Ray tasks, with back-pressure.

Tasks are used instead of Ray Data or actor pools because a worker crash is distinguishable from an exception and loses
only one job, and because all stages share the same processes, which keep their parsers and models loaded.
"""

import errno
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, Self

from corpuscle.ray_jobs.cluster import connect_to_ray  # isort: skip (it sets what Ray reads on import)

import ray

from corpuscle.ingest.content_claims import ContentClaims, ContentClaimTable
from corpuscle.ingest.executor import LossCause, WorkerLost
from corpuscle.ray_jobs.claims_actor import RayContentClaims, create_claims_actor
from corpuscle.ray_jobs.log_forwarding import LogTarget, forward_logs, get_log_target
from corpuscle.schemas.errors import CorpuscleError, UnavailableError, summarize_error
from corpuscle.utils.imports import pause_garbage_collection

_MAX_RETRIES = 3
_QUEUED_PER_WORKER = 2  # queued tasks also make the autoscaler add nodes


@ray.remote(max_calls=0)  # by default Ray terminates a GPU worker, and so unloads its model, after each task
def _run_task(stage: Callable[[Any], Any], job: Any, log_target: LogTarget | None) -> Any:
    forward_logs(log_target)
    return stage(job)


def _load_parsers(_: None) -> None:
    with pause_garbage_collection():
        import corpuscle.ingest.parse_scheduler  # noqa: F401


class RayExecutor:
    """A `TaskExecutor` that connects to Ray when a job first needs it, and disconnects when the `with` block ends."""

    def __init__(self, gpu_count: int | None = None, wait_seconds: float = 1800) -> None:
        """Configure the executor without connecting.

        `gpu_count` is the number of GPUs that the cluster can scale to, as Ray reports only running nodes.
        `wait_seconds` is the timeout for the first node that can run the jobs.
        """
        self._gpu_count = gpu_count
        self._wait_seconds = wait_seconds
        self._exit_stack = ExitStack()
        self._claims_actor: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._claims_actor = None
        self._exit_stack.__exit__(*exception_info)

    def connect_to_cluster(self) -> None:
        """Start or join Ray, unless this process is already connected."""
        if not ray.is_initialized():
            self._exit_stack.enter_context(connect_to_ray())

    def warm_up(self, worker_count: int) -> None:
        """Start the claims actor, and import the parsers in `worker_count` workers, without waiting for either."""
        self.connect_to_cluster()
        if self._claims_actor is None:
            self._claims_actor = create_claims_actor()
        for _ in range(worker_count):
            _run_task.options(num_cpus=1, num_gpus=0, max_retries=0).remote(_load_parsers, None, get_log_target())

    def _count_resource(self, name: str) -> int:
        self.connect_to_cluster()
        return int(ray.cluster_resources().get(name, 0))

    @property
    def cpu_count(self) -> int:
        return max(1, self._count_resource("CPU"))

    @property
    def gpu_count(self) -> int:
        return self._count_resource("GPU") if self._gpu_count is None else self._gpu_count

    def share_claims(self, claim_table: ContentClaimTable) -> ContentClaims:
        """Store `claim_table` in the claims actor, and return a handle that every worker can call."""
        self.warm_up(worker_count=0)
        return RayContentClaims(self._claims_actor, claim_table)

    def attempt_jobs[Job, Output](
        self, stage: Callable[[Job], Output], jobs: Iterable[Job], gpu: bool = False
    ) -> Iterator[tuple[Job, Output | WorkerLost]]:
        """Run each job once, and yield it with its output or `WorkerLost`, in completion order."""
        return self._submit_jobs(stage, jobs, gpu, max_retries=0)

    def run_jobs[Job, Output](
        self, stage: Callable[[Job], Output], jobs: Iterable[Job], gpu: bool = False
    ) -> Iterator[tuple[Job, Output]]:
        """Run each job, with up to `_MAX_RETRIES` retries after a lost worker, and yield it with its output."""
        for job, output in self._submit_jobs(stage, jobs, gpu, _MAX_RETRIES):
            if isinstance(output, WorkerLost):
                raise UnavailableError(
                    f"a {stage.__name__} job was lost {_MAX_RETRIES + 1} times ({output.cause}); "
                    "check the nodes and their memory, then rerun the command to resume"
                )
            yield job, output

    def _submit_jobs[Job, Output](
        self, stage: Callable[[Job], Output], jobs: Iterable[Job], gpu: bool, max_retries: int
    ) -> Iterator[tuple[Job, Output | WorkerLost]]:
        running_jobs: dict[Any, Job] = {}
        resource = "GPU" if gpu else "CPU"
        last_available_time = time.monotonic()

        def wait_for_jobs() -> Iterator[tuple[Job, Output | WorkerLost]]:
            """Yield finished jobs. Return after a few seconds even without any, as the cluster may have resized."""
            nonlocal last_available_time
            finished_refs = ray.wait(list(running_jobs), timeout=min(5, self._wait_seconds))[0]
            if finished_refs or self._count_resource(resource):
                last_available_time = time.monotonic()
            elif time.monotonic() - last_available_time > self._wait_seconds:
                # Ray would wait indefinitely, and block the next scheduled refresh.
                raise UnavailableError(
                    f"the Ray cluster has had no {resource} for {self._wait_seconds:g} s; "
                    "check its workers and its autoscaler, then rerun the command to resume"
                )
            for ref in finished_refs:
                yield running_jobs.pop(ref), _get_task_output(ref)

        try:
            for job in jobs:
                self.connect_to_cluster()
                while len(running_jobs) >= _QUEUED_PER_WORKER * (max(1, self.gpu_count) if gpu else self.cpu_count):
                    yield from wait_for_jobs()
                task = _run_task.options(num_cpus=1, num_gpus=int(gpu), max_retries=max_retries)
                running_jobs[task.remote(stage, job, get_log_target())] = job
            while running_jobs:
                yield from wait_for_jobs()
        finally:
            for ref in running_jobs if ray.is_initialized() else ():
                ray.cancel(ref, force=True)


def _get_task_output(ref: Any) -> Any:
    try:
        return ray.get(ref)
    except ray.exceptions.WorkerCrashedError:
        return WorkerLost(LossCause.CRASH)
    except ray.exceptions.OutOfMemoryError:
        return WorkerLost(LossCause.MEMORY_PRESSURE)
    except ray.exceptions.NodeDiedError, ray.exceptions.LocalRayletDiedError, ray.exceptions.ObjectLostError:
        return WorkerLost(LossCause.NODE_FAILURE)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, CorpuscleError):
            raise error.cause from error
        if isinstance(error.cause, OSError) and error.cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UnavailableError(
                f"a Ray worker's disk is full ({summarize_error(error.cause)}); "
                "free space in its TMPDIR and cache, then rerun the command to resume"
            ) from error
        raise
    except ray.exceptions.RayError as error:
        raise UnavailableError(f"Ray failed a job ({summarize_error(error)}); rerun the command to resume") from error
