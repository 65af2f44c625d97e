"""Checks of the corpus's store, its sources and the local disk."""

import os
import shutil
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import polars as pl

from corpuscle.schemas.errors import CorpuscleError, UnavailableError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import SourceRecord
from corpuscle.schemas.status import UnreadableError
from corpuscle.sources.base import SourceReader
from corpuscle.sources.registry import open_source
from corpuscle.storage import snapshots
from corpuscle.storage.local_store import LocalStore
from corpuscle.storage.locations import open_corpus_store
from corpuscle.storage.object_store import ObjectStore
from corpuscle.utils.formatting import format_bytes, format_count

SOURCE_TIMEOUT_SECONDS = 20
_SAMPLE_FILE_COUNT = 3
_MAX_SAMPLE_BYTES = 16_000_000
_MIN_FREE_BYTES = 500_000_000


def check_corpus(settings: Settings) -> str:
    """Check that the newest snapshot is readable, and that the store supports writes, conditions and deletes."""
    store = open_corpus_store(settings)
    snapshot = snapshots.find_latest_snapshot(store)
    details = [f"{store.uri} " + (f"is at snapshot {snapshot.number}" if snapshot else "has no corpus yet"), "writable"]
    if isinstance(store, LocalStore):
        _probe_directory(store.root)
    elif _probe_store(store):
        details.append("the bucket is versioned, so what `gc` deletes remains until a lifecycle rule expires it")
    return "; ".join(details)


def _find_existing_ancestor(path: Path) -> Path:
    return next(ancestor for ancestor in (path, *path.absolute().parents) if ancestor.exists())


def _probe_directory(root: Path) -> None:
    """Probe in a temporary directory, so that no directory of the corpus is created."""
    remedy = "check its permissions and free space, or set --corpus"
    try:
        with tempfile.TemporaryDirectory(prefix=".doctor-", dir=_find_existing_ancestor(root)) as directory:
            _probe_store(LocalStore(directory))
    except (OSError, UnavailableError) as error:
        cause = error.strerror if isinstance(error, OSError) else str(error).rpartition(": ")[2]
        raise UnavailableError(f"cannot write to {root}: {cause}; {remedy}") from error
    for directory in map(str, root.glob("*/")):
        if not os.access(directory, os.W_OK):
            raise UnavailableError(f"cannot write to {directory}; {remedy}")


def _probe_store(store: ObjectStore) -> bool:
    """Write and erase one object outside any snapshot. Return whether the store keeps old versions."""
    key = f"{ObjectPrefix.DRAFTS}/{uuid.uuid4().hex}"
    store.create_object(key, b"first")
    try:
        is_overwritten = store.create_object(key, b"second") or store.get_object(key) != b"first"
    finally:
        store.delete_objects([key])
        versions = store.list_old_versions([key])
        remaining = store.delete_versions(versions)
    if is_overwritten:
        raise UnavailableError(f"{store.uri} ignores If-None-Match, so writers could lose data; use another store")
    if remaining:
        raise UnavailableError(
            f"{store.uri} is versioned and refuses to delete versions ({next(iter(remaining.values()))}), so `purge` "
            "cannot erase text; grant s3:DeleteObjectVersion, and use a bucket without Object Lock"
        )
    return bool(versions)


def check_sources(settings: Settings) -> str:
    """Check that each source can be listed, and that one of its files can be read."""
    store = open_corpus_store(settings)
    try:
        snapshot = snapshots.find_latest_snapshot(store)
    except CorpuscleError as error:
        raise UnavailableError("cannot read the list of sources; fix the corpus check first") from error
    sources = {mount: s for mount, s in (snapshot.sources if snapshot else {}).items() if not s.is_uploads}
    if not sources:
        return "the corpus has no sources"
    pool = ThreadPoolExecutor(len(sources))
    futures = {mount: pool.submit(_probe_source, store, mount, source) for mount, source in sources.items()}
    wait(futures.values(), SOURCE_TIMEOUT_SECONDS)
    pool.shutdown(wait=False)
    failures = []
    for mount, future in futures.items():
        if not future.done():
            failures.append(
                f"{mount}: {sources[mount].uri} timed out after {SOURCE_TIMEOUT_SECONDS} s; check its server"
            )
        elif failure := future.exception():
            failures.append(f"{mount}: {failure}")
    if failures:
        raise UnavailableError(". ".join(failures))
    return f"{format_count(len(sources), 'source')} readable: {', '.join(source.uri for source in sources.values())}"


class _StopListingError(Exception):
    pass


def _list_first_batch(reader: SourceReader, corpus_uri: str) -> pl.DataFrame:
    batches = []

    def stop_listing(batch: pl.DataFrame) -> None:
        batches.append(batch)
        raise _StopListingError

    try:
        return reader.list_files([corpus_uri], stop_listing).files
    except _StopListingError:
        return batches[0]


def _probe_source(store: ObjectStore, mount: str, source: SourceRecord) -> None:
    # A live listing, because an inventory's first table can be very large.
    reader = open_source(source.uri, mount, source.options.model_copy(update={"inventory": ""}), store)
    if not reader.has_entries():
        raise UnavailableError(f"{source.uri} is empty; check that it is mounted, or run `corpuscle unmount {mount}`")
    files = _list_first_batch(reader, store.uri)
    sample = files.filter(pl.col("size").is_between(1, _MAX_SAMPLE_BYTES), ~pl.col("archived")).sort("size")
    errors = []
    for path, key, version in sample.head(_SAMPLE_FILE_COUNT).select("path", "key", "version").iter_rows():
        try:
            reader.fetch_file(path, key, version)
            return
        except UnreadableError as error:
            errors.append(error)
    if errors:
        raise UnavailableError(f"cannot read the files in {source.uri} ({errors[0]}); grant read access")


def check_disk(settings: Settings) -> str:
    """Check that the temporary and cache directories are writable and have free space."""
    # tempfile.gettempdir() would skip a TMPDIR that is full, but Ray does not.
    directories = {"TMPDIR": Path(os.environ.get("TMPDIR") or "/tmp"), "CORPUSCLE_CACHE_DIR": settings.cache_directory}
    if ray_directory := os.environ.get("RAY_TMPDIR"):
        directories["RAY_TMPDIR"] = Path(ray_directory)
    details = []
    failures = []
    for variable, directory in directories.items():
        try:
            existing = _find_existing_ancestor(directory)
            free_bytes = shutil.disk_usage(existing).free
            with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
                file.write(b"\0")
        except OSError as error:
            failures.append(f"cannot write to {directory}: {error.strerror}; set {variable} to another directory")
            continue
        details.append(f"{directory} has {format_bytes(free_bytes)} free")
        if free_bytes < _MIN_FREE_BYTES:
            failures.append(f"{details[-1]}; make {format_bytes(_MIN_FREE_BYTES)} free, or change {variable}")
    if failures:
        raise UnavailableError(". ".join(failures))
    return "; ".join(details)
