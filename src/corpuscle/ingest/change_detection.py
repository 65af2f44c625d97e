"""Compares a source's listing with its stored files tables, one table at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from corpuscle.access.permissions import HOME_ROOT
from corpuscle.parsing.failures import HAS_TRANSIENT_FAILURE
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.snapshot import ObjectRef, Snapshot
from corpuscle.schemas.status import Status
from corpuscle.schemas.tables import FILES, LISTING, compact_strings
from corpuscle.sources.base import SourceListing
from corpuscle.sources.upload_source import UPLOADS_SCHEME
from corpuscle.storage.object_store import ObjectStore
from corpuscle.utils.paths import get_base_name, is_within, normalize_path

SOURCE_OBJECT = pl.coalesce("root", "path")  # the row's own path, or that of its outermost container
IS_OBJECT = pl.col("root").is_null()
_NEEDS_RETRY = (
    pl.col("status").is_in([Status.FAILED.value, Status.ARCHIVED.value]) | pl.col("stale") | HAS_TRANSIENT_FAILURE
)
_NEVER_PARSED = pl.col("status").is_in([Status.TOO_LARGE.value, Status.EXCLUDED.value])


@dataclass(frozen=True)
class FileTableSummary:
    """One files table. It covers the paths up to `last_path`; a source's last table also covers all later paths."""

    ref: ObjectRef
    last_path: str
    status_counts: pl.DataFrame


@dataclass(frozen=True)
class SourceChanges:
    """The difference between a source's listing and its stored files tables."""

    files_to_read: pl.DataFrame  # LISTING
    replaced_rows: pl.DataFrame  # the FILES rows of objects that are read again or were removed
    tables: list[FileTableSummary]
    listed_paths: pl.Series  # sorted
    added_count: int
    changed_count: int
    removed_count: int
    unchanged_count: int

    @property
    def is_empty(self) -> bool:
        return self.files_to_read.is_empty() and self.replaced_rows.is_empty()


def choose_mount(uri: str, at: str | None, snapshot: Snapshot | None) -> str:
    """Return the mount path of `uri`: `at` if given, else its current mount, else its base name.

    Raise BadRequestError if that path overlaps another source or the home directories.
    """
    sources = snapshot.sources if snapshot else {}
    current_mount = next((mount for mount, source in sources.items() if source.uri == uri), None)
    mount = normalize_path(at or current_mount or get_base_name(uri))
    # A user with the same name as one of the source's directories would get that directory as a home.
    if is_within(mount, HOME_ROOT) and not uri.startswith(UPLOADS_SCHEME):
        raise BadRequestError(f"{HOME_ROOT} is reserved for users' homes; mount {uri} elsewhere with --at PATH")
    for other_mount, source in sources.items():
        if (is_within(mount, other_mount) or is_within(other_mount, mount)) and (other_mount, source.uri) != (
            mount,
            uri,
        ):
            raise BadRequestError(
                f"{source.uri} is already mounted at {other_mount}; mount {uri} elsewhere with --at PATH"
            )
    return mount


def is_within_any(prefixes: Iterable[str]) -> pl.Expr:
    """Return an expression that tests whether `path` is at or below one of `prefixes`."""
    patterns = [f"\0{prefix.rstrip('/')}/" for prefix in prefixes]
    return ("\0" + pl.col("path") + "/").str.contains_any(patterns) if patterns else pl.lit(False)


def is_in_sorted(values: pl.Series, sorted_values: pl.Series) -> pl.Series:
    """Return `values.is_in(sorted_values)`, by binary search so that a large `sorted_values` is cheap."""
    if sorted_values.is_empty() or values.is_empty():
        return pl.repeat(False, len(values), eager=True)
    return sorted_values.gather(sorted_values.search_sorted(values).clip(0, len(sorted_values) - 1)) == values


def count_statuses(files: pl.DataFrame) -> pl.DataFrame:
    """Count the rows of `files` by `status`, `stale` and `has_transient_failure`."""
    return files.group_by("status", "stale", has_transient_failure=HAS_TRANSIENT_FAILURE).len()


