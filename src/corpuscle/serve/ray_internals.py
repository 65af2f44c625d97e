"""Every use of Ray Serve's private names. Serve has no public equivalent of these; check them when upgrading Ray."""

from typing import Any

from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle


def get_http_address() -> tuple[str | None, int]:
    """Return the host and port of the running Serve instance."""
    client = _get_global_client()
    assert client
    return client.http_config.host, client.http_config.port


def get_unchecked_handle(name: str) -> DeploymentHandle[Any]:
    """Return a handle to the deployment `name` of this replica's application, which need not exist yet."""
    return serve.get_deployment_handle(name, _check_exists=False)
