"""Ollama's native chat API. Its OpenAI-compatible route cannot set the context length, and truncates silently."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from corpuscle.models.chat.endpoint import ModelEndpoint, ServerResponse
from corpuscle.models.chat.liveness import RequestProgress
from corpuscle.models.chat.streaming import INTERRUPTED, Completion

DEFAULT_WINDOW_TOKENS = 4096  # what Ollama applies unless a request or the server's environment sets another
_MAX_WINDOW_TOKENS = 32_768  # Ollama allocates memory for the whole context when it loads the model
_TOP_LEVEL_FIELDS = ("model", "messages", "keep_alive", "think")
_OPENAI_FIELDS = ("stream", "stream_options", "store", "response_format", "chat_template_kwargs", "reasoning_effort")


@dataclass(frozen=True)
class OllamaModel:
    endpoint: ModelEndpoint
    name: str
    window_tokens: int
    supports_thinking: bool

    def post_chat(
        self, request: dict[str, Any], timeout_seconds: float, progress: RequestProgress | None
    ) -> ServerResponse:
        """Send an OpenAI-style `request` to /api/chat, and return an OpenAI-style response."""
        options = {key: value for key, value in request.items() if key not in _TOP_LEVEL_FIELDS + _OPENAI_FIELDS}
        options["num_predict"] = options.pop("max_completion_tokens", options.pop("max_tokens", -1))
        options |= options.pop("options", {})
        body: dict[str, Any] = {"options": options | {"num_ctx": self.window_tokens}, "truncate": False, "shift": False}
        if response_format := request.get("response_format"):
            body["format"] = response_format.get("json_schema", {}).get("schema", "json")
        if self.supports_thinking:
            body["think"] = request.get("chat_template_kwargs", {}).get("enable_thinking", False)
        body |= {key: request[key] for key in _TOP_LEVEL_FIELDS if key in request}
        return self.endpoint.send_request(
            f"{self.endpoint.root_path}/api/chat", body, timeout_seconds, progress, _read_stream
        )

    def ping_runner(self, timeout_seconds: float) -> bool:
        """Check that the model's process responds. A chat with no messages does not wait for a free slot."""
        response = self.post_chat({"model": self.name, "messages": []}, timeout_seconds, None)
        return response.status == 200


def detect_ollama(
    endpoint: ModelEndpoint, name: str, window_tokens: int | None, timeout_seconds: float
) -> OllamaModel | None:
    """Return the model if `endpoint` exposes Ollama's native API and has the model `name`."""
    if (
        "version"
        not in endpoint.send_request(f"{endpoint.root_path}/api/version", None, timeout_seconds).parse_object()
    ):
        return None
    details = endpoint.send_request(f"{endpoint.root_path}/api/show", {"model": name}, timeout_seconds).parse_object()
    if not details:
        return None
    if not window_tokens:
        lengths = [value for key, value in (details.get("model_info") or {}).items() if key.endswith(".context_length")]
        configured = re.search(r"^num_ctx\s+(\d+)", details.get("parameters") or "", re.MULTILINE)
        window_tokens = min([int(configured[1]) if configured else _MAX_WINDOW_TOKENS, *lengths[:1]])
    return OllamaModel(endpoint, name, window_tokens, "thinking" in (details.get("capabilities") or ()))


def _read_stream(lines: Iterable[bytes], progress: RequestProgress) -> ServerResponse:
    completion = Completion()
    for line in filter(bytes.strip, lines):
        try:
            chunk = json.loads(line)
            if "error" in chunk:
                return ServerResponse(500, line.decode(errors="replace"))
            completion.content += chunk.get("message", {}).get("content") or ""
            completion.reasoning += chunk.get("message", {}).get("thinking") or ""
        except ValueError, TypeError, AttributeError:
            return INTERRUPTED
        progress.record_output(content=bool(completion.content))
        if chunk.get("done"):
            completion.finish_reason = chunk.get("done_reason") or "stop"
            completion.usage["prompt_tokens"] = chunk.get("prompt_eval_count")
            completion.usage["completion_tokens"] = chunk.get("eval_count")
    return completion.build_response() if completion.finish_reason else INTERRUPTED
