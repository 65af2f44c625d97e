import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpuscle.parsing.mentions import add_mentions


def build_mentions_frame(*texts):
    return add_mentions(pl.DataFrame({"markdown": texts}, {"markdown": pl.String}))


def extract_mentions(text):
    return [
        (mention["kind"], mention["target"])
        for mention in build_mentions_frame(text).row(0, named=True)["mentions"] or []
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[a](b.md#x "title") and [c](<d e.md>)', [("link", "b.md#x"), ("link", "d e.md")]),
        ("[![badge](c.png)](d.md) ![plan](e.png)", [("link", "d.md"), ("image", "e.png")]),
        ('[[Some Page|alias]] <a href="x/y.html">y</a>', [("wiki", "Some Page"), ("link", "x/y.html")]),
        ("[text][id]\n\n[id]: ../z.md", [("link", "../z.md")]),
        ("[a](https://example.org/a.pdf) [b](#top) [c](mailto:c@example.org) https://example.org/d.pdf", []),
        ("```\n[a](b.md)\n```\nand `[c](d.md)`", []),
        ('in "Q3 report.xlsx" or terms_v2.docx.', [("file", "Q3 report.xlsx"), ("file", "terms_v2.docx")]),
        ("per Exhibits A, B and C", [("label", "Exhibit A"), ("label", "Exhibit B"), ("label", "Exhibit C")]),
        ("in Schedule 2.1(a) and Appendix IV.", [("label", "Schedule 2.1"), ("label", "Appendix IV")]),
        ("Under the Escrow\nAgreement, and again the Escrow Agreement", [("name", "Escrow Agreement")]),
        ("Annex 2 to the Loan Agreement", [("label", "Annex 2 of Loan Agreement"), ("name", "Loan Agreement")]),
        ("see the Board Approval\n\n## Letter\n\n", [("name", "Board Approval Letter")]),
        ("`a` [b](c.md) `d.csv`", [("link", "c.md"), ("file", "d.csv")]),
        ("This Lease Agreement is made", []),
        ("pay INV-2024-0042 and Invoice No. 12345", [("number", "INV-2024-0042"), ("number", "12345")]),
        ("## EXHIBIT A - Prices\n\nTen.", [("part", "EXHIBIT A"), ("label", "Exhibit A")]),
        ("Exhibit A - Prices\nExhibit B - Plans\n\nSigned.", [("label", "Exhibit A"), ("label", "Exhibit B")]),
    ],
)
def test_mention_kinds_and_targets_are_extracted(text, expected):
    assert sorted(extract_mentions(text)) == sorted(expected)


@pytest.mark.parametrize(
    ("text", "heading"),
    [
        ('---\nauthor: x\ntitle: "Travel"\n---\n# Other', "Travel"),
        ("---\nauthor: x\n---\n\n# **Travel** [policy](a.md)\n", "Travel policy"),
        ("\nLEASE\n\nThe tenant pays.", "LEASE"),
        ("The tenant pays.", None),
        ("", None),
    ],
)
def test_heading_is_extracted(text, heading):
    assert build_mentions_frame(text)["heading"].to_list() == [heading]


PIECES = ["[a](b.md)", "[[", "]]", "(", "Exhibit B", "the Lease Agreement", "\n", " ", "```", "é", "a.pdf", "#"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), max_size=3))
def test_mentions_are_independent_of_batch(texts):
    assert build_mentions_frame(*texts).rows() == [build_mentions_frame(text).row(0) for text in texts]


def test_overlong_token_is_ignored():
    assert extract_mentions("AB123/" * 20_000 + " is in Exhibit B.") == [("label", "Exhibit B")]
