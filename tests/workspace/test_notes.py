import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from corpuscle import Corpus
from corpuscle.ingest.executor import LocalExecutor
from corpuscle.maintenance import garbage_collection
from corpuscle.schemas.errors import BadRequestError, ConflictError, ForbiddenError, NotFoundError
from corpuscle.schemas.status import Status, UnreadableError
from tests.support.files import make_pdf, make_zip, write_tree
from tests.support.inline import run_ingest

NOTE = "/home/dana/plan.md"


@pytest.fixture(autouse=True)
def local_executor(monkeypatch):
    monkeypatch.setattr("corpuscle.ray_jobs.task_executor.RayExecutor", lambda: nullcontext(LocalExecutor()))


@pytest.fixture
def team(corpus):
    for name in ("dana", "eli"):
        corpus.add_user(name)
    return corpus


def list_paths(corpus, user=None):
    return [item.path for item in corpus.view(user).glob("**", all=True).items]


def test_each_change_records_version_and_author_and_stale_version_is_rejected(location):
    corpus = Corpus(location)
    for name in ("dana", "eli"):
        corpus.add_user(name)
    assert corpus.write(NOTE, "# Plan\r\n\r\nBuy apples\r\nand milk.\r\n", user="dana").version == 1
    corpus.share("/home/dana", "eli", "owner", user="dana")
    assert corpus.edit(NOTE, "apples\nand", "pears\nand", version=1, user="eli").version == 2
    for stale_change in (
        lambda: corpus.edit(NOTE, "milk", "tea", version=1, user="dana"),
        lambda: corpus.write(NOTE, "mine", version=1, user="dana"),
        lambda: corpus.write(NOTE, "mine", user="dana"),
        lambda: corpus.delete(NOTE, version=1, user="dana"),
    ):
        with pytest.raises(ConflictError, match="version 2"):
            stale_change()
    assert corpus.view("dana").grep("pears").total == 1
    moved = corpus.rename(NOTE, "list.md", user="dana").path
    assert corpus.download(moved) == b"# Plan\r\n\r\nBuy pears\r\nand milk.\r\n"
    history = corpus.history(moved, user="eli").items
    assert [(v.version, v.action, v.by) for v in history] == [
        (3, "move", "dana"),
        (2, "edit", "eli"),
        (1, "write", "dana"),
    ]
    assert b"apples" in corpus.download(history[-1].path, history[-1].snapshot, user="eli")


def test_exactly_one_concurrent_write_of_same_version_succeeds(team, monkeypatch):
    team.write(NOTE, "start", user="dana")
    monkeypatch.setattr(
        "corpuscle.workspace.uploads._mount_locks", type("NoLocks", (), {"__getitem__": lambda *_: nullcontext()})()
    )

    def try_write(text):
        try:
            return Corpus(team.store.uri).write(NOTE, text, version=1, user="dana") and text
        except ConflictError:
            return None

    with ThreadPoolExecutor(3) as pool:
        winners = list(filter(None, pool.map(try_write, ["one", "two", "three"])))
    assert winners == [team.download(NOTE).decode()]


def test_result_lists_broken_links_hub_and_visible_duplicates(team):
    team.write("/home/dana/a.md", "# Apples\n", user="dana")
    team.write("/home/dana/index.md", "# Index\n\n[Apples](a.md)\n", user="dana")
    result = team.write(NOTE, "See [apples](a.md) and [the budget](budget.md).", user="dana")
    assert [link.href for link in result.broken_links] == ["budget.md"]
    assert (result.orphan, result.hub) == (True, "/home/dana/index.md")
    assert not team.write("/home/dana/budget.md", "Ten.", user="dana").orphan
    broken = team.delete("/home/dana/a.md", user="dana").broken_links
    assert {link.path for link in broken} == {"/home/dana/index.md", NOTE}

    lease = make_pdf("The rent is $900.")
    assert team.upload("/home/eli/lease.pdf", lease, user="eli").duplicates == []
    assert team.upload("/home/dana/one.pdf", lease, user="dana").duplicates == []
    assert team.upload("/home/dana/two.pdf", lease, user="dana").duplicates == ["/home/dana/one.pdf"]


def test_moved_folder_keeps_description_template_and_shares(team):
    team.mkdir("/home/dana/minutes", "What was agreed.", "# Minutes\n\n## Present\n", user="dana")
    assert team.view("dana").ls("/home/dana/minutes").items == []
    team.share("/home/dana/minutes", "eli", user="dana")
    team.write("/home/dana/minutes/2027/jan.md", user="dana")
    team.move("/home/dana/minutes", "/home/dana/board", user="dana")
    assert "## Present" in team.view("eli").read("/home/dana/board/2027/jan.md").markdown
    details = team.details("/home/dana/board", user="eli")
    assert (details.description, details.can_write) == ("What was agreed.", False)
    with pytest.raises(BadRequestError, match="contains 1 file"):
        team.delete("/home/dana/board", user="dana")
    team.delete("/home/dana/board/2027/jan.md", user="dana")
    assert [item.path for item in team.view("eli").ls("/home/dana/board").items] == ["/home/dana/board/2027"]
    team.delete("/home/dana/board", recursive=True, user="dana")
    team.write("/home/dana/board/new.md", "Not for Eli.", user="dana")
    assert list_paths(team, "eli") == []


