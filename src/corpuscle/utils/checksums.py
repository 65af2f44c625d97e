"""Checksums of the files in a cache directory.

The manifest stores each file's hash with its stat identity and the boot id. A file is hashed again only when one of
those differs, so checking an unchanged directory costs one stat for each file.
"""

import errno
import functools
import json
import logging
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

import xxhash

MANIFEST_NAME = "checksums.json"
MUTABLE_SUFFIX = ".mutable"  # files that change after the build, and that their reader verifies
_UNCHECKED_SUFFIXES = (MUTABLE_SUFFIX, ".lock")  # tantivy writes empty lock files when it opens an index
_READ_BYTES = 1024**2
_RESOURCE_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)  # these do not indicate a damaged file
_logger = logging.getLogger(__name__)

type Manifest = dict[str, tuple[str, str]]  # from a relative path to its checksum and its identity


@functools.cache
def _get_boot_id() -> str:
    """Return the boot id. A power failure or a restored disk can change a file without changing its stat."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        import psutil

        return str(psutil.boot_time())


def get_identity(file: Path | str | int) -> str:
    """Return a token that changes when `file`, a path or a descriptor, is written or replaced, or after a reboot."""
    stat = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    return f"{_get_boot_id()}:{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def _hash_file(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while block := file.read(_READ_BYTES):
            digest.update(block)
    return digest.hexdigest()


def _write_manifest(directory: Path, manifest: Manifest) -> None:
    temporary_path = directory / f"{uuid.uuid4().hex}.tmp"
    try:
        temporary_path.write_text(json.dumps(manifest))
        temporary_path.replace(directory / MANIFEST_NAME)
    finally:
        temporary_path.unlink(missing_ok=True)


def record_checksums(directory: Path, files: Iterable[Path], verified: Manifest | None = None) -> None:
    """Write the manifest of `files`. Entries of `verified` whose identity still matches are not hashed again."""
    manifest: Manifest = {}
    for path in files:
        name = path.relative_to(directory).as_posix()
        if path.is_file() and name != MANIFEST_NAME and not name.endswith(_UNCHECKED_SUFFIXES):
            identity = get_identity(path)
            entry = (verified or {}).get(name)
            manifest[name] = entry if entry and entry[1] == identity else (_hash_file(path), identity)
    _write_manifest(directory, manifest)


def verify_checksums(directory: Path, *, rehash: bool = False) -> Manifest | None:
    """Return the manifest with current identities, or None if it or one of its files is missing or damaged.

    With `rehash`, files whose identity is unchanged are hashed too.
    """
    try:
        entries = json.loads((directory / MANIFEST_NAME).read_bytes()).items()
        recorded: Manifest = {name: (checksum, identity) for name, (checksum, identity) in entries}
        current: Manifest = {}
        for name, (checksum, recorded_identity) in recorded.items():
            identity = get_identity(directory / name)
            if (rehash or identity != recorded_identity) and _hash_file(directory / name) != checksum:
                _logger.info("%s does not match its checksum", directory / name)
                return None
            current[name] = (checksum, identity)
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, AttributeError) as error:
        _logger.debug("cannot verify %s: %r", directory, error)
        return None
    except OSError as error:
        if error.errno in _RESOURCE_ERRORS:
            raise
        _logger.info("cannot read %s: %s", error.filename or directory, error.strerror)
        return None
    if current != recorded:
        try:
            _write_manifest(directory, current)
        except OSError as error:  # as in a read-only image; the next process hashes the files again
            _logger.info("cannot update the manifest of %s: %s", directory, error.strerror)
    return current
