"""Local files derived from immutable objects, shared by every process of one user on one machine.

An entry is a directory that is created and removed atomically. Readers memory-map its files, so an entry that another
process evicts remains valid while it is in use. An entry is verified when a process loads it (utils/checksums.py), and
reloaded if its files change afterwards.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from corpuscle.schemas.errors import UnavailableError, translate_cache_errors
from corpuscle.storage.sparse_file import SparseFile
from corpuscle.utils.checksums import get_identity
from corpuscle.utils.directories import ensure_directory, remove_directory

_logger = logging.getLogger(__name__)

_LAYOUT_VERSION = 3  # increment it when the format of an entry changes, because its name identifies only its inputs
_EVICTION_TARGET_FRACTION = 0.8  # eviction reduces the cache to this fraction of its size limit
_MAINTENANCE_INTERVAL_SECONDS = 5.0
_IDLE_TIMEOUT_SECONDS = 3600.0
_MAX_BUILD_SECONDS = 86_400.0
_MARKS_SUFFIX = ".marks"
_CHECK_INTERVAL_FACTOR = 50  # times the duration of the last check, so checks take at most 2% of the time


def _get_corpus_directory(cache_directory: Path, corpus_uri: str) -> Path:
    return cache_directory / "corpora" / hashlib.sha256(corpus_uri.encode()).hexdigest()[:16]


def list_entries(cache_directory: Path, corpus_uri: str) -> list[Path]:
    """List the directories of a corpus's entries, except incomplete builds, marks and other layout versions."""
    return sorted(_get_corpus_directory(cache_directory, corpus_uri).glob(f"*/*-{_LAYOUT_VERSION}/"))


