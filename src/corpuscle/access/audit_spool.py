"""A local write-ahead copy of the audit events that are buffered in memory, so that a killed process loses none.

The owner holds a lock on its file, which the kernel releases when it dies. There is no fsync: the page cache survives a
process, though not its machine.
"""

import fcntl
import hashlib
import logging
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

_logger = logging.getLogger(__name__)


class SpoolLocation(NamedTuple):
    """The cache directory of a spool, and the purge count that its file name records."""

    cache_directory: Path
    purge_count: int  # of the snapshot that was read


def _get_directory(cache_directory: Path, corpus_uri: str) -> Path:
    return cache_directory / "audit" / hashlib.sha256(corpus_uri.encode()).hexdigest()[:16]


class Spool:
    """One file, created on the first append. If it cannot be written, events are buffered in memory only."""

    def __init__(self, location: SpoolLocation, corpus_uri: str) -> None:
        self.location = location
        directory = _get_directory(location.cache_directory, corpus_uri)
        self._path = directory / f"{location.purge_count}-{uuid.uuid4().hex}.jsonl"
        self._file: BinaryIO | None = None
        self._has_failed = False

    def append_lines(self, lines: bytes) -> None:
        """Append complete JSON lines."""
        if self._has_failed:
            return
        try:
            if self._file is None:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._file = self._path.open("xb", buffering=0)
                fcntl.flock(self._file, fcntl.LOCK_EX)
            self._file.write(lines)
        except OSError as error:
            self._has_failed = True
            _logger.warning("cannot spool audit events to %s: %s", self._path, error.strerror)

    def delete_file(self) -> None:
        """Delete the file, once its events are stored elsewhere."""
        if self._file:
            with self._file, suppress(OSError):
                self._path.unlink()


def replay_orphans(cache_directory: Path, corpus_uri: str, store_lines: Callable[[list[bytes], int], None]) -> None:
    """Pass the lines and the purge count of each dead process's spool to `store_lines`, then delete the spool."""
    for path in _get_directory(cache_directory, corpus_uri).glob("*-*.jsonl"):
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # An empty spool may not be locked yet, and an unlinked one has been stored by its owner.
                if (data := file.read()) and os.fstat(file.fileno()).st_nlink:
                    store_lines(data.split(b"\n")[:-1], int(path.name.partition("-")[0]))  # drops a torn last line
                    path.unlink()
        except BlockingIOError, FileNotFoundError:
            _logger.debug("skipping %s, whose owner is running or has deleted it", path)
        except OSError as error:
            _logger.warning("cannot replay the audit events in %s: %s", path, error.strerror)
