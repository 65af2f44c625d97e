"""Merges small segments and drops unreferenced content, without parsing or embedding again."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from corpuscle.ingest import segments as segment_stage
from corpuscle.ingest.change_detection import is_in_sorted
from corpuscle.ingest.embedding.jobs import AssembleVectorsJob, assemble_vectors, is_missing_vectors
from corpuscle.ingest.executor import TaskExecutor, WorkerContext, create_worker_context, run_checkpointed_jobs
from corpuscle.ingest.snapshot_tables import read_referenced_ids
from corpuscle.maintenance.results import CompactReport
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import Segment, Snapshot
from corpuscle.storage import snapshots
from corpuscle.storage.checkpoints import CommitConflictError, RunCheckpoints, hash_names
from corpuscle.storage.locations import open_corpus_store

_logger = logging.getLogger(__name__)

_MAX_UNREFERENCED_FRACTION = 0.2  # of a large segment's documents
_SEGMENT_OVERHEAD_BYTES = 4000  # the fixed cost of rewriting a segment, as an equivalent number of text bytes

# Whether to rewrite a segment, given the fraction of its documents that are referenced.
RewritePredicate = Callable[[Segment, float], bool]


@dataclass(frozen=True)
class RewriteJob:
    """Segments to merge into one. Either all of them have vectors or none does."""

    worker_context: WorkerContext
    output_prefix: str
    segments: Sequence[Segment]
    retained_contents: pl.DataFrame  # `content_id` and the id of its source `segment`, in output order


def rewrite_segments(job: RewriteJob) -> Segment:
    """Build one segment from `job.retained_contents`, reusing the existing chunks and vectors."""
    store = job.worker_context.store
    retained_contents = job.retained_contents.with_row_index("output_index")

    def read_retained_rows(table_name: str) -> list[pl.DataFrame]:
        return [
            store.read_table(getattr(segment, table_name)).join(
                retained_contents.filter(segment=segment.id).drop("segment"), on="content_id", maintain_order="left"
            )
            for segment in job.segments
        ]

    documents, chunks = (
        store.add_table(
            job.output_prefix,
            pl.concat(read_retained_rows(table_name)).sort("output_index", maintain_order=True).drop("output_index"),
        )
        for table_name in ("documents", "chunks")
    )
    segment = segment_stage.build_segment(segment_stage.SegmentJob(job.worker_context, [documents], [chunks]))
    vector_tables = dict.fromkeys(old_segment.vectors.table for old_segment in job.segments if old_segment.vectors)
    if vector_tables and segment.chunk_count:
        return segment.model_copy(
            update={"vectors": assemble_vectors(AssembleVectorsJob(job.worker_context, segment, vector_tables))}
        )
    return segment


def _get_fill_ratio(segment: Segment) -> float:
    return segment.text_bytes / segment_stage.SEGMENT_TEXT_BYTES


def _is_small(segment: Segment) -> bool:
    return _get_fill_ratio(segment) < 0.25


def _partition_small_segments(snapshot: Snapshot) -> list[list[Segment]]:
    """Return the small segments with vectors, and those without. The two groups cannot be merged."""
    return [
        [
            segment
            for segment in snapshot.segments
            if _is_small(segment) and is_missing_vectors(segment) == without_vectors
        ]
        for without_vectors in (False, True)
    ]


def has_too_many_small_segments(settings: Settings, snapshot: Snapshot) -> bool:
    """Return whether more than `settings.max_small_segments` small segments could be merged."""
    return max(map(len, _partition_small_segments(snapshot))) > settings.max_small_segments


def _select_merge_candidates(settings: Settings, small_segments: Sequence[Segment]) -> list[Segment]:
    """Omit the few segments larger than all smaller ones combined, so that small additions do not rewrite them."""
    candidates = sorted(small_segments, key=lambda segment: segment.text_bytes)
    for _ in range(settings.max_small_segments // 2):
        if len(candidates) > 2 and candidates[-1].text_bytes > sum(
            segment.text_bytes + _SEGMENT_OVERHEAD_BYTES for segment in candidates[:-1]
        ):
            candidates.pop()
    return candidates


def compact_if_needed(settings: Settings, executor: TaskExecutor, base: Snapshot) -> int:
    """Compact `base` if it has too many small segments, and return the number of segments rewritten."""
    if not has_too_many_small_segments(settings, base):
        return 0
    merge_ids = {
        segment.id
        for small_segments in _partition_small_segments(base)
        for segment in _select_merge_candidates(settings, small_segments)
    }
    return _compact_segments(
        settings,
        executor,
        base,
        lambda segment, referenced_fraction: (
            segment.id in merge_ids or referenced_fraction < 1 - _MAX_UNREFERENCED_FRACTION
        ),
    ).rewritten


def compact_corpus(
    settings: Settings, executor: TaskExecutor, full: bool = False, reindex: bool = False
) -> CompactReport:
    """Merge small segments, and rewrite those with many unreferenced documents.

    With `full`, one unreferenced document is enough to rewrite a segment. With `reindex`, every segment is rewritten.
    """
    min_referenced_fraction = 1 if full else 1 - _MAX_UNREFERENCED_FRACTION
    base = snapshots.load_snapshot(open_corpus_store(settings))
    return _compact_segments(
        settings,
        executor,
        base,
        lambda segment, referenced_fraction: (
            reindex or _is_small(segment) or referenced_fraction < min_referenced_fraction
        ),
        reindex,
    )


def _group_segments(
    segments: Sequence[Segment], referenced_counts: dict[str, int], should_rewrite: RewritePredicate
) -> list[list[Segment]]:
    """Group the segments that `should_rewrite` selects, so that each group fills about one new segment."""
    groups = []
    for without_vectors in (False, True):
        remaining_capacity = 0.0
        for segment in segments:
            referenced_fraction = referenced_counts.get(segment.id, 0) / segment.document_count
            if is_missing_vectors(segment) == without_vectors and should_rewrite(segment, referenced_fraction):
                if _get_fill_ratio(segment) * referenced_fraction >= remaining_capacity:
                    groups.append(list[Segment]())
                    remaining_capacity = 1.0
                groups[-1].append(segment)
                remaining_capacity -= _get_fill_ratio(segment) * referenced_fraction
    return groups


def _compact_segments(
    settings: Settings, executor: TaskExecutor, base: Snapshot, should_rewrite: RewritePredicate, reindex: bool = False
) -> CompactReport:
    # Imported lazily, as most refreshes compact nothing.
    from corpuscle.discovery.privilege.retention import list_retained_contents

    store = open_corpus_store(settings)
    worker_context = create_worker_context(settings, base.embedder)
    segment_count = len(base.segments)

    def read_segment_contents(segment: Segment) -> pl.DataFrame:
        table = segment.documents if reindex else segment.indexes["facts"]  # the indexes may be damaged
        return store.read_table(table, ["content_id"]).with_columns(segment=pl.lit(segment.id))

    content_segments = pl.concat(
        [
            pl.DataFrame(schema={"content_id": pl.String, "segment": pl.String}),
            *map(read_segment_contents, base.segments),
        ]
    )
    content_segments = content_segments.unique("content_id", keep="last")
    # A production screens for the text of a privileged document even after its file is removed.
    referenced_ids = pl.concat([read_referenced_ids(store, base.list_file_tables()), list_retained_contents(store)])
    referenced_contents = (
        referenced_ids.unique(maintain_order=True)
        .to_frame()
        .join(content_segments, on="content_id", maintain_order="left")
    )
    referenced_counts = dict(referenced_contents["segment"].value_counts().iter_rows())
    groups = [
        group
        for group in _group_segments(base.segments, referenced_counts, should_rewrite)
        if reindex or len(group) > 1 or referenced_counts.get(group[0].id, 0) < group[0].document_count
    ]
    if not groups:
        return CompactReport(snapshot=base.number, segments_before=segment_count, segments_after=segment_count)
    with RunCheckpoints(store, base, "compact") as checkpoints:
        old_segments = {segment.id: segment for group in groups for segment in group}
        jobs = {}
        for group in groups:
            retained_contents = referenced_contents.filter(pl.col("segment").is_in([segment.id for segment in group]))
            if retained_contents.height:
                name = hash_names(
                    *(ref.key for segment in group for ref in segment.list_objects()), *retained_contents["content_id"]
                )
                jobs[name] = RewriteJob(worker_context, checkpoints.prefix, group, retained_contents)
        _logger.info("compacting: input_segments=%d output_segments=%d", len(old_segments), len(jobs))
        outputs = run_checkpointed_jobs(checkpoints, executor, rewrite_segments, jobs, Segment)
        # If two segments share a content the later one is used, so each output is positioned at its last input.
        new_segments = {jobs[name].segments[-1].id: segment for name, segment in outputs.items()}

        def replace_segments(latest: Snapshot) -> snapshots.SnapshotUpdate:
            checkpoints.check_conflicts(latest)
            if not all(segment in latest.segments for segment in old_segments.values()):
                raise CommitConflictError
            added_tables = [ref for ref in latest.list_file_tables() if ref not in base.list_file_tables()]
            dropped_contents = content_segments.filter(pl.col("segment").is_in(list(old_segments))).join(
                referenced_contents, on="content_id", how="anti"
            )
            if is_in_sorted(read_referenced_ids(store, added_tables), dropped_contents["content_id"].sort()).any():
                raise CommitConflictError
            return {
                "segments": tuple(
                    new_segments.get(segment.id, segment)
                    for segment in latest.segments
                    if segment.id in new_segments or segment.id not in old_segments
                )
            }

        snapshot = snapshots.commit_update(store, "compact", replace_segments)
    return CompactReport(
        snapshot=snapshot.number,
        segments_before=segment_count,
        segments_after=len(snapshot.segments),
        rewritten=len(old_segments),
        documents_dropped=sum(segment.document_count for segment in old_segments.values())
        - sum(segment.document_count for segment in new_segments.values()),
    )
