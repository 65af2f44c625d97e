"""Selects the documents that a discovery command operates on."""

from typing import Any, NamedTuple

from corpuscle.access import audit_log
from corpuscle.discovery.dedupe.exact_duplicates import find_primary_rows
from corpuscle.discovery.matter.documents import MatterDocuments, RowIndices, RowMask
from corpuscle.discovery.matter.population import select_population
from corpuscle.discovery.results import Dedupe, DocumentFilter
from corpuscle.discovery.tags.history import find_tagged_documents
from corpuscle.discovery.terms.evaluation import match_terms
from corpuscle.discovery.terms.parser import parse_term
from corpuscle.query.context import QueryContext
from corpuscle.schemas.errors import ForbiddenError


class DocumentSelection(NamedTuple):
    documents: MatterDocuments
    mask: RowMask  # includes duplicates
    dedupe: Dedupe
    primary_rows: RowIndices  # for each catalog row, the duplicate that represents it
    notes: list[str]

    def remove_duplicates(self, mask: RowMask) -> RowMask:
        """Return `mask` with each document replaced by its primary."""
        return mask if self.dedupe == "none" else self.documents.build_mask(self.primary_rows[mask])


def select_documents(context: QueryContext, document_filter: DocumentFilter) -> DocumentSelection:
    """Return the documents that meet every condition of `document_filter`."""
    documents = MatterDocuments(context)
    mask, notes = select_population(
        documents, document_filter.folder, {"since": document_filter.since, "until": document_filter.until}
    )
    if tags := document_filter.tag:
        mask &= find_tagged_documents(documents, [tags] if isinstance(tags, str) else tags)
    if document_filter.query is not None:
        (mask,) = match_terms(documents, mask, [parse_term(document_filter.query)])
    dedupe = document_filter.dedupe or documents.matter.dedupe
    return DocumentSelection(documents, mask, dedupe, find_primary_rows(documents, mask, dedupe), notes)


def serialize_filter(document_filter: DocumentFilter) -> dict[str, Any]:
    """Return the non-default filter fields, without the fields that a subclass adds."""
    return document_filter.model_dump(include=set(DocumentFilter.model_fields), exclude_defaults=True)


def get_author_name(context: QueryContext) -> str:
    """Return the name under which a change is recorded: the user's, or else the operator's."""
    return context.access.user or audit_log.OPERATOR_NAME


def require_admin(context: QueryContext, action: str) -> None:
    """Raise ForbiddenError, naming `action`, unless the user is an admin who sees the whole corpus."""
    if not (context.access.admin and context.access.is_unrestricted):
        raise ForbiddenError(f"only an admin may {action}")
