from datetime import UTC, datetime

import pytest

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.decoding import decode_input_file
from corpuscle.parsing.passwords import read_passwords
from corpuscle.parsing.registry import parse_file
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.settings import Settings
from tests.support.files import extract_text

TEXT_BY_SUFFIX = {
    "txt": "Café Müller pays €5 to AT&T.\nSee user_id “seven”.\n",
    "csv": 'Name,Note\nCafé Müller,"€5, “net”"\nAT&T,"two\nlines"\n',
    "html": "<html><body>\n<p>Café Müller pays €5\nto AT&amp;T “net”.</p>\n</body></html>",
}
ENCODINGS_AND_NEWLINES = [
    (e, n) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252") for n in ("\n", "\r\n")
]


@pytest.mark.parametrize("suffix", TEXT_BY_SUFFIX)
def test_text_is_independent_of_encoding_and_newlines(suffix):
    expected = extract_text(TEXT_BY_SUFFIX[suffix].encode(), f"a.{suffix}")
    assert "Café Müller" in expected
    assert "AT&T" in expected
    for encoding, newline in ENCODINGS_AND_NEWLINES:
        assert (
            extract_text(TEXT_BY_SUFFIX[suffix].replace("\n", newline).encode(encoding), f"A.{suffix.upper()}")
            == expected
        )


@pytest.mark.parametrize(
    "text",
    ['a,b\n"1,5",x|y\n', "a;b\n1,5;x|y\n", "a\tb\n1,5\tx|y\n", "sep=;\na;b\n1,5;x|y", "\n;a ;b;\n;;;\n;1,5; x|y;\n"],
)
def test_table_is_independent_of_delimiter(text):
    assert extract_text(text.encode(), "a.csv") == "| a | b |\n| --- | --- |\n| 1,5 | x\\|y |"


def test_code_page_from_markup_or_settings_is_used():
    text = "Договор аренды"
    assert extract_text(f'<meta charset="windows-1251"><p>{text}'.encode("cp1251"), "a.html") == f"{text}\n"
    assert extract_text(text.encode("cp1251"), "a.txt", ParseContext(Settings(code_page="cp1251"))) == text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Najemca zapłaci czynsz do piątego dnia każdego miesiąca."),
        ("cp1251", "Арендатор платит аренду ежемесячно."),
        ("koi8-r", "Арендатор платит аренду ежемесячно."),
        ("cp1253", "Ο μισθωτής καταβάλλει το μίσθωμα κάθε μήνα."),
        ("cp1254", "Kiracı kirayı her ayın beşinci gününe kadar öder."),
        ("cp1256", "يدفع المستأجر الإيجار كل شهر"),
    ],
)
def test_undeclared_code_page_is_detected(encoding, text):
    parsed = parse_file(text.encode(encoding), "a.txt")
    assert (parsed.status, parsed.pages) == ("ok", [text])
    assert text in extract_text(b"From: a@example.org\nTo: b@example.org\n\n" + text.encode(encoding), "a.eml")


@pytest.mark.parametrize("cell", ["£51.00", "€51.00", "25°", "Jiménez", "Nuñez", "Zoë Brontë"])
def test_numeric_csv_with_one_non_ascii_character_is_decoded_as_cp1252(cell):
    text = "Date,Ref,Note\n" + "".join(f"2024-03-{day:02},INV-{day * 977},{cell}\n" for day in range(1, 21))
    assert decode_input_file(text.encode("cp1252")) == text
    assert ((parsed := parse_file(text.encode("cp1252"), "a.txt")).status, parsed.pages) == ("ok", [text])


def test_undetected_encoding_is_reported():
    data = "Łódź,Wałęsa".encode("cp1250")
    assert (parsed := parse_file(data, "a.txt")).status == "partial"
    assert "set code_page" in parsed.reason
    assert parse_file(data, "a.txt", ParseContext(Settings(code_page="cp1250"))).status == "ok"
    with pytest.raises(BadRequestError, match="save it as UTF-8"):
        decode_input_file(data)


