import os
import signal
import time

import pytest

from corpuscle import Corpus
from corpuscle.ingest import parse_jobs
from corpuscle.ingest.executor import LocalExecutor, WorkerLost
from corpuscle.ray_jobs.task_executor import RayExecutor
from tests.support.files import (
    make_mail,
    make_mbox,
    make_pdf,
    make_scanned_image,
    make_workbook,
    make_zip,
    rewrite_zip,
    save_to_bytes,
    write_tree,
)
from tests.support.inline import run_ingest


def read_file_column(corpus, column="status"):
    return {row["path"].removeprefix("/docs/"): row[column] for row in corpus.view().sql("from files", all=True).items}


class RecordingExecutor(LocalExecutor):
    def __init__(self, gpu_count=0):
        self.jobs = []
        self.gpu_count = gpu_count

    def attempt_jobs(self, stage, jobs, gpu=False):
        for job in jobs:
            self.jobs.append((job, gpu))
            yield job, stage(job)


def test_truncated_pdf_does_not_affect_other_files_in_its_batch(corpus, view_of):
    view_of({"a.pdf": make_pdf("first"), "b.pdf": make_pdf("second")[:700], "c.pdf": make_pdf("third")})
    assert read_file_column(corpus) == {"a.pdf": "ok", "b.pdf": "corrupt", "c.pdf": "ok"}


def test_one_attachment_under_two_mails_is_parsed_once_and_belongs_to_both(corpus, tmp_path):
    mails = {f"{n}.eml": make_mail(f"Mail {n}", {"terms.txt": b"nine million"}) for n in "ab"}
    report = run_ingest(corpus, write_tree(tmp_path / "docs", mails), vectors=False)
    assert (report.added, report.parsed, report.statuses) == (2, 3, {"ok": 4})
    assert [hit.path for hit in corpus.view().grep("nine").items] == ["/docs/a.eml/terms.txt", "/docs/b.eml/terms.txt"]
    assert read_file_column(corpus, "parent")["b.eml/terms.txt"] == "/docs/b.eml"


def test_the_last_of_300000_rows_is_found(view_of):
    def insert_rows(files):
        rows = "".join(f"<row><c><v>{n}</v></c></row>" for n in range(300_000))
        files["xl/worksheets/sheet1.xml"] = f"<worksheet><sheetData>{rows}</sheetData></worksheet>"

    view = view_of({"a.xlsx": rewrite_zip(make_workbook(Rows=[[0]]), insert_rows)})
    assert [hit.path for hit in view.grep("299999").items] == ["/docs/a.xlsx/Rows"]
    assert view.sql("""select max("0") as last from '/docs/a.xlsx/Rows'""").items == [{"last": 299_999}]


def test_new_password_reparses_only_encrypted_files_and_is_not_stored(corpus, tmp_path):
    files = {
        "a.zip": make_zip({"in.pdf": make_pdf("Hidden words", encrypt="hunter2"), "b.txt": "open"}),
        "c.pdf": make_pdf("Open"),
    }
    docs = write_tree(tmp_path / "docs", files)
    run_ingest(corpus, docs, vectors=False)
    passwords = tmp_path / "passwords"
    corpus_with_passwords = Corpus(corpus.store.uri, password_file=passwords)
    for version, (password, status) in enumerate([("wrong", "encrypted"), ("hunter2", "ok")]):
        passwords.write_text(password)
        os.utime(passwords, (version, version))
        executor = RecordingExecutor()
        assert (
            run_ingest(corpus_with_passwords, docs, executor, vectors=False).parsed == 2
        )  # the archive and the encrypted file
        assert read_file_column(corpus)["a.zip/in.pdf"] == status
        assert run_ingest(corpus_with_passwords, docs, vectors=False).parsed == 0
    assert run_ingest(corpus, docs, vectors=False).parsed == 0
    assert "hunter2" not in repr(executor.jobs) + corpus.view().sql("from documents").model_dump_json()


def test_changed_setting_reparses_only_affected_files(corpus, tmp_path):
    docs = write_tree(
        tmp_path / "docs",
        {
            "a.png": save_to_bytes(make_scanned_image("Signed today"), format="PNG"),
            "b.pdf": make_pdf("Words"),
            "c.txt": "x",
        },
    )
    assert run_ingest(Corpus(corpus.store.uri, ocr="off"), docs, vectors=False).statuses == {"ok": 2, "unsupported": 1}
    executor = RecordingExecutor(gpu_count=1)
    assert run_ingest(Corpus(corpus.store.uri, ocr="rapidocr"), docs, executor, vectors=False).parsed == 1
    assert [job.page_numbers for job, gpu in executor.jobs if gpu] == [[1]]
    assert corpus.view().read("/docs/a.png").markdown == "Signed today"


