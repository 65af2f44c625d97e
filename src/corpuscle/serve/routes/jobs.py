"""Routes for scans and batches. No argument is a server path or URL: questions and exports are sent as bodies."""

import asyncio
import json
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.concurrency import run_in_threadpool

from corpuscle.access import audit_log
from corpuscle.access.audit_spool import SpoolLocation
from corpuscle.query.tools.declaration import MAX_TEXT_CHARS
from corpuscle.review.planning import plan_review
from corpuscle.review.results import (
    BATCH_TRUNCATION_NOTE,
    DEFAULT_SEED,
    MAX_RETURNED_ITEMS,
    BatchOptions,
    BatchReport,
    BatchRequest,
    ReviewOptions,
    ScanOptions,
    ScanReport,
    ScanRequest,
    format_scan_truncation_note,
)
from corpuscle.schemas.results import Listing
from corpuscle.serve.auth.authenticator import AuthenticatedCaller, Caller
from corpuscle.serve.jobs import Job, JobManager
from corpuscle.serve.routes.ask import run_until_disconnect
from corpuscle.serve.routes.files import BINARY_CONTENT, build_attachment_response
from corpuscle.tabular.writer import encode_sheet
from corpuscle.utils.formatting import format_count

_POLL_INTERVAL_SECONDS = 0.05


class _ReviewCall(ReviewOptions):
    snapshot: int | None = None
    concurrency: int = Field(16, ge=1, le=64)


class ScanCall(ScanOptions, _ReviewCall):
    seed: int = Field(DEFAULT_SEED, ge=0, lt=2**32)


class QuestionRow(BaseModel):
    model_config = ConfigDict(extra="forbid")

    question: str = Field(pattern=r"\S", max_length=MAX_TEXT_CHARS)
    folder: str | None = None
    type: str | None = None
    choices: str | list[str] | None = None
    expected: str | None = None

    def get_cells(self) -> dict[str, str]:
        """Return the fields that are set as spreadsheet cells, joining a list with `|`."""
        return {name: "|".join(cell) if isinstance(cell, list) else cell for name, cell in self if cell is not None}


class BatchCall(BatchOptions, _ReviewCall):
    questions: list[QuestionRow | Annotated[str, Field(pattern=r"\S")]] = Field(min_length=1)


def _start_job(jobs: JobManager, caller: Caller, body: ScanCall | BatchCall) -> Job:
    view = caller.get_view(body.snapshot)
    options = body.model_dump(exclude={"snapshot", "questions"})
    if isinstance(body, ScanCall):
        return jobs.start_job(caller, plan_review(view.store, view, ScanRequest(**options)), body.criterion)
    rows = [{"question": row} if isinstance(row, str) else row.get_cells() for row in body.questions]
    request = BatchRequest(questions="questions.jsonl", **options)
    review = plan_review(view.store, view, request, "\n".join(map(json.dumps, rows)).encode())
    subject_suffix = f" (and {format_count(len(rows) - 1, 'other')})" if len(rows) > 1 else ""
    return jobs.start_job(caller, review, rows[0]["question"][:200] + subject_suffix)


def _build_report_response(jobs: JobManager, caller: Caller, id: str, offset: int, limit: int) -> Response:
    job, report, table = jobs.load_result(caller, id)
    spool_location = SpoolLocation(caller.corpus.settings.cache_directory, caller.get_view().snapshot.purges)
    audit_log.buffer_event(
        caller.corpus.store, caller.user, f"{job.kind} result", [job.folder], {"job": id}, spool_location
    )
    has_more = offset + limit < table.height
    # This route paginates the whole table, so the stored report's truncation does not apply.
    truncation_notes = (BATCH_TRUNCATION_NOTE, format_scan_truncation_note(MAX_RETURNED_ITEMS, table.height))
    notes = [note for note in report["notes"] if note not in truncation_notes]
    if has_more:
        notes.append(f"GET /v1/jobs/{id}/result?offset={offset + limit} returns the next page")
    page = {"items": table.slice(offset, limit).to_dicts(), "next": str(offset + limit) if has_more else None}
    result = (ScanReport if job.kind == "scan" else BatchReport).model_validate({**report, **page, "notes": notes})
    return Response(result.model_dump_json(), media_type="application/json")


