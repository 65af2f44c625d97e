"""The S3 client of sources and corpora, its retries, and the translation of its errors."""

import functools
import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

import boto3
import botocore.session
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    CredentialRetrievalError,
    FlexibleChecksumError,
    HTTPClientError,
    IncompleteReadError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
    ProfileNotFound,
    ReadTimeoutError,
    ResponseStreamingError,
    SSOError,
    TokenRetrievalError,
)
from botocore.exceptions import ConnectionError as BotoConnectionError
from botocore.utils import parse_timestamp
from urllib3.exceptions import SSLError

from corpuscle.schemas.errors import BadRequestError, NotFoundError, UnavailableError, summarize_error
from corpuscle.schemas.settings.s3 import DEFAULT_S3_OPTIONS, S3Options
from corpuscle.storage.s3_headers import configure_headers
from corpuscle.utils.retries import call_with_retries

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


_MAX_CONNECTIONS = 32
_MAX_ATTEMPTS = 3
_MAX_THROTTLED_ATTEMPTS = 14  # about two minutes
_CONNECT_TIMEOUT_SECONDS = 3
_READ_TIMEOUT_SECONDS = 30  # between two packets, not for the whole response
_METADATA_TIMEOUTS_SECONDS = (1, 2, 2)  # one for each attempt to get instance credentials
_CREDENTIALS_BACKOFF_SECONDS = 0.5
_logger = logging.getLogger(__name__)
_client_lock = threading.Lock()
_EXPIRED_CREDENTIALS_CODES = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId"}
_AUTHORIZATION_ERROR_CODES = {*_EXPIRED_CREDENTIALS_CODES, "SignatureDoesNotMatch", "AccessDenied", "403"}
_INTERRUPTED_BODY_ERRORS = (
    FlexibleChecksumError,
    IncompleteReadError,
    ReadTimeoutError,
    ResponseStreamingError,
    SSLError,
)
TRANSPORT_ERRORS = (*_INTERRUPTED_BODY_ERRORS, BotoConnectionError, HTTPClientError)


def get_client(profile: str = "", options: S3Options = DEFAULT_S3_OPTIONS) -> S3Client:
    """Return a cached client. The credentials and endpoint of `profile` override those of the environment."""
    aws_environment = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    with _client_lock:
        return _create_client(profile, options, aws_environment)


@functools.cache
def _create_client(profile: str, options: S3Options, aws_environment: tuple[tuple[str, str], ...]) -> S3Client:
    """Create a client. `aws_environment` is part of the cache key, so that a changed variable takes effect."""
    session = _create_session(profile)
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_timestamp)
    config = Config(
        max_pool_connections=_MAX_CONNECTIONS,
        connect_timeout=_CONNECT_TIMEOUT_SECONDS,
        read_timeout=_READ_TIMEOUT_SECONDS,
        tcp_keepalive=True,
        retries={"mode": "standard", "total_max_attempts": _MAX_ATTEMPTS},
    )
    endpoint = session.get_scoped_config().get("endpoint_url") if profile else None
    client = boto3.Session(botocore_session=session).client("s3", endpoint_url=endpoint, config=config)
    client.meta.events.register("needs-retry.s3", _get_throttle_delay)
    configure_headers(client, options)
    return client


def _create_session(profile: str) -> botocore.session.Session:
    """Return a session with credentials, if any are found.

    botocore queries the instance metadata service once, with a 1 s timeout, and treats a failure as "no credentials".
    That service throttles when many workers start together, so the lookup is retried with backoff.
    """
    for attempt, timeout in enumerate(_METADATA_TIMEOUTS_SECONDS):
        if attempt:
            _logger.info("found no AWS credentials in attempt %d; retrying", attempt)
            time.sleep(random.uniform(1, 2) * attempt * _CREDENTIALS_BACKOFF_SECONDS)
        session = botocore.session.Session(profile=profile or None)
        configured_timeout = session.get_config_variable("metadata_service_timeout")
        session.set_config_variable("metadata_service_timeout", max(timeout, configured_timeout))
        if session.get_credentials() or os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
            break
    return session


def _parse_timestamp(text: str) -> datetime:
    """Parse ISO 8601 directly, because botocore's general parser takes most of the time of a listing."""
    return datetime.fromisoformat(text) if text[4:5] == "-" else parse_timestamp(text)


