import json
import os
import shutil
import socket
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from botocore.client import BaseClient
from botocore.exceptions import ClientError

from corpuscle import Corpus
from corpuscle.diagnostics import compute_checks, storage_checks
from corpuscle.diagnostics.runner import CHECKS, Check, run_checks
from corpuscle.diagnostics.worker import run_check
from corpuscle.sources.local_source import LocalSource
from corpuscle.storage import s3
from tests.support.chat import run_chat_server
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.models import TINY_CHAT_MODEL
from tests.support.processes import find_free_port, run_cli
from tests.support.s3 import upload_tree

CHECKS_BY_NAME = {check.name: check for check in CHECKS}


def run_inline(name, corpus):
    return run_check(CHECKS_BY_NAME[name], corpus.settings)


def assert_fails(result, *expected_texts):
    assert not result.ok and all(text in result.detail for text in expected_texts), result


def list_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


def intercept_s3(monkeypatch, intercept):
    send = BaseClient._make_api_call

    def send_intercepted(client, operation, parameters):
        intercept(operation, parameters)
        return send(client, operation, parameters)

    monkeypatch.setattr(BaseClient, "_make_api_call", send_intercepted)


@pytest.fixture
def silent_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def versioned_bucket(bucket):
    s3.get_client().put_bucket_versioning(Bucket=bucket[5:], VersioningConfiguration={"Status": "Enabled"})
    return bucket


def test_healthy_installation_passes_and_corpus_is_unchanged(corpus, view_of):
    view_of({"memo.txt": "The rent is due."})
    before = list_tree(corpus.store.uri)
    with run_chat_server(lambda request: {"status": "ready"}) as url:
        process = run_cli("doctor", "--corpus", corpus.store.uri, "--llm-url", url, "--json")
    report = json.loads(process.stdout)
    assert [item for item in report["items"] if not item["ok"]] == []
    assert {item["name"] for item in report["items"]} >= {"corpus", "sources", "ray", "gpu", "ocr", "model"}
    assert (process.returncode, report["ok"]) == (0, True)
    assert list_tree(corpus.store.uri) == before


def test_each_failure_is_reported_with_exit_status_1(tmp_path):
    address = f"127.0.0.1:{find_free_port()}"
    environment = {"RAY_ADDRESS": address, "PREFECT_API_URL": f"http://{address}/api", "CORPUSCLE_OCR": "off"}
    process = run_cli("doctor", "--corpus", tmp_path / "new", "--llm-url", address, "--json", env=environment)
    failures = {item["name"]: item["detail"] for item in json.loads(process.stdout)["items"] if not item["ok"]}
    assert failures.keys() == {"ray", "prefect", "model"} and all(address in detail for detail in failures.values())
    assert process.returncode == 1 and len(process.stderr.splitlines()) == 1
    assert not (tmp_path / "new").exists()