async def _run_job_to_completion(
    jobs: JobManager, caller: Caller, body: ScanCall | BatchCall, request: Request
) -> Response:
    job = await run_in_threadpool(_start_job, jobs, caller, body)

    async def wait_for_report() -> Response:
        while jobs.is_running(job.id):
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        if error := (await run_in_threadpool(jobs.get_job, caller, job.id)).error:
            raise HTTPException(503, error)
        return await run_in_threadpool(_build_report_response, jobs, caller, job.id, 0, MAX_RETURNED_ITEMS)

    try:
        return await run_until_disconnect(request.receive, wait_for_report()) or Response(status_code=499)
    finally:
        jobs.cancel_local_job(job.id)


def build_job_router(jobs: JobManager) -> APIRouter:
    """Return the router for synchronous and background scans and batches."""
    router = APIRouter()

    @router.post("/scan", response_model=ScanReport, name="scan")
    async def run_scan(body: ScanCall, caller: AuthenticatedCaller, request: Request) -> Response:
        """Classify every document in scope and wait for the report. Disconnecting cancels the scan."""
        return await _run_job_to_completion(jobs, caller, body, request)

    @router.post("/batch", response_model=BatchReport, name="batch")
    async def run_batch(body: BatchCall, caller: AuthenticatedCaller, request: Request) -> Response:
        """Answer a list of questions and wait for the report. Disconnecting cancels the batch."""
        return await _run_job_to_completion(jobs, caller, body, request)

    @router.post("/jobs/scan", status_code=202, name="start_scan")
    def start_scan(body: ScanCall, caller: AuthenticatedCaller) -> Job:
        """Start a scan in the background."""
        return _start_job(jobs, caller, body)

    @router.post("/jobs/batch", status_code=202, name="start_batch")
    def start_batch(body: BatchCall, caller: AuthenticatedCaller) -> Job:
        """Start a batch in the background."""
        return _start_job(jobs, caller, body)

    @router.get("/jobs", name="list_jobs")
    def list_jobs(caller: AuthenticatedCaller) -> Listing[Job]:
        """List your latest jobs, newest first."""
        caller_jobs = jobs.list_jobs(caller)
        return Listing[Job](items=caller_jobs, total=len(caller_jobs))

    @router.get("/jobs/{id}", name="watch_job")
    def get_job(id: str, caller: AuthenticatedCaller) -> Job:
        """Return a job's state and progress."""
        return jobs.get_job(caller, id)

    @router.post("/jobs/{id}/cancel", name="cancel_job")
    def cancel_job(id: str, caller: AuthenticatedCaller) -> Job:
        """Cancel a job. Completed model responses stay cached, so starting the same job again resumes it."""
        return jobs.cancel_job(caller, id)

    @router.get("/jobs/{id}/result", response_model=ScanReport | BatchReport, name="job_result")
    def get_job_result(
        id: str,
        caller: AuthenticatedCaller,
        offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
        limit: Annotated[int, Query(ge=1, le=10_000)] = MAX_RETURNED_ITEMS,
    ) -> Response:
        """Return a finished job's report with one page of its items."""
        return _build_report_response(jobs, caller, id, offset, limit)

    @router.get("/jobs/{id}/export", response_class=Response, responses={200: BINARY_CONTENT}, name="export_job")
    def export_job(
        id: str, caller: AuthenticatedCaller, format: Literal["csv", "xlsx", "jsonl", "parquet"] = "csv"
    ) -> Response:
        """Export all items of a finished job, or of a job that failed on too many items."""
        job, _, table = jobs.load_result(caller, id, partial=True)
        name = f"{job.kind}-{job.id}.{format}"
        data = encode_sheet(table, name)
        audit_log.record_event(caller.corpus.store, caller.user, "export", [job.folder], job=id, rows=table.height)
        return build_attachment_response(data, name)

    return router
