"""Mock servers that follow the documented behavior of eight chat providers, each serving a reasoning model.

`with run_provider("openai", respond) as server:` starts one. `respond(request)` returns the model's final reply as a
dict, its raw text as a str, or a (status, body) failure. `server.settings` has the settings that a user would give.
"""

import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import jsonschema

API_KEY = "test-key-0123456789"
WINDOW_TOKENS = 32_768
REASONING_TEXT = 'The passage might call for {"verdict": "skip"} or {"not_found": "nothing"}, so let me check. '
_OPENAI_FIELDS = {"model", "messages", "temperature", "top_p", "max_tokens", "max_completion_tokens", "stream"}
_OPENAI_FIELDS |= {"stream_options", "response_format", "reasoning_effort", "store"}


@dataclass(frozen=True)
class Provider:
    base_path: str
    model: str
    model_entry: dict | None  # in /models. None if the key cannot list models
    overflow_message: str
    is_hosted: bool = False  # needs a key and a model name, and hides reasoning


_OPENAI_OVERFLOW = "This model's maximum context length is 32768 tokens. Please reduce the length of the messages."
PROVIDERS = {
    "vllm": Provider("/v1", "Qwen/Qwen3.8-27B", {"owned_by": "vllm", "max_model_len": WINDOW_TOKENS}, _OPENAI_OVERFLOW),
    "sglang": Provider(
        "/v1",
        "Qwen/Qwen3.8-27B",
        {"owned_by": "sglang", "max_model_len": WINDOW_TOKENS},
        "Requested token count exceeds the model's maximum context length of 32768 tokens.",
    ),
    "llama.cpp": Provider(
        "/v1",
        "Qwen3.8-27B-Q4_K_M.gguf",
        {"owned_by": "llamacpp", "meta": {"n_ctx": WINDOW_TOKENS, "n_ctx_train": 262_144}},
        "request exceeds the available context size (32768 tokens), try increasing it",
    ),
    "ollama": Provider("/v1", "qwen3.8:27b", {"owned_by": "library"}, "the input length exceeds the context length"),
    "openai": Provider("/v1", "gpt-5", None, _OPENAI_OVERFLOW, True),
    "azure": Provider("/openai/deployments/review", "review", None, _OPENAI_OVERFLOW, True),
    "anthropic": Provider("/v1", "claude-sonnet-4-5", None, "prompt is too long: 40000 tokens > 32768 maximum", True),
    "gemini": Provider(
        "/v1beta/openai",
        "gemini-2.5-pro",
        {"owned_by": "google"},
        "The input token count (40000) exceeds the maximum number of tokens allowed (32768).",
        True,
    ),
}


class _RequestError(Exception):
    def __init__(self, message, status=400):
        self.message = message
        self.status = status


@dataclass
class ProviderServer:
    """The attributes may be changed while the server runs."""

    name: str
    respond: object
    reasoning_tokens: int = 1500  # what the model spends before each reply, unless its reasoning is switched off
    inline_reasoning: bool = False  # no reasoning parser and no switch: reasoning precedes the reply in `content`
    fault: str | None = None  # "hang" before the headers, "stall" or "disconnect" in mid-reply, or "keep_alive" only
    native_api: bool = True  # whether Ollama's /api routes are reachable
    url: str = ""
    requests: list = field(default_factory=list)  # the bodies of all chat requests, rejected ones included
    connection_count: int = 0
    stopped: threading.Event = field(default_factory=threading.Event)

    @property
    def provider(self):
        return PROVIDERS[self.name]

    @property
    def settings(self):
        credentials = {"llm_model": self.provider.model, "llm_api_key": API_KEY} if self.provider.is_hosted else {}
        return {"llm_url": self.url, **credentials}


def count_tokens(messages):
    return sum(len(message["content"]) for message in messages) // 4


def check_strict_schema(schema, is_root=True):
    """Apply the rules of OpenAI's and Azure's structured outputs guides."""
    prefix = "Invalid schema for response_format 'reply': "
    if is_root and (schema.get("type") != "object" or "anyOf" in schema):
        raise _RequestError(prefix + "schema must have type 'object' and not have 'anyOf' at the top level.")
    if unsupported := schema.keys() & {"minLength", "maxLength", "pattern", "minItems", "maxItems"}:
        raise _RequestError(f"{prefix}{min(unsupported)!r} is not permitted.")
    properties = schema.get("properties", {})
    is_closed = schema.get("additionalProperties") is False and set(schema.get("required", ())) == set(properties)
    if schema.get("type") == "object" and not is_closed:
        raise _RequestError(prefix + "'required' must include every key, and 'additionalProperties' must be false.")
    for child in [*properties.values(), *schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else [])]:
        check_strict_schema(child, False)


