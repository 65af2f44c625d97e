"""No slow client and no slow storage request stalls the other users."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest.mock import patch
from urllib.parse import urlsplit

import httpx
import pytest
from websockets.sync.client import connect

from corpuscle import Corpus
from corpuscle.schemas.errors import UnavailableError
from corpuscle.serve.middleware.slow_clients import SlowClientMiddleware
from corpuscle.storage.s3_store import S3Store
from tests.support.service import (
    OPERATOR_TOKEN,
    build_test_api,
    make_auth_headers,
    make_client,
    serve_on_loopback,
    wait_until,
)


@pytest.fixture(scope="module")
def team(isolated, tmp_path_factory):
    corpus = Corpus(tmp_path_factory.mktemp("fairness"))
    return corpus, {name: corpus.add_user(name).token for name in ("dana", "eli", "finn")}


@contextmanager
def start_request(url, target, token, content_length):
    """Send a request's headers and one byte of its body."""
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60) as connection:
        headers = f"Host: test\r\nAuthorization: Bearer {token}\r\nContent-Length: {content_length}"
        connection.sendall(f"POST {target} HTTP/1.1\r\n{headers}\r\n\r\n ".encode())
        yield connection


@pytest.mark.parametrize("target", ["/v1/upload?path=/home/dana/a.md", "/v1/ls", "/mcp", "/v1/chat/completions"])
def test_slow_requests_of_one_user_do_not_block_others(team, target):
    corpus, tokens = team
    with (
        serve_on_loopback(build_test_api(corpus)) as url,
        httpx.Client(base_url=url) as client,
        ExitStack() as connections,
    ):

        def get_status(token):
            return client.post("/v1/me", headers=make_auth_headers(token)).status_code

        for token in [tokens["dana"]] * 70 + ["unknown"] * 70:
            connections.enter_context(start_request(url, target, token, 100))
        wait_until(lambda: get_status(tokens["dana"]) == 503)
        assert (get_status(tokens["eli"]), get_status(OPERATOR_TOKEN)) == (200, 200)
        assert (client.get("/healthz").status_code, client.get("/").status_code) == (200, 200)
        connections.close()
        wait_until(lambda: get_status(tokens["dana"]) == 200)


def test_slow_uploads_do_not_reserve_the_memory_of_others(team):
    corpus, tokens = team
    with serve_on_loopback(build_test_api(corpus, max_upload_bytes=1000)) as url, ExitStack() as connections:

        def upload_note(name):
            target = f"{url}/v1/upload?path=/home/eli/note.md"
            return httpx.post(target, headers=make_auth_headers(tokens[name]), content=b"x" * 1000).status_code

        for name in ("dana", "finn") * 8:
            connections.enter_context(start_request(url, f"/v1/upload?path=/home/{name}/a.md", tokens[name], 1000))
        wait_until(lambda: (upload_note("dana"), upload_note("finn")) == (429, 429))
        assert upload_note("eli") == 200


@pytest.mark.parametrize("is_trickling", [False, True])
def test_slow_body_times_out(team, is_trickling):
    corpus, tokens = team
    with (
        serve_on_loopback(build_test_api(corpus, client_timeout_seconds=0.3)) as url,
        start_request(url, "/v1/ls", tokens["dana"], 100_000) as connection,
    ):
        connection.settimeout(0.05)

        def poll_response():
            try:
                return connection.recv(1000)
            except TimeoutError:
                connection.sendall(b" " * is_trickling)

        assert wait_until(poll_response, 20).startswith(b"HTTP/1.1 408")


def test_unread_response_is_abandoned():
    events = []

    async def stream_response(scope, receive, send):
        try:
            await send({"type": "http.response.body", "more_body": True})
        finally:
            events.append("released")

    async def block_forever(message):
        await asyncio.Event().wait()

    asyncio.run(
        asyncio.wait_for(SlowClientMiddleware(stream_response, 0.01, 1)({"type": "http"}, None, block_forever), 20)
    )
    assert events == ["released"]


def test_oldest_idle_websocket_is_evicted(team, monkeypatch):
    monkeypatch.setattr("corpuscle.serve.routes.ask._QUESTION_TIMEOUT_SECONDS", 600)
    with serve_on_loopback(build_test_api(team[0], max_requests=2)) as url, ExitStack() as stack:
        sockets = [stack.enter_context(connect(f"ws{url[4:]}/v1/ask", proxy=None)) for _ in range(3)]
        assert '"status":408' in sockets[0].recv(20)
        sockets[2].send('{"question": "Why?", "token": "unknown"}')
        assert '"status":401' in sockets[2].recv(20)


def test_stalled_directory_read_blocks_only_its_request_and_restores_no_share(bucket):
    corpus = Corpus(f"{bucket}/corpus")
    token = corpus.add_user("dana").token
    corpus.write("/notes/a.md", "Secret.")
    corpus.share("/notes", "dana")
    is_stalled = threading.Event()
    resume = threading.Event()
    original_method = S3Store.has_object

    def stall_once(store, key):
        has_object = original_method(store, key)
        if key.startswith("people/") and "AnyIO" in threading.current_thread().name and not is_stalled.is_set():
            is_stalled.set()
            resume.wait(60)
        return has_object

    def fail_directory(store, key):
        if key.startswith("people/"):
            raise UnavailableError("injected fault")
        return original_method(store, key)

    with make_client(build_test_api(corpus), token) as client, ThreadPoolExecutor(2) as pool:

        def read_note():
            return client.post("read", json={"path": "/notes/a.md"}).status_code

        with patch.object(S3Store, "has_object", fail_directory):
            wait_until(lambda: read_note() == 503)
        with patch.object(S3Store, "has_object", stall_once):
            try:
                stalled = pool.submit(read_note)
                assert is_stalled.wait(60)
                assert pool.submit(read_note).result(30) == 200
                corpus.unshare("/notes", "dana")
                assert read_note() == 404
            finally:
                resume.set()
            assert (stalled.result(), read_note()) == (404, 404)
    assert corpus.audit(by="dana", action="read").total == 1
