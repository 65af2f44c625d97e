"""An object store under an S3 prefix."""

import io
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING, Any

import polars as pl
from botocore.exceptions import ClientError

from corpuscle.schemas.errors import MissingObjectError, UnavailableError
from corpuscle.schemas.settings.s3 import DEFAULT_S3_OPTIONS, S3Options
from corpuscle.schemas.snapshot import ObjectRef
from corpuscle.storage import s3
from corpuscle.storage.object_store import ObjectStore, ObjectVersion, StoredObject
from corpuscle.utils.retries import call_with_retries

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_DELETE_BATCH_SIZE = 1000  # S3's limit
_MAX_PUT_BYTES = 256 * 1024**2  # S3's limit is 5 GB, and a failed PUT restarts from the first byte
_MAX_ATTEMPTS = 6
_RETRYABLE_ERROR_CODES = ("InternalError", "SlowDown", "ServiceUnavailable")
_WRITE_CONFLICT_CODE = "ConditionalRequestConflict"  # another write to the key is in flight
_MAX_CONCURRENT_TABLE_READS = 8
_logger = logging.getLogger(__name__)


class _TransientDeleteError(Exception):
    """Every entry that a DeleteObjects request failed to delete may succeed on a retry."""


def _get_retry_delay(error: BaseException, attempt: int) -> float | None:
    is_conflict = isinstance(error, ClientError) and s3.get_error_code(error) == _WRITE_CONFLICT_CODE
    return 0.05 * 2.0 ** (attempt - 1) if is_conflict or isinstance(error, _TransientDeleteError) else None


