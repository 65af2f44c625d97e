"""The chat client against the documented behavior of each provider."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from corpuscle.agent.json_schemas import build_array_schema, build_enum_schema, build_object_schema, build_string_schema
from corpuscle.agent.run_context import Agent, RunContext
from corpuscle.models.chat import openai_client, protocol
from corpuscle.models.chat.endpoint import ModelEndpoint
from corpuscle.models.chat.protocol import (
    ModelServerError,
    ModelServerTimeoutError,
    OutOfBudgetError,
    WindowExceededError,
)
from corpuscle.models.chat.reply_text import find_final_object
from corpuscle.models.chat.server_model import ServerChatModel
from corpuscle.schemas.settings import Settings
from tests.support import chat as scripted
from tests.support.providers import API_KEY, PROVIDERS, run_provider

MESSAGES = [{"role": "system", "content": "Judge the passage."}, {"role": "user", "content": "Rent is due monthly."}]
RELEVANT = build_object_schema(
    {
        "verdict": build_enum_schema(["relevant"]),
        "quotes": build_array_schema(build_string_schema(80), 1, 3),
        "note": build_string_schema(),
    },
    ["verdict", "quotes"],
)
SCHEMA = {"type": "object", "anyOf": [RELEVANT, build_object_schema({"verdict": build_enum_schema(["skip"])})]}
VERDICT = {"verdict": "relevant", "quotes": ["Rent is due"]}


@pytest.fixture(autouse=True)
def short_retry_delays(monkeypatch):
    monkeypatch.setattr(openai_client, "_INITIAL_RETRY_DELAY_SECONDS", 0.001)


def open_model(server, **settings):
    return ServerChatModel(Settings(**server.settings | settings))


def get_verdict(model, messages=MESSAGES, **options):
    reply = model.complete(messages, SCHEMA, 100, **options)
    assert not reply.is_truncated
    return find_final_object(reply.text)


@contextmanager
def set_deadline(seconds):
    token = protocol.deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        protocol.deadline.reset(token)


@pytest.mark.parametrize("reasoning", [False, True])
@pytest.mark.parametrize("name", PROVIDERS)
def test_first_call_succeeds_and_later_calls_take_one_request(name, reasoning):
    with run_provider(name, lambda _: VERDICT) as server:
        model = open_model(server)
        assert get_verdict(model, reasoning=reasoning) == VERDICT
        server.requests.clear()
        reply = model.complete(MESSAGES, SCHEMA, 100, reasoning=reasoning)
        assert (len(server.requests), server.connection_count, model.small) == (1, 1, False)
    has_reasoned = name != "anthropic" and (reasoning or PROVIDERS[name].is_hosted)
    assert (reply.output_tokens > 1500) == has_reasoned
    assert server.requests[0].get("store") is (None if name in ("gemini", "ollama") else False)


@pytest.mark.parametrize("reasoning_tokens", [30, 1500, 12_000])
@pytest.mark.parametrize("name", ["vllm", "ollama"])
def test_inline_reasoning_is_never_the_reply(name, reasoning_tokens):
    with run_provider(name, lambda _: VERDICT, inline_reasoning=True, reasoning_tokens=reasoning_tokens) as server:
        assert json.loads(open_model(server).complete(MESSAGES, SCHEMA, 100).text) == VERDICT


@pytest.mark.parametrize(("name", "inline"), [("vllm", True), ("openai", False)])
def test_endless_reasoning_gives_an_empty_cut_reply(name, inline):
    with run_provider(name, lambda _: VERDICT, inline_reasoning=inline, reasoning_tokens=10**6) as server:
        reply = open_model(server).complete(MESSAGES, SCHEMA, 100)
    assert (reply.text, reply.is_truncated) == ("", True)


def test_reasoning_stays_within_the_token_budget_of_a_question():
    with run_provider("openai", lambda _: VERDICT, reasoning_tokens=10**6) as server:
        run_context = RunContext(Settings(), open_model(server), 3000, None)
        assert Agent(run_context).complete(MESSAGES, SCHEMA, 100, reasoning=True).is_truncated
    assert 2000 < run_context.usage.output_tokens <= 3000


def test_endless_reasoning_is_switched_off_where_possible():
    with run_provider("sglang", lambda _: VERDICT, reasoning_tokens=10**6) as server:
        assert get_verdict(open_model(server), reasoning=True) == VERDICT


def test_a_long_reply_without_reasoning_gets_no_allowance():
    with run_provider("vllm", lambda _: {"note": "word " * 500}) as server:
        reply = open_model(server).complete(MESSAGES, SCHEMA, 100)
    assert reply.is_truncated
    assert [request["max_tokens"] for request in server.requests] == [100]


@pytest.mark.parametrize("name", PROVIDERS)
def test_an_overlong_prompt_is_an_overflow(name):
    with run_provider(name, lambda _: VERDICT) as server, pytest.raises(WindowExceededError):
        get_verdict(open_model(server), [{"role": "user", "content": "word " * 40_000}])


def test_ollama_receives_a_prompt_above_its_default_context_length():
    messages = [{"role": "user", "content": "first " + "word " * 8000}]
    with run_provider("ollama", lambda request: {"start": request["messages"][0]["content"][:5]}) as server:
        assert get_verdict(open_model(server), messages) == {"start": "first"}
        server.native_api = False
        for settings in ({}, {"llm_window_tokens": 32_768}):
            with pytest.raises(WindowExceededError, match="truncates"):
                get_verdict(open_model(server, **settings), messages)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("vllm", ""),
        ("vllm", "/v1/chat/completions/"),
        ("vllm", "/v1/models"),
        ("ollama", "/api"),
        ("ollama", "/api/chat"),
        ("gemini", "/"),
        ("gemini", "/v1beta"),
        ("anthropic", "/v1/messages"),
        ("azure", "/openai/deployments/review/chat/completions?api-version=2025-01-01-preview"),
    ],
)
def test_pasted_url_forms_work(name, path):
    with run_provider(name, lambda _: VERDICT) as server:
        url = server.url.removesuffix(server.provider.base_path) + path
        assert get_verdict(open_model(server, llm_url=url)) == VERDICT


@pytest.mark.parametrize(
    ("raw_url", "expected"),
    [
        ("api.openai.com", "https://api.openai.com/v1"),
        ("https://acme.openai.azure.com/", "https://acme.openai.azure.com/openai/v1"),
        (
            "https://acme.openai.azure.com/openai/responses?api-version=2025-04-01",
            "https://acme.openai.azure.com/openai/v1",
        ),
        ("https://generativelanguage.googleapis.com", "https://generativelanguage.googleapis.com/v1beta/openai"),
        ("user:secret@gpu:8000", "http://gpu:8000/v1"),
    ],
)
def test_public_urls_are_normalized_without_a_request(raw_url, expected):
    assert ModelEndpoint(raw_url, None).description == f"the model server at {expected}"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_requests_bypass_the_proxy(host, monkeypatch):
    with run_provider("vllm", lambda _: VERDICT) as server, run_provider("vllm", None) as proxy:
        for variable in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        assert get_verdict(open_model(server, llm_url=server.url.replace("127.0.0.1", host))) == VERDICT
    assert proxy.connection_count == 0


def build_body(message, finish_reason="stop"):
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ((429, {"error": {"code": "insufficient_quota"}}), "quota is exhausted"),
        ((400, {"error": {"code": "content_filter", "param": "prompt"}}), "content filter blocked"),
        ((403, {"error": {"message": f"{API_KEY} has no access"}}), r"\*\*\* has no access"),
        (build_body({"content": None, "refusal": "I cannot help."}), "refused to reply .I cannot help"),
        (build_body({"content": '{"verdict": "skip"}'}, "content_filter"), "refused to reply"),
    ],
)
def test_permanent_failures_are_reported_without_retries(response, expected):
    with run_provider("anthropic", lambda _: response) as server, pytest.raises(ModelServerError, match=expected):
        get_verdict(open_model(server))
    assert len(server.requests) == 1


def test_content_parts_are_joined_without_the_reasoning_parts():
    parts = [{"type": "thinking", "thinking": "{}"}, {"type": "text", "text": '{"a": '}, {"type": "text", "text": "1}"}]
    with scripted.run_chat_server(lambda _: build_body({"content": parts})) as url:
        assert ServerChatModel(Settings(llm_url=url)).complete(MESSAGES, SCHEMA, 100).text == '{"a": 1}'


@pytest.mark.parametrize(
    ("is_rejected", "message"),
    [
        (lambda request: request.get("stream"), "Your organization must be verified to stream this model."),
        (lambda request: "json_schema" in request["response_format"], "'json_schema' is not supported with this model"),
        (lambda request: "response_format" in request, "Unrecognized request argument supplied: response_format"),
        (lambda request: "reasoning_effort" in request, "Unsupported parameter: 'reasoning_effort'"),
        (lambda request: request["messages"][0]["role"] == "system", "'messages[0].role' does not support 'system'"),
        (lambda request: request["max_completion_tokens"] > 4096, "max_tokens is too large: at most 4096"),
        (lambda request: request["max_completion_tokens"] < 1500, "max_tokens or model output limit was reached."),
    ],
)
def test_requests_adapt_to_what_the_model_rejects(is_rejected, message):
    with run_provider("openai", lambda request: (400, message) if is_rejected(request) else VERDICT) as server:
        assert get_verdict(open_model(server)) == VERDICT


@pytest.mark.parametrize("fault", ["hang", "stall", "keep_alive"])
@pytest.mark.parametrize("name", ["vllm", "ollama", "openai"])
def test_a_hung_server_times_out_even_after_the_deadline_and_then_recovers(name, fault):
    with run_provider(name, lambda _: VERDICT, fault=fault, reasoning_tokens=0) as server:
        model = open_model(server, llm_timeout_seconds=1)
        with set_deadline(0.5), pytest.raises(ModelServerTimeoutError, match="is not answering"):
            get_verdict(model)
        server.fault = None
        assert get_verdict(model) == VERDICT


def test_a_reply_that_is_interrupted_is_an_error():
    with run_provider("vllm", lambda _: VERDICT, fault="disconnect") as server, pytest.raises(ModelServerError):
        get_verdict(open_model(server))


def test_a_failing_server_is_not_blamed_on_the_deadline(monkeypatch):
    monkeypatch.setattr(openai_client, "_INITIAL_RETRY_DELAY_SECONDS", 30)
    with run_provider("vllm", lambda _: (503, "loading")) as server:
        model = open_model(server)
        with set_deadline(20), pytest.raises(ModelServerError, match="503"):
            get_verdict(model)


@pytest.mark.parametrize("name", ["openai", "ollama"])
def test_a_silent_request_outlasts_the_timeout_while_probes_succeed(name):
    with run_provider(name, lambda _: time.sleep(3) or VERDICT, reasoning_tokens=0) as server:
        assert get_verdict(open_model(server, llm_timeout_seconds=2)) == VERDICT


def test_queued_requests_outlast_the_timeout_while_others_complete():
    slot = threading.Lock()

    def respond(_):
        with slot:
            time.sleep(0.25)
        return VERDICT

    with scripted.run_chat_server(respond) as url, ThreadPoolExecutor(12) as pool:
        model = ServerChatModel(Settings(llm_url=url, llm_timeout_seconds=2))
        assert list(pool.map(get_verdict, [model] * 12)) == [VERDICT] * 12


def test_a_slow_live_server_exhausts_the_time_budget():
    with run_provider("vllm", lambda _: server.stopped.wait(60) and VERDICT) as server:
        model = open_model(server)
        with set_deadline(0.2), pytest.raises(OutOfBudgetError):
            get_verdict(model)


def test_the_cache_key_changes_with_every_option_that_affects_a_reply():
    variants = [
        {},
        {"llm_model": "other"},
        {"llm_options": {"top_p": 0.5}},
        {"llm_window_tokens": 9000},
        {"llm_small": True},
    ]
    with run_provider("vllm", None) as server, run_provider("vllm", None) as other_server:
        keys = {open_model(server, **variant).cache_key for variant in variants} | {open_model(other_server).cache_key}
        assert len(keys) == len(variants) + 1
        assert open_model(server, llm_api_key=API_KEY, llm_timeout_seconds=5).cache_key == open_model(server).cache_key
