import struct
from datetime import UTC, datetime
from email.message import EmailMessage

import pytest

from corpuscle.parsing.registry import parse_file
from tests.support.files import extract_text, make_compound_file, make_mail, make_mbox, make_word_97, parse_recursively
from tests.support.pst import make_pst


def test_headers_are_in_the_text_and_the_metadata():
    headers = {"Bcc": "Zoë <z@example.org>", "Subject": "Prix révisé " * 9 + "AT&T", "In-Reply-To": "<1@example.org>"}
    parsed = parse_file(make_mail("Body", **headers), "a.eml")
    assert "\nBcc: Zoë <z@example.org>\n" in parsed.pages[0]
    assert parsed.pages[0].endswith("AT&T\n\nBody\n")
    assert {name: parsed.metadata[name.lower()] for name in headers} == headers


@pytest.mark.parametrize(
    ("header", "utc"),
    [
        ("Mon, 14 May 2001 16:39:00 -0700 (PDT)", "2001-05-14 23:39"),
        ("14 May 01 16:39 EST", "2001-05-14 21:39"),
        ("Mon, 14 May 2001 16:39:00 -0000", "2001-05-14 16:39"),
        ("Monday, May 14, 2001 4:39 PM", "2001-05-14 16:39"),
        ("2001-05-04T16:39:00+02:00", "2001-05-04 14:39"),
        ("Mon, 14 May 2001 16:39:00 GMT+2", "2001-05-14 14:39"),
        ("Sat, 30 Nov 0002 00:00:00 -0800", None),
        ("Fri, 31 Dec 9999 23:59:59 -1200", None),
        ("Thu, 31 Feb 2001 10:00:00 +0000", None),
        ("Mon, 14 May 2001 16:39:00 +9999", None),
        ("01/02/2024", None),
        ("May", None),
        ("not a date", None),
    ],
)
def test_nonstandard_date_is_parsed_or_omitted_and_status_is_ok(header, utc):
    parsed = parse_file(f"From: a@example.org\nDate: {header}\n\nBody".encode(), "a.eml")
    assert (parsed.status, parsed.metadata["date"]) == ("ok", header)
    assert parsed.created == (utc and datetime.fromisoformat(utc).replace(tzinfo=UTC))


def test_html_only_text_is_added_without_duplicates():
    message = EmailMessage()
    message["From"] = "a@example.org"
    message.set_content("The rent is due.")
    message.add_alternative("<p>The <b>rent</b> is due.</p><p>Penalty applies.</p>", subtype="html")
    assert extract_text(message.as_bytes(), "a.eml").endswith("\n\nThe rent is due.\n\nPenalty applies.\n")


def test_unknown_charset_and_8_bit_headers_are_decoded():
    text = "From: Müller\nContent-Type: text/plain; charset=x-unknown\n\nCafé Müller pays €5 “net”.\n"
    assert extract_text(text.encode("cp1252"), "a.eml") == "From: Müller\n\nCafé Müller pays €5 “net”.\n"


@pytest.mark.parametrize(
    ("broken", "status"),
    [
        (make_mail("middle", {"a.txt": b"x" * 900})[:-400] + b"\n", "partial"),
        (bytes(range(256)) + b"\n", "unsupported"),
    ],
    ids=["cut", "noise"],
)
def test_corrupt_mbox_message_does_not_affect_adjacent_messages(broken, status):
    parsed_files = parse_recursively(make_mbox(make_mail("first\n>From here on"), broken, make_mail("last")), "a.mbox")
    first, middle, last = (parsed_files[f"a.mbox/000{number}.eml"] for number in (1, 2, 3))
    assert (first.status, middle.status, last.status) == ("ok", status, "ok")
    assert first.pages[0].endswith("first\nFrom here on\n")
    assert last.pages[0].endswith("last\n")


def test_eml_with_envelope_line_is_not_parsed_as_mbox():
    assert extract_text(make_mbox(make_mail("Body")), "a.eml") == extract_text(make_mail("Body"), "a.eml")


def build_mapi_storage(header_bytes, texts, numbers=None, **children):
    table = bytes(header_bytes) + b"".join(struct.pack("<HH4xQ", 3, *pair) for pair in (numbers or {}).items())
    streams = {f"__substg1.0_{tag:04X}001F": text.encode("utf-16-le") for tag, text in texts.items()}
    return {"__properties_version1.0": table, **streams, **children}