def plan_changes(
    store: ObjectStore,
    refs: Sequence[ObjectRef],
    listing: SourceListing,
    get_reusable_ids: Callable[[], pl.Series] | None,
) -> SourceChanges:
    """Compare `listing` with the files tables `refs`, and return the files to read and the rows to replace.

    `get_reusable_ids` returns the sorted ids of the contents that need no parsing. It is None if the parser
    configuration is unchanged.
    """
    paths = listing.files["path"]
    files_to_read = [LISTING.to_frame()]
    replaced_rows = [FILES.to_frame()]
    tables: list[FileTableSummary] = []
    start = added_count = changed_count = removed_count = unchanged_count = 0
    columns = ["path", "root", "version", "status", "reason", "stale"]
    for ref, files in zip(refs, store.iter_tables(refs, columns), strict=True):
        stored_objects = files.filter(IS_OBJECT)
        tables.append(FileTableSummary(ref, stored_objects["path"][-1], count_statuses(files)))
        end = len(paths) if ref is refs[-1] else paths.search_sorted(tables[-1].last_path, "right")
        listed_objects = listing.files[start:end]
        start = end
        members = files.filter(~IS_OBJECT)
        # An S3 key can equal a member's path. The container is then read again, to rename the member.
        retry_path_groups = [
            members["root"].filter(is_in_sorted(members["path"], paths)),
            _select_source_objects(files, _NEEDS_RETRY),
        ]
        if get_reusable_ids:
            content_ids = store.read_table(ref, ["content_id"]).to_series()
            is_outdated = content_ids.is_not_null() & ~is_in_sorted(content_ids.fill_null(""), get_reusable_ids())
            retry_path_groups.append(_select_source_objects(files, pl.lit(is_outdated) | _NEVER_PARSED))
        retry_paths = pl.concat(retry_path_groups)
        if retry_paths.is_empty() and stored_objects.select("path", "version").equals(
            listed_objects.select("path", "version")
        ):
            unchanged_count += stored_objects.height
            continue
        files = store.read_table(ref)
        if listing.as_of:
            listed_objects = _add_newer_files(listed_objects, files.filter(IS_OBJECT), listing.as_of)
        joined = listed_objects.join(
            stored_objects.select("path", old="version"), on="path", how="left", maintain_order="left"
        )
        has_same_version = (joined["version"] == joined["old"]).fill_null(False)
        is_current = has_same_version & (joined["archived"] | ~joined["path"].is_in(retry_paths.implode()))
        files_to_read.append(compact_strings(listed_objects.filter(~is_current).select(LISTING.names())))
        replaced_rows.append(
            compact_strings(files.filter(~SOURCE_OBJECT.is_in(listed_objects["path"].filter(is_current).implode())))
        )
        new_path_count = joined["old"].null_count()
        same_version_count = int(has_same_version.sum())
        added_count += new_path_count
        unchanged_count += same_version_count
        changed_count += listed_objects.height - new_path_count - same_version_count
        removed_count += stored_objects.height - (listed_objects.height - new_path_count)
    if not refs:
        files_to_read = [listing.files.select(LISTING.names())]
        added_count = len(paths)
    return SourceChanges(
        pl.concat(files_to_read),
        pl.concat(replaced_rows),
        tables,
        paths,
        added_count,
        changed_count,
        removed_count,
        unchanged_count,
    )


def _select_source_objects(files: pl.DataFrame, condition: pl.Expr) -> pl.Series:
    return files.filter(condition).select(SOURCE_OBJECT).to_series()


def _add_newer_files(listed_objects: pl.DataFrame, stored_objects: pl.DataFrame, as_of: datetime) -> pl.DataFrame:
    """Add the stored objects modified since `as_of`, which an inventory from that time must not revert."""
    newer_objects = stored_objects.filter(pl.col("modified") >= as_of).select(*LISTING.names(), archived=False)
    return pl.concat([newer_objects, listed_objects.join(newer_objects, on="path", how="anti")]).sort("path")


def check_mass_delete(uri: str, changes: SourceChanges, deleted_count: int) -> None:
    """Raise BadRequestError if `deleted_count` is over half of the source's files.

    An unmounted or partly copied source is indistinguishable from one whose files were deleted.
    """
    previous_count = changes.changed_count + changes.removed_count + changes.unchanged_count
    if deleted_count > previous_count / 2:
        raise BadRequestError(
            f"{uri} has lost {deleted_count:,} of its {previous_count:,} files, so nothing was changed; "
            "if this is intended, pass --allow-mass-delete"
        )
