"""Decides what a production withholds. Uncertain documents are withheld until a person tags them not-privileged."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from corpuscle.discovery.dedupe.exact_duplicates import SENDER, get_all_fingerprints, get_native_rows, match_mail_keys
from corpuscle.discovery.matter.documents import CONTAINER_FORMATS, MatterDocuments, RowMask
from corpuscle.discovery.privilege import retention
from corpuscle.discovery.privilege.quote_detection import PrivilegedText, find_full_quotes, find_partial_quotes
from corpuscle.discovery.tags import history
from corpuscle.schemas.status import PURGED_REASON, Status
from corpuscle.schemas.tables import SHEET_LIST_TITLE
from corpuscle.utils.paths import is_within

_logger = logging.getLogger(__name__)

SHEET_LIST_HEADING = f"## {SHEET_LIST_TITLE}"

# The values of the privilege log's CAUSE column.
TAGGED = "tagged privileged"
COPY = "copy of privileged content"
ATTACHED = "attached to a privileged document"
QUOTES = "holds the text of a privileged document"
PASSAGE = "holds a passage of a privileged document"
EARLIER_VERSION = "another version of a privileged document"
CONTAINS_WITHHELD = "native holds a withheld document"
PURGED = "native holds a purged file"
UNOPENED = "native holds an archive or file that could not be checked"

# The values of the privilege log's WITHHELD column.
IN_FULL = "in full"
NATIVE_ONLY = "native only"

EMPTY_CONTENT_ID = hashlib.sha256().hexdigest()

_SHARED_PART_ROLES = ("sheet", "text", "image")  # unrelated documents can share these: a template or a slip sheet
_STORED_COLUMNS = ("content_id", "format", "created", "metadata", "members")


@dataclass(frozen=True)
class ScreeningResult:
    """What a production withholds, by catalog row.

    Attributes:
        document_causes: The cause for each document that is withheld in full.
        native_causes: The cause for each document whose text is produced but whose native is withheld.
        bases: The note or else the name of the tag behind each of `document_causes`.
    """

    document_causes: dict[int, str]
    native_causes: dict[int, str]
    bases: dict[int, str]


def load_privilege_decisions(documents: MatterDocuments) -> pl.DataFrame:
    """Return the active tags that withhold or release, including those on deleted files."""
    entries = history.get_active_entries(history.open_tag_events(documents.context.store).read_rows())
    return history.filter_by_tag(entries, lambda tag: history.is_privilege(tag) or history.is_release(tag))


def screen_families(
    documents: MatterDocuments, decisions: pl.DataFrame, family_mask: RowMask, is_earlier_version: RowMask | None = None
) -> ScreeningResult:
    """Screen the complete families in `family_mask`, given the `decisions` on the whole matter.

    `is_earlier_version` marks produced contents of files that were edited and then tagged.
    """
    _logger.info("screening %d documents against %d privilege decisions", family_mask.sum(), decisions.height)
    result = _PrivilegeScreener(documents, decisions).screen_families(family_mask, is_earlier_version)
    _logger.info("withholding %d documents and %d natives", len(result.document_causes), len(result.native_causes))
    return result


class _PrivilegeScreener:
    def __init__(self, documents: MatterDocuments, decisions: pl.DataFrame) -> None:
        self._documents = documents
        self._context = documents.context
        self._content_ids = self._context.catalog.files["content_id"]
        self._fingerprints = get_all_fingerprints(documents)
        self._entries = history.filter_by_tag(decisions, history.is_privilege)
        self._is_tagged = self._find_documents(self._entries)
        releases = history.filter_by_tag(decisions, history.is_release)
        self._is_released = self._expand_to_duplicates(self._find_documents(releases))
        # Includes the contents of deleted files, whose copies, attachments and quotes may remain.
        columns = (segment.document_metadata.select(_STORED_COLUMNS) for segment in self._context.segments)
        self._stored = pl.concat(columns).with_row_index("document_index").unique("content_id", keep="last")

    def _find_documents(self, entries: pl.DataFrame) -> RowMask:
        rows = history.locate_entries(self._context, entries)["row"].to_numpy()
        return self._documents.find_owners(self._documents.build_mask(rows))

    def _expand_to_duplicates(self, mask: RowMask) -> RowMask:
        is_duplicate = self._fingerprints.is_in(self._fingerprints.filter(mask).implode()).to_numpy()
        return np.asarray(is_duplicate & self._documents.is_document)

    def _get_content_ids(self, mask: RowMask, *excluded_roles: str) -> set[str]:
        parts = self._documents.parts.table.filter(
            pl.Series(mask[self._documents.parts["row"]]), ~pl.col("role").is_in(list(excluded_roles))
        )
        return set(self._content_ids.gather(parts["file"]).drop_nulls()) - {EMPTY_CONTENT_ID}

    def _find_files(self, content_ids: set[str]) -> RowMask:
        return self._content_ids.is_in(list(content_ids)).fill_null(False).to_numpy()

    def _find_children(self, mask: RowMask) -> RowMask:
        parents = self._documents.columns["parent"]
        return np.asarray((parents >= 0) & mask[parents])

    def screen_families(self, family_mask: RowMask, is_earlier_version: RowMask | None) -> ScreeningResult:
        """Apply the privilege rules in order. A document's cause is the first rule that withholds it."""
        documents = self._documents
        causes = np.zeros(len(family_mask), object)  # 0 where the document is not withheld

        def withhold_documents(mask: RowMask, cause: str) -> bool:
            is_new = mask & (causes == 0)
            causes[is_new] = cause
            return bool(is_new.any())

        # A release never overrides a privilege tag on the same content.
        tagged_ids = self._get_content_ids(self._is_tagged, *_SHARED_PART_ROLES) | set(self._entries["content_id"])
        tagged_ids -= {"", EMPTY_CONTENT_ID}
        fingerprints = set(self._entries[history.FINGERPRINT_COLUMN].drop_nulls())
        fingerprints |= set(self._fingerprints.filter(self._is_tagged))
        fingerprints -= {EMPTY_CONTENT_ID}
        is_duplicate = self._fingerprints.is_in(list(fingerprints)).to_numpy() & documents.is_document
        withhold_documents(self._is_tagged, TAGGED)
        withhold_documents(is_duplicate | documents.find_owners(self._find_files(tagged_ids)), COPY)

        released_ids = self._get_content_ids(self._is_released)
        version_ids = retention.find_later_versions(self._context.store, self._entries)
        version_ids = version_ids - released_ids - {EMPTY_CONTENT_ID}
        privileged_ids = tagged_ids | version_ids | self._get_content_ids(is_duplicate, *_SHARED_PART_ROLES)
        privileged_contents = self._stored.filter(pl.col("content_id").is_in(list(privileged_ids)))
        is_mail_variant = (
            match_mail_keys(privileged_contents, self._context.catalog.document_metadata) & documents.is_document
        )
        withhold_documents(is_mail_variant & ~self._is_released, COPY)
        version_ids |= retention.find_mail_variants(self._stored, privileged_ids) - released_ids

        # Propagate to attachments and their copies until a fixed point.
        withheld_content_ids = tagged_ids | version_ids
        while True:
            has_new_attachments = withhold_documents(self._find_children(causes != 0) & ~self._is_released, ATTACHED)
            withheld_content_ids |= self._get_content_ids(causes == ATTACHED)
            withheld_content_ids |= self._get_content_ids(self._is_tagged | is_duplicate)
            nested_ids = retention.find_nested_contents(self._stored, withheld_content_ids)
            withheld_content_ids |= nested_ids - released_ids - {EMPTY_CONTENT_ID}
            is_attachment_copy = self._expand_to_duplicates(causes == ATTACHED) & ~self._find_files({EMPTY_CONTENT_ID})
            is_copy = is_attachment_copy | documents.find_owners(self._find_files(withheld_content_ids))
            has_new_copies = withhold_documents(is_copy & ~self._is_released, COPY)
            if not (has_new_attachments or has_new_copies):
                break

        tagged_source_ids = tagged_ids | version_ids | self._get_content_ids(self._is_tagged)
        sources = self._load_privileged_texts(withheld_content_ids, tagged_source_ids)
        for find_quotes, cause in ((find_full_quotes, QUOTES), (find_partial_quotes, PASSAGE)):
            withhold_documents(find_quotes(documents, family_mask & (causes == 0) & ~self._is_released, sources), cause)

        if is_earlier_version is not None:
            withhold_documents(is_earlier_version & ~self._is_released, EARLIER_VERSION)

        is_withheld = causes != 0
        withheld_rows = np.flatnonzero(is_withheld & family_mask).tolist()
        document_causes = {catalog_row: causes[catalog_row] for catalog_row in withheld_rows}
        withheld_content_ids |= self._get_content_ids(is_withheld, *_SHARED_PART_ROLES)
        native_causes = dict(self._find_withheld_natives(family_mask & ~is_withheld, is_withheld, withheld_content_ids))
        return ScreeningResult(document_causes, native_causes, self._find_bases(withheld_rows))

    def _load_privileged_texts(self, content_ids: set[str], tagged_ids: set[str]) -> list[PrivilegedText]:
        """Load the texts of `content_ids`, except containers' and workbooks', which only list their members."""
        stored = self._stored.filter(pl.col("content_id").is_in(list(content_ids)))
        stored = stored.select("content_id", "document_index", "format", "created", sender=SENDER)
        sources = []
        for content_id, document_index, format, created, sender in stored.iter_rows():
            if format in CONTAINER_FORMATS:
                continue
            text = self._context.read_document_text(document_index)
            if not text.startswith(SHEET_LIST_HEADING):
                sources.append(PrivilegedText(text, format, created, content_id in tagged_ids, sender))
        return sources

    def _find_withheld_natives(
        self, is_produced: RowMask, is_withheld: RowMask, withheld_content_ids: set[str]
    ) -> Iterator[tuple[int, str]]:
        """Yield the row and cause of each produced document whose native has withheld, purged or unchecked content."""
        catalog = self._context.catalog
        parents = self._documents.columns["parent"]
        has_withheld_descendant = np.zeros(len(is_produced), np.bool_)
        level = np.flatnonzero(is_withheld)
        while len(level):
            level = np.unique(parents[level][parents[level] >= 0])
            has_withheld_descendant[level] = True
        status = catalog.files["status"]
        is_archive = catalog.document_metadata["format"].is_in([*CONTAINER_FORMATS, "rar"]).fill_null(False)
        is_unread_archive = is_archive & ~status.is_in([Status.OK, Status.EMPTY])
        is_unopened = (is_unread_archive | status.is_in([Status.TOO_LARGE, Status.FAILED])).to_numpy()
        masks_by_cause = {
            CONTAINS_WITHHELD: self._find_files(withheld_content_ids),
            PURGED: catalog.files["reason"].eq_missing(PURGED_REASON).to_numpy(),
            UNOPENED: is_unopened & ~self._is_released & bool(self._entries.height),
        }
        native_rows = get_native_rows(self._documents)
        purged_paths = self._context.snapshot.tombstones
        for catalog_row in np.flatnonzero(is_produced).tolist():
            native_row = int(native_rows[catalog_row])
            path = catalog.paths.item(native_row)
            member_rows = catalog.find_rows_below(path)
            causes = [CONTAINS_WITHHELD] if has_withheld_descendant[catalog_row] else []
            causes += [PURGED for purged_path in purged_paths if is_within(purged_path, path)]
            causes += [
                cause for cause, mask in masks_by_cause.items() if mask[member_rows.start : member_rows.stop].any()
            ]
            if causes:
                yield catalog_row, causes[0]
            elif (
                masks_by_cause[UNOPENED][native_row]
                and self._content_ids.item(native_row)
                and not self._is_released[catalog_row]
            ):
                yield catalog_row, UNOPENED

    def _find_bases(self, rows: list[int]) -> dict[int, str]:
        """Return the basis of each of `rows`. A copy inherits its original's, and an attachment its parent's."""
        basis = pl.when(pl.col("note") != "").then("note").otherwise("tag").alias("basis")
        entries = self._entries.with_columns(basis).sort("time")
        basis_by_row = dict(history.locate_entries(self._context, entries).select("row", "basis").iter_rows())
        basis_by_fingerprint = dict(entries.select(history.FINGERPRINT_COLUMN, "basis").iter_rows())

        def find_basis(catalog_row: int) -> str:
            while catalog_row >= 0:
                if text := basis_by_row.get(catalog_row) or basis_by_fingerprint.get(
                    self._fingerprints.item(catalog_row)
                ):
                    return str(text)
                catalog_row = int(self._documents.columns["parent"][catalog_row])
            return ""

        return {catalog_row: find_basis(catalog_row) for catalog_row in rows}