def test_splitting_a_mailbox_and_a_pdf_into_jobs_preserves_their_text(tmp_path, monkeypatch):
    mailbox = make_mbox(*(make_mail(f"Mail {n}", {"a.txt": b"shared"}) for n in range(20)))
    docs = write_tree(
        tmp_path / "docs",
        {"a.mbox": mailbox, "b.zip": make_zip({"c.pdf": make_pdf(*(f"Sheet {n}" for n in range(9)))})},
    )
    run_ingest(unsplit_corpus := Corpus(tmp_path / "whole"), docs, vectors=False)
    monkeypatch.setattr(parse_jobs, "MAX_PACK_COST", 10_000)
    monkeypatch.setattr("corpuscle.parsing.formats.pdf.parser.MAX_UNSPLIT_PAGES", 4)
    run_ingest(split_corpus := Corpus(tmp_path / "shared"), docs, executor := RecordingExecutor(), vectors=False)
    assert sum(isinstance(job, parse_jobs.PagesJob) for job, _ in executor.jobs) == 2
    assert sum(isinstance(getattr(job, "work", None), parse_jobs.ObjectRef) for job, _ in executor.jobs) >= 4
    query = "select path, status, markdown, page_starts from documents order by path"
    assert split_corpus.view().sql(query).items == unsplit_corpus.view().sql(query).items
    assert len(read_file_column(split_corpus)) == 43


def test_deep_and_exponentially_nested_archives_are_rejected(tmp_path):
    deep = wide = b"words"
    for _ in range(9):
        deep = make_zip({"d": deep})
    for _ in range(5):
        wide = make_zip({str(n): wide for n in range(30)})
    corpus = Corpus(tmp_path / "corpus", max_nesting=7)
    run_ingest(corpus, write_tree(tmp_path / "docs", {"deep": deep, "wide": wide}), vectors=False)
    statuses = read_file_column(corpus)
    assert (statuses["deep" + "/d" * 6], statuses["deep" + "/d" * 8]) == ("ok", "too_large")
    assert "too_large" in (statuses["wide/0/0"], statuses.get("wide/0/0/0"))
    assert len(statuses) < 30**4


def test_parser_over_the_memory_limit_fails_only_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "corpuscle.parsing.decoding.normalize_newlines", lambda text: text * (10**9 if text == "eat" else 1)
    )
    corpus = Corpus(tmp_path / "corpus", parse_memory_bytes=10**9)
    run_ingest(corpus, write_tree(tmp_path / "docs", {"a.txt": "eat", "b.txt": "fine"}), vectors=False)
    assert read_file_column(corpus) == {"a.txt": "failed", "b.txt": "ok"}


@pytest.fixture
def faulty_executor():
    def inject_faults(stage):
        def run_faulty_job(job):  # nested, so that Ray sends it by value
            from unittest.mock import patch

            from corpuscle.ingest import parse_jobs

            def parse_file(data, *arguments, original_parse_file=parse_jobs.parse_file):
                if data == b"crash":
                    os.kill(os.getpid(), signal.SIGSEGV)
                if data == b"hang":
                    time.sleep(600)
                return original_parse_file(data, *arguments)

            with patch.object(parse_jobs, "parse_file", parse_file):
                return stage(job)

        return run_faulty_job

    class FaultyExecutor(RayExecutor):
        def attempt_jobs(self, stage, jobs, gpu=False):
            return super().attempt_jobs(inject_faults(stage), jobs, gpu)

    with FaultyExecutor() as executor:
        yield executor


def test_parser_segfault_or_timeout_fails_only_its_file_until_the_next_run(faulty_executor, tmp_path):
    files = {
        "a.txt": "first",
        "b.zip": make_zip({"bad.txt": "crash", "good.txt": "inside"}),
        "c.txt": "hang",
        "d.txt": "last",
    }
    corpus = Corpus(tmp_path / "corpus", parse_seconds=2)
    docs = write_tree(tmp_path / "docs", files)
    run_ingest(corpus, docs, faulty_executor, vectors=False)
    assert [path for path, status in read_file_column(corpus).items() if status != "ok"] == ["b.zip/bad.txt", "c.txt"]
    assert "crashed" in read_file_column(corpus, "reason")["c.txt"]
    assert run_ingest(corpus, docs, vectors=False).statuses == {"ok": 6}


def test_page_that_crashes_its_worker_is_the_only_page_dropped(corpus, tmp_path, monkeypatch):
    class CrashingExecutor(LocalExecutor):
        def attempt_jobs(self, stage, jobs, gpu=False):
            return ((job, WorkerLost() if 3 in getattr(job, "page_numbers", ()) else stage(job)) for job in jobs)

    monkeypatch.setattr("corpuscle.parsing.formats.pdf.parser.MAX_UNSPLIT_PAGES", 1)
    run_ingest(
        corpus,
        write_tree(tmp_path / "docs", {"a.pdf": make_pdf(*(f"Sheet {n}" for n in range(1, 7)))}),
        CrashingExecutor(),
        vectors=False,
    )
    assert read_file_column(corpus, "reason") == {"a.pdf": f"page 3: {parse_jobs.KILLED}"}
    assert [match.page for match in corpus.view().grep("Sheet").items[0].matches] == [1, 2, 4, 5, 6]
