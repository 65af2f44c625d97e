"""Maintenance hooks for tags: retains the contents that screening needs, and erases notes on purged files."""

import logging
from itertools import pairwise

import polars as pl

from corpuscle.discovery.append_only_table import AppendOnlyTable
from corpuscle.discovery.dedupe.exact_duplicates import match_mail_keys
from corpuscle.discovery.matter.documents import MAIL_FORMATS
from corpuscle.discovery.production.numbering import IDENTITY_COLUMNS, BatesRegistry
from corpuscle.discovery.tags import history
from corpuscle.schemas.tables import DOCUMENTS
from corpuscle.storage import snapshots
from corpuscle.storage.erasure import PurgeTarget
from corpuscle.storage.object_store import ObjectStore

_logger = logging.getLogger(__name__)

# The identity of a tagged file, and the content id of one `later` version of it.
_VERSIONS_SCHEMA = pl.Schema(dict.fromkeys([*IDENTITY_COLUMNS, "later"], pl.String()))
_MAILBOX = pl.col("file_id").str.extract(r"^(.*)/").alias("mailbox")
_STORED_SCHEMA = pl.Schema(
    {name: DOCUMENTS[name] for name in ("content_id", "format", "created", "metadata", "members")}
)


def _open_versions(store: ObjectStore) -> AppendOnlyTable:
    return AppendOnlyTable(store, "versions", _VERSIONS_SCHEMA)


def _load_privilege_entries(store: ObjectStore) -> pl.DataFrame:
    entries = history.get_active_entries(history.open_tag_events(store).read_rows())
    return history.filter_by_tag(entries, history.is_privilege)


def _find_edits(store: ObjectStore, entries: pl.DataFrame) -> pl.DataFrame:
    """Return the contents that replaced those of `entries`, in the snapshots that have not expired."""
    entries = entries.select(IDENTITY_COLUMNS).unique()
    if entries.is_empty():
        return _VERSIONS_SCHEMA.to_frame()
    editable = history.filter_editable(entries)
    messages = entries.join(editable, on=IDENTITY_COLUMNS, how="anti")
    readable_snapshots = snapshots.load_history(store, snapshots.load_snapshot(store))
    since = {ref: snapshot.number for snapshot in reversed(readable_snapshots) for ref in snapshot.list_file_tables()}
    until = {ref: snapshot.number for snapshot in readable_snapshots for ref in snapshot.list_file_tables()}
    version_tables = []
    mailbox_tables = []
    for ref, files in zip(since, store.iter_tables(list(since), IDENTITY_COLUMNS), strict=True):
        versions = editable.join(files.select("file_id", later="content_id"), on="file_id")
        version_tables.append(versions.with_columns(since=since[ref], until=until[ref]))
        if messages.height:
            rows = files.filter(_MAILBOX.is_in(messages.select(_MAILBOX).to_series().implode()))
            mailbox_tables.append(rows.drop_nulls().with_columns(since=since[ref]))
    if not version_tables:
        return _VERSIONS_SCHEMA.to_frame()
    is_tagged = pl.col("later").fill_null("") == pl.col("content_id")
    first_tagged_snapshot = pl.col("since").filter(is_tagged).min().over(IDENTITY_COLUMNS).fill_null(0)
    edits = pl.concat(version_tables).filter(~is_tagged, pl.col("until") >= first_tagged_snapshot)
    edits = edits.select(_VERSIONS_SCHEMA.names()).drop_nulls()
    if mailbox_tables:
        recorded = _open_versions(store).read_rows().join(messages, on=IDENTITY_COLUMNS, how="semi")
        tracked = pl.concat([messages.with_columns(later="content_id"), recorded])
        edits = edits.vstack(_find_message_edits(pl.concat(mailbox_tables), tracked))
    return edits.unique()


