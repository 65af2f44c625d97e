import json
from contextlib import suppress
from itertools import count

import polars as pl
import pytest

from corpuscle import Corpus
from corpuscle.agent.saved_answers import AnswerSources
from corpuscle.review.erasure import WHOLE_SCOPE
from corpuscle.schemas.errors import BadRequestError, NotFoundError
from corpuscle.storage import snapshots
from tests.support.corpora import SimulatedCrash, crash_at_write, find_objects_containing, read_texts
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.processes import run_cli, run_cli_json

FILES = {"hr/pay.txt": "zzyzx salaries", "hr-old/menu.txt": "soup", "lease.txt": "rent", "loan.txt": "interest"}


@pytest.fixture
def docs(corpus, tmp_path):
    run_ingest(corpus, docs := write_tree(tmp_path / "docs", FILES))
    return docs


def test_diff_and_rollback(corpus, docs):
    before = read_texts(corpus)
    (docs / "lease.txt").rename(docs / "let.txt")
    (docs / "loan.txt").unlink()
    run_ingest(corpus, write_tree(docs, {"hr/pay.txt": "raised", "new.txt": "new", "hr-old/menu.txt": "soup"}))
    assert [(item.change, item.path, item.previous) for item in corpus.diff(2, 4).items] == [
        ("changed", "/docs/hr/pay.txt", None),
        ("renamed", "/docs/let.txt", "/docs/lease.txt"),
        ("removed", "/docs/loan.txt", None),
        ("added", "/docs/new.txt", None),
    ]
    assert (corpus.rollback(2).snapshot, read_texts(corpus), corpus.diff(2).total) == (5, before, 0)
    assert run_ingest(corpus, docs).added == 2


def test_segments_over_max_small_segments_are_compacted_with_their_vectors(corpus, docs):
    corpus = Corpus(corpus.store.uri, max_small_segments=3)
    reports = [run_ingest(corpus, write_tree(docs, {"loan.txt": f"ships {n}"})) for n in range(3)]
    assert [(report.embedded, report.compacted) for report in reports] == [(1, 0), (1, 0), (1, 4)]
    assert [segment.document_count for segment in snapshots.load_snapshot(corpus.store).segments] == [4]
    assert corpus.view().search("boats", mode="semantic").items[0].path == "/docs/loan.txt"
    assert corpus.compact().rewritten == 0


def test_gc_deletes_objects_referenced_only_by_expired_snapshots(corpus, docs):
    (docs / "hr/pay.txt").unlink()
    run_ingest(corpus, docs)
    corpus.compact()
    for key in ("documents/my own.txt", "answers/a.json", "reviews/b.json"):
        corpus.store.create_object(key, b"mine")
    dry_run_report = corpus.gc(keep_days=0, dry_run=True)
    assert find_objects_containing(corpus.store, "zzyzx")
    assert corpus.gc(keep_days=0).bytes == dry_run_report.bytes > 0
    assert (
        find_objects_containing(corpus.store, "zzyzx"),
        len(find_objects_containing(corpus.store, "mine")),
        corpus.verify().ok,
    ) == ([], 3, True)
    assert corpus.gc(keep_days=0).snapshot == 5
    with pytest.raises(NotFoundError, match="snapshot 1 has expired; the oldest is 4"):
        corpus.rollback(1)


def test_verify_reports_missing_and_damaged_objects(corpus, docs):
    (segment,) = snapshots.load_snapshot(corpus.store).segments
    corpus.store.delete_objects([segment.chunks.key, segment.vectors.table.key])
    corpus.store.create_object(segment.chunks.key, b"x" * segment.chunks.size)
    process = run_cli("verify", "--corpus", corpus.store.uri, "--json")
    assert process.returncode == 1
    assert json.loads(process.stdout)["problems"] == [
        f"{segment.chunks.key} does not match its checksum (snapshots 1, 2)",
        f"{segment.vectors.table.key} is missing (snapshots 2)",
    ]


