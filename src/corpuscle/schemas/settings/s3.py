"""Settings that add headers to S3 requests."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, model_validator

type Encryption = Literal["AES256", "aws:kms", "aws:kms:dsse"]


class S3Options(NamedTuple):
    """The request parameters of one S3 client. They contain no secret, so they are sent to workers with each job."""

    requester_pays: bool = False
    sse: Encryption | None = None
    sse_kms_key_id: str | None = None


DEFAULT_S3_OPTIONS = S3Options()


class S3Settings(BaseModel):
    """S3 settings."""

    s3_requester_pays: bool = Field(
        False,
        description="Accept the charges of a requester-pays bucket on every request, including requests to sources.",
    )
    s3_sse: Encryption | None = Field(
        None, description="The server-side encryption header of every upload. If unset, the bucket's default applies."
    )
    s3_sse_kms_key_id: str | None = Field(
        None, description="The KMS key for uploads. It implies `aws:kms` if `s3_sse` is unset."
    )

    @model_validator(mode="after")
    def _check_kms_key(self) -> S3Settings:
        if self.s3_sse_kms_key_id and self.s3_sse == "AES256":
            raise ValueError("s3_sse_kms_key_id requires s3_sse to be aws:kms or aws:kms:dsse, got AES256")
        return self

    @property
    def s3_options(self) -> S3Options:
        """The request parameters that these settings imply."""
        sse = self.s3_sse or ("aws:kms" if self.s3_sse_kms_key_id else None)
        return S3Options(self.s3_requester_pays, sse, self.s3_sse_kms_key_id)
