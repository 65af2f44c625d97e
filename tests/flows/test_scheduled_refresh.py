"""Recovery after killing real processes: the driver, a cluster node under a Prefect deployment, and the S3 server."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from corpuscle import Corpus
from corpuscle.schemas.errors import UnavailableError
from corpuscle.storage import snapshots
from tests.support.corpora import inject_concurrent_writer, read_file_table, read_texts
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.processes import CORPUSCLE, find_free_port, is_responding, run_server_process
from tests.support.s3 import HAS_MINIO, run_s3_server, upload_tree

BIN_DIRECTORY = Path(sys.executable).parent
DEPLOYMENTS_FILE = Path(__file__).parents[2] / "infra/prefect.yaml"
NOTES = {f"{n // 50}/{n}.txt": f"Note {n % 350}." + " " * 6000 for n in range(400)}  # padded, to fill many batches


def wait_until(condition, timeout_seconds=240):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def has_finished_a_batch(corpus):
    return any("/batch-" in stored.key for stored in corpus.store.list_objects("runs/"))


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_with_children(pid):
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_a_killed_driver_leaves_no_server_and_is_resumed(corpus, tmp_path):
    docs = write_tree(tmp_path / "docs", NOTES)
    with subprocess.Popen([*CORPUSCLE, "ingest", docs, "--corpus", corpus.store.uri, "--no-vectors"]) as driver:
        wait_until(lambda: has_finished_a_batch(corpus) or driver.poll())
        children = psutil.Process(driver.pid).children(recursive=True)
        (prefect,) = (child for child in children if is_running(child) and "temporary_server" in str(child.cmdline()))
        driver.kill()
    wait_until(lambda: not is_running(prefect), 30)
    for child in children:  # Ray's processes also exit by themselves, but some take a minute
        with suppress(psutil.NoSuchProcess):
            child.kill()
    report = run_ingest(corpus, docs, vectors=False)
    assert report.resumed > 0 and report.parsed < 350
    assert (report.statuses, snapshots.load_snapshot(corpus.store).segments[0].document_count) == ({"ok": 400}, 350)


@pytest.mark.skipif(not HAS_MINIO, reason="moto loses its data when it stops")
def test_a_run_that_loses_the_s3_server_is_resumed(tmp_path, monkeypatch):
    from corpuscle.storage import s3

    port = find_free_port()
    docs = write_tree(tmp_path / "docs", {"first.txt": "first"})
    monkeypatch.setattr("botocore.endpoint.time", type("NoPauses", (), {"sleep": lambda seconds: None}))
    with run_s3_server(tmp_path / "s3", port) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        s3.get_client().create_bucket(Bucket="firm")
        run_ingest(corpus := Corpus("s3://firm/corpus"), docs, vectors=False)
        (minio,) = (child for child in psutil.Process().children() if f"127.0.0.1:{port}" in child.cmdline())
        with (
            inject_concurrent_writer(minio.kill, at="documents/"),
            pytest.raises(UnavailableError, match="cannot reach"),
        ):
            run_ingest(corpus, write_tree(docs, NOTES), vectors=False)
    with run_s3_server(tmp_path / "s3", port):
        assert read_texts(corpus) == {"/docs/first.txt": "first"}
        report = run_ingest(corpus, docs, vectors=False)
        assert (report.resumed, report.parsed, report.statuses, corpus.verify().ok) == (400, 0, {"ok": 401}, True)


@contextmanager
def run_ray_node(directory, env, *options):
    """Run a Ray node with its own working directory and cache."""
    (directory / "cache").mkdir(parents=True)
    (directory / "cache/models").symlink_to(Corpus().settings.cache_directory / "models")
    command = [
        BIN_DIRECTORY / "ray",
        "start",
        "--block",
        "--node-ip-address=127.0.0.1",
        "--object-store-memory=200000000",
    ]
    env = {**os.environ, **env, "CORPUSCLE_CACHE_DIR": str(directory / "cache")}
    with subprocess.Popen([*command, *options], env=env, cwd=directory, stdout=subprocess.DEVNULL) as node:
        try:
            yield node
        finally:
            with suppress(psutil.NoSuchProcess):
                kill_with_children(node.pid)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_deployed_refresh_survives_the_loss_of_its_worker_node(bucket, tmp_path):
    source = f"{bucket}/docs"
    deployed_corpus = Corpus(f"{bucket}/corpus")
    reference_corpus = Corpus(tmp_path / "clean")
    upload_tree(write_tree(tmp_path / "first", {"first.txt": "first"}), source)
    for corpus in (deployed_corpus, reference_corpus):
        run_ingest(corpus, source)
    upload_tree(write_tree(tmp_path / "docs", NOTES), source)

    ray_port = find_free_port()
    prefect_port = find_free_port()
    api_url = f"http://127.0.0.1:{prefect_port}/api"
    env = {
        "CORPUSCLE_CORPUS": deployed_corpus.store.uri,
        "PREFECT_API_URL": api_url,
        "PREFECT_HOME": str(tmp_path / "prefect"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_WORKER_QUERY_SECONDS": "1",
        "RAY_ADDRESS": f"127.0.0.1:{ray_port}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # a private Ray earlier in this process turns it off
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_health_check_period_ms": "500",
        "http_proxy": f"http://127.0.0.1:{find_free_port()}",  # or Ray's head queries the cloud metadata address
        "no_proxy": "127.0.0.1,localhost",
    }

    def run_prefect(*arguments):
        command = [BIN_DIRECTORY / "prefect", *arguments]
        process = subprocess.run(command, env={**os.environ, **env}, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr

    def get_run_state(run_id):
        return httpx.get(f"{api_url}/flow_runs/{run_id}", timeout=60).json()["state_type"]

    head_node = "--head", f"--port={ray_port}", "--num-cpus=0", "--include-dashboard=false"
    worker_node = "--num-cpus=1", f"--address={env['RAY_ADDRESS']}"
    with ExitStack() as stack:
        enter_context = stack.enter_context
        env["RAY_TMPDIR"] = enter_context(
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        )  # short, for socket paths
        enter_context(run_ray_node(tmp_path / "head", env, *head_node))
        enter_context(
            run_server_process(
                [BIN_DIRECTORY / "prefect", "server", "start", "--no-ui", "--port", prefect_port],
                lambda: is_responding(f"{api_url}/health"),
                env,
            )
        )
        wait_until(lambda: is_listening(ray_port))
        killed_node = enter_context(run_ray_node(tmp_path / "killed", env, *worker_node))
        run_prefect("work-pool", "create", "corpuscle", "--type", "process")
        run_prefect("--no-prompt", "deploy", "--all", "--prefect-file", DEPLOYMENTS_FILE)
        deployment = httpx.get(f"{api_url}/deployments/name/refresh/nightly").json()
        assert deployment["schedules"][0]["schedule"]["cron"] == "0 2 * * *"

        def create_flow_run():
            url = f"{api_url}/deployments/{deployment['id']}/create_flow_run"
            return wait_until(lambda: httpx.post(url, json={}, timeout=60).json().get("id"))  # the server may be busy

        run_id = create_flow_run()
        log = enter_context((tmp_path / "worker.log").open("w"))
        enter_context(
            run_server_process(
                [BIN_DIRECTORY / "prefect", "worker", "start", "--pool", "corpuscle"], lambda: True, env, log
            )
        )
        wait_until(
            lambda: (
                has_finished_a_batch(deployed_corpus)
                or killed_node.poll()
                or get_run_state(run_id) in ("FAILED", "CRASHED")
            )
        )
        assert (killed_node.poll(), get_run_state(run_id)) == (None, "RUNNING")
        kill_with_children(killed_node.pid)
        assert len(read_texts(deployed_corpus)) == 1
        overlapping_run_id = create_flow_run()
        wait_until(lambda: get_run_state(overlapping_run_id) == "CANCELLED")
        enter_context(run_ray_node(tmp_path / "replacement", env, *worker_node))
        wait_until(lambda: get_run_state(run_id) != "RUNNING")
        assert get_run_state(run_id) == "COMPLETED", (tmp_path / "worker.log").read_text()
        (artifact,) = httpx.post(f"{api_url}/artifacts/filter", json={}).json()
        assert "400 added" in artifact["data"]

    def read_tables(corpus):
        segments = snapshots.load_snapshot(corpus.store).segments
        refs = [ref for segment in segments for ref in (segment.documents, segment.chunks, segment.vectors.table)]
        return [read_file_table(corpus), *map(corpus.store.read_table, refs)]

    run_ingest(reference_corpus, source)
    for actual, expected in zip(read_tables(deployed_corpus), read_tables(reference_corpus), strict=True):
        assert actual.drop("vector", strict=False).equals(expected.drop("vector", strict=False))
        if "vector" in actual:  # rounding depends on which texts are embedded together
            assert actual["vector"].to_numpy() == pytest.approx(expected["vector"].to_numpy(), abs=0.01)
