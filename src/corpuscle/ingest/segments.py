"""Builds indexed segments from parsed documents."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from corpuscle.index import bm25, word_index
from corpuscle.ingest.executor import WorkerContext
from corpuscle.ingest.parse_jobs import ParsedBatch, chunk_documents
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.snapshot import ObjectRef, Segment
from corpuscle.schemas.tables import CHUNKS, DOCUMENTS
from corpuscle.storage.ranged_columns import add_ranged_table

SEGMENT_TEXT_BYTES = 192_000_000

_TEXT_BYTES_PER_ROW_GROUP = 1_000_000  # the cache fetches a row group at a time


@dataclass(frozen=True)
class SegmentJob:
    """The input tables of one segment."""

    worker_context: WorkerContext
    documents: Sequence[ObjectRef]
    chunks: Sequence[ObjectRef] | None  # None: chunk the documents again for `worker_context.embedder`


def plan_segment_jobs(worker_context: WorkerContext, batches: Sequence[ParsedBatch]) -> list[SegmentJob]:
    """Group consecutive non-empty `batches` into jobs of up to `SEGMENT_TEXT_BYTES` of text."""
    groups: list[list[ParsedBatch]] = []
    remaining_bytes = 0
    for batch in (batch for batch in batches if batch.document_count):
        if not groups or batch.text_bytes > remaining_bytes:
            groups.append([])
            remaining_bytes = SEGMENT_TEXT_BYTES
        groups[-1].append(batch)
        remaining_bytes -= batch.text_bytes
    return [
        SegmentJob(worker_context, [batch.documents for batch in group], [batch.chunks for batch in group])
        for group in groups
    ]


def iter_chunk_texts(documents: pl.DataFrame, chunks: pl.DataFrame) -> Iterator[str]:
    """Yield the text of each chunk. `chunks` must be in the same order as `documents`."""
    texts = documents.select("content_id", "markdown").iter_rows(buffer_size=64)
    current_content_id = None
    markdown = ""
    for content_id, start, length in chunks.select("content_id", "start", "length").iter_rows():
        while current_content_id != content_id:
            current_content_id, markdown = next(texts)
        yield markdown[start : start + length]


def build_segment(job: SegmentJob) -> Segment:
    """Store the documents, chunks and text indexes of `job`, and return a segment without vectors."""
    store = job.worker_context.store
    documents = store.read_tables(job.documents, DOCUMENTS).with_columns(pl.col("markdown").fill_null(""))
    chunks = (
        chunk_documents(job.worker_context, documents) if job.chunks is None else store.read_tables(job.chunks, CHUNKS)
    )
    text_bytes = documents["markdown"].str.len_bytes().to_numpy().astype(np.int64)
    _, row_group_sizes = np.unique(text_bytes.cumsum() // _TEXT_BYTES_PER_ROW_GROUP, return_counts=True)
    return Segment(
        id=uuid.uuid4().hex,
        documents=add_ranged_table(store, ObjectPrefix.DOCUMENTS, documents, row_group_sizes.tolist()),
        chunks=store.add_table(ObjectPrefix.CHUNKS, chunks),
        indexes={
            "facts": store.add_table(
                ObjectPrefix.INDEXES, documents.drop("markdown").with_columns(text_bytes=text_bytes)
            ),
            "words": store.add_object(
                ObjectPrefix.INDEXES, ".tantivy.tar", word_index.build_index(documents["markdown"])
            ),
            "passages": store.add_object(
                ObjectPrefix.INDEXES, ".tantivy.tar", bm25.build_index(iter_chunk_texts(documents, chunks))
            ),
        },
        document_count=documents.height,
        chunk_count=chunks.height,
        text_bytes=int(text_bytes.sum()),
    )
