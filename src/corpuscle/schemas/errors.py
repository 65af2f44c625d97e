"""Errors, classified by who can act on them. Each message is one line: the cause, then the remedy."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path


class CorpuscleError(Exception):
    """A failure that is explained to the user, with no traceback."""


class BadRequestError(CorpuscleError):
    """The caller can correct the arguments and retry."""


class BadArgumentsError(BadRequestError):
    """An argument is unknown, missing or out of its range."""


class NotFoundError(BadRequestError):
    """A path, snapshot or source does not exist, or the caller may not see it."""


class ForbiddenError(BadRequestError):
    """The caller is not permitted to perform this operation."""


class ConflictError(BadRequestError):
    """The target has changed since the caller read it, or already exists."""


class UnavailableError(CorpuscleError):
    """Storage, a cluster or a model server is unavailable or denies access. An operator can act on it."""


class MissingObjectError(UnavailableError):
    """An object is not in the corpus's storage."""


def summarize_error(error: BaseException) -> str:
    """Return the message of `error` as one line of at most 300 characters, or its type name if it is empty."""
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextmanager
def translate_cache_errors(directory: Path) -> Generator[None]:
    """Convert an `OSError` from writing to the cache `directory` into an `UnavailableError` with a remedy."""
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"cannot write to {directory}: {error.strerror}; set CORPUSCLE_CACHE_DIR") from error
