"""Fills the cache ahead of the first query."""

import logging

from corpuscle.query.context import QueryContext
from corpuscle.query.metadata.versions import find_version_rows
from corpuscle.query.references.title_mentions import find_title_mentions
from corpuscle.query.segments.shards import collect_missing_segments
from corpuscle.query.tools import browse, search
from corpuscle.query.tools.declaration import get_tool

_logger = logging.getLogger(__name__)


def warm_catalog(context: QueryContext) -> None:
    """Build the snapshot's path tables. The tools are called directly, so that no audit event is recorded."""
    get_tool(browse.list_directory).function(context, limit=1)
    if len(context.catalog.paths):
        context.catalog.find_document_rows(0)
        context.catalog.unreadable_rows.sum()
        find_version_rows(context, 0)
        find_title_mentions(context, "Warming Up")
        with collect_missing_segments():
            get_tool(search.search_documents).function(context, "warming up", mode="names")


def warm_cache(context: QueryContext) -> None:
    """Build the catalog's tables, and download every segment that contains a visible file."""
    _logger.info("warming the cache for snapshot %d", context.snapshot.number)
    warm_catalog(context)
    for part in context.all_files.parts:
        part.segment.warm_cache()
    _logger.info("warmed the cache for snapshot %d", context.snapshot.number)
