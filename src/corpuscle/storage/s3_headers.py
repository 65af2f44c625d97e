"""Adds the headers that a bucket or an S3-compatible service requires to every request of a client."""

import base64
import hashlib
import re
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from corpuscle.schemas.settings.s3 import S3Options

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_AWS_HOST = re.compile(r"\.(amazonaws\.com(\.cn)?|api\.aws)$")
_OPERATIONS_WITH_PAYLOAD = ("PutObject", "UploadPart", "DeleteObjects")


def configure_headers(client: S3Client, options: S3Options) -> None:
    """Register the handlers that apply `options`, and select the checksums that the client's endpoint accepts."""
    parameters = {
        "RequestPayer": "requester" if options.requester_pays else None,
        "ServerSideEncryption": options.sse,
        "SSEKMSKeyId": options.sse_kms_key_id,
    }
    client.meta.events.register("before-parameter-build.s3", partial(_add_parameters, parameters))
    if not _AWS_HOST.search(urlsplit(client.meta.endpoint_url).hostname or ""):
        # GCS, B2 and other services reject boto3's default x-amz-checksum-* headers. All of them accept Content-MD5.
        config: Any = client.meta.config
        config.request_checksum_calculation = "when_required"
        config.response_checksum_validation = "when_required"
        for operation in _OPERATIONS_WITH_PAYLOAD:
            client.meta.events.register(f"before-call.s3.{operation}", _use_content_md5)


def _add_parameters(parameters: dict[str, str | None], params: dict[str, Any], model: Any, **_: object) -> None:
    for name, value in parameters.items():
        if value and model.input_shape and name in model.input_shape.members:
            params.setdefault(name, value)


def _use_content_md5(params: dict[str, Any], **_: object) -> None:
    params["context"].pop("checksum", None)  # DeleteObjects gets a CRC32 even with `when_required`
    if not isinstance(body := params["body"], bytes):
        position = body.tell()
        body = body.read()
        params["body"].seek(position)
    params["headers"]["Content-MD5"] = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
