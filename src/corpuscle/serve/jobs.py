"""Runs scans and batches in the background. Job state is stored in the corpus, so any replica can report it."""

import hashlib
import io
import logging
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, cast

import polars as pl
from pydantic import BaseModel, ConfigDict

from corpuscle.access import audit_log
from corpuscle.models.chat.factory import is_served, open_chat_model
from corpuscle.models.chat.protocol import ChatModel
from corpuscle.review.batch.runner import BatchRunner
from corpuscle.review.llm_executor import JobDispatcher, open_thread_executor
from corpuscle.review.response_cache import discard_if_purged
from corpuscle.review.results import BatchReport, ReviewFailedError, ScanReport
from corpuscle.review.scan.runner import ScanRunner
from corpuscle.schemas.errors import ConflictError, CorpuscleError, MissingObjectError, NotFoundError
from corpuscle.schemas.object_keys import JOB_RESULTS_PREFIX, ObjectPrefix
from corpuscle.schemas.results import Result
from corpuscle.serve.auth.authenticator import Caller, build_rate_limit_error
from corpuscle.serve.error_responses import describe_error
from corpuscle.storage.object_store import ObjectStore

_logger = logging.getLogger(__name__)

_HEARTBEAT_INTERVAL_SECONDS = 2
_HEARTBEAT_TIMEOUT = timedelta(seconds=60)
_MAX_LISTED_JOBS = 50
_MAX_LISTING_ATTEMPTS = 3


class Job(Result):
    id: str
    kind: Literal["scan", "batch"]
    subject: str
    folder: str
    owner: str | None
    state: Literal["running", "done", "failed", "cancelled"] = "running"
    done: int = 0
    total: int
    created: datetime
    error: str | None = None


class _JobRecord(BaseModel):
    job: Job
    roots: tuple[str, ...]  # the folders that the job reads; the owner must retain access to all of them
    beat: datetime  # the time of the last heartbeat; the name is a stored key


