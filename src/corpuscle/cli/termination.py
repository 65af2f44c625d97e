"""Turns SIGTERM into an orderly exit, so that a command stops Ray and Prefect and keeps its finished work."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from corpuscle.cli.output import print_message

_EXIT_CODE = 128 + signal.SIGTERM
_CLEANUP_TIMEOUT_SECONDS = 20  # below Kubernetes' default grace period of 30 s
_MESSAGE = "terminated by SIGTERM; rerun the command to resume"


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Unwind the block on SIGTERM, print one line and exit with 143."""
    is_received = threading.Event()
    report_lock = threading.Lock()

    def report_once() -> None:
        if report_lock.acquire(blocking=False):
            print_message(f"corpuscle: {_MESSAGE}")

    def force_exit() -> None:
        report_once()
        os._exit(_EXIT_CODE)  # a private Ray and Prefect exit with their parent

    def handle_sigterm(*_: object) -> None:
        if is_received.is_set():  # a repeated signal must not interrupt the cleanup
            return
        is_received.set()
        watchdog = threading.Timer(_CLEANUP_TIMEOUT_SECONDS, force_exit)
        watchdog.daemon = True
        watchdog.start()
        raise SystemExit(_MESSAGE)

    previous_handler = signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        # Ray replaces an exception from a signal handler with its own, so `is_received` decides, not the exception.
        if is_received.is_set():
            report_once()
            sys.exit(_EXIT_CODE)
        signal.signal(signal.SIGTERM, previous_handler)
