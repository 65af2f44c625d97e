"""Bounds the time and memory of the parsers in this process."""

import faulthandler
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from corpuscle.schemas.settings import Settings

_BYTES_PER_TIMEOUT_PERIOD = 4_000_000  # each multiple of this size adds parse_seconds to a file's timeout
_MEMORY_BYTES_PER_INPUT_BYTE = 4
_TIMEOUT_TOLERANCE_FRACTION = 0.05  # of parse_seconds


class ParseWatchdog:
    """Terminates the process at the deadline. The timer is a C thread, so it fires even while a parser has the GIL."""

    def __init__(self, settings: Settings) -> None:
        self._base_timeout_seconds = settings.parse_seconds
        self._tolerance_seconds = settings.parse_seconds * _TIMEOUT_TOLERANCE_FRACTION
        self._timeout_seconds = 0.0
        self._deadline = 0.0

    def start_timeout(self, input_bytes: int) -> None:
        """Start the timeout for a file of `input_bytes` bytes."""
        self._timeout_seconds = self._base_timeout_seconds * (1 + input_bytes / _BYTES_PER_TIMEOUT_PERIOD)
        self.reset_timeout()

    def reset_timeout(self) -> None:
        """Restart the current file's timeout, after the parser has made progress."""
        # Arming the timer starts a thread, which costs more than parsing a small file.
        deadline = time.monotonic() + self._timeout_seconds
        if abs(deadline - self._deadline) > self._tolerance_seconds:
            faulthandler.dump_traceback_later(self._timeout_seconds + self._tolerance_seconds, exit=True, file=2)
            self._deadline = deadline

    def cancel_timeout(self) -> None:
        """Disarm the timer, so that time spent waiting on storage or the cluster is not attributed to a file."""
        faulthandler.cancel_dump_traceback_later()
        self._deadline = 0.0


@contextmanager
def limit_parser_resources(settings: Settings, input_bytes: int, gpu: bool = False) -> Iterator[ParseWatchdog]:
    """Yield a watchdog, and limit memory so that an oversized allocation fails instead of starving other workers."""
    watchdog = ParseWatchdog(settings)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and not gpu:  # CUDA reserves far more than it uses
        limit = (
            psutil.Process().memory_info().data
            + settings.parse_memory_bytes
            + _MEMORY_BYTES_PER_INPUT_BYTE * input_bytes
        )
        if soft_limit == resource.RLIM_INFINITY or limit < soft_limit:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))
    try:
        yield watchdog
    finally:
        watchdog.cancel_timeout()
        resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))
