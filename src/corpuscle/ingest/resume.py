"""Reuses the batches that an interrupted run had finished."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from corpuscle.ingest.change_detection import is_in_sorted
from corpuscle.ingest.executor import WorkerContext
from corpuscle.ingest.parse_jobs import ParsedBatch
from corpuscle.ingest.stored_contents import PARSE_STATUS_SCHEMA, find_reusable_ids
from corpuscle.schemas.status import Status
from corpuscle.schemas.tables import OUTCOMES
from corpuscle.storage.checkpoints import RunCheckpoints


@dataclass(frozen=True)
class ResumeState:
    """The results of earlier attempts that are still valid."""

    batches: list[ParsedBatch]  # no content is in two of them, or also in the corpus
    outcomes: pl.DataFrame  # of the files that need not be read again
    reusable_ids: pl.Series  # the contents that need no parsing


def resume_batches(
    worker_context: WorkerContext,
    checkpoints: RunCheckpoints,
    batches: Sequence[ParsedBatch],
    files_to_read: pl.DataFrame,
    parse_statuses: pl.DataFrame,
) -> ResumeState:
    """Select the documents and outcomes of the checkpointed `batches` that are still valid.

    Each attempt lists the source again, so an outcome is valid only if `files_to_read` has the same file version.
    """
    store = worker_context.store
    stored_ids = find_reusable_ids(parse_statuses, worker_context.settings)
    if not batches:
        return ResumeState([], OUTCOMES.to_frame(), stored_ids)
    batch_statuses = [store.read_table(batch.documents, PARSE_STATUS_SCHEMA.names()) for batch in batches]
    reusable_ids = find_reusable_ids(pl.concat([parse_statuses, *batch_statuses]), worker_context.settings).sort()
    content_batches = pl.concat(
        [table.select("content_id", batch=pl.lit(batch_index)) for batch_index, table in enumerate(batch_statuses)]
    )
    content_batches = content_batches.filter(
        is_in_sorted(content_batches["content_id"], reusable_ids)
        & ~is_in_sorted(content_batches["content_id"], stored_ids.sort())
    )
    contents_by_batch = content_batches.unique("content_id", keep="last").partition_by("batch", as_dict=True)
    retained_batches = [
        _filter_batch(worker_context, checkpoints, batches[batch_index], rows["content_id"])
        for (batch_index,), rows in sorted(contents_by_batch.items())
    ]

    outcomes = store.read_tables([batch.outcomes for batch in batches], OUTCOMES)
    is_permanent_failure = pl.col("content_id").is_null() & ~pl.col("status").is_in(
        [Status.FAILED.value, Status.ARCHIVED.value]
    )
    outcomes = outcomes.filter(
        pl.lit(is_in_sorted(outcomes["content_id"].fill_null(""), reusable_ids)) | is_permanent_failure
    )
    return ResumeState(
        retained_batches, outcomes.join(files_to_read, on=["path", "version"], how="semi").unique("path"), reusable_ids
    )


def _filter_batch(
    worker_context: WorkerContext, checkpoints: RunCheckpoints, batch: ParsedBatch, content_ids: pl.Series
) -> ParsedBatch:
    """Return `batch` with only the documents and chunks of `content_ids`."""
    if len(content_ids) == batch.document_count:
        return batch
    store = worker_context.store
    is_retained = pl.col("content_id").is_in(content_ids.implode())
    tables = {
        name: store.add_table(checkpoints.prefix, store.read_table(getattr(batch, name)).filter(is_retained))
        for name in ("documents", "chunks")
    }
    return batch.model_copy(update={**tables, "document_count": len(content_ids)})


def sort_batches_by_path(worker_context: WorkerContext, batches: Sequence[ParsedBatch]) -> list[ParsedBatch]:
    """Sort `batches` by their first source path."""

    def read_sort_key(batch: ParsedBatch) -> tuple[str, str]:
        return str(
            worker_context.store.read_table(batch.outcomes, ["path"])["path"].min() or ""
        ), batch.documents.sha256

    return sorted(batches, key=read_sort_key)
