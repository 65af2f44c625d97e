"""Runs the API as a Ray Serve application."""

import logging
import secrets
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack

from corpuscle.ray_jobs.cluster import connect_to_ray  # isort: skip (it sets what Ray reads on import)

from pydantic import SecretStr
from ray import serve
from ray.serve.exceptions import RayServeException

from corpuscle.models.chat.hosted_model import register_hosted_model
from corpuscle.ray_jobs.log_forwarding import get_log_target
from corpuscle.ray_jobs.warm_executor import WarmRayExecutor
from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.settings import Settings
from corpuscle.serve.app import LOGGING_CONFIG, build_application
from corpuscle.serve.auth.authenticator import check_token_length
from corpuscle.serve.ray_internals import get_http_address
from corpuscle.serve.vllm import check_vllm_settings
from corpuscle.serve.watch import require_local_source, watch_sources

_logger = logging.getLogger(__name__)

_APPLICATION_NAME = "corpuscle"
_DRAIN_TIMEOUT_SECONDS = 25
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def run_server(settings: Settings, host: str, port: int, watch: bool, print_message: Callable[[str], None]) -> None:
    """Deploy the service on Ray Serve, and block until SIGINT or SIGTERM."""
    check_vllm_settings(settings)
    if watch:
        require_local_source(settings)
    check_token_length(settings, host)
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UnavailableError(
            f"cannot listen on {host}:{port} ({error.strerror}); use another --port or --host"
        ) from error
    if settings.token is None:
        token = secrets.token_urlsafe(24)
        settings = settings.model_copy(update={"token": SecretStr(token)})
        print_message(f"Token: {token}  (set CORPUSCLE_TOKEN to keep one)")
    with connect_to_ray(), ExitStack() as exit_stack:
        _deploy_application(settings, host, port)
        exit_stack.callback(_delete_application)
        stop_event = threading.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop_event.set())
        if watch:
            exit_stack.enter_context(watch_sources(settings, WarmRayExecutor(), print_message))
        if settings.vllm:
            exit_stack.enter_context(
                register_hosted_model(settings, f"{_format_url(_LOOPBACK_BY_WILDCARD.get(host, host), port)}/v1")
            )
        print_message(f"Serving {settings.corpus} at {_format_url(host, port)}")
        stop_event.wait()


def _format_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _require_free_cluster(host: str, port: int) -> None:
    """Reject a running Serve instance that has another address, or an application that this one would replace."""
    running_host, running_port = get_http_address()
    if (running_host, running_port) != (host, port):
        raise UnavailableError(
            f"Serve on this cluster listens on {running_host}:{running_port}; pass that --host and --port"
        )
    if _APPLICATION_NAME in serve.status().applications:
        raise UnavailableError(
            "this Ray cluster already runs Corpuscle; use that service, or stop it with `serve shutdown`"
        )


def _delete_application() -> None:
    """Delete the application with a timeout: a service manager signals Ray too, and Serve then never responds."""
    _logger.info("deleting the Serve application")
    thread = threading.Thread(target=serve.delete, args=[_APPLICATION_NAME], daemon=True)
    thread.start()
    thread.join(_DRAIN_TIMEOUT_SECONDS)


def _deploy_application(settings: Settings, host: str, port: int) -> None:
    _logger.info("deploying the Serve application on %s:%d", host, port)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    try:
        serve.start(http_options={"host": host, "port": port}, logging_config=LOGGING_CONFIG)
        _require_free_cluster(host, port)
        serve.run(build_application(settings, get_log_target()), name=_APPLICATION_NAME)
    except (RuntimeError, RayServeException) as error:
        # The message for a failed replica is its traceback, whose last line is the cause.
        cause = str(error).strip().rpartition("\n")[2].strip()
        raise UnavailableError(f"Ray Serve could not start the service ({cause}); see Ray's logs") from error
