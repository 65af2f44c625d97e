"""Runs the command line and servers as subprocesses."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

CORPUSCLE = [sys.executable, "-m", "corpuscle"]


def find_free_port():
    """Return a free port below the ephemeral range, from which Ray could get it before the server binds it."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", 20_000 + secrets.randbelow(12_000))) as server:
            return server.getsockname()[1]


def run_cli(*arguments, env=None, cwd=None):
    return subprocess.run(
        [*CORPUSCLE, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=300,
    )


def run_cli_json(*arguments, **options):
    process = run_cli(*arguments, "--json", **options)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@contextmanager
def run_server_process(command, is_up, env=None, log=subprocess.DEVNULL):
    """Run `command` for the duration of the context, which is entered once `is_up()` is true."""
    process = subprocess.Popen(list(map(str, command)), env={**os.environ, **(env or {})}, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 180
        while not is_up():
            assert process.poll() is None, f"{command} exited with {process.returncode}"
            assert time.monotonic() < deadline, f"{command} did not start"
            time.sleep(0.1)
        yield process
    finally:
        process.terminate()
        process.wait(60)


def is_responding(url):
    import httpx

    try:
        return httpx.get(url).status_code == 200
    except httpx.TransportError:
        return False