def test_hung_or_crashed_check_does_not_hide_the_others(tmp_path, monkeypatch, corpus):
    source = "import os, time\ndef hang(_): time.sleep(600)\ndef crash(_): os._exit(7)\n"
    (tmp_path / "faulty_checks.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    hanging = Check("hang", "faulty_checks:hang", 1, "restart it")
    checks = [hanging, replace(hanging, function="faulty_checks:crash", timeout_seconds=60), CHECKS_BY_NAME["disk"]]
    hung, crashed, disk = run_checks(corpus.settings, checks).items
    assert_fails(hung, "timed out after 1 s; restart it")
    assert_fails(crashed, "status 7")
    assert disk.ok


def test_corpus_path_below_a_file_fails(tmp_path):
    (tmp_path / "file").touch()
    assert_fails(run_inline("corpus", Corpus(tmp_path / "file" / "corpus")), "Not a directory")


def test_store_that_ignores_conditional_writes_fails(bucket, monkeypatch):
    intercept_s3(monkeypatch, lambda _, parameters: parameters.pop("IfNoneMatch", None))
    assert_fails(run_inline("corpus", Corpus(bucket)), "ignores If-None-Match")
    assert s3.get_client().list_objects_v2(Bucket=bucket[5:])["KeyCount"] == 0


def test_versioned_bucket_is_reported_and_keeps_no_probe_version(versioned_bucket):
    result = run_inline("corpus", Corpus(f"{versioned_bucket}/corpus"))
    assert result.ok and "versioned" in result.detail
    assert not {"Versions", "DeleteMarkers"} & s3.get_client().list_object_versions(Bucket=versioned_bucket[5:]).keys()


@pytest.mark.parametrize(
    ("denied_operation", "expected_text"), [("PutObject", "AccessDenied"), ("ListObjectVersions", "versions")]
)
def test_missing_store_permission_fails(versioned_bucket, monkeypatch, denied_operation, expected_text):
    def deny(operation, _):
        if operation == denied_operation:
            raise ClientError({"Error": {"Code": "AccessDenied"}}, operation)

    intercept_s3(monkeypatch, deny)
    assert_fails(run_inline("corpus", Corpus(versioned_bucket)), expected_text)


def test_every_unusable_source_is_named(corpus, tmp_path, monkeypatch):
    for name in ("removed", "emptied", "hung", "healthy"):
        run_ingest(corpus, write_tree(tmp_path / name, {"memo.txt": f"A memo in {name}."}), vectors=False)
    shutil.rmtree(tmp_path / "removed")
    (tmp_path / "emptied" / "memo.txt").unlink()
    released = threading.Event()
    has_entries = LocalSource.has_entries
    monkeypatch.setattr(
        LocalSource, "has_entries", lambda self: released.wait() if self.mount == "/hung" else has_entries(self)
    )
    monkeypatch.setattr(storage_checks, "SOURCE_TIMEOUT_SECONDS", 2)
    result = run_inline("sources", corpus)
    released.set()
    assert_fails(result, "removed does not exist", "emptied is empty", "hung timed out")
    assert "healthy" not in result.detail


def test_source_that_lists_but_denies_reads_fails(corpus, bucket, tmp_path, monkeypatch):
    upload_tree(write_tree(tmp_path / "docs", {"memo.txt": "The rent is due."}), f"{bucket}/docs")
    run_ingest(corpus, f"{bucket}/docs", vectors=False)
    assert run_inline("sources", corpus).ok

    def deny_reads(operation, _):
        if operation == "GetObject":
            raise ClientError({"Error": {"Code": "AccessDenied"}}, operation)

    intercept_s3(monkeypatch, deny_reads)
    assert_fails(run_inline("sources", corpus), "access denied", "grant read access")


def test_full_temporary_directory_fails(corpus, tmp_path, monkeypatch):
    get_usage = shutil.disk_usage
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: get_usage(path)._replace(free=0) if path == tmp_path else get_usage(path)
    )
    assert_fails(run_inline("disk", corpus), f"{tmp_path} has 0 B free", "TMPDIR")


def test_gpu_that_torch_cannot_use_fails(corpus, tmp_path, monkeypatch):
    import torch

    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPU")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA L4 (UUID: GPU-0)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert_fails(run_inline("gpu", corpus), "NVIDIA L4", "LD_LIBRARY_PATH")


def test_tesseract_without_the_language_fails(tmp_path):
    assert_fails(run_inline("ocr", Corpus(tmp_path, ocr="tesseract", ocr_languages="nonexistent")), "install it")


def test_old_prefect_with_new_sqlalchemy_fails(corpus, monkeypatch):
    monkeypatch.setattr("corpuscle.flows.health.version", {"prefect": "3.7.4", "sqlalchemy": "2.1.0"}.get)
    assert_fails(run_inline("prefect", corpus), "sqlalchemy<2.1")


def test_prefect_server_is_checked_with_its_credentials(corpus):
    from prefect.settings import PREFECT_API_AUTH_STRING, temporary_settings

    from corpuscle.flows.server import use_prefect_server

    with use_prefect_server():
        assert "answers" in run_inline("prefect", corpus).detail
        with temporary_settings({PREFECT_API_AUTH_STRING: "corpuscle:wrong"}):
            assert_fails(run_inline("prefect", corpus), "status 401")


def test_hung_model_server_fails(tmp_path, silent_url, monkeypatch):
    monkeypatch.setattr(compute_checks, "MODEL_SERVER_TIMEOUT_SECONDS", 1)
    assert_fails(run_inline("model", Corpus(tmp_path, llm_url=silent_url, llm_model="any")), "not answering")


def test_model_server_that_ignores_the_schema_fails(tmp_path):
    with run_chat_server(lambda request: "I cannot help with that.") as url:
        assert_fails(run_inline("model", Corpus(tmp_path, llm_url=url)), "does not match the JSON schema")


def test_local_model_is_called_but_never_downloaded(tmp_path):
    assert run_inline("model", Corpus(tmp_path, llm_model=TINY_CHAT_MODEL)).ok
    assert_fails(run_inline("model", Corpus(tmp_path, llm_model="example/absent")), "corpuscle models")
