"""Runs the explorer on real vLLM, standalone and hosted. Opt in with VLLM_TEST_PYTHON (docs/deployment.md)."""

import os
import subprocess
import sys

import httpx
import pytest

from corpuscle import Corpus
from corpuscle.models.chat.factory import DEFAULT_REGISTRY, open_chat_model
from corpuscle.models.chat.hosted_model import register_hosted_model
from corpuscle.models.chat.protocol import WindowExceededError
from corpuscle.review import standing_questions
from corpuscle.review.planning import plan_review
from corpuscle.review.results import ScanRequest
from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.settings import Settings
from corpuscle.serve.vllm import build_engine_kwargs
from tests.support.chat import run_chat_server
from tests.support.models import TINY_CHAT_MODEL
from tests.support.processes import find_free_port, is_responding, run_cli, run_server_process
from tests.support.reviews import CLAUSE, classify_by_clause, run_review
from tests.support.service import build_test_api, make_auth_headers, serve_on_loopback

PYTHON = os.environ.get("VLLM_TEST_PYTHON")
MODEL = os.environ.get("VLLM_TEST_MODEL", TINY_CHAT_MODEL)
QUESTION = "What is the purchase price after the amendment?"
requires_vllm = pytest.mark.skipif(not PYTHON, reason="set VLLM_TEST_PYTHON to an interpreter that has vLLM")
CPU_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def assert_valid_answer(result, view):
    assert result["status"] != "error" and result["usage"]["output_tokens"] > 0
    assert all(citation["quote"] in view.read(citation["path"]).markdown for citation in result["citations"])
    print(result["status"], result["answer"], result["citations"], result["usage"])


@requires_vllm
def test_explorer_runs_on_vllm_server(deal_room):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}/v1"
    command = [PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", MODEL, "--host", "127.0.0.1"]
    options = ["--port", port, "--dtype", "bfloat16", "--max-model-len", 8192, "--enforce-eager"]
    with run_server_process([*command, *options], lambda: is_responding(f"{url}/models"), CPU_ENVIRONMENT, sys.stderr):
        for small in (True, False):
            llm_options = {"max_tokens": 256} if MODEL == TINY_CHAT_MODEL else {}  # or it generates for minutes
            view = Corpus(
                deal_room.store.uri, llm_url=url, llm_small=small, llm_options=llm_options, max_steps=3
            ).view()
            result = view.ask(QUESTION, on_step=lambda step: print(step.render()))
            assert_valid_answer(result.model_dump(), view)
            assert result.coverage.read or len(result.steps) > 1
        model = open_chat_model(Settings(llm_url=url))
        assert model.window_tokens == 8192
        assert model.complete([{"role": "user", "content": "Hello"}], {"enum": ["a long reply " * 9]}, 3).is_truncated
        with pytest.raises(WindowExceededError):
            model.complete([{"role": "user", "content": "word " * 9000}], {"type": "string"}, 9)


@requires_vllm
def test_explorer_runs_on_hosted_model(deal_room):
    if subprocess.run([PYTHON, "-c", "import corpuscle, ray"], capture_output=True).returncode:
        pytest.skip("VLLM_TEST_PYTHON also needs Corpuscle for this")
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [PYTHON, "-m", "corpuscle", "serve", "--vllm", MODEL, "--port", port, "--corpus", deal_room.store.uri]
    options = '{"accelerator_config": {"kind": "cpu"}, "engine_kwargs": {"max_model_len": 4096, "enforce_eager": true}}'
    environment = {**CPU_ENVIRONMENT, "CORPUSCLE_TOKEN": "secret", "CORPUSCLE_VLLM_OPTIONS": options}
    with run_server_process(command, lambda: is_responding(f"{url}/healthz"), environment, sys.stderr):
        headers = {"Authorization": "Bearer secret"}
        result = httpx.post(f"{url}/v1/ask", json={"question": QUESTION}, headers=headers, timeout=300).json()
        assert_valid_answer(result, deal_room.view())
        assert result["usage"]["model"] == MODEL and result["citations"]
        assert httpx.post(f"{url}/v1/chat/completions", json={}).status_code in (401, 404, 405)


@pytest.mark.parametrize(
    ("model", "parser"),
    [
        ("Qwen/Qwen3.8-27B-FP8", "qwen3"),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", "deepseek_r1"),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", None),
        (TINY_CHAT_MODEL, None),
    ],
)
def test_engine_defaults_set_reasoning_parser_and_max_num_seqs(model, parser):
    defaults = build_engine_kwargs(Settings(vllm=model))
    assert (defaults.get("reasoning_parser"), defaults["max_num_seqs"]) == (parser, 64)
    overrides = {"max_num_seqs": 8, "reasoning_parser": "mistral"}
    assert build_engine_kwargs(Settings(vllm=model, vllm_options={"engine_kwargs": overrides})) == defaults | overrides


def test_vllm_and_llm_url_are_mutually_exclusive(deal_room):
    process = run_cli("serve", "--vllm", MODEL, "--llm-url", "http://127.0.0.1:1", "--corpus", deal_room.store.uri)
    assert process.returncode == 1 and "pass only one of them" in process.stderr


def test_local_scan_discovers_hosted_model_and_users_cannot_call_it(corpus, view_of):
    view = view_of({"a.txt": CLAUSE})
    token = corpus.add_user("dana").token
    with run_chat_server(lambda request: classify_by_clause(request["messages"])) as engine_url:
        api = build_test_api(corpus, vllm="large")
        host_settings = api.state.corpus.settings
        DEFAULT_REGISTRY.register_model(host_settings, open_chat_model(Settings(llm_url=engine_url, llm_model="large")))
        with serve_on_loopback(api) as url, register_hosted_model(host_settings, f"{url}/v1"):
            review = plan_review(corpus.store, view, ScanRequest(criterion="x"))
            report = run_review(review, open_chat_model(corpus.settings))
            assert (review.model_name, report.verdicts) == ("large", {"relevant": 1})
            standing_questions.save_standing_question(corpus.store, "nightly", review, report)
            assert (
                httpx.post(f"{url}/v1/chat/completions", json={}, headers=make_auth_headers(token)).status_code == 403
            )
    with pytest.raises(UnavailableError, match="nothing on this machine hosts"):
        open_chat_model(Corpus(corpus.store.uri, vllm="another").settings)
    assert [(saved.llm_url, saved.hosted) for saved in standing_questions.list_standing_questions(corpus.store)] == [
        (None, True)
    ]
