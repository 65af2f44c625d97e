import os
import socket
import time

import httpx

from corpuscle.flows import private_server
from corpuscle.flows.refresh_stages import IngestPipeline, IngestRequest
from tests.support.files import write_tree
from tests.support.inline import run_ingest


def test_private_server_requires_its_password_and_bypasses_the_proxy(monkeypatch):
    from prefect import get_client

    from corpuscle.flows.server import use_prefect_server

    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "intranet")
        with use_prefect_server(), get_client(sync_client=True) as client:
            assert client.read_flow_runs(limit=0) == []
    assert httpx.post(f"{private_server.start_server().url}/flow_runs/filter", trust_env=False).status_code == 401


def test_only_a_file_newer_than_the_snapshot_calls_on_work_likely(corpus, tmp_path):
    def count_callbacks():
        calls = []
        IngestPipeline(corpus.settings, IngestRequest(vectors=False)).needs_executor(lambda: calls.append(1))
        return len(calls)

    docs = write_tree(tmp_path / "docs", {"a.txt": "old", "b.txt": "from a wrong clock"})
    os.utime(docs / "b.txt", (2**32, 2**32))
    run_ingest(corpus, docs, vectors=False)
    assert count_callbacks() == 0
    os.utime(docs / "a.txt", (time.time(), time.time()))
    assert count_callbacks() == 1
