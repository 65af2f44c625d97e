"""A matter's settings. They are stored in the corpus, so that every user gets the same counts."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from corpuscle.access.audit_log import ChangeEvent
from corpuscle.discovery.append_only_table import AppendOnlyTable
from corpuscle.discovery.results import Dedupe
from corpuscle.schemas.snapshot import FrozenModel, ObjectRef
from corpuscle.storage.object_store import ObjectStore

_REVISIONS_SCHEMA = pl.Schema({"matter": pl.String()})


class MatterDefinition(FrozenModel):
    timezone: str = "UTC"
    custodian_level: int = 1  # the depth below a source of the folder that names the custodian; 0 is the source
    dedupe: Dedupe = "none"
    custodians: ObjectRef | None = None  # a table of `path` and `custodian`
    families: ObjectRef | None = None  # a table of `file_id` and `parent_id`
    hashes: ObjectRef | None = None  # a table of `hash`


def _parse_latest_revision(revisions: pl.DataFrame) -> MatterDefinition:
    return MatterDefinition.model_validate_json(revisions["matter"][-1]) if revisions.height else MatterDefinition()


def load_matter(store: ObjectStore) -> MatterDefinition:
    """Return the matter's current settings, or the defaults if none are stored."""
    return _parse_latest_revision(AppendOnlyTable(store, "matter", _REVISIONS_SCHEMA).read_rows())


def update_matter(store: ObjectStore, changes: Mapping[str, Any], event: ChangeEvent) -> None:
    """Apply `changes` to the matter, and record `event` atomically with them."""

    def build_revision(revisions: pl.DataFrame) -> pl.DataFrame:
        matter = _parse_latest_revision(revisions).model_copy(update=changes)
        return pl.DataFrame({"matter": [matter.model_dump_json()]})

    AppendOnlyTable(store, "matter", _REVISIONS_SCHEMA).append_rows(build_revision, event)