def test_verify_reports_files_with_missing_content(corpus, docs):
    snapshots.commit_update(corpus.store, "break", lambda base: {"segments": ()})
    assert corpus.verify().problems == ["snapshot 3: no segment has 4 of its files' contents"]


def test_purge_erases_every_version_under_every_name(location, tmp_path):
    corpus = Corpus(location, cache_dir=tmp_path / "cache")
    docs = write_tree(tmp_path / "docs", FILES)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/models").symlink_to(Corpus(location).settings.cache_directory / "models")
    run_ingest(corpus, write_tree(docs, {"draft.txt": "zzyzx first"}))
    (docs / "draft.txt").rename(docs / "hr/final.txt")
    run_ingest(corpus, docs)
    run_ingest(corpus, write_tree(docs, {"hr/final.txt": "zzyzx second"}))
    assert corpus.view(snapshot=2).grep("zzyzx").total == 2
    corpus.store.create_object("answers/1.json", b'{"path":"/docs/draft.txt","quote":"zzyzx first"}')
    corpus.store.create_object("answers/2.json", b'{"path":"/docs/hr-old/menu.txt","quote":"soup"}')
    rows = [(row["content_id"], row["markdown"]) for row in corpus.view().sql("from documents").items]
    rows.append(("from-sql", '{"answer": "zzyzx", "basis": {"*": "0"}}'))
    corpus.store.add_table("reviews/1", pl.DataFrame(rows, ["key", "value"], orient="row"))

    report = corpus.purge("docs/hr/")
    assert (report.files, report.erased, report.saved_results, find_objects_containing(corpus.store, "zzyzx")) == (
        3,
        3,
        2,
        [],
    )
    assert not [p for p in (tmp_path / "cache/corpora").rglob("*") if p.is_file() and b"zzyzx" in p.read_bytes()]
    for number in range(1, report.snapshot + 1):
        assert sorted(read_texts(corpus, number).values()) == ["interest", "rent", "soup"]
        assert corpus.view(snapshot=number).grep("zzyzx").total == 0
    vectors = [corpus.store.get_object(stored.key) for stored in corpus.store.list_objects("vectors/")]
    assert ([pl.read_parquet(data).height for data in vectors], corpus.verify().ok) == ([3], True)


def test_purge_retains_audit_events_but_redacts_paths_and_queries(corpus, docs):
    corpus.add_user("dana")
    corpus.share("/docs/hr", "dana")
    corpus.share("/docs/hr-old", "dana")
    view = corpus.view("dana")
    view.grep("zzyzx")
    view.read("/docs/hr/pay.txt")
    view.grep("soup")
    before = corpus.audit().items
    corpus.purge("/docs/hr")
    purge_event, *after = corpus.audit().items
    assert (purge_event.action, purge_event.paths) == ("purge", ["/docs/hr"])
    assert [(e.time, e.user, e.action) for e in after] == [(e.time, e.user, e.action) for e in before]
    assert find_objects_containing(corpus.store, "zzyzx") == find_objects_containing(corpus.store, "pay.txt") == []
    assert [event.paths for event in after[:3]] == [["/docs/hr-old/menu.txt"], ["/docs/hr"], ["/docs/hr"]]
    assert [e for e in after if e.action == "share"] == [e for e in before if e.action == "share"]
    assert after[0].details["pattern"] == "soup"


def test_purge_deletes_results_that_depend_on_the_whole_corpus(corpus, docs):
    results = {
        "answers/sql.json": AnswerSources(anywhere=True).model_dump_json(),
        "reviews/compact.json": json.dumps({"basis": {WHOLE_SCOPE: "0"}}, separators=(",", ":")),
        "answers/quoting.json": json.dumps({"quote": '"*": "anywhere":true', "anywhere": False}),
    }
    for key, text in results.items():
        corpus.store.create_object(key, text.encode())
    assert corpus.purge("/docs/hr").saved_results == 2
    assert corpus.store.has_object("answers/quoting.json")


