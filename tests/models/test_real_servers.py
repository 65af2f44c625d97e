"""The chat client against real llama.cpp and Ollama servers."""

import json
import signal

import psutil
import pytest

from corpuscle.agent.json_schemas import build_enum_schema, build_object_schema, build_string_schema
from corpuscle.models.chat.protocol import ModelServerTimeoutError, WindowExceededError
from corpuscle.models.chat.server_model import ServerChatModel
from corpuscle.schemas.settings import Settings
from tests.support.model_servers import run_llama_server, run_ollama

QUESTION = [{"role": "user", "content": "What is the capital of France? Reply in JSON."}]
SCHEMA = {
    "type": "object",
    "anyOf": [
        build_object_schema({"answer": build_string_schema(40)}),
        build_object_schema({"verdict": build_enum_schema(["unknown"])}),
    ],
}


@pytest.mark.parametrize("name", ["llama.cpp", "ollama"])
def test_a_real_server_follows_the_schema_and_reports_overflow_and_cut_replies(name, tmp_path):
    with run_ollama(tmp_path) if name == "ollama" else run_llama_server() as url:
        model = ServerChatModel(Settings(llm_url=url.removesuffix("/v1")))
        assert (model.window_tokens, model.small) == (8192, True)
        reply = model.complete(QUESTION, SCHEMA, 40, reasoning=True)
        assert "Paris" in json.loads(reply.text)["answer"]
        assert reply.input_tokens > 10 and not reply.is_truncated
        assert model.complete(
            QUESTION, build_object_schema({"answer": build_enum_schema(["a long reply " * 9])}), 8
        ).is_truncated
        with pytest.raises(WindowExceededError):  # one token per digit, so the client's estimate is under the window
            model.complete([{"role": "user", "content": "7" * 9000}], SCHEMA, 40)


def test_a_stopped_llama_server_times_out_and_works_after_it_continues():
    with run_llama_server() as url:
        model = ServerChatModel(Settings(llm_url=url, llm_timeout_seconds=3))
        [process] = [child for child in psutil.Process().children() if child.name() == "llama-server"]
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(ModelServerTimeoutError, match="is not answering"):
                model.complete(QUESTION, SCHEMA, 40)
        finally:
            process.send_signal(signal.SIGCONT)
        assert "Paris" in ServerChatModel(Settings(llm_url=url)).complete(QUESTION, SCHEMA, 40).text
