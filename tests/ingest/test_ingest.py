import logging
import os
import re

import pytest

from corpuscle import Corpus
from corpuscle.models.encoders.model_cache import load_model
from corpuscle.schemas.errors import BadRequestError
from tests.support.files import make_pdf, write_tree
from tests.support.inline import run_ingest
from tests.support.models import PREFIXED_EMBEDDER

FILES = {
    "a/lease.txt": "The rent is due monthly.",
    "a/loan.md": "# Loan\n\nInterest accrues.",
    "b.pdf": make_pdf("Ships."),
}


@pytest.fixture
def docs(tmp_path):
    return write_tree(tmp_path / "docs", FILES)


def read_file_column(corpus, name):
    return {row["path"]: row[name] for row in corpus.view().sql("select * from files").items}


def test_text_is_published_before_vectors(location, docs):
    corpus = Corpus(location)
    report = run_ingest(corpus, docs)
    assert (report.snapshot, report.added, report.parsed, report.embedded) == (2, 3, 3, 3)
    text_only_result = corpus.view(snapshot=1).search("rent")
    assert (text_only_result.items[0].path, text_only_result.vector_coverage) == ("/docs/a/lease.txt", 0)
    assert corpus.view().search("boats", mode="semantic").items[0].path == "/docs/b.pdf"
    assert corpus.store.list_objects("runs/") == []


def test_ingest_logs_each_stage_with_counts_and_duration_but_no_text(corpus, docs, caplog):
    caplog.set_level(logging.DEBUG, "corpuscle")
    run_ingest(corpus, docs)
    messages = [re.sub(r"[\d.]+ s\b", "N s", message) for message in caplog.messages]
    for stage in ("text /docs", "vectors", "upkeep"):
        assert messages.index(f"stage '{stage}' started") < messages.index(f"stage '{stage}' finished in N s")
    assert any(message.startswith("listed /docs in N s: added=3 changed=0") for message in messages)
    assert any(message.startswith("parsed /docs in N s: files=3 documents=3") for message in messages)
    assert "indexed /docs in N s: segments=1 chunks=3" in messages
    assert "updated vectors: embedded_chunks=3" in messages
    assert "The rent is due" not in caplog.text


def test_next_run_backfills_missing_vectors(corpus, docs):
    run_ingest(corpus, docs, vectors=False)
    report = run_ingest(corpus, docs)
    assert (report.unchanged, report.parsed, report.embedded) == (3, 0, 3)


def test_unchanged_source_commits_no_snapshot(corpus, docs):
    assert run_ingest(corpus, docs).snapshot == run_ingest(corpus, docs).snapshot


def test_renames_and_copies_parse_and_embed_nothing_and_a_rename_keeps_its_id(corpus, docs):
    run_ingest(corpus, docs)
    ids_before = read_file_column(corpus, "file_id")
    (docs / "a").rename(docs / "c")
    write_tree(docs, {"copy.pdf": FILES["b.pdf"]})
    report = run_ingest(corpus, docs)
    assert (report.added, report.removed, report.parsed, report.embedded) == (3, 2, 0, 0)
    ids_after = read_file_column(corpus, "file_id")
    assert ids_after["/docs/c/lease.txt"] == ids_before["/docs/a/lease.txt"]
    assert len(set(ids_after.values())) == 4


def test_edit_embeds_only_changed_chunks_and_preserves_old_snapshots(corpus, tmp_path):
    docs = write_tree(tmp_path / "docs", {"a.pdf": make_pdf("Page one.", "Old words.", "Page three.")})
    first_report = run_ingest(corpus, docs)
    report = run_ingest(corpus, write_tree(docs, {"a.pdf": make_pdf("Page one.", "New words.", "Page three.")}))
    assert (report.changed, report.embedded) == (1, 1)
    assert (corpus.view().grep("Old").total, corpus.view(snapshot=first_report.snapshot).grep("Old").total) == (0, 1)


def test_every_file_gets_exactly_one_status(corpus, docs):
    write_tree(docs, {"cut.pdf": make_pdf("words")[:300], "blob.bin": bytes(range(256)) * 4, "none.txt": ""})
    (docs / "link.txt").symlink_to(docs.parent)
    os.mkfifo(docs / "pipe.txt")
    statuses = run_ingest(corpus, docs, vectors=False).statuses
    assert statuses == {"ok": 3, "corrupt": 1, "unsupported": 2, "empty": 1, "excluded": 1}


def test_a_name_that_is_not_utf8_is_read(corpus, tmp_path):
    run_ingest(corpus, write_tree(tmp_path / "docs", {os.fsdecode(b"caf\xe9.txt"): "coffee"}), vectors=False)
    assert corpus.view().read("/docs/caf\\xe9.txt").markdown == "coffee"


def test_a_corpus_inside_its_source_is_not_ingested(docs):
    corpus = Corpus(docs / ".corpuscle")
    run_ingest(corpus, docs, vectors=False)
    assert run_ingest(corpus, docs, vectors=False).statuses == {"ok": 3}


def test_conflicting_mount_is_rejected_unless_at_is_passed(corpus, docs, tmp_path):
    run_ingest(corpus, docs, vectors=False)
    other_source = write_tree(tmp_path / "other/docs", {"x.txt": "x"})
    with pytest.raises(BadRequestError, match="--at"):
        run_ingest(corpus, other_source, vectors=False)
    run_ingest(corpus, other_source, at="/more", vectors=False)
    assert [entry.path for entry in corpus.view().ls().items] == ["/docs", "/more"]


def test_deleting_most_files_requires_allow_mass_delete(corpus, docs):
    run_ingest(corpus, docs, vectors=False)
    for name in ("a/lease.txt", "b.pdf"):
        (docs / name).unlink()
    with pytest.raises(BadRequestError, match="lost 2 of its 3"):
        run_ingest(corpus, docs, vectors=False)
    assert run_ingest(corpus, docs, vectors=False, allow_mass_delete=True).removed == 2


def test_no_chunk_is_longer_than_the_window(view_of):
    view = view_of({"numbers.txt": " ".join(f"({n},{n % 97}.5)" for n in range(2000)), "cjk.txt": "東京都" * 900})
    embedder_config = view.snapshot.embedder
    tokenizer = load_model(embedder_config.model, embedder_config.revision).tokenizer
    lengths = [len(tokenizer(row["text"]).input_ids) for row in view.sql("select text from chunks", all=True).items]
    assert embedder_config.window_tokens / 2 < max(lengths) <= embedder_config.window_tokens


def test_new_embedder_parses_nothing_and_is_persisted(corpus, docs):
    run_ingest(corpus, docs)
    report = run_ingest(Corpus(corpus.store.uri, embedder=PREFIXED_EMBEDDER), docs)
    assert (report.parsed, report.embedded) == (0, 3)
    assert run_ingest(corpus, docs).embedded == 0
    assert corpus.view().status().embedder == PREFIXED_EMBEDDER
