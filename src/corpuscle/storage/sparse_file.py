"""A local file that several processes fill block by block, with a checksum for each block.

The state file contains the blocks' checksums and the identity that the data file had after its last write. While that
identity is unchanged, no block is hashed; otherwise every filled block is, and those that differ become missing again.
"""

import fcntl
import logging
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from corpuscle.utils.checksums import MUTABLE_SUFFIX, Manifest, get_identity

DATA_NAME = f"data{MUTABLE_SUFFIX}"
_STATE_NAME = f"state{MUTABLE_SUFFIX}"
_OFFSETS_NAME = "block-offsets.npy"
_DIGEST_BYTES = 8
_logger = logging.getLogger(__name__)


def _hash_block(data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data) or 1  # 0 marks a missing block


def is_sparse(manifest: Manifest) -> bool:
    """Return whether the cache entry with this manifest contains a SparseFile."""
    return _OFFSETS_NAME in manifest


class SparseFile:
    """`filled` has one byte for each block, which is 1 if `data` contains that block."""

    @staticmethod
    def create_files(directory: Path, offsets: Sequence[int]) -> None:
        """Create the files with no block filled. `offsets` has the start of each block, then the total size."""
        np.save(directory / _OFFSETS_NAME, np.array(offsets, np.int64))
        (directory / _STATE_NAME).touch()
        (directory / DATA_NAME).touch()

    def __init__(self, directory: Path, *, rehash: bool = False) -> None:
        """Open the files. With `rehash`, filled blocks are hashed even if the data file's identity is unchanged."""
        self._directory = directory
        self._offsets: list[int] = np.load(directory / _OFFSETS_NAME).tolist()
        self._size = max(1, self._offsets[-1])  # an empty file cannot be mapped
        self._thread_lock = threading.Lock()  # flock does not exclude threads that share a descriptor
        self._state_descriptor = os.open(directory / _STATE_NAME, os.O_RDWR)
        self._data_descriptor = os.open(directory / DATA_NAME, os.O_RDWR)
        self.filled = bytes(len(self._offsets) - 1)
        self.damaged_block_count = 0
        self._identity_digest = b""  # of the data file, when `filled` was last updated
        self.write_blocks({}, rehash=rehash)
        mapping = mmap.mmap(self._data_descriptor, self._size, access=mmap.ACCESS_READ)
        self.data = memoryview(mapping)[: self._offsets[-1]]

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for name in ("_state_descriptor", "_data_descriptor"):
            if hasattr(self, name):
                close(getattr(self, name))

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        with self._thread_lock:
            fcntl.flock(self._state_descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(self._state_descriptor, fcntl.LOCK_UN)

    def write_blocks(self, blocks: Mapping[int, memoryview], *, rehash: bool = False) -> int:
        """Write the `blocks` that are missing, update `filled`, and return the number of bytes written."""
        written_bytes = 0
        with self._acquire_lock():
            checksums, identity_digest = self._read_state()
            is_changed = rehash or identity_digest != self._hash_identity()
            if is_changed:
                self._drop_damaged_blocks(checksums)
            for index, block in blocks.items():
                if not checksums[index]:
                    position = 0
                    while position < len(block):
                        position += os.pwrite(self._data_descriptor, block[position:], self._offsets[index] + position)
                    checksums[index] = _hash_block(block)
                    written_bytes += position
                    is_changed = True
            if is_changed:
                identity_digest = self._hash_identity()
                state = identity_digest + checksums.tobytes()
                os.pwrite(self._state_descriptor, xxhash.xxh3_64_digest(state) + state, 0)
            self.filled = (checksums != 0).tobytes()
            self._identity_digest = identity_digest
        return written_bytes

    def refresh_state(self) -> None:
        """Update `filled` if anything else has written to the data file."""
        if self._hash_identity() != self._identity_digest:
            try:
                self.write_blocks({})
            except OSError as error:  # the next read then fills its blocks, and reports the error if it persists
                _logger.info("cannot verify %s: %s", self._directory, error.strerror)
                self.filled = bytes(len(self.filled))

    def flush_data(self) -> None:
        """Write the data to disk, so that a delayed write error is raised here."""
        os.fsync(self._data_descriptor)

    def _hash_identity(self) -> bytes:
        return xxhash.xxh3_64_digest(get_identity(self._data_descriptor).encode())

    def _read_state(self) -> tuple[NDArray[np.uint64], bytes]:
        """Return the checksums and the identity's digest. A new or damaged state file has no filled block."""
        block_count = len(self.filled)
        raw = os.pread(self._state_descriptor, (2 + block_count) * _DIGEST_BYTES, 0)
        state = raw[_DIGEST_BYTES:]
        if raw[:_DIGEST_BYTES] != xxhash.xxh3_64_digest(state):
            self.damaged_block_count += block_count if raw else 0
            return np.zeros(block_count, np.uint64), b""
        return np.frombuffer(state[_DIGEST_BYTES:], np.uint64).copy(), state[:_DIGEST_BYTES]

    def _drop_damaged_blocks(self, checksums: NDArray[np.uint64]) -> None:
        if os.fstat(self._data_descriptor).st_size != self._size:
            os.ftruncate(self._data_descriptor, self._size)
        for index in np.flatnonzero(checksums).tolist():
            start, end = self._offsets[index : index + 2]
            if _hash_block(os.pread(self._data_descriptor, end - start, start)) != int(checksums[index]):
                _logger.info("block %d of %s does not match its checksum", index, self._directory)
                checksums[index] = 0
                self.damaged_block_count += 1
