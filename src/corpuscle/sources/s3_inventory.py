"""Reads an S3 Inventory report, which replaces the listing of a very large bucket."""

import hashlib
import io
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote_plus

import polars as pl
from pydantic import BaseModel, Field, ValidationError

from corpuscle.schemas.errors import BadRequestError, NotFoundError, UnavailableError
from corpuscle.schemas.settings import format_validation_error
from corpuscle.schemas.settings.s3 import S3Options
from corpuscle.storage import s3

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_MAX_INVENTORY_AGE = timedelta(days=15)  # two missed deliveries of a weekly report
_REQUIRED_FIELDS = {"key": "Key", "size": "Size", "lastmodifieddate": "LastModifiedDate", "etag": "ETag"}


class _InventoryFile(BaseModel):
    key: str
    md5: str = Field(alias="MD5checksum")


class _InventoryManifest(BaseModel):
    bucket: str = Field(alias="sourceBucket")
    created_ms: int = Field(alias="creationTimestamp")
    format: Literal["CSV", "Parquet", "ORC"] = Field(alias="fileFormat")
    columns: str = Field(alias="fileSchema")
    files: list[_InventoryFile]


class Inventory:
    """One S3 Inventory report."""

    def __init__(self, profile: str, options: S3Options, uri: str, source_bucket: str) -> None:
        """Read the manifest. `uri` is a manifest.json, or a prefix of dated reports, to use the latest complete one."""
        self._profile = profile
        self._uri = uri
        self._options = options
        self._bucket, prefix = s3.split_uri(uri)
        key = (
            prefix.rstrip("/")
            if uri.endswith(".json")
            else s3.send_request(profile, partial(self._find_latest_manifest, prefix), options)
        )
        try:
            self._manifest = _InventoryManifest.model_validate_json(
                s3.read_object(profile, options, Bucket=self._bucket, Key=key)
            )
        except ValidationError as error:
            raise BadRequestError(f"{key} is not an S3 Inventory manifest: {format_validation_error(error)}") from error
        self.as_of = datetime.fromtimestamp(self._manifest.created_ms / 1000, UTC)
        if self._manifest.bucket != source_bucket:
            raise BadRequestError(f"{uri} lists the bucket {self._manifest.bucket}, not {source_bucket}")
        if datetime.now(UTC) - self.as_of > _MAX_INVENTORY_AGE:
            raise UnavailableError(
                f"the inventory at {uri} dates from {self.as_of:%Y-%m-%d}; fix its delivery, or pass --inventory ''"
            )

    def _find_latest_manifest(self, prefix: str, client: S3Client) -> str:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/")
        report_prefixes = (
            report_prefix["Prefix"] for page in pages for report_prefix in page.get("CommonPrefixes", [])
        )
        for report_prefix in sorted(
            (candidate for candidate in report_prefixes if re.search(r"\d{4}-\d\d-\d\dT\d\d-\d\dZ/$", candidate)),
            reverse=True,
        ):
            # S3 writes the checksum last.
            if client.list_objects_v2(Bucket=self._bucket, Prefix=f"{report_prefix}manifest.checksum").get("Contents"):
                return f"{report_prefix}manifest.json"
        raise NotFoundError(
            f"{self._uri} contains no complete inventory; pass the prefix of the dated reports, or a manifest"
        )

    def iter_tables(self) -> Iterator[pl.DataFrame]:
        """Yield the current objects of each inventory file: key, ETag, size and microseconds since 1970."""
        for file in self._manifest.files:
            data = s3.read_object(self._profile, self._options, Bucket=self._bucket, Key=file.key)
            if hashlib.md5(data, usedforsecurity=False).hexdigest() != file.md5:
                raise UnavailableError(f"the inventory file {file.key} is damaged, so nothing was changed")
            table = self._decode_table(data).rename(lambda name: name.strip().replace("_", "").lower())
            if missing_fields := [field for column, field in _REQUIRED_FIELDS.items() if column not in table]:
                raise BadRequestError(
                    f"the inventory at {self._uri} is missing {', '.join(missing_fields)}; add those fields"
                )
            for flag_column, current_value in (("islatest", "true"), ("isdeletemarker", "false")):
                if flag_column in table:
                    table = table.filter(pl.col(flag_column).cast(pl.String).fill_null(current_value) == current_value)
            modified = pl.col("lastmodifieddate")
            if self._manifest.format == "CSV":
                modified = modified.str.to_datetime("%+", time_zone="UTC")
                table = table.with_columns(key=pl.Series(map(unquote_plus, table["key"]), dtype=pl.String))
            yield table.select("key", "etag", pl.col("size").cast(pl.Int64), modified.dt.epoch("us"))

    def _decode_table(self, data: bytes) -> pl.DataFrame:
        if self._manifest.format == "Parquet":
            return pl.read_parquet(data)
        if self._manifest.format == "ORC":
            from pyarrow import orc

            return pl.DataFrame(orc.read_table(io.BytesIO(data)))
        columns = dict.fromkeys(self._manifest.columns.split(","), pl.String)
        return pl.read_csv(data, has_header=False, schema=columns, raise_if_empty=False)
