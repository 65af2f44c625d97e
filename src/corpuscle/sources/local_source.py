"""The source connector for a local directory."""

import errno
import logging
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import polars as pl

from corpuscle.schemas.errors import BadRequestError, NotFoundError, UnavailableError
from corpuscle.schemas.status import Status, UnreadableError
from corpuscle.sources.base import ListingCallback, SourceListing, SourceReader

_logger = logging.getLogger(__name__)

_BATCH_SIZE = 10_000
_UNKNOWN_STAT = os.stat_result((0,) * 10)


class LocalSource(SourceReader):
    """Reads the files under a directory. It follows only symbolic links to files of the same source."""

    _skipped_locations: tuple[str, ...] = ()  # symbolic links into these are not followed either

    def has_entries(self) -> bool:
        """Return whether the directory has a file at any depth. Raise if `uri` is not a directory."""
        if not Path(self.uri).exists():
            raise NotFoundError(f"the source {self.uri} does not exist; pass a directory or s3://bucket/prefix")
        if not Path(self.uri).is_dir():
            raise BadRequestError(f"the source {self.uri} is a file; pass the directory that contains it")
        with suppress(OSError), os.scandir(self.uri) as entries:  # a walk would first read the entire directory
            if any(entry.is_file() for entry in entries):
                return True
        return any(names for names, _ in self._walk_files(1))

    def list_files(self, skipped_locations: Sequence[str], on_batch: ListingCallback | None = None) -> SourceListing:
        """List every file outside `skipped_locations`. Raise UnavailableError if a directory cannot be listed."""
        self._skipped_locations = tuple(skipped_locations)
        return self._collect_listing(
            (self._build_table(names, _build_metadata_table(stats)) for names, stats in self._walk_files(_BATCH_SIZE)),
            on_batch,
        )

    def _walk_files(self, batch_size: int) -> Iterator[tuple[list[str], list[os.stat_result]]]:
        """Yield batches of file names and their stats. The lists are reused, so each is valid until the next batch."""
        root = self.uri.rstrip("/") + "/"
        pending_directories = [""]
        directory = ""
        skipped_directories = {
            f"{location}/".removeprefix(root) for location in self._skipped_locations if location.startswith(root)
        }
        names: list[str] = []
        stats: list[os.stat_result] = []
        try:
            device = Path(root).stat().st_dev
            while pending_directories:
                directory = pending_directories.pop()
                if directory in skipped_directories or (
                    directory and self._exclude_regex and re.search(self._exclude_regex, directory)
                ):
                    continue
                for _ in self._scan_directory(root, directory, pending_directories, names, stats):
                    if len(names) >= batch_size:
                        yield names, stats
                        names.clear()
                        stats.clear()
            directory = ""
            if Path(root).stat().st_dev != device:
                raise OSError(errno.ENODEV, "it was unmounted during the listing")
        except OSError as error:
            remedy = "fix its permissions or --exclude it" if error.errno == errno.EACCES else "try again"
            raise UnavailableError(
                f"cannot list {root}{directory}: {error.strerror}, so nothing was changed; {remedy}"
            ) from error
        yield names, stats

    def _scan_directory(
        self, root: str, directory: str, pending_directories: list[str], names: list[str], stats: list[os.stat_result]
    ) -> Iterator[None]:
        """Append the entries of `directory` to the lists, and yield after each batch.

        This loop takes most of the time of a refresh that finds no change.
        """
        # With a descriptor, each stat looks up one name and not the whole path.
        descriptor = _open_path(root + directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            # Read every entry before the first stat, so that a file that is being saved is not listed twice.
            entries = list(os.scandir(descriptor))
            while entries:
                batch = entries[-_BATCH_SIZE:]
                del entries[-_BATCH_SIZE:]  # frees memory, because an entry caches its stat
                for entry in batch:
                    try:
                        if entry.is_symlink():
                            target = self._resolve_link(root + directory + entry.name)
                            stats.append(target.stat() if target else entry.stat(follow_symlinks=False))
                        elif entry.is_dir():
                            pending_directories.append(f"{directory}{entry.name}/")
                            continue
                        else:
                            stats.append(entry.stat())
                        names.append(directory + entry.name)
                    except FileNotFoundError:
                        _logger.debug("a file in %s%s was deleted during the listing", root, directory)
                        continue
                    except OSError as error:
                        if error.errno != errno.ENAMETOOLONG:
                            raise
                        # A network or NTFS mount can list a name that Linux cannot open. Its fetch reports `failed`.
                        stats.append(_UNKNOWN_STAT)
                        names.append(directory + entry.name)
                yield
        finally:
            os.close(descriptor)

    def _resolve_link(self, link: str) -> Path | None:
        """Return the target of `link`, or None unless it is a file that this source includes."""
        with suppress(OSError):
            target = Path(os.path.realpath(link, strict=True))
            if target.is_relative_to(self.uri) and target.is_file():
                is_excluded = self._exclude_regex and re.search(
                    self._exclude_regex, target.relative_to(self.uri).as_posix()
                )
                skipped_locations = (
                    location for location in self._skipped_locations if Path(location).is_relative_to(self.uri)
                )
                if not is_excluded and not any(target.is_relative_to(location) for location in skipped_locations):
                    return target
        return None

    def _read_file(self, key: bytes, version: str) -> bytes:
        path = f"{self.uri}/{os.fsdecode(key)}"
        try:
            try:
                return _read_regular_file(path)
            except OSError as error:
                if error.errno != errno.ELOOP:
                    raise
            if target := self._resolve_link(path):
                return _read_regular_file(str(target))
            raise UnreadableError(Status.EXCLUDED, "a symbolic link that leads to no file of this source")
        except OSError as error:
            if error.errno == errno.ENXIO:
                raise _create_special_file_error() from error
            raise UnreadableError(Status.FAILED, f"could not be read: {error.strerror}") from error


def _build_metadata_table(stats: list[os.stat_result]) -> pl.DataFrame:
    fields = ("st_size", "st_mtime_ns", "st_ctime_ns")
    table = pl.DataFrame(
        [pl.Series(name, list(map(attrgetter(name), stats)), pl.Int64, strict=False) for name in fields]
    )
    return table.select(
        # No program can set the ctime, so it reveals an edit that preserves the size and the mtime.
        version=pl.concat_str(fields, separator="-", ignore_nulls=True),
        size="st_size",
        modified=pl.col("st_mtime_ns") // 1000,  # null outside the years 1678 to 2262
        archived=False,
    )


def _create_special_file_error() -> UnreadableError:
    return UnreadableError(Status.UNSUPPORTED, "a pipe, socket or device")


def _open_path(path: str, flags: int) -> int:
    """Return a descriptor as `os.open` does. A path over PATH_MAX is opened one component at a time."""
    try:
        return os.open(path, flags)
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
    *directory_names, name = filter(None, path.split("/"))
    # O_PATH needs no read permission, which the directories above a source may lack.
    directory_flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
    parent = os.open("/", directory_flags)
    try:
        for directory_name in directory_names:
            child = os.open(directory_name, directory_flags, dir_fd=parent)
            os.close(parent)
            parent = child
        return os.open(name, flags, dir_fd=parent)
    finally:
        os.close(parent)


def _read_regular_file(path: str) -> bytes:
    """Return the file's bytes, without following a symbolic link or blocking on a pipe."""
    with open(
        path, "rb", 0, opener=lambda name, flags: _open_path(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    ) as file:
        initial_stat = os.fstat(file.fileno())
        if not stat.S_ISREG(initial_stat.st_mode):
            raise _create_special_file_error()
        data = file.readall()
        if os.fstat(file.fileno()).st_ctime_ns != initial_stat.st_ctime_ns:
            raise UnreadableError(Status.FAILED, "changed while it was read")
        return data