def _get_throttle_delay(response: Any, attempts: int, **_: object) -> Any:
    """Return the seconds to wait before retrying a throttled request, or None to use botocore's policy.

    A server that throttles is available, so these requests get `_MAX_THROTTLED_ATTEMPTS` attempts instead of
    `_MAX_ATTEMPTS`.
    """
    if not response or attempts >= _MAX_THROTTLED_ATTEMPTS:
        return None
    # KMS, which decrypts objects, reports throttling with status 400.
    if response[0].status_code in (429, 503) or "Throttling" in response[1].get("Error", {}).get("Code", ""):
        _logger.debug("S3 throttled attempt %d of %d; retrying", attempts, _MAX_THROTTLED_ATTEMPTS)
        return random.uniform(0.5, 1) * min(20, 0.05 * 2**attempts)
    return None


def split_uri(uri: str) -> tuple[str, str]:
    """Return the bucket and the prefix of `uri`. The prefix is empty or ends in a slash."""
    bucket, _, prefix = uri.removeprefix("s3://").partition("/")
    return bucket, f"{prefix.rstrip('/')}/" if prefix.strip("/") else ""


def get_error_code(error: ClientError) -> str:
    """Return the S3 error code of `error`, or "" if it has none."""
    return error.response.get("Error", {}).get("Code", "")


@contextmanager
def translate_errors(uri: str) -> Iterator[None]:
    """Convert botocore's errors for `uri` into CorpuscleError subclasses that state a remedy."""
    try:
        yield
    except NoCredentialsError as error:
        _create_client.cache_clear()  # so that the next call looks up the credentials again
        raise UnavailableError(
            f"no credentials for {uri}; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret"
        ) from error
    except (CredentialRetrievalError, PartialCredentialsError, SSOError, TokenRetrievalError) as error:
        raise UnavailableError(f"cannot get credentials for {uri}: {summarize_error(error)}; sign in again") from error
    except ProfileNotFound as error:
        raise BadRequestError(f"cannot use {uri}: {summarize_error(error)}; add it to ~/.aws/config") from error
    except ParamValidationError as error:
        raise BadRequestError(f"{uri} has no valid bucket name; use the form s3://bucket/prefix") from error
    except ClientError as error:
        code = get_error_code(error)
        if code == "NoSuchBucket":
            raise NotFoundError(f"the bucket of {uri} does not exist; check its name and AWS_ENDPOINT_URL") from error
        if code in _AUTHORIZATION_ERROR_CODES:
            raise UnavailableError(
                f"S3 refused the credentials for {uri} ({code}); check the access key and its permissions"
            ) from error
        raise UnavailableError(f"S3 failed on {uri}: {summarize_error(error)}") from error
    except (BotoCoreError, SSLError) as error:
        raise UnavailableError(
            f"cannot reach {uri}: {summarize_error(error)}; check AWS_ENDPOINT_URL and the network"
        ) from error


def is_credentials_error(error: ClientError) -> bool:
    """Return whether S3 rejected the credentials themselves, as opposed to access to one object."""
    return get_error_code(error) in {*_EXPIRED_CREDENTIALS_CODES, "SignatureDoesNotMatch"}


def send_request[T](profile: str, request: Callable[[S3Client], T], options: S3Options = DEFAULT_S3_OPTIONS) -> T:
    """Call `request`, and retry it with reloaded credentials if they have expired or could not be refreshed."""

    def get_delay(error: BaseException, attempt: int) -> float | None:
        if isinstance(error, CredentialRetrievalError):
            return attempt * _CREDENTIALS_BACKOFF_SECONDS
        if isinstance(error, ClientError) and get_error_code(error) in _EXPIRED_CREDENTIALS_CODES:
            _create_client.cache_clear()  # boto3 reads a credentials file only once
            return 0
        return None

    return call_with_retries(
        lambda: request(get_client(profile, options)),
        name="S3 authentication",
        attempts=_MAX_ATTEMPTS,
        get_delay=get_delay,
    )


def read_object(profile: str, options: S3Options = DEFAULT_S3_OPTIONS, **request: Any) -> bytes:
    """Return the body of a GetObject request. boto3 retries a failed request, but not an interrupted body."""
    body: Any = None

    def read_body() -> bytes:
        nonlocal body
        body = None  # remains None if the request itself fails
        body = send_request(profile, lambda client: client.get_object(**request), options)["Body"]
        data: bytes = body.read()
        return data

    def get_delay(error: BaseException, _attempt: int) -> float | None:
        return 0 if body is not None and isinstance(error, _INTERRUPTED_BODY_ERRORS) else None

    return call_with_retries(
        read_body, name=f"the download of {request['Key']}", attempts=_MAX_ATTEMPTS, get_delay=get_delay
    )
