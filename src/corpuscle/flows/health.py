"""The Prefect check of `corpuscle doctor`."""

from importlib.metadata import version

import httpx
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings

from corpuscle.schemas.errors import UnavailableError, summarize_error
from corpuscle.schemas.settings import Settings

_REQUEST_TIMEOUT_SECONDS = 20


def _get_release_version(distribution: str) -> tuple[int, ...]:
    return tuple(map(int, version(distribution).split(".")[:2]))


def check_prefect(settings: Settings) -> str:
    """Check that Prefect supports the installed SQLAlchemy, and that a configured server accepts our requests."""
    if _get_release_version("prefect") < (3, 8) and _get_release_version("sqlalchemy") >= (2, 1):
        raise UnavailableError(
            f"a Prefect {version('prefect')} server schedules no runs on SQLAlchemy {version('sqlalchemy')}; "
            "install 'sqlalchemy<2.1', or upgrade Prefect"
        )
    if not (url := get_current_settings().api.url):
        return f"no server is configured, so each run starts a private one (Prefect {version('prefect')})"
    from prefect.client.orchestration import get_client

    public_url = httpx.URL(url).copy_with(userinfo=b"")
    try:
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
            client = get_client({"timeout": _REQUEST_TIMEOUT_SECONDS}, sync_client=True)
            client.read_flows(limit=1)  # unlike /health, it needs the credentials and the server's database
    except (httpx.HTTPError, ValueError) as error:
        cause = (
            f"status {error.response.status_code}"
            if isinstance(error, httpx.HTTPStatusError)
            else summarize_error(error)
        )
        raise UnavailableError(
            f"cannot use Prefect at {public_url} ({cause}); check PREFECT_API_URL and PREFECT_API_AUTH_STRING"
        ) from error
    return f"the server at {public_url} answers"
