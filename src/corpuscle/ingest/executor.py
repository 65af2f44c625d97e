"""The executor protocol on which ingest and maintenance stages run their jobs, and its in-process implementation."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from pydantic import BaseModel

from corpuscle.ingest.content_claims import ContentClaims, ContentClaimTable
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.settings.agent import AgentSettings
from corpuscle.schemas.settings.service import ServiceSettings
from corpuscle.schemas.snapshot import EmbedderConfig, Segment, SegmentVectors
from corpuscle.storage.checkpoints import RunCheckpoints
from corpuscle.storage.locations import open_corpus_store
from corpuscle.storage.object_store import ObjectStore

# Part of the object keys under runs/. Changing a value discards the checkpoints of interrupted runs.
CHECKPOINT_KINDS: dict[type[BaseModel], str] = {Segment: "segment", SegmentVectors: "vectors"}


@dataclass(frozen=True)
class WorkerContext:
    """What a worker needs to open the corpus. It contains no credentials: each node supplies its own."""

    settings: Settings
    embedder: EmbedderConfig

    @property
    def store(self) -> ObjectStore:
        return open_corpus_store(self.settings)


def remove_secrets(settings: Settings) -> Settings:
    """Reset the service and chat model settings to their defaults: they contain secrets, and no stage needs them."""
    fields = {**AgentSettings.model_fields, **ServiceSettings.model_fields}
    defaults = {name: field.get_default(call_default_factory=True) for name, field in fields.items()}
    return settings.model_copy(update=defaults)


def create_worker_context(settings: Settings, embedder: EmbedderConfig) -> WorkerContext:
    """Create a `WorkerContext` that is safe to send to other nodes."""
    return WorkerContext(remove_secrets(settings), embedder)


class LossCause(StrEnum):
    """Why a worker did not finish a job."""

    CRASH = "the worker process died"  # or exited at its deadline; the only cause that implicates the job
    NODE_FAILURE = "the node died or was preempted"  # or an object that it held was lost
    MEMORY_PRESSURE = "Ray's memory monitor killed the worker"


@dataclass(frozen=True)
class WorkerLost:
    """Returned instead of the output of a job that did not finish."""

    cause: LossCause = LossCause.CRASH


class TaskExecutor(Protocol):
    """Runs a stage function over many jobs."""

    @property
    def cpu_count(self) -> int: ...

    @property
    def gpu_count(self) -> int: ...

    def share_claims(self, claim_table: ContentClaimTable) -> ContentClaims:
        """Return a handle to `claim_table` that every worker can call."""

    def attempt_jobs[Job, Output](
        self, stage: Callable[[Job], Output], jobs: Iterable[Job], gpu: bool = False
    ) -> Iterator[tuple[Job, Output | WorkerLost]]:
        """Run each job once. `jobs` is consumed as workers become free; results are yielded in completion order."""

    def run_jobs[Job, Output](
        self, stage: Callable[[Job], Output], jobs: Iterable[Job], gpu: bool = False
    ) -> Iterator[tuple[Job, Output]]:
        """Run jobs as `attempt_jobs` does, but retry a job whose worker is lost."""


class LocalExecutor:
    """Runs jobs sequentially in this process, so a parser crash also terminates the caller."""

    cpu_count = 1
    gpu_count = 0

    def share_claims(self, claim_table: ContentClaimTable) -> ContentClaims:
        """Return `claim_table` itself, since jobs run in this process."""
        return claim_table

    def run_jobs[Job, Output](
        self, stage: Callable[[Job], Output], jobs: Iterable[Job], gpu: bool = False
    ) -> Iterator[tuple[Job, Output]]:
        """Run each job lazily, and yield it with its output."""
        return ((job, stage(job)) for job in jobs)

    attempt_jobs = run_jobs


def run_checkpointed_jobs[Job, Checkpoint: BaseModel](
    checkpoints: RunCheckpoints,
    executor: TaskExecutor,
    stage: Callable[[Job], Checkpoint],
    jobs: dict[str, Job],
    model: type[Checkpoint],
) -> dict[str, Checkpoint]:
    """Return the output of each job by name, in the order of `jobs`. Jobs that have a checkpoint are not rerun."""
    kind = CHECKPOINT_KINDS[model]
    outputs = checkpoints.load_checkpoints(kind, model)
    names_by_job_id = {id(job): name for name, job in jobs.items()}
    for job, output in executor.run_jobs(stage, [job for name, job in jobs.items() if name not in outputs]):
        checkpoints.save_checkpoint(kind, names_by_job_id[id(job)], output)
        outputs[names_by_job_id[id(job)]] = output
    return {name: outputs[name] for name in jobs}
