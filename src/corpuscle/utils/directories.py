"""Local directories that are built once and are read-only afterwards."""

import logging
import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from corpuscle.utils.checksums import Manifest, record_checksums, verify_checksums

_logger = logging.getLogger(__name__)


def build_directory_once(directory: Path, build: Callable[[Path], object]) -> Path:
    """Return `directory`, after `ensure_directory` has verified or built it."""
    ensure_directory(directory, build)
    return directory


def ensure_directory(directory: Path, build: Callable[[Path], object]) -> Manifest | None:
    """Fill `directory` with `build` if it is missing or fails its checksums. Other processes wait for that build.

    Returns:
        The manifest, or None if another process removed the new directory immediately.

    Raises:
        OSError: The directory cannot be written.
    """
    if (manifest := verify_checksums(directory)) is not None:
        return manifest
    from filelock import FileLock

    lock_path = directory.with_name(f"{directory.name}.lock")
    directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(lock_path):
        if verify_checksums(directory) is None:
            _build_directory(directory, build)
        lock_path.unlink(missing_ok=True)  # while it is held, so that no two processes lock different inodes
    return verify_checksums(directory)


def _build_directory(directory: Path, build: Callable[[Path], object]) -> None:
    if directory.exists():
        _logger.info("%s is damaged; building it again", directory)
        remove_directory(directory)
    temporary_path = directory.with_name(f"{directory.name}.draft")
    shutil.rmtree(temporary_path, ignore_errors=True)
    temporary_path.mkdir()
    build(temporary_path)
    record_checksums(temporary_path, list(temporary_path.rglob("*")))
    for path in filter(Path.is_file, temporary_path.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # reports a delayed write error before the directory is published
    temporary_path.rename(directory)


def remove_directory(directory: Path) -> None:
    """Remove `directory` atomically. Files that a process has open stay readable."""
    with suppress(FileNotFoundError):
        shutil.rmtree(directory.rename(directory.with_name(f"evicted-{uuid.uuid4().hex}")), ignore_errors=True)
