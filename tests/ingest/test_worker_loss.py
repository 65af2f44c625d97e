"""Lost nodes, memory kills and host errors must never be stored as a permanent result."""

import errno
import random
from collections import Counter

import pytest
import ray

from corpuscle import Corpus
from corpuscle.ingest.executor import LocalExecutor, LossCause, WorkerLost
from corpuscle.ingest.parse_jobs import PagesJob
from corpuscle.parsing.failures import KILLED
from corpuscle.ray_jobs import task_executor
from corpuscle.schemas.errors import UnavailableError
from tests.support.corpora import read_file_table, read_texts
from tests.support.files import make_pdf, make_scanned_image, make_zip, save_to_bytes, write_tree
from tests.support.inline import run_ingest

PAGE_TEXTS = [f"Sheet {number:02}" for number in range(1, 49)]


class LossyExecutor(LocalExecutor):
    """Loses each job for which `get_loss_cause(job, is_isolated)` returns a cause."""

    def __init__(self, get_loss_cause):
        self.get_loss_cause = get_loss_cause

    def attempt_jobs(self, stage, jobs, gpu=False):
        for job in jobs:
            cause = self.get_loss_cause(job, isinstance(jobs, list))
            yield job, WorkerLost(cause) if cause else stage(job)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A PDF that is split into 24 page jobs, inside an archive, beside a text file."""
    monkeypatch.setattr("corpuscle.parsing.formats.pdf.parser.MAX_UNSPLIT_PAGES", 1)
    monkeypatch.setattr("corpuscle.parsing.formats.pdf.parser._PAGES_PER_BATCH", 2)
    monkeypatch.setattr("corpuscle.parsing.formats.pdf.parser._MIN_TEXT_PAGE_CHARS", 1)
    return write_tree(tmp_path / "docs", {"a.zip": make_zip({"b.pdf": make_pdf(*PAGE_TEXTS)}), "c.txt": "plain"})


def find_missing_pages(corpus):
    markdown = read_texts(corpus)["/docs/a.zip/b.pdf"]
    return [number for number, text in enumerate(PAGE_TEXTS, 1) if text not in markdown]


@pytest.mark.parametrize(
    ("cause", "loss_count"), [(LossCause.NODE_FAILURE, 5), (LossCause.MEMORY_PRESSURE, 2), (LossCause.CRASH, 1)]
)
def test_no_page_is_dropped_when_every_job_is_lost(corpus, source, cause, loss_count):
    attempts = Counter()

    def get_loss_cause(job, is_isolated):
        key = tuple(job.page_numbers) if isinstance(job, PagesJob) else job.batch_id
        attempts[key] += 1
        return cause if attempts[key] <= loss_count else None

    assert run_ingest(corpus, source, LossyExecutor(get_loss_cause), vectors=False).statuses == {"ok": 3}
    assert find_missing_pages(corpus) == []
    assert len(attempts) > 24


@pytest.mark.parametrize("seed", range(3))
def test_refresh_completes_a_run_with_random_losses(corpus, source, seed):
    generator = random.Random(seed)
    causes = [*LossCause, None, None, None]
    executor = LossyExecutor(lambda job, is_isolated: isinstance(job, PagesJob) and generator.choice(causes))
    run_ingest(corpus, source, executor, vectors=False)
    assert run_ingest(corpus, None, vectors=False).statuses == {"ok": 3}
    assert find_missing_pages(corpus) == []


def test_repeated_node_failure_fails_the_run_and_the_rerun_completes_it(corpus, source):
    executor = LossyExecutor(lambda job, is_isolated: isinstance(job, PagesJob) and LossCause.NODE_FAILURE)
    with pytest.raises(UnavailableError, match=r"preempted 10 times .* /docs/a.zip"):
        run_ingest(corpus, source, executor, vectors=False)
    assert run_ingest(corpus, source, vectors=False).statuses == {"ok": 3}
    assert find_missing_pages(corpus) == []


def test_jobs_killed_for_memory_succeed_alone(corpus, source):
    executor = LossyExecutor(lambda job, is_isolated: not is_isolated and LossCause.MEMORY_PRESSURE)
    assert run_ingest(corpus, source, executor, vectors=False).statuses == {"ok": 3}


@pytest.mark.parametrize("cause", [LossCause.CRASH, LossCause.MEMORY_PRESSURE])
@pytest.mark.parametrize(("bad_pages", "expected_status"), [([7], "partial"), (list(range(1, 49)), "failed")])
def test_refresh_backfills_pages_that_crashed(corpus, source, cause, bad_pages, expected_status):
    executor = LossyExecutor(lambda job, is_isolated: set(bad_pages) & set(getattr(job, "page_numbers", ())) and cause)
    assert run_ingest(corpus, source, executor, vectors=False).statuses == {"ok": 2, expected_status: 1}
    assert find_missing_pages(corpus) == bad_pages
    assert KILLED in read_file_table(corpus)["reason"][1]
    assert run_ingest(corpus, None, vectors=False).statuses == {"ok": 3}
    assert [match.page for match in corpus.view().grep("Sheet 07").items[0].matches] == [7]
    assert run_ingest(corpus, None, vectors=False).files_to_read == 0


def test_a_document_with_crashed_pages_counts_towards_max_failed(tmp_path, source):
    corpus = Corpus(tmp_path / "corpus", max_failed_files=0, max_failed_share=0)
    executor = LossyExecutor(lambda job, is_isolated: 7 in getattr(job, "page_numbers", ()) and LossCause.CRASH)
    with pytest.raises(UnavailableError, match="1 of the 3 files"):
        run_ingest(corpus, source, executor, vectors=False)


def make_failing_function(error):
    def raise_error(*arguments):
        raise error

    return raise_error


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("corpuscle.parsing.ocr.rapidocr_engine.get_engine", RuntimeError("CUDA error: unspecified launch failure")),
        ("corpuscle.parsing.formats.images.convert_to_grayscale", RuntimeError("std::bad_alloc")),
    ],
)
def test_refresh_retries_a_runtime_failure(corpus, tmp_path, monkeypatch, target, error):
    source = write_tree(tmp_path / "docs", {"a.png": save_to_bytes(make_scanned_image("Signed today"), format="PNG")})
    with monkeypatch.context() as patch:
        patch.setattr(target, make_failing_function(error))
        assert run_ingest(corpus, source, vectors=False).statuses == {"failed": 1}
    run_ingest(corpus, None, vectors=False)
    assert read_texts(corpus) == {"/docs/a.png": "Signed today"}


def test_a_full_temp_directory_does_not_mark_an_archive_corrupt(corpus, tmp_path, monkeypatch):
    import py7zr

    source = write_tree(tmp_path / "docs", {"a.txt": "plain"})
    with py7zr.SevenZipFile(source / "b.7z", "w") as archive:
        archive.writestr("inside", "c.txt")
    with monkeypatch.context() as patch:
        patch.setattr(
            "corpuscle.parsing.formats.archives._MemberFileFactory",
            make_failing_function(OSError(errno.ENOSPC, "No space left")),
        )
        with pytest.raises(UnavailableError, match="TMPDIR"):
            run_ingest(corpus, source, vectors=False)
    assert run_ingest(corpus, source, vectors=False).statuses == {"ok": 3}


@pytest.mark.parametrize(
    ("error", "expected_cause"),
    [
        (ray.exceptions.WorkerCrashedError(), LossCause.CRASH),
        (ray.exceptions.NodeDiedError("preempted"), LossCause.NODE_FAILURE),
        (ray.exceptions.ObjectLostError("0" * 56, b"", ""), LossCause.NODE_FAILURE),
        (ray.exceptions.OutOfMemoryError("over the threshold"), LossCause.MEMORY_PRESSURE),
    ],
    ids=lambda value: type(value).__name__,
)
def test_ray_errors_map_to_loss_causes(monkeypatch, error, expected_cause):
    monkeypatch.setattr(ray, "get", make_failing_function(error))
    assert task_executor._get_task_output(None) == WorkerLost(expected_cause)


def test_embedding_falls_back_to_cpus_when_the_advertised_gpu_is_unusable(corpus, tmp_path, caplog):
    import torch

    if torch.cuda.is_available():
        pytest.skip("requires a machine without a usable GPU")
    requested_gpu = {}

    class GpuExecutor(LocalExecutor):
        gpu_count = 1

        def run_jobs(self, stage, jobs, gpu=False):
            requested_gpu[stage.__name__] = gpu
            return super().run_jobs(stage, jobs, gpu)

    source = write_tree(tmp_path / "docs", {"a.txt": "The tenant repairs the roof."})
    assert run_ingest(corpus, source, GpuExecutor()).embedded == 1
    assert requested_gpu["embed_chunks"] is False
    assert "the GPU is unusable" in caplog.text