def test_gc_deletes_answers_only_with_keep_answers_days_and_no_hold(corpus, docs):
    corpus.store.create_object("answers/a.json", b"{}")
    corpus.gc(keep_days=0)
    corpus.hold("/docs/hr")
    expiring_corpus = Corpus(corpus.store.uri, keep_answers_days=0)
    expiring_corpus.gc()
    corpus.release("/docs/hr")
    expiring_corpus.gc(dry_run=True)
    assert corpus.store.has_object("answers/a.json")
    expiring_corpus.gc()
    assert not corpus.store.has_object("answers/a.json")


def test_reindex_rebuilds_missing_indexes_from_the_tables(corpus, docs):
    (segment,) = snapshots.load_snapshot(corpus.store).segments
    corpus.store.delete_objects([ref.key for ref in (*segment.indexes.values(), segment.vectors.index)])
    assert any("--reindex" in problem for problem in corpus.verify().problems)
    assert corpus.verify(corpus.compact(reindex=True).snapshot).ok
    assert corpus.view().search("rent").items[0].path == "/docs/lease.txt"


def test_diff_reports_only_changes_visible_to_the_user(corpus, docs):
    corpus.add_user("dana")
    corpus.share("/docs/hr-old", "dana")
    (docs / "hr/pay.txt").rename(docs / "hr-old/pay.txt")
    run_ingest(corpus, write_tree(docs, {"loan.txt": "hidden"}))
    visible_diff = corpus.diff(2, user="dana")
    assert ([(item.change, item.previous) for item in visible_diff.items], visible_diff.changed) == (
        [("added", None)],
        0,
    )
    assert {entry.operation for entry in corpus.snapshots(user="dana").items} == {None}


def test_purged_path_is_excluded_until_the_purge_is_lifted(corpus, docs):
    corpus.purge("/docs/hr")
    corpus.rollback(1)
    report = run_ingest(corpus, write_tree(docs, {"copy.txt": FILES["hr/pay.txt"], "hr/new.txt": "zzyzx new"}))
    assert (report.left_out, report.statuses, find_objects_containing(corpus.store, "zzyzx")) == (
        2,
        {"ok": 3, "excluded": 1},
        [],
    )
    corpus.lift_purge("/docs/hr")
    assert run_ingest(corpus, docs).statuses == {"ok": 6}


def test_purge_retains_and_reports_content_shared_with_another_path(corpus, docs):
    run_ingest(corpus, write_tree(docs, {"copy.txt": FILES["hr/pay.txt"]}))
    assert corpus.purge("/docs/hr/pay.txt").kept == ["/docs/copy.txt"]
    assert [hit.path for hit in corpus.view().grep("zzyzx").items] == ["/docs/copy.txt"]
    corpus.purge("/docs/copy.txt")
    assert find_objects_containing(corpus.store, "zzyzx") == []


def test_crashed_purge_leaves_corpus_intact_and_rerun_completes_it(tmp_path):
    docs = write_tree(tmp_path / "docs", FILES)
    for write_index in count(1, 3):
        run_ingest(corpus := Corpus(tmp_path / str(write_index)), docs)
        with suppress(SimulatedCrash), crash_at_write(nth=write_index):
            corpus.purge("/docs/hr")
            break
        assert corpus.verify().ok
        corpus.purge("/docs/hr")
        assert (find_objects_containing(corpus.store, "zzyzx"), corpus.verify().ok) == ([], True)
    assert write_index > 10


@pytest.mark.parametrize("path", ["/", "", "/docs/nothing"])
def test_purge_rejects_root_and_nonexistent_paths(corpus, docs, path):
    with pytest.raises(BadRequestError):
        corpus.purge(path)


