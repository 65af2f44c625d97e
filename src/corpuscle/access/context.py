"""The dependencies of operations on users, groups and the audit log."""

from collections.abc import Callable
from dataclasses import dataclass

from corpuscle.access import directory_store
from corpuscle.access.audit_log import ChangeEvent
from corpuscle.access.directory import Directory
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import Snapshot
from corpuscle.storage.object_store import ObjectStore


@dataclass(frozen=True)
class AccessContext:
    """The store, settings and user directory of one corpus."""

    store: ObjectStore
    settings: Settings
    directory: directory_store.CurrentDirectory
    load_snapshot: Callable[[], Snapshot]  # the default snapshot; raises NotFoundError if there is none
    ensure_first_snapshot: Callable[[], None]

    def update_directory(
        self, user: str | None, change: Callable[[Directory], object], action: str, *paths: str, **details: object
    ) -> Directory:
        """Commit `change` to the directory, atomically with its audit event."""
        return directory_store.commit_update(self.store, change, ChangeEvent(user, action, paths, details))
