import pytest

from corpuscle.flows.refresh_stages import IngestPipeline, IngestRequest
from corpuscle.ingest.executor import LocalExecutor
from corpuscle.schemas.errors import BadRequestError
from tests.support.corpora import read_texts
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.processes import run_cli

NAMES = ("a.txt", "b.txt", "c.txt", "d.txt", "e.log", "F.LOG", "g.md", "Board/h.txt")


@pytest.fixture
def source(tmp_path):
    return write_tree(tmp_path / "docs", {name: f"text of {name}" for name in NAMES})


def find_absent_names(corpus):
    return set(NAMES) - {path.removeprefix("/docs/") for path in read_texts(corpus)}


def test_a_second_exclude_adds_to_the_first_and_ignores_case(corpus, source):
    run_ingest(corpus, source, exclude=["board"], vectors=False)
    run_ingest(corpus, source, exclude=["*.log"], vectors=False)
    report = run_ingest(corpus, None, vectors=False)
    assert find_absent_names(corpus) == {"Board/h.txt", "e.log", "F.LOG"}
    assert "/docs excludes 'board', '*.log'." in report.render()


def test_a_second_include_adds_to_the_first(corpus, source):
    run_ingest(corpus, source, include=["*.txt"], vectors=False)
    run_ingest(corpus, source, include="*.log", vectors=False)
    assert find_absent_names(corpus) == {"g.md"}


def test_globs_are_removed_or_replaced_only_on_request(corpus, source):
    run_ingest(corpus, source, exclude=["board", "*.md"], vectors=False)
    preview = run_cli("ingest", source, "--corpus", corpus.store.uri, "--remove-exclude", "*.md", "--dry-run")
    assert "1 added" in preview.stdout and "excludes 'board'." in preview.stdout, preview.stderr
    run_ingest(corpus, source, remove_exclude=["*.md"], vectors=False)
    assert find_absent_names(corpus) == {"Board/h.txt"}
    run_ingest(corpus, source, exclude=["", "a.txt"], vectors=False)
    assert find_absent_names(corpus) == {"a.txt"}


def test_removing_an_unknown_glob_or_the_last_include_is_rejected(corpus, source):
    run_ingest(corpus, source, include=["*.txt"], exclude=["board"], vectors=False)
    with pytest.raises(BadRequestError, match="remembered globs are: 'board'"):
        run_ingest(corpus, source, remove_exclude=["bored"])
    with pytest.raises(BadRequestError, match="pass --include ''"):
        run_ingest(corpus, source, remove_include=["*.txt"])


@pytest.mark.parametrize("is_planned", [False, True])
def test_a_running_refresh_keeps_an_exclude_that_another_writer_added(corpus, source, is_planned):
    run_ingest(corpus, source, vectors=False)
    write_tree(source, {"Board/h.txt": "edited"})
    refresh = IngestPipeline(corpus.settings, IngestRequest(vectors=False))
    if is_planned:
        assert refresh.needs_executor()
    run_ingest(corpus, source, exclude=["Board"], vectors=False)
    refresh.run_stages(LocalExecutor())
    assert find_absent_names(corpus) == {"Board/h.txt"}


def test_exclude_matches_absolute_paths_literal_brackets_and_decomposed_accents(corpus, tmp_path):
    excluded_names = ["hr/a.txt", "x/[old] drafts/a.txt", "{1}/a.txt", "Re\u0301sume\u0301s/a.txt"]
    source = write_tree(tmp_path / "docs", {name: name for name in [*excluded_names, "x/hr/a.txt"]})
    run_ingest(corpus, source, exclude=[f"{source}/hr", "[old] drafts", "{1}", "R\xe9sum\xe9s"], vectors=False)
    assert list(read_texts(corpus)) == ["/docs/x/hr/a.txt"]
