import io
from datetime import date, datetime

import openpyxl
import polars as pl
import pytest

from corpuscle.schemas.errors import BadRequestError
from corpuscle.tabular.reader import read_sheet
from tests.support.files import make_zip

IDS = ["007", "8"]
QUESTIONS = ["Who pays the café’s rent, and when?", "What is “Fee”; is it €5?"]
CLEAN = f'id,question\n007,"{QUESTIONS[0]}"\n8,{QUESTIONS[1]}\n'
SEMICOLONS = f'id;QUESTION\n007;{QUESTIONS[0]}\n8;"{QUESTIONS[1]}"\n'


def build_workbook(*sheets):
    book = openpyxl.Workbook()
    buffer = io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()


def build_parquet():
    pl.DataFrame({"id": IDS, "question": QUESTIONS}).write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


SHEET_VARIANTS = {
    "clean.csv": CLEAN.encode(),
    "bom.CSV": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows.csv": SEMICOLONS.encode("cp1252"),
    "unicode.txt": f"id\t Question \n007\t{QUESTIONS[0]}\n8\t{QUESTIONS[1]}".encode("utf-16"),
    "title.csv": f"Questions\nFor review, March\n\n{SEMICOLONS};\n\n".encode(),
    "fenced.csv": f"```csv\n{CLEAN}```\n".encode(),
    "sep.csv": f"sep=;\n{SEMICOLONS}".encode(),
    "book.xlsx": build_workbook(
        [["Notes"]],
        [["Questions"], [], [None, "id", "Question"], *([None, *row] for row in zip(IDS, QUESTIONS, strict=True)), []],
    ),
    "lines.jsonl": pl.DataFrame({"id": IDS, "Question": QUESTIONS}).write_ndjson().encode("utf-8-sig") + b"\n",
    "table.parquet": build_parquet(),
}


@pytest.mark.parametrize("name", SHEET_VARIANTS)
def test_read_sheet_returns_same_table_for_every_format(name):
    sheet = read_sheet(SHEET_VARIANTS[name], name)
    assert (sheet.table.width, sheet.table["id"].to_list(), sheet.get_texts("question")) == (2, IDS, QUESTIONS)


def test_single_column_csv_preserves_commas():
    assert read_sheet(b'Question\nWho, and when?\n"Why, then?"\n', "q.csv").get_texts("question") == [
        "Who, and when?",
        "Why, then?",
    ]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("q.csv", b"id,text\n1,Who?", "no column named question"),
        ("q.csv", b"", "no column named question"),
        ("q.csv", b"id,question\n", "0 questions"),
        ("q.csv", b"id,question\n1,Who, and when?", "line 2 has 3 cells"),
        ("q.csv", b'id,question\n1,"Who?\n2,Why?\n', "never closed"),
        ("q.csv", b"question,Question\na,b", "both name the question"),
        ("q.jsonl", b'{"question": "a"}\n[1]', "line 2"),
        ("q.xlsx", b"not a workbook", "cannot read"),
        ("q.xlsx", build_workbook([["question"], ["a"]], [["question"], ["b"]]), "keep one"),
        ("q.xlsx", make_zip({"[Content_Types].xml": "<Types"}), "cannot read"),
        ("q.docx", b"", "expected a .csv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_sheet_error_names_the_cause(name, data, cause):
    with pytest.raises(BadRequestError, match=cause):
        read_sheet(data, name)


def test_xlsx_cells_keep_their_types():
    rows = [
        ["question", "id", "due"],
        ["Who?", 1, date(2024, 3, 1)],
        ["#N/A", 2, datetime.fromisoformat("2024-03-02T10:30")],
    ]
    table = read_sheet(build_workbook(rows), "q.xlsx").table
    assert table.dtypes == [pl.String, pl.Int64, pl.Datetime]
    assert table["question"].to_list() == ["Who?", "#N/A"]
