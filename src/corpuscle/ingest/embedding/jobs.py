"""Embeds the chunks that have no vector, and builds each segment's vector table and index."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import polars as pl

from corpuscle.ingest.executor import TaskExecutor, WorkerContext, run_checkpointed_jobs
from corpuscle.ingest.segments import iter_chunk_texts
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.snapshot import ObjectRef, Segment, SegmentVectors
from corpuscle.schemas.tables import build_vectors_schema
from corpuscle.storage.checkpoints import RunCheckpoints
from corpuscle.storage.ranged_columns import add_ranged_table, read_row_groups

_CHUNKS_PER_CPU_JOB = 256
_CHUNKS_PER_GPU_JOB = 8192
_VECTORS_PER_ROW_GROUP = 1024

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EmbedJob:
    """One batch of chunk texts and their hashes."""

    worker_context: WorkerContext
    output_prefix: str
    hashes: pl.Series
    texts: list[str]
    gpu: bool


@dataclass(frozen=True)
class AssembleVectorsJob:
    """A segment, and the tables that contain the vectors of its chunks."""

    worker_context: WorkerContext
    segment: Segment
    tables: Mapping[ObjectRef, Sequence[int] | None]  # the row indexes needed from each table, if known


def is_missing_vectors(segment: Segment) -> bool:
    """Return whether `segment` has chunks but no vectors."""
    return segment.vectors is None and segment.chunk_count > 0


def embed_chunks(job: EmbedJob) -> ObjectRef:
    """Embed `job.texts`, and store their hashes and vectors as a table under the run's prefix."""
    from corpuscle.models.encoders.embedder import get_shared_embedder

    embedder = get_shared_embedder(
        job.worker_context.embedder, job.worker_context.settings.cache_directory, job.gpu, threads=1
    )
    vectors = embedder.embed_documents(job.texts).astype(np.float16)
    table = pl.DataFrame(
        [job.hashes, pl.Series("vector", vectors)], build_vectors_schema(job.worker_context.embedder.dimensions)
    )
    return job.worker_context.store.add_table(job.output_prefix, table)


def _get_gpu_error(worker_context: WorkerContext) -> str | None:
    from corpuscle.models.encoders.embedder import get_shared_embedder

    return get_shared_embedder(
        worker_context.embedder, worker_context.settings.cache_directory, True, threads=1
    ).gpu_error


def _has_usable_gpu(worker_context: WorkerContext, executor: TaskExecutor) -> bool:
    """Load the embedder on one GPU worker, as Ray also advertises a GPU that torch cannot use."""
    if not executor.gpu_count:
        return False
    ((_, gpu_error),) = executor.run_jobs(_get_gpu_error, [worker_context], gpu=True)
    if gpu_error:
        _logger.warning(
            "embedding on CPUs, as the GPU is unusable (%s); check its driver and LD_LIBRARY_PATH", gpu_error
        )
    return gpu_error is None


def assemble_vectors(job: AssembleVectorsJob) -> SegmentVectors:
    """Store the vectors of `job.segment` in chunk order, and build their index."""
    from corpuscle.index import vectors as vector_index

    store = job.worker_context.store
    chunk_hashes = store.read_table(job.segment.chunks, ["text_hash"])
    tables = (read_row_groups(store, ref, rows) if rows else store.read_table(ref) for ref, rows in job.tables.items())
    matching_vectors = pl.concat([table.join(chunk_hashes, on="text_hash", how="semi") for table in tables])
    table = chunk_hashes.join(matching_vectors.unique("text_hash"), on="text_hash", how="left", maintain_order="left")
    return SegmentVectors(
        table=add_ranged_table(store, ObjectPrefix.VECTORS, table, _VECTORS_PER_ROW_GROUP),
        index=store.add_object(ObjectPrefix.INDEXES, ".faiss", vector_index.build_index(table["vector"].to_numpy())),
    )


