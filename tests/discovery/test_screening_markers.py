"""Privilege screening recognizes the markers that parsing and ingest store."""

import polars as pl

from corpuscle.corpus.purge_hooks import PURGE_HOOKS
from corpuscle.discovery.privilege.screening import SHEET_LIST_HEADING
from corpuscle.ingest.executor import LocalExecutor
from corpuscle.maintenance.purge import purge_path
from corpuscle.schemas.status import PURGED_REASON
from tests.support.matters import make_workbook


def test_workbook_text_starts_with_the_sheet_list_heading(corpus, source_updater):
    source_updater({"book.xlsx": make_workbook(Terms=[["alpha"]])})
    assert corpus.view().read("/docs/book.xlsx").markdown.startswith(SHEET_LIST_HEADING)
    assert SHEET_LIST_HEADING == "## Sheets"  # as existing corpora store it


def test_copy_of_purged_content_has_the_purged_reason(corpus, source_updater):
    source_updater({"a.txt": "secret", "other.txt": "public"})
    purge_path(corpus.settings, LocalExecutor(), "/docs/a.txt", False, PURGE_HOOKS)
    source_updater({"copy.txt": "secret"})
    assert corpus.view().catalog.files.filter(pl.col("reason") == PURGED_REASON)["path"].to_list() == ["/docs/copy.txt"]
    assert PURGED_REASON == "purged"  # as existing corpora store it
