"""A transactional outbox: side effects that take effect if, and only if, a conditional write does.

An entry is staged before the write, with the key and the SHA-256 of the object to be written. It is committed once that
key contains those bytes, and aborted once it contains others. Any process can therefore complete a crashed writer's
side effects.
"""

import hashlib
import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from corpuscle.schemas.errors import CorpuscleError, MissingObjectError, UnavailableError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.storage.object_store import ObjectStore

_logger = logging.getLogger(__name__)


class OutboxEntry(BaseModel):
    """A side effect, `payload`, that applies only if the object `commit_key` has the hash `commit_sha256`."""

    key: str
    commit_key: str
    commit_sha256: str
    payload: dict[str, Any]


@contextmanager
def log_failure(step: str) -> Iterator[None]:
    """Log and suppress the failure of a `step` that follows a commit, because the commit remains valid."""
    try:
        yield
    except CorpuscleError as error:
        _logger.warning("cannot %s: %s", step, error)


def commit_object(store: ObjectStore, key: str, data: bytes) -> bool:
    """Create `key` with `data`, which is unique to this attempt. Return False if another writer created it first."""
    try:
        is_created = store.create_object(key, data)
    except UnavailableError:
        _logger.info("the conditional write of %s failed; checking whether the object exists", key)
        with suppress(UnavailableError):  # the write may have succeeded, with only its response lost
            return store.get_object(key) == data
        raise
    # The precondition also fails for a retry of this request, if the response to its first attempt was lost.
    return is_created or store.get_object(key) == data


def stage_entry(
    store: ObjectStore, topic: str, commit_key: str, commit_data: bytes, payload: dict[str, Any]
) -> OutboxEntry:
    """Store `payload` under `topic`, conditional on `commit_key` being created with `commit_data`."""
    entry = OutboxEntry(
        key=f"{ObjectPrefix.OUTBOX}/{topic}-{uuid.uuid4().hex}.json",
        commit_key=commit_key,
        commit_sha256=hashlib.sha256(commit_data).hexdigest(),
        payload=payload,
    )
    store.create_object(entry.key, entry.model_dump_json().encode())
    return entry


def read_entries(store: ObjectStore, topic: str) -> tuple[list[OutboxEntry], list[OutboxEntry]]:
    """Return the committed and the aborted entries of `topic`. Entries whose write is undecided are in neither."""
    committed: list[OutboxEntry] = []
    aborted: list[OutboxEntry] = []
    for stored in store.list_objects(f"{ObjectPrefix.OUTBOX}/"):
        if stored.key.startswith(f"{ObjectPrefix.OUTBOX}/{topic}-"):
            # A missing entry was just delivered; a missing commit object has not been written yet.
            with suppress(MissingObjectError):
                entry = _read_entry(store, stored.key)
                is_committed = hashlib.sha256(store.get_object(entry.commit_key)).hexdigest() == entry.commit_sha256
                (committed if is_committed else aborted).append(entry)
    return committed, aborted


def delete_entries(store: ObjectStore, entries: Sequence[OutboxEntry]) -> None:
    """Delete entries that were delivered or aborted."""
    store.delete_objects([entry.key for entry in entries])


def _read_entry(store: ObjectStore, key: str) -> OutboxEntry:
    try:
        return OutboxEntry.model_validate_json(store.get_object(key))
    except ValidationError as error:
        raise UnavailableError(f"{store.uri}/{key} is damaged; restore it from a backup") from error
