"""Privilege screening survives deletion, edits, compaction, snapshot expiry and purge."""

from pathlib import Path

import polars as pl
import pytest

from corpuscle.corpus.purge_hooks import PURGE_HOOKS
from corpuscle.discovery.privilege import screening
from corpuscle.discovery.tags import history
from corpuscle.ingest.executor import LocalExecutor
from corpuscle.maintenance.compaction import compact_corpus
from corpuscle.maintenance.purge import purge_path
from tests.support.matters import make_mail, make_zip

ADVICE = "In my opinion the zebrafish clause will not hold in court, and we should settle before Friday."
QUOTE = make_mail("Heads up", f"Counsel told me this: {ADVICE} Keep it quiet.", date="Tue, 05 Mar 2024 10:00:00 +0000")


def run_maintenance(corpus):
    corpus.gc(keep_days=0)
    compact_corpus(corpus.settings, LocalExecutor(), full=True)
    corpus.gc(keep_days=0)


def test_copies_of_deleted_mail_attachments_are_withheld(corpus, source_updater, tmp_path):
    memo = f"{ADVICE} Tell the auditors."
    sent = make_mail("Advice", "See my memo.", {"m.zip": make_zip({"memo.txt": memo})})
    source_updater({"a.eml": sent, "quote.eml": QUOTE, "copy.txt": memo, "ok.txt": "lunch"})
    corpus.tag("privileged", "/docs/a.eml")
    source_updater({"a.eml": None})
    run_maintenance(corpus)
    report = corpus.produce(tmp_path / "out", prefix="A", folder="/")
    assert report.withheld == {screening.COPY: 1, screening.PASSAGE: 1}
    source_updater({"copy.txt": None})
    run_maintenance(corpus)
    assert corpus.produce(tmp_path / "out", prefix="A", folder="/", again=True).withheld == {screening.PASSAGE: 1}


@pytest.mark.parametrize("runs_maintenance", [False, True])
def test_copies_of_every_version_since_tagging_are_withheld(corpus, source_updater, tmp_path, runs_maintenance):
    source_updater({"m.txt": "Blank form.", "form.txt": "Blank form.", "quote.eml": QUOTE, "copy.txt": "Offer 5M."})
    source_updater({"m.txt": "First thoughts."})
    corpus.tag("privileged", "/docs/m.txt")
    for version in (f"First thoughts. {ADVICE}", "Offer 5M.", None):
        source_updater({"m.txt": version})
        if runs_maintenance:
            run_maintenance(corpus)
    report = corpus.produce(tmp_path / "out", prefix="A", folder="/")
    assert report.withheld == {screening.COPY: 1, screening.PASSAGE: 1} and report.documents == 1
    corpus.tag("not-privileged", "/docs/copy.txt")
    assert corpus.produce(tmp_path / "out", prefix="A", folder="/").withheld == {screening.PASSAGE: 1}


def test_purge_clears_tag_notes_of_purged_files(corpus, source_updater, tmp_path):
    source_updater({"a.txt": "secret", "twin.txt": "secret", "b.txt": "other"})
    corpus.tag("privileged", "/docs/a.txt", note="says quokka")
    corpus.tag("hot", "/docs/b.txt", note="kept")
    source_updater({"a.txt": "edited"})
    corpus.tag("hot", "/docs/a.txt", note="still says quokka")
    purge_path(corpus.settings, LocalExecutor(), "/docs/a.txt", False, PURGE_HOOKS)
    corpus.tag("cold", "/docs/b.txt")
    stored = Path(corpus.store.uri, "discovery", "tags").iterdir()
    assert {note for path in stored for note in pl.read_parquet(path)["note"]} == {"", "kept"}
    assert corpus.produce(tmp_path / "out", prefix="A", folder="/").withheld == {screening.COPY: 1}


def test_tag_survives_concurrent_table_rewrite(corpus, source_updater, monkeypatch):
    source_updater({"a.txt": "one"})
    create_object = type(corpus.store).create_object
    tag_events = history.open_tag_events(corpus.store)

    def rewrite_and_create(store, key, data):
        if key.startswith("discovery/tags/"):
            monkeypatch.setattr(type(store), "create_object", create_object)
            for _ in range(2):
                tag_events.rewrite_rows(lambda events: events)
        return create_object(store, key, data)

    monkeypatch.setattr(type(corpus.store), "create_object", rewrite_and_create)
    corpus.tag("privileged", "/docs/a.txt")
    assert corpus.tags().known == ["privileged"]
