"""Timeouts and limits for clients that stall: while sending a body, while reading a response, or on an idle socket."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MIN_BYTES_PER_SECOND = 1024

_logger = logging.getLogger(__name__)


async def stream_body(request: Request, timeout_seconds: float) -> AsyncIterator[bytes]:
    """Yield the body's chunks. Raise a 408 once the client is `timeout_seconds` behind `MIN_BYTES_PER_SECOND`."""
    chunks = request.stream()
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                chunk = await anext(chunks, None)
        except TimeoutError as error:
            message = (
                f"the body arrived at under {MIN_BYTES_PER_SECOND:,} bytes per second for {timeout_seconds:g} s, "
                "which is the server's client_timeout_seconds; send it again"
            )
            raise HTTPException(408, message, {"Connection": "close"}) from error
        if chunk is None:
            return
        # The deadline is capped, so that fast early chunks do not permit a long stall later.
        deadline = min(deadline + len(chunk) / MIN_BYTES_PER_SECOND, time.monotonic() + timeout_seconds)
        yield chunk


class _SendTimeoutError(OSError):
    """An OSError is how an ASGI server tells the application that its client disconnected."""


class SlowClientMiddleware:
    """Abandons a response that the client does not read, and limits the WebSockets that have sent nothing yet."""

    def __init__(self, app: ASGIApp, timeout_seconds: float, max_idle_sockets: int) -> None:
        self._app = app
        self._timeout_seconds = timeout_seconds
        self._max_idle_sockets = max_idle_sockets
        self._idle_sockets: dict[asyncio.Timeout, None] = {}  # oldest first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        async def send_with_timeout(message: Message) -> None:
            try:
                async with asyncio.timeout(self._timeout_seconds):
                    await send(message)
            except TimeoutError as error:
                raise _SendTimeoutError from error

        try:
            is_socket = scope["type"] == "websocket"
            await self._app(scope, self._limit_idle_sockets(receive) if is_socket else receive, send_with_timeout)
        except* _SendTimeoutError:
            _logger.warning("abandoned a response that the client did not read for %g s", self._timeout_seconds)

    def _limit_idle_sockets(self, receive: Receive) -> Receive:
        """Until its first message a socket is unauthenticated, so the oldest times out when there are too many."""
        has_sent = False

        async def receive_first() -> Message:
            nonlocal has_sent
            if has_sent:
                return await receive()
            async with asyncio.timeout(None) as timeout:
                self._idle_sockets[timeout] = None
                if len(self._idle_sockets) > self._max_idle_sockets:
                    oldest = next(iter(self._idle_sockets))
                    del self._idle_sockets[oldest]
                    oldest.reschedule(0)
                try:
                    message = await receive()
                finally:
                    self._idle_sockets.pop(timeout, None)
            has_sent = message["type"] != "websocket.connect"
            return message

        return receive_first
