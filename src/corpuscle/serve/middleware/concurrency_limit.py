"""Admission control: rejects requests over capacity immediately, without letting one caller starve others."""

import logging
from collections import Counter

from anyio.to_thread import current_default_thread_limiter
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from corpuscle.serve.auth.authenticator import Caller
from corpuscle.serve.routes.chat_completions import CHAT_PATH

_logger = logging.getLogger(__name__)

_EXEMPT_PATHS = ("/healthz", "/metrics", "/static/")
_ANONYMOUS = "(anonymous)"  # a user name cannot contain parentheses
_GUARANTEED_DIVISOR = 8


def get_guaranteed_requests(max_requests: int) -> int:
    """Return how many concurrent requests a caller is admitted even if others use all of `max_requests`."""
    return max(1, max_requests // _GUARANTEED_DIVISOR)


class ConcurrencyLimitMiddleware:
    """Anyone may use all of `max_requests`. Beyond it, only callers below their guaranteed share are admitted.

    That overflow is limited to another `max_requests`, except for the operator.
    """

    def __init__(self, app: ASGIApp, max_requests: int) -> None:
        self._app = app
        self._max_requests = max_requests
        self._guaranteed_requests = get_guaranteed_requests(max_requests)
        self._running_counts = Counter[str | None]()  # by user; None is the operator

    def _has_capacity(self, user: str | None) -> bool:
        total = self._running_counts.total()
        if total < self._max_requests:
            return True
        return self._running_counts[user] < self._guaranteed_requests and (
            user is None or total < 2 * self._max_requests
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].startswith(_EXEMPT_PATHS):
            return await self._app(scope, receive, send)
        caller: Caller | None = scope.get("state", {}).get("caller")
        if caller and caller.is_admin and scope["path"] == CHAT_PATH:  # the route has its own limit
            return await self._app(scope, receive, send)
        user = caller.user if caller else _ANONYMOUS
        if not self._has_capacity(user):
            error = (
                f"the server is busy: max_requests is {self._max_requests}, "
                f"and {self._running_counts[user]} of the running requests are yours; try again shortly"
            )
            _logger.debug("rejected a request: %d are running", self._running_counts.total())
            return await JSONResponse({"error": error}, 503, {"Retry-After": "1"})(scope, receive, send)
        # Every admitted request gets a thread, or long calls would delay quick ones.
        thread_limiter = current_default_thread_limiter()
        thread_limiter.total_tokens = max(
            thread_limiter.total_tokens, 2 * self._max_requests + self._guaranteed_requests
        )
        self._running_counts[user] += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._running_counts -= Counter([user])  # also drops the entry at zero
