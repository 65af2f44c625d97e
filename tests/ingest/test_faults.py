"""Crashes, concurrent writers and failed listings. Faults in the commit itself are in storage/test_snapshots.py."""

import os
import shutil
from contextlib import suppress
from datetime import timedelta
from itertools import count
from unittest.mock import patch

import pytest

from corpuscle import Corpus
from corpuscle.ingest.executor import LocalExecutor
from corpuscle.schemas.errors import BadRequestError, UnavailableError
from corpuscle.storage import snapshots
from tests.support.corpora import (
    SimulatedCrash,
    crash_at_write,
    find_objects_containing,
    inject_concurrent_writer,
    read_file_table,
    read_texts,
)
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.models import PREFIXED_EMBEDDER

NOTES = {f"{n}.txt": f"note {n}" for n in range(6)}


@pytest.fixture
def corpus(location, monkeypatch):
    """A corpus on each storage backend, with one batch per two files."""
    monkeypatch.setattr(
        "corpuscle.ingest.parse_scheduler.split_into_batches",
        lambda files, *_, **__: (files[n : n + 2] for n in range(0, len(files), 2)),
    )
    return Corpus(location)


@pytest.fixture
def docs(tmp_path):
    return write_tree(tmp_path / "docs", NOTES)


def read_source_texts(docs):
    return {f"/{docs.name}/{path.name}": path.read_text() for path in docs.iterdir()}


def test_ingest_resumes_after_crash_before_each_write(corpus, docs, tmp_path):
    write_tree(docs, {"9.txt": NOTES["0.txt"]})
    run_ingest(reference_corpus := Corpus(tmp_path / "clean"), docs)
    step = 9 if corpus.store.uri.startswith("s3") else 2
    for write_index in count(1, step):
        crashed_corpus = Corpus(f"{corpus.store.uri}/{write_index}")
        with suppress(SimulatedCrash), crash_at_write(nth=write_index):
            run_ingest(crashed_corpus, docs)
            break
        assert not snapshots.list_snapshot_numbers(crashed_corpus.store) or read_texts(
            crashed_corpus
        ) == read_source_texts(docs)
        run_ingest(crashed_corpus, docs)
        assert read_file_table(crashed_corpus).equals(read_file_table(reference_corpus))
        (segment,) = snapshots.load_snapshot(crashed_corpus.store).segments
        assert (segment.document_count, bool(segment.vectors), crashed_corpus.verify().ok) == (6, True, True)
        assert crashed_corpus.store.list_objects("runs/") == []
    assert write_index > 20


def test_resume_reuses_finished_batches_unless_their_files_changed(corpus, docs):
    with pytest.raises(SimulatedCrash), crash_at_write("/batch-", 3):
        run_ingest(corpus, docs, vectors=False)
    report = run_ingest(corpus, write_tree(docs, {"0.txt": "edited"}), vectors=False)
    assert (report.resumed, report.parsed, read_texts(corpus)) == (3, 3, read_source_texts(docs))


def test_resume_reuses_vectors_and_old_embedder_serves_until_commit(corpus, docs):
    run_ingest(corpus, docs)
    reconfigured_corpus = Corpus(corpus.store.uri, embedder=PREFIXED_EMBEDDER)
    with pytest.raises(SimulatedCrash), crash_at_write("snapshots/"):
        run_ingest(reconfigured_corpus, None)
    status = corpus.view().status()
    assert (status.vector_coverage, status.embedder == PREFIXED_EMBEDDER) == (1, False)
    report = run_ingest(reconfigured_corpus, None)
    assert (report.parsed, report.embedded, corpus.view().status().embedder) == (0, 0, PREFIXED_EMBEDDER)


def test_task_that_runs_twice_duplicates_no_row(corpus, docs):
    class DuplicatingExecutor(LocalExecutor):
        def run_jobs(self, stage, jobs, gpu=False):
            for job in jobs:
                stage(job)
                yield job, stage(job)

        attempt_jobs = run_jobs

    run_ingest(corpus, docs, DuplicatingExecutor())
    assert (read_texts(corpus), corpus.verify().ok, corpus.view().status().chunks) == (read_source_texts(docs), True, 6)


def test_two_attempts_on_the_same_files_duplicate_no_row(corpus, docs):
    def run_crashing_attempt():
        with pytest.raises(SimulatedCrash), crash_at_write("documents/"):
            run_ingest(corpus, docs, vectors=False)

    with inject_concurrent_writer(run_crashing_attempt, at="/open"):
        run_crashing_attempt()
    assert run_ingest(corpus, docs, vectors=False).parsed == 0
    assert [segment.document_count for segment in snapshots.load_snapshot(corpus.store).segments] == [6]


def test_concurrent_writers_on_different_sources_both_commit(corpus, docs, tmp_path):
    other_source = write_tree(tmp_path / "more", {"x.txt": "more"})
    with inject_concurrent_writer(lambda: run_ingest(corpus, other_source)):
        assert run_ingest(corpus, docs).parsed == 6
    assert (read_texts(corpus), corpus.view().status().vector_coverage) == (
        read_source_texts(docs) | read_source_texts(other_source),
        1,
    )


