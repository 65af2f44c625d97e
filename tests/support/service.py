"""Runs the HTTP service in the test's process, without Ray."""

import socket
import threading
import time
from contextlib import contextmanager

import uvicorn
from fastapi.testclient import TestClient
from pydantic import SecretStr

from corpuscle.ingest.executor import LocalExecutor
from corpuscle.serve.api import build_api

OPERATOR_TOKEN = "operator-token"


def build_test_api(corpus, **settings):
    settings = corpus.settings.model_copy(update={"token": SecretStr(OPERATOR_TOKEN), **settings})
    return build_api(settings, executor=LocalExecutor())


def make_auth_headers(token):
    return {"Authorization": f"Bearer {token}"}


def make_client(api, token=OPERATOR_TOKEN):
    return TestClient(api, base_url="http://testserver/v1", headers=make_auth_headers(token))


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition was still false after {timeout_seconds} s"
        time.sleep(0.02)
    return result


@contextmanager
def serve_on_loopback(api):
    """Serve `api` on a real socket and yield its URL, for tests of disconnects and of external clients."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(api, log_level="warning", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
