"""The headers, timeouts and credentials of the S3 client."""

import io
import json
import os
import pickle
import threading
from http.server import BaseHTTPRequestHandler

import pytest
from botocore.awsrequest import AWSResponse
from urllib3 import HTTPResponse

from corpuscle import Corpus
from corpuscle.ingest.executor import LocalExecutor
from corpuscle.schemas.errors import BadRequestError, UnavailableError
from corpuscle.schemas.settings.s3 import S3Options
from corpuscle.storage import s3
from corpuscle.storage.locations import open_store
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.s3 import run_faulty_proxy, serve_http, upload_tree


class PicklingExecutor(LocalExecutor):
    """Gives each stage a copy of its job, as Ray does."""

    def run_jobs(self, stage, jobs, gpu=False):
        return ((job, stage(pickle.loads(pickle.dumps(job)))) for job in jobs)


def test_store_that_rejects_checksum_headers_works_by_default(bucket, s3_environment, monkeypatch):
    def reject_checksums(request):
        """B2 and GCS reject these headers, and GCS requires Content-MD5 for DeleteObjects."""
        names = [name.lower() for name in request.headers]
        if any(name.startswith(("x-amz-checksum-", "x-amz-sdk-checksum-", "x-amz-trailer")) for name in names):
            return 400, "InvalidArgument"
        is_upload = request.command == "PUT" or request.path.endswith("?delete")
        return (400, "InvalidRequest") if is_upload and "content-md5" not in names else None

    monkeypatch.setattr("corpuscle.storage.s3_store._MAX_PUT_BYTES", 100)
    objects = {"a/small": b"data", "a/empty": b"", "a/multipart": os.urandom(9 * 1024**2)}
    with run_faulty_proxy(s3_environment["AWS_ENDPOINT_URL"], reject_checksums) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        store = open_store(bucket)
        for key, data in objects.items():
            assert store.create_object(key, data) and store.get_object(key) == data
        store.delete_objects(list(objects))
        assert store.list_objects("a/") == []


def test_aws_keeps_its_default_checksums(s3_environment, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert s3.get_client().meta.config.response_checksum_validation == "when_supported"


def test_store_without_conditional_writes_is_rejected(bucket, s3_environment, monkeypatch):
    with run_faulty_proxy(s3_environment["AWS_ENDPOINT_URL"], lambda request: (501, "NotImplemented")) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(UnavailableError, match="does not implement If-None-Match"):
            open_store(bucket).create_object("a/b", b"")


def test_requester_pays_header_is_sent_with_every_request(bucket, s3_environment, tmp_path, monkeypatch):
    upload_tree(write_tree(tmp_path / "docs", {"a.txt": "text a", "b.txt": "text b"}), f"{bucket}/docs")

    def require_payer(request):
        is_paid = request.headers["x-amz-request-payer"] == "requester" or request.path.endswith("?versioning")
        return None if is_paid else (403, "AccessDenied")

    with run_faulty_proxy(s3_environment["AWS_ENDPOINT_URL"], require_payer) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(UnavailableError):
            run_ingest(Corpus(f"{bucket}/corpus"), f"{bucket}/docs", vectors=False)
        corpus = Corpus(f"{bucket}/corpus", s3_requester_pays=True)
        assert run_ingest(corpus, f"{bucket}/docs", PicklingExecutor(), vectors=False).statuses == {"ok": 2}
        corpus.write("/notes/c.md", "text c")
        corpus.hold("/docs/a.txt")
        corpus.purge("/docs/b.txt")
        corpus.compact(full=True)
        corpus.gc(keep_days=0)
        assert corpus.verify().ok and corpus.view().grep("text").total == 2


def test_encryption_headers_are_sent_only_with_uploads(s3_environment):
    options = Corpus("s3://firm/corpus", s3_sse_kms_key_id="key-1").settings.s3_options
    assert options == S3Options(sse="aws:kms", sse_kms_key_id="key-1")
    client, headers = s3.get_client("", options), {}

    def record_headers(request, event_name, **_):
        values = [value for name, value in sorted(request.headers.items()) if "server-side-encryption" in name]
        headers[event_name.rpartition(".")[2]] = values
        return AWSResponse(request.url, 200, {}, HTTPResponse(io.BytesIO(b"<R/>"), preload_content=False))

    client.meta.events.register("before-send.s3", record_headers)
    store = open_store("s3://firm/corpus", options)
    store.create_object("a/b", b"data")
    store.get_object("a/b")
    client.create_multipart_upload(Bucket="firm", Key="a")
    expected = [b"aws:kms", b"key-1"]
    assert headers == {"PutObject": expected, "CreateMultipartUpload": expected, "GetObject": []}
    with pytest.raises(BadRequestError, match="s3_sse_kms_key_id requires"):
        Corpus("s3://firm/corpus", s3_sse="AES256", s3_sse_kms_key_id="key-1")


def test_silent_server_times_out_after_three_attempts(bucket, s3_environment, monkeypatch):
    monkeypatch.setattr(s3, "_READ_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda self, context: 0)
    paths, finished = [], threading.Event()

    def block_response(request):
        paths.append(request.path)
        finished.wait()
        return "reset"

    with run_faulty_proxy(s3_environment["AWS_ENDPOINT_URL"], block_response) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        try:
            with pytest.raises(UnavailableError, match="timeout"):
                open_store(bucket).get_object("a/b")
        finally:
            finished.set()
    # Services from earlier tests may still poll their own buckets through the proxy.
    assert 0 < sum(path.endswith("/a/b") for path in paths) <= 3


@pytest.mark.parametrize("failure_count", [4, 100])
def test_instance_credentials_lookup_is_retried(bucket, s3_environment, monkeypatch, failure_count):
    failures = iter(range(failure_count))
    credentials = {
        "Code": "Success",
        "AccessKeyId": s3_environment["AWS_ACCESS_KEY_ID"],
        "SecretAccessKey": s3_environment["AWS_SECRET_ACCESS_KEY"],
        "Token": "",
        "Expiration": "2099-01-01T00:00:00Z",
    }
    bodies = {
        "/latest/api/token": "token",
        "/latest/meta-data/iam/security-credentials/": "role",
        "/latest/meta-data/iam/security-credentials/role": json.dumps(credentials),
    }

    class MetadataHandler(BaseHTTPRequestHandler):
        def handle_request(self):
            is_throttled = next(failures, None) is not None
            self.send_response_only(429 if is_throttled else 200 if self.path in bodies else 404)
            self.end_headers()
            self.wfile.write(bodies.get(self.path, "").encode())

        do_GET = do_PUT = handle_request

    monkeypatch.setattr(s3, "_CREDENTIALS_BACKOFF_SECONDS", 0)
    with serve_http(MetadataHandler) as url, monkeypatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", url)
        for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
            patch.setenv(name, os.devnull)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
            patch.delenv(name)
        if failure_count == 100:
            with pytest.raises(UnavailableError, match="no credentials"):
                open_store(bucket).create_object("a/b", b"data")
        else:
            assert open_store(bucket).create_object("a/b", b"data")
