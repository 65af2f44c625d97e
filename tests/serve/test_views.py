import threading
import time
from concurrent.futures import ThreadPoolExecutor

from fastapi.testclient import TestClient
from pydantic import SecretStr

from corpuscle.query.segments.shards import LocalShardExecutor
from corpuscle.serve import served_corpus
from corpuscle.serve.api import build_api
from tests.support.service import wait_until


def make_operator_client(corpus, shards=None, **settings):
    api = build_api(corpus.settings.model_copy(update={"token": SecretStr("t"), **settings}), shards)
    return TestClient(api, headers={"Authorization": "Bearer t"})


def test_server_switches_snapshot_without_dropping_requests(corpus, view_of):
    view_of({"a.txt": "needle one"})
    with make_operator_client(corpus) as client, ThreadPoolExecutor(2) as pool:
        ingest_future = pool.submit(view_of, {"b.txt": "needle two"})
        totals = []
        deadline = time.monotonic() + 60
        while 2 not in totals and time.monotonic() < deadline:
            totals.append(client.post("/v1/grep", json={"pattern": "needle"}).raise_for_status().json()["total"])
        ingest_future.result()
        assert totals == [1] * (len(totals) - 1) + [2]
        assert client.post("/v1/grep", json={"pattern": "needle", "snapshot": 1}).json()["total"] == 1


def test_request_over_limit_is_rejected_while_others_continue(corpus, view_of):
    view_of({"a.txt": "needle"})
    started, entered, release = (threading.Event() for _ in range(3))

    class BlockingShards(LocalShardExecutor):
        def map_parts(self, *arguments):
            if started.is_set():  # do not block the server's warm-up
                entered.set()
                release.wait(60)
            return super().map_parts(*arguments)

    with make_operator_client(corpus, BlockingShards(), max_requests=1) as client, ThreadPoolExecutor(1) as pool:
        started.set()
        blocked_request = pool.submit(client.post, "/v1/grep", json={"pattern": "needle"})
        assert entered.wait(60)
        rejected = client.post("/v1/ls")
        health = client.get("/healthz")
        release.set()
        assert (rejected.status_code, rejected.headers["Retry-After"], health.status_code) == (503, "1", 200)
        assert "busy" in rejected.json()["error"]
        assert blocked_request.result().json()["total"] == 1
        assert client.post("/v1/ls").status_code == 200


def test_writes_and_purges_do_not_wait_for_warm_up(corpus, view_of, monkeypatch):
    view_of({"a.txt": "needle", "b.txt": "hay", "c.txt": "straw"})
    entered = threading.Event()
    release = threading.Event()
    with make_operator_client(corpus) as client:
        monkeypatch.setattr(served_corpus, "warm_catalog", lambda view: (entered.set(), release.wait(60)))
        view_of({"d.txt": "chaff"})
        assert entered.wait(60)
        try:
            client.post("/v1/write", json={"path": "/notes/n.md", "text": "A needle."}).raise_for_status()
            assert client.post("/v1/grep", json={"pattern": "needle"}).json()["total"] == 2
            client.app.state.corpus.wait_for_background_work()
            corpus.purge("/docs/a.txt")
            wait_until(lambda: client.post("/v1/read", json={"path": "/docs/a.txt"}).status_code == 404, 30)
        finally:
            release.set()
