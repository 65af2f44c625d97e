import io
from datetime import UTC, datetime

import openpyxl
import polars as pl
import pytest

from corpuscle.schemas.errors import BadRequestError
from corpuscle.tabular.writer import encode_sheet

TEXTS = ["=1+1", "{=A1}", " @SUM(A1)", "-2+3", "-5.5", "https://example.org", "007", "Café"]
TABLE = pl.DataFrame({"=text": TEXTS}).with_columns(pages=pl.lit([1, 2]), at=datetime(2024, 1, 2, tzinfo=UTC), n=-3)


def test_xlsx_stores_formulas_and_links_as_text():
    sheet = openpyxl.load_workbook(io.BytesIO(encode_sheet(TABLE, "out.XLSX"))).active
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in sheet["A"]] == [
        (text, "s", None) for text in ["=text", *TEXTS]
    ]
    assert [cell.value for cell in sheet[2]][1:] == ["[1, 2]", datetime(2024, 1, 2), -3]


def test_csv_escapes_formulas():
    table = pl.read_csv(encode_sheet(TABLE, "out.csv"))
    assert table["'=text"].to_list() == ["'=1+1", "{=A1}", "' @SUM(A1)", "'-2+3", *TEXTS[4:]]
    assert table["n"][0] == -3


@pytest.mark.parametrize(("name", "read"), [("a.jsonl", pl.read_ndjson), ("a.parquet", pl.read_parquet)])
def test_jsonl_and_parquet_preserve_values(name, read):
    assert read(encode_sheet(TABLE, name)).select("=text", "pages").rows() == [(text, [1, 2]) for text in TEXTS]


def test_unknown_suffix_is_rejected():
    with pytest.raises(BadRequestError, match=r"\.xlsx"):
        encode_sheet(TABLE, "out.pdf")
