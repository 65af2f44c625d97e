"""Builds the report of a finished scan."""

import polars as pl

from corpuscle.review.llm_executor import JobDispatcher, has_too_many_failures
from corpuscle.review.results import ScanItem, ScanReport, ScanRequest, format_scan_truncation_note
from corpuscle.review.scan.state import ScanState
from corpuscle.review.scan.strategy import RelevantCountBounds
from corpuscle.utils.formatting import format_count


def describe_scan_failure(state: ScanState, dispatcher: JobDispatcher) -> str | None:
    """Return an error message if so many documents have no usable verdict that the scan has failed, else None."""
    unknown_count = int(state.unknown.sum())
    # Failures concentrate on relevant documents, whose replies are longer, so a low rate can hide most of them.
    exceeds_relevant_count = unknown_count > max(1, int(state.relevant.sum()))
    if exceeds_relevant_count or has_too_many_failures(unknown_count, int(state.attempted.sum())):
        return f"the scan failed: {_describe_unknown(state, dispatcher)}; check the model server, then rerun"
    return None


def _describe_unknown(state: ScanState, dispatcher: JobDispatcher) -> str:
    causes = sorted({verdict.reason for verdict in state.verdict_details.values() if verdict.reason})
    if state.failed.any():
        causes.append(dispatcher.describe_last_failure(state.windows.selection.context.access))
    attempted = format_count(int(state.attempted.sum()), "document")
    return f"no usable verdict for {int(state.unknown.sum()):,} of {attempted} ({'; '.join(causes)})"


def build_scan_report(
    state: ScanState, bounds: RelevantCountBounds, request: ScanRequest, dispatcher: JobDispatcher, limit: int | None
) -> tuple[ScanReport, pl.DataFrame]:
    """Return the report, which lists the first `limit` files, and the table of all files."""
    if not state.states.any():
        dispatcher.raise_on_outage()
    table = state.build_verdict_table(bounds.is_capped)
    listed_rows = table[:limit]
    notes = [format_scan_truncation_note(listed_rows.height, table.height)] if listed_rows.height < table.height else []
    recall = bounds.compute_recall(state, request, dispatcher.usage.model)
    if recall.unknown:
        notes.append(f"The model gave {_describe_unknown(state, dispatcher)}; a rerun retries them.")
    if recall.target and recall.low < recall.target - 1e-9:
        notes.append(f"The recall target of {recall.target:g} is not met; review the files whose verdict is maybe.")
    report = ScanReport(
        items=[ScanItem(**row) for row in listed_rows.iter_rows(named=True)],
        total=table.height,
        notes=notes,
        criterion=request.criterion,
        snapshot=state.windows.selection.context.snapshot.number,
        verdicts=dict(table.group_by("verdict", maintain_order=True).len().iter_rows()),
        recall=recall,
        usage=dispatcher.usage.model_copy(update={"failures": recall.unknown}),
    )
    return report, table
