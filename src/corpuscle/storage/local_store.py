"""An object store in a local directory."""

import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from corpuscle.schemas.errors import MissingObjectError, UnavailableError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.settings.s3 import DEFAULT_S3_OPTIONS, S3Options
from corpuscle.schemas.snapshot import ObjectRef
from corpuscle.storage.object_store import ObjectStore, StoredObject

_logger = logging.getLogger(__name__)


class LocalStore(ObjectStore):
    """Stores each object as the file `<root>/<key>`."""

    def __init__(self, uri: str, s3_options: S3Options = DEFAULT_S3_OPTIONS) -> None:
        super().__init__(uri, s3_options)
        self.root = Path(uri)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UnavailableError(f"cannot use the corpus at {self.uri}: {error.strerror}") from error

    def get_object(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        """Read the file of `key`, or `length` bytes of it from `start`."""
        with self._translate_errors():
            try:
                with (self.root / key).open("rb") as file:
                    file.seek(start)
                    return file.read(length)
            except FileNotFoundError as error:
                raise MissingObjectError(f"{self.uri}/{key} is missing; restore it from a backup") from error

    def _read_columns(self, ref: ObjectRef, columns: list[str]) -> pl.DataFrame:
        with (self.root / ref.key).open("rb") as file:
            return pl.read_parquet(file, columns=columns)

    def create_object(self, key: str, data: bytes) -> bool:
        """Write a temporary file and hard-link it to `key`. Return False if `key` exists."""
        with self._translate_errors():
            try:
                return self._create_file(self.root / key, data)
            except FileNotFoundError:  # a concurrent gc may delete the temporary file or the empty parent directory
                _logger.debug("a path was deleted during the creation of %s; retrying", key)
            return self._create_file(self.root / key, data)

    def _create_file(self, target: Path, data: bytes) -> bool:
        temporary_path = self.root / ObjectPrefix.DRAFTS / uuid.uuid4().hex
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it contains the text of every document
        temporary_path.parent.mkdir(exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.link(temporary_path, target)  # unlike a rename, fails if the target exists
        except FileExistsError:
            return False
        finally:
            temporary_path.unlink(missing_ok=True)
        directory_descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(directory_descriptor)
        finally:
            os.close(directory_descriptor)
        return True

    def list_objects(self, prefix: str, after: str = "", max_count: int | None = None) -> list[StoredObject]:
        """List the files under `prefix` whose keys sort after `after`, in no particular order."""
        objects: list[StoredObject] = []
        pending_prefixes = [prefix]
        with self._translate_errors():
            while pending_prefixes:
                directory_prefix = pending_prefixes.pop()
                with suppress(FileNotFoundError), os.scandir(self.root / directory_prefix) as entries:
                    for entry in entries:
                        if entry.is_dir():
                            pending_prefixes.append(f"{directory_prefix}{entry.name}/")
                        elif directory_prefix + entry.name > after:
                            with suppress(FileNotFoundError):  # another writer may be deleting it
                                stat = entry.stat()
                                modified = datetime.fromtimestamp(stat.st_mtime, UTC)
                                objects.append(StoredObject(directory_prefix + entry.name, stat.st_size, modified))
                        if len(objects) == max_count:
                            return objects
        return objects

    def delete_objects(self, keys: Sequence[str]) -> None:
        """Delete the files of `keys`, and their nested parent directories if those become empty."""
        with self._translate_errors():
            for key in keys:
                (self.root / key).unlink(missing_ok=True)
            for parent_prefix in {key.rpartition("/")[0] for key in keys if key.count("/") > 1}:
                with suppress(OSError):  # it is not empty
                    (self.root / parent_prefix).rmdir()
