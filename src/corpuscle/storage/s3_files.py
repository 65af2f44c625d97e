"""Reads and writes single S3 objects outside a corpus, each addressed by an s3://bucket/key URI."""

import logging

from botocore.exceptions import ClientError

from corpuscle.schemas.errors import NotFoundError
from corpuscle.schemas.settings.s3 import S3Options
from corpuscle.storage import s3

_logger = logging.getLogger(__name__)


def _split_object_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def get_object_size(uri: str, options: S3Options) -> int | None:
    """Return the object's size in bytes, or None if S3 rejects the request.

    The response to a failed HEAD request has no error code, so reporting the cause is left to `read_object`.
    """
    bucket, key = _split_object_uri(uri)
    with s3.translate_errors(uri):
        try:
            return s3.send_request("", lambda client: client.head_object(Bucket=bucket, Key=key), options)[
                "ContentLength"
            ]
        except ClientError as error:
            _logger.info("cannot get the size of %s: %s", uri, s3.get_error_code(error))
            return None


def read_object(uri: str, options: S3Options) -> bytes:
    """Return the object's content. Raise NotFoundError if it does not exist."""
    bucket, key = _split_object_uri(uri)
    with s3.translate_errors(uri):
        try:
            return s3.read_object("", options, Bucket=bucket, Key=key)
        except ClientError as error:
            if s3.get_error_code(error) == "NoSuchKey":
                raise NotFoundError(f"{uri} does not exist; check its name") from error
            raise


def write_object(uri: str, data: bytes, options: S3Options) -> None:
    """Create or replace the object."""
    bucket, key = _split_object_uri(uri)
    with s3.translate_errors(uri):
        s3.send_request("", lambda client: client.put_object(Bucket=bucket, Key=key, Body=data), options)


def check_bucket_access(uri: str, options: S3Options) -> None:
    """Raise unless the bucket exists and the credentials may list the object's key."""
    bucket, key = _split_object_uri(uri)
    with s3.translate_errors(uri):
        s3.send_request("", lambda client: client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1), options)
