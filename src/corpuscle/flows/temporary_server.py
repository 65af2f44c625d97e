"""The process of a private Prefect server. It exits when its standard input closes, even if its parent was killed."""

import gc
import os
import socket
import sys
import threading


def _exit_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


def _run_server(listener: socket.socket) -> None:
    gc.disable()  # until the server is up: start-up allocates many objects and creates no garbage
    import uvicorn
    from filelock import FileLock
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            home = get_current_settings().home
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(home / "migration.lock"):  # two servers that create one database at once both fail
                await super().startup(sockets)
            gc.freeze()
            gc.enable()

    Server(uvicorn.Config(create_app(ephemeral=True), log_level="error", lifespan="on")).run([listener])


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _run_server(socket.socket(fileno=int(sys.argv[1])))
