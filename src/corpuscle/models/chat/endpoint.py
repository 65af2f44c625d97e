"""HTTP access to a model server: URL normalization, authentication headers and proxies."""

import ipaddress
import json
import re
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

import urllib3
from urllib3.util import Url

from corpuscle.models.chat.liveness import RequestProgress
from corpuscle.schemas.errors import BadRequestError, summarize_error

# Pseudo statuses, for requests that got no complete HTTP response.
UNREACHABLE = 0
TIMED_OUT = 1

_CONNECTION_POOL_SIZE = 1024
_CONNECT_TIMEOUT_SECONDS = 10
_AZURE_API_VERSION = "2024-10-21"
_HTTPS_HOSTS = (".openai.com", ".azure.com", ".azure.us", ".anthropic.com", ".googleapis.com")
_ROUTE_SUFFIX = re.compile(r"/(?:chat/completions|completions|responses|messages|models|api/(?:chat|generate|tags))$")
_AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)$")


class ServerResponse(NamedTuple):
    status: int
    text: str
    retry_after: str = ""

    def parse_object(self) -> dict[str, Any]:
        """Return the JSON object of a successful response, or else an empty dict."""
        try:
            body = json.loads(self.text)
        except ValueError:
            return {}
        return body if self.status == 200 and isinstance(body, dict) else {}


class ModelEndpoint:
    """A connection pool to one server. urllib3 acquires a connection in constant time at any concurrency."""

    def __init__(self, raw_url: str, api_key: str | None) -> None:
        url = _parse_url(raw_url)
        path = _ROUTE_SUFFIX.sub("", (url.path or "").rstrip("/"))
        deployment = _AZURE_DEPLOYMENT.search(path)
        self.deployment = unquote(deployment[1]) if deployment else None
        self.candidate_paths = _list_base_paths(url.host or "", path)
        self.base_path = self.candidate_paths[0]
        self.url = url._replace(auth=None, path=None, fragment=None)
        self._api_key = (api_key or "").strip()
        self._basic_auth = urllib3.make_headers(basic_auth=url.auth and unquote(url.auth))
        self._pool = _create_pool(url)
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise BadRequestError("llm_api_key has a line break or a non-ASCII character; set it to the key alone")

    @property
    def description(self) -> str:
        """The server's name in error messages. The query string may contain a secret."""
        return f"the model server at {self.url._replace(path=self.base_path, query=None)}"

    @property
    def root_path(self) -> str:
        """The prefix of the routes that are outside OpenAI's API."""
        return self.base_path.removesuffix("/v1")

    def send_request(
        self,
        path: str,
        body: dict[str, Any] | None,
        timeout_seconds: float,
        progress: RequestProgress | None = None,
        read_stream: Callable[[Iterable[bytes], RequestProgress], ServerResponse] | None = None,
    ) -> ServerResponse:
        """POST `body`, or GET if it is None. `read_stream` consumes the lines of a 200 response."""
        progress = progress or RequestProgress()
        try:
            response = self._pool.request(
                "GET" if body is None else "POST",
                self.url._replace(path=path, query=self._build_query(path)).url,
                body=None if body is None else json.dumps(body).encode(),
                headers=self._build_headers(path),
                timeout=urllib3.Timeout(connect=min(_CONNECT_TIMEOUT_SECONDS, timeout_seconds), read=timeout_seconds),
                retries=False,
                preload_content=False,
            )
            progress.abort = response.shutdown
            try:
                if read_stream and response.status == 200:
                    result = read_stream(_iterate_lines(response, progress), progress)
                else:
                    text = response.read().decode(errors="replace")
                    result = ServerResponse(response.status, text, response.headers.get("Retry-After", ""))
            finally:
                response.close()  # no effect on a connection that was read to the end, and so returned to the pool
                response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            status = TIMED_OUT if isinstance(error, urllib3.exceptions.ReadTimeoutError) else UNREACHABLE
            return ServerResponse(status, summarize_error(error.__cause__ or error))
        if result.status != 200 and len(self._api_key) >= 8:  # some servers echo the key in errors
            return result._replace(text=result.text.replace(self._api_key, "***"))
        return result

    def _build_query(self, path: str) -> str | None:
        """Azure requires a dated api-version on deployment routes, and rejects one on /openai/v1."""
        parameters = self.url.query.split("&") if self.url.query else []
        if self.deployment and not any(parameter.startswith("api-version=") for parameter in parameters):
            parameters.append(f"api-version={_AZURE_API_VERSION}")
        if "/openai/v1/" in path:
            parameters = [parameter for parameter in parameters if not parameter.startswith("api-version=20")]
        return "&".join(parameters) or None

    def _build_headers(self, path: str) -> dict[str, str]:
        headers = {"Content-Type": "application/json", **self._basic_auth}
        if not self._api_key:
            return headers
        is_entra_token = self._api_key.startswith("eyJ")
        if (self.deployment or "/openai/v1/" in path) and not is_entra_token:
            headers["api-key"] = self._api_key
        if not self.deployment or is_entra_token:
            headers["authorization"] = f"Bearer {self._api_key}"
        if self._api_key.startswith("sk-ant-"):  # its model list belongs to the native API
            headers |= {"x-api-key": self._api_key, "anthropic-version": "2023-06-01"}
        return headers


def _iterate_lines(response: urllib3.BaseHTTPResponse, progress: RequestProgress) -> Iterator[bytes]:
    """Yield each line as soon as it arrives. Iterating over the response itself would wait for a full buffer."""
    pending = b""
    while not progress.is_cancelled and (data := response.read1(65_536)):
        *lines, pending = (pending + data).split(b"\n")
        yield from lines
    yield pending


def _parse_url(raw_url: str) -> Url:
    raw_url = raw_url.strip()
    try:
        url = urllib3.util.parse_url(raw_url if "://" in raw_url else f"http://{raw_url}")
    except urllib3.exceptions.LocationParseError:
        url = Url()
    if not url.host or url.scheme not in ("http", "https"):
        raise BadRequestError("the model server's URL is not valid; use the form http://host:8000/v1")
    if "://" not in raw_url and (url.port == 443 or url.host.endswith(_HTTPS_HOSTS)):
        return url._replace(scheme="https")
    return url


def _list_base_paths(host: str, path: str) -> list[str]:
    """Return the prefixes under which the server may serve /chat/completions, likeliest first."""
    if host == "generativelanguage.googleapis.com":
        return ["/v1beta/openai"]
    if not path:
        return ["/openai/v1"] if ".azure." in host else ["/v1", "/openai/v1", "/v1beta/openai"]
    if path.endswith("/v1beta"):
        return [f"{path}/openai", path]
    if path.endswith(("/v1", "/v1beta/openai")) or _AZURE_DEPLOYMENT.search(path):
        return [path]
    if path == "/openai" and ".azure." in host:
        return ["/openai/v1"]
    return [path, f"{path}/v1", *(["/v1"] if path == "/api" else [])]


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return f".{host}".rstrip(".").endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _create_pool(url: Url) -> urllib3.PoolManager:
    proxy = urllib.request.getproxies().get(url.scheme or "")
    if not proxy or _is_loopback(url.host or "") or urllib.request.proxy_bypass(url.netloc or ""):
        return urllib3.PoolManager(maxsize=_CONNECTION_POOL_SIZE)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    headers = urllib3.make_headers(proxy_basic_auth=urllib3.util.parse_url(proxy).auth)
    return urllib3.ProxyManager(proxy, proxy_headers=headers, maxsize=_CONNECTION_POOL_SIZE)
