"""From a bucket to a cited answer over HTTP, on real Prefect, Ray, Ray Serve and S3, with the network watched."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from corpuscle.query.declare import TOOLS
from tests.support.chat import chat_server, price_finder
from tests.support.files import EXAMPLES
from tests.support.model_servers import run_llama_server
from tests.support.processes import CORPUSCLE, answers, free_port, server
from tests.support.s3 import upload_tree

HAS_STRACE = shutil.which("strace") is not None
AMENDMENT = "/examples/agreements/amendment-1.pdf"


def watched(log):
    """Logs each connection of a command and its children, and leaves the command as the process that was started."""
    trace = ["strace", "-D", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto", "-e", "signal=none", "-o", log]
    return trace if HAS_STRACE else []


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("connections")


@pytest.fixture(scope="module")
def report(s3_environment, logs):
    from corpuscle.store import s3

    s3.client().create_bucket(Bucket="firm")
    upload_tree(EXAMPLES, "s3://firm/examples")
    command = [
        *watched(logs / "ingest"),
        *CORPUSCLE,
        "ingest",
        "s3://firm/examples",
        "--corpus",
        "s3://firm/corpus",
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Parsing: 7 of 7 files, [\d.]+/s, [\d:]+ left", done.stderr)
    return json.loads(done.stdout)


@contextmanager
def run_service(llm_url, directory, connection_log):
    """Start `corpuscle serve` on the ingested corpus with an empty cache, and yield a signed-in client."""
    from corpuscle.schemas.settings import Settings

    port = free_port()
    url = f"http://127.0.0.1:{port}"
    cache = directory / "cache"
    cache.mkdir()
    (cache / "models").symlink_to(Settings().cache / "models")
    options = ["--port", port, "--corpus", "s3://firm/corpus", "--llm-url", llm_url]
    command = [*watched(connection_log), *CORPUSCLE, "serve", *options]
    with (
        (directory / "output").open("w") as output,
        server(command, lambda: answers(f"{url}/healthz"), {"CORPUSCLE_CACHE_DIR": str(cache)}, output),
    ):
        token = re.search(r"Token: (\S+)", (directory / "output").read_text())[1]
        with httpx.Client(base_url=f"{url}/v1", headers={"Authorization": f"Bearer {token}"}, timeout=600) as client:
            yield client


@pytest.fixture(scope="module")
def service(report, logs, tmp_path_factory):
    with (
        chat_server(price_finder) as llm_url,
        run_service(llm_url, tmp_path_factory.mktemp("service"), logs / "serve") as client,
    ):
        yield client


def test_ask_scan_and_batch_run_on_a_real_model_server(report, tmp_path):
    """The 135M model is often wrong, so this checks what must be true of any model's results."""
    question = "What is the purchase price after the amendment?"
    with run_llama_server() as llm_url, run_service(llm_url, tmp_path, tmp_path / "connections") as client:

        def post(route, **body):
            response = client.post(route, json=body)
            assert response.status_code == 200, response.text
            return response.json()

        answer = post("ask", question=question)
        assert answer["status"] in ("answered", "unsupported", "not_found")
        assert answer["usage"]["input_tokens"] > 100
        for citation in answer["citations"]:
            assert citation["quote"] in post("read", path=citation["path"], all=True)["markdown"]

        scan = post("scan", criterion="It states a purchase price.", folder="/examples/agreements", exhaustive=True)
        assert [item["by"] for item in scan["items"]] == ["model"] * 3
        assert scan["recall"]["unknown"] == 0

        questions = [question, "Who is the escrow agent?"]
        batch = post("batch", questions=questions)
        assert [item["question"] for item in batch["items"]] == questions
        assert {item["status"] for item in batch["items"]} <= {"answered", "unsupported", "not_found"}
        assert batch["usage"]["calls"] >= 2

        rerun = post("batch", questions=questions)
        assert rerun["usage"]["calls"] == 0
        assert [item["answer"] for item in rerun["items"]] == [item["answer"] for item in batch["items"]]


def test_ingest_reports_what_it_did(report):
    assert (report["added"], report["parsed"], report["statuses"]) == (7, 7, {"ok": 7})
    assert report["embedded"] >= 7


def test_a_second_process_with_an_empty_cache_answers(service):
    assert service.post("grep", json={"pattern": "17,650"}).json()["items"][0]["path"] == AMENDMENT
    found = service.post("search", json={"query": "was the cost lowered?", "mode": "semantic", "top": 3}).json()
    assert AMENDMENT in [item["path"] for item in found["items"]]
    assert service.post("status").json()["files"] == 7
    assert service.post("ask", json={"question": "What is the price?"}).json()["citations"][0]["path"] == AMENDMENT


def test_steps_are_streamed_before_the_answer(service):
    with service.stream("POST", "ask", json={"question": "What is the price?", "stream": True}) as response:
        lines = [line for line in response.iter_lines() if line]
    assert lines[::2] == ["event: step", "event: step", "event: answer"]
    assert json.loads(lines[-1].removeprefix("data: "))["status"] == "answered"


def test_every_route_wants_the_token(service):
    for name in [*TOOLS, "ask"]:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert httpx.post(f"{service.base_url}{name}", json={}, headers=headers).status_code == 401


def test_mistakes_get_a_status_and_a_cause(service):
    for name, body, status, words in [
        ("read", {"path": "/nothing"}, 404, "no such path"),
        ("grep", {"pattern": "("}, 400, "unclosed"),
        ("grep", {"patern": "x"}, 422, "patern"),
        ("ls", {"snapshot": 99}, 404, "no snapshot 99"),
    ]:
        response = service.post(name, json=body)
        assert response.status_code == status and words in response.json()["error"]


@pytest.mark.skipif(not HAS_STRACE, reason="needs strace")
@pytest.mark.parametrize("command", ["ingest", "serve"])
def test_nothing_tries_an_outside_host_or_a_name_server(service, logs, command):
    calls = re.findall(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', (logs / command).read_text())
    assert calls
    assert {
        (port, host) for port, host in calls if port == "53" or not re.match(r"(::ffff:)?127\.|::1$", host)
    } == set()
