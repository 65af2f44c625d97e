"""A chat model on an HTTP server: detects the server, its models and its context window, and sends requests."""

import re
import time
from typing import Any

from corpuscle.models.chat import ollama
from corpuscle.models.chat.endpoint import TIMED_OUT, UNREACHABLE, ModelEndpoint, ServerResponse
from corpuscle.models.chat.liveness import RequestProgress, build_timeout_error
from corpuscle.models.chat.openai_client import OpenAiChatModel, build_server_error
from corpuscle.models.chat.protocol import ModelServerError
from corpuscle.models.chat.streaming import read_event_stream
from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.settings import Settings

_UNAVAILABLE_STATUS_CODES = {UNREACHABLE, TIMED_OUT, 502, 503, 504}  # gateways return 5xx while a model loads
_TOKEN_COUNTERS = re.compile(r"^(?:vllm|sglang):(?:prompt_tokens_total|generation_tokens_total|kv_cache_usage).*", re.M)
_ENGINES = ("vllm", "sglang", "llamacpp", "ollama")


class ServerChatModel(OpenAiChatModel):
    """An OpenAiChatModel over HTTP. The engine is detected from responses, because the host name can be anything."""

    def __init__(self, settings: Settings) -> None:
        api_key = settings.llm_api_key.get_secret_value() if settings.llm_api_key else None
        self._endpoint = ModelEndpoint(settings.llm_url or "", api_key)
        name, entry = self._find_model(settings)
        timeout_seconds = min(10, settings.llm_timeout_seconds)
        window_tokens = _get_window_tokens(entry)
        engine = entry.get("owned_by") if entry.get("owned_by") in _ENGINES else None
        engine = engine or ("vllm" if "max_model_len" in entry else None)
        self._ollama = None
        if engine == "llamacpp" and not window_tokens:
            properties = self._endpoint.send_request(
                f"{self._endpoint.root_path}/props", None, timeout_seconds
            ).parse_object()
            window_tokens = properties.get("default_generation_settings", {}).get("n_ctx")
        elif engine in (None, "ollama") and self._endpoint.base_path.endswith("/v1"):
            self._ollama = ollama.detect_ollama(self._endpoint, name, settings.llm_window_tokens, timeout_seconds)
            if self._ollama or entry.get("owned_by") in ("library", "ollama"):
                engine = "ollama"
                window_tokens = self._ollama.window_tokens if self._ollama else ollama.DEFAULT_WINDOW_TOKENS
        super().__init__(settings, name, window_tokens, self._endpoint.description, engine)

    def _find_model(self, settings: Settings) -> tuple[str, dict[str, Any]]:
        """Return the model's name and its entry in the server's list, which is empty if the key cannot list models."""
        endpoint = self._endpoint
        if endpoint.deployment:
            return settings.llm_model or endpoint.deployment, {}
        for path in endpoint.candidate_paths:
            response = endpoint.send_request(f"{path}/models", None, settings.llm_timeout_seconds)
            if response.status != 404:
                endpoint.base_path = path
                break
        if response.status == TIMED_OUT:
            raise build_timeout_error(endpoint.description, settings.llm_timeout_seconds)
        if response.status in _UNAVAILABLE_STATUS_CODES:
            raise build_server_error(endpoint.description, response)
        model_list = response.parse_object().get("data")
        entries = {entry["id"]: entry for entry in model_list or () if isinstance(entry, dict) and "id" in entry}
        if name := settings.llm_model:
            # llama.cpp serves its one model under any name.
            only_entry = next(iter(entries.values())) if len(entries) == 1 else {}
            return name, entries.get(name) or entries.get(f"{name}:latest") or only_entry
        if response.status in (401, 403):
            raise ModelServerError(
                f"{endpoint.description} refused the key for listing models; "
                "set CORPUSCLE_LLM_API_KEY, or name the model with --llm-model"
            )
        if len(entries) != 1:
            raise UnavailableError(f"{endpoint.description} lists {len(entries)} models; name one with --llm-model")
        return next(iter(entries.items()))

    def post_request(
        self, request: dict[str, Any], timeout_seconds: float, progress: RequestProgress | None = None
    ) -> ServerResponse:
        """Send `request` to Ollama's native API if that was detected, and otherwise to /chat/completions."""
        if self._ollama:
            return self._ollama.post_chat(request, timeout_seconds, progress)
        path = f"{self._endpoint.base_path}/chat/completions"
        return self._endpoint.send_request(path, request, timeout_seconds, progress, read_event_stream)

    def _probe_server(self, prefilling: bool) -> bool:
        """Prefer the engine's own status, because a probe request would wait in the same queue."""
        if self._ollama:
            return self._ollama.ping_runner(self._timeout_seconds)
        if self._engine == "llamacpp":
            # /slots is answered between batches, and one prefill batch can take minutes on a CPU.
            status = self._fetch_status("health" if prefilling else "slots")
            if status.status == 200 and (prefilling or '"is_processing":true' in status.text):
                return True
        elif self._engine and (counters := _TOKEN_COUNTERS.findall(self._fetch_status("metrics").text)):
            time.sleep(self._timeout_seconds / 8)
            if _TOKEN_COUNTERS.findall(self._fetch_status("metrics").text) not in (counters, []):
                return True
        return super()._probe_server(prefilling)

    def _fetch_status(self, route: str) -> ServerResponse:
        return self._endpoint.send_request(f"{self._endpoint.root_path}/{route}", None, self._timeout_seconds)


def _get_window_tokens(entry: dict[str, Any]) -> int | None:
    """Return the context length in a model list entry of vLLM, SGLang, llama.cpp or a gateway."""
    values = entry | (entry.get("meta") or {})
    keys = ("max_model_len", "n_ctx", "context_length", "context_window", "max_context_length", "max_input_tokens")
    return next((values[key] for key in keys if isinstance(values.get(key), int) and values[key] > 0), None)
