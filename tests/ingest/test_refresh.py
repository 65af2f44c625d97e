"""How a refresh handles each kind of change."""

import io
import os
import shutil
import zipfile
from unittest.mock import patch

import pytest

from corpuscle import Corpus
from corpuscle.ingest.executor import create_worker_context
from corpuscle.ingest.results import RunFailedError
from corpuscle.schemas.errors import BadRequestError, NotFoundError
from corpuscle.schemas.status import Status, UnreadableError
from corpuscle.sources.local_source import LocalSource
from corpuscle.storage import snapshots
from tests.support.corpora import read_file_table, read_texts
from tests.support.files import make_pdf, write_tree
from tests.support.inline import run_ingest

NOTES = {f"{directory}/{n}.txt": f"note {directory}{n}" for directory in "abc" for n in range(4)}


@pytest.fixture
def docs(corpus, tmp_path):
    run_ingest(corpus, docs := write_tree(tmp_path / "docs", NOTES), vectors=False)
    return docs


def patch_failing_fetches(status=Status.FAILED):
    return patch.object(LocalSource, "_read_file", side_effect=UnreadableError(status, "the disk is unavailable"))


def test_refresh_without_changes_fetches_nothing_and_needs_no_executor(corpus, docs):
    run_ingest(corpus, docs)
    with patch_failing_fetches() as fetch:
        report = run_ingest(corpus, None, executor=object())
    assert (report.unchanged, report.statuses, fetch.call_count) == (12, {"ok": 12}, 0)


