"""The web app displays every character of a document's text."""

import csv
import html
import io
import json
import random

import docx
import lxml.html
import pytest
from playwright.sync_api import expect

from corpuscle.parsing.formats.tables import render_table
from corpuscle.query.metadata.outline import parse_sections
from corpuscle.serve.web.document_rendering import RenderRequest, render_document
from corpuscle.serve.web.extracted_text import TextDialect, render_extracted_text
from corpuscle.serve.web.markup import render_markdown
from tests.support.chat import make_action_reply, make_answer_reply, make_read_call
from tests.support.files import make_pdf
from tests.support.matters import make_mail, make_zip

CLAUSE = "Pay within [***] ([***]) Business Days at 5*3*2 dollars."
LINES = [
    CLAUSE,
    "3. Third item",
    "7. Seventh item",
    "Sign ____ as __init__ or _name_ in `ticks` and ~~tildes~~.",
    r"Open C:\data\*.txt or \\server\share now.",
    "# of shares held",
    "> 5 percent",
    "+ 4 degrees",
    "- 3 degrees",
    "AT&amp;T &copy; <Buyer> a|b Section [5](a) [[draft]] ![x]",
    "[1]: unaudited",
    "Total",
    "=====",
]
TOKENS = [
    *("*", "**", "***", "_", "__", "\\", "`", "```", "~~", "~~~", "#", "# of", ">", "> ", "- ", "+ ", "1. ", "7) "),
    *("&amp;", "&#35;", "<", "<b>", "<https://example.org>", "[", "]", "[[", "]]", "![", "(a)", "[a]: b", "|", "---"),
    *("===", " ", "    ", "\t", "\n", "\n\n", "word", "5", "é", "律"),
]


def remove_whitespace(text):
    return "".join(text.split())


def parse_html(markup):
    return lxml.html.fragment_fromstring(markup, create_parent=True)


def generate_text(generator):
    return "".join(generator.choices(TOKENS, k=generator.randint(1, 30)))


@pytest.mark.parametrize("format", ["pdf", "docx", "doc", "image", "eml", "slack", "csv"])
def test_rendering_preserves_every_character(format):
    generator = random.Random(14)
    for _ in range(500):
        # The second line has no blank line after it, so none of the text can be a heading that a parser wrote.
        text = generate_text(generator).replace("\n\n", "\n\nword ").strip("\n")
        text = f"word\n{text}"
        root = parse_html(render_extracted_text(text, 1, TextDialect(format), lambda href: href))
        lines = {int(element.get("data-line")): element.text_content() for element in root.xpath("//*[@data-line]")}
        assert lines == {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}


def test_table_rendering_preserves_every_cell():
    generator = random.Random(14)
    for _ in range(300):
        rows = [[generate_text(generator).strip() for _ in range(3)] for _ in range(3)]
        root = parse_html(render_extracted_text(render_table(rows), 1, TextDialect("csv"), lambda href: href))
        cells = [[remove_whitespace(cell.text_content()) for cell in row] for row in root.iter("tr")]
        assert cells == [list(map(remove_whitespace, row)) for row in rows]


def build_docx():
    document = docx.Document()
    document.add_heading("Fees [***]", 1)
    for line in LINES:
        document.add_paragraph(line)
    table = document.add_table(2, 2)
    for index, text in enumerate(["Item", "Price", "a|b", "2*3*4"]):
        table.cell(*divmod(index, 2)).text = text
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


