from datetime import date

import pytest

from corpuscle.discovery.tools.exceptions import list_exceptions
from corpuscle.schemas.errors import BadRequestError
from tests.support.files import make_mail, make_pdf, make_workbook, make_zip

SALES = [["Sales by region"], [], ["Region", "Amount", "Zip", "Day", "region"]]
SALES += [["North | East", 1, "007", date(2024, 1, 2), "a\nb"], ["Joe's", 2.5, "120", date(2024, 3, 4), None]]


def test_sheets_and_csv_files_are_typed_tables(view_of):
    view = view_of(
        {"Joe's.xlsx": make_workbook(Sales=SALES), "heads.CSV": "Region;Head\r\nJoe's;Zoë\r\n".encode("cp1252")}
    )
    assert view.sql("""select * from "/docs/Joe's.xlsx/Sales" limit 1""").items == [
        {"Region": "North | East", "Amount": 1.0, "Zip": "007", "Day": "2024-01-02", "region_5": "a\nb"}
    ]
    join_query = "select Head, Amount * 2 as twice from '/docs/Joe''s.xlsx/Sales' join '/docs/heads.CSV' using (Region)"
    assert view.sql(join_query).items == [{"Head": "Zoë", "twice": 5.0}]
    with pytest.raises(BadRequestError, match="lists its sheets"):
        view.sql("from '/docs/Joe''s.xlsx'")
    with pytest.raises(BadRequestError, match="in scope"):
        view.sql("from '/docs/heads.CSV'", folder="/docs/Joe's.xlsx")


def test_mail_headers_and_front_matter_are_columns(view_of):
    view = view_of(
        {"a.eml": make_mail("Hi", Bcc="c@example.org"), "b.md": "---\ntitle: Plan\nto: [x, y]\nlevel: 1.10\n---\nGo"}
    )
    assert view.sql("select title, sender, bcc, metadata->>'level' as level from documents order by path").items == [
        {"title": "Terms", "sender": "a@example.org", "bcc": "c@example.org", "level": None},
        {"title": "Plan", "sender": None, "bcc": None, "level": "1.10"},
    ]


def test_exceptions_lists_every_failed_file_with_consistent_totals(view_of):
    view = view_of(
        {"a.txt": "fine", "b/cut.pdf": make_pdf("x")[:300], "c.zip": make_zip({"in.pdf": make_pdf("x", encrypt="pw")})}
    )
    result = list_exceptions(view)
    assert [(file.path, file.status, file.parent) for file in result.items] == [
        ("/docs/b/cut.pdf", "corrupt", None),
        ("/docs/c.zip/in.pdf", "encrypted", "/docs/c.zip"),
    ]
    assert (result.files, result.statuses) == (4, {"ok": 2, "corrupt": 1, "encrypted": 1})
    assert "/docs/c.zip\n  encrypted: needs a password\n    in.pdf" in result.render()
    assert [file.status for file in list_exceptions(view, reason="Password").items] == ["encrypted"]