def test_edit_that_preserves_size_and_mtime_is_detected(corpus, docs):
    before = (docs / "a/0.txt").stat()
    os.utime(write_tree(docs, {"a/0.txt": "NOTE A0"}) / "a/0.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run_ingest(corpus, docs, vectors=False).changed == 1
    assert read_texts(corpus)["/docs/a/0.txt"] == "NOTE A0"


def test_boilerplate_is_embedded_once(corpus, tmp_path):
    letters = {
        f"{name}.pdf": make_pdf(f"Dear {name}.", "This letter is confidential.") for name in ("Ann", "Bob", "Cy")
    }
    assert run_ingest(corpus, write_tree(tmp_path / "docs", letters)).embedded == 4


def test_deleted_file_is_removed_and_its_duplicate_remains(corpus, docs):
    run_ingest(corpus, write_tree(docs, {"twin.txt": NOTES["a/0.txt"]}))
    (docs / "a/0.txt").unlink()
    (docs / "a/1.txt").unlink()
    run_ingest(corpus, docs)
    view = corpus.view()
    assert [hit.path for hit in view.grep("a[01]").items] == ["/docs/twin.txt"]
    assert not {"/docs/a/0.txt", "/docs/a/1.txt"} & {hit.path for hit in view.search("note a1", top=20).items}


def test_only_the_files_tables_that_differ_are_written(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("corpuscle.ingest.file_tables.ROWS_PER_TABLE", 4)
    run_ingest(corpus, docs := write_tree(tmp_path / "docs", NOTES), vectors=False)
    run_ingest(corpus, write_tree(docs, {"b/1.txt": "edited"}), vectors=False)
    before, after = (snapshots.load_snapshot(corpus.store, n).list_file_tables() for n in (1, 2))
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True]


def test_globs_are_persisted_until_they_are_cleared(corpus, docs):
    write_tree(docs, {"a/deep/x.log": "log", "d/a/y.txt": "deep"})
    run_ingest(corpus, docs, include=["*.txt"], exclude=["/a", "b/[01].*"], vectors=False)
    expected = {"/docs/b/2.txt", "/docs/b/3.txt", *(f"/docs/c/{n}.txt" for n in range(4)), "/docs/d/a/y.txt"}
    run_ingest(corpus, None, vectors=False)
    assert set(read_texts(corpus)) == expected
    assert run_ingest(corpus, docs, include=[""], exclude=[], vectors=False).added == 7


def test_parser_settings_are_persisted_until_they_are_overridden(corpus, tmp_path):
    docs = write_tree(tmp_path / "docs", {"a.txt": "short", "b.txt": "over the limit"})
    run_ingest(Corpus(corpus.store.uri, max_file_bytes=10), docs, vectors=False)
    run_ingest(corpus, write_tree(tmp_path / "other", {"c.txt": "in another source"}), vectors=False)
    report = run_ingest(corpus, write_tree(docs, {"d.txt": "also over the limit"}), vectors=False)
    assert (report.files_to_read, report.statuses) == (1, {"ok": 1, "too_large": 2})
    assert run_ingest(Corpus(corpus.store.uri, max_file_bytes=100), None, vectors=False).statuses == {"ok": 4}


def test_globs_that_are_invalid_or_match_nothing_are_rejected(corpus, tmp_path):
    docs = write_tree(tmp_path / "docs", NOTES)
    with pytest.raises(BadRequestError, match=r"glob \[z-a\]"):
        run_ingest(corpus, docs, include=["[z-a]"])
    with pytest.raises(NotFoundError, match="leave none"):
        run_ingest(corpus, docs, include=["*.pdf"])


def test_symlinks_neither_loop_nor_escape_the_source(corpus, docs, tmp_path):
    write_tree(tmp_path, {"outside/secret.txt": "secret", "docs/private/key.txt": "key"})
    targets = {"loop": docs, "self": docs / "self", "out": tmp_path / "outside", "hidden": docs / "private/key.txt"}
    for name, target in {**targets, "out.txt": tmp_path / "outside/secret.txt", "in.txt": docs / "a/0.txt"}.items():
        (docs / name).symlink_to(target)
    assert run_ingest(corpus, docs, exclude=["private"], vectors=False).statuses == {"ok": 13, "excluded": 5}
    run_ingest(corpus, write_tree(docs, {"a/0.txt": "edited"}), vectors=False)
    assert read_texts(corpus)["/docs/in.txt"] == "edited"


@pytest.mark.parametrize("status", [Status.FAILED, Status.ARCHIVED])
def test_file_that_cannot_be_fetched_retains_its_text_and_is_retried(corpus, docs, status):
    write_tree(docs, {"a/0.txt": "edited", "new.txt": "new"})
    for _ in range(2):
        with patch_failing_fetches(status):
            report = run_ingest(corpus, docs, vectors=False)
        assert (report.snapshot, report.stale, report.statuses) == (2, 1, {"ok": 12, status.value: 1})
    assert read_texts(corpus)["/docs/a/0.txt"] == "note a0"
    assert read_file_table(corpus).filter("stale")["reason"].to_list() == ["stale: the disk is unavailable"]
    report = run_ingest(corpus, docs, vectors=False)
    assert (report.stale, report.statuses, read_texts(corpus)["/docs/a/0.txt"]) == (0, {"ok": 13}, "edited")


def test_a_stale_container_keeps_its_members(corpus, docs):
    def make_zip_tree(text):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr("inner.txt", text)
        return {"a.zip": buffer.getvalue()}

    run_ingest(corpus, write_tree(docs, make_zip_tree("first")), vectors=False)
    with patch_failing_fetches():
        run_ingest(corpus, write_tree(docs, make_zip_tree("second")), vectors=False)
    assert read_texts(corpus)["/docs/a.zip/inner.txt"] == "first"
    run_ingest(corpus, docs, vectors=False)
    assert read_texts(corpus)["/docs/a.zip/inner.txt"] == "second"


def test_too_many_failures_fail_the_run_and_are_reported(corpus, docs):
    write_tree(docs, dict.fromkeys(NOTES, "edited"))
    with patch_failing_fetches(), pytest.raises(RunFailedError, match="12 of the 12 files"):
        run_ingest(corpus, docs, vectors=False)
    assert [(bool(run.error), run.stale) for run in corpus.runs().items] == [(True, 12), (False, 0)]


def test_unavailable_source_does_not_block_other_sources(corpus, docs, tmp_path):
    run_ingest(corpus, other_source := write_tree(tmp_path / "more", {"x.txt": "x"}), vectors=False)
    shutil.rmtree(docs)
    write_tree(other_source, {"y.txt": "y"})
    with pytest.raises(RunFailedError, match="cannot list") as failure:
        run_ingest(corpus, None, vectors=False)
    assert (failure.value.report.added, len(read_texts(corpus))) == (1, 14)
    corpus.unmount("/docs")
    assert run_ingest(corpus, None, vectors=False).statuses == {"ok": 2}


def test_mass_delete_check_allows_renames_and_rejects_replacements(corpus, docs):
    for directory in "abc":
        (docs / directory).rename(docs / directory.upper())
    assert run_ingest(corpus, docs, vectors=False).removed == 12
    shutil.rmtree(docs)
    write_tree(docs, {name: f"other {name}" for name in NOTES})
    with pytest.raises(BadRequestError, match="--allow-mass-delete"):
        run_ingest(corpus, docs, vectors=False)
    assert run_ingest(corpus, docs, vectors=False, allow_mass_delete=True).resumed == 12


def test_a_dry_run_counts_and_writes_nothing(corpus, docs, tmp_path):
    write_tree(docs, {"a/0.txt": "12345", "new.txt": "123"})
    (docs / "b/0.txt").unlink()
    before = corpus.store.list_objects("")
    report = corpus.refresh(dry_run=True)
    assert (report.added, report.changed, report.removed, report.unchanged, report.bytes_to_read) == (1, 1, 1, 10, 8)
    assert corpus.store.list_objects("") == before
    assert Corpus(tmp_path / "new").ingest(docs, dry_run=True).added == 12
    assert not (tmp_path / "new").exists()


def test_workers_get_no_secrets(corpus, docs):
    settings = Corpus(corpus.store.uri, token="t0ken", llm_api_key="k3y").settings
    worker_context = create_worker_context(settings, snapshots.load_snapshot(corpus.store).embedder)
    assert (worker_context.settings.token, worker_context.settings.llm_api_key) == (None, None)


def test_source_mounted_at_root_cannot_write_into_home_directories(corpus, tmp_path):
    run_ingest(corpus, docs := write_tree(tmp_path / "docs", {"homework.txt": "Sums."}), at="/", vectors=False)
    with pytest.raises(BadRequestError, match="users' homes"):
        run_ingest(corpus, write_tree(docs, {"home/dana/pay.txt": "Not for Dana."}), vectors=False)
    assert [item.path for item in corpus.view().glob("**").items] == ["/homework.txt"]