def test_every_format_displays_its_text_unchanged(view_of):
    text = "\n".join(LINES)
    markup = "".join(f"<p>{html.escape(line)}</p>" for line in LINES)
    csv.writer(sheet := io.StringIO()).writerows([["id", "text"], *enumerate(LINES)])
    messages = json.dumps([{"ts": "1709546400.0", "user": "U1", "text": html.escape(text, quote=False)}])
    files = {
        "a.pdf": make_pdf(CLAUSE),
        "a.docx": build_docx(),
        "a.html": f"<html><body>{markup}</body></html>",
        "plain.eml": make_mail("Terms", text),
        "html.eml": f"From: a@example.org\nSubject: Terms\nContent-Type: text/html\n\n{markup}",
        "a.csv": sheet.getvalue(),
        "a.py": text,
        "slack.zip": make_zip({"users.json": "[]", "deals/2024-03-04.json": messages}),
    }
    view = view_of(files)
    roots = {}
    for name in [*files.keys() - {"slack.zip"}, "slack.zip/deals/2024-03-04.md"]:
        roots[name] = parse_html(render_document(view, RenderRequest(path=f"/docs/{name}")).sheets[0].html)
        for line in [CLAUSE] if name == "a.pdf" else LINES:
            assert line in roots[name].text_content(), name
    assert roots["a.docx"].xpath("//h2")[0].text_content() == "Fees [***]"
    assert roots["a.docx"].xpath("//td/text()") == ["a|b", "2*3*4"]


def test_html_keeps_its_links_and_code_blocks(view_of):
    markup = '<h1>Title</h1><a href="https://example.org/a_(b)">note [1]</a> <a href="b c.txt">b</a><pre>## x\\*</pre>'
    root = parse_html(
        render_document(view_of({"a.html": markup, "b c.txt": "b"}), RenderRequest(path="/docs/a.html")).sheets[0].html
    )
    assert root.xpath("//h1/text()") == ["Title"]
    assert root.xpath("//a/text()") == ["note [1]", "b"]
    assert root.xpath("//a/@href | //a/@data-path") == ["https://example.org/a_(b)", "/docs/b c.txt"]
    assert root.xpath("//pre/code/text()") == ["## x\\*"]


def test_markdown_renders_without_changing_figures():
    text = f"# Title\n\n**Bold** *it* {CLAUSE}\n\n3. a\n7. b\n\n[1]: unaudited\n\n"
    text += "| a |\n|---|\n| x | extra |\n\n1. c\n1. d\n"
    root = parse_html(render_markdown(text, 1, lambda href: href))
    assert root.xpath("//h1/text() | //strong/text() | //em/text()") == ["Title", "Bold", "it"]
    assert [item.get("value") for item in root.iter("li")] == ["3", "7", None, None]
    assert all(expected in root.text_content() for expected in (CLAUSE, "[1]: unaudited", "extra"))


def test_outline_keeps_literal_marks():
    titles = ["Fees [***] ([***])", "5*3*2 for <Buyer>", "Using C#", "Section [5](a)"]
    text = "\n\n".join(f"## {title}" for title in [*titles, "**Bold** `code` [link](a.md) ##"])
    assert [section.title for section in parse_sections(text)] == [*titles, "Bold code link"]


def test_browser_displays_and_marks_literal_text(page, visit, service, user):
    path = f"{user.home}/supply.docx"
    user.post("upload", params={"path": path}, content=build_docx()).raise_for_status()
    service.model = lambda request: (
        make_action_reply(make_read_call(path))
        if len(request["messages"]) == 2
        else make_answer_reply("In [***] days.", CLAUSE)
    )
    visit(f"/ask?q=When is payment due?&in={user.home}")
    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_role("region", name="Answer")).to_contain_text("In [***] days.")
    page.get_by_role("list", name="Citations").get_by_role("link", name=CLAUSE).click()
    expect(page.locator(".panel mark")).to_have_text(CLAUSE)
    expect(page.locator(".panel").get_by_role("heading", name="Fees [***]")).to_be_visible()
    assert set(LINES) <= set(page.locator(".panel .prose").inner_text().split("\n"))
    for mode in ("keyword", "exact"):
        visit(f"/search?q=Business Days&in={user.home}&mode={mode}")
        expect(page.get_by_role("list", name="Results")).to_contain_text(CLAUSE)
