"""Verifies an identity provider's signed token and resolves it to a user."""

import time
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import httpx
import jwt

from corpuscle.access import audit_log, directory_store
from corpuscle.access.directory import Directory, UserRecord
from corpuscle.corpus.corpus import Corpus
from corpuscle.schemas.errors import CorpuscleError, UnavailableError, summarize_error

# Excludes "none", and HS256, with which the public key would serve as the signing secret.
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_LEEWAY_SECONDS = 30


class AuthenticationError(CorpuscleError):
    """The token does not identify an active user."""


class OidcVerifier:
    """Verifies tokens against the signing keys of `oidc_issuer`."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._settings = corpus.settings

    @cached_property
    def _jwks_client(self) -> jwt.PyJWKClient:
        url = f"{str(self._settings.oidc_issuer).rstrip('/')}/.well-known/openid-configuration"
        try:
            return jwt.PyJWKClient(httpx.get(url, timeout=10).raise_for_status().json()["jwks_uri"], timeout=10)
        except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
            raise UnavailableError(f"cannot read {url} ({summarize_error(error)}); check oidc_issuer") from error

    def _decode_claims(self, token: str) -> dict[str, Any]:
        try:
            return jwt.decode(
                token,
                self._jwks_client.get_signing_key_from_jwt(token),
                _ALGORITHMS,
                {"require": ["exp", "iss", "aud", self._settings.oidc_user_claim]},
                audience=self._settings.oidc_audience,
                issuer=self._settings.oidc_issuer,
                leeway=_LEEWAY_SECONDS,
            )
        except jwt.PyJWKClientConnectionError as error:
            raise UnavailableError(f"cannot fetch the identity provider's keys ({summarize_error(error)})") from error
        except jwt.PyJWTError as error:
            raise AuthenticationError(f"the token was rejected: {summarize_error(error)}") from error

    def resolve_user(self, token: str) -> str:
        """Verify `token` and return its user's name, adding the user or updating their groups if needed."""
        claims = self._decode_claims(token)
        settings = self._settings
        if settings.oidc_user_claim == "email" and claims.get("email_verified") is not True:
            raise AuthenticationError("the token's email address is not verified")
        name = str(claims[settings.oidc_user_claim])
        groups_claim = claims.get(settings.oidc_groups_claim or "") or []
        groups = sorted(map(str, groups_claim)) if isinstance(groups_claim, list) else [str(groups_claim)]
        issued_at = float(claims.get("iat") or time.time())

        def has_stale_groups(person: UserRecord) -> bool:  # an older token must not restore a removed group
            return person.claimed_groups != groups and issued_at >= person.claimed_at

        def apply_claims(directory: Directory) -> None:
            if name not in directory.users:
                directory.check_new_name(name)
                directory.users[name] = UserRecord(created=datetime.now(UTC))
            if has_stale_groups(person := directory.users[name]):
                person.claimed_groups = groups
                person.claimed_at = issued_at

        existing_user = self._corpus.directory.get_accounts().users.get(name)
        is_rejected = existing_user.removed if existing_user else not settings.oidc_add_users
        if is_rejected:
            raise AuthenticationError(f"{name} is not a user here; ask an admin to add that name")
        if existing_user is None or has_stale_groups(existing_user):
            event = audit_log.ChangeEvent(name, "sign in", details={"new": existing_user is None, "groups": groups})
            directory_store.commit_update(self._corpus.store, apply_claims, event)
        return name