def test_conflicting_writer_replans_and_preserves_the_other_commit(corpus, docs):
    def commit_competing_ingest():
        run_ingest(corpus, write_tree(docs, {"0.txt": "newer", "late.txt": "late"}), vectors=False)

    with inject_concurrent_writer(commit_competing_ingest):
        run_ingest(corpus, docs, vectors=False)
    assert (read_texts(corpus), corpus.verify().ok, corpus.store.list_objects("runs/")) == (
        read_source_texts(docs),
        True,
        [],
    )


def test_stalled_writer_cannot_reuse_an_expired_snapshot_number(corpus, docs, tmp_path):
    run_ingest(corpus, docs, vectors=False)

    def run_other_writers():
        for n in range(2):
            run_ingest(corpus, write_tree(tmp_path / "more", {f"{n}.txt": f"more {n}"}), vectors=False)
        assert corpus.gc(keep_days=0).expired == 2

    with inject_concurrent_writer(run_other_writers):
        assert corpus.hold("/docs").snapshot == 5
    assert (len(read_texts(corpus)), corpus.holds().total) == (8, 1)


def test_gc_retains_objects_of_an_open_run(corpus, docs):
    run_ingest(corpus, docs, vectors=False)
    with inject_concurrent_writer(lambda: corpus.gc(keep_days=0)):
        assert run_ingest(corpus, write_tree(docs, {"new.txt": "new"}), vectors=False).parsed == 1
    assert (read_texts(corpus), corpus.verify().ok) == (read_source_texts(docs), True)


def test_run_restarts_after_gc_deletes_it_as_abandoned(corpus, docs):
    run_ingest(corpus, docs, vectors=False)

    def collect_garbage():
        with patch("corpuscle.maintenance.garbage_collection.ABANDONED_RUN_AGE", timedelta(0)):
            assert corpus.gc().objects

    with inject_concurrent_writer(collect_garbage, at="files/"):
        run_ingest(corpus, write_tree(docs, {"new.txt": "new"}), vectors=False)
    assert (read_texts(corpus), corpus.verify().ok) == (read_source_texts(docs), True)


def test_retention_period_starts_when_a_snapshot_is_superseded(docs, tmp_path):
    corpus = Corpus(tmp_path / "corpus")
    run_ingest(corpus, docs, vectors=False)
    for path in (tmp_path / "corpus").rglob("*"):
        os.utime(path, (0, 0))
    previous_texts = read_source_texts(docs)
    run_ingest(corpus, write_tree(docs, {"0.txt": "edited"}), vectors=False)
    assert (corpus.gc().objects, read_texts(corpus, 1)) == (0, previous_texts)


@pytest.mark.parametrize("first", ["ingest", "compact"])
def test_restored_file_never_references_content_dropped_by_compaction(corpus, docs, first):
    run_ingest(corpus, docs, vectors=False)
    (docs / "0.txt").unlink()
    run_ingest(corpus, docs, vectors=False)
    write_tree(docs, NOTES)
    writers = [lambda: run_ingest(corpus, docs, vectors=False), corpus.compact]
    run_outer_writer, run_concurrent_writer = writers if first == "ingest" else writers[::-1]
    with inject_concurrent_writer(run_concurrent_writer):
        run_outer_writer()
    assert (read_texts(corpus), corpus.verify().ok) == (read_source_texts(docs), True)


def test_concurrent_writer_does_not_restore_purged_content(corpus, docs):
    run_ingest(corpus, write_tree(docs, {"secret.txt": "zzyzx one"}), vectors=False)
    with inject_concurrent_writer(lambda: corpus.purge("/docs/secret.txt"), at="documents/"):
        run_ingest(corpus, write_tree(docs, {"secret.txt": "zzyzx two", "new.txt": "new"}), vectors=False)
    assert (find_objects_containing(corpus.store, "zzyzx"), read_texts(corpus)["/docs/new.txt"]) == ([], "new")


def test_a_failed_or_empty_listing_deletes_nothing(corpus, docs):
    run_ingest(corpus, write_tree(docs, {"sub/x.txt": "x"}), vectors=False)
    original_open = os.open

    def open_with_denial(path, *arguments, **keywords):
        if str(path).endswith("docs/sub/"):
            raise PermissionError(13, "Permission denied")
        return original_open(path, *arguments, **keywords)

    with patch("os.open", open_with_denial), pytest.raises(UnavailableError, match="sub/: Permission denied"):
        run_ingest(corpus, None, vectors=False, allow_mass_delete=True)
    shutil.rmtree(docs)
    docs.mkdir()
    with pytest.raises(BadRequestError, match="lost 7 of its 7"):
        run_ingest(corpus, None, vectors=False)
    assert len(read_texts(corpus)) == 7
    assert run_ingest(corpus, None, vectors=False, allow_mass_delete=True).removed == 7
