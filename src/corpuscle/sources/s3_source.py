"""The source connector for an S3 prefix."""

import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import polars as pl
from botocore.exceptions import ClientError

from corpuscle.schemas.errors import summarize_error
from corpuscle.schemas.settings.s3 import S3Options
from corpuscle.schemas.snapshot import SourceOptions
from corpuscle.schemas.status import Status, UnreadableError
from corpuscle.sources.base import ListingCallback, SourceListing, SourceReader
from corpuscle.sources.s3_inventory import Inventory
from corpuscle.sources.s3_listing import list_pages
from corpuscle.storage import s3

if TYPE_CHECKING:
    from mypy_boto3_s3.type_defs import ListObjectsV2OutputTypeDef, ObjectTypeDef

ListedObject = tuple[str, str, int, int, bool]  # a key, then the columns of `_METADATA_SCHEMA`

_METADATA_SCHEMA = pl.Schema({"version": pl.String, "size": pl.Int64, "modified": pl.Int64, "archived": pl.Boolean})
_logger = logging.getLogger(__name__)
_ARCHIVE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
_PROBE_PAGE_KEYS = 100
_PROBE_OBJECT_COUNT = 3
_PER_OBJECT_ERRORS = {
    "InvalidObjectState": (Status.ARCHIVED, "in an archive storage class; restore it"),
    "NoSuchKey": (Status.FAILED, "deleted after it was listed"),
    "PreconditionFailed": (Status.FAILED, "changed after it was listed"),
    "AccessDenied": (Status.FAILED, "access denied"),
    "InvalidRequest": (Status.FAILED, "S3 refused the request, as it does if a key of the customer's encrypts it"),
    "KMS": (Status.FAILED, "its KMS key is disabled, deleted or out of reach"),
}


def _parse_listed_object(item: ObjectTypeDef) -> ListedObject:
    is_restored = "RestoreExpiryDate" in item.get("RestoreStatus", {})
    is_archived = item.get("StorageClass") in _ARCHIVE_CLASSES and not is_restored
    return item["Key"], item["ETag"], item["Size"], round(item["LastModified"].timestamp() * 1e6), is_archived


class S3Source(SourceReader):
    """Reads the objects under an S3 prefix."""

    max_concurrent_fetches = 16

    def __init__(self, uri: str, mount: str, options: SourceOptions, s3_options: S3Options) -> None:
        super().__init__(uri, mount, options)
        self._s3_options = s3_options
        self.bucket, self.prefix = s3.split_uri(uri)

    def _list_first_page(self, max_keys: int) -> ListObjectsV2OutputTypeDef:
        return s3.send_request(
            self.options.profile,
            lambda client: client.list_objects_v2(Bucket=self.bucket, Prefix=self.prefix, MaxKeys=max_keys),
            self._s3_options,
        )

    def has_entries(self) -> bool:
        """Return whether any object exists under the prefix."""
        with s3.translate_errors(self.uri):
            page = self._list_first_page(1)
        return bool(page.get("Contents")) or page["IsTruncated"]

    def list_files(self, skipped_locations: Sequence[str], on_batch: ListingCallback | None = None) -> SourceListing:
        """List every object outside `skipped_locations`, from the inventory if the options specify one."""
        bucket_uri = f"s3://{self.bucket}/"
        inner_locations = (
            location
            for location in (*skipped_locations, self.options.inventory)
            if location.startswith(bucket_uri + self.prefix)
        )
        skipped_prefixes = tuple(f"{location.removeprefix(bucket_uri)}/" for location in inner_locations)

        def build_batch(rows: Iterable[ListedObject]) -> pl.DataFrame:
            entries = [
                (key[len(self.prefix) :], (etag.strip('"'), size, modified, is_archived))
                for key, etag, size, modified, is_archived in rows
                if key.startswith(self.prefix) and not key.startswith(skipped_prefixes)
                if size or not key.endswith("/")  # omits directory markers
            ]
            return self._build_table(
                [name for name, _ in entries],
                pl.DataFrame([metadata for _, metadata in entries], _METADATA_SCHEMA, orient="row"),
            )

        with s3.translate_errors(self.options.inventory or self.uri):
            if not self.options.inventory:
                pages = list_pages(
                    self.options.profile,
                    self._s3_options,
                    self.bucket,
                    self.prefix,
                    lambda items: build_batch(map(_parse_listed_object, items)),
                )
                return self._collect_listing(pages, on_batch)
            inventory = Inventory(self.options.profile, self._s3_options, self.options.inventory, self.bucket)
            # An inventory does not report restores, so none of its objects is known to be archived.
            tables = (table.with_columns(archived=False) for table in inventory.iter_tables())
            return self._collect_listing(
                (build_batch(table.iter_rows()) for table in tables), on_batch, inventory.as_of
            )

    def _read_object(self, key: str, **parameters: str) -> bytes:
        """Raise UnreadableError for the error codes that can only concern this object."""
        try:
            return s3.read_object(self.options.profile, self._s3_options, Bucket=self.bucket, Key=key, **parameters)
        except ClientError as error:
            code = s3.get_error_code(error).partition(".")[0]  # KMS.DisabledException becomes KMS
            if failure := _PER_OBJECT_ERRORS.get(code):
                raise UnreadableError(*failure) from error
            raise

    def _read_file(self, key: bytes, version: str) -> bytes:
        object_key = self.prefix + key.decode()
        with s3.translate_errors(self.uri):
            try:
                return self._read_object(object_key, IfMatch=f'"{version}"')
            except (ClientError, *s3.TRANSPORT_ERRORS) as error:
                if (isinstance(error, ClientError) and s3.is_credentials_error(error)) or self._is_outage(object_key):
                    raise
                raise UnreadableError(Status.FAILED, f"S3 failed on this object: {_describe_error(error)}") from error

    def _is_outage(self, failed_key: str) -> bool:
        """Return whether other objects fail like `failed_key`. Raise if the listing fails too."""
        items = self._list_first_page(_PROBE_PAGE_KEYS).get("Contents", [])
        keys = [item["Key"] for item in items if item["Size"] and item["Key"] != failed_key]
        # Spread over the page, because adjacent keys tend to fail for the same reason.
        for key in keys[:: -max(1, len(keys) // _PROBE_OBJECT_COUNT)][:_PROBE_OBJECT_COUNT]:
            try:
                self._read_object(key, Range="bytes=0-0")
            except UnreadableError:
                return False
            except (ClientError, *s3.TRANSPORT_ERRORS) as error:
                _logger.info("the probe of %s failed: %s", key, summarize_error(error))
            else:
                return False
        return bool(keys)


def _describe_error(error: Exception) -> str:
    """Omit botocore's message: it has the endpoint URL, and users who may not know the source read this reason."""
    return s3.get_error_code(error) if isinstance(error, ClientError) else type(error).__name__
