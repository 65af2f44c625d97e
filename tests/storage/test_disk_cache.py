import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

from corpuscle import Corpus
from corpuscle.ingest import segments
from corpuscle.schemas.errors import UnavailableError
from corpuscle.storage import disk_cache
from corpuscle.storage.disk_cache import DiskCache
from tests.support.files import write_tree
from tests.support.inline import run_ingest


def measure_disk_usage(directory):
    return sum(path.stat().st_blocks * 512 for path in directory.rglob("*") if path.is_file())


def create_table(n):
    return pl.DataFrame({"n": np.full(10_000, n)})


def test_cache_over_limit_evicts_least_recently_used_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MAINTENANCE_INTERVAL_SECONDS", 0)
    cache, built_names = DiskCache(tmp_path, "corpus", 0, 500_000), []
    first = cache.open_table("first", lambda: create_table(1))
    for n in range(20):
        cache.open_table("hot", lambda: built_names.append("hot") or create_table(0))
        cache.open_table(f"cold-{n}", lambda n=n: create_table(n))
        assert measure_disk_usage(tmp_path) <= 510_000
    assert built_names == ["hot"]
    assert first["n"].sum() == 10_000  # an evicted table remains readable
    assert cache.open_table("first", lambda: create_table(2))["n"][0] == 2


EVICTION_SCRIPT = """
import pathlib, random, sys, polars as pl
from corpuscle.storage.disk_cache import DiskCache
print(flush=True)
input()
for n in random.Random(sys.argv[2]).choices(range(8), k=150):
    table = pl.DataFrame({"n": [n] * 10_000})
    cache = DiskCache(pathlib.Path(sys.argv[1]), "corpus", 0, 300_000)
    assert cache.open_table(str(n), lambda: table).equals(table)
"""


def test_processes_read_correct_data_during_concurrent_eviction(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", EVICTION_SCRIPT, tmp_path, seed], **pipes) for seed in "ab"]
    for process in processes:
        process.stdout.readline()
    with ThreadPoolExecutor(2) as pool:  # both are ready, so they start together
        list(pool.map(lambda process: process.communicate(b"\n"), processes))
    assert [process.returncode for process in processes] == [0, 0]
    assert measure_disk_usage(tmp_path) <= 310_000


def test_damaged_entry_is_rebuilt(tmp_path):
    DiskCache(tmp_path, "corpus", 0, 10**9).open_table("a", lambda: create_table(1))
    os.truncate(next(tmp_path.rglob("table.arrow")), 100)
    assert DiskCache(tmp_path, "corpus", 0, 10**9).open_table("a", lambda: create_table(1)).equals(create_table(1))


@pytest.fixture
def texts(monkeypatch):
    monkeypatch.setattr(segments, "_TEXT_BYTES_PER_ROW_GROUP", 10_000)
    rng = random.Random(0)
    return {f"{n:02}.txt": f"file{n}x é " + rng.randbytes(4000).hex(" ", 4) for n in range(40)}


def test_text_is_fetched_by_range_and_only_once(location, tmp_path, texts, monkeypatch):
    corpus = Corpus(location)
    run_ingest(corpus, write_tree(tmp_path / "docs", texts), vectors=False)
    view, fetched, get = Corpus(location, cache_dir=tmp_path / "cache").view(), [], type(corpus.store).get_object
    stored = view.snapshot.segments[0].documents

    def record_read(store, key, *byte_range):
        data = get(store, key, *byte_range)
        if key == stored.key:
            fetched.append(len(data))
        return data

    view.read_document("/docs/00.txt")
    monkeypatch.setattr(type(corpus.store), "get_object", record_read)
    assert [hit.path for hit in view.grep("file17x é").items] == ["/docs/17.txt"]
    assert 0 < sum(fetched) < stored.size / 10
    assert view.segments[0].documents["markdown"].to_list() == list(texts.values())
    fetched.clear()
    assert view.grep("é", all=True).total == 40 and not fetched


def test_queries_succeed_with_cache_smaller_than_corpus(corpus, view_of, tmp_path, texts):
    view_of(texts)
    view = Corpus(corpus.store.uri, cache_dir=tmp_path / "cache", cache_size="100kB").view()
    assert view.grep("é", all=True).total == 40
    assert view.search("file17x", mode="keyword").items[0].path == "/docs/17.txt"
    assert measure_disk_usage(tmp_path / "cache") <= 110_000


def test_ranged_read_detects_corrupted_byte(corpus, view_of, tmp_path, texts):
    stored = tmp_path / "corpus" / view_of(texts).snapshot.segments[0].documents.key
    data = bytearray(stored.read_bytes())
    data[2500] ^= 1
    stored.write_bytes(data)
    with pytest.raises(UnavailableError, match="checksum"):
        Corpus(corpus.store.uri, cache_dir=tmp_path / "cache").view().read_document("/docs/00.txt")
