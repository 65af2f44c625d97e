"""An S3 server on loopback: MinIO if it is on PATH, otherwise moto."""

import os
import shutil
import socket
import struct
import sys
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.support.processes import find_free_port, is_responding, run_server_process

HAS_MINIO = shutil.which("minio") is not None
KEY = "corpuscle-test"
SECRET = "corpuscle-test-secret"


@contextmanager
def run_s3_server(data_directory, port=None, key=KEY):
    """Start the server, and yield the environment variables that point boto3 at it."""
    port = port or find_free_port()
    url = f"http://127.0.0.1:{port}"
    if HAS_MINIO:
        command = ["minio", "server", data_directory, "--address", f"127.0.0.1:{port}"]
        health = "/minio/health/cluster"
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
        health = "/"
    env = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with run_server_process(command, lambda: is_responding(url + health), env):
        yield {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
        }


@contextmanager
def run_faulty_proxy(upstream_url, get_fault):
    """Yield the URL of a proxy to `upstream_url`, which calls `get_fault(request)` for each request.

    It returns None to forward the request, "reset" to reset the connection, "truncate" to send half of the response
    body, or a (status, error code) pair.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = get_fault(self)
            self.close_connection = True
            if fault == "reset":
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                os.close(self.connection.detach())
                return
            if isinstance(fault, tuple):
                status = fault[0]
                headers = {}
                data = f"<Error><Code>{fault[1]}</Code></Error>".encode()
            else:
                with closing(HTTPConnection(urlsplit(upstream_url).netloc)) as upstream:
                    upstream.request(self.command, self.path, body, dict(self.headers))
                    response = upstream.getresponse()
                    status = response.status
                    headers = dict(response.headers)
                    data = response.read()
            headers.pop("Transfer-Encoding", None)
            self.send_response_only(status)
            for name, value in {"Content-Length": str(len(data)), **headers, "Connection": "close"}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if fault == "truncate" else data)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = handle_request

    with serve_http(Handler) as url:
        yield url


@contextmanager
def serve_http(handler):
    """Yield the URL of a loopback server that runs `handler` in threads."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{http_server.server_port}"
        finally:
            http_server.shutdown()


def upload_tree(directory, uri):
    from corpuscle.storage import s3

    bucket, prefix = s3.split_uri(uri)
    for path in directory.rglob("*"):
        if path.is_file():
            s3.get_client().put_object(
                Bucket=bucket, Key=prefix + path.relative_to(directory).as_posix(), Body=path.read_bytes()
            )
