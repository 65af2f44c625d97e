"""Runs `corpuscle` in a subprocess and measures its wall time and memory."""

import json
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.processes import CORPUSCLE


class CommandResult(NamedTuple):
    seconds: float
    peak_bytes: int  # of the whole process tree, including Ray workers
    driver_bytes: int
    result: dict


def get_private_bytes(pid):
    """Return the resident memory of `pid`, excluding file mappings, which the kernel can evict."""
    with suppress(OSError):
        return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", Path(f"/proc/{pid}/status").read_text())))
    return 0


def list_process_tree(pid):
    """Return `pid` and the ids of its descendants."""
    with suppress(psutil.Error):
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    return [pid]


def run_command(*arguments):
    """Run `corpuscle ARGUMENTS --json`, sampling its memory until it exits."""
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        started = time.monotonic()
        peak_bytes = 0
        driver_bytes = 0
        pids = []
        listed_at = 0
        process = subprocess.Popen([*CORPUSCLE, *map(str, arguments), "--json"], stdout=stdout, stderr=stderr)
        while process.poll() is None:
            if (now := time.monotonic()) - listed_at > 1:
                pids = list_process_tree(process.pid)
                listed_at = now
            sizes = list(map(get_private_bytes, pids))
            peak_bytes = max(peak_bytes, sum(sizes))
            driver_bytes = max(driver_bytes, sizes[0])
            time.sleep(min(0.1, 0.005 + (now - started) / 100))
        seconds = time.monotonic() - started
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise RuntimeError(f"corpuscle {' '.join(map(str, arguments))}: {stderr.read().decode()[-2000:]}")
        return CommandResult(seconds, peak_bytes, driver_bytes, json.load(stdout))
