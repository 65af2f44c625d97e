"""Damages each file of the local cache in turn. Every tool must return what it returned from the intact cache."""

import os
import random
import shutil
from contextlib import nullcontext

import pytest

from corpuscle import Corpus
from corpuscle.corpus.view import TOOLS
from corpuscle.ingest import segments
from corpuscle.ingest.executor import LocalExecutor
from corpuscle.query.catalog import incremental_tables
from corpuscle.query.search import retrieval
from corpuscle.storage import disk_cache, sparse_file
from corpuscle.utils import checksums
from corpuscle.utils.directories import build_directory_once
from tests.support.files import write_tree
from tests.support.inline import run_ingest

TOOL_CALLS = {
    "ls": {"path": "/docs"},
    "tree": {},
    "glob": {"pattern": "**/*.md"},
    "find": {"name": "report"},
    "locate": {"path": "report-03.md"},
    "grep": {"pattern": "indemnity", "all": True},
    "match": {"query": "indemnity w/3 cap"},
    "search": {"query": "indemnity cap", "mode": "hybrid"},
    "preview": {"path": "/docs/report-03.md"},
    "read": {"path": "/docs/report-03.md"},
    "links": {"path": "/docs/report-03.md"},
    "sql": {"query": "select path, size from files order by path"},
    "exceptions": {},
    "status": {},
}


def overwrite_file(path, data):
    with path.open("r+b") as file:
        file.write(data)


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    overwrite_file(path, data)


def flip_bit_keeping_mtime(path):
    stat = path.stat()
    flip_bit(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


DAMAGES = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "zeroed": lambda path: overwrite_file(path, bytes(path.stat().st_size)),
    "non-utf8": lambda path: overwrite_file(path, b"\xff" * path.stat().st_size),
    "bit-flipped": flip_bit_keeping_mtime,
    "missing": lambda path: path.unlink(),
}


def call_tools(view):
    return {name: TOOLS[name](view, arguments).model_dump() for name, arguments in TOOL_CALLS.items()}


def open_new_view(corpus):
    """Return a view that has loaded nothing, as in a new process."""
    disk_cache.get_shared_cache.cache_clear()
    return corpus.view()


def list_cache_files(corpus, pattern="*"):
    paths = sorted((corpus.settings.cache_directory / "corpora").rglob(pattern))
    return [path for path in paths if path.is_file() and path.stat().st_size]


def write_reports(directory, count):
    rng = random.Random(0)
    texts = {
        f"report-{n:02}.md": f"# Report {n}\n\nThe indemnity cap is {n}. See [next](report-{n + 1:02}.md).\n\n"
        + rng.randbytes(100).hex(" ", 4)
        for n in range(count)
    }
    return write_tree(directory, texts)


@pytest.fixture(autouse=True)
def unthrottled_checks(monkeypatch):
    monkeypatch.setattr(disk_cache, "_CHECK_INTERVAL_FACTOR", 0)


@pytest.fixture(scope="module")
def corpus(isolated, tmp_path_factory):
    """Two snapshots, so that the cache also contains the tables that are derived from an earlier one."""
    root = tmp_path_factory.mktemp("damage")
    (root / "cache").mkdir()
    corpus = Corpus(root / "corpus", cache_dir=root / "cache")
    (root / "cache/models").symlink_to(Corpus(root / "corpus").settings.cache_directory / "models")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "_TEXT_BYTES_PER_ROW_GROUP", 1000)
        patch.setattr(incremental_tables, "MIN_ANCHOR_ROWS", 1)
        patch.setattr(retrieval, "_MAX_BRUTE_FORCE_VECTORS", 0)  # so that search opens the vector index
        run_ingest(corpus, write_reports(root / "docs", 11), vectors=False)
        corpus.view().ls()
        run_ingest(corpus, write_reports(root / "docs", 12))
        corpus.compact(full=True)
        yield corpus


@pytest.fixture(scope="module")
def expected(corpus):
    results = call_tools(open_new_view(corpus))
    assert results["grep"]["total"] == 12
    assert results.keys() == TOOLS.keys()
    return results


def test_each_damaged_file_is_restored(corpus, expected):
    paths = list_cache_files(corpus)
    assert {"data.mutable", "state.mutable", "table.arrow", "index.faiss", "meta.json", "bytes"} <= {
        path.name for path in paths
    }
    damages = list(DAMAGES.items())
    for index, path in enumerate(paths):
        name, damage = damages[index % len(damages)]
        damage(path)
        assert call_tools(open_new_view(corpus)) == expected, (path, name)