class _StoredJobResult(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    anywhere: bool = True  # a stored key: the result may quote any document, so every purge deletes it
    report: dict[str, Any]
    parquet: bytes


@dataclass
class _RunningJob:
    record: _JobRecord
    cancel_event: threading.Event = field(default_factory=threading.Event)
    heartbeat_count: int = 0

    def cancel(self) -> None:
        """Mark the job as cancelled immediately, because in-flight model requests can take minutes to finish."""
        self.cancel_event.set()
        if self.record.job.state == "running":
            self.record.job.state = "cancelled"


class _JobCancelledError(CorpuscleError):
    pass


class _CancellableModel:
    """A chat model proxy that rejects calls once `cancel_event` is set."""

    def __init__(self, model: ChatModel, cancel_event: threading.Event) -> None:
        self._model = model
        self._cancel_event = cancel_event

    def __getattr__(self, name: str) -> Any:
        if self._cancel_event.is_set():
            raise _JobCancelledError("the job was cancelled")
        return getattr(self._model, name)


def _get_owner_prefix(owner: str | None) -> str:
    return f"{ObjectPrefix.JOBS}/{hashlib.sha256((owner or '').encode()).hexdigest()[:32]}/"


class JobManager:
    """Starts, reports on and cancels jobs."""

    def __init__(self, store: ObjectStore) -> None:
        self._store = store
        self._running_jobs: dict[str, _RunningJob] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._running_jobs)

    def start_job(self, caller: Caller, review: ScanRunner | BatchRunner, subject: str) -> Job:
        """Start `review` in a background thread. Raise a 429 if the caller is at the `jobs_per_user` limit."""
        context = review.context
        now = datetime.now(UTC)
        folder = context.catalog.resolve_path(review.request.folder)
        job = Job(
            id=f"j{time.time_ns() // 1000:014x}{secrets.token_hex(4)}",  # ids sort by start time
            kind="scan" if isinstance(review, ScanRunner) else "batch",
            subject=subject,
            folder=folder,
            owner=caller.user,
            total=review.size[0],
            created=now,
        )
        running_job = _RunningJob(_JobRecord(job=job, roots=context.access.get_roots_within(folder), beat=now))
        with self._lock:
            max_jobs = context.settings.jobs_per_user
            jobs = (other.record.job for other in list(self._running_jobs.values()))
            states = [other.state for other in jobs if other.owner == caller.user]
            # Cancelled jobs have a limit too, because their model requests remain in flight.
            if states.count("running") >= max_jobs or len(states) >= 2 * max_jobs:
                raise build_rate_limit_error(
                    f"too many running jobs: jobs_per_user is {max_jobs}; cancel one or wait for it to finish", 10
                )
            self._running_jobs[job.id] = running_job
        try:  # outside the lock, so that one slow write does not block other users' jobs
            audit_log.record_event(self._store, caller.user, job.kind, [folder], job=job.id, subject=subject)
            self._save_record(running_job)
        except BaseException:
            del self._running_jobs[job.id]
            raise
        _logger.info("starting %s job %s with %d items", job.kind, job.id, job.total)
        threading.Thread(
            target=self._supervise_job, args=[caller, review, running_job], name="job", daemon=True
        ).start()
        return job.model_copy()

    def _save_record(self, running_job: _RunningJob) -> None:
        record = running_job.record
        key_stem = _get_owner_prefix(record.job.owner) + record.job.id
        record.beat = datetime.now(UTC)
        running_job.heartbeat_count += 1
        self._store.create_object(
            f"{key_stem}.{running_job.heartbeat_count:09}.json", record.model_dump_json().encode()
        )
        self._store.delete_objects([f"{key_stem}.{running_job.heartbeat_count - 1:09}.json"])

    def _supervise_job(self, caller: Caller, review: ScanRunner | BatchRunner, running_job: _RunningJob) -> None:
        job = running_job.record.job
        with ThreadPoolExecutor(1, "job") as pool:
            future = pool.submit(self._run_review, review, running_job)
            while True:
                with suppress(TimeoutError):
                    error = future.exception(_HEARTBEAT_INTERVAL_SECONDS)
                    break
                try:
                    self._send_heartbeat(caller, running_job)
                except CorpuscleError as heartbeat_error:  # the next heartbeat retries
                    _logger.debug("heartbeat of job %s failed with %s", job.id, type(heartbeat_error).__name__)
        if error is None:
            job.state = "done"
            job.total = job.done
        elif running_job.cancel_event.is_set():
            job.state = "cancelled"
        elif isinstance(error, ReviewFailedError):
            job.state = "failed"
            job.error = str(error)
        else:
            job.state = "failed"
            job.error = describe_error(cast(Exception, error), caller.is_admin)[1]
        _logger.info("job %s ended in state %s", job.id, job.state)
        try:
            self._save_record(running_job)
        finally:
            del self._running_jobs[job.id]

    def _send_heartbeat(self, caller: Caller, running_job: _RunningJob) -> None:
        """Save the job's record. Cancel the job if its owner lost access, or another replica stored a cancel marker."""
        self._save_record(running_job)
        directory = caller.corpus.directory.get_directory()
        is_active = caller.user in (None, *directory.active_users)
        if not is_active or not directory.get_access(caller.user).has_access_to_all(running_job.record.roots):
            running_job.cancel()
        with suppress(MissingObjectError):  # there is no cancel marker
            self._store.get_object(f"{_get_owner_prefix(caller.user)}{running_job.record.job.id}.cancel")
            running_job.cancel()

    def _run_review(self, review: ScanRunner | BatchRunner, running_job: _RunningJob) -> None:
        context = review.context
        job = running_job.record.job
        model = cast(ChatModel, _CancellableModel(open_chat_model(context.settings), running_job.cancel_event))
        max_in_flight = review.request.concurrency if is_served(context.settings) else 1

        def report_progress(item_count: int) -> None:
            job.done += item_count
            if running_job.cancel_event.is_set():
                raise _JobCancelledError("the job was cancelled")

        try:
            with open_thread_executor(context, model, max_in_flight) as executor:
                report = review.run_review(
                    JobDispatcher(executor, review.model_name, review.request.max_tokens), report_progress
                )
        except ReviewFailedError as error:
            self._store_result(job, review, error.report)
            raise
        self._store_result(job, review, report)

    def _store_result(self, job: Job, review: ScanRunner | BatchRunner, report: ScanReport | BatchReport) -> None:
        buffer = io.BytesIO()
        review.table.write_parquet(buffer)
        result = _StoredJobResult(report=report.model_dump(mode="json", exclude={"items"}), parquet=buffer.getvalue())
        key = f"{JOB_RESULTS_PREFIX}/{job.id}.json"
        self._store.create_object(key, result.model_dump_json().encode())
        discard_if_purged(self._store, review.context.snapshot, [key])

    def _load_records(self, owner: str | None, id: str | None) -> list[_JobRecord]:
        """Return the owner's most recent job records, or only the one with `id`."""
        for _ in range(_MAX_LISTING_ATTEMPTS):
            keys = sorted(
                stored.key
                for stored in self._store.list_objects(_get_owner_prefix(owner))
                if stored.key.endswith(".json")
            )
            latest_keys = {key.rpartition("/")[2].partition(".")[0]: key for key in keys}
            selected_keys = [key for job_id, key in reversed(latest_keys.items()) if id in (None, job_id)]
            selected_keys = selected_keys[:_MAX_LISTED_JOBS]
            try:
                return [_JobRecord.model_validate_json(self._store.get_object(key)) for key in selected_keys]
            except MissingObjectError:
                _logger.debug("a heartbeat replaced a job record during the listing; retrying")
        raise ConflictError("the jobs changed while they were listed; try again")

    def list_jobs(self, caller: Caller, id: str | None = None) -> list[Job]:
        """Return the caller's jobs, newest first, or the one with `id`. Omit jobs over folders they cannot read."""
        access = caller.corpus.directory.get_directory().get_access(caller.user)
        jobs = []
        local_records = {job_id: running_job.record for job_id, running_job in list(self._running_jobs.items())}
        for stored_record in [local_records[id]] if id in local_records else self._load_records(caller.user, id):
            record = local_records.get(stored_record.job.id, stored_record)
            if record.job.owner == caller.user and access.has_access_to_all(record.roots):
                job = record.job.model_copy()
                if (
                    job.state == "running"
                    and job.id not in local_records
                    and datetime.now(UTC) - record.beat > _HEARTBEAT_TIMEOUT
                ):
                    job.state = "failed"
                    job.error = "the job's server stopped; start the job again to resume it"
                jobs.append(job)
        return jobs

    def get_job(self, caller: Caller, id: str) -> Job:
        """Return the caller's job with `id`, or raise `NotFoundError`."""
        if not (matching_jobs := self.list_jobs(caller, id)):
            raise NotFoundError(f"you have no job {id[:80]!r}; GET /v1/jobs lists yours")
        return matching_jobs[0]

    def cancel_job(self, caller: Caller, id: str) -> Job:
        """Cancel the caller's job, through a stored cancel marker if another replica runs it."""
        if self.get_job(caller, id).state == "running":
            if running_job := self._running_jobs.get(id):
                running_job.cancel()
            else:
                self._store.create_object(f"{_get_owner_prefix(caller.user)}{id}.cancel", b"")
        return self.get_job(caller, id)

    def cancel_local_job(self, id: str) -> None:
        """Cancel the job with `id` if this replica runs it, without checking its owner."""
        if running_job := self._running_jobs.get(id):
            running_job.cancel()

    def is_running(self, id: str) -> bool:
        """Return whether this replica is running the job with `id`."""
        return id in self._running_jobs

    def load_result(
        self, caller: Caller, id: str, *, partial: bool = False
    ) -> tuple[Job, dict[str, Any], pl.DataFrame]:
        """Return the job, its report without items, and the table of items.

        With `partial`, also return the stored result of a failed job.
        """
        job = self.get_job(caller, id)
        no_result_error = ConflictError(f"the job has no result: {job.error or f'it is {job.state}'}")
        if job.state != "done" and not (partial and job.state == "failed"):
            raise no_result_error
        try:
            result = _StoredJobResult.model_validate_json(self._store.get_object(f"{JOB_RESULTS_PREFIX}/{job.id}.json"))
        except MissingObjectError as error:
            if job.state == "failed":
                raise no_result_error from error
            raise NotFoundError("a purge deleted this job's result; start the job again") from error
        return job, result.report, pl.read_parquet(result.parquet)
