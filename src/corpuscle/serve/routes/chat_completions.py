"""Serves the hosted model through OpenAI's chat API, for scans, batches and questions that run outside the service."""

from typing import Any, cast

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Depends, Response

from corpuscle.models.chat.factory import open_chat_model
from corpuscle.models.chat.liveness import REQUEST_TIMEOUT_SECONDS
from corpuscle.models.chat.openai_client import OpenAiChatModel
from corpuscle.schemas.settings import Settings
from corpuscle.serve.auth.authenticator import AuthenticatedCaller, build_rate_limit_error

CHAT_PATH = "/v1/chat/completions"


def get_max_chat_requests(settings: Settings) -> int:
    """Return the limit on concurrent chat requests. It is separate so that a scan cannot starve other requests."""
    return 4 * settings.max_requests


def build_chat_router(settings: Settings) -> APIRouter:
    """Return the admin-only router for `/models` and `/chat/completions`."""

    def require_admin(caller: AuthenticatedCaller) -> None:
        caller.corpus.directory.get_directory().require_admin(caller.user)

    def get_hosted_model() -> OpenAiChatModel:
        return cast(OpenAiChatModel, open_chat_model(settings))

    router = APIRouter(dependencies=[Depends(require_admin)])
    thread_limiter = CapacityLimiter(get_max_chat_requests(settings))

    @router.get("/models", name="models")
    def list_models() -> dict[str, Any]:
        """List the hosted model."""
        return {
            "object": "list",
            "data": [{"id": get_hosted_model().name, "max_model_len": get_hosted_model().window_tokens}],
        }

    @router.post(CHAT_PATH.removeprefix("/v1"), name="chat")
    async def complete_chat(body: dict[str, Any]) -> Response:
        """Return one complete, non-streamed reply from the hosted model."""
        if not thread_limiter.available_tokens:
            raise build_rate_limit_error(
                f"the model has {get_max_chat_requests(settings)} requests in flight; lower --concurrency"
            )
        request = {**body, "stream": False}
        request.pop("stream_options", None)  # vLLM rejects it without `stream`
        reply = await to_thread.run_sync(
            lambda: get_hosted_model().post_request(request, REQUEST_TIMEOUT_SECONDS), limiter=thread_limiter
        )
        status = reply.status if reply.status >= 200 else 502
        return Response(reply.text, status, media_type="application/json")

    return router
