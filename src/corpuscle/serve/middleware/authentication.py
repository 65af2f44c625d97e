"""Middleware that runs before every protected route: authentication, metrics and body size limits."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corpuscle.schemas.settings import Settings
from corpuscle.serve.auth.authenticator import Authenticator, build_rate_limit_error
from corpuscle.serve.error_responses import build_error_response
from corpuscle.serve.middleware.slow_clients import stream_body
from corpuscle.utils.formatting import format_bytes

_logger = logging.getLogger(__name__)

_LATENCY_BUCKETS_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120, 600)
_MAX_BUFFERED_UPLOADS = 4  # bodies are buffered in memory, and Serve's proxy applies no backpressure
_MAX_BUFFERED_UPLOADS_PER_USER = 2
_CLIENT_CLOSED_STATUS = 499


def _get_route_path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def _is_protected(scope: Scope) -> bool:
    return scope["type"] == "http" and _get_route_path(scope).startswith(("/v1/", "/mcp"))


class ServiceMetrics:
    """Prometheus metrics. No label contains a user name or file path, so they need no authentication."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.request_count = Counter(
            "corpuscle_requests", "Completed requests.", ["route", "status"], registry=registry
        )
        self.request_seconds = Histogram(
            "corpuscle_request_seconds",
            "Request latency in seconds.",
            ["route"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self.running_questions = Gauge("corpuscle_questions_running", "Questions that are running.", registry=registry)
        self.running_jobs = Gauge("corpuscle_jobs_running", "Scans and batches that are running.", registry=registry)
        self.snapshot_number = Gauge(
            "corpuscle_snapshot", "The number of the snapshot being served.", registry=registry
        )


class AuthenticationMiddleware:
    """Authenticates every request below /v1/ and /mcp, so that no route can omit the check."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator, metrics: ServiceMetrics) -> None:
        self._app = app
        self._authenticator = authenticator
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _is_protected(scope):
            return await self._app(scope, receive, send)
        start_time = time.perf_counter()
        status = _CLIENT_CLOSED_STATUS  # until a response starts

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
            await send(message)

        try:
            caller = await self._authenticator.authenticate_request(Headers(scope=scope).get("authorization", ""))
            scope["state"] = {**scope.get("state", {}), "caller": caller}
            await self._app(scope, receive, send_with_headers)
        except Exception as error:
            if status != _CLIENT_CLOSED_STATUS:
                raise
            _logger.debug("request failed with %s before its response started", type(error).__name__)
            await build_error_response(error)(scope, receive, send_with_headers)
        finally:
            route = getattr(scope.get("route"), "name", "none")
            self._metrics.request_count.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(time.perf_counter() - start_time)


class _UploadMemory:
    """The memory for upload bodies.

    A user's quota counts declared sizes. The server's limit counts only bytes that have arrived, so that slow senders
    reserve nothing at the expense of others. The operator is exempt from it.
    """

    def __init__(self, max_upload_bytes: int) -> None:
        self._max_bytes = _MAX_BUFFERED_UPLOADS * max_upload_bytes
        self._max_user_bytes = _MAX_BUFFERED_UPLOADS_PER_USER * max_upload_bytes
        self._declared_bytes: dict[str | None, int] = defaultdict(int)
        self._received_bytes = 0

    @contextmanager
    def reserve_bytes(self, user: str | None, declared_bytes: int) -> Iterator[Callable[[int], None]]:
        """Admit an upload, and yield the function that accounts for each chunk's size. Both may raise a 429."""
        if self._declared_bytes[user] + declared_bytes > self._max_user_bytes:
            raise build_rate_limit_error(
                f"a user's running uploads may total {format_bytes(self._max_user_bytes)}; try again shortly", 2
            )
        received_bytes = 0

        def add_chunk(chunk_bytes: int) -> None:
            nonlocal received_bytes
            if user is not None and self._received_bytes + chunk_bytes > self._max_bytes:
                raise build_rate_limit_error("the server is busy with other uploads; try again shortly", 2)
            received_bytes += chunk_bytes
            self._received_bytes += chunk_bytes

        self._declared_bytes[user] += declared_bytes
        try:
            yield add_chunk
        finally:
            self._declared_bytes[user] -= declared_bytes
            self._received_bytes -= received_bytes


class BodyLimitMiddleware:
    """Buffers a request body up to its size limit.

    Every body except an upload's is parsed as JSON, whatever its content type, because `curl -d` sends a form type.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._upload_memory = _UploadMemory(settings.max_upload_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _is_protected(scope):
            await self._app(scope, receive, send)
            return
        limit_setting = "max_upload_bytes" if _get_route_path(scope) == "/v1/upload" else "max_body_bytes"
        request = Request(scope, receive)
        max_bytes = getattr(self._settings, limit_setting)
        too_large_error = HTTPException(
            413, f"the body is over {format_bytes(max_bytes)}, which is the server's {limit_setting}"
        )
        content_length = request.headers.get("content-length", "")
        declared_bytes = int(content_length) if content_length.isdecimal() else max_bytes
        if declared_bytes > max_bytes:
            raise too_large_error
        user = scope["state"]["caller"].user
        reservation = (
            self._upload_memory.reserve_bytes(user, declared_bytes)
            if limit_setting == "max_upload_bytes"
            else nullcontext(None)
        )
        with reservation as add_chunk, suppress(ClientDisconnect):
            chunks = []
            received_bytes = 0
            async for chunk in stream_body(request, self._settings.client_timeout_seconds):
                received_bytes += len(chunk)
                if received_bytes > max_bytes:
                    raise too_large_error
                if add_chunk:
                    add_chunk(len(chunk))
                chunks.append(chunk)
            body = b"".join(chunks)
            chunks.clear()
            await self._forward_request(scope, receive, send, body)

    async def _forward_request(self, scope: Scope, receive: Receive, send: Send, body: bytes) -> None:
        scope["state"]["body"] = body
        pending_bodies = [body]
        if body and _get_route_path(scope) not in ("/v1/upload", "/mcp"):
            try:
                from_json(body, allow_inf_nan=False)  # unlike json.loads, it rejects invalid Unicode
            except ValueError as error:
                raise HTTPException(400, f"the body is not JSON in UTF-8: {error}") from error
            MutableHeaders(scope=scope)["content-type"] = "application/json"

        async def replay_body() -> Message:
            return {"type": "http.request", "body": pending_bodies.pop()} if pending_bodies else await receive()

        await self._app(scope, replay_body, send)
