"""The scan and batch flows."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from prefect import flow, task
from prefect.cache_policies import NO_CACHE

from corpuscle.access import directory_store
from corpuscle.flows.server import use_prefect_server
from corpuscle.models.chat.factory import is_served, open_chat_model
from corpuscle.models.chat.hosted_model import apply_hosted_model
from corpuscle.query.context import QueryContext
from corpuscle.review import standing_questions
from corpuscle.review.batch.runner import BatchRunner
from corpuscle.review.llm_executor import JobDispatcher, LlmExecutor, open_thread_executor
from corpuscle.review.planning import plan_review
from corpuscle.review.results import BatchReport, ScanReport
from corpuscle.review.scan.runner import ScanRunner
from corpuscle.schemas.errors import CorpuscleError
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.standing_reports import StandingReport
from corpuscle.storage import snapshots
from corpuscle.storage.locations import open_corpus_store
from corpuscle.utils.progress import track_progress

_logger = logging.getLogger(__name__)


@contextmanager
def _open_llm_executor(context: QueryContext, concurrency: int) -> Iterator[LlmExecutor]:
    if context.settings.llm_url:
        from corpuscle.ray_jobs.llm_executor import RayLlmExecutor

        with ExitStack() as exit_stack:
            yield RayLlmExecutor(context, concurrency, exit_stack)
    else:
        max_in_flight = concurrency if is_served(context.settings) else 1
        with open_thread_executor(context, open_chat_model(context.settings), max_in_flight) as executor:
            yield executor


def run_review(review: ScanRunner | BatchRunner, show_progress: bool) -> ScanReport | BatchReport:
    """Run a scan or batch as a Prefect flow.

    Prefect stores flow parameters, so they omit the criterion and the questions.
    """
    request = review.request
    context = review.context

    @task(name="judge" if review.kind == "scan" else "answer", cache_policy=NO_CACHE)
    def run_review_task() -> ScanReport | BatchReport:
        with (
            _open_llm_executor(context, request.concurrency) as executor,
            track_progress(show_progress, review.kind.title(), *review.size) as advance,
        ):
            return review.run_review(JobDispatcher(executor, review.model_name, request.max_tokens), advance)

    @flow(name=review.kind, persist_result=False)
    def run_review_flow(corpus: str, snapshot: int) -> ScanReport | BatchReport:
        return run_review_task()

    with use_prefect_server():
        return run_review_flow(context.uri, context.snapshot.number)


def run_standing_questions(settings: Settings) -> list[StandingReport]:
    """Rerun each saved scan and batch on the latest snapshot. A failure is reported and does not stop the others."""
    reports = []
    for question in standing_questions.list_standing_questions(open_corpus_store(settings)):
        try:
            reports.append(_rerun_standing_question(settings, question))
        except CorpuscleError as error:
            _logger.info("a standing question failed: %s", type(error).__name__)
            reports.append(question.build_report(error=str(error)))
    _logger.info(
        "ran standing questions: total=%d failed=%d", len(reports), sum(bool(report.error) for report in reports)
    )
    return reports


def _rerun_standing_question(settings: Settings, question: standing_questions.StandingQuestion) -> StandingReport:
    store = open_corpus_store(settings)
    if not apply_hosted_model(settings).llm_url:
        # Anyone who can write to the corpus can set this URL, so no API key is sent to it.
        model_settings = (
            {"vllm": question.model} if question.hosted else {"llm_url": question.llm_url, "llm_model": question.model}
        )
        settings = settings.model_copy(update={**model_settings, "llm_api_key": None})
    context = QueryContext(
        store,
        settings,
        snapshots.load_snapshot(store),
        directory_store.load_directory(store).get_access(question.owner),
    )
    review = plan_review(store, context, question.request)
    review.writes_failed_output = False  # an unattended run must not replace the last good output
    previous_outcomes = standing_questions.load_last_outcomes(store, question.name)
    if (
        isinstance(review, ScanRunner)
        and question.recall
        and question.whole
        and previous_outcomes
        and review.model_key == question.model_key
    ):
        skipped_content_ids = {
            content_id
            for outcome in previous_outcomes.values()
            if outcome.is_skipped_by_ranker
            for content_id in outcome.dependencies.values()
        }
        review.reuse_previous_run(skipped_content_ids, question.recall)
    report = run_review(review, show_progress=False)
    changes = list(
        standing_questions.diff_outcomes(
            previous_outcomes, standing_questions.merge_outcomes(review, previous_outcomes)
        )
    )
    standing_questions.save_standing_question(store, question.name, review, report, previous_outcomes)
    is_incomplete = report.usage.failures or report.usage.capped
    error = (
        "the run is incomplete because of the token cap or unusable model replies; run it again"
        if is_incomplete
        else None
    )
    return question.build_report(snapshot=report.snapshot, changes=changes, usage=report.usage, error=error)
