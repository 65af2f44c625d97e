import os
from datetime import UTC, date, datetime

import polars as pl
import pytest
from typer.testing import CliRunner

from corpuscle import Corpus
from corpuscle.cli.main import app
from corpuscle.schemas.errors import BadRequestError
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.processes import run_cli_json

PATTERN = "{client}/{year}/{quarter}/**"
MEMO = "Acme/2023/q4/memo.txt"
SCAN = "Acme/2024/q1/deep/scan.MD"
NOTE = "Bolt/2024/q2/note.txt"
COPY = "copy.txt"
MAIL = "Bolt/2022/q1/mail.eml"
MAIL_TEXT = "From: Dana <dana@example.com>\nSubject: Lease\nDate: Tue, 1 Mar 2022 10:00:00 +0000\n\nThe rent is due.\n"


@pytest.fixture(scope="module")
def view(isolated, tmp_path_factory):
    root = tmp_path_factory.mktemp("filters")
    files = {MEMO: "rent", SCAN: "rent " * 500, NOTE: "rent is low", COPY: "rent", MAIL: MAIL_TEXT}
    docs = write_tree(root / "docs", files)
    for name, iso_time in {
        MEMO: "2023-12-31T23:59",
        SCAN: "2024-01-01",
        NOTE: "2024-06-30T12:00",
        COPY: "2025-01-01",
    }.items():
        timestamp = datetime.fromisoformat(iso_time).replace(tzinfo=UTC).timestamp()
        os.utime(docs / name, (timestamp, timestamp))
    corpus = Corpus(root / "corpus", path_patterns=[PATTERN])
    run_ingest(corpus, docs, vectors=False)
    return corpus.view()


def list_paths(listing):
    return {item.path.removeprefix("/docs/") for item in listing.items}


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"type": ".md"}, {SCAN}),
        ({"type": "MD, eml"}, {SCAN, MAIL}),
        ({"glob": ["*.txt", "!Bolt"]}, {MEMO, COPY}),
        ({"glob": "/docs/*/2024/**", "folder": "/docs/Bolt"}, {NOTE}),
        ({"since": 2024, "until": "2024-06"}, {SCAN, NOTE}),
        ({"since": "2023", "until": date(2023, 12, 31)}, {MEMO}),
        ({"until": "2022"}, {MAIL}),  # the Date header, not the file's modification time
        ({"min_size": "2k"}, {SCAN}),
        ({"min_size": 5, "max_size": "11 B"}, {NOTE}),
        ({"where": "client=acme"}, {MEMO, SCAN}),
        ({"where": ["year >= 2024", "quarter=q1", "quarter='q4'"]}, {SCAN}),
        ({"where": "client!=Acme"}, {NOTE, MAIL, COPY}),
        ({"where": "firm=Bolt", "path_pattern": "/docs/{firm}"}, {NOTE, MAIL}),
        ({"where": "From~DANA@"}, {MAIL}),
        ({"where": "modified=2024-06-30"}, {NOTE}),
    ],
)
def test_glob_grep_and_search_return_only_files_that_pass_filters(view, filters, expected):
    assert list_paths(view.glob("*", **filters)) == list_paths(view.grep("rent", **filters)) == expected
    hits = view.search("rent", mode="keyword", **filters).items
    assert {path.removeprefix("/docs/") for hit in hits for path in (hit.path, *hit.copies)} >= expected - {COPY}
    assert list_paths(view.search("rent", mode="keyword", top=1, **filters)) <= expected


@pytest.mark.parametrize(
    ("filters", "expected_message"),
    [
        ({"where": "client=Acmee"}, "matches client=Acmee; near values: Acme"),
        ({"type": "pdf"}, "some values: txt, eml, md"),
        ({"type": "md", "where": "client=Bolt"}, "that passes the other filters"),
        ({"since": "2031"}, "date runs from 2022-03-01 to 2025-01-01"),
    ],
)
def test_filter_without_matches_suggests_values(view, filters, expected_message):
    for listing in (view.grep("rent", **filters), view.search("rent", mode="keyword", **filters)):
        assert listing.total == 0 and expected_message in listing.render()


@pytest.mark.parametrize(
    ("filters", "expected_message"),
    [
        ({"where": "clint=Acme"}, "did you mean client"),
        ({"where": "Acme"}, "write FIELD=VALUE"),
        ({"since": "03/04/2024"}, "cannot read the date"),
        ({"min_size": "1,5MB"}, "invalid size"),
    ],
)
def test_invalid_filter_raises_with_explanation(view, filters, expected_message):
    with pytest.raises(BadRequestError, match=expected_message):
        view.glob("*", **filters)


def test_cli_accepts_filter_options(view):
    filters = (
        "--path-pattern",
        PATTERN,
        "-w",
        "year=2024",
        "-t",
        "txt",
        "-t",
        "eml",
        "--since",
        "2024",
        "--max-size",
        "1kB",
    )
    assert [hit["path"] for hit in run_cli_json("grep", "rent", *filters, "--corpus", view.uri)["items"]] == [
        f"/docs/{NOTE}"
    ]


@pytest.mark.parametrize(("pattern", "row_count"), [("rent", 5), ("absent", 0)])
def test_cli_out_writes_all_results_to_csv(view, tmp_path, pattern, row_count):
    result = CliRunner().invoke(
        app, ["grep", pattern, "-n", "1", "--out", f"{tmp_path}/hits.csv", "--corpus", view.uri]
    )
    sheet = pl.read_csv(tmp_path / "hits.csv")
    assert (result.exit_code, sheet.height, sheet.columns[0]) == (0, row_count, "path")
