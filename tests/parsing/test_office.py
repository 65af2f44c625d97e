import io
from datetime import datetime

import docx
import odfdo
import openpyxl
import pptx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from msoffcrypto.format.ooxml import OOXMLFile

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.formats.office import docling_formats
from corpuscle.parsing.registry import parse_file
from tests.support.files import (
    extract_text,
    make_docx,
    make_epub,
    make_pdf,
    make_workbook,
    make_zip,
    parse_recursively,
    rewrite_zip,
    save_to_bytes,
)


def build_redlined_docx():
    document = docx.Document()
    document.core_properties.title = "Lease"
    document.core_properties.author = "Ann"
    document.add_heading("Consents", 1)
    paragraph = document.add_paragraph("AT&T and user_id: a change ")
    paragraph.add_run("of").bold = True
    paragraph.add_run(" control within ")
    for kind, tag, text in (("del", "delText", "thirty "), ("del", "delText", "days"), ("ins", "t", "a week")):
        run = f'<w:r><w:{tag} xml:space="preserve">{text}</w:{tag}></w:r>'
        paragraph._p.append(parse_xml(f'<w:{kind} {nsdecls("w")} w:id="1" w:author="Bo">{run}</w:{kind}>'))
    document.add_comment(paragraph.runs[0], "Too broad", "Cy")
    document.sections[0].header.paragraphs[0].text = "Privileged"
    document.sections[0].footer.paragraphs[0].text = "Draft four"
    document.add_paragraph().add_run("Hidden words").font.hidden = True
    field = "<w:sdt><w:sdtContent><w:r><w:t>Filled in</w:t></w:r></w:sdtContent></w:sdt>"
    document.element.body.insert(3, parse_xml(f"<w:p {nsdecls('w')}>{field}</w:p>"))
    note = "<w:footnote w:id='2'><w:p><w:r><w:t>See Annex</w:t></w:r></w:p></w:footnote>"
    note = f"<w:footnotes {nsdecls('w')}>{note}</w:footnotes>"
    return rewrite_zip(
        save_to_bytes(document),
        lambda f: f.update({"word/footnotes.xml": note, "word/embeddings/a.pdf": make_pdf("In")}),
    )


@pytest.mark.parametrize("is_long", [False, True])
def test_docx_body_revisions_comments_and_notes_appear_once(is_long, monkeypatch):
    monkeypatch.setattr(docling_formats, "_MAX_DOCLING_BODY_BYTES", 0 if is_long else 10**6)
    parsed_files = parse_recursively(build_redlined_docx(), "a.docx")
    parsed = parsed_files["a.docx"]
    assert (parsed.title, parsed.author, list(parsed_files)) == ("Lease", "Ann", ["a.docx", "a.docx/a.pdf"])
    expected_texts = ["# Consents", "AT&T and user_id: a change of control within a week", "Deleted by Bo: thirty days"]
    expected_texts += [
        "Inserted by Bo: a week",
        "Too broad",
        "Privileged",
        "Draft four",
        "Hidden words",
        "Filled in",
        "See Annex",
    ]
    assert {text: parsed.pages[0].count(text) for text in expected_texts} == dict.fromkeys(expected_texts, 1)


def test_each_slide_is_one_page_including_blank_and_hidden_slides():
    deck = pptx.Presentation()
    first, _, last = (deck.slides.add_slide(deck.slide_layouts[0]) for _ in range(3))
    first.shapes.title.text = "AT&T"
    last.shapes.title.text = "user_id"
    last.notes_slide.notes_text_frame.text = "Do not say this"
    last._element.set("show", "0")
    assert parse_file(save_to_bytes(deck), "a.pptx").pages == [
        "# AT&T",
        "",
        "# user_id\n\n## Speaker notes\n\nDo not say this",
    ]


def test_opendocument_comments_and_footnotes_are_extracted():
    document = odfdo.Document("text")
    paragraph = odfdo.Paragraph("AT&T pays the rent")
    document.body.append(paragraph)
    paragraph.insert_annotation(body="Too low", creator="Cy", after="pays")
    paragraph.insert_note(after="rent", note_id="n1", citation="1", body="See Annex")
    text = extract_text(save_to_bytes(document), "a.odt")
    assert all(words in text for words in ("AT&T pays", "Comment by Cy", "Too low", "See Annex"))


def test_epub_and_calendar_are_parsed():
    epub_data = make_epub('<p>Before</p><h1>One</h1><p>AT&amp;T</p><p><input value="Filled in"/></p>')
    assert extract_text(epub_data, "a.epub").startswith("Before\n\n# One\n\nAT&T")
    assert extract_text(epub_data, "a.epub").count("Filled in") == 1
    event = "BEGIN:VCALENDAR\r\nVERSION:2.0\r\nBEGIN:VEVENT\r\n"
    event += "UID:1\r\nSUMMARY:Closing din\r\n ner\r\nEND:VEVENT\r\nEND:VCALENDAR\r\n"
    assert "Closing dinner" in extract_text(event.encode(), "a.ics")


