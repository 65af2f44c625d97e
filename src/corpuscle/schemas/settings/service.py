"""Settings of the tools and the HTTP service."""

from pydantic import BaseModel, Field, SecretStr


class ServiceSettings(BaseModel):
    """Tool and service settings."""

    path_patterns: tuple[str, ...] = Field(
        (),
        description="Patterns that turn folder names into fields for `--where`, such as `{client}/{year}/**`. They "
        "apply to every call.",
    )
    grep_seconds: float = Field(30, gt=0, description="The maximum time that `grep` may spend matching.")
    token: SecretStr | None = Field(
        None,
        description="The operator's token. It needs at least 16 characters unless the service listens on loopback. If "
        "unset, `serve` generates one and prints it.",
    )
    shards: int = Field(
        0, ge=0, le=1024, description="The number of replicas to distribute the segments over. Flag: `--shards`."
    )
    shard_seconds: float = Field(
        120, gt=0, description="How long a call waits for one shard replica before it tries the next."
    )
    max_requests: int = Field(
        64,
        ge=1,
        description="The maximum number of concurrent requests, shared fairly among users. The hosted model's routes "
        "have a separate limit of four times this.",
    )
    client_timeout_seconds: float = Field(
        30, gt=0, description="How long a client may stall while it sends a body or reads a response."
    )
