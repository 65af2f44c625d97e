"""Selects the Prefect server: the configured one, or else a private one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

from corpuscle.flows import private_server
from corpuscle.schemas.errors import UnavailableError, summarize_error

_STARTUP_TIMEOUT_SECONDS = 180


def _check_server() -> None:
    """Fail fast if the server is unreachable. Prefect's client would back off for a minute, then print a traceback."""
    if url := get_current_settings().api.url:
        try:
            httpx.get(f"{url.rstrip('/')}/health", timeout=5)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol) as error:
            if "CERTIFICATE" not in str(error):  # Prefect has its own TLS trust settings
                raise UnavailableError(
                    f"cannot reach Prefect at {url} ({summarize_error(error)}); check or unset PREFECT_API_URL"
                ) from error


@contextmanager
def use_prefect_server() -> Iterator[None]:
    """Run the block against the configured Prefect server, or start a private one for it."""
    if get_current_settings().api.url:
        _check_server()
        yield
        return
    server = private_server.start_server()
    try:
        httpx.get(f"{server.url}/health", timeout=_STARTUP_TIMEOUT_SECONDS, trust_env=False).raise_for_status()
    except httpx.HTTPError as error:
        server.process.kill()
        private_server.start_server.cache_clear()
        raise UnavailableError(
            f"Prefect did not start with its home at {get_current_settings().home}; "
            "`prefect server start` shows why, or set PREFECT_HOME to an empty directory"
        ) from error
    _bypass_proxy()
    with temporary_settings({PREFECT_API_URL: server.url, PREFECT_API_AUTH_STRING: server.auth_string}):
        yield


def _bypass_proxy() -> None:
    """Add 127.0.0.1 to `no_proxy`, as Prefect's client sends even loopback requests through a configured proxy."""
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if no_proxy != "*" and "127.0.0.1" not in no_proxy.split(","):
        os.environ["no_proxy"] = f"{no_proxy},127.0.0.1".lstrip(",")