class DiskCache:
    """The cache entries of one corpus. The size limit is shared by all corpora in `cache_dir`."""

    def __init__(self, cache_dir: Path, corpus_uri: str, purge_count: int, limit_bytes: int) -> None:
        self._corpora_directory = cache_dir / "corpora"
        self._limit_bytes = limit_bytes
        self.root = _get_corpus_directory(cache_dir, corpus_uri) / str(purge_count)
        self.purge_count = purge_count
        self._loaded_entries: dict[str, Any] = {}
        self._last_use_times: dict[str, float] = {}
        self._last_maintenance_time = time.monotonic()
        self._identities: dict[str, dict[str, str]] = {}  # of the files of each entry that was loaded, by path
        self._sparse_files = WeakSet[SparseFile]()
        self._next_check_time = 0.0
        self._check_lock = threading.Lock()
        self.generation = 0  # increases when tables that callers still reference may be damaged
        for purge_directory in self.root.parent.glob("[0-9]*"):  # older entries may contain purged text
            if int(purge_directory.name) < purge_count:
                shutil.rmtree(purge_directory, ignore_errors=True)

    def open_entry[T](self, name: str, build: Callable[[Path], object], load: Callable[[Path], T]) -> T:
        """Return `load(directory)` for the entry `name`, once per process. `build` creates a missing entry."""
        now = self._last_use_times[name] = time.monotonic()
        if now - self._last_maintenance_time > _MAINTENANCE_INTERVAL_SECONDS:
            self._unload_idle_entries(now)
        if now >= self._next_check_time:
            self.check_loaded_entries()
        if (entry := self._loaded_entries.get(name)) is None:
            entry = self._loaded_entries.setdefault(name, self._load_entry(name, build, load))
        return entry  # type: ignore[no-any-return]

    def check_loaded_entries(self) -> None:
        """Unload the entries whose files have changed since they were loaded. Frequent calls are skipped."""
        start_time = time.monotonic()
        if start_time < self._next_check_time or not self._check_lock.acquire(blocking=False):
            return
        try:
            for name, identities in list(self._identities.items()):
                if not _has_identities(identities):
                    self._identities.pop(name, None)
                    self._loaded_entries.pop(name, None)
                    self.generation += 1
            for file in list(self._sparse_files):
                file.refresh_state()
            end_time = time.monotonic()
            self._next_check_time = end_time + min(
                (end_time - start_time) * _CHECK_INTERVAL_FACTOR, _MAINTENANCE_INTERVAL_SECONDS
            )
        finally:
            self._check_lock.release()

    def open_sparse_file(self, directory: Path) -> SparseFile:
        """Open the sparse file of an entry, which `check_loaded_entries` then keeps verified."""
        file = SparseFile(directory)
        with self._check_lock:
            self._sparse_files.add(file)
        return file

    def open_table(self, name: str, build: Callable[[], pl.DataFrame]) -> pl.DataFrame:
        """Return the memory-mapped table `name`, in time independent of its size. `build` computes a missing one."""
        return self.open_entry(name, lambda directory: write_table(directory, build()), map_table)

    def has_entry(self, name: str) -> bool:
        """Return whether the entry `name` is loaded or exists on disk."""
        return name in self._loaded_entries or self._get_entry_directory(name).exists()

    def add_mark(self, name: str, mark: str) -> None:
        """Attach the hint `mark` to the entry `name`, for other processes. A hint may be lost."""
        directory = self._get_marks_directory(name)
        try:
            directory.mkdir(exist_ok=True)
            (directory / mark).touch()
        except OSError as error:
            _logger.debug("cannot add a mark in %s: %s", directory, error.strerror)

    def list_marks(self, name: str) -> list[str]:
        """List the hints that `add_mark` attached to the entry `name`."""
        return [file.name for file in self._get_marks_directory(name).glob("*")]

    def _get_marks_directory(self, name: str) -> Path:
        return self.root / f"{name}-{_LAYOUT_VERSION}{_MARKS_SUFFIX}"

    def _get_entry_directory(self, name: str) -> Path:
        return self.root / f"{name}-{_LAYOUT_VERSION}"

    def _load_entry[T](self, name: str, build: Callable[[Path], object], load: Callable[[Path], T]) -> T:
        directory = self._get_entry_directory(name)
        is_new = False

        def build_entry(temporary_path: Path) -> None:
            nonlocal is_new
            is_new = True
            build(temporary_path)

        while True:
            is_new = False
            with translate_cache_errors(directory.parent):
                manifest = ensure_directory(directory, build_entry)
            if manifest is None:
                if is_new and directory.exists():
                    raise UnavailableError(
                        f"{directory} failed its checksums immediately after it was written; set CORPUSCLE_CACHE_DIR"
                    )
                continue  # another process evicted it
            identities = {str(directory / path): identity for path, (_, identity) in manifest.items()}
            try:
                loaded = load(directory)
            except (OSError, RuntimeError, ValueError) as error:
                _logger.debug("cannot load the cache entry %s: %s", directory, type(error).__name__)
                if not directory.exists():
                    continue  # another process evicted it
                remove_directory(directory)
                if is_new:
                    raise
                continue  # a mutable file is missing, or another release wrote the entry
            if self._identities.get(name, identities) != identities:
                self.generation += 1  # a caller may still reference the earlier files
            self._identities[name] = identities
            _touch_directory(directory)
            if is_new:
                self.record_growth(_measure_disk_usage(directory))
            return loaded

    def _unload_idle_entries(self, now: float) -> None:
        """Update the modification time of recently used entries, and unload the idle and the evicted ones."""
        previous_time = self._last_maintenance_time
        self._last_maintenance_time = now
        for name, last_use_time in list(self._last_use_times.items()):
            directory = self._get_entry_directory(name)
            if now - last_use_time > _IDLE_TIMEOUT_SECONDS or not (
                _touch_directory(directory) if last_use_time >= previous_time else directory.exists()
            ):
                self._loaded_entries.pop(name, None)
                if last_use_time < previous_time:
                    self._last_use_times.pop(name, None)

    def record_growth(self, added_bytes: int) -> None:
        """Add `added_bytes` to the total of all corpora. Above the limit, evict the least recently used entries."""
        try:
            self._corpora_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (self._corpora_directory / "bytes").open("a+b") as total_file:
                fcntl.flock(total_file, fcntl.LOCK_EX)
                total_file.seek(0)
                stored_total = total_file.read()
                total_bytes = int(stored_total) + added_bytes if stored_total.isdigit() else None
                if total_bytes is None or total_bytes > self._limit_bytes:
                    total_bytes = self._evict_entries()
                total_file.truncate(0)
                total_file.write(b"%d" % total_bytes)
        except OSError as error:
            raise UnavailableError(
                f"cannot write to {self._corpora_directory}: {error.strerror}; set CORPUSCLE_CACHE_DIR"
            ) from error

    def _evict_entries(self) -> int:
        """Evict entries if the cache exceeds its limit, and return its remaining size in bytes."""
        entries = []
        for directory in self._corpora_directory.glob("*/*/*/"):
            with suppress(FileNotFoundError):
                last_use_time = directory.stat().st_mtime
                if directory.suffix != ".draft" or time.time() - last_use_time > _MAX_BUILD_SECONDS:
                    entries.append((last_use_time, _measure_disk_usage(directory), directory))
        total_bytes = sum(size for _, size, _ in entries)
        if total_bytes > self._limit_bytes:
            _logger.info("the cache has %d bytes and a limit of %d; evicting entries", total_bytes, self._limit_bytes)
            for _, size, directory in sorted(entries):
                if total_bytes > self._limit_bytes * _EVICTION_TARGET_FRACTION:
                    remove_directory(directory)
                    total_bytes -= size
        return total_bytes


# One instance per corpus and process, so that snapshots share their common segments.
get_shared_cache = lru_cache(maxsize=16)(DiskCache)


def _touch_directory(directory: Path) -> bool:
    try:
        os.utime(directory)
    except FileNotFoundError:
        return False
    return True


def _measure_disk_usage(directory: Path) -> int:
    """Return the allocated bytes in `directory`. A sparse file allocates less than its size."""
    try:
        return sum(file.stat().st_blocks * 512 for file in directory.iterdir())
    except FileNotFoundError:
        return 0


def _has_identities(identities: Mapping[str, str]) -> bool:
    try:
        return all(get_identity(path) == identity for path, identity in identities.items())
    except OSError:
        return False


def write_table(directory: Path, frame: pl.DataFrame) -> None:
    """Write `frame` to `directory` as an Arrow IPC file."""
    table = frame.rechunk().to_arrow(compat_level=pl.CompatLevel.newest())
    with pa.ipc.new_file(str(directory / "table.arrow"), table.schema) as file:
        file.write_table(table)


def map_table(directory: Path) -> pl.DataFrame:
    """Memory-map the table that `write_table` wrote to `directory`."""
    with pa.memory_map(str(directory / "table.arrow")) as file:
        return pl.DataFrame(pa.ipc.open_file(file).read_all())


def write_arrays(directory: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write each of `arrays` to `directory` as `<name>.npy`."""
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", array)


def map_array(directory: Path, name: str) -> NDArray[Any]:
    """Memory-map the array `name` that `write_arrays` wrote to `directory`."""
    return np.asarray(np.load(directory / f"{name}.npy", mmap_mode="r"))
