import logging
import socket

import psutil
import pytest

from corpuscle.flows.refresh_stages import IngestPipeline, IngestRequest
from corpuscle.ray_jobs.log_forwarding import get_log_target
from corpuscle.ray_jobs.task_executor import RayExecutor
from corpuscle.schemas.errors import UnavailableError
from tests.support.files import write_tree
from tests.support.service import wait_until


@pytest.fixture(scope="module")
def executor():
    with RayExecutor() as executor:
        yield executor


def test_copies_in_different_batches_are_parsed_once(executor, corpus, tmp_path):
    docs = write_tree(tmp_path / "docs", {f"{n}.txt": "the same words\n" * 10_000 for n in range(4)})
    report = IngestPipeline(corpus.settings, IngestRequest(str(docs), vectors=False)).run_stages(executor)
    assert (report.parsed, report.statuses) == (1, {"ok": 4})


def test_worker_error_preserves_its_message(executor):
    def raise_outage(job):
        raise UnavailableError("the store is down")

    with pytest.raises(UnavailableError, match=r"^the store is down$"):
        list(executor.run_jobs(raise_outage, [1]))


@pytest.mark.parametrize("level", [logging.DEBUG, logging.WARNING])
def test_worker_log_records_reach_the_driver_at_its_level(executor, caplog, level):
    def log_records(job):
        logging.getLogger("other_library").warning("not forwarded")
        logging.getLogger("corpuscle.example").debug("started job %d", job)
        logging.getLogger("corpuscle.example").warning("finished job %d", job)

    caplog.set_level(level, "corpuscle")
    list(executor.run_jobs(log_records, [7]))
    wait_until(lambda: "finished job 7" in caplog.text)
    expected = [(logging.DEBUG, "started job 7"), (logging.WARNING, "finished job 7")]
    received = [(record.levelno, record.message) for record in caplog.records if record.name == "corpuscle.example"]
    assert received == [record for record in expected if record[0] >= level]
    assert "not forwarded" not in caplog.text


def test_log_server_listens_on_loopback_and_rejects_a_wrong_token(executor):
    executor.connect_to_cluster()
    target = get_log_target()
    assert target.host == "127.0.0.1"
    with socket.create_connection((target.host, target.port), timeout=30) as connection:
        connection.sendall(b"x" * len(target.token))
        assert connection.recv(1) == b""


def test_private_cluster_starts_no_dashboard_process(executor):
    executor.connect_to_cluster()
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children() if child.status() != "zombie"]
    assert any("raylet" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)


def test_gpu_job_times_out_when_the_cluster_has_no_gpu(executor):
    if executor.gpu_count:
        pytest.skip("requires a machine without a GPU")
    with pytest.raises(UnavailableError, match="no GPU for"):
        list(RayExecutor(gpu_count=1, wait_seconds=0.3).run_jobs(str, [1], gpu=True))
