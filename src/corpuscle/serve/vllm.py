"""Hosts a model on vLLM inside the Serve application, through Ray's own LLM support."""

import importlib.util
import logging
import re
import threading
import uuid
from concurrent.futures import CancelledError
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from corpuscle.models.chat.endpoint import ServerResponse
from corpuscle.models.chat.factory import DEFAULT_REGISTRY
from corpuscle.models.chat.liveness import RequestProgress
from corpuscle.models.chat.openai_client import OpenAiChatModel
from corpuscle.schemas.errors import BadRequestError, UnavailableError, summarize_error
from corpuscle.schemas.settings import Settings
from corpuscle.utils.telemetry import TELEMETRY_OPT_OUTS

_logger = logging.getLogger(__name__)

_INSTALL_HINT = "install Corpuscle with its vllm extra (see docs/deployment.md)"
# vLLM's default of 1,024 on large GPUs exceeds the Mamba cache blocks of hybrid models such as Qwen3.8 at startup.
_MAX_NUM_SEQS = 64
# By model name, from vllm-project/recipes. Without its parser, vLLM applies the schema inside the reasoning block.
_REASONING_PARSERS = {
    r"qwen3.*(?:instruct|coder)": None,
    r"deepseek-r1|qwq|qwen3.*thinking": "deepseek_r1",
    r"qwen3": "qwen3",
    r"deepseek-v3\.[12]": "deepseek_v3",
    r"glm-4\.[56]": "glm45",
    r"glm-(?:4\.7|5)": "glm47",
    r"gemma-4": "gemma4",
}


def check_vllm_settings(settings: Settings) -> None:
    """Reject conflicting settings or a missing vLLM installation, before Ray is started."""
    if settings.vllm and settings.llm_url:
        raise BadRequestError("--vllm hosts a model and --llm-url selects a remote one; pass only one of them")
    if settings.vllm and importlib.util.find_spec("vllm") is None:
        raise UnavailableError(f"--vllm needs vLLM; {_INSTALL_HINT}")


def build_engine_kwargs(settings: Settings) -> dict[str, Any]:
    """Return the vLLM arguments for the hosted model. `engine_kwargs` in `vllm_options` overrides the defaults."""
    defaults: dict[str, Any] = {"enable_prefix_caching": True, "max_num_seqs": _MAX_NUM_SEQS}
    parsers = (parser for pattern, parser in _REASONING_PARSERS.items() if re.search(pattern, str(settings.vllm), re.I))
    if parser := next(parsers, None):
        defaults["reasoning_parser"] = parser
    return {**defaults, **settings.vllm_options.get("engine_kwargs", {})}


def build_engine_deployment(settings: Settings) -> serve.Application | None:
    """Return the model's deployment, or None without `vllm`.

    It has no HTTP route, so it is reachable only through the API, which authenticates requests.
    """
    if not settings.vllm:
        return None
    try:
        from ray.serve.llm import LLMConfig, build_llm_deployment
    except ImportError as error:
        raise UnavailableError(
            f"Ray's LLM support does not load ({summarize_error(error)}); {_INSTALL_HINT}"
        ) from error
    options: dict[str, Any] = {
        "model_loading_config": {"model_id": "explorer", "model_source": settings.vllm},
        "runtime_env": {"env_vars": dict(TELEMETRY_OPT_OUTS)},
        "log_engine_metrics": False,
        **settings.vllm_options,
    }
    options["engine_kwargs"] = build_engine_kwargs(settings)
    if not {"accelerator_config", "accelerator_type"} & set(options) and not ray.cluster_resources().get("GPU"):
        # Serve would wait indefinitely for a GPU. An accelerator option implies that an autoscaler will add one.
        raise UnavailableError(
            "--vllm found no GPU in the Ray cluster; add one, or use --llm-url (see docs/deployment.md)"
        )
    try:
        return build_llm_deployment(LLMConfig(**options))
    except ValueError as error:  # not chained, because it can quote secrets in vllm_options
        raise BadRequestError(f"cannot host {settings.vllm}: {summarize_error(error)}; check vllm_options") from None


def register_hosted_model(settings: Settings, handle: DeploymentHandle[Any] | None) -> None:
    """Register the engine as this API replica's chat model. `handle` refers to the engine deployment."""
    if handle is not None:
        DEFAULT_REGISTRY.register_model(settings, _HostedChatModel(settings, handle))


class _HostedChatModel(OpenAiChatModel):
    def __init__(self, settings: Settings, handle: DeploymentHandle[Any]) -> None:
        max_model_len = settings.vllm_options.get("engine_kwargs", {}).get("max_model_len")
        window_tokens = max_model_len if isinstance(max_model_len, int) and max_model_len > 0 else None
        super().__init__(settings, str(settings.vllm), window_tokens, "the hosted model", "vllm")
        self._chat = handle.options(method_name="chat", stream=True)

    def post_request(
        self, request: dict[str, Any], timeout_seconds: float, progress: RequestProgress | None = None
    ) -> ServerResponse:
        """Send `request` to the engine, and return its reply or error as an HTTP-style response."""
        from ray.serve.llm.openai_api_models import ChatCompletionRequest

        request = {key: value for key, value in request.items() if key not in ("stream", "stream_options")}
        try:
            # Ray would give the engine the id of the HTTP request, which its client can choose.
            validated_request = ChatCompletionRequest(
                **{**request, "model": "explorer", "request_id": uuid.uuid4().hex}
            )
        except Exception as error:  # vLLM's validators raise vLLM errors as well as Pydantic errors
            _logger.debug("vLLM rejected a request with %s", type(error).__name__)
            return ServerResponse(400, summarize_error(error))
        replies: Any = self._chat.remote(validated_request)
        if progress:
            progress.abort = replies.cancel
        timer = threading.Timer(timeout_seconds, replies.cancel)
        timer.start()
        try:
            reply = next(replies)
        except (RayError, RayServeException, CancelledError) as error:
            _logger.debug("a vLLM request failed with %s", type(error).__name__)
            return ServerResponse(503, summarize_error(getattr(error, "cause", error)))
        finally:
            timer.cancel()
        return ServerResponse(reply.error.code if hasattr(reply, "error") else 200, reply.model_dump_json())
