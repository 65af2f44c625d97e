"""Computes and commits the vectors that the latest snapshot is missing, or all vectors for a new embedder."""

import logging
from collections.abc import Collection

from corpuscle.ingest.embedding.jobs import EmbeddingPlan, is_missing_vectors
from corpuscle.ingest.executor import TaskExecutor, WorkerContext, run_checkpointed_jobs
from corpuscle.ingest.segments import SegmentJob, build_segment
from corpuscle.schemas.snapshot import Segment, Snapshot
from corpuscle.storage import snapshots
from corpuscle.storage.checkpoints import CommitConflictError, RunCheckpoints
from corpuscle.utils.progress import track_progress

_logger = logging.getLogger(__name__)


def needs_embedding(worker_context: WorkerContext, base: Snapshot) -> bool:
    """Return whether `base` has a different embedder from `worker_context`, or a segment without vectors."""
    return worker_context.embedder != base.embedder or any(map(is_missing_vectors, base.segments))


def publish_vectors(
    worker_context: WorkerContext,
    base: Snapshot,
    executor: TaskExecutor,
    show_progress: bool,
    segment_ids: Collection[str] | None = None,
) -> int:
    """Compute and commit the missing vectors of `base`, and return the number of chunks embedded.

    Until the commit, searches use the previous embedder's vectors. With `segment_ids`, other segments stay without
    vectors.
    """
    checkpoints = RunCheckpoints(
        worker_context.store, base, "vectors", worker_context.embedder.id, *sorted(segment_ids or ())
    )
    if not needs_embedding(worker_context, base):
        checkpoints.delete_checkpoints()
        return 0
    with checkpoints:
        is_new_embedder = worker_context.embedder.id != base.embedder.id
        segments = {segment.id: segment for segment in base.segments}  # by the id of the segment that each replaces
        if is_new_embedder:  # its window may differ, so the text is chunked again
            jobs = {
                segment_id: SegmentJob(worker_context, (segment.documents,), None)
                for segment_id, segment in segments.items()
            }
            segments = run_checkpointed_jobs(checkpoints, executor, build_segment, jobs, Segment)
        vectors = {}
        embedded_count = 0
        selected_segments = [
            segment
            for segment_id, segment in segments.items()
            if segment_ids is None or segment_id in segment_ids or segment.vectors
        ]
        if any(map(is_missing_vectors, selected_segments)):
            plan = EmbeddingPlan(worker_context, selected_segments, checkpoints)
            embedded_count = plan.missing_count
            _logger.info("embedding with %s: chunks=%d", worker_context.embedder.model, embedded_count)
            with track_progress(show_progress, "Embedding", embedded_count, "chunks") as advance:
                vectors = plan.compute_vectors(executor, advance)
        updated_segments = {
            segment_id: segment.model_copy(update={"vectors": vectors.get(segment.id, segment.vectors)})
            for segment_id, segment in segments.items()
        }

        def add_vectors(latest: Snapshot) -> snapshots.SnapshotUpdate:
            checkpoints.check_conflicts(latest)
            base_ids = set(updated_segments)
            latest_ids = {segment.id for segment in latest.segments}
            has_removed_segments = bool(base_ids - latest_ids)
            has_outdated_segments = is_new_embedder and bool(latest_ids - base_ids)
            if latest.embedder.id != base.embedder.id or has_removed_segments or has_outdated_segments:
                raise CommitConflictError
            return {
                "embedder": worker_context.embedder,
                "segments": tuple(updated_segments.get(segment.id, segment) for segment in latest.segments),
            }

        snapshots.commit_update(worker_context.store, "embed", add_vectors)
    return embedded_count
