"""The ingest status of a file. Every listed path has exactly one."""

from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    PARTIAL = "partial"
    EMPTY = "empty"
    ENCRYPTED = "encrypted"
    CORRUPT = "corrupt"
    UNSUPPORTED = "unsupported"
    TOO_LARGE = "too_large"
    ARCHIVED = "archived"
    EXCLUDED = "excluded"
    FAILED = "failed"


READABLE = (Status.OK.value, Status.PARTIAL.value)
PURGED_REASON = "purged"  # the stored `reason` of a file that is excluded because its content was purged


class UnreadableError(Exception):
    """One file cannot be read. It becomes a row with `status` and `reason`, and the run continues."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason
