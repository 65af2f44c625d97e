"""Every use of Ray Core's private names. Ray has no public option for these; check them when upgrading Ray."""

from collections.abc import Generator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import DEFAULT, patch

from ray._common.utils import get_default_system_temp_dir
from ray._private.node import Node

_SKIPPED_START_METHODS = ("start_api_server", "start_monitor", "start_log_monitor")


def get_temp_directory() -> Path:
    """Return the directory below which Ray creates its session directories."""
    return Path(get_default_system_temp_dir())


@contextmanager
def preserve_signal_handlers() -> Generator[None]:
    """Keep `ray.init` from replacing the program's SIGTERM handler. Ray's C++ handler prints a stack trace."""
    with (
        patch("ray._private.utils.set_sigterm_handler"),
        patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


@contextmanager
def use_minimal_node(nodes: list[Any]) -> Generator[None]:
    """Make `ray.init` start only the processes that run tasks, and append its node to `nodes` before they start.

    Even with `include_dashboard=False`, the dashboard process starts and queries the cloud metadata address. That
    process, the autoscaler, the log monitor and the metrics agent also take two thirds of the start-up time.
    """
    start_head_processes: Any = Node.start_head_processes

    def record_and_start(node: Node) -> None:
        nodes.append(node)
        start_head_processes(node)

    replacements: dict[str, Any] = dict.fromkeys(_SKIPPED_START_METHODS, DEFAULT)
    with (
        patch.multiple(Node, **replacements),
        patch("ray._private.utils.get_dashboard_dependency_error", ImportError),  # as in Ray's minimal installation
        patch.object(Node, "start_head_processes", record_and_start),
    ):
        yield


def list_running_pids(node: Any) -> list[int]:
    """Return the ids of the processes that `node` started and that have not exited."""
    processes = (info.process for info in chain.from_iterable(node.all_processes.values()))
    return [process.pid for process in processes if process.poll() is None]


def kill_node_processes(node: Any) -> None:
    """Kill the processes that `node` started, and wait for them to exit."""
    node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