def test_invalid_changes_are_rejected_without_new_snapshot(team, view_of):
    view_of({"a.txt": "source"})
    team.share("/docs", "everyone")
    team.upload("/home/dana/box.zip", make_zip({"in.md": "inside"}), user="dana")
    team.write(NOTE, "tea, tea", user="dana")
    team.share("/home/dana", "eli", user="dana")
    before = team.view().snapshot.number
    for error_type, expected_message, change in [
        (ForbiddenError, "only an owner", lambda: team.write("/home/dana/x.md", "x", user="eli")),
        (ForbiddenError, "only an owner", lambda: team.write("/home/eli/../dana/x.md", "x", user="eli")),
        (ForbiddenError, "only an owner", lambda: team.edit(NOTE, "tea, ", "", user="eli")),
        (ForbiddenError, "only an owner", lambda: team.move(NOTE, "/home/eli/mine.md", user="eli")),
        (ForbiddenError, "only an owner", lambda: team.move(NOTE, "/home/eli/yours.md", user="dana")),
        (ForbiddenError, "only an owner", lambda: team.delete(NOTE, user="eli")),
        (ForbiddenError, "only an owner", lambda: team.describe("/docs", "mine", user="eli")),
        (BadRequestError, "read-only", lambda: team.write("/docs/x.md", "x")),
        (BadRequestError, "read-only", lambda: team.delete("/docs/a.txt")),
        (BadRequestError, "is a file", lambda: team.delete("/home/dana/box.zip/in.md")),
        (BadRequestError, "is a home", lambda: team.delete("/home/dana", True)),
        (BadRequestError, "contains sources", lambda: team.delete("/", True)),
        (BadRequestError, "add the user", lambda: team.write("/home/nobody/x.md", "x")),
        (BadRequestError, "must end in .md", lambda: team.write("/notes/x.exe", "x")),
        (BadRequestError, "control character", lambda: team.write("/notes/a\nb.md", "x")),
        (BadRequestError, "must be inside a folder", lambda: team.write("/x.md", "x")),
        (BadRequestError, "2 times", lambda: team.edit(NOTE, "tea", "milk")),
        (BadRequestError, "does not contain", lambda: team.edit(NOTE, "coffee", "milk")),
        (ConflictError, "already exists", lambda: team.move(NOTE, "/home/dana/box.zip")),
        (ConflictError, "is a folder", lambda: team.upload("/home/eli", b"x")),
        (NotFoundError, "no such path", lambda: team.delete("/home/dana/nothing.md")),
    ]:
        with pytest.raises(error_type, match=expected_message):
            change()
    assert team.view().snapshot.number == before


def test_download_reads_source_or_container_and_rejects_changed_original(team, view_of, tmp_path):
    view_of({"box.zip": make_zip({"in.txt": "inside", "other.txt": "other"}), "a.txt": "first"})
    team.share("/docs/box.zip/in.txt", "dana")
    assert team.download("/docs/box.zip/in.txt", user="dana") == b"inside"
    with pytest.raises(BadRequestError):
        team.download("/docs/box.zip", user="dana")
    write_tree(tmp_path / "docs", {"a.txt": "not yet ingested"})
    with pytest.raises(ConflictError, match="has changed"):
        team.download("/docs/a.txt")


def test_uploads_survive_refresh_and_gc_but_not_purge(team):
    binary_data = bytes(range(256))
    assert team.upload("/home/dana/odd.bin", binary_data, user="dana").status == "unsupported"
    team.write(NOTE, "wolfsbane", user="dana")
    run_ingest(team, None, vectors=False)
    garbage_collection.delete_unreferenced_objects(team.store)
    assert team.download("/home/dana/odd.bin") == binary_data and team.verify().ok
    team.purge(NOTE)
    assert not any(
        b"wolfsbane" in team.store.get_object(stored.key) for stored in team.store.list_objects("originals/")
    )
    for path in (NOTE, "/home/dana/again.md"):
        with pytest.raises(BadRequestError, match="purged"):
            team.write(path, "wolfsbane", user="dana")


def test_failed_upload_is_retained_and_does_not_block_later_changes(team, monkeypatch):
    attempts = []

    def fail_read(*arguments):
        attempts.append(arguments)
        raise UnreadableError(Status.FAILED, "could not be read")

    with monkeypatch.context() as patch:
        patch.setattr("corpuscle.sources.upload_source.UploadSource._read_file", fail_read)
        assert team.upload("/home/dana/bad.txt", b"wolfsbane", user="dana").status == "failed"
    team.write(NOTE, "Another.", user="dana")
    assert (len(attempts), team.view().grep("wolfsbane").total) == (1, 0)
    run_ingest(team, None, vectors=False)
    assert team.view().grep("wolfsbane").total == 1


def test_random_changes_match_dictionary_model(team):
    rng = random.Random(8)
    expected_texts = {}
    names = [f"{folder}/{name}.md" for folder in ("/notes", "/notes/old", "/home/dana") for name in "ab"]
    for step in range(12):
        path, other_path = rng.sample(names, 2)
        if path not in expected_texts or rng.random() < 0.3:
            team.write(path, f"step{step % 5}", team.details(path).version if path in expected_texts else None)
            expected_texts[path] = f"step{step % 5}"
        elif other_path not in expected_texts:
            team.move(path, other_path)
            expected_texts[other_path] = expected_texts.pop(path)
        else:
            team.delete(path)
            del expected_texts[path]
        assert {path: team.view().read_document(path).markdown.strip() for path in list_paths(team)} == expected_texts
