import re

import lxml.html
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpuscle.serve.web.document_rendering import SHEET_CHARS, RenderRequest, render_document
from corpuscle.serve.web.markup import render_markdown, render_plain_text

PIECES = [
    *(
        "<script>",
        "<img src=x onerror=f()>",
        '" onclick="f()',
        "'",
        "&lt;",
        "&#106;",
        "<",
        ">",
        "\\",
        " ",
        "\n",
        "\n\n",
    ),
    *("[", "]", "(", ")", "[[", "]]", "![", "](", "[a](", "javascript:f()", "data:text/html,x", "https://", "//", "#"),
    *("```", "`", "*", "|a|b|\n|--:|---|\n", "|", "- ", "[a]: ", "[a]", "note.md"),
]
ATTRIBUTES = {"href", "title", "target", "rel", "class", "start", "value", "data-line", "data-path", "data-anchor"}
TAGS = "div p a span code pre em strong s ul ol li br hr blockquote table thead tbody tr th td h1 h2 h3 h4 h5 h6"


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_rendered_html_has_no_scripts_or_external_resources(text):
    html = render_markdown(text, 1, lambda href: href) + render_plain_text(text, 1)
    for element in lxml.html.fragment_fromstring(html, create_parent=True).iter():
        assert element.tag in TAGS.split()
        assert set(element.attrib) <= ATTRIBUTES
        assert re.match("https?://|mailto:", element.get("href", "mailto:"))


def iterate_sheets(view, path):
    number = 1
    sheet_count = 1
    while number <= sheet_count:
        rendered = render_document(view, RenderRequest(path=path, sheet=number))
        yield from (lxml.html.fromstring(sheet.html) for sheet in rendered.sheets)
        number = rendered.sheets[-1].number + 1
        sheet_count = rendered.sheet_count


@pytest.mark.parametrize(
    ("text", "text_xpath"),
    [
        ("| id |\n| --- |\n" + "".join(f"| row-{n} |\n" for n in range(6000)), "//td/text()"),
        ("```\n" + "".join(f"row-{n}\n" for n in range(6000)) + "```\n", "//pre/code/text()"),
        ("".join(f"row-{n}\n\n" for n in range(6000)), "//p/text()"),
    ],
    ids=["table", "code", "paragraphs"],
)
def test_long_document_is_split_into_sheets_without_loss(view_of, text, text_xpath):
    rendered_sheets = list(iterate_sheets(view_of({"long.md": text}), "/docs/long.md"))
    assert len(rendered_sheets) > len(text) // SHEET_CHARS > 1
    assert [word for sheet in rendered_sheets for cell in sheet.xpath(text_xpath) for word in cell.split()] == [
        f"row-{n}" for n in range(6000)
    ]


def test_links_resolve_through_reference_graph(view_of):
    text = "[a](sub/my%20plan.md#costs) [[my plan|b]] [c](gone.md) [d](https://example.org/)"
    view = view_of({"index.md": text, "sub/my plan.md": "# Plan\n\n## Costs\n", "empty.md": ""})
    a, b, c, d = (dict(link.attrib) for link in next(iterate_sheets(view, "/docs/index.md")).iter("a"))
    assert a == {"data-path": "/docs/sub/my plan.md", "data-anchor": "costs"}
    assert b["data-path"] == a["data-path"]
    assert c == {"class": "broken-link", "title": "Not found: gone.md"}
    assert (d["href"], d["rel"]) == ("https://example.org/", "noopener noreferrer")
    assert render_document(view, RenderRequest(path=a["data-path"], section="costs")).line == 3
    assert render_document(view, RenderRequest(path="/docs/empty.md", page=9, quote="anything")).quote is None
