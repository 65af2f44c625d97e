import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from corpuscle.models.chat import openai_client as client
from corpuscle.models.chat.protocol import WindowExceededError, is_small_model
from corpuscle.models.chat.server_model import ServerChatModel
from corpuscle.schemas.errors import BadRequestError, UnavailableError
from corpuscle.schemas.settings import Settings
from tests.support.chat import run_chat_server

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(autouse=True)
def short_retry_delays(monkeypatch):
    monkeypatch.setattr(client, "_INITIAL_RETRY_DELAY_SECONDS", 0.001)


def open_model(url, **settings):
    return ServerChatModel(Settings(llm_url=url, **settings))


def test_client_discovers_model_and_sends_schema():
    with run_chat_server(
        lambda request: [request["model"], request["response_format"]["json_schema"]["schema"]]
    ) as url:
        reply = open_model(url.removesuffix("v1")).complete(HELLO, {"type": "array"}, 9)
    assert (reply.text, reply.input_tokens) == ('["served", {"type": "array"}]', 100)


def test_transient_failures_are_retried():
    replies = [(429, {}), (503, {}), None, (200, {"choices": [{"finish_reason": "abort"}]}), "done"]
    with run_chat_server(lambda _: replies.pop(0)) as url:
        assert open_model(url).complete(HELLO, {}, 9).text == '"done"'


@pytest.mark.parametrize(
    ("failure", "error", "expected_message"),
    [
        ((400, {"error": {"param": "input_tokens"}}), WindowExceededError, "window"),
        ((401, {}), UnavailableError, "CORPUSCLE_LLM_API_KEY"),
        ((404, {"error": "no such model"}), UnavailableError, "no such model"),
        ((503, {}), UnavailableError, "answered 503"),
        ((200, {"choices": []}), UnavailableError, "answered 200"),
    ],
)
def test_failures_name_their_cause(failure, error, expected_message):
    with run_chat_server(lambda _: failure) as url, pytest.raises(error, match=expected_message):
        open_model(url).complete(HELLO, {}, 9)


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://", "http://127.0.0.1:port"])
def test_malformed_url_is_rejected(url):
    with pytest.raises(BadRequestError, match="not valid"):
        open_model(url)


def test_concurrent_requests_each_get_their_own_reply():
    barrier = threading.Barrier(300, timeout=60)
    with (
        run_chat_server(lambda request: [barrier.wait(), request["max_tokens"]][1]) as url,
        ThreadPoolExecutor(300) as pool,
    ):
        model = open_model(url)
        assert list(pool.map(lambda n: int(model.complete(HELLO, {}, n).text), range(300))) == list(range(300))


def test_options_add_parameters_and_null_removes_them():
    with run_chat_server(sorted) as url:
        sent_parameters = open_model(url, llm_options={"top_p": 0.5, "temperature": None}).complete(HELLO, {}, 9).text
        assert "top_p" in sent_parameters and "temperature" not in sent_parameters
        assert (open_model(url).small, open_model(url, llm_small=True).small) == (False, True)


@pytest.mark.parametrize(
    ("name", "window", "small"),
    [
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", 8192, False),
        ("Qwen/Qwen2.5-0.5B-Instruct", 32_768, True),
        ("llama3.2:1b", 131_072, True),
        ("SmolLM2-135M-Instruct", 8192, True),
        ("Mixtral-8x7B", 32_768, False),
        ("Llama-3.1-8B-4bit", 32_768, False),
        ("served", 32_768, False),
        ("served", 4096, True),
    ],
)
def test_model_is_small_by_parameter_count_or_context_window(name, window, small):
    assert is_small_model(name, window) == small
