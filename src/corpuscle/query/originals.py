"""Fetches the original bytes of files: from `originals/` if they are stored there, otherwise from the source."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import polars as pl

from corpuscle.query.context import QueryContext
from corpuscle.schemas.errors import ConflictError, CorpuscleError, MissingObjectError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.status import UnreadableError
from corpuscle.sources.registry import open_source
from corpuscle.sources.upload_source import UploadVersion
from corpuscle.utils.paths import is_within

_logger = logging.getLogger(__name__)

_MEMBER_BYTES_PER_BATCH = 1_000_000_000


class ExtractionJob(NamedTuple):
    """A request to extract `members` from the bytes of the container at the path `root`."""

    settings: Settings
    container: bytes
    root: str
    members: list[str]


def extract_members(job: ExtractionJob) -> dict[str, bytes]:
    """Return the bytes of the job's members by path."""
    from corpuscle.parsing import registry
    from corpuscle.parsing.context import ParseContext
    from corpuscle.parsing.passwords import read_passwords

    context = ParseContext(job.settings, read_passwords(job.settings.password_file))
    return registry.extract_members(job.container, job.root, job.members, context)


def _fetch_root_file(context: QueryContext, path: str) -> bytes | None:
    """Return the bytes of a file that is not in a container, or None if it changed or cannot be fetched."""
    file = context.catalog.files.row(context.catalog.find_row(path), named=True)
    mount, source = next(entry for entry in context.snapshot.sources.items() if is_within(path, entry[0]))
    if source.is_uploads:
        sha256 = UploadVersion.from_string(file["version"]).sha256
        return context.store.get_object(f"{ObjectPrefix.ORIGINALS}/{sha256}")
    content_id = file["content_id"]
    if content_id is None:  # the file was never read, so there is no hash to verify against
        return None
    try:
        return context.store.get_object(f"{ObjectPrefix.ORIGINALS}/{content_id}")
    except MissingObjectError:
        _logger.debug("no stored original for content %s; fetching it from the source", content_id)
    try:
        data = open_source(source.uri, mount, source.options, context.store).fetch_file(
            path, file["key"], file["version"]
        )
    except (UnreadableError, CorpuscleError) as error:
        # Not re-raised, because the message names the source URI, which users must not see.
        _logger.info("cannot fetch content %s from its source: %s", content_id, type(error).__name__)
        return None
    return data if hashlib.sha256(data).hexdigest() == content_id else None


def fetch_original_files(
    unrestricted_context: QueryContext,
    rows: Sequence[int],
    extract: Callable[[ExtractionJob], dict[str, bytes]] = extract_members,
) -> Iterator[tuple[int, bytes]]:
    """Yield each of `rows` with its original bytes, verified by SHA-256. Each container is fetched once."""
    files = unrestricted_context.catalog.files[list(rows)].with_columns(row=pl.Series(rows, dtype=pl.Int64)).sort("row")
    files = files.with_columns(root=pl.coalesce("root", "path")).with_columns(
        batch=pl.col("size").fill_null(0).cum_sum().over("root") // _MEMBER_BYTES_PER_BATCH
    )
    batches = files.group_by("root", "batch", maintain_order=True).agg("row", "path", "content_id")
    fetched_root = None
    root_bytes = None
    for root, _, batch_rows, paths, content_ids in batches.iter_rows():
        if root != fetched_root:
            fetched_root = root
            root_bytes = _fetch_root_file(unrestricted_context, root)
        bytes_by_path = {} if root_bytes is None else {root: root_bytes}
        members = [path for path, content_id in zip(paths, content_ids, strict=True) if path != root and content_id]
        if root_bytes is not None and members:
            bytes_by_path |= extract(ExtractionJob(unrestricted_context.settings, root_bytes, root, members))
        for row, path, content_id in zip(batch_rows, paths, content_ids, strict=True):
            # An upload that was too large to read has no content id.
            if path not in bytes_by_path or content_id not in (None, hashlib.sha256(bytes_by_path[path]).hexdigest()):
                raise ConflictError(
                    f"{root} no longer matches its hash, or cannot be fetched; restore it, or refresh and review it"
                )
            yield row, bytes_by_path[path]
