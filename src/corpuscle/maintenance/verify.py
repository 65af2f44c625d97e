"""Verifies a corpus: every object against its checksum, and the tables against each other.

Snapshots share most of their objects, and each object is read only once.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import polars as pl

from corpuscle.ingest.snapshot_tables import list_file_tables, read_content_ids
from corpuscle.maintenance.results import VerifyReport
from corpuscle.schemas.errors import MissingObjectError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.snapshot import ObjectRef, Segment, Snapshot
from corpuscle.sources.upload_source import UPLOADED_ID
from corpuscle.storage import snapshots
from corpuscle.storage.object_store import DamagedObjectError, ObjectStore

_logger = logging.getLogger(__name__)

_MAX_LISTED_SNAPSHOTS = 6
_MAX_CONCURRENT_READS = 8


def verify_corpus(store: ObjectStore, number: int | None) -> VerifyReport:
    """Verify snapshot `number`. If it is None, verify all unexpired snapshots and all stored originals."""
    target = snapshots.load_snapshot(store, number)
    history = snapshots.load_history(store, target) if number is None else [target]
    snapshots_by_ref = defaultdict[ObjectRef, list[int]](list)
    for snapshot in history:
        for ref in snapshot.list_objects():
            snapshots_by_ref[ref].append(snapshot.number)
    refs = [*snapshots_by_ref, *_list_originals(store, history, include_all=number is None)]

    def check_object(ref: ObjectRef) -> str | None:
        try:
            deque(store.stream_object(ref), maxlen=0)
        except MissingObjectError:
            return f"{ref.key} is missing"
        except DamagedObjectError:
            return f"{ref.key} does not match its checksum"
        return None

    _logger.info("verifying: snapshots=%d objects=%d", len(history), len(refs))
    with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
        problems_by_ref = {
            ref: problem for ref, problem in zip(refs, pool.map(check_object, refs), strict=True) if problem
        }
    problems = [
        f"{problem} (snapshots {_format_snapshot_numbers(snapshots_by_ref[ref])})" if snapshots_by_ref[ref] else problem
        for ref, problem in problems_by_ref.items()
    ]
    if any(ref.key.startswith(f"{ObjectPrefix.INDEXES}/") for ref in problems_by_ref.keys() & target.list_objects()):
        problems.append("the indexes can be rebuilt: run `corpuscle compact --reindex`")
    damaged_numbers = {number for ref in problems_by_ref for number in snapshots_by_ref[ref]}
    intact_snapshots = [snapshot for snapshot in history if snapshot.number not in damaged_numbers]
    # A segment appears first without vectors and then with them; the later entry of each id is used.
    segments = sorted(
        (segment for snapshot in intact_snapshots for segment in snapshot.segments),
        key=lambda segment: bool(segment.vectors),
    )
    segments_by_id = {segment.id: segment for segment in segments}
    content_ids_by_segment = {
        segment_id: read_content_ids(store, [segment]) for segment_id, segment in segments_by_id.items()
    }
    for segment in {(segment.id, segment.vectors): segment for segment in segments if segment.vectors}.values():
        problems += [f"segment {segment.id}: {problem}" for problem in _check_vectors(store, segment)]
    for segment in segments_by_id.values():
        problems += [
            f"segment {segment.id}: {problem}"
            for problem in _check_segment(store, segment, content_ids_by_segment[segment.id])
        ]
    problems += _find_missing_contents(store, intact_snapshots, content_ids_by_segment)
    for snapshot in intact_snapshots[-1:]:
        paths = store.read_tables(snapshot.list_file_tables(), pl.Schema({"path": pl.String})).to_series()
        problems += [f"snapshot {snapshot.number}: {path} is listed twice" for path in _find_first_duplicate(paths)]
    return VerifyReport(
        snapshot=target.number,
        ok=not problems,
        objects=len(refs),
        bytes=sum(ref.size for ref in refs),
        problems=sorted(problems),
    )


def _format_snapshot_numbers(numbers: list[int]) -> str:
    if len(numbers) > _MAX_LISTED_SNAPSHOTS:
        return f"{numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers))


def _find_first_duplicate(values: pl.Series) -> list[str]:
    return values.filter(values.is_duplicated()).head(1).to_list()


def _list_originals(store: ObjectStore, history: Sequence[Snapshot], include_all: bool) -> list[ObjectRef]:
    """Return the originals of uploads, which must exist. With `include_all`, add every other stored original."""
    upload_tables = {
        ref for snapshot in history for source in snapshot.sources.values() if source.is_uploads for ref in source.files
    }
    sizes: dict[str, int] = {}
    for table in store.iter_tables(list(upload_tables), ["version"]):
        sizes |= dict.fromkeys(table.select(UPLOADED_ID).to_series().drop_nulls().unique(), 0)
    sizes |= {
        stored.key.removeprefix(f"{ObjectPrefix.ORIGINALS}/"): stored.size
        for stored in (store.list_objects(f"{ObjectPrefix.ORIGINALS}/") if include_all else ())
    }
    return [
        ObjectRef(key=f"{ObjectPrefix.ORIGINALS}/{content_id}", size=size, sha256=content_id)
        for content_id, size in sizes.items()
    ]


def _check_segment(store: ObjectStore, segment: Segment, content_ids: pl.Series) -> Iterator[str]:
    chunk_content_ids = store.read_table(segment.chunks, ["content_id"]).to_series()
    if (len(content_ids), len(chunk_content_ids)) != (segment.document_count, segment.chunk_count):
        yield "its tables' row counts differ from those in the snapshot"
    if _find_first_duplicate(content_ids):
        yield "it contains a duplicate document"
    if not chunk_content_ids.is_in(content_ids.implode()).all():
        yield "it has chunks without a document"


def _check_vectors(store: ObjectStore, segment: Segment) -> Iterator[str]:
    assert segment.vectors
    vector_hashes, chunk_hashes = (
        store.read_table(ref, ["text_hash"]) for ref in (segment.vectors.table, segment.chunks)
    )
    if not vector_hashes.equals(chunk_hashes):
        yield "its vectors do not match its chunks"


def _find_missing_contents(
    store: ObjectStore, history: Sequence[Snapshot], content_ids_by_segment: dict[str, pl.Series]
) -> Iterator[str]:
    """Report each snapshot whose files reference contents that none of its segments has.

    Each files table is first reduced to the few distinct sets of segments that contain its contents.
    """
    index_by_segment_id = {segment_id: index for index, segment_id in enumerate(content_ids_by_segment)}
    content_segments = pl.concat(
        [pl.DataFrame(schema={"content_id": pl.String, "segment_indexes": pl.Int32})]
        + [
            content_ids.to_frame().with_columns(segment_indexes=pl.lit(index_by_segment_id[segment_id], pl.Int32))
            for segment_id, content_ids in content_ids_by_segment.items()
        ]
    )
    content_segments = content_segments.group_by("content_id").agg("segment_indexes").sort("content_id")
    tables = list_file_tables(history)
    segment_sets = {}
    for ref, table in zip(tables, store.iter_tables(tables, ["content_id"]), strict=True):
        referenced_ids = table.drop_nulls().unique()
        row_indexes = content_segments["content_id"].search_sorted(referenced_ids.to_series())
        # Join only against candidate rows, so that each join does not scan all contents.
        candidate_rows = content_segments[row_indexes.filter(row_indexes < content_segments.height).unique()]
        segment_sets[ref] = (
            referenced_ids.join(candidate_rows, on="content_id", how="left").group_by("segment_indexes").len().rows()
        )
    for snapshot in history:
        present_indexes = {index_by_segment_id[segment.id] for segment in snapshot.segments}
        missing_count = sum(
            content_count
            for ref in snapshot.list_file_tables()
            for segment_indexes, content_count in segment_sets[ref]
            if present_indexes.isdisjoint(segment_indexes or ())
        )
        if missing_count:
            yield f"snapshot {snapshot.number}: no segment has {missing_count:,} of its files' contents"
