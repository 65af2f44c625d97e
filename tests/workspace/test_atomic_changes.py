"""A change, its shares and its audit event take effect together, whichever storage call fails or is killed."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count, product
from unittest.mock import patch

import pytest

from corpuscle import Corpus
from corpuscle.access import audit_log
from corpuscle.ingest.executor import LocalExecutor
from corpuscle.schemas.errors import ConflictError, ForbiddenError, NotFoundError, UnavailableError
from corpuscle.storage import snapshots
from corpuscle.storage.local_store import LocalStore
from corpuscle.storage.s3_store import S3Store
from tests.support.corpora import (
    SimulatedCrash,
    crash_at_write,
    find_objects_containing,
    inject_concurrent_writer,
    read_file_table,
)
from tests.support.files import make_zip

FOLDER = "/home/dana/deal"
NOTE = f"{FOLDER}/plan.md"
WRITES = ("create_object", "delete_objects")

OPERATIONS = {
    "write": lambda corpus: corpus.write(NOTE, "Second draft.", 1, user="dana"),
    "upload": lambda corpus: corpus.upload(f"{FOLDER}/new.txt", b"An upload.", user="dana"),
    "rename": lambda corpus: corpus.rename(FOLDER, "closed", user="dana"),
    "move across mounts": lambda corpus: corpus.move(FOLDER, "/archive/deal"),
    "delete": lambda corpus: corpus.delete(FOLDER, recursive=True, user="dana"),
    "mkdir": lambda corpus: corpus.mkdir("/home/dana/empty", user="dana"),
    "share": lambda corpus: corpus.share(NOTE, "everyone", user="dana"),
    "unshare": lambda corpus: corpus.unshare(FOLDER, "eli", user="dana"),
    "add user": lambda corpus: corpus.add_user("finn"),
    "remove user": lambda corpus: corpus.remove_user("eli"),
}
MAINTENANCE_OPERATIONS = {
    "hold": lambda corpus: corpus.hold(FOLDER),
    "purge": lambda corpus: corpus.purge(NOTE),
    "tag": lambda corpus: corpus.tag("privileged", NOTE),
}


@pytest.fixture(autouse=True)
def local_executor(monkeypatch):
    monkeypatch.setattr("corpuscle.ray_jobs.task_executor.RayExecutor", lambda: nullcontext(LocalExecutor()))
    monkeypatch.setattr("corpuscle.access.directory_store._REMOTE_TTL_SECONDS", 0.001)


def populate_corpus(corpus):
    corpus.add_user("dana")
    corpus.add_user("eli")
    corpus.write(NOTE, "First draft.", user="dana")
    corpus.share(FOLDER, "eli", "owner", user="dana")
    return corpus


@pytest.fixture(scope="module")
def template_objects(isolated, tmp_path_factory):
    corpus = populate_corpus(Corpus(tmp_path_factory.mktemp("template")))
    audit_log.flush_events()
    store = corpus.store
    return {stored.key: store.get_object(stored.key) for stored in store.list_objects("")}


def restore_corpus(objects, uri):
    """Make the corpus at `uri` contain exactly `objects`. Reusing one `uri` keeps its cache warm."""
    corpus = Corpus(uri)
    existing_keys = {stored.key for stored in corpus.store.list_objects("")}
    corpus.store.delete_objects(sorted(existing_keys - objects.keys()))
    for key in objects.keys() - existing_keys:
        corpus.store.create_object(key, objects[key])
    return corpus


@pytest.fixture
def team(template_objects, tmp_path):
    return restore_corpus(template_objects, tmp_path / "team")


def read_state(uri):
    """Return what a new process sees. The audit log is read last, since reading it delivers the outbox."""
    corpus = Corpus(uri)
    directory = corpus.directory.get_directory()
    snapshot = snapshots.load_snapshot(corpus.store)
    return {
        "files": read_file_table(corpus).select("path", "content_id").rows(),
        "shares": [(share.folder, share.to) for share in corpus.shares().items],
        "roots": {name: corpus.view(name).access.roots for name in directory.active_users},
        "folders": sorted(directory.folders),
        "holds": sorted(snapshot.holds),
        "tag entries": len(corpus.store.list_objects("discovery/tags/")) if not snapshot.purges else None,
        "events": sorted((event.user, event.action) for event in corpus.audit(all=True).items),
    }


@contextmanager
def inject_fault(mode, call_index):
    """Inject a fault at one storage call, and yield the list of the calls that it affected.

    `kill` also stops every later write. `lost response` fails a write after performing it.
    """
    counter = count()
    faults = []

    def wrap_method(name, method):
        def call_with_fault(store, *arguments, **options):
            if name not in WRITES and mode != "error":
                return method(store, *arguments, **options)
            if next(counter) != call_index and not (faults and mode == "kill"):
                return method(store, *arguments, **options)
            faults.append((name, arguments[0]))
            if mode == "lost response":
                method(store, *arguments, **options)
            raise SimulatedCrash if mode == "kill" else UnavailableError("injected fault")

        return call_with_fault

    with ExitStack() as stack:
        for store_class, name in product((LocalStore, S3Store), (*WRITES, "get_object", "list_objects")):
            stack.enter_context(patch.object(store_class, name, wrap_method(name, getattr(store_class, name))))
        yield faults


@patch("corpuscle.workspace.change_warnings.add_write_warnings", lambda *_, **__: None)  # slow, and tested separately
@patch("corpuscle.workspace.change_warnings.add_relocation_warnings", lambda *_: None)
@patch("os.fsync", lambda descriptor: None)
def check_atomicity(objects, uri, operation, mode):
    corpus = restore_corpus(objects, uri)
    before = read_state(uri)
    operation(corpus)
    after = read_state(uri)
    assert len(after["events"]) == len(before["events"]) + 1
    for call_index in count():
        corpus = restore_corpus(objects, uri)
        allowed_states = [after]
        with inject_fault(mode, call_index) as faults:
            try:
                operation(corpus)
            except UnavailableError:
                allowed_states = [before]
            except SimulatedCrash:
                allowed_states = [before, after]
        assert read_state(uri) in allowed_states, faults[:1]
        if not faults:
            break
    assert call_index >= 4


@pytest.mark.parametrize("mode", ["kill", "error", "lost response"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_change_is_atomic_on_disk(template_objects, tmp_path, name, mode):
    # A failure to parse an upload is recorded as its status, which is a third valid outcome.
    with patch("corpuscle.sources.upload_source.UploadSource._read_file", read_original):
        check_atomicity(template_objects, tmp_path, OPERATIONS[name], mode)


def read_original(source, key, version):
    return (source._store.root / "originals" / version[:64]).read_bytes()


@pytest.mark.parametrize(
    ("name", "mode"), [("move across mounts", "kill"), ("delete", "lost response"), ("unshare", "error")]
)
def test_change_is_atomic_on_s3(template_objects, bucket, name, mode):
    check_atomicity(template_objects, bucket, OPERATIONS[name], mode)


@pytest.mark.parametrize("name", MAINTENANCE_OPERATIONS)
def test_maintenance_is_audited_across_a_kill(template_objects, tmp_path, name):
    check_atomicity(template_objects, tmp_path, MAINTENANCE_OPERATIONS[name], "kill")


@pytest.mark.parametrize("name", ["rename", "move across mounts", "delete"])
def test_share_does_not_expose_the_next_file_at_a_vacated_path(team, name):
    with pytest.raises(SimulatedCrash), crash_at_write("audit/"):
        OPERATIONS[name](team)
    with pytest.raises(ForbiddenError):
        team.write(f"{FOLDER}/intruder.md", "Hello.", user="eli")
    team.write(NOTE, "Private.", user="dana")
    assert team.view("eli").grep("Private").total == 0
    team.share(FOLDER, "everyone", user="dana")  # the undelivered relocation must not apply to this share
    team.write("/notes/a.md", "A.")
    team.delete("/notes/a.md")
    assert team.view("eli").grep("Private").total == 1
    assert team.audit(action="delete" if name == "delete" else "move", path=FOLDER).total == 1
    assert team.store.list_objects("outbox/") == []


@pytest.mark.parametrize("name", ["write", "delete"])
def test_failure_to_compute_warnings_does_not_fail_change(team, name, caplog):
    with patch("corpuscle.workspace.change_warnings.list_links", side_effect=UnavailableError("injected fault")):
        assert OPERATIONS[name](team).files == 1
    assert "injected fault" in caplog.text


def test_share_that_races_with_move_is_rejected(team):
    with (
        inject_concurrent_writer(lambda: OPERATIONS["rename"](Corpus(team.store.uri)), "people/"),
        pytest.raises(NotFoundError),
    ):
        team.share(FOLDER, "everyone", user="dana")
    assert [(share.folder, share.to) for share in team.shares().items] == [("/home/dana/closed", "eli")]
    assert team.audit(action="share").total == 1


def test_purge_erases_paths_from_the_outbox(team):
    with pytest.raises(SimulatedCrash), crash_at_write("audit/"):
        team.rename(NOTE, "wolfsbane.md", user="dana")
    team.purge(FOLDER)
    assert find_objects_containing(team.store, "wolfsbane") == []


def test_move_across_mounts_keeps_ids_tags_and_history(team):
    team.upload(f"{FOLDER}/box.zip", make_zip({"inner/memo.txt": "Legal advice."}), user="dana")
    team.tag("privileged", NOTE, f"{FOLDER}/box.zip/inner/memo.txt")
    before = read_file_table(team)
    snapshot_number = team.view().snapshot.number
    assert team.move(FOLDER, "/archive/deal").snapshot == snapshot_number + 1
    assert read_file_table(team)["file_id"].equals(before["file_id"])
    assert [(tag.tag, tag.documents) for tag in team.tags("/archive").items] == [("privileged", 2)]
    assert team.download("/archive/deal/box.zip/inner/memo.txt", user="eli") == b"Legal advice."
    assert [version.path for version in team.history("/archive/deal/plan.md").items] == ["/archive/deal/plan.md", NOTE]
    assert len(team.history("/archive/deal/plan.md", user="eli").items) == 1
    assert team.verify().ok


def recreate_after_delete(corpus):
    corpus.delete(NOTE)
    corpus.gc(keep_days=0)
    corpus.write(NOTE, "Another note.")


def recreate_after_folder_move(corpus):
    corpus.move(FOLDER, "/archive/deal")
    corpus.write(NOTE, "Another note.")


def move_onto_name(corpus):
    corpus.write(NOTE, "Second draft.", 1)
    corpus.delete(FOLDER, recursive=True)
    corpus.write("/notes/other.md", "Another note.")
    corpus.move("/notes/other.md", NOTE)


def recreate_after_rollback(corpus):
    earlier = corpus.view().snapshot.number
    corpus.delete(NOTE)
    corpus.rollback(earlier)
    corpus.write(NOTE, "Another note.")


def recreate_after_purge(corpus):
    corpus.purge(NOTE)
    corpus.lift_purge(NOTE)
    corpus.write(NOTE, "Another note.")


@pytest.mark.parametrize(
    "reuse_name",
    [recreate_after_delete, recreate_after_folder_move, move_onto_name, recreate_after_rollback, recreate_after_purge],
)
def test_stale_version_never_matches_another_file(team, reuse_name):
    reuse_name(team)
    stale_versions = [1, 2] if reuse_name is move_onto_name else [1]
    changes = [
        lambda version: team.write(NOTE, "Stale.", version),
        lambda version: team.upload(NOTE, b"Stale.", version),
        lambda version: team.edit(NOTE, "note", "stale", version),
        lambda version: team.delete(NOTE, version=version),
        lambda version: team.rename(NOTE, "stale.md", version),
    ]
    for change, version in product(changes, stale_versions):
        with pytest.raises(ConflictError, match="stale"):
            change(version)
    assert team.download(NOTE) == b"Another note."
    assert team.history(NOTE).items[-1].action == "write"
    assert team.write(NOTE, "Current.", team.details(NOTE).version).version == stale_versions[-1] + 2
    assert team.write(f"{FOLDER}/unused.md", "New.").version == 1


@pytest.mark.parametrize("is_purged", [False, True])
def test_reads_of_a_killed_process_are_audited(team, is_purged):
    program = (
        "import os, sys; from corpuscle import Corpus; from corpuscle.access import audit_log; "
        "audit_log._FLUSH_INTERVAL_SECONDS = 600; "
        "Corpus(sys.argv[1]).view('eli').read(sys.argv[2]); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program, team.store.uri, NOTE], check=False).returncode == -9
    if is_purged:
        team.purge(FOLDER)
    for _ in range(2):
        assert [event.paths for event in team.audit(by="eli").items] == [[] if is_purged else [NOTE]]
