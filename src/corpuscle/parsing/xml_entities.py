"""Expands the character references and predefined entities of XML."""

import html
import re

_XML_ESCAPE = re.compile(r"&(?:amp|quot|apos|lt|gt|#\d{2,7}|#x[0-9a-fA-F]{2,6});")


def expand_entities(xml: str) -> str:
    """Replace entities and character references in `xml` without changing its line numbers."""
    return _XML_ESCAPE.sub(lambda match: html.unescape(match[0]).replace("\n", " ").replace("\r", ""), xml)
