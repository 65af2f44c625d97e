"""Opens the object store for a local directory or an S3 prefix. boto3 is imported only for S3."""

import os
from pathlib import Path

from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.settings.s3 import DEFAULT_S3_OPTIONS, S3Options
from corpuscle.storage.local_store import LocalStore
from corpuscle.storage.object_store import ObjectStore


def normalize_location(location: str | os.PathLike[str]) -> str:
    """Return the canonical form of `location`: an absolute path, or s3://bucket/prefix."""
    text = os.fspath(location)
    if text.startswith("s3://"):
        return text.rstrip("/")
    if "://" in text or not text:
        raise BadRequestError(f"cannot use the location {text!r}; pass a directory or s3://bucket/prefix")
    return str(Path(text).expanduser().resolve())


def open_corpus_store(settings: Settings) -> ObjectStore:
    """Open the store of `settings.corpus`, with the S3 options of `settings`."""
    return open_store(settings.corpus, settings.s3_options)


def open_store(location: str, s3_options: S3Options = DEFAULT_S3_OPTIONS) -> ObjectStore:
    """Open the store at `location`, a directory or s3://bucket/prefix."""
    uri = normalize_location(location)
    if uri.startswith("s3://"):
        from corpuscle.storage.s3_store import S3Store

        return S3Store(uri, s3_options)
    return LocalStore(uri, s3_options)
