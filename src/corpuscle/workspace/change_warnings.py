"""Warnings in the result of a change: broken links, orphans with a suggested hub, and duplicates."""

from corpuscle.query.catalog.stored_rows import NO_DOCUMENT
from corpuscle.query.context import QueryContext
from corpuscle.query.references.listing import Reference, list_referrer_rows
from corpuscle.query.references.suggestions import suggest_links
from corpuscle.query.tools.links import list_links
from corpuscle.schemas.status import READABLE
from corpuscle.utils.paths import is_within
from corpuscle.workspace.results import BrokenLink, ChangeResult

_MAX_LISTED_ITEMS = 100
_MAX_CHECKED_REFERRERS = 50


def _list_references(context: QueryContext, path: str, *, back: bool = False, dead: bool = False) -> list[Reference]:
    if not context.catalog.has_path(path):
        return []
    items = list_links(context, path, back=back, dead=dead, limit=_MAX_LISTED_ITEMS).items
    return [item for item in items if isinstance(item, Reference)]


def _build_broken_links(references: list[Reference]) -> list[BrokenLink]:
    return [BrokenLink(path=link.path, text=link.text, href=link.href) for link in references[:_MAX_LISTED_ITEMS]]


def add_write_warnings(context: QueryContext, result: ChangeResult, is_new: bool) -> None:
    """Add the written file's status, broken links, duplicates and orphan warning to `result`."""
    catalog = context.catalog
    if (catalog_row := catalog.find_row(result.path)) is None:  # a concurrent request moved or deleted it
        return
    result.status, result.reason = catalog.files.select("status", "reason").row(catalog_row)
    result.broken_links = _build_broken_links(_list_references(context, result.path, dead=True))
    if (document_index := int(catalog.document_indexes[catalog_row])) != NO_DOCUMENT:
        duplicate_rows = [
            other_row
            for other_row in catalog.find_document_rows(document_index)[: _MAX_LISTED_ITEMS + 1].tolist()
            if other_row != catalog_row
        ]
        result.duplicates = catalog.paths.gather(duplicate_rows).to_list() if duplicate_rows else []
    if is_new and result.status in READABLE and not list_referrer_rows(context, catalog_row):
        result.orphan = True
        result.hub = next(
            (suggestion.path for suggestion in suggest_links(context, catalog_row) if suggestion.reason == "orphan"),
            None,
        )


def add_relocation_warnings(
    before: QueryContext, after: QueryContext, path: str, to: str | None, result: ChangeResult
) -> None:
    """Add to `result` the links that a move or delete broke: those into `path`, and those out of `to`."""
    inbound_links = [link for link in _list_references(before, path, back=True) if not is_within(link.path, path)]
    referrer_paths = list(dict.fromkeys(link.path for link in inbound_links))[:_MAX_CHECKED_REFERRERS]
    previously_valid_links = {(link.path, link.text) for link in inbound_links}
    broken_links = [
        link for referrer_path in referrer_paths for link in _list_references(after, referrer_path, dead=True)
    ]
    broken_outbound_links = _list_references(after, to, dead=True) if to else []
    result.broken_links = _build_broken_links(
        [*(link for link in broken_links if (link.path, link.text) in previously_valid_links), *broken_outbound_links]
    )