@pytest.mark.parametrize("damage", DAMAGES)
def test_open_view_recovers_from_damage_to_every_file(corpus, expected, damage):
    view = open_new_view(corpus)
    call_tools(view)
    for path in list_cache_files(corpus):
        if path.name != "checksums.json":
            DAMAGES[damage](path)
    assert call_tools(view) == expected


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["data.mutable", "state.mutable"])
def test_damaged_blocks_are_fetched_again(corpus, expected, damage, name):
    arguments = TOOL_CALLS["grep"]
    view = open_new_view(corpus)
    for get_view in (lambda: view, lambda: open_new_view(corpus)):
        view.grep(**arguments)
        for path in list_cache_files(corpus, name):
            DAMAGES[damage](path)
        assert get_view().grep(**arguments).model_dump() == expected["grep"]


def test_intact_cache_is_hashed_only_after_reboot(corpus, expected, monkeypatch):
    call_tools(open_new_view(corpus))
    hashed = []
    hash_file, hash_block = checksums._hash_file, sparse_file._hash_block
    monkeypatch.setattr(checksums, "_hash_file", lambda path: hashed.append("file") or hash_file(path))
    monkeypatch.setattr(sparse_file, "_hash_block", lambda data: hashed.append("block") or hash_block(data))
    assert (call_tools(open_new_view(corpus)), hashed) == (expected, [])
    monkeypatch.setattr(checksums, "_get_boot_id", lambda: "next-boot")
    assert (call_tools(open_new_view(corpus)), set(hashed)) == (expected, {"file", "block"})
    hashed.clear()
    assert (call_tools(open_new_view(corpus)), hashed) == (expected, [])


def test_verify_finds_damage_that_changed_no_timestamp(tmp_path, monkeypatch):
    for module in (checksums, sparse_file, disk_cache):
        monkeypatch.setattr(module, "get_identity", lambda file: "constant")
    run_ingest(Corpus(tmp_path / "corpus"), write_reports(tmp_path / "docs", 3), vectors=False)
    corpus = Corpus(tmp_path / "corpus", cache_dir=tmp_path / "cache")
    expected = corpus.view().grep("cap.*\\d", all=True)
    assert "no problems found" in corpus.verify().render()
    damaged = [next(corpus.settings.cache_directory.rglob(name)) for name in ("data.mutable", "table.arrow")]
    for path in damaged:
        flip_bit(path)
    report = corpus.verify()
    assert sorted(report.damaged_cache_entries) == sorted(str(path.parent) for path in damaged)
    assert report.ok and "no problems found" not in report.render()
    assert open_new_view(corpus).grep("cap.*\\d", all=True) == expected
    assert not corpus.verify().damaged_cache_entries


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["model.bin", "tokenizer/vocabulary.json", "checksums.json"])
def test_damaged_model_directory_is_rebuilt(tmp_path, damage, name):
    files = {"model.bin": "weights" * 100, "tokenizer/vocabulary.json": "[1, 2]"}
    directory = build_directory_once(tmp_path / "model", lambda temporary_path: write_tree(temporary_path, files))
    DAMAGES[damage](directory / name)
    build_directory_once(directory, lambda temporary_path: write_tree(temporary_path, files))
    assert {name: (directory / name).read_text() for name in files} == files
    build_directory_once(directory, lambda temporary_path: pytest.fail("an intact directory was rebuilt"))


def test_damaged_scratch_corpus_is_ingested_again(tmp_path, monkeypatch):
    monkeypatch.setattr("corpuscle.ray_jobs.task_executor.RayExecutor", lambda: nullcontext(LocalExecutor()))
    corpus, source = Corpus(tmp_path / "corpus"), write_reports(tmp_path / "docs", 3)
    view = corpus.view_source(source)
    assert corpus.view_source(source).snapshot.commit_id == view.snapshot.commit_id
    for prefix, damage in [("documents", "bit-flipped"), ("snapshots", "zeroed"), ("indexes", "missing")]:
        for path in (view.store.root / prefix).iterdir():
            DAMAGES[damage](path)
        shutil.rmtree(view.cache.root, ignore_errors=True)
        view = corpus.view_source(source)
        assert view.grep("indemnity").total == 3
