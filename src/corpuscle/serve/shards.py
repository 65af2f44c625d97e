"""Distributes segments over Ray Serve replicas. Any shard can serve any segment, because all read the same store."""

import asyncio
import hashlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from corpuscle.index.row_sets import RowSet
from corpuscle.query.segments.reader import SegmentReader
from corpuscle.query.segments.shards import SegmentPart, record_missing_segments
from corpuscle.ray_jobs.log_forwarding import LogTarget, forward_logs
from corpuscle.schemas.errors import CorpuscleError, UnavailableError
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import Segment
from corpuscle.storage.disk_cache import get_shared_cache
from corpuscle.storage.locations import open_corpus_store

_logger = logging.getLogger(__name__)

_PING_INTERVAL_SECONDS = 1.0
_PING_TIMEOUT_SECONDS = 3.0
_POLL_INTERVAL_SECONDS = 0.25
_PART_CACHE_SIZE = 256
_SHARD_UNAVAILABLE_ERRORS = (RayError, RayServeException, CancelledError, TimeoutError)


class _SerializedPart(NamedTuple):
    """The hashable, picklable form of a segment part."""

    manifest: str
    purge_count: int
    dimensions: int
    document_offset: int
    row_range: tuple[int, int]
    packed_mask: bytes | None


def _serialize_part(part: SegmentPart) -> _SerializedPart:
    segment = part.segment
    start, end, mask = part.documents
    packed_mask = None if mask is None else np.packbits(mask).tobytes()
    manifest = segment.manifest.model_dump_json()
    return _SerializedPart(
        manifest, segment.cache.purge_count, segment.dimensions, part.document_offset, (start, end), packed_mask
    )


class ShardReplica:
    """A shard deployment's replica. It downloads requested segments into its node's disk cache."""

    def __init__(self, settings: Settings, log_target: LogTarget | None = None) -> None:
        forward_logs(log_target)
        self._settings = settings
        self._store = open_corpus_store(settings)
        self._load_part = lru_cache(_PART_CACHE_SIZE)(self._deserialize_part)
        self._threads = ThreadPoolExecutor(settings.max_requests)

    def _deserialize_part(self, serialized: _SerializedPart) -> SegmentPart:
        cache = get_shared_cache(
            self._settings.cache_directory, self._store.uri, serialized.purge_count, self._settings.cache_size
        )
        start, end = serialized.row_range
        mask = None
        if serialized.packed_mask is not None:
            mask = np.unpackbits(np.frombuffer(serialized.packed_mask, np.uint8), count=end - start) > 0
        segment = SegmentReader(
            self._store, cache, Segment.model_validate_json(serialized.manifest), serialized.dimensions
        )
        return SegmentPart(segment, serialized.document_offset, RowSet(start, end, mask))

    async def ping(self) -> None:
        """Respond to a health check."""

    async def run_on_parts[R](
        self, function: Callable[..., R], parts: Sequence[_SerializedPart], *arguments: Any
    ) -> R | CorpuscleError:
        """Call `function` on `parts` in a thread. Return a `CorpuscleError` as a value, so Ray does not wrap it."""

        def call_function() -> R | CorpuscleError:
            try:
                return function(list(map(self._load_part, parts)), *arguments)
            except CorpuscleError as error:
                return error

        return await asyncio.get_running_loop().run_in_executor(self._threads, call_function)


@lru_cache(maxsize=65_536)
def rank_shards(segment_id: str, shard_count: int) -> list[int]:
    """Rank shards for a segment by rendezvous hashing, so adding or removing a shard moves only its segments."""
    return sorted(range(shard_count), key=lambda shard: hashlib.sha256(f"{segment_id} {shard}".encode()).digest())


class RemoteShards:
    """Sends the work for each segment to the highest-ranked shard that is available."""

    def __init__(self, handles: Sequence[DeploymentHandle[Any]], timeout_seconds: float) -> None:
        self._handles = [handle.options(method_name="run_on_parts") for handle in handles]
        self._timeout_seconds = timeout_seconds
        self._unavailable_shards: set[int] = set()
        for shard, handle in enumerate(handles):
            threading.Thread(
                target=self._monitor_shard, args=[shard, handle], name=f"shard-{shard}", daemon=True
            ).start()

    def _monitor_shard(self, shard: int, handle: DeploymentHandle[Any]) -> None:
        """Ping `shard` forever. Serve queues calls until a lost replica restarts, so a loss shows as a ping timeout."""
        while True:
            ping = handle.ping.remote()
            try:
                ping.result(timeout_s=_PING_TIMEOUT_SECONDS)
                self._unavailable_shards.discard(shard)
            except _SHARD_UNAVAILABLE_ERRORS:
                if shard not in self._unavailable_shards:
                    _logger.info("shard %d did not respond to a ping", shard)
                self._unavailable_shards.add(shard)
                ping.cancel()  # type: ignore[no-untyped-call]
            time.sleep(_PING_INTERVAL_SECONDS)

    def _wait_for_result(self, shard: int, call: Any, deadline: float) -> Any:
        while True:
            try:
                return call.result(timeout_s=_POLL_INTERVAL_SECONDS)
            except TimeoutError:
                if shard in self._unavailable_shards or time.monotonic() > deadline:
                    call.cancel()
                    raise

    def map_parts[R](self, function: Callable[..., R], parts: Sequence[SegmentPart], *arguments: Any) -> list[R]:
        """Call `function` on each shard's parts, with failover. Record a gap for parts that no shard can serve."""
        results = list[R]()
        failed_shards = set[int]()
        while parts:
            excluded_shards = failed_shards | self._unavailable_shards
            if len(excluded_shards) == len(self._handles):
                record_missing_segments(parts)
                break
            parts_by_shard: defaultdict[int, list[SegmentPart]] = defaultdict(list)
            for part in parts:
                ranked_shards = rank_shards(part.segment.manifest.id, len(self._handles))
                parts_by_shard[next(shard for shard in ranked_shards if shard not in excluded_shards)].append(part)
            calls = {
                shard: self._handles[shard].remote(function, list(map(_serialize_part, shard_parts)), *arguments)
                for shard, shard_parts in parts_by_shard.items()
            }
            parts = []
            deadline = time.monotonic() + self._timeout_seconds
            for shard, call in calls.items():
                try:
                    result = self._wait_for_result(shard, call, deadline)
                except BackPressureError as error:
                    raise UnavailableError("the shards are busy; try again shortly") from error
                except RayTaskError:
                    raise  # a bug in `function`, which would fail on any shard
                except _SHARD_UNAVAILABLE_ERRORS:
                    _logger.info("shard %d failed; retrying its %d parts elsewhere", shard, len(parts_by_shard[shard]))
                    failed_shards.add(shard)
                    parts += parts_by_shard[shard]
                    continue
                if isinstance(result, CorpuscleError):
                    raise result
                results.append(result)
        return results
