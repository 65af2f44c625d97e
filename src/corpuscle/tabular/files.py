"""Reads and writes users' input and output files, on disk or in S3."""

import os
import uuid
from pathlib import Path

import polars as pl

from corpuscle.schemas.errors import BadRequestError, NotFoundError
from corpuscle.schemas.settings import load_settings
from corpuscle.schemas.settings.s3 import S3Options
from corpuscle.tabular.writer import encode_sheet, get_sheet_suffix

MAX_SHEET_BYTES = 500_000_000


def _resolve_s3_options(s3_options: S3Options | None) -> S3Options:
    """Return `s3_options`, or by default those of the environment and corpuscle.toml."""
    return s3_options or load_settings().s3_options


def _check_size_limit(uri: str, size: int) -> None:
    if size > MAX_SHEET_BYTES:
        raise BadRequestError(f"{uri} is larger than {MAX_SHEET_BYTES // 10**6} MB; split it")


def read_file(uri: str, s3_options: S3Options | None = None) -> bytes:
    """Return the bytes of the file at `uri`, which must not exceed `MAX_SHEET_BYTES`."""
    if uri.startswith("s3://"):
        from corpuscle.storage import s3_files

        options = _resolve_s3_options(s3_options)
        _check_size_limit(uri, s3_files.get_object_size(uri, options) or 0)
        data = s3_files.read_object(uri, options)
        _check_size_limit(uri, len(data))
        return data
    try:
        _check_size_limit(uri, Path(uri).stat().st_size)
        return Path(uri).read_bytes()
    except OSError as error:
        raise NotFoundError(f"cannot read {uri}: {error.strerror}; check the path") from error


def check_output(uri: str, s3_options: S3Options | None = None) -> None:
    """Check that `uri` is writable and has a supported suffix. Call it before long work, to fail early."""
    get_sheet_suffix(uri)
    if uri.startswith("s3://"):
        from corpuscle.storage import s3_files

        s3_files.check_bucket_access(uri, _resolve_s3_options(s3_options))
    elif Path(uri).is_dir() or not os.access(next(parent for parent in Path(uri).parents if parent.exists()), os.W_OK):
        raise BadRequestError(f"cannot write to {uri}; pass a different --out")


def write_table(uri: str, table: pl.DataFrame, s3_options: S3Options | None = None) -> None:
    """Write `table` to `uri` atomically, in the format that its suffix names."""
    data = encode_sheet(table, uri)
    if uri.startswith("s3://"):
        from corpuscle.storage import s3_files

        s3_files.write_object(uri, data, _resolve_s3_options(s3_options))
        return
    temporary_path = Path(f"{uri}.{uuid.uuid4().hex[:8]}.part")
    try:
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(data)
        temporary_path.replace(uri)
    except OSError as error:
        raise BadRequestError(
            f"cannot write to {uri}: {error.strerror}; completed work is saved, so rerun with a different --out"
        ) from error
