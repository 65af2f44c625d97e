"""Starts a private Prefect server. This module does not import Prefect, so the server starts in the background.

Prefect's own ephemeral server would outlive a killed run, has no password, and imports the whole server into this
process.
"""

import functools
import logging
import os
import secrets
import socket
import subprocess
import sys
from typing import NamedTuple

_logger = logging.getLogger(__name__)


class PrivateServer(NamedTuple):
    """The address, credentials and process of a private server."""

    url: str  # the socket is already listening, so requests block until the server is up
    auth_string: str
    process: subprocess.Popen[bytes]


@functools.cache
def start_server() -> PrivateServer:
    """Start the server without waiting for it. It exits when this process does."""
    _logger.info("starting a private Prefect server")
    # The server opens the user's own Prefect database, which may contain secrets.
    auth_string = f"corpuscle:{secrets.token_hex(16)}"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "corpuscle.flows.temporary_server", str(listener.fileno())],
            env={**os.environ, "PREFECT_UI_ENABLED": "0", "PREFECT_SERVER_API_AUTH_STRING": auth_string},
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that it survives Ctrl-C and records the interrupted run
        )
        return PrivateServer(f"http://127.0.0.1:{listener.getsockname()[1]}/api", auth_string, process)
