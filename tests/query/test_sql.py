from pathlib import Path

import pytest

from corpuscle.query.tools import sql
from corpuscle.schemas.errors import BadRequestError


@pytest.fixture
def view(view_of):
    return view_of({"a/x.txt": "één", "a/copy.TXT": "één", "b/y.md": "two"})


def test_tables_join_and_can_be_scanned_twice(view):
    query = """select a.path, c.text, f.extension from documents a join documents b using (content_id)
               join chunks c on c.path = a.path join files f on f.path = a.path where a.path < b.path"""
    assert view.sql(query).items == [{"path": "/docs/a/copy.TXT", "text": "één", "extension": "txt"}]


def test_folder_argument_limits_every_table(view):
    for table in ("files", "documents", "chunks"):
        assert view.sql(f"select path from {table}", folder="/docs/b").items == [{"path": "/docs/b/y.md"}]


def test_results_are_paginated_with_an_exact_total(view):
    rows = view.sql("select range as n from range(5000)", limit=3, cursor="2047")
    assert ([row["n"] for row in rows.items], rows.total, rows.next) == ([2047, 2048, 2049], 5000, "2050")


def test_columns_with_duplicate_names_are_both_returned(view):
    assert list(view.sql("select 1 as a, 2 as a").items[0].values()) == [1, 2]


@pytest.mark.parametrize(
    "query",
    [
        "select * from read_text('{file}')",
        "copy files to '{file}'",
        "set enable_external_access = true",
        "select 1; select 2",
        "nonsense",
    ],
)
def test_statements_other_than_one_select_over_the_corpus_are_rejected(view, tmp_path, query):
    (file := tmp_path / "private.csv").write_text("private")
    with pytest.raises(BadRequestError):
        view.sql(query.format(file=file))
    assert file.read_text() == "private"


def test_slow_query_is_interrupted_at_the_timeout(view, monkeypatch):
    monkeypatch.setattr(sql, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(BadRequestError, match="ran past"):
        view.sql("select sum(a.range * b.range) from range(10000000) a, range(10000000) b")


def test_out_of_range_date_is_rejected(view):
    with pytest.raises(BadRequestError, match="VARCHAR"):
        view.sql("select 'infinity'::date")


def test_duckdb_settings_do_not_reveal_the_home_directory(view):
    assert str(Path.home()) not in str(view.sql("select value from duckdb_settings()", all=True).items)
