"""A command that is terminated, or cannot start Ray, prints one line and leaves no process."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid

import psutil
import pytest

from tests.support.chat import run_chat_server
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.processes import CORPUSCLE, find_free_port

TIMEOUT_SECONDS = 240


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class TrackedCommand:
    """Tracks a command's descendants by an inherited variable, so that orphans are found too."""

    def __init__(self, program, *arguments, **environment):
        self.marker = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [*program, *map(str, arguments)],
            env={**os.environ, "TERMINATION_TEST": self.marker, "SPT_NOENV": "1", **environment},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def find_processes(self):
        processes = psutil.process_iter(["environ", "name"])
        return [
            process for process in processes if (process.info["environ"] or {}).get("TERMINATION_TEST") == self.marker
        ]

    def assert_exits(self, expected_code, expected_text):
        stderr = self.process.communicate(timeout=TIMEOUT_SECONDS)[1]
        assert (self.process.returncode, len(stderr.splitlines())) == (expected_code, 1), stderr
        assert expected_text in stderr
        wait_until(lambda: not self.find_processes(), timeout_seconds=20)  # an orphaned Ray agent lasts a minute


def build_patched_cli(setup_code):
    return [sys.executable, "-c", f"{setup_code}\nfrom corpuscle.cli.main import main\nmain()"]


@pytest.mark.parametrize(("phase", "send_signal"), [("start-up", os.kill), ("parsing", os.killpg)])
def test_sigterm_exits_with_143_and_the_rerun_resumes(corpus, tmp_path, phase, send_signal):
    source = write_tree(tmp_path / "docs", {f"{n}.txt": f"Line {n} of the lease.\n" * 4000 for n in range(20)})
    command = TrackedCommand(CORPUSCLE, "ingest", source, "--corpus", corpus.store.uri)

    def has_reached_phase():
        assert command.process.poll() is None
        if phase == "parsing":
            return any((tmp_path / "corpus").glob("runs/**/batch-*.json"))
        return any(process.info["name"] == "gcs_server" for process in command.find_processes())

    wait_until(has_reached_phase)
    send_signal(command.process.pid, signal.SIGTERM)
    command.assert_exits(143, "terminated by SIGTERM")
    report = run_ingest(corpus, source, vectors=False)
    assert report.statuses == {"ok": 20}
    assert (report.parsed < 20) == (phase == "parsing")


def test_sigterm_during_a_scan_exits_with_143(corpus, tmp_path):
    """A scan starts Ray inside its flow, after Prefect has installed a signal handler."""
    run_ingest(corpus, write_tree(tmp_path / "docs", {"a.txt": "The lease"}), vectors=False)
    requested = threading.Event()
    finished = threading.Event()

    def handle_request(request):
        requested.set()
        finished.wait(TIMEOUT_SECONDS)
        return {}

    with run_chat_server(handle_request) as llm_url:
        arguments = "scan", "about leases", "--corpus", corpus.store.uri, "--llm-url", llm_url
        command = TrackedCommand(CORPUSCLE, *arguments)
        try:
            wait_until(lambda: requested.is_set() or command.process.poll() is not None)
            command.process.terminate()
            command.assert_exits(143, "terminated by SIGTERM")
        finally:
            finished.set()


@pytest.mark.parametrize("name", ["ingest", "serve"])
def test_ray_startup_timeout_prints_one_line(corpus, tmp_path, name):
    source = write_tree(tmp_path / "docs", {"a.txt": "first"})
    run_ingest(corpus, source, vectors=False)
    # Raises what Node.__init__ does after 30 s, at the same point: the GCS and the raylet are running.
    program = build_patched_cli(
        "import corpuscle.ray_jobs.cluster, ray\n"
        "def get_node(*arguments): raise Exception('The current node timed out during startup.')\n"
        "ray._private.services.get_node = get_node"
    )
    arguments = [source] if name == "ingest" else ["--port", find_free_port()]
    command = TrackedCommand(program, name, *arguments, "--corpus", corpus.store.uri, CORPUSCLE_TOKEN=uuid.uuid4().hex)
    command.assert_exits(1, "Ray timed out during start-up")


def test_full_temp_directory_prints_one_line(corpus, tmp_path):
    (temp_directory := tmp_path / "full").mkdir()
    script = 'mount -t tmpfs -o size=4k tmpfs "$TMPDIR" && head -c 4096 /dev/zero > "$TMPDIR/filler" && exec "$@"'
    with_full_disk = ["unshare", "--mount", "sh", "-c", script, "sh"]
    environment = {**os.environ, "TMPDIR": str(temp_directory)}
    if not shutil.which("unshare") or subprocess.run([*with_full_disk, "true"], env=environment).returncode:
        pytest.skip("requires permission to mount a tmpfs")
    source = write_tree(tmp_path / "docs", {"a.txt": "first"})
    arguments = "ingest", source, "--corpus", corpus.store.uri
    command = TrackedCommand([*with_full_disk, *CORPUSCLE], *arguments, TMPDIR=str(temp_directory))
    command.assert_exits(1, f"{temp_directory} is full")
