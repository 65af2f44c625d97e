"""Classifies failures that the host may have caused. They are transient, so every run retries the file."""

import errno
import re
from collections.abc import Iterator

import polars as pl

from corpuscle.schemas.errors import UnavailableError, summarize_error

# These phrases are stored in the `reason` column and matched there, in existing corpora too: do not reword them.
KILLED = "the parser crashed, ran out of memory or passed its deadline"
OUT_OF_MEMORY = "the parser ran out of memory; see parse_memory_bytes"
DOCLING_FAILED = "Docling failed"
OCR_FAILED = "OCR failed"
TESSERACT_FAILED = "Tesseract failed"
TESSERACT_TIMED_OUT = "Tesseract ran past"
_TRANSIENT_REASONS = (KILLED, OUT_OF_MEMORY, DOCLING_FAILED, OCR_FAILED, TESSERACT_FAILED, TESSERACT_TIMED_OUT)

HAS_TRANSIENT_FAILURE = pl.col("reason").str.contains_any(list(_TRANSIENT_REASONS)).fill_null(False)

_HOST_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EMFILE, errno.ENFILE)
# torch, OpenVINO and OpenCV report a failed allocation with an exception type that they also use for other errors.
_ALLOCATION_FAILURE = re.compile(
    r"bad_alloc|out of memory|insufficient memory|(?:can't|cannot|failed to) allocate", re.IGNORECASE
)


def is_transient(reason: str | None) -> bool:
    """Return whether `reason` names a failure that another attempt may not repeat."""
    return any(phrase in (reason or "") for phrase in _TRANSIENT_REASONS)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or an error that it wraps, is a failed allocation."""
    return any(isinstance(cause, MemoryError) or _ALLOCATION_FAILURE.search(str(cause)) for cause in _walk_chain(error))


def raise_if_host_error(error: BaseException) -> None:
    """Raise UnavailableError if `error` comes from a full or read-only disk, or from the open file limit."""
    for cause in _walk_chain(error):
        if isinstance(cause, OSError) and (cause.errno in _HOST_ERRNOS or "No usable temporary" in str(cause)):
            raise UnavailableError(
                f"a parser cannot use temporary files ({summarize_error(cause)}); "
                "check the free space in TMPDIR and `ulimit -n`, then rerun the command to resume"
            ) from error


def _walk_chain(error: BaseException | None) -> Iterator[BaseException]:
    visited_ids = set()
    while error is not None and id(error) not in visited_ids:
        visited_ids.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
