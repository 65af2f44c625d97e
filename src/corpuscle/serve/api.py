"""Builds the FastAPI application. docs/reference/service.md describes its routes."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from corpuscle.ingest.executor import TaskExecutor
from corpuscle.query.segments.shards import ShardExecutor
from corpuscle.schemas.errors import CorpuscleError
from corpuscle.schemas.settings import Settings
from corpuscle.serve.answer_streams import QuestionRunner
from corpuscle.serve.auth.authenticator import AuthenticatedCaller, Authenticator, Caller
from corpuscle.serve.error_responses import ErrorResponse, build_error_response
from corpuscle.serve.jobs import JobManager
from corpuscle.serve.mcp import McpEndpoint, McpServer
from corpuscle.serve.middleware.authentication import AuthenticationMiddleware, BodyLimitMiddleware, ServiceMetrics
from corpuscle.serve.middleware.concurrency_limit import ConcurrencyLimitMiddleware
from corpuscle.serve.middleware.slow_clients import SlowClientMiddleware
from corpuscle.serve.operations import ApiOperation, build_operations
from corpuscle.serve.routes import files
from corpuscle.serve.routes.ask import build_ask_router
from corpuscle.serve.routes.chat_completions import build_chat_router
from corpuscle.serve.routes.jobs import build_job_router
from corpuscle.serve.served_corpus import ServedCorpus
from corpuscle.serve.web import add_web_app

_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "The request is invalid or not permitted."},
    "503": {"model": ErrorResponse, "description": "The server is overloaded, or a dependency is unavailable."},
}


def _build_endpoint(operation: ApiOperation) -> Callable[..., Any]:
    def run_operation(caller: Caller, body: Any) -> str:
        return operation(caller.corpus, caller.user, body or operation.arguments_model()).model_dump_json()

    async def handle_required_body(caller: AuthenticatedCaller, body: Any) -> Response:
        return Response(await run_in_threadpool(run_operation, caller, body), media_type="application/json")

    async def handle_optional_body(caller: AuthenticatedCaller, body: Any = None) -> Response:
        return await handle_required_body(caller, body)

    if any(field.is_required() for field in operation.arguments_model.model_fields.values()):
        handle_required_body.__annotations__["body"] = operation.arguments_model
        return handle_required_body
    handle_optional_body.__annotations__["body"] = operation.arguments_model | None
    return handle_optional_body


async def _handle_error(request: Request, error: Exception) -> Response:
    caller = getattr(request.state, "caller", None)
    return build_error_response(error, bool(caller and caller.is_admin))


def build_api(settings: Settings, shards: ShardExecutor | None = None, executor: TaskExecutor | None = None) -> FastAPI:
    """Build the application and warm up the latest snapshot.

    `executor` parses uploads. In production it must use separate processes, because a parser can crash its process.
    """
    corpus = ServedCorpus(settings, executor, shards)
    corpus.serve_latest_snapshot()
    authenticator = Authenticator(corpus)
    metrics = ServiceMetrics()
    question_runner = QuestionRunner()
    jobs = JobManager(corpus.store)
    operations = build_operations()
    metrics.running_questions.set_function(question_runner.__len__)
    metrics.running_jobs.set_function(jobs.__len__)
    metrics.snapshot_number.set_function(lambda: corpus.served_snapshot.number)

    # FastAPI's own documentation pages load scripts from other hosts.
    api = FastAPI(title="Corpuscle", version=version("corpuscle"), docs_url=None, redoc_url=None)
    api.router.redirect_slashes = False
    api.state.corpus = corpus
    operation_router = APIRouter()
    for name, operation in operations.items():
        register_route = operation_router.post(
            f"/{name}", name=name, description=operation.description, response_model=operation.result_model
        )
        register_route(_build_endpoint(operation))
    for router in (
        operation_router,
        build_ask_router(question_runner, authenticator),
        build_job_router(jobs),
        files.router,
    ):
        api.include_router(router, prefix="/v1", responses=_ERROR_RESPONSES)
    if settings.vllm:
        api.include_router(build_chat_router(settings), prefix="/v1", responses=_ERROR_RESPONSES)
    mcp = McpServer(operations, question_runner, lambda context: context.request.state.caller)  # type: ignore[union-attr]
    api.router.add_route("/mcp", McpEndpoint(mcp, settings.max_body_bytes), name="mcp")  # type: ignore[arg-type]

    @api.get("/healthz", name="healthz")
    async def check_health() -> dict[str, str]:
        """Report that the server is running."""
        return {"status": "ok"}

    @api.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}, name="prometheus")
    async def get_metrics() -> Response:
        """Return request counts and latencies in the Prometheus text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    add_web_app(api)
    for error_type in (CorpuscleError, RequestValidationError, HTTPException):
        api.add_exception_handler(error_type, _handle_error)
    # The last middleware added runs first: unauthenticated requests do not count toward max_requests, and a body is
    # read only after its request is admitted.
    api.add_middleware(BodyLimitMiddleware, settings=settings)
    api.add_middleware(ConcurrencyLimitMiddleware, max_requests=settings.max_requests)
    api.add_middleware(AuthenticationMiddleware, authenticator=authenticator, metrics=metrics)
    api.add_middleware(
        SlowClientMiddleware, timeout_seconds=settings.client_timeout_seconds, max_idle_sockets=settings.max_requests
    )
    return api
