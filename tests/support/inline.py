"""Runs the real ingest stages in the test's own process, for tests that are not about Ray or Prefect."""

from corpuscle.flows.refresh_stages import IngestPipeline, IngestRequest
from corpuscle.ingest.executor import LocalExecutor


def run_ingest(corpus, source, executor=None, **options):
    """Ingest `source`, or refresh every source if it is None."""
    request = IngestRequest(source and str(source), **options)
    return IngestPipeline(corpus.settings, request).run_stages(executor or LocalExecutor())
