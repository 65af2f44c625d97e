"""Distinguishes a slow model server from a hung one.

A request may be silent for minutes on a healthy server: it is queued, its prompt is being processed, or the provider
hides reasoning tokens. So the timeout applies to the server as a whole. Output for any request counts as activity, and
a probe is sent when there is none.
"""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from corpuscle.models.chat.protocol import ModelServerError, ModelServerTimeoutError, OutOfBudgetError, deadline

_logger = logging.getLogger(__name__)

REQUEST_TIMEOUT_SECONDS = 600  # the longest silence of one request on a server that is otherwise active
_PROBE_AFTER_FRACTION = 1 / 3  # of the timeout
_POLL_SECONDS = 1


class RequestProgress:
    """The state of one request, written by the thread that reads its response."""

    def __init__(self, on_activity: Callable[[], None] = lambda: None) -> None:
        self.last_output_time = time.monotonic()
        self.has_content = False
        self.is_prefilling = False
        self.is_cancelled = False
        self.abort: Callable[[], None] = lambda: None  # set by the transport
        self._on_activity = on_activity

    def record_output(self, *, content: bool = False, prefilling: bool = False) -> None:
        """Record that the server has sent reasoning, reply `content` or a report that it is `prefilling`."""
        self.last_output_time = time.monotonic()
        self.has_content |= content
        self.is_prefilling = prefilling
        self._on_activity()

    def cancel(self) -> None:
        """Close the connection, so that the server stops generating."""
        self.is_cancelled = True
        with suppress(OSError, ValueError, RuntimeError):  # the response has ended meanwhile
            self.abort()


class ServerWatchdog:
    """Runs the requests to one server, and fails them when it shows no activity for `timeout_seconds`."""

    def __init__(self, description: str, timeout_seconds: float, probe: Callable[[bool], bool]) -> None:
        """`probe` returns whether the server is working. Its argument says whether a request reported a prefill."""
        self._description = description
        self._timeout_seconds = timeout_seconds
        self._probe = probe
        self._last_activity = -math.inf
        self._last_probe = -math.inf
        self._in_flight: set[RequestProgress] = set()
        self._lock = threading.Lock()

    def record_activity(self) -> None:
        """Record that the server has produced output for some request."""
        self._last_activity = time.monotonic()

    def run_request[T](self, send: Callable[[RequestProgress], T], first_attempt_time: float) -> T:
        """Return the result of `send`. Silence is measured from `first_attempt_time`, a time.monotonic() value."""
        progress = RequestProgress(self.record_activity)
        with self._lock:
            self._in_flight.add(progress)
        try:
            future = _threads.submit_task(lambda: send(progress))
            while not wait([future], min(_POLL_SECONDS, self._timeout_seconds / 10)).done:
                self._check_request(progress, first_attempt_time)
            return future.result()
        except BaseException:
            progress.cancel()
            raise
        finally:
            with self._lock:
                self._in_flight.discard(progress)

    def _check_request(self, progress: RequestProgress, first_attempt_time: float) -> None:
        now = time.monotonic()
        request_idle_seconds = now - progress.last_output_time
        server_idle_seconds = now - max(self._last_activity, first_attempt_time)
        timeout = self._timeout_seconds
        if server_idle_seconds > timeout:
            raise build_timeout_error(self._description, timeout)
        # OutOfBudgetError is raised only if the server showed activity after the deadline.
        is_overdue = self._last_activity > deadline.get()
        if request_idle_seconds > (timeout if is_overdue else max(REQUEST_TIMEOUT_SECONDS, timeout)):
            raise ModelServerError(
                f"{self._description} is not answering one request (no output for {request_idle_seconds:.0f} s), "
                "although it answers others; check its load and its log"
            )
        if is_overdue:
            raise OutOfBudgetError("the time allowed ran out")
        # A reply that stalls after its first content is neither queued nor reasoning, so a probe cannot explain it.
        if not progress.has_content and (server_idle_seconds > timeout * _PROBE_AFTER_FRACTION or now > deadline.get()):
            self._start_probe(now, timeout * _PROBE_AFTER_FRACTION)

    def _start_probe(self, now: float, interval_seconds: float) -> None:
        with self._lock:
            if now - self._last_probe < interval_seconds:
                return
            self._last_probe = now
            prefilling = any(progress.is_prefilling for progress in self._in_flight)

        def run_probe() -> None:
            _logger.debug("probing %s after a period without output", self._description)
            if self._probe(prefilling):
                self.record_activity()

        _threads.submit_task(run_probe)


def build_timeout_error(description: str, idle_seconds: float) -> ModelServerTimeoutError:
    """Return the error for a server that sent nothing for `idle_seconds`."""
    return ModelServerTimeoutError(
        f"{description} is not answering (no output for {idle_seconds:g} s); "
        "restart it, or raise CORPUSCLE_LLM_TIMEOUT_SECONDS if it is only slow"
    )


class _DaemonThreadPool:
    """An unbounded pool. A ThreadPoolExecutor's thread, blocked on a hung server, would delay process exit."""

    def __init__(self) -> None:
        self._idle_queues: deque[SimpleQueue[tuple[Callable[[], Any], Future[Any]]]] = deque()
        os.register_at_fork(after_in_child=self._idle_queues.clear)

    def submit_task[T](self, function: Callable[[], T]) -> Future[T]:
        """Run `function` in an idle thread if there is one, because starting a thread costs more than a request."""
        future: Future[T] = Future()
        try:
            tasks = self._idle_queues.pop()
        except IndexError:
            tasks = SimpleQueue()
            threading.Thread(target=self._run_tasks, args=(tasks,), name="chat-request", daemon=True).start()
        tasks.put((function, future))
        return future

    def _run_tasks(self, tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any]]]) -> None:
        while True:
            function, future = tasks.get()
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            del function, future  # an idle thread must not keep the prompt in memory
            self._idle_queues.append(tasks)


_threads = _DaemonThreadPool()
