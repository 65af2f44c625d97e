import pytest

from corpuscle import Corpus
from corpuscle.schemas.errors import CorpuscleError, NotFoundError, UnavailableError
from corpuscle.schemas.snapshot import EmbedderConfig, SourceRecord
from corpuscle.storage import snapshots
from corpuscle.storage.locations import open_store

EMBEDDER = EmbedderConfig(model="m", revision="r", query_prefix="", document_prefix="", window_tokens=8, dimensions=2)


def create_mount_change(name):
    return lambda base: {
        "embedder": EMBEDDER,
        "sources": {**(base.sources if base else {}), name: SourceRecord(uri=name)},
    }


def test_commit_retries_on_latest_snapshot_after_conflict(location):
    store = open_store(location)

    def change_with_conflict(base):
        if base is None:
            snapshots.commit_snapshot(store, "winner", create_mount_change("/a"))
        return create_mount_change("/b")(base)

    snapshot = snapshots.commit_snapshot(store, "loser", change_with_conflict)
    assert (snapshot.number, list(snapshot.sources)) == (2, ["/a", "/b"])


def test_commit_with_lost_response_is_applied_once(location, monkeypatch):
    store = open_store(location)
    snapshots.commit_snapshot(store, "first", create_mount_change("/a"))
    create = store.create_object
    monkeypatch.setattr(store, "create_object", lambda key, data: create(key, data) and create(key, data))
    snapshots.commit_snapshot(store, "second", lambda base: create_mount_change(f"/b{base.number}")(base))
    assert list(snapshots.list_snapshot_numbers(store)) == [1, 2]


def test_store_that_ignores_preconditions_is_rejected(location, monkeypatch):
    store = open_store(location)
    monkeypatch.setattr(store, "create_object", lambda key, data: True)
    with pytest.raises(UnavailableError, match="If-None-Match"):
        snapshots.commit_snapshot(store, "first", create_mount_change("/a"))


def test_snapshots_are_ordered_by_number_and_not_by_name(location):
    store = open_store(location)
    for number in range(11):
        snapshots.commit_snapshot(store, "add", create_mount_change(f"/{number}"))
    assert snapshots.load_snapshot(store).number == 11
    with pytest.raises(NotFoundError, match="no snapshot 12; the newest is 11"):
        snapshots.load_snapshot(store, 12)


def test_latest_snapshot_is_found_without_full_listing(location, monkeypatch):
    monkeypatch.setattr("corpuscle.storage.numbered_objects._PAGE_SIZE", 3)
    store, created_count = open_store(location), 0
    for count in (0, 1, 2, 3, 4, 5, 8, 9, 23, 24):
        for created_count in range(created_count + 1, count + 1):  # noqa: B020
            store.create_object(f"snapshots/{created_count}.json", b"{}")
        assert len(snapshots.list_snapshot_numbers(store)) == count
    monkeypatch.setattr("corpuscle.storage.numbered_objects._last_known_numbers", {})
    assert len(snapshots.list_snapshot_numbers(store)) == 24
    store.delete_objects([f"snapshots/{number}.json" for number in range(3, 25)])  # as if the corpus were recreated
    assert len(snapshots.list_snapshot_numbers(store)) == 2


def test_later_format_raises_upgrade_error(location):
    store = open_store(location)
    store.create_object("snapshots/1.json", b'{"format": 99}')
    corpus = Corpus(location)
    for call in (corpus.view, corpus.refresh, corpus.gc, corpus.verify, lambda: corpus.add_user("dana")):
        with pytest.raises(CorpuscleError, match="has storage format 99, not 1; upgrade"):
            call()
    assert len(store.list_objects("")) == 1
