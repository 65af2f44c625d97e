"""The log of tag events, and the current tags that follow from it."""

import difflib
import re
from collections.abc import Callable, Sequence

import polars as pl

from corpuscle.discovery.append_only_table import AppendOnlyTable
from corpuscle.discovery.matter.documents import MatterDocuments, RowMask
from corpuscle.discovery.production.numbering import IDENTITY_COLUMNS, get_identities
from corpuscle.query.context import QueryContext
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.tables import TIME
from corpuscle.storage.object_store import ObjectStore

FINGERPRINT_COLUMN = "print"  # part of the stored format

_EVENTS_SCHEMA = pl.Schema(
    dict.fromkeys([*IDENTITY_COLUMNS, FINGERPRINT_COLUMN, "tag", "by", "note"], pl.String())
    | {"removed": pl.Boolean(), "time": TIME}
)
_PRIVILEGE_PATTERN = r"privi?[le]|(^|\W)priv($|\W)|attorney-client|work-product"
_NEGATION_PATTERN = r"(not?|non|un)-?"
_MAILBOX_MESSAGE_PATTERN = r"/[0-9]{4,}\.eml"


def normalize_tag(raw_tag: str) -> str:
    """Return `raw_tag` case-folded and hyphenated. Raise BadRequestError if it has invalid characters."""
    tag = re.sub(r"[\s_-]+", "-", raw_tag.strip().casefold())
    if not re.fullmatch(r"\w[\w:/.-]*", tag):
        raise BadRequestError(f"invalid tag {raw_tag!r}; use letters, digits, - and :")
    return tag


def is_release(tag: str) -> bool:
    """Return whether `tag` releases a document for production, as not-privileged does."""
    return bool(re.fullmatch(rf"{_NEGATION_PATTERN}priv(ileged?)?", tag))


def is_privilege(tag: str) -> bool:
    """Return whether `tag` withholds a document. Misspellings match too, because a missed tag discloses advice."""
    return bool(re.search(_PRIVILEGE_PATTERN, tag)) and not re.match(rf"{_NEGATION_PATTERN}(priv|attorney|work)", tag)


def open_tag_events(store: ObjectStore) -> AppendOnlyTable:
    """Return the table that records every addition and removal of a tag."""
    return AppendOnlyTable(store, "tags", _EVENTS_SCHEMA)


def get_active_entries(events: pl.DataFrame) -> pl.DataFrame:
    """Return the latest event for each document and tag, unless it is a removal."""
    return events.unique([*IDENTITY_COLUMNS, "tag"], keep="last", maintain_order=True).filter(~pl.col("removed"))


def filter_by_tag(entries: pl.DataFrame, predicate: Callable[[str], bool]) -> pl.DataFrame:
    """Return the `entries` whose tag satisfies `predicate`."""
    return entries.filter(pl.col("tag").is_in(list(filter(predicate, entries["tag"].unique()))))


def filter_editable(entries: pl.DataFrame) -> pl.DataFrame:
    """Return the `entries` for which new content under the same file id is an edit, not another mailbox message."""
    return entries.filter(~pl.col("file_id").str.contains(_MAILBOX_MESSAGE_PATTERN))


def locate_entries(context: QueryContext, entries: pl.DataFrame) -> pl.DataFrame:
    """Add each entry's catalog `row`, following renames and edits. Entries of deleted files are dropped.

    A member's file id is its name, and deleting a message renumbers its mailbox, so members are matched by content.
    """
    files = get_identities(context)
    source = pl.col("file_id").str.extract("^([^/]*)/").alias("source")
    unchanged = entries.join(files, on=IDENTITY_COLUMNS)
    unmatched = entries.join(files, on=IDENTITY_COLUMNS, how="anti")
    if unmatched.is_empty():
        return unchanged
    members = files.select(source, "content_id", "row").filter(pl.col("content_id") != "")
    moved = unmatched.with_columns(source).join(members, on=["source", "content_id"]).drop("source")
    unmatched = filter_editable(unmatched.join(moved, on=IDENTITY_COLUMNS, how="anti"))
    edited = unmatched.join(files.drop("content_id"), on="file_id")
    # The release of an earlier version does not apply to edited content.
    return pl.concat([unchanged, moved, edited.join(filter_by_tag(edited, is_release), on="tag", how="anti")])


def load_current_tags(context: QueryContext) -> pl.DataFrame:
    """Return the active tag entries, each with its catalog `row`."""
    return locate_entries(context, get_active_entries(open_tag_events(context.store).read_rows()))


def find_tagged_documents(documents: MatterDocuments, tags: Sequence[str]) -> RowMask:
    """Return the documents that have any of `tags`. An unused tag is probably a typo, and raises BadRequestError."""
    entries = load_current_tags(documents.context)
    names = list(map(normalize_tag, tags))
    known_names = sorted(entries["tag"].unique())
    for name in names:
        if name not in known_names:
            suggestions = difflib.get_close_matches(name, known_names, n=1)
            hint = f"did you mean {suggestions[0]}?" if suggestions else "`corpuscle tags` lists the tags in use"
            raise BadRequestError(f"nothing is tagged {name}; {hint}")
    return documents.find_owners(documents.build_mask(entries.filter(pl.col("tag").is_in(names))["row"].to_numpy()))