@pytest.mark.parametrize("stray", [b"\x92", b"\xff", b"\x81"])
@pytest.mark.parametrize(
    "text",
    [
        "The tenant, José Müller, shall pay the “net” rent on the first day of the month.\n" * 9,
        "Il a été très déçu à Noël.\n" * 9,
        "Арендатор платит аренду.\n" * 9,
    ],
    ids=["English", "French", "Russian"],
)
def test_invalid_byte_in_utf_8_is_harmless_or_reported(text, stray):
    parsed = parse_file(text.encode() + stray + b" end", "a.txt")
    assert parsed.join_pages()[0].startswith(text) or (parsed.status == "partial" and "UTF-8" in parsed.reason)


def test_typographic_characters_are_normalized():
    assert (
        extract_text("\ufb01nal\xa0o\ufb03ce, non\u2011compete, 5\u202f%".encode(), "a.txt")
        == "final office, non-compete, 5 %"
    )
    assert extract_text((expected := "“IRMÃ”, “MAÇÃ”, Ø½ in, 10 m²").encode(), "a.txt") == expected


def test_html_attribute_text_is_extracted():
    page = '<h1><img src=a.png alt="Acme"></h1><p><img src=b.png alt="Org chart"><img src=c.gif></p>'
    page += '<p>Tenant <input value="Ann Lee"><input type=checkbox checked><input type=password value=secret></p>'
    assert extract_text(page.encode(), "a.html").split() == ["#", "Acme", "Org", "chart", "Tenant", "Ann", "Lee", "[x]"]
    assert extract_text(b'<p><input value="caf&eacute; checked here">', "a.html").strip() == "café checked here"


def test_html_text_is_retained_and_scripts_are_dropped():
    page = "<title>Plan</title><nav>Menu</nav><p>change <b>of</b> control</p><script>evil()</script><h1>Top</h1>"
    parsed = parse_file(f"{page}<form>Sign</form><p hidden>Aside <a href='b.html'>link</a></p>".encode(), "a.html")
    assert parsed.title == "Plan"
    assert parsed.pages[0].split("\n\n") == ["Menu", "change of control", "# Top", "Sign", "Aside [link](b.html)\n"]


@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        (
            "a.json",
            r'{"a": "AT\u0026T caf\u00e9 \ud83d\ude00 a\/b \\u0041 \n"}',
            r'{"a": "AT&T café 😀 a/b \\u0041 \n"}',
        ),
        ("a.xml", '<a b="caf&#233;">AT&amp;T</a>', '<a b="café">AT&T</a>'),
        ("a.log", "\x1b[1;31mERROR\x1b[0m: full", "ERROR: full"),
        ("a.py", "def f(user_id):\n    return a &amp; b\n", None),
        ("memo.txt", "From: Ann\nTo: Bo\nRe: rent\n\nIt is due.", None),
    ],
)
def test_escapes_are_expanded_according_to_format(name, source, expected):
    assert extract_text(source.encode(), name) == (expected or source)


def test_front_matter_sets_metadata_and_invalid_yaml_is_ignored():
    parsed = parse_file(b"---\ntitle: Plan\nauthors: [Ann, Bo]\ndate: 2024-03-04\ndraft: no\n---\nGo", "a.md")
    assert (parsed.title, parsed.author, parsed.created) == ("Plan", "Ann, Bo", datetime(2024, 3, 4, tzinfo=UTC))
    assert parsed.metadata["draft"] == "no"
    assert parse_file(b"---\n: [\n---\nGo", "a.md").status == "ok"


@pytest.mark.parametrize(("encoding", "newline"), ENCODINGS_AND_NEWLINES)
def test_password_list_is_independent_of_encoding_and_newlines(tmp_path, encoding, newline):
    (file := tmp_path / "list").write_bytes(newline.join(["Schlüssel", "", "#2 ", ""]).encode(encoding))
    assert read_passwords(file) == ("Schlüssel", "#2", "#2 ")


def test_missing_password_file_error_omits_its_path(tmp_path):
    with pytest.raises(BadRequestError, match="one password per line") as error_info:
        read_passwords(tmp_path / "hunter2")
    assert "hunter2" not in str(error_info.value)
