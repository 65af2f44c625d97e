"""The last version number of each upload path that was vacated, so that no path ever reuses a version number.

Paths are stored as hashes, so a purge has no name to erase here.
"""

import hashlib
from collections.abc import Iterable

import polars as pl

from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.snapshot import ObjectRef, Snapshot
from corpuscle.sources.upload_source import UploadVersion, read_uploaded_files
from corpuscle.storage.object_store import ObjectStore

_SCHEMA = pl.Schema({"path_hash": pl.Binary(), "version": pl.Int64()})


def _hash_paths(paths: Iterable[str]) -> pl.Series:
    hashes = [hashlib.blake2b(path.encode(), digest_size=16).digest() for path in paths]
    return pl.Series("path_hash", hashes, pl.Binary)


def _read_table(store: ObjectStore, snapshot: Snapshot, mount: str) -> pl.DataFrame:
    ref = snapshot.retired_versions.get(mount)
    return store.read_table(ref) if ref else _SCHEMA.to_frame()


def read_last_versions(store: ObjectStore, snapshot: Snapshot, mount: str, paths: Iterable[str]) -> list[int]:
    """Return the last retired version number of each of `paths`, or 0 for a path that has none."""
    hashes = _hash_paths(paths).to_frame()
    joined = hashes.join(_read_table(store, snapshot, mount), on="path_hash", how="left", maintain_order="left")
    return joined["version"].fill_null(0).to_list()


def retire_versions(store: ObjectStore, snapshot: Snapshot, mount: str, files: pl.DataFrame) -> ObjectRef:
    """Write the table of `mount` with the versions of `files` added. `files` has no members of containers."""
    numbers = pl.Series(
        "version", [UploadVersion.from_string(version).number for version in files["version"]], pl.Int64
    )
    table = pl.concat([_read_table(store, snapshot, mount), pl.DataFrame([_hash_paths(files["path"]), numbers])])
    return store.add_table(ObjectPrefix.VERSIONS, table.group_by("path_hash").max())


def retire_purged_versions(store: ObjectStore, snapshot: Snapshot, is_purged: pl.Expr) -> dict[str, ObjectRef]:
    """Return `snapshot.retired_versions` with the versions of the uploads that `is_purged` selects added."""
    retired = dict(snapshot.retired_versions)
    for mount, source in snapshot.sources.items():
        if source.is_uploads and (files := read_uploaded_files(store, snapshot, mount).filter(is_purged)).height:
            retired[mount] = retire_versions(store, snapshot, mount, files)
    return retired
