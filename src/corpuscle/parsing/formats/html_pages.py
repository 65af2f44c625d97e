"""Converts HTML files and HTML message bodies to Markdown."""

import base64
import html
import re
from typing import Any
from urllib.parse import unquote

import html_to_markdown

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.decoding import decode_markup
from corpuscle.parsing.document import ParsedFile, join_paragraphs
from corpuscle.utils.text_patterns import FRONT_MATTER

_OPTIONS = html_to_markdown.ConversionOptions(
    compact_tables=True,
    strip_tags=["b", "strong", "i", "em", "u", "mark"],  # emphasis markers would split a phrase for grep
    hidden_content="all",
    inline_data_media="alt_text_only",
    preprocessing=html_to_markdown.PreprocessingOptions(enabled=False),  # it would drop forms and navigation
)
_LIST_ESCAPE = re.compile(r"^(\s*\d*)\\(?=[-+.)#>*])", re.MULTILINE)
# The converter drops an attribute that has no value.
_BARE_CHECKED = re.compile(r"""(?i)(<input(?:[^<>"']|"[^"]*+"|'[^']*+'){0,1000}?\schecked)(?=[\s/>])""")
_INLINE_IMAGE = re.compile(r"data:image/(?:png|jpe?g|gif|webp|bmp|tiff);base64,([\w+/%\s]{1000,})", re.ASCII)


class _AttributeTextVisitor:
    """Makes the converter output the text stored in element attributes."""

    def visit_image(self, node: Any, source: str, alt: str | None, title: str | None) -> dict[str, str]:
        """Output the image's `alt` text, or else its `title`."""
        return _build_visitor_result(alt or title)

    def visit_input(self, node: Any, kind: str, name: str | None, value: str | None) -> dict[str, str]:
        """Output the state of a checkbox or radio button, or the visible `value` of another input."""
        if kind.lower() in ("checkbox", "radio"):
            return _build_visitor_result("[x]" if "checked" in node.attributes() else "[ ]")
        is_displayed = kind.lower() not in ("hidden", "password")
        return _build_visitor_result(html.unescape(value or "") if is_displayed else None)


def _build_visitor_result(text: str | None) -> dict[str, str]:
    words = " ".join((text or "").split())
    return {"type": "custom", "output": f"{words} "} if words else {"type": "skip"}


def convert_html(markup: str) -> ParsedFile:
    """Convert `markup` to one Markdown page, with the title and author from its head."""
    result = html_to_markdown.convert(_BARE_CHECKED.sub(r'\1=""', markup), _OPTIONS, visitor=_AttributeTextVisitor())  # type: ignore[arg-type]
    text = result.content or ""
    head = result.metadata.document
    if front_matter := FRONT_MATTER.match(text):  # the converter outputs <head> as front matter
        text = text[front_matter.end() :].lstrip("\n") if re.match(r"[\w:.-]+: ", front_matter[1]) else text
    text = _LIST_ESCAPE.sub(r"\1", text)
    return ParsedFile("html", [text if text.strip() else head.title or ""], title=head.title, author=head.author)


def append_image_text(markup: str, parsed: ParsedFile, context: ParseContext) -> None:
    """Append the text of the data URI images in `markup` to `parsed`. Linked images are separate files."""
    if payloads := _INLINE_IMAGE.findall(markup):
        from corpuscle.parsing.ocr.embedded_images import extract_image_text, number_images

        base64_texts = (re.sub("[^A-Za-z0-9+/]", "", unquote(encoded)) for encoded in payloads)
        images = (base64.b64decode(encoded + "A" * (-len(encoded) % 4)) for encoded in base64_texts)
        parsed.pages[-1] = join_paragraphs(parsed.pages[-1], extract_image_text(number_images(images), parsed, context))


def parse_html(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse an HTML file, including the text of its inline images."""
    parsed = convert_html(markup := decode_markup(data, context))
    append_image_text(markup, parsed, context)
    return parsed
