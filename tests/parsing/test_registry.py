import gzip
import pkgutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpuscle.parsing import registry
from corpuscle.parsing.registry import extract_members, parse_file
from corpuscle.schemas.errors import NotFoundError
from tests.support.files import make_docx, make_mail, make_mbox, make_pdf, make_workbook, make_zip, parse_recursively

SAMPLES = {
    "pdf": make_pdf("Some words"),
    "xlsx": make_workbook(One=[["a", 1]]),
    "eml": make_mail("Hello", {"a.txt": b"words"}),
    "mbox": make_mbox(make_mail("one"), make_mail("two")),
    "zip": make_zip({"a.txt": "words", "b/c.csv": "a,b\n1,2"}),
    "gz": gzip.compress(b"words", mtime=0),
    "rtf": rb"{\rtf1 Some words}",
    "html": b"<!DOCTYPE html><p>Some words",
}


@pytest.mark.parametrize("format", SAMPLES)
@pytest.mark.parametrize("name", ["no-extension", "wrong.DOC"])
def test_format_is_detected_from_content(format, name):
    parsed = parse_file(SAMPLES[format], name)
    assert (parsed.format, parsed.status) == (format, "ok")


@pytest.mark.parametrize(
    ("name", "data", "status"),
    [
        ("a.pdf", make_pdf("words")[:300], "corrupt"),
        ("a.pdf", make_pdf("words", encrypt="secret"), "encrypted"),
        ("a.pdf", make_pdf(""), "empty"),
        ("a.pdf", bytes(range(256)) * 4, "corrupt"),
        ("a.docx", b"PK\x03\x04 cut short", "corrupt"),
        ("a.png", b"\x89PNG cut short", "corrupt"),
        ("a.txt", b"", "empty"),
        ("a.txt", b" \n", "empty"),
        ("a.zip", make_zip({}), "empty"),
        ("a.rar", b"Rar!\x1a\x07\x00", "unsupported"),
        ("a.bin", bytes(range(256)) * 4, "unsupported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_has_status_and_reason(name, data, status):
    parsed = parse_recursively(data, name)[name]
    assert parsed.status == status
    assert parsed.reason


@given(st.sampled_from(sorted(SAMPLES)), st.floats(0, 1), st.binary(max_size=8), st.booleans())
def test_corrupt_input_never_raises_and_has_reason_unless_ok(format, relative_offset, noise, is_truncated):
    data = SAMPLES[format]
    offset = int(relative_offset * len(data))
    for part in parse_recursively(
        data[:offset] + noise + (b"" if is_truncated else data[offset + len(noise) :]), f"a.{format}"
    ).values():
        assert (part.status == "ok") == (part.reason is None)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@given(
    st.lists(
        st.lists(st.sampled_from(["a", "a.zip", "a (2)", "..", ".", "", "\\b"]), min_size=1, max_size=3), max_size=8
    )
)
def test_member_paths_are_normalized_and_unique(names):
    files = [("/".join(name), str(number)) for number, name in enumerate(names) if name[-1]]
    members = list(parse_file(make_zip(files), "a.zip").members)
    assert [member.data.decode() for member in members] == [text for _, text in files]
    paths = [member.name for member in members]
    assert len(set(paths)) == len(paths)
    assert not {"", ".", ".."} & {part for path in paths for part in path.split("/")}
    assert not [path for path in paths for other in paths if other.startswith(f"{path}/")]


def test_nested_attachment_is_parsed_and_extracted():
    terms = make_docx("The price is nine million.")
    outer = make_mail("See below.", {"fwd.eml": make_mail("Draft attached.", {"terms.docx": terms})})
    parsed_files = parse_recursively(outer, "a.eml")
    assert list(parsed_files) == ["a.eml", "a.eml/fwd.eml", "a.eml/fwd.eml/terms.docx"]
    assert ["nine million" in part.pages[0] for part in parsed_files.values()] == [False, False, True]
    archive = make_zip({"in/a.eml": outer})
    path = "/b.zip/in/a.eml/fwd.eml/terms.docx"
    assert extract_members(archive, "/b.zip", [path, "/b.zip/in/a.eml"]) == {path: terms, "/b.zip/in/a.eml": outer}
    with pytest.raises(NotFoundError, match="absent"):
        extract_members(archive, "/b.zip", ["/b.zip/absent"])


def test_every_registered_parser_resolves_to_a_function():
    for name in (*registry._PARSERS, *registry._PAGE_READERS.values()):
        assert callable(pkgutil.resolve_name(name)), name
