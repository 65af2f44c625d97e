"""Joins the Ray cluster at RAY_ADDRESS, or starts a private one on this machine."""

import logging
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import psutil

from corpuscle.schemas.errors import UnavailableError, summarize_error

# Ray reads these when it is imported.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # or `uv run` uploads the working directory
if os.environ.get("RAY_ADDRESS", "local") in ("", "local"):
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # listen on loopback only

import ray

from corpuscle.ray_jobs import ray_internals

_LOGGING_OPTIONS: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
_MIN_TEMP_BYTES = 16_000_000  # for port files and logs; without them Ray hangs until its start-up timeout

_logger = logging.getLogger(__name__)


@contextmanager
def connect_to_ray() -> Iterator[None]:
    """Connect to Ray for the duration of the block. An existing connection is reused and left open."""
    if ray.is_initialized():
        yield
        return
    start_time = time.monotonic()
    session_directory = None
    nodes: list[Any] = []
    try:
        with ray_internals.preserve_signal_handlers():
            if (address := os.environ.get("RAY_ADDRESS", "local")) in ("", "local"):
                session_directory = _start_cluster(nodes)
            else:
                _join_cluster(address)
        _logger.info(
            "%s a Ray cluster in %.2f s", "started" if session_directory else "joined", time.monotonic() - start_time
        )
        yield
    finally:
        _shut_down_cluster(nodes)
    if session_directory:  # Ray would leave one directory of logs per run; only a failed run retains its logs
        shutil.rmtree(session_directory, ignore_errors=True)


def _join_cluster(address: str) -> None:
    host, _, port = address.rpartition("://")[2].rpartition(":")
    try:
        if port.isdecimal():  # Ray itself would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        ray.init(address, **_LOGGING_OPTIONS)
    except Exception as error:  # Ray raises plain Exception and RuntimeError for timeouts and version mismatches
        raise UnavailableError(
            f"cannot join Ray at {address} ({summarize_error(error)}); check or unset RAY_ADDRESS"
        ) from error


def _check_free_space(temp_directory: Path) -> None:
    existing_path = next(path for path in (temp_directory, *temp_directory.absolute().parents) if path.exists())
    if (free_bytes := shutil.disk_usage(existing_path).free) < _MIN_TEMP_BYTES:
        raise UnavailableError(
            f"cannot start Ray: the temporary directory {temp_directory} is full ({free_bytes:,} bytes free, "
            f"{_MIN_TEMP_BYTES:,} needed); free some space, or set RAY_TMPDIR to another directory"
        )


def _find_descendants(nodes: list[Any], suspend: bool) -> list[psutil.Process]:
    """Return what the running processes of `nodes` have started. With `suspend`, they can start nothing further."""
    descendants = []
    for node in nodes:
        for pid in ray_internals.list_running_pids(node):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                if suspend:
                    process.suspend()
                descendants += process.children(recursive=True)
    return descendants


def _shut_down_cluster(nodes: list[Any]) -> None:
    """Disconnect, and kill every process of `nodes`.

    `ray.shutdown` knows only of a node that finished starting, and its agents can outlive it while they start.
    """
    descendants = _find_descendants(nodes, suspend=False)
    ray.shutdown()  # first, as a connected driver aborts when its raylet dies
    descendants += _find_descendants(nodes, suspend=True)
    for node in nodes:
        ray_internals.kill_node_processes(node)
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()


def _start_cluster(nodes: list[Any]) -> str:
    """Start a private cluster, append its node to `nodes`, and return its session directory."""
    temp_directory = ray_internals.get_temp_directory()
    _check_free_space(temp_directory)
    if not (os.environ.get("RAY_AUTH_TOKEN_PATH") or Path("~/.ray/auth_token").expanduser().exists()):
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray writes one there, and says so
    with ray_internals.use_minimal_node(nodes), redirect_stdout(None):
        try:
            context: Any = ray.init("local", include_dashboard=False, **_LOGGING_OPTIONS)
        except Exception as error:  # a start-up timeout is a plain Exception
            _check_free_space(temp_directory)
            if re.search("timed out|timeout", str(error), re.IGNORECASE):
                raise UnavailableError(
                    f"Ray timed out during start-up; check this machine's load and the logs in {temp_directory}/ray, "
                    "then rerun the command"
                ) from error
            raise UnavailableError(
                f"cannot start Ray ({summarize_error(error)}); set RAY_TMPDIR to a short, writable path with free space"
            ) from error
    return str(context.address_info["session_dir"])