class S3Store(ObjectStore):
    """Stores each object as `s3://<bucket>/<prefix><key>`."""

    def __init__(self, uri: str, s3_options: S3Options = DEFAULT_S3_OPTIONS) -> None:
        super().__init__(uri, s3_options)
        self.bucket, self.prefix = s3.split_uri(uri)

    def _send_request[T](self, request: Callable[[S3Client], T]) -> T:
        return s3.send_request("", request, self.s3_options)

    def get_object(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        """Download the object `key`, or `length` bytes of it from `start`."""
        range_parameter = {"Range": f"bytes={start}-{start + length - 1 if length else ''}"} if start or length else {}
        with s3.translate_errors(self.uri):
            try:
                return s3.read_object("", self.s3_options, Bucket=self.bucket, Key=self.prefix + key, **range_parameter)
            except ClientError as error:
                if s3.get_error_code(error) == "InvalidRange":
                    return b""
                if s3.get_error_code(error) == "NoSuchKey":
                    raise MissingObjectError(f"{self.uri}/{key} is missing; restore it from a backup") from error
                raise

    def iter_tables(self, refs: Sequence[ObjectRef], columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        """Yield the tables of `refs` in order, downloading `_MAX_CONCURRENT_TABLE_READS` at a time."""
        with ThreadPoolExecutor(_MAX_CONCURRENT_TABLE_READS) as pool:
            for start in range(0, len(refs), _MAX_CONCURRENT_TABLE_READS):
                yield from pool.map(
                    partial(self.read_table, columns=columns), refs[start : start + _MAX_CONCURRENT_TABLE_READS]
                )

    def create_object(self, key: str, data: bytes) -> bool:
        """Upload the object with If-None-Match. Return False if `key` exists."""
        location: dict[str, Any] = {"Bucket": self.bucket, "Key": self.prefix + key}
        with s3.translate_errors(self.uri):
            if len(data) > _MAX_PUT_BYTES:
                # boto3's multipart upload accepts no precondition. Writers cannot conflict on an object this large,
                # because its key is its hash or is random.
                if is_new := not self.has_object(key):
                    self._send_request(lambda client: client.upload_fileobj(io.BytesIO(data), **location))
                return is_new
            put_object = partial(
                self._send_request, lambda client: client.put_object(**location, Body=data, IfNoneMatch="*")
            )
            try:
                call_with_retries(
                    put_object, name=f"the upload of {key}", attempts=_MAX_ATTEMPTS, get_delay=_get_retry_delay
                )
            except ClientError as error:
                if s3.get_error_code(error) == "PreconditionFailed":
                    return False
                if s3.get_error_code(error) == "NotImplemented" and not self.s3_options.sse:
                    raise UnavailableError(
                        f"{self.uri} does not implement If-None-Match, so writers could lose data; "
                        "use it as a source, and keep the corpus in another store"
                    ) from error
                if s3.get_error_code(error) == _WRITE_CONFLICT_CODE:
                    raise UnavailableError(f"concurrent writes to {self.uri}/{key} conflict; try again") from error
                raise
        return True

    def list_objects(self, prefix: str, after: str = "", max_count: int | None = None) -> list[StoredObject]:
        """List the objects under `prefix` whose keys sort after `after`, in key order."""
        start_parameter: dict[str, Any] = {"StartAfter": self.prefix + after} if after else {}

        def request_listing(client: S3Client) -> list[StoredObject]:
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket,
                Prefix=self.prefix + prefix,
                PaginationConfig={"MaxItems": max_count} if max_count else {},
                **start_parameter,
            )
            return [
                StoredObject(item["Key"].removeprefix(self.prefix), item["Size"], item["LastModified"])
                for page in pages
                for item in page.get("Contents") or []
            ]

        with s3.translate_errors(self.uri):
            return self._send_request(request_listing)

    def delete_objects(self, keys: Sequence[str]) -> None:
        """Delete `keys` in batches. Raise UnavailableError if an object cannot be deleted."""
        for batch in batched(keys, _DELETE_BATCH_SIZE, strict=False):
            if failures := self._delete_batch([{"Key": self.prefix + key} for key in batch]):
                failure = min(failures, key=lambda failure: failure["Code"] in _RETRYABLE_ERROR_CODES)
                raise UnavailableError(f"cannot delete {failure['Key']} ({failure['Code']}); check the permissions")

    def _delete_batch(self, identifiers: list[Any]) -> list[Any]:
        """Return the entries that failed. S3 reports them inside a 200 response, which boto3 does not retry."""
        failures: list[Any] = []

        def send_request(client: S3Client) -> list[Any]:
            response = client.delete_objects(Bucket=self.bucket, Delete={"Objects": identifiers, "Quiet": True})
            return response.get("Errors", [])

        def delete_remaining() -> None:
            nonlocal failures, identifiers
            with s3.translate_errors(self.uri):
                failures = self._send_request(send_request)
            if failures and all(failure["Code"] in _RETRYABLE_ERROR_CODES for failure in failures):
                failed_keys = {failure["Key"] for failure in failures}
                identifiers = [identifier for identifier in identifiers if identifier["Key"] in failed_keys]
                raise _TransientDeleteError(f"{len(failures)} objects remain")

        with suppress(_TransientDeleteError):
            call_with_retries(
                delete_remaining, name="a batch delete", attempts=_MAX_ATTEMPTS, get_delay=_get_retry_delay
            )
        return failures

    def list_old_versions(self, prefixes: Sequence[str]) -> list[ObjectVersion]:
        """List the noncurrent versions and delete markers under `prefixes`."""

        def list_prefix(prefix: str, client: S3Client) -> list[ObjectVersion]:
            paginator = client.get_paginator("list_object_versions")
            pages: Any = paginator.paginate(Bucket=self.bucket, Prefix=self.prefix + prefix)
            return [
                ObjectVersion(item["Key"].removeprefix(self.prefix), item["VersionId"], field == "DeleteMarkers")
                for page in pages
                for field in ("Versions", "DeleteMarkers")
                for item in page.get(field, [])
                if field == "DeleteMarkers" or not item["IsLatest"]
            ]

        with s3.translate_errors(self.uri):
            if self._is_known_unversioned():
                return []
            try:
                return [version for prefix in prefixes for version in self._send_request(partial(list_prefix, prefix))]
            except ClientError as error:
                if s3.get_error_code(error) == "NotImplemented":
                    return []
                if s3.get_error_code(error) != "AccessDenied":
                    raise
                raise UnavailableError(
                    f"cannot list the object versions in {self.uri}, which may still contain purged text; "
                    "grant s3:GetBucketVersioning, s3:ListBucketVersions and s3:DeleteObjectVersion, and purge again"
                ) from error

    def _is_known_unversioned(self) -> bool:
        try:
            return "Status" not in self._send_request(lambda client: client.get_bucket_versioning(Bucket=self.bucket))
        except ClientError as error:
            _logger.info("cannot read the versioning state of %s: %s", self.bucket, s3.get_error_code(error))
            return False

    def read_version(self, version: ObjectVersion) -> bytes:
        """Download a version from `list_old_versions`."""
        with s3.translate_errors(self.uri):
            key = self.prefix + version.key
            return s3.read_object("", self.s3_options, Bucket=self.bucket, Key=key, VersionId=version.version_id)

    def delete_versions(self, versions: Sequence[ObjectVersion]) -> dict[ObjectVersion, str]:
        """Delete `versions` permanently, and return those that remain, each with its S3 error."""
        remaining: dict[ObjectVersion, str] = {}
        for batch in batched(versions, _DELETE_BATCH_SIZE, strict=False):
            failures = self._delete_batch(
                [{"Key": self.prefix + version.key, "VersionId": version.version_id} for version in batch]
            )
            errors = {
                failure["Key"]: f"{failure['Code']}: {failure.get('Message', '')}".removesuffix(": ")
                for failure in failures
            }
            remaining |= {
                version: errors[self.prefix + version.key] for version in batch if self.prefix + version.key in errors
            }
        return remaining
