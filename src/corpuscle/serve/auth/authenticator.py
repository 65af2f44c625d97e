"""Authenticates requests and enforces the per-user rate limit."""

import hmac
import logging
import math
import time
from dataclasses import dataclass
from typing import Annotated

from anyio import CapacityLimiter
from anyio.to_thread import run_sync
from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer

from corpuscle.access.directory import Directory
from corpuscle.corpus.corpus import Corpus
from corpuscle.corpus.view import View
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.settings import Settings
from corpuscle.serve.auth.oidc import AuthenticationError, OidcVerifier

_logger = logging.getLogger(__name__)

_MIN_TOKEN_CHARS = 16
_AUTHENTICATION_THREADS = 16


@dataclass(frozen=True)
class Caller:
    """The authenticated sender of a request."""

    corpus: Corpus
    user: str | None  # None is the operator
    is_admin: bool

    def get_view(self, snapshot: int | None = None) -> View:
        """Return the caller's view of `snapshot`, by default the served snapshot."""
        return self.corpus.view(self.user, snapshot)


async def _get_caller(request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]) -> Caller:
    """Return the caller that `AuthenticationMiddleware` set. `_` adds the bearer scheme to the OpenAPI schema."""
    return request.state.caller  # type: ignore[no-any-return]


AuthenticatedCaller = Annotated[Caller, Depends(_get_caller)]


def build_rate_limit_error(message: str, retry_after_seconds: float = 1) -> HTTPException:
    """Return a 429 error with a `Retry-After` header."""
    return HTTPException(429, message, {"Retry-After": str(math.ceil(retry_after_seconds))})


def check_token_length(settings: Settings, host: str) -> None:
    """Reject a short operator token unless `host` is loopback, because failed attempts are not rate-limited."""
    is_short = settings.token and len(settings.token.get_secret_value()) < _MIN_TOKEN_CHARS
    if is_short and host not in ("localhost", "127.0.0.1", "::1"):
        raise BadRequestError(f"CORPUSCLE_TOKEN must have at least {_MIN_TOKEN_CHARS} characters to listen on {host}")


class Authenticator:
    """Resolves the operator's token, users' tokens and OIDC tokens to callers."""

    def __init__(self, corpus: Corpus) -> None:
        if corpus.settings.token is None:
            raise BadRequestError("the service needs a token; set CORPUSCLE_TOKEN")
        self._corpus = corpus
        self._operator_token = corpus.settings.token.get_secret_value().encode()
        self._oidc_verifier = OidcVerifier(corpus) if corpus.settings.oidc_issuer else None
        self._quota_reset_times: dict[str, float] = {}
        # Unauthenticated clients can occupy these threads, so admitted requests do not share them.
        self._storage_threads = CapacityLimiter(_AUTHENTICATION_THREADS)
        self._provider_threads = CapacityLimiter(_AUTHENTICATION_THREADS)

    async def authenticate_request(self, authorization: str) -> Caller:
        """Return the caller for an `Authorization` header. Raise a 401, or a 429 if the user is over the rate limit."""
        scheme, _, token = authorization.strip().partition(" ")
        try:
            if scheme.lower() != "bearer" or not token.strip():
                raise AuthenticationError("send `Authorization: Bearer TOKEN`")
            user = await self._resolve_user(token.strip())
        except AuthenticationError as error:
            _logger.debug("rejected a request with a missing or invalid token")
            raise HTTPException(401, str(error), {"WWW-Authenticate": "Bearer"}) from error
        if user is None:
            return Caller(self._corpus, None, is_admin=True)
        self._enforce_rate_limit(user)
        return Caller(self._corpus, user, (await self._load_accounts()).is_admin(user))

    async def _load_accounts(self) -> Directory:
        directory = self._corpus.directory
        return directory.get_cached_accounts() or await run_sync(directory.get_accounts, limiter=self._storage_threads)

    async def _resolve_user(self, token: str) -> str | None:
        if hmac.compare_digest(token.encode(errors="replace"), self._operator_token):
            return None
        if user := (await self._load_accounts()).find_token_user(token):
            return user
        if self._oidc_verifier and token.count(".") == 2:
            return await run_sync(self._oidc_verifier.resolve_user, token, limiter=self._provider_threads)
        raise AuthenticationError("the token is unknown or was revoked")

    def _enforce_rate_limit(self, user: str) -> None:
        """Advance the user's quota reset time by 60 / `requests_per_minute` seconds, to at most a minute from now."""
        max_requests = self._corpus.settings.requests_per_minute
        now = time.monotonic()
        reset_time = max(self._quota_reset_times.get(user, now), now) + 60 / max_requests
        if reset_time - now > 60.001:
            raise build_rate_limit_error(
                f"rate limit exceeded: requests_per_minute is {max_requests:,}; try again shortly",
                reset_time - now - 60,
            )
        self._quota_reset_times[user] = reset_time