MARKUP = {
    "a.tex": (
        "latex",
        r"\documentclass{article}\begin{document}\section{Rent}AT\&T pays. % ask Bo" "\n\\end{document}",
    ),
    "a.adoc": ("asciidoc", "= Rent\n\nAT&T pays.\n\n// ask Bo\n"),
    "a.vtt": ("text", "WEBVTT Rent\n\n00:01.000 --> 00:02.000\n<v Bo>AT&T pays.\n"),
    "a.nxml": (
        "jats",
        '<!DOCTYPE article\nPUBLIC "-//NLM//DTD JATS v1.1//EN" "JATS-archivearticle1.dtd"><article><front>'
        "<article-meta><title-group><article-title>Rent</article-title></title-group>"
        "<funding-group><p>Bo</p></funding-group></article-meta></front>"
        "<body><sec><title>One</title><p>AT&amp;T pays.</p></sec></body></article>",
    ),
    "a.xml": (
        "uspto",
        '<?xml version="1.0"?>\n<!DOCTYPE us-patent-grant SYSTEM "us-patent-grant-v45-2014-04-03.dtd" [ ]>\n'
        "<us-patent-grant><invention-title>Rent</invention-title><inventor>Bo</inventor>\n"
        "<abstract><p>AT&amp;T pays.</p></abstract></us-patent-grant>",
    ),
}


@pytest.mark.parametrize("name", MARKUP)
def test_markup_formats_retain_all_words(name):
    format, source = MARKUP[name]
    parsed = parse_file(source.encode(), name)
    assert (parsed.format, parsed.status) == (format, "ok")
    assert all(words in parsed.pages[0] for words in ("Rent", "AT&T pays.", "Bo"))
    assert format == "text" or "# Rent" in parsed.pages[0]


def test_iwork_file_is_parsed_or_reported_as_encrypted():
    names = " ".join(f'xmlns:{name}="http://developer.apple.com/namespaces/{name}"' for name in ("sl", "sf"))
    body = '<sf:text-storage sf:kind="body"><sf:text-body><sf:p>AT&amp;T pays.</sf:p></sf:text-body></sf:text-storage>'
    index = f"<sl:document {names}>{body}</sl:document>"
    assert extract_text(make_zip({"index.xml": index}), "a.pages") == "AT&T pays."
    assert parse_file(make_zip({".iwpv2": "", "Index/Document.iwa": "x"}), "a.key").status == "encrypted"


def test_rtf_header_comment_and_deleted_text_are_extracted():
    rtf = rb"{\rtf1{\header Privileged\par}AT&T {\b user_id} {\deleted struck out}{\*\annotation Too broad}\par}"
    text = extract_text(rtf, "a.rtf")
    assert all(words in text for words in ("AT&T user_id", "Privileged", "struck out", "Too broad"))


def test_workbook_has_sheet_members_hidden_sheets_and_comments():
    spreadsheet = openpyxl.Workbook()
    spreadsheet.active.append(["Count", "Share", "Day", "Done", "Sum"])
    spreadsheet.active.append([1, 0.1 + 0.2, datetime(2024, 1, 2), True, "#DIV/0!"])
    spreadsheet.active["A2"].comment = openpyxl.comments.Comment("Too few", "Cy")
    spreadsheet.active.oddHeader.center.text = "Privileged"
    spreadsheet.create_sheet("Unused")
    (secret := spreadsheet.create_sheet("Secret")).append(["Side letter"])
    secret.sheet_state = "veryHidden"
    text_by_path = {
        path: part.pages[0] for path, part in parse_recursively(save_to_bytes(spreadsheet), "a.xlsx").items()
    }
    assert list(text_by_path) == ["a.xlsx", "a.xlsx/Sheet", "a.xlsx/Secret"]
    assert text_by_path["a.xlsx/Sheet"].endswith("| 1 | 0.3 | 2024-01-02 | TRUE | #DIV/0! |")
    assert "Side letter" in text_by_path["a.xlsx/Secret"]
    assert all(
        words in text_by_path["a.xlsx"] for words in ("Secret (hidden)", "Sheet!A2 by Cy: Too few", "Privileged")
    )


def test_workbook_without_relationships_falls_back_to_shared_strings():
    def remove_relationships(files):
        files["xl/sharedStrings.xml"] = "<sst><si><t>Side letter</t></si></sst>"
        del files["xl/_rels/workbook.xml.rels"]

    parsed = parse_file(rewrite_zip(make_workbook(One=[[1]]), remove_relationships), "a.xlsx")
    assert (parsed.status, parsed.pages) == ("partial", ["Side letter"])


def test_password_list_decrypts_office_file():
    OOXMLFile(io.BytesIO(make_docx("Locked words"))).encrypt("sésame", encrypted := io.BytesIO())
    assert parse_file(encrypted.getvalue(), "a.docx").status == "encrypted"
    assert extract_text(encrypted.getvalue(), "a.docx", ParseContext(passwords=["wrong", "sésame"])) == "Locked words"
