"""Runs per-segment work, either in this process or on the replicas that serve the segments."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Protocol

from corpuscle.index.row_sets import RowSet
from corpuscle.query.segments.reader import SegmentReader
from corpuscle.schemas.errors import UnavailableError

_logger = logging.getLogger(__name__)


class SegmentPart:
    """A subset of the documents of one segment."""

    def __init__(self, segment: SegmentReader, document_offset: int, documents: RowSet) -> None:
        self.segment = segment
        self.document_offset = document_offset  # the snapshot-wide index of the segment's first document
        self.documents = documents

    @cached_property
    def chunks(self) -> RowSet:
        return self.segment.get_chunk_rows(self.documents)


class ShardExecutor(Protocol):
    def map_parts[R](self, function: Callable[..., R], parts: Sequence[SegmentPart], *arguments: Any) -> list[R]:
        """Distribute `parts` over the shards, and return `function(shard_parts, *arguments)` from each one used."""


class LocalShardExecutor:
    def map_parts[R](self, function: Callable[..., R], parts: Sequence[SegmentPart], *arguments: Any) -> list[R]:
        """Call `function` once in this process with all of `parts`."""
        return [function(parts, *arguments)] if parts else []


_missing_segment_ids: ContextVar[set[str] | None] = ContextVar("missing_segment_ids", default=None)


@contextmanager
def collect_missing_segments() -> Iterator[set[str]]:
    """Yield a set that collects the ids of segments with no responding shard, so that a result can report them."""
    segment_ids = set[str]()
    token = _missing_segment_ids.set(segment_ids)
    try:
        yield segment_ids
    finally:
        _missing_segment_ids.reset(token)


def record_missing_segments(parts: Sequence[SegmentPart]) -> None:
    """Record that no shard responded for `parts`. Outside `collect_missing_segments`, raise `UnavailableError`."""
    if (segment_ids := _missing_segment_ids.get()) is None:
        raise UnavailableError("no shard answered for some of the corpus; try again")
    _logger.info("no shard responded; the result is incomplete (missing segments: %d)", len(parts))
    segment_ids.update(part.segment.manifest.id for part in parts)
