"""Parses plain text, source code, Markdown and JSON."""

import json
import logging
import re
from typing import Any

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.decoding import decode_document
from corpuscle.parsing.document import ParsedFile
from corpuscle.parsing.timestamps import parse_iso_time
from corpuscle.utils.text_patterns import FRONT_MATTER

_logger = logging.getLogger(__name__)

_JSON_ESCAPE = re.compile(r"\\\\|\\/|(?:\\u(?!00[01]|0022|005[cC])[0-9a-fA-F]{4})+")


def parse_text(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Decode a text file as one page."""
    return ParsedFile(format, [decode_document(data, context)])


def parse_markdown(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Decode a Markdown file, and read its metadata from the YAML front matter."""
    text = decode_document(data, context)
    fields = _parse_front_matter(text)
    text_fields = {
        key.lower(): ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        for key, value in fields.items()
    }
    return ParsedFile(
        format,
        [text],
        title=text_fields.get("title"),
        author=text_fields.get("author") or text_fields.get("authors"),
        created=parse_iso_time(text_fields.get("date") or text_fields.get("created")),
        metadata=fields,
    )


def _parse_front_matter(text: str) -> dict[str, Any]:
    if not (block := FRONT_MATTER.match(text)):
        return {}
    import yaml

    try:
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(block[1], yaml.CBaseLoader)):
            return {}  # aliases can expand without bound
        fields = yaml.load(block[1], yaml.CBaseLoader)  # all values stay strings, including `no` and `1.10`
    except yaml.YAMLError as error:
        _logger.debug("ignoring invalid YAML front matter (%s)", type(error).__name__)
        return {}
    return fields if isinstance(fields, dict) else {}


def parse_json(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Decode a JSON file and expand its Unicode escapes, preserving line numbers."""
    text = _JSON_ESCAPE.sub(
        lambda match: match[0] if match[0] == "\\\\" else json.loads(f'"{match[0]}"'), decode_document(data, context)
    )
    return ParsedFile(format, [text])
