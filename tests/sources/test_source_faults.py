"""A failing path or object becomes one failed row; an outage fails the entire source."""

import io
import os
import tarfile
import zipfile
from contextlib import ExitStack

import pytest

from corpuscle.schemas.errors import UnavailableError
from tests.support.corpora import read_file_table, read_texts
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.s3 import run_faulty_proxy, upload_tree

FAULTS = ["reset", "truncate", (500, "InternalError"), (502, "BadGateway"), (400, "KeyTooLongError"), (414, "414")]


@pytest.fixture
def set_fault(bucket, s3_environment, monkeypatch):
    """A function that makes the requests whose path contains a fragment fail."""
    faults = {}
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda self, context: 0)

    def get_fault(request):
        return next((fault for fragment, fault in faults.items() if fragment in request.path), None)

    with run_faulty_proxy(s3_environment["AWS_ENDPOINT_URL"], get_fault) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield faults.__setitem__


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_failing_object_becomes_a_row_and_is_retried(corpus, bucket, tmp_path, set_fault, fault):
    source = f"{bucket}/docs"
    upload_tree(write_tree(tmp_path / "first", {"a.txt": "text a", "bad-old.txt": "old text"}), source)
    run_ingest(corpus, source, vectors=False)
    upload_tree(
        write_tree(tmp_path / "next", {"bad-old.txt": "new text", "bad-new.txt": "added", "b.txt": "b"}), source
    )
    set_fault("/docs/bad-", fault)
    report = run_ingest(corpus, None, vectors=False)
    assert (report.statuses, report.stale, report.removed) == ({"ok": 3, "failed": 1}, 1, 0)
    assert read_texts(corpus)["/docs/bad-old.txt"] == "old text"
    assert not read_file_table(corpus)["reason"].str.contains("127.0.0.1").any()
    set_fault("/docs/bad-", None)
    assert run_ingest(corpus, None, vectors=False).statuses == {"ok": 4}
    assert read_texts(corpus)["/docs/bad-old.txt"] == "new text"


@pytest.mark.parametrize("fault", ["reset", (500, "InternalError"), (403, "SignatureDoesNotMatch")], ids=str)
def test_outage_of_every_download_fails_the_source(corpus, bucket, tmp_path, set_fault, fault):
    upload_tree(write_tree(tmp_path / "docs", {"a.txt": "text a", "b.txt": "text b"}), f"{bucket}/docs")
    set_fault("/docs/", fault)
    with pytest.raises(UnavailableError):
        run_ingest(corpus, f"{bucket}/docs", vectors=False)


def assert_tools_find_path(corpus, path):
    view = corpus.view()
    assert [hit.path for hit in view.grep("needle").items] == [path]
    assert view.search("needle", mode="keyword").items[0].path == path
    assert "needle" in view.read(path).render()
    assert view.tree().render() and view.locate("deep").render() and view.search("deep", mode="names").render()


def test_path_longer_than_path_max_is_read(corpus, tmp_path):
    source = write_tree(tmp_path / "docs", {"a.txt": "text a"})
    names = ["d" * 200] * 25
    with ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(source, os.O_RDONLY))
        for name in names:
            os.mkdir(name, dir_fd=descriptor)
            stack.callback(os.close, descriptor := os.open(name, os.O_RDONLY, dir_fd=descriptor))
        stack.callback(os.close, descriptor := os.open("deep.txt", os.O_WRONLY | os.O_CREAT, dir_fd=descriptor))
        os.write(descriptor, b"needle")
    assert run_ingest(corpus, source, vectors=False).statuses == {"ok": 2}
    assert run_ingest(corpus, None, vectors=False).unchanged == 2
    assert_tools_find_path(corpus, "/".join(["/docs", *names, "deep.txt"]))


def write_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def write_tar(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def write_7z(members):
    import py7zr

    with py7zr.SevenZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(data, name)
    return buffer.getvalue()


@pytest.mark.parametrize("suffix, write_archive", [("zip", write_zip), ("tar", write_tar), ("7z", write_7z)])
@pytest.mark.parametrize("name", ["n" * 5000 + ".txt", "directory/" * 450 + "deep.txt"], ids=["long", "deep"])
def test_long_member_name_is_read(corpus, tmp_path, suffix, write_archive, name):
    archive = write_archive({name: b"needle", "b.txt": b"text b"})
    run_ingest(corpus, write_tree(tmp_path / "docs", {f"a.{suffix}": archive}), vectors=False)
    assert read_texts(corpus)[f"/docs/a.{suffix}/b.txt"] == "text b"
    assert_tools_find_path(corpus, f"/docs/a.{suffix}/{name}")
