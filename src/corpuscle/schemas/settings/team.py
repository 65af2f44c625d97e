"""Settings of signing in, and of the service's limits."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

# Signing keys fetched from a remote host over plain HTTP could be forged.
_TRUSTED_URL_PATTERN = r"^(https://|http://(localhost|127\.0\.0\.1|\[::1\])([:/]|$))"


class TeamSettings(BaseModel):
    """Sign-in and quota settings."""

    oidc_issuer: str | None = Field(
        None,
        pattern=_TRUSTED_URL_PATTERN,
        description="The `https://` URL of an OIDC provider. Its keys are found through its "
        "`/.well-known/openid-configuration`.",
    )
    oidc_audience: str | None = Field(
        None, description="The audience that a JWT must name. Required with `oidc_issuer`."
    )
    oidc_user_claim: str = Field(
        "sub",
        description="The claim that contains the user's name. Choose one that users cannot edit. `email` requires "
        "`email_verified`.",
    )
    oidc_groups_claim: str | None = Field(
        None, description="The claim that lists the user's groups. Only groups created with `groups add` count."
    )
    oidc_add_users: bool = Field(
        False,
        description="Create a user at their first sign-in. Otherwise, create them with `users add NAME --no-token`.",
    )
    max_body_bytes: int = Field(4 * 1024**2, gt=0, description="The size limit of a JSON request body.")
    max_upload_bytes: int = Field(
        256 * 1024**2,
        gt=0,
        description="The size limit of an upload. One user's concurrent uploads may total twice this, and all users' "
        "four times this.",
    )
    requests_per_minute: int = Field(
        12_000, ge=1, description="The rate limit per user. A user may send a full minute's requests in one burst."
    )
    questions_per_user: int = Field(16, ge=1, description="The maximum number of concurrent questions per user.")
    jobs_per_user: int = Field(
        4,
        ge=1,
        description="The maximum number of concurrent jobs per user. Counting cancelled jobs whose model requests are "
        "still in flight, the limit is twice this.",
    )

    @model_validator(mode="after")
    def _require_audience(self) -> Self:
        if self.oidc_issuer and not self.oidc_audience:
            raise ValueError("oidc_issuer needs oidc_audience, or a token for any other service would be accepted")
        return self
