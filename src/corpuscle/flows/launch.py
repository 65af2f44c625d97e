"""Runs an ingest from the CLI or from Python. Prefect, Ray and the source listing start concurrently."""

import logging
import os
from contextlib import ExitStack

from corpuscle.flows import private_server
from corpuscle.flows.refresh_stages import IngestPipeline
from corpuscle.ingest.executor import LocalExecutor
from corpuscle.ingest.results import IngestReport
from corpuscle.review import standing_questions
from corpuscle.utils.imports import pause_garbage_collection

_logger = logging.getLogger(__name__)


def launch_ingest(pipeline: IngestPipeline) -> IngestReport:
    """Run `pipeline` in a Prefect flow on Ray, or in this process if it needs neither."""
    has_server = bool(os.environ.get("PREFECT_API_URL"))
    needs_executor = pipeline.needs_executor(
        on_work_likely=(lambda: None) if has_server else private_server.start_server
    )
    if not (needs_executor or has_server or standing_questions.list_standing_questions(pipeline.store)):
        # With no jobs to distribute and no server to report to, a flow would only add start-up time.
        _logger.info("no jobs to distribute; running without Ray and Prefect")
        return pipeline.run_stages(LocalExecutor())
    with ExitStack() as exit_stack:
        with pause_garbage_collection():
            from corpuscle.ray_jobs.task_executor import RayExecutor

            executor = exit_stack.enter_context(
                RayExecutor(pipeline.settings.cluster_gpus, pipeline.settings.cluster_wait_seconds)
            )
            # With a configured server, Ray starts inside the flow, so that the server records a failure to start.
            if needs_executor and not has_server:
                private_server.start_server()
                executor.warm_up(pipeline.count_initial_batches(executor.cpu_count))
            from corpuscle.flows.ingest import run_prepared_pipeline
        return run_prepared_pipeline(pipeline, executor)
