"""Writes uploads and notes. Each write runs the ingest stages and takes effect when its snapshot is committed."""

import hashlib
import logging
import re
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

import polars as pl

from corpuscle.access.audit_log import ChangeEvent
from corpuscle.access.permissions import HOME_ROOT, Access
from corpuscle.ingest.change_detection import is_within_any
from corpuscle.ingest.embedding.publish import publish_vectors
from corpuscle.ingest.executor import TaskExecutor, create_worker_context
from corpuscle.ingest.source_update import SourceUpdate
from corpuscle.ingest.stored_contents import format_parser_config
from corpuscle.maintenance.compaction import compact_if_needed
from corpuscle.maintenance.holds import store_held_originals
from corpuscle.schemas.errors import BadRequestError, ConflictError, NotFoundError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import Snapshot, SourceOptions
from corpuscle.schemas.tables import LISTING
from corpuscle.sources.upload_source import UPLOADS_SCHEME, UploadSource, UploadVersion, read_uploaded_files
from corpuscle.storage import snapshots
from corpuscle.storage.checkpoints import RunCheckpoints, retry_on_conflict
from corpuscle.storage.locations import open_corpus_store
from corpuscle.storage.object_store import ObjectStore
from corpuscle.utils.paths import get_parent_path, is_within
from corpuscle.workspace.results import FileVersion
from corpuscle.workspace.retired_versions import read_last_versions

_logger = logging.getLogger(__name__)

MAX_PATH_BYTES = 1024
_FORBIDDEN_PATH_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\\\\\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# One lock per store and mount: all but one of the concurrent writers would get a commit conflict and retry.
_mount_locks = defaultdict[tuple[str, str], threading.Lock](threading.Lock)


@contextmanager
def lock_mounts(store: ObjectStore, *mounts: str) -> Iterator[None]:
    """Serialize this process's writers to `mounts`. No read takes these locks."""
    with ExitStack() as stack:
        for mount in sorted(set(mounts)):
            stack.enter_context(_mount_locks[store.uri, mount])
        yield


def resolve_upload_mount(snapshot: Snapshot, path: str) -> str:
    """Return the mount of the writable source for `path`.

    If none exists yet, return the mount that it would have: a home, or the outermost folder that overlaps no source.
    """
    if _FORBIDDEN_PATH_CHARACTERS.search(path) or len(path.encode()) > MAX_PATH_BYTES:
        raise BadRequestError(f"path must have at most {MAX_PATH_BYTES:,} bytes, and no backslash or control character")
    if tombstones := [tombstone for tombstone in snapshot.tombstones if is_within(path, tombstone)]:
        raise BadRequestError(f"{max(tombstones[0], path, key=len)} was purged and cannot be reused; use another name")
    for mount, source in snapshot.sources.items():
        if is_within(path, mount):
            if source.is_uploads:
                return mount
            raise BadRequestError(f"{path} belongs to an ingested source, which is read-only; change it at the source")
    for separator in re.finditer(r"(?<=.)(?:/|$)", path):
        prefix = path[: separator.start()]
        if not any(is_within(reserved_path, prefix) for reserved_path in (HOME_ROOT, *snapshot.sources)):
            return prefix
    raise BadRequestError(f"{path} contains sources or home folders, so it cannot be changed itself")


def require_unused_path(files: pl.DataFrame, path: str) -> None:
    """Raise `ConflictError` if one of `files` is at `path`, above it or below it."""
    ancestor_paths = [path[: slash.start()] for slash in re.finditer("/", path)]
    if (ancestor_files := files.filter(pl.col("path").is_in(ancestor_paths))["path"]).len():
        raise ConflictError(f"{ancestor_files[0]} is a file, so nothing can be put below it")
    if files.filter(is_within_any([path])).height:
        raise ConflictError(f"{path} already exists; choose another name")


def find_stamp(files: pl.DataFrame, path: str) -> UploadVersion | None:
    """Return the version stamp of the file at `path`, or None if `files` has no such file."""
    versions = files.filter(pl.col("path") == path)["version"]
    return UploadVersion.from_string(versions[0]) if versions.len() else None


def require_version(path: str, current: UploadVersion | None, expected_version: int | None) -> None:
    """Raise `ConflictError` unless `expected_version` matches `current`. None expects no file at `path`."""
    if expected_version is not None and current is None:
        raise ConflictError(
            f"there is no file at {path} now, so version {expected_version} is stale; omit version to create it"
        )
    if current and expected_version is None:
        raise ConflictError(f"{path} already exists, at version {current.number}; pass that version to replace it")
    if current and expected_version != current.number:
        raise ConflictError(
            f"version {expected_version} of {path} is stale: "
            f"it is at version {current.number}, by {current.by}; read it again"
        )


