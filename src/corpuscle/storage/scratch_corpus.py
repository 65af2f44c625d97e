"""Locks and verifies the temporary corpus that the cache stores for a source that is read without an ingest."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from corpuscle.utils.checksums import record_checksums, verify_checksums
from corpuscle.utils.directories import remove_directory

_TRANSIENT_DIRECTORIES = ("runs", "drafts", "answers", "reviews", "audit", "discovery")  # objects there get deleted


@contextmanager
def update_scratch_corpus(directory: Path) -> Iterator[None]:
    """Discard the corpus in `directory` if it is damaged; record its checksums after the block has updated it."""
    directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if (manifest := verify_checksums(directory)) is None:
            remove_directory(directory)
            directory.mkdir(mode=0o700)
            record_checksums(directory, [])  # so that an interrupted first ingest can resume
        yield
        subdirectories = (path for path in directory.glob("*/") if path.name not in _TRANSIENT_DIRECTORIES)
        record_checksums(directory, [file for path in subdirectories for file in path.rglob("*")], manifest)