class EmbeddingPlan:
    """The chunks to embed. A text that recurs, or already has a vector anywhere in the corpus, is embedded once."""

    def __init__(self, worker_context: WorkerContext, segments: Sequence[Segment], checkpoints: RunCheckpoints) -> None:
        self._worker_context = worker_context
        self._checkpoints = checkpoints
        self._pending_segments = [segment for segment in segments if is_missing_vectors(segment)]
        self._required_hashes = [
            self._read_hashes(segment.chunks, "segment", index) for index, segment in enumerate(self._pending_segments)
        ]
        # Pairs of a vector table and the table from which its hashes are cheapest to read.
        stored_tables = [(segment.vectors.table, segment.chunks) for segment in segments if segment.vectors]
        stored_tables += [(ref, ref) for ref in checkpoints.load_checkpoints("embedded", ObjectRef).values()]
        self._vector_tables = [table for table, _ in stored_tables]
        required_hashes = pl.concat(self._required_hashes)
        # Retain only the required hashes, so that memory use scales with the change and not with the corpus.
        self._vector_locations = [
            self._read_hashes(hashes, "table", index).join(required_hashes, on="text_hash", how="semi")
            for index, (_, hashes) in enumerate(stored_tables)
        ]
        self._missing_chunks = required_hashes.unique("text_hash", keep="first", maintain_order=True)
        if self._vector_locations:
            self._missing_chunks = self._missing_chunks.join(
                pl.concat(self._vector_locations), on="text_hash", how="anti", maintain_order="left"
            )
        self.missing_count = self._missing_chunks.height

    def _read_hashes(self, ref: ObjectRef, column_name: str, value: int) -> pl.DataFrame:
        return (
            self._worker_context.store.read_table(ref, ["text_hash"])
            .with_columns(pl.lit(value).alias(column_name))
            .with_row_index()
        )

    def compute_vectors(self, executor: TaskExecutor, advance: Callable[[int], None]) -> dict[str, SegmentVectors]:
        """Embed the missing chunks, and return the vectors of each segment that had none, by segment id."""
        gpu = self.missing_count > 0 and _has_usable_gpu(self._worker_context, executor)
        for job, ref in executor.run_jobs(embed_chunks, self._create_embed_jobs(executor, gpu), gpu=gpu):
            self._checkpoints.save_checkpoint("embedded", ref.sha256, ref)
            self._vector_locations.append(
                job.hashes.to_frame().with_columns(table=pl.lit(len(self._vector_tables)), index=None)
            )
            self._vector_tables.append(ref)
            advance(len(job.texts))
        vector_locations = pl.concat(self._vector_locations, how="diagonal_relaxed").unique("text_hash")

        def locate_vectors(required_hashes: pl.DataFrame) -> dict[ObjectRef, list[int]]:
            """Locate the rows for `required_hashes`: an edited file needs a few rows of a very large table."""
            rows_by_table = (
                vector_locations.join(required_hashes, on="text_hash", how="semi")
                .group_by("table")
                .agg(pl.col("index").drop_nulls())
            )
            return {self._vector_tables[table_index]: rows for table_index, rows in rows_by_table.iter_rows()}

        jobs = {
            segment.id: AssembleVectorsJob(self._worker_context, segment, locate_vectors(required_hashes))
            for segment, required_hashes in zip(self._pending_segments, self._required_hashes, strict=True)
        }
        return run_checkpointed_jobs(self._checkpoints, executor, assemble_vectors, jobs, SegmentVectors)

    def _create_embed_jobs(self, executor: TaskExecutor, gpu: bool) -> Iterator[EmbedJob]:
        store = self._worker_context.store
        batch_size = (
            _CHUNKS_PER_GPU_JOB
            if gpu
            else min(_CHUNKS_PER_CPU_JOB, max(32, self.missing_count // executor.cpu_count + 1))
        )
        for (segment_index,), missing_chunks in self._missing_chunks.group_by("segment", maintain_order=True):
            segment = self._pending_segments[segment_index]
            chunks = store.read_table(segment.chunks)[missing_chunks["index"]]
            texts = iter_chunk_texts(store.read_table(segment.documents, ["content_id", "markdown"]), chunks)
            for batch in chunks.iter_slices(batch_size):
                yield EmbedJob(
                    self._worker_context,
                    self._checkpoints.prefix,
                    batch["text_hash"],
                    list(islice(texts, batch_size)),
                    gpu,
                )
