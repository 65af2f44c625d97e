"""`serve --watch` as users start it, on Ray Serve."""

import asyncio
import json

import httpx
import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from websockets.sync.client import connect

from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.settings import Settings
from corpuscle.serve.auth.authenticator import check_token_length
from tests.support.chat import run_chat_server
from tests.support.files import make_pdf, write_tree
from tests.support.processes import CORPUSCLE, find_free_port, is_responding, run_server_process
from tests.support.reviews import answer_rent_question
from tests.support.service import make_auth_headers, wait_until


def test_real_server_handles_uploads_external_edits_websockets_and_mcp(corpus, view_of, tmp_path):
    view_of({"a.txt": "apples", "b.txt": "beans", "c.txt": "corn"})
    token = corpus.add_user("dana").token
    port = find_free_port()
    corpus.share("/docs", "dana")
    url = f"http://127.0.0.1:{port}"

    async def grep_over_mcp():
        async with (
            httpx2.AsyncClient(headers=make_auth_headers(token), timeout=60) as http,
            Client(streamable_http_client(f"{url}/mcp", http_client=http)) as client,
        ):
            return await client.call_tool("grep", {"pattern": "rent"})

    with (
        run_chat_server(lambda request: answer_rent_question(request["messages"], {})) as llm_url,
        (tmp_path / "log").open("w") as log,
    ):
        command = [*CORPUSCLE, "serve", "--watch", "--port", port, "--corpus", corpus.store.uri, "--llm-url", llm_url]
        with (
            run_server_process(command, lambda: is_responding(f"{url}/healthz"), {}, log),
            httpx.Client(base_url=f"{url}/v1", headers=make_auth_headers(token), timeout=120) as dana,
        ):
            uploaded = dana.post("upload?path=/home/dana/lease.pdf", content=make_pdf("The rent is $900."))
            assert uploaded.json()["status"] == "ok"
            assert asyncio.run(grep_over_mcp()).structured_content["total"] == 1
            with connect(f"ws://127.0.0.1:{port}/v1/ask", additional_headers=make_auth_headers(token)) as socket:
                socket.send(json.dumps({"question": "What is the rent?"}))
                assert json.loads(list(socket)[-1])["data"]["status"] == "answered"

            (write_tree(tmp_path / "docs", {"a.txt": "wolfsbane"}) / "b.txt").unlink()
            wait_until(lambda: dana.post("grep", json={"pattern": "wolfsbane|beans"}).json()["total"] == 1)
            wait_until(lambda: dana.post("grep", json={"pattern": "wolfsbane"}).json()["total"] == 1)
            assert dana.post("details", json={"path": "/docs/a.txt"}).json()["changed_by"] == "(file system)"
            wait_until(lambda: corpus.audit(by="(file system)", path="/docs/b.txt").items)


def test_short_token_is_rejected_on_non_loopback_host():
    check_token_length(Settings(token="secret"), "127.0.0.1")
    with pytest.raises(BadRequestError, match="at least 16"):
        check_token_length(Settings(token="secret"), "0.0.0.0")
