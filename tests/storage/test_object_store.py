import random
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from corpuscle.schemas.errors import MissingObjectError, UnavailableError
from corpuscle.storage.locations import open_store
from tests.support.s3 import HAS_MINIO


def test_create_object_does_not_overwrite(location):
    store = open_store(location)
    assert store.create_object("a/b", b"first")
    assert not store.create_object("a/b", b"second")
    assert store.get_object("a/b") == b"first"


def test_exactly_one_concurrent_create_succeeds(location):
    if location.startswith("s3") and not HAS_MINIO:
        pytest.skip("moto's conditional writes are not atomic")
    store = open_store(location)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: store.create_object("a/race", bytes([n])), range(8)))
    assert results.count(True) == 1
    assert store.get_object("a/race") == bytes([results.index(True)])


def test_list_and_delete_affect_only_requested_keys(location):
    store = open_store(location)
    for key in ("a/1", "a/deep/2", "ab/3"):
        store.create_object(key, b"x")
    store.delete_objects(["a/1", "a/never"])
    assert [stored.key for stored in store.list_objects("a/")] == ["a/deep/2"]
    with pytest.raises(MissingObjectError):
        store.get_object("a/1")


def test_fetch_rejects_checksum_mismatch(location):
    store = open_store(location)
    ref = store.add_object("tables", ".bin", b"intact")
    store.delete_objects([ref.key])
    store.create_object(ref.key, b"int4ct")
    with pytest.raises(UnavailableError, match="checksum"):
        store.fetch_object(ref)


def test_ranges_streams_and_columns_fetch_only_requested_bytes(location, tmp_path, monkeypatch):
    store = open_store(location)
    texts = [random.Random(n).randbytes(500).hex() for n in range(2000)]
    table = pl.DataFrame({"n": range(2000), "text": texts, "parts": [[{"name": "a"}]] * 2000})
    ref = store.add_table("tables", table)
    content = store.fetch_object(ref)
    assert (store.get_object(ref.key, 10, 5), store.get_object(ref.key, ref.size - 3)) == (content[10:15], content[-3:])
    monkeypatch.setattr("corpuscle.storage.object_store._STREAM_BLOCK_BYTES", ref.size // 2)
    store.download_object(ref, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content

    fetched, get = [], store.get_object
    monkeypatch.setattr(store, "get_object", lambda *request: fetched.append(get(*request)) or fetched[-1])
    assert store.read_table(ref, ["parts", "n"]).equals(table.select("parts", "n"))
    assert sum(map(len, fetched)) < ref.size / 5
    store.delete_objects([ref.key])
    with pytest.raises(MissingObjectError):
        store.read_table(ref, ["n"])
