import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import polars as pl
import pytest
from websockets.sync.client import connect

from corpuscle import Corpus
from tests.support.chat import make_action_reply, make_read_call, run_chat_server
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.reviews import CLAUSE, answer_rent_question, classify_by_clause
from tests.support.service import (
    OPERATOR_TOKEN,
    build_test_api,
    make_auth_headers,
    make_client,
    serve_on_loopback,
    wait_until,
)

QUESTION = {"question": "What is the rent?"}


class BlockingModel:
    """A chat model that blocks requests that mention "waiting" until `release` is set."""

    def __init__(self):
        self.blocked_requests = []
        self.release = threading.Event()

    def __call__(self, request):
        messages = request["messages"]
        schema = request["response_format"]["json_schema"]["schema"]
        if "refused" in json.dumps(messages):
            return 400, {"error": "filtered"}
        if "waiting" in json.dumps(messages):
            self.blocked_requests.append(request)
            self.release.wait(60)
        if "Are you there?" in json.dumps(messages):
            return {"there": "yes"}
        if "verdict" in json.dumps(schema):
            return classify_by_clause(messages)
        return (
            make_action_reply(make_read_call("/docs/1.txt"))
            if "waiting" in json.dumps(messages)
            else answer_rent_question(messages, schema)
        )


@pytest.fixture(scope="module")
def service_client(isolated, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    model = BlockingModel()
    files = {f"{n}.txt": f"Lease {n}. The rent is ${n}00. {CLAUSE if n == 2 else ''}" for n in range(1, 7)}
    run_ingest(corpus := Corpus(root / "corpus"), write_tree(root / "docs", files), vectors=False)
    token = corpus.add_user("dana").token
    corpus.share("/docs", "dana")
    with (
        run_chat_server(model) as llm_url,
        serve_on_loopback(
            build_test_api(corpus, llm_url=llm_url, max_upload_bytes=5000, max_body_bytes=2000, jobs_per_user=1)
        ) as url,
        httpx.Client(base_url=f"{url}/v1", headers=make_auth_headers(token), timeout=60) as client,
    ):
        client.corpus = corpus
        client.model = model
        client.url = url
        client.token = token
        yield client


@pytest.fixture
def dana(service_client):
    service_client.model.blocked_requests.clear()
    service_client.model.release.clear()
    yield service_client
    service_client.model.release.set()


def get_running_count(client, kind):
    lines = httpx.get(f"{client.url}/metrics").text.splitlines()
    return float(next(line for line in lines if line.startswith(f"corpuscle_{kind}_running")).split()[1])


def test_every_route_requires_token(dana):
    paths = httpx.get(f"{dana.url}/openapi.json", timeout=60).json()["paths"]
    protected_routes = [
        (method, path) for path in paths for method in paths[path] if path not in ("/healthz", "/metrics")
    ]
    with httpx.Client(base_url=dana.url) as anonymous_client:
        for headers in ({}, make_auth_headers("wrong"), {"Authorization": f"Basic {OPERATOR_TOKEN}"}):
            responses = [
                anonymous_client.request(*route, headers=headers) for route in [*protected_routes, ("post", "/mcp")]
            ]
            assert {response.status_code for response in responses} == {401}


def test_token_is_valid_from_creation_until_revocation(dana):
    headers = make_auth_headers(dana.corpus.add_user("eli").token)
    assert dana.post("me", headers=headers).json()["home"] == "/home/eli"
    assert (
        dana.post("users/revoke", json={"name": "eli"}, headers=make_auth_headers(OPERATOR_TOKEN)).json()["tokens"]
        == []
    )
    assert dana.post("me", headers=headers).status_code == 401


def test_invalid_and_oversized_requests_return_status_and_message(dana):
    for route, body, status, expected_text in [
        ("ls", b'{"path": "/docs"}', 200, "1.txt"),  # with no content type, as from curl
        ("ls", b'{"path": "\\ud800"}', 400, "not JSON"),
        ("ls", b'{"user": "eli"}', 422, "user"),
        ("me", b'{"user": null}', 422, "user"),
        ("scan", b'{"criterion": "x", "out": "out.csv"}', 422, "out"),
        ("batch", b'{"questions": "questions.csv"}', 422, "questions"),
        ("write", b'{"path": "/docs/a.md", "text": "x"}', 403, "only an owner"),
        ("ls", b" " * 2001, 413, "max_body_bytes"),
        ("upload?path=/home/dana/a.txt", iter([b"x" * 3000] * 2), 413, "max_upload_bytes"),
    ]:
        response = dana.post(route, content=body)
        assert response.status_code == status and expected_text in response.text, route
    assert 'corpuscle_requests_total{route="write",status="403"} 1' in httpx.get(f"{dana.url}/metrics").text


def test_rate_limit_applies_per_user(dana):
    with make_client(build_test_api(dana.corpus, requests_per_minute=2), dana.token) as client:
        responses = [client.post("me") for _ in range(3)]
        assert [response.status_code for response in responses] == [200, 200, 429]
        assert 0 < int(responses[-1].headers["Retry-After"]) <= 30
        assert client.post("me", headers=make_auth_headers(dana.corpus.add_user("finn").token)).status_code == 200


def test_upload_is_immediately_searchable_and_downloads_as_attachment(dana):
    page = b"<p>wolfsbane</p><script>alert(1)</script>"
    path = '/home/dana/a "b"; é.html'
    assert dana.post("upload", params={"path": path}, content=page).json()["version"] == 1
    assert dana.post("search", json={"query": "wolfsbane"}).json()["items"][0]["path"] == path
    assert dana.post("upload", params={"path": path}, content=b"other").status_code == 409
    assert dana.post("upload", params={"path": "/home/dana/b.txt"}, files={"file": page}).status_code == 415
    response = dana.post("download", json={"path": path})
    assert (response.content, response.headers["Content-Type"]) == (page, "application/octet-stream")
    assert response.headers["Content-Disposition"] == "attachment; filename*=UTF-8''a%20%22b%22%3B%20%C3%A9.html"


def test_uploads_over_memory_limit_return_429(dana):
    release = threading.Event()

    def stream_slow_body():
        yield b"x"
        release.wait(60)

    def is_busy():
        return dana.post("upload?path=/docs/a.md", content=b"x").status_code == 429

    with ThreadPoolExecutor(5) as pool:
        uploads = [pool.submit(dana.post, f"upload?path=/docs/{n}.md", content=stream_slow_body()) for n in range(5)]
        wait_until(is_busy)
        assert dana.post("me").status_code == 200
        release.set()
    assert {response.result().status_code for response in uploads} <= {403, 429} and not is_busy()


def test_websocket_sends_steps_then_answer(dana):
    url = dana.url.replace("http", "ws") + "/v1/ask"
    for token, headers, expected in [
        (dana.token, {}, ["step", "step", "answer"]),
        (None, make_auth_headers(dana.token), ["step", "step", "answer"]),
        ("wrong", {}, ["error"]),
        (None, {}, ["error"]),
    ]:
        with connect(url, additional_headers=headers) as socket:
            socket.send(json.dumps({**QUESTION, "token": token}))
            messages = [json.loads(message) for message in (socket if len(expected) > 1 else [socket.recv()])]
        assert [message["event"] for message in messages] == expected
    assert dana.corpus.audit(by="dana", action="ask").items[0].details["question"] == QUESTION["question"]


@pytest.mark.parametrize("transport", ["reply", "events", "websocket"])
def test_client_disconnect_stops_question(dana, transport):
    question = {"question": "What is waiting?"}
    if transport == "websocket":
        with connect(
            dana.url.replace("http", "ws") + "/v1/ask", additional_headers=make_auth_headers(dana.token)
        ) as socket:
            socket.send(json.dumps(question))
            wait_until(lambda: dana.model.blocked_requests)
    else:
        with pytest.raises(httpx.ReadTimeout):
            dana.post("ask", json={**question, "stream": transport == "events"}, timeout=httpx.Timeout(60, read=0.3))
        wait_until(lambda: dana.model.blocked_requests)
    assert get_running_count(dana, "questions") == 1
    time.sleep(0.2)
    dana.model.release.set()
    wait_until(lambda: get_running_count(dana, "questions") == 0)
    assert len(dana.model.blocked_requests) == 1


def test_scan_job_can_be_started_polled_paginated_and_exported(dana):
    started = dana.post("jobs/scan", json={"criterion": "change of control", "folder": "docs", "exhaustive": True})
    assert started.status_code == 202
    job = f"jobs/{started.json()['id']}"
    wait_until(lambda: dana.get(job).json()["state"] == "done" and not get_running_count(dana, "jobs"))
    page = dana.get(f"{job}/result", params={"limit": 1}).json()
    assert (page["items"][0]["path"], page["total"], page["next"]) == ("/docs/2.txt", 6, "1")
    assert pl.read_csv(io.BytesIO(dana.get(f"{job}/export").content)).height == 6
    assert dana.corpus.audit(action="export").items[0].user == "dana"
    with make_client(build_test_api(dana.corpus), dana.token) as restarted:
        assert restarted.get("jobs").json()["items"][0] == dana.get(job).json()


def test_batch_reads_questions_from_request_body(dana):
    body = {"questions": [{**QUESTION, "type": "number", "expected": "300"}], "each": "/docs/[34].txt"}
    report = dana.post("batch", json=body).json()
    assert [(row["path"], row["correct"]) for row in report["items"]] == [("/docs/3.txt", True), ("/docs/4.txt", False)]


def test_cancelling_does_not_bypass_job_limit(dana):
    for number in (1, 2):
        body = {"criterion": f"about waiting {number}", "exhaustive": True, "concurrency": 1}
        job = dana.post("jobs/scan", json=body).json()["id"]
        wait_until(lambda number=number: len(dana.model.blocked_requests) == number)
        dana.post(f"jobs/{job}/cancel")
    assert dana.post("jobs/scan", json=body).status_code == 429
    dana.model.release.set()
    wait_until(lambda: not get_running_count(dana, "jobs"))


def test_cancelled_job_sends_no_more_model_requests(dana):
    body = {"criterion": "about waiting", "exhaustive": True, "concurrency": 1}
    job = f"jobs/{dana.post('jobs/scan', json=body).json()['id']}"
    wait_until(lambda: dana.model.blocked_requests)
    assert dana.post("jobs/scan", json=body).status_code == 429
    assert dana.get(f"{job}/result").status_code == 409
    assert dana.post(f"{job}/cancel").json()["state"] == "cancelled"
    dana.model.release.set()
    wait_until(lambda: not get_running_count(dana, "jobs"))
    assert dana.get(job).json()["state"] == "cancelled"
    assert len(dana.model.blocked_requests) == 1


@pytest.mark.parametrize(("route", "body"), [("scan", {"criterion": "refused"}), ("batch", {"questions": ["refused"]})])
def test_model_address_is_shown_only_to_admins(dana, route, body):
    user_response, operator_response = (
        dana.post(route, json=body, headers=headers) for headers in ({}, make_auth_headers(OPERATOR_TOKEN))
    )
    assert (
        user_response.status_code == 503
        and "tell an admin" in user_response.text
        and "127.0.0.1" not in user_response.text
    )
    assert "127.0.0.1" in operator_response.text
