"""The interface to a corpus's storage: immutable objects in a local directory or under an S3 prefix."""

import hashlib
import io
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, cast

import polars as pl

from corpuscle.schemas.errors import MissingObjectError, UnavailableError
from corpuscle.schemas.settings.s3 import DEFAULT_S3_OPTIONS, S3Options
from corpuscle.schemas.snapshot import ObjectRef

_STREAM_BLOCK_BYTES = 16 * 1024**2
_MIN_RANGED_READ_BYTES = 768 * 1024  # below this, one request and a checksum cost less than reading columns by range


class DamagedObjectError(UnavailableError):
    """An object's bytes do not match its checksum."""


@dataclass(frozen=True)
class StoredObject:
    """One entry of an object listing."""

    key: str
    size: int
    modified: datetime


@dataclass(frozen=True)
class ObjectVersion:
    """A noncurrent version or a delete marker in a versioned bucket."""

    key: str
    version_id: str
    is_delete_marker: bool


class ObjectStore(ABC):
    """The base class of stores. A subclass implements the four abstract methods."""

    def __init__(self, uri: str, s3_options: S3Options = DEFAULT_S3_OPTIONS) -> None:
        """Set `s3_options` for a local store too, because they also apply to the corpus's sources and sheets."""
        self.uri = uri
        self.s3_options = s3_options

    @abstractmethod
    def get_object(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        """Return the object's bytes, or `length` bytes from `start`. Raise MissingObjectError if `key` is missing."""

    @abstractmethod
    def create_object(self, key: str, data: bytes) -> bool:
        """Write the object atomically and durably. Return False, and write nothing, if `key` exists."""

    @abstractmethod
    def list_objects(self, prefix: str, after: str = "", max_count: int | None = None) -> list[StoredObject]:
        """List the objects under `prefix`, which ends in "/", whose keys sort after `after`.

        With `max_count`, return an arbitrary subset of at most that size.
        """

    @abstractmethod
    def delete_objects(self, keys: Sequence[str]) -> None:
        """Delete the objects of `keys`. Missing objects are ignored."""

    def list_old_versions(self, prefixes: Sequence[str]) -> list[ObjectVersion]:
        """List the noncurrent versions and delete markers below `prefixes`. A store without versioning has none."""
        return []

    def read_version(self, version: ObjectVersion) -> bytes:
        """Return the bytes of a version from `list_old_versions`."""
        raise NotImplementedError

    def delete_versions(self, versions: Sequence[ObjectVersion]) -> dict[ObjectVersion, str]:
        """Delete `versions` permanently, and return those that remain, each with the store's error."""
        return {}

    def has_object(self, key: str) -> bool:
        """Return whether `key` exists."""
        try:
            self.get_object(key, 0, 1)
        except MissingObjectError:
            return False
        return True

    def add_object(self, prefix: str, suffix: str, data: bytes) -> ObjectRef:
        """Store `data` under `prefix`, with a random key that no other writer or attempt uses."""
        key = f"{prefix}/{uuid.uuid4().hex}{suffix}"
        self.create_object(key, data)  # False can only mean that a retry repeated this successful request
        return ObjectRef(key=key, size=len(data), sha256=hashlib.sha256(data).hexdigest())

    def _verify_checksum(self, ref: ObjectRef, sha256: str) -> None:
        if sha256 != ref.sha256:
            raise DamagedObjectError(f"{self.uri}/{ref.key} does not match its checksum; restore it from a backup")

    def fetch_object(self, ref: ObjectRef) -> bytes:
        """Return the bytes of `ref`. Raise DamagedObjectError if they do not match its checksum."""
        data = self.get_object(ref.key)
        self._verify_checksum(ref, hashlib.sha256(data).hexdigest())
        return data

    def stream_object(self, ref: ObjectRef) -> Iterator[bytes]:
        """Yield the bytes of `ref` in blocks. A checksum mismatch raises DamagedObjectError after the last block."""
        digest = hashlib.sha256()
        start = 0
        while True:
            block = self.get_object(ref.key, start, _STREAM_BLOCK_BYTES)
            digest.update(block)
            yield block
            if len(block) < _STREAM_BLOCK_BYTES:
                break
            start += len(block)
        self._verify_checksum(ref, digest.hexdigest())

    def download_object(self, ref: ObjectRef, target: Path) -> None:
        """Write the bytes of `ref` to the file `target`, and verify their checksum."""
        with target.open("wb") as file:
            file.writelines(self.stream_object(ref))

    def open_object(self, ref: ObjectRef) -> BinaryIO:
        """Open `ref` as a seekable file. It fetches only the ranges that are read, so it verifies no checksum."""
        return cast(BinaryIO, _RangeReader(self, ref))

    def add_table(self, prefix: str, table: pl.DataFrame) -> ObjectRef:
        """Store `table` as a Parquet object with a random key under `prefix`."""
        buffer = io.BytesIO()
        table.write_parquet(buffer, compression="zstd", compression_level=1, statistics=False)
        return self.add_object(prefix, ".parquet", buffer.getvalue())

    def read_table(self, ref: ObjectRef, columns: Sequence[str] | None = None) -> pl.DataFrame:
        """Read the Parquet object `ref`. With `columns`, only those columns of a large object are fetched."""
        if not columns or ref.size < _MIN_RANGED_READ_BYTES:
            return pl.read_parquet(self.fetch_object(ref), columns=list(columns) if columns else None)
        try:
            return self._read_columns(ref, list(columns))
        except OSError, ValueError, pl.exceptions.PolarsError:
            self.fetch_object(ref)  # raises a more specific error if the object is missing or damaged
            raise

    def _read_columns(self, ref: ObjectRef, columns: list[str]) -> pl.DataFrame:
        from pyarrow.parquet import ParquetFile

        with self.open_object(ref) as file:
            return pl.DataFrame(ParquetFile(file, pre_buffer=False).read(columns, use_threads=False))

    def iter_tables(self, refs: Sequence[ObjectRef], columns: Sequence[str] | None = None) -> Iterator[pl.DataFrame]:
        """Yield the tables of `refs` in order, with a bounded number in memory."""
        return (self.read_table(ref, columns) for ref in refs)

    def read_tables(self, refs: Sequence[ObjectRef], schema: pl.Schema) -> pl.DataFrame:
        """Concatenate the columns of `schema` from the tables of `refs`, in order."""
        return pl.concat([schema.to_frame(), *self.iter_tables(refs, schema.names())])


class _RangeReader(io.RawIOBase):
    def __init__(self, store: ObjectStore, ref: ObjectRef) -> None:
        self._store = store
        self._ref = ref
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._ref.size)[whence]
        return self._position

    def _read_bytes(self, max_bytes: int) -> bytes:
        length = min(max_bytes, self._ref.size - self._position)
        data = self._store.get_object(self._ref.key, self._position, length) if length > 0 else b""
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self._read_bytes(self._ref.size)

    def readinto(self, buffer: Any) -> int:
        data = self._read_bytes(len(buffer))
        buffer[: len(data)] = data
        return len(data)
