"""The refresh flow, which `corpuscle ingest` runs and infra/prefect.yaml deploys."""

import re
from collections.abc import Callable
from contextvars import ContextVar

from prefect import flow, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

from corpuscle.flows.refresh_stages import IngestPipeline, IngestRequest
from corpuscle.flows.server import use_prefect_server
from corpuscle.ingest.results import IngestReport
from corpuscle.ray_jobs.task_executor import RayExecutor
from corpuscle.review import standing_questions
from corpuscle.schemas.settings import load_settings

# Prefect stores a flow's parameters, so settings, which may contain secrets, are passed in a context variable.
_prepared_pipeline: ContextVar[tuple[IngestPipeline, RayExecutor] | None] = ContextVar("prepared", default=None)


def _run_stage_as_task(name: str, stage_function: Callable[[], None]) -> None:
    @task(name=name.partition(" /")[0], task_run_name=lambda: name, cache_policy=NO_CACHE)
    def run_stage() -> None:
        stage_function()

    run_stage()


@flow(name="refresh", persist_result=False)
def refresh(
    corpus: str | None = None, source: str | None = None, vectors: bool = True, allow_mass_delete: bool = False
) -> IngestReport:
    """Update a corpus from `source`, or from all its sources. Other settings come from the environment."""
    request = IngestRequest(source, vectors=vectors, allow_mass_delete=allow_mass_delete, progress=True)
    if prepared := _prepared_pipeline.get():
        pipeline, executor = prepared
    else:
        pipeline = IngestPipeline(load_settings(corpus=corpus), request)
        executor = RayExecutor(pipeline.settings.cluster_gpus, pipeline.settings.cluster_wait_seconds)

    def ask_standing_questions() -> None:
        from corpuscle.flows.review import run_standing_questions

        pipeline.report.standing = run_standing_questions(pipeline.settings)

    try:
        with executor:
            return pipeline.run_stages(
                executor,
                _run_stage_as_task,
                ask_standing_questions if standing_questions.list_standing_questions(pipeline.store) else None,
            )
    finally:
        create_report_artifact("refresh", "\n".join([pipeline.report.render_summary(), pipeline.report.error or ""]))


def create_report_artifact(key: str, report: str) -> None:
    """Publish `report` as a Prefect artifact named `corpuscle-<key>`."""
    # The fence is longer than any backtick run in `report`, so that no file name is rendered as Markdown.
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", report))])
    create_markdown_artifact(f"{fence}text\n{report.strip()}\n{fence}", key=f"corpuscle-{key}")


def run_prepared_pipeline(pipeline: IngestPipeline, executor: RayExecutor) -> IngestReport:
    """Run the `refresh` flow with an existing `pipeline` and `executor`."""
    request = pipeline.request
    token = _prepared_pipeline.set((pipeline, executor))
    source = pipeline.sources[0].uri if request.source else None
    try:
        with use_prefect_server():
            return refresh(pipeline.store.uri, source, request.vectors, request.allow_mass_delete)
    finally:
        _prepared_pipeline.reset(token)
