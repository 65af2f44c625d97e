"""Parses XML files."""

import re

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.decoding import decode_markup
from corpuscle.parsing.document import ParsedFile
from corpuscle.parsing.xml_entities import expand_entities

_XML_DOCTYPE = re.compile(r"<!DOCTYPE (?:(?P<jats>article\s[^>]*(?:JATS|NLM))|(?P<uspto>us-patent-|PATDOC))")


def parse_xml(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Decode XML and expand its entities, preserving line numbers. Docling converts JATS and USPTO documents."""
    text = decode_markup(data, context)
    if doctype := _XML_DOCTYPE.search(text, 0, 1000):
        from corpuscle.parsing.formats.office.docling_formats import parse_markup

        return parse_markup(data, str(doctype.lastgroup), context)
    return ParsedFile(format, [expand_entities(text)])
