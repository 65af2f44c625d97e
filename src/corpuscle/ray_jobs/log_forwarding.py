"""Forwards the `corpuscle` logger's records from Ray workers, actors and Serve replicas to the driver.

The driver passes `get_log_target()` to each remote process, which calls `forward_logs`. Records travel as JSON lines
over TCP, because Ray's `log_to_driver` needs its log monitor process, loses levels and includes every library's output.
"""

import functools
import json
import logging
import logging.handlers
import secrets
import socket
import socketserver
import threading
from contextlib import suppress
from typing import NamedTuple

import ray

_PACKAGE_LOGGER = logging.getLogger("corpuscle")
_logger = logging.getLogger(__name__)
_RECORD_FIELDS = ("name", "levelno", "levelname", "created", "msecs", "process", "pathname", "lineno", "funcName")
_AUTHENTICATION_TIMEOUT_SECONDS = 10


class LogTarget(NamedTuple):
    """The driver's log server, and the lowest level that the driver logs."""

    host: str
    port: int
    token: str
    level: int


class _ForwardingHandler(logging.handlers.SocketHandler):
    """Connects at the first record. While the driver is unreachable, it drops records and reconnects with backoff."""

    def __init__(self, target: LogTarget) -> None:
        super().__init__(target.host, target.port)
        self.target = target

    def makeSocket(self, timeout: float = 1) -> socket.socket:
        """Connect to the driver, and send the token."""
        connection = super().makeSocket(timeout)
        connection.sendall(self.target.token.encode())
        return connection

    def makePickle(self, record: logging.LogRecord) -> bytes:
        """Serialize `record` as JSON, since unpickling data from a socket could run arbitrary code."""
        fields = {name: getattr(record, name) for name in _RECORD_FIELDS}
        return json.dumps({**fields, "msg": self.format(record)}).encode() + b"\n"


class _LogServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.token = secrets.token_hex(16)
        super().__init__((host, 0), _RecordReceiver)


class _RecordReceiver(socketserver.StreamRequestHandler):
    server: _LogServer
    timeout = _AUTHENTICATION_TIMEOUT_SECONDS

    def handle(self) -> None:
        """Check the token, then log each record that the connection delivers."""
        expected_token = self.server.token.encode()
        with suppress(OSError, ValueError):  # a worker can be killed in the middle of a record
            if not secrets.compare_digest(self.rfile.read(len(expected_token)), expected_token):
                return
            self.connection.settimeout(None)
            for line in self.rfile:
                record = logging.makeLogRecord(json.loads(line))
                logger = logging.getLogger(record.name)
                if logger.isEnabledFor(record.levelno):
                    logger.handle(record)


@functools.cache
def _start_server(host: str) -> _LogServer | None:
    try:
        server = _LogServer(host)
    except OSError as error:
        _logger.warning("cannot listen on %s for the logs of Ray workers: %s", host, error.strerror)
        return None
    threading.Thread(target=server.serve_forever, name="worker-logs", daemon=True).start()
    return server


def _find_forwarding_handler() -> _ForwardingHandler | None:
    return next((handler for handler in _PACKAGE_LOGGER.handlers if isinstance(handler, _ForwardingHandler)), None)


def get_log_target() -> LogTarget | None:
    """Return where the remote processes that this process starts should send records. Ray must be connected."""
    if handler := _find_forwarding_handler():  # a Serve replica's tasks log directly to the replica's driver
        return handler.target
    host = ray.util.get_node_ip_address()  # a loopback address on a private cluster
    if (server := _start_server(host)) is None:
        return None
    return LogTarget(host, server.server_address[1], server.token, _PACKAGE_LOGGER.getEffectiveLevel())


def forward_logs(target: LogTarget | None) -> None:
    """Send this remote process's records to `target` from now on. Repeated calls with one target do nothing."""
    handler = _find_forwarding_handler()
    if target is None or (handler and handler.target == target):
        return
    if handler:
        _PACKAGE_LOGGER.removeHandler(handler)
        handler.close()
    _PACKAGE_LOGGER.addHandler(_ForwardingHandler(target))
    _PACKAGE_LOGGER.setLevel(target.level)
    if logging.lastResort:  # keeps warnings in Ray's log files, in case the driver is unreachable
        _PACKAGE_LOGGER.addHandler(logging.lastResort)