def _validate_request(name, request):
    json_schema = request.get("response_format", {}).get("json_schema")
    if "stream_options" in request and not request.get("stream"):
        raise _RequestError("The 'stream_options' parameter is only allowed when 'stream' is enabled.")
    if name == "gemini" and (unknown := request.keys() - (_OPENAI_FIELDS - {"store"})):
        raise _RequestError(f'Invalid JSON payload received. Unknown name "{min(unknown)}": Cannot find field.')
    if name == "anthropic" and "response_format" in request:  # as its users report; its docs say that it is ignored
        if not json_schema or json_schema.get("strict") is not True:
            raise _RequestError("response_format.json_schema.strict: Input should be True")
        if json.dumps(json_schema).count('"anyOf"') > 16:
            raise _RequestError("Schemas contains too many parameters with union types (limit: 16).")
    if name not in ("openai", "azure"):
        return
    if unknown := request.keys() - _OPENAI_FIELDS:
        raise _RequestError(f"Unknown parameter: '{min(unknown)}'.")
    if "max_tokens" in request:
        raise _RequestError(
            "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        )
    if request.get("temperature", 1) != 1:
        raise _RequestError("Unsupported value: 'temperature' does not support 0 with this model.")
    if json_schema:
        check_strict_schema(json_schema["schema"])


def _list_conforming(value, schema):
    """Yield `value` as constrained decoding would write it: with null for each required property that it lacks."""
    if "anyOf" in schema:
        for branch in schema["anyOf"]:
            yield from _list_conforming(value, branch)
        return
    if isinstance(value, dict) and value.keys() <= schema.get("properties", {}).keys():
        properties = schema.get("properties", {})
        value = {key: next(_list_conforming(value.get(key), properties[key]), None) for key in properties}
    elif isinstance(value, list) and "items" in schema:
        value = [next(_list_conforming(item, schema["items"]), item) for item in value]
    if jsonschema.Draft202012Validator(schema).is_valid(value):
        yield value


def _render_reply(name, request, reply):
    if isinstance(reply, str):
        return reply
    if name == "anthropic":  # the worst case: a reply that no schema constrains
        return f"Here is my reply:\n\n```json\n{json.dumps(reply, indent=2)}\n```"
    schema = request.get("response_format", {}).get("json_schema", {}).get("schema")
    if schema and PROVIDERS[name].is_hosted:
        candidates = [reply, *({key: reply} for key in schema.get("properties", ()))]
        reply = next((value for candidate in candidates for value in _list_conforming(candidate, schema)), reply)
    return json.dumps(reply)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.state = self.server.state
        self.state.connection_count += 1
        with suppress(OSError):  # the client cancelled its request
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        provider = self.state.provider
        path = urlsplit(self.path).path
        if path == "/api/version" and self.state.name == "ollama" and self.state.native_api:
            self.send_json(200, {"version": "0.24.0"})
        elif path != f"{provider.base_path}/models" or self.state.name == "azure":
            self.send_json(404, {"error": {"message": "Not found"}})
        elif provider.model_entry is None:
            status = 401 if self.state.name == "anthropic" else 403
            self.send_json(status, {"error": {"message": "Missing scopes: api.model.read"}})
        else:
            self.send_json(200, {"object": "list", "data": [{"id": provider.model, **provider.model_entry}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        url = urlsplit(self.path)
        has_native_api = self.state.name == "ollama" and self.state.native_api
        try:
            if url.path == "/api/show" and has_native_api:
                details = {"model_info": {"qwen35.context_length": 262_144}, "capabilities": ["completion", "thinking"]}
                self.send_json(200, details)
            elif url.path == "/api/chat" and has_native_api:
                self.serve_ollama_chat(request)
            elif url.path == f"{self.state.provider.base_path}/chat/completions":
                self.check_credentials(parse_qs(url.query))
                self.serve_chat(request)
            else:
                raise _RequestError("Not found", 404)
        except _RequestError as error:
            body = error.message if isinstance(error.message, dict) else {"error": {"message": error.message}}
            self.send_json(error.status, [body] if self.state.name == "gemini" else body)

    def check_credentials(self, query):
        if self.state.name == "azure" and "api-version" not in query:
            raise _RequestError("Resource not found", 404)
        header, expected = (
            ("api-key", API_KEY) if self.state.name == "azure" else ("Authorization", f"Bearer {API_KEY}")
        )
        if self.state.provider.is_hosted and self.headers[header] != expected:
            raise _RequestError("Incorrect API key provided", 401)

    def generate_reply(self, request, max_tokens, is_thinking):
        """Return the reasoning, the content, the finish reason and the number of reasoning tokens."""
        if self.state.fault == "hang":
            self.state.stopped.wait()
            raise ConnectionAbortedError
        is_probe = request["messages"][-1]["content"].startswith("Are you there?")
        reply = {"there": "yes"} if is_probe else self.state.respond(request)
        if isinstance(reply, tuple):
            raise _RequestError(reply[1], reply[0])
        is_thinking = (is_thinking or self.state.inline_reasoning) and self.state.name != "anthropic"
        reasoning_tokens = min(self.state.reasoning_tokens if is_thinking else 0, max_tokens)
        reasoning = (REASONING_TEXT * reasoning_tokens)[: 4 * reasoning_tokens]
        text = _render_reply(self.state.name, request, reply)
        content = text[: 4 * (max_tokens - reasoning_tokens)]
        finish_reason = "stop" if content == text else "length"
        if self.state.inline_reasoning:  # the template has put <think> in the prompt
            return "", f"{reasoning}</think>\n\n{content}" if content else reasoning, finish_reason, 0
        return "" if self.state.provider.is_hosted else reasoning, content, finish_reason, reasoning_tokens

    def serve_chat(self, request):
        name = self.state.name
        self.state.requests.append(request)
        _validate_request(name, request)
        max_tokens = request.get("max_completion_tokens") or request["max_tokens"]
        if name == "ollama":
            request = _truncate_prompt(request, 4096)
        prompt_tokens = count_tokens(request["messages"])
        if prompt_tokens + (max_tokens if name in ("vllm", "sglang") else 0) > WINDOW_TOKENS:
            raise _RequestError(self.state.provider.overflow_message)
        is_thinking = name == "ollama" or request.get("chat_template_kwargs", {}).get("enable_thinking", True)
        reasoning, content, finish_reason, reasoning_tokens = self.generate_reply(request, max_tokens, is_thinking)
        output_tokens = reasoning_tokens + len(content) // 4
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}
        usage["total_tokens"] = prompt_tokens + output_tokens
        if name == "gemini":
            usage["completion_tokens"] -= reasoning_tokens
        elif name in ("openai", "azure"):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        reasoning_key = "reasoning" if name in ("vllm", "ollama") else "reasoning_content"
        common = {"system_fingerprint": "fp_ollama" if name == "ollama" else None}
        if not request.get("stream"):
            choice = {"message": {"content": content, reasoning_key: reasoning}, "finish_reason": finish_reason}
            self.send_json(200, {"choices": [choice], "usage": usage, **common})
            return
        deltas = [{"role": "assistant"}, {reasoning_key: reasoning}, {"content": content[:5]}, {"content": content[5:]}]
        chunks = [{"choices": [], "prompt_filter_results": []}] if name == "azure" else []
        chunks += [{"choices": [{"delta": delta, "finish_reason": None}], **common} for delta in deltas]
        chunks.append({"choices": [{"delta": {}, "finish_reason": finish_reason}]})
        if request.get("stream_options", {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        lines = [*(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks), "data: [DONE]\n\n"]
        self.send_stream("text/event-stream", lines, 4 if name == "azure" else 3)

    def serve_ollama_chat(self, request):
        self.state.requests.append(request)
        options = request.get("options", {})
        if not request["messages"] and self.state.fault is None:
            self.send_json(200, {"message": {"content": ""}, "done": True, "done_reason": "load"})
            return
        window_tokens = options.get("num_ctx", 4096)
        if count_tokens(request["messages"]) > window_tokens and not request.get("truncate", True):
            raise _RequestError({"error": self.state.provider.overflow_message})
        request = _truncate_prompt(request, window_tokens)
        request["messages"] = request["messages"] or [{"role": "user", "content": "Are you there?"}]
        generated = self.generate_reply(request, options.get("num_predict", 10**6), request.get("think", True))
        reasoning, content, finish_reason, reasoning_tokens = generated
        messages = [{"thinking": reasoning}, {"content": content[:5]}, {"content": content[5:]}]
        chunks = [{"message": message, "done": False} for message in messages]
        counts = {"prompt_eval_count": count_tokens(request["messages"])}
        counts["eval_count"] = reasoning_tokens + len(content) // 4
        chunks.append({"message": {"content": ""}, "done": True, "done_reason": finish_reason, **counts})
        self.send_stream("application/x-ndjson", [json.dumps(chunk) + "\n" for chunk in chunks], 2)

    def send_json(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def send_stream(self, content_type, lines, fault_index):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while self.state.fault == "keep_alive" and not self.state.stopped.wait(0.02):
            self.send_chunk(": keep-alive\n\n" if "event" in content_type else "\n")
        for index, line in enumerate(lines):
            if index == fault_index and self.state.fault in ("stall", "disconnect"):
                self.state.stopped.wait(None if self.state.fault == "stall" else 0)
                raise ConnectionAbortedError
            self.send_chunk(line)
        self.send_chunk("")

    def send_chunk(self, text):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(text.encode()), text.encode()))


def _truncate_prompt(request, window_tokens):
    """Keep the end of the last message, as Ollama does without an error."""
    if count_tokens(request["messages"]) <= window_tokens:
        return dict(request)
    content = re.sub(r"\s+", " ", " ".join(message["content"] for message in request["messages"]))
    return {**request, "messages": [{"role": "user", "content": content[-4 * window_tokens :]}]}


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def run_provider(name, respond, **attributes):
    """Start the mock of a key of PROVIDERS and yield its ProviderServer."""
    state = ProviderServer(name, respond, **attributes)
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.state = state
        state.url = f"http://127.0.0.1:{server.server_port}{state.provider.base_path}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield state
        finally:
            state.stopped.set()
            server.shutdown()