@dataclass(frozen=True)
class UploadWriter:
    """Commits uploads on behalf of `author`."""

    settings: Settings
    executor: TaskExecutor
    author: str

    @property
    def _store(self) -> ObjectStore:
        return open_corpus_store(self.settings)

    def put_file(self, path: str, data: bytes, action: str, version: int | None) -> tuple[Snapshot, int]:
        """Commit `data` at `path` with its audit event, and return the snapshot and the file's new version."""
        store = self._store
        sha256 = hashlib.sha256(data).hexdigest()
        base = snapshots.load_snapshot(store)
        if (mount := resolve_upload_mount(base, path)) == path:
            raise BadRequestError(
                f"a file must be inside a folder, such as /notes/ or a home, not directly in {get_parent_path(path)}"
            )
        new_version = 0

        def update_listing(files: pl.DataFrame, base: Snapshot) -> pl.DataFrame:
            nonlocal new_version
            resolve_upload_mount(base, path)
            previous_stamp = find_stamp(files, path)
            require_version(path, previous_stamp, version)
            other_files = files.filter(pl.col("path") != path)
            require_unused_path(other_files, path)
            if any(sha256 in ids for ids in snapshots.load_erasures(store, base).contents.values()):
                raise BadRequestError(f"the content of {path} was purged from this corpus and cannot be added again")
            store.create_object(f"{ObjectPrefix.ORIGINALS}/{sha256}", data)
            if previous_stamp:
                new_version = previous_stamp.number + 1
            else:
                new_version = read_last_versions(store, base, mount, [path])[0] + 1
            now = datetime.now(UTC)
            stamp = UploadVersion(sha256, new_version, action, base.number, now, self.author)
            row = path, None, str(stamp), len(data), now
            return pl.concat([other_files, pl.DataFrame([row], LISTING, orient="row")])

        source = UploadSource(
            UPLOADS_SCHEME + mount, mount, SourceOptions(), store, update_listing, format_parser_config(self.settings)
        )

        def publish_upload() -> Snapshot:
            """Publish the upload. After a commit conflict, the retry repeats the checks in `update_listing`."""
            update = SourceUpdate(self.settings, source)
            worker_context = create_worker_context(self.settings, (update.base or base).embedder)
            event = ChangeEvent(self.author, action, [path], {"version": new_version, "bytes": len(data)})
            return update.publish_text(
                worker_context, self.executor, True, False, f"{action} in {mount}, by {self.author}", event
            )

        # gc retains the objects of an open run.
        with RunCheckpoints(store, base, "upload", sha256, path), lock_mounts(store, mount):
            snapshot = retry_on_conflict(store, publish_upload)
        _logger.info("committed %s of %d bytes in snapshot %d", action, len(data), snapshot.number)
        return snapshot, new_version


def embed_and_compact(settings: Settings, executor: TaskExecutor, segment_ids: Collection[str]) -> None:
    """Run the work that is deferred until the text is searchable.

    Embed `segment_ids` if the corpus has vectors, copy the originals under legal holds, and compact small segments.
    """
    store = open_corpus_store(settings)

    def embed_segments() -> None:
        base = snapshots.load_snapshot(store)
        if segment_ids and any(segment.vectors for segment in base.segments):
            publish_vectors(
                create_worker_context(settings, base.embedder), base, executor, False, segment_ids=segment_ids
            )

    def run_maintenance() -> None:
        base = snapshots.load_snapshot(store)
        store_held_originals(store, base, list(base.holds))
        compact_if_needed(settings, executor, base)

    retry_on_conflict(store, embed_segments)
    retry_on_conflict(store, run_maintenance)


def iterate_versions(store: ObjectStore, snapshot: Snapshot, access: Access, path: str) -> Iterator[FileVersion]:
    """Yield the versions of the upload at `path`, newest first.

    Stop at the first version, at a path that `access` cannot see, or at an expired snapshot.
    """
    mount = resolve_upload_mount(snapshot, path)
    file_rows = read_uploaded_files(store, snapshot, mount).filter(pl.col("path") == path)
    try:
        while file_rows.height and access.is_visible(file_rows["path"][0]):
            stamp = UploadVersion.from_string(file_rows["version"][0])
            stamp_fields = {"action": stamp.action, "by": stamp.by, "time": stamp.time}
            yield FileVersion(version=stamp.number, path=file_rows["path"][0], snapshot=snapshot.number, **stamp_fields)
            if stamp.number == 1:
                return
            snapshot = snapshots.load_snapshot(store, stamp.previous_snapshot)
            mounts = [mount]
            if stamp.action == "move":  # it may have come from another mount
                mounts += [
                    other_mount
                    for other_mount, source in snapshot.sources.items()
                    if source.is_uploads and access.get_roots_within(other_mount) and other_mount != mount
                ]
            is_same_file = pl.col("file_id") == file_rows["file_id"][0]
            for mount in mounts:
                if (file_rows := read_uploaded_files(store, snapshot, mount).filter(is_same_file)).height:
                    break
    except NotFoundError:
        _logger.debug("version history ends: a snapshot before %d has expired", snapshot.number)
