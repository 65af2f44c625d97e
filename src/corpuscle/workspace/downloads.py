"""Reads a file's original bytes for download. A worker opens containers, because a parser can crash."""

from functools import partial

from corpuscle.ingest.executor import TaskExecutor, WorkerLost, remove_secrets
from corpuscle.query.context import QueryContext
from corpuscle.query.originals import ExtractionJob, extract_members, fetch_original_files
from corpuscle.schemas.errors import BadRequestError, ConflictError
from corpuscle.utils.paths import is_within


def _extract_in_worker(executor: TaskExecutor, job: ExtractionJob) -> dict[str, bytes]:
    ((_, output),) = executor.attempt_jobs(extract_members, [job._replace(settings=remove_secrets(job.settings))])
    return {} if isinstance(output, WorkerLost) else output


def read_original(context: QueryContext, path: str, executor: TaskExecutor) -> bytes:
    """Return the original bytes of the file or container member at `path`."""
    if context.catalog.find_row(path) is None:
        raise BadRequestError(f"{path} is a folder; specify one of its files")
    # A user can have access to a member without access to its container.
    unrestricted_context = QueryContext(context.store, context.settings, context.snapshot)
    if any(is_within(tombstone, path) for tombstone in unrestricted_context.snapshot.tombstones):
        raise ConflictError(f"{path} contains purged content, so its original is withheld")
    try:
        ((_, data),) = fetch_original_files(
            unrestricted_context,
            [unrestricted_context.catalog.find_row(path) or 0],
            partial(_extract_in_worker, executor),
        )
    except ConflictError:  # not chained, because it names a container that the user may not be allowed to see
        raise ConflictError(
            f"the original of {path} has changed, or cannot be fetched; `read` has its stored text"
        ) from None
    return data
