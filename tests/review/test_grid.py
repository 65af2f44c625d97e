"""Which files `--each` matches, and the typed columns of `--wide`."""

import re
from datetime import date

import duckdb
import polars as pl
import pytest

from corpuscle.utils.globs import translate_glob
from tests.support.chat import make_action_reply, make_answer_reply, make_read_call
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.reviews import RuleModel, answer_rent_question, run_batch

VALUES = {"Rent?": {"value": 100.5, "unit": "USD"}, "Start?": {"value": "2024-03-01"}, "Signed?": {"value": "yes"}}
SENTENCE = "Yes, it was signed on 1 March 2024 at $100.50."


def answer_from_lease(messages, schema):
    if "value" in schema.get("properties", {}):
        return VALUES[re.search(r"Question: (\S+)", messages[1]["content"])[1]]
    if "Soup" in messages[1]["content"]:
        return {"not_found": "Not stated."}
    return make_action_reply(make_read_call("d1")) if len(messages) == 2 else make_answer_reply(SENTENCE, SENTENCE)


@pytest.fixture
def write_grid(view_of, corpus, tmp_path):
    view_of({"lease.txt": SENTENCE, "menu.txt": "Soup on Fridays."})
    sheet = "question,type\nRent?,number\nStart?,date\nSigned?,yes/no\nSummary?,text"
    questions = write_tree(tmp_path, {"q.csv": sheet}) / "q.csv"

    def write_grid_file(suffix, each="*.txt"):
        output = tmp_path / f"grid.{suffix}"
        run_batch(corpus, RuleModel(answer_from_lease), questions, each=each, wide=True, out=str(output))
        return output

    return write_grid_file


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_wide_columns_are_typed_and_null_without_an_answer(write_grid, suffix):
    rows = duckdb.sql(
        f"""SELECT "Rent?", "Rent? [unit]", "Start?", "Signed?", "Summary?", "Start? [status]", "Start? [note]"
        FROM '{write_grid(suffix)}' ORDER BY path"""
    ).fetchall()
    assert rows == [
        (100.5, "USD", date(2024, 3, 1), True, SENTENCE, "answered", None),
        (None, None, None, None, None, "not_found", "Not stated."),
    ]


def test_wide_workbook_cells_are_typed(write_grid):
    import openpyxl

    headers, *rows = openpyxl.load_workbook(write_grid("xlsx")).active.values
    lease, menu = (dict(zip(headers, row, strict=True)) for row in rows)
    assert (lease["Rent?"], lease["Start?"].date(), lease["Signed?"]) == (100.5, date(2024, 3, 1), True)
    assert [menu[name] for name in VALUES] == [None] * 3


def test_a_wide_column_keeps_its_type_when_no_file_has_an_answer(write_grid):
    schema = pl.read_parquet_schema(write_grid("parquet", each="menu.txt"))
    assert [schema[name] for name in VALUES] == [pl.Float64, pl.Date, pl.Boolean]


@pytest.mark.parametrize("pattern", ["*.txt", "*.TXT", "lease*", "/docs/**/*.{txt,md}"])
def test_each_matches_in_any_case(view_of, corpus, tmp_path, pattern):
    names = ["LEASE-1.TXT", "Lease-2.Txt", "lease-3.txt"]
    view_of({**dict.fromkeys(names, "The rent is $100."), "other.csv": "a,b"})
    questions = write_tree(tmp_path, {"q.csv": "question\nRent?"}) / "q.csv"
    report = run_batch(corpus, RuleModel(answer_rent_question), questions, each=pattern)
    assert [row["path"] for row in report.items] == [f"/docs/{name}" for name in names]


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("*.pdf", "A.PDF", True),
        ("*.PDF", "a.pdf", True),
        ("*.tar.gz", "a.TAR.GZ", True),
        ("*.{pdf,doc[xm]}", "a.DOCX", True),
        ("{a.pdf,b.md}", "b.MD", True),
        ("{a.pdf,b.md}", "B.md", False),
        ("{a.pdf,x/b.md}", "a.PDF", True),
        ("a*.pdf", "A.pdf", False),
        ("v1.final/*", "v1.FINAL/a", False),
    ],
)
def test_a_glob_ignores_case_only_in_the_extension(pattern, path, expected):
    regex = f"^{translate_glob(pattern)}$"
    assert pl.Series([path]).str.contains(regex).item() == bool(re.search(regex, path)) == expected


def test_every_glob_option_matches_an_uppercase_extension(corpus, tmp_path):
    source = write_tree(tmp_path / "docs", {"a.TXT": "Rent.", "b.txt": "Rent.", "c.MD": "Rent.", "d.csv": "Rent."})
    run_ingest(corpus, source, vectors=False, include=["*.txt", "*.md"], exclude=["*.md"])
    view = corpus.view()
    for listing in (view.ls("/docs"), view.glob("*.txt"), view.glob("/docs/?.txt"), view.grep("Rent", glob="*.txt")):
        assert [item.path for item in listing.items] == ["/docs/a.TXT", "/docs/b.txt"]
    assert view.glob("/docs/a.txt").total == 1
