"""The agent's `scan` tool. It runs in this process, within the question's budget, and caches nothing."""

import functools

from corpuscle.agent.conversation import MalformedReplyError
from corpuscle.agent.run_context import ScanToolResult
from corpuscle.models.chat.protocol import ChatModel
from corpuscle.query.context import QueryContext
from corpuscle.review.llm_executor import JobDispatcher, open_thread_executor
from corpuscle.review.results import ScanRequest
from corpuscle.schemas.errors import BadRequestError

_CONCURRENCY = 16
_MAX_FILES = 50_000  # ranking more files would exceed a question's time budget


def run_scan_tool(
    context: QueryContext, model: ChatModel, criterion: str, folder: str, max_tokens: int, limit: int
) -> ScanToolResult:
    """Scan `folder`, and return a report of the first `limit` files, relevant first. `verdicts` counts all files.

    Raise MalformedReplyError if too many documents have no usable verdict, so that no answer is based on the counts.
    """
    # Imported lazily: every question imports this module, and few of them scan.
    from corpuscle.review.scan import strategy
    from corpuscle.review.scan.classifier import classify_document
    from corpuscle.review.scan.report import build_scan_report, describe_scan_failure
    from corpuscle.review.scan.state import ScanState
    from corpuscle.review.scan.windows import ScanWindows

    selection = context.select_files(folder)
    if not criterion.strip() or len(selection.rows) > _MAX_FILES:
        raise BadRequestError(f"scan takes a criterion, and a folder of at most {_MAX_FILES:,} files")
    request = ScanRequest(criterion=criterion[:2000], folder=folder, concurrency=_CONCURRENCY)
    with open_thread_executor(context, model, _CONCURRENCY) as executor:
        dispatcher = JobDispatcher(executor, model.name, max_tokens)
        state = ScanState(
            ScanWindows(selection), request.criterion, functools.partial(dispatcher.run_jobs, classify_document)
        )
        bounds = strategy.scan_to_recall_target(state, request, lambda _: None)
        report, _ = build_scan_report(state, bounds, request, dispatcher, limit)
    if failure := describe_scan_failure(state, dispatcher):
        raise MalformedReplyError(failure)
    return ScanToolResult(report, is_partial=report.recall.unknown > 0)