def test_msg_bcc_and_embedded_message_are_extracted():
    inner = build_mapi_storage(24, {0x001A: "IPM.Note", 0x0037: "Old", 0x1000: "Inner words"})
    children = {
        "__recip_version1.0_#00000000": build_mapi_storage(8, {0x3001: "Zoë", 0x39FE: "z@example.org"}, {0x0C15: 3}),
        "__attach_version1.0_#00000000": build_mapi_storage(
            8, {0x3001: "Old"}, {0x3705: 5}, **{"__substg1.0_3701000D": inner}
        ),
    }
    parsed_files = parse_recursively(
        make_compound_file(build_mapi_storage(32, {0x001A: "IPM.Note", 0x0037: "New", 0x1000: "Outer"}, **children)),
        "a.msg",
    )
    assert {path: part.pages[0] for path, part in parsed_files.items()} == {
        "a.msg": "Bcc: Zoë <z@example.org>\nSubject: New\nAttachments: Old.eml\n\nOuter\n",
        "a.msg/Old.eml": "Subject: Old\n\nInner words\n",
    }


def test_pst_messages_are_extracted_with_folder_paths_and_attachments():
    inner = ({0x001A: "IPM.Note", 0x0037: "Old", 0x1000: "Inner words"},)
    bcc = {0x0C15: 3, 0x3001: "Zoë", 0x39FE: "z@example.org"}
    outer = {0x001A: "IPM.Note", 0x0037: "New", 0x1000: "Outer"}, [bcc], [("a.txt", b"Side letter"), ("Old", inner)]
    parsed_files = parse_recursively(data := make_pst("Inbox", outer, inner), "a.pst")
    assert {path: part.pages[0] for path, part in parsed_files.items()} == {
        "a.pst": "pst with 2 members",
        "a.pst/Inbox/0001.eml": "Bcc: Zoë <z@example.org>\nSubject: New\nAttachments: a.txt, Old.eml\n\nOuter\n",
        "a.pst/Inbox/0001.eml/a.txt": "Side letter",
        "a.pst/Inbox/0001.eml/Old.eml": "Subject: Old\n\nInner words\n",
        "a.pst/Inbox/0002.eml": "Subject: Old\n\nInner words\n",
    }
    assert parse_recursively(data[:-600], "a.pst")["a.pst"].status == "corrupt"


def test_tnef_body_and_named_attachments_are_extracted():
    def build_attribute(level, name, kind, data):
        return struct.pack("<BHHI", level, name, kind, len(data)) + data + struct.pack("<H", sum(data) % 2**16)

    packet = b"\x78\x9f\x3e\x22\0\0" + build_attribute(1, 0x9007, 6, struct.pack("<II", 1252, 0))
    packet += build_attribute(1, 0x800C, 2, b"See the file.\r\n\0") + build_attribute(2, 0x9002, 6, bytes(14))
    packet += build_attribute(2, 0x8010, 1, "café.txt\0".encode("cp1252")) + build_attribute(
        2, 0x800F, 6, b"Side letter"
    )
    pages_by_path = {path: part.pages for path, part in parse_recursively(packet, "winmail.dat").items()}
    assert pages_by_path == {"winmail.dat": ["See the file.\n"], "winmail.dat/café.txt": ["Side letter"]}


def test_word_97_comments_and_headers_are_extracted():
    stories = ["Body \x13 PAGE \x141\x15\r", "", "Top line\r", "", "Too dear\r", "", "", ""]
    text = extract_text(make_word_97(stories), "a.doc")
    assert text == "Body 1\n\n## Headers and footers\n\nTop line\n\n## Comments\n\nToo dear"


def test_number_only_in_html_body_is_retained():
    message = EmailMessage()
    message["From"] = "a@example.org"
    message.set_content("* The price is below")
    message.add_alternative("<ol><li>The price is below</li></ol><p>$4,750,000</p>", subtype="html")
    assert extract_text(message.as_bytes(), "a.eml").endswith("\n\n* The price is below\n\n$4,750,000\n")