def test_hold_retains_every_version_and_original_until_released(corpus, docs):
    assert corpus.hold("/docs/hr", "Matter 7").originals == 1
    for path in ("/docs", "/docs/hr", "/docs/hr/pay.txt"):
        with pytest.raises(BadRequestError, match="legal hold"):
            corpus.purge(path)
    run_ingest(corpus, write_tree(docs, {"hr/pay.txt": "zzyzx raised"}))
    (docs / "hr/pay.txt").rename(docs / "moved.txt")
    run_ingest(corpus, docs)
    assert corpus.purge("/docs/moved.txt").kept == ["/docs/hr/pay.txt"]
    corpus.compact()
    assert corpus.gc(keep_days=0).held == 2
    versions = {read_texts(corpus, entry.snapshot).get("/docs/hr/pay.txt") for entry in corpus.snapshots().items}
    originals = {corpus.store.get_object(stored.key).decode() for stored in corpus.store.list_objects("originals/")}
    assert versions - {None} == originals == {"zzyzx salaries", "zzyzx raised"}
    corpus.release("/docs/hr")
    corpus.gc(keep_days=0)
    assert find_objects_containing(corpus.store, "zzyzx") == []


def test_the_commands_print_json(corpus, docs):
    def run_command(*arguments):
        return run_cli_json(*arguments, "--corpus", corpus.store.uri)

    assert run_command("refresh")["unchanged"] == 4
    assert run_command("hold", "/docs/lease.txt")["originals"] == 1
    assert run_command("purge", "/docs/hr")["erased"] == 1
    assert run_command("gc", "--keep-days", 0)["expired"] == 3
    assert [item["operation"] for item in run_command("snapshots")["items"]] == ["gc", "purge /docs/hr"]


def test_rollback_and_unmount_preserve_uploads(corpus, docs, tmp_path):
    run_ingest(corpus, write_tree(docs, {"loan.txt": "an unwanted edit"}))
    run_ingest(corpus, write_tree(tmp_path / "notes", {"mine.txt": "my note"}))

    def mark_as_uploads(base):
        return {"sources": {**base.sources, "/notes": base.sources["/notes"].model_copy(update={"uri": "uploads:"})}}

    snapshots.commit_update(corpus.store, "upload", mark_as_uploads)
    corpus.compact()
    corpus.rollback(2)
    assert (read_texts(corpus)["/docs/loan.txt"], read_texts(corpus)["/notes/mine.txt"]) == ("interest", "my note")
    with pytest.raises(BadRequestError, match="nowhere else"):
        corpus.unmount("/notes")


@pytest.mark.parametrize("command", ["unmount", "rollback"])
def test_removing_a_mount_revokes_its_shares(corpus, tmp_path, command):
    for name in ("base", "docs"):
        run_ingest(corpus, write_tree(tmp_path / name, {"a.txt": f"public {name}"}), vectors=False)
    corpus.add_user("bob")
    corpus.share("/base", "bob")
    corpus.share("/docs", "bob")
    corpus.describe("/docs", "Documents")
    report = corpus.unmount("/docs") if command == "unmount" else corpus.rollback(1)
    assert "revoked 1 share" in report.summary
    run_ingest(corpus, write_tree(tmp_path / "other" / "docs", {"pay.txt": "salaries"}), vectors=False)
    assert [item.path for item in corpus.view(user="bob").grep("public|salaries").items] == ["/base/a.txt"]
    assert corpus.details("/docs").description == "Documents"


@pytest.mark.parametrize(
    ("earlier_globs", "later_globs"),
    [
        ({}, {"exclude": ["hr"]}),
        ({"exclude": ["hr"]}, {"exclude": [""]}),
        ({}, {"include": ["l*.txt", "hr-old"]}),
        ({"include": ["l*.txt"]}, {"include": ["hr"]}),
    ],
)
def test_refresh_after_rollback_omits_files_that_either_snapshot_omits(corpus, tmp_path, earlier_globs, later_globs):
    source = write_tree(tmp_path / "docs", FILES)
    run_ingest(corpus, source, vectors=False, **earlier_globs)
    run_ingest(corpus, source, vectors=False, **later_globs)
    assert ("keeps its later globs" in corpus.rollback(1).summary) == (not earlier_globs)
    run_ingest(corpus, None, vectors=False)
    assert "/docs/lease.txt" in read_texts(corpus) and "/docs/hr/pay.txt" not in read_texts(corpus)