def _find_message_edits(rows: pl.DataFrame, tracked: pl.DataFrame) -> pl.DataFrame:
    """Return the contents that replaced a `tracked` message: it left its mailbox, and new content has its index.

    Content that was already in the mailbox is a renumbered message, not an edit. `rows` has each state of the
    mailboxes, by `since`; `tracked` has each tag's identity with its known versions as `later`.
    """
    tracked = tracked.with_columns(mailbox=_MAILBOX)
    edits = [_VERSIONS_SCHEMA.to_frame()]
    for (mailbox,), states in rows.sort("since").group_by(_MAILBOX):
        versions = tracked.filter(mailbox=mailbox).drop("mailbox")
        for before, after in pairwise(states.partition_by("since")):
            removed = before.join(after, on="content_id", how="anti").select("file_id", earlier="content_id")
            added = after.join(before, on="content_id", how="anti").select("file_id", later="content_id")
            replaced = removed.join(added, on="file_id").drop("file_id")
            edits.append(versions.rename({"later": "earlier"}).join(replaced, on="earlier").drop("earlier"))
            versions = versions.vstack(edits[-1]).unique()
    return pl.concat(edits)


def find_mail_variants(stored: pl.DataFrame, content_ids: set[str]) -> set[str]:
    """Return the stored mails that are copies or edits of one in `content_ids`, whether or not a file has them now."""
    mails = stored.filter(pl.col("format").is_in(MAIL_FORMATS))
    known = mails.filter(pl.col("content_id").is_in(list(content_ids)))
    return set(mails["content_id"].filter(match_mail_keys(known, mails)))


def record_tagged_versions(store: ObjectStore) -> None:
    """Store the later versions of privileged files. Call it before expiring or purging snapshots, their only record."""
    edits = _find_edits(store, _load_privilege_entries(store))
    if edits.height:
        added = _open_versions(store).append_rows(
            lambda recorded: edits.join(recorded, on=_VERSIONS_SCHEMA.names(), how="anti")
        )
        _logger.info("recorded %d new versions of privileged files", added.height)


def find_later_versions(store: ObjectStore, entries: pl.DataFrame) -> set[str]:
    """Return every other content id that the files of `entries` have had since they were tagged."""
    # Snapshots are read first: a version whose snapshot expires concurrently is then already in the versions table.
    edits = _find_edits(store, entries)
    recorded = _open_versions(store).read_rows().join(entries, on=IDENTITY_COLUMNS, how="semi")
    return {*edits["later"], *recorded["later"]}


def find_nested_contents(stored: pl.DataFrame, content_ids: set[str]) -> set[str]:
    """Return the members of `content_ids`, at any depth. `stored` has each `content_id` with its `members`."""
    nested_ids = set[str]()
    while content_ids:
        members = stored.filter(pl.col("content_id").is_in(list(content_ids)))["members"].explode()
        content_ids = set(members.struct.field("content_id").drop_nulls()) - nested_ids
        nested_ids |= content_ids
    return nested_ids


def list_retained_contents(store: ObjectStore) -> pl.Series:
    """Return the content ids that compaction retains after their files are deleted.

    Copies and quotes of privileged contents must still be found, and produced contents must be screened again
    whenever something is tagged.
    """
    entries = _load_privilege_entries(store)
    content_ids = set(entries["content_id"]) | find_later_versions(store, entries)
    produced = BatesRegistry(store).list_produced_documents()
    produced_ids = set(produced.filter(pl.col("form") != "placeholder")["content_id"])
    if content_ids or produced_ids:
        tables = [segment.documents for segment in snapshots.load_snapshot(store).segments]  # an index may be missing
        stored = store.read_tables(tables, _STORED_SCHEMA)
        content_ids |= find_mail_variants(stored, content_ids) | produced_ids
        content_ids |= find_nested_contents(stored, content_ids)
    return pl.Series("content_id", sorted(content_ids), pl.String)


def erase_tag_notes(store: ObjectStore, target: PurgeTarget) -> None:
    """Clear the notes on purged files, which may quote them. The tags remain, because they still withhold copies."""
    is_purged = pl.col("file_id").is_in(list(target.file_ids)) | pl.col("content_id").is_in(list(target.content_ids))
    tag_events = history.open_tag_events(store)
    if event_count := tag_events.read_rows().filter(is_purged).height:
        note = pl.when(is_purged).then(pl.lit("")).otherwise("note")
        tag_events.rewrite_rows(lambda events: events.with_columns(note=note))
        _logger.info("erased the notes of %d tag events", event_count)
