"""Parses Word and PowerPoint 97-2003 and RTF files with anydoc, and adds the text that anydoc omits."""

import io
import logging
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import anydoc
import olefile

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.coverage import find_missing_paragraphs
from corpuscle.parsing.decoding import decode_document
from corpuscle.parsing.document import ContainerMember, ParsedFile, format_section, join_paragraphs
from corpuscle.parsing.format_detection import OLE_SIGNATURE
from corpuscle.parsing.formats.office import ole
from corpuscle.parsing.formats.office.drawings import decode_hex, extract_rtf_images
from corpuscle.parsing.formats.tables import render_table
from corpuscle.parsing.ocr.embedded_images import extract_image_text, number_images
from corpuscle.schemas.errors import summarize_error
from corpuscle.schemas.status import Status, UnreadableError

_logger = logging.getLogger(__name__)

# A Word file stores its stories (text streams) consecutively, in this order.
_STORY_HEADINGS = (
    "Other text",
    "Footnotes",
    "Headers and footers",
    "",
    "Comments",
    "Endnotes",
    "Text boxes",
    "Text boxes",
)
_FIELD_CODE = re.compile("\x13[^\x13\x14\x15]*[\x14\x15]")
# Removing these control words turns headers, footers, comments, and deleted or hidden text into body text.
_RTF_HIDING_CONTROL_WORDS = re.compile(rb"(?:\\\*\s*)?\\(?:(?:header|footer)[lrf]?|annotation|deleted|v)(?![a-z0-9]) ?")
_RTF_OBJECT = re.compile(rb"\\objdata\b([0-9a-fA-F\s]+)")
_RTF_FIELD = re.compile(rb"\{\\(title|author) ([^{}]*)\}")


def parse_legacy(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a .doc, .ppt or RTF file. Embedded objects become members."""
    parsed = ParsedFile(format, [])
    if format == "rtf":
        fields = {key: convert_rtf(b"{\\rtf1 %s}" % value) for key, value in _RTF_FIELD.findall(data)}
        parsed.title = fields.get(b"title")
        parsed.author = fields.get(b"author")
        parsed.pages = [convert_rtf(data)]
        parsed.members = list(_iter_rtf_objects(data))
        parsed.pages = [
            join_paragraphs(*parsed.pages, extract_image_text(number_images(extract_rtf_images(data)), parsed, context))
        ]
        return parsed
    members = ole.read_properties_and_members(data, parsed)
    file = olefile.OleFileIO(io.BytesIO(data))
    if format == "doc":
        stories = _read_word_stories(file, context)
    else:
        records = list(_iter_slide_records(file.openstream("PowerPoint Document").read()))
        stories = [("Other text", "\r".join(text for text in records if isinstance(text, str)))]
        objects = (
            ole.unwrap_embedded_object(f"object{number}", record)
            for number, record in enumerate((record for record in records if isinstance(record, bytes)), 1)
        )
        members += filter(None, objects)
    try:
        text = convert_with_anydoc(data, format)
    except anydoc.ConvertError as error:
        _logger.debug("anydoc cannot convert a %s file (%s)", format, type(error).__name__)
        if not any(story.strip() for _, story in stories):
            raise
        text = ""  # `stories` contains all of the text, without layout
    for heading, story in stories:
        runs = (re.split("([\x00-\x1f])", line) for line in re.split("[\r\x07\x0c]", story))
        missing_paragraphs = find_missing_paragraphs(
            text, ([run if run >= " " else " " for run in line if run] for line in runs)
        )
        text = join_paragraphs(
            text, format_section(heading, missing_paragraphs) if text else join_paragraphs(*missing_paragraphs)
        )
    parsed.pages = [text]
    parsed.members = members
    parsed.pages = [join_paragraphs(text, ole.extract_image_text(data, parsed, context))]
    return parsed


def convert_rtf(data: bytes) -> str:
    """Convert RTF to Markdown, with headers, footers, comments and deleted text in a final section."""
    text = convert_with_anydoc(data, "rtf")
    if _RTF_HIDING_CONTROL_WORDS.search(data):
        full_text = convert_with_anydoc(_RTF_HIDING_CONTROL_WORDS.sub(rb"\\par ", data), "rtf")
        lines = ([re.sub(r"\]\([^)\s]*\)", "]", line)] for line in full_text.split("\n"))
        text = join_paragraphs(
            text, format_section("Headers, footers, comments and deleted text", find_missing_paragraphs(text, lines))
        )
    return text


def _iter_rtf_objects(data: bytes) -> Iterator[ContainerMember]:
    for number, digits in enumerate(_RTF_OBJECT.findall(data), 1):
        packet = decode_hex(digits)
        if (start := packet.find(OLE_SIGNATURE, 0, 200)) >= 0:
            member = ole.unwrap_embedded_object(f"object{number}", packet[start:])
        else:
            member = (
                ole.unwrap_native_package(packet[28:], f"object{number}") if packet[12:20] == b"Package\0" else None
            )
        if member:
            yield member


def _read_word_stories(file: Any, context: ParseContext) -> list[tuple[str, str]]:
    """Return (heading, text) for each story in a Word file's piece table, including deleted text."""
    main_stream = file.openstream("WordDocument").read()
    (version,) = struct.unpack_from("<H", main_stream, 2)
    (flags,) = struct.unpack_from("<H", main_stream, 10)
    if version < 0xC0:  # Word 95 and older: one run of 8-bit text
        start, end = struct.unpack_from("<II", main_stream, 24)
        text = decode_document(re.sub(rb"[\0-\x08\x0e-\x12\x16-\x1f]", b" ", main_stream[start:end]), context)
        return [(_STORY_HEADINGS[0], _FIELD_CODE.sub("", text).replace("\n", "\r"))]
    try:
        table = file.openstream("1Table" if flags & 0x200 else "0Table").read()
        (position,) = struct.unpack_from("<I", main_stream, 0x1A2)
        while table[position] == 1:
            position += 3 + struct.unpack_from("<H", table, position + 1)[0]
        piece_count = (struct.unpack_from("<I", table, position + 1)[0] - 4) // 12
        bounds = struct.unpack_from(f"<{piece_count + 1}I", table, position + 5)
        offsets = struct.unpack_from("<" + "2xI2x" * piece_count, table, position + 9 + 4 * piece_count)
    except (OSError, IndexError, struct.error) as error:
        _logger.debug("cannot read the Word piece table (%s)", type(error).__name__)
        return []
    utf16_bytes = b""  # story lengths are in UTF-16 code units
    for start, end, offset in zip(bounds, bounds[1:], offsets, strict=False):
        if offset & 0x40000000:
            utf16_bytes += (
                main_stream[(offset & 0x3FFFFFFF) // 2 :][: end - start].decode("cp1252", "replace").encode("utf-16-le")
            )
        else:
            utf16_bytes += main_stream[offset:][: 2 * (end - start)]
    stories = []
    for heading, length in zip(_STORY_HEADINGS, struct.unpack_from("<8I", main_stream, 0x4C), strict=True):
        story = utf16_bytes[: 2 * length].decode("utf-16-le", "replace")
        utf16_bytes = utf16_bytes[2 * length :]
        field_count = 1
        while field_count:  # field codes can be nested
            story, field_count = _FIELD_CODE.subn("\x01", story)
        stories.append((heading, story))
    return stories


def _iter_slide_records(stream: bytes) -> Iterator[str | bytes]:
    """Yield a PowerPoint stream's text (with comments and footers, without masters) and its embedded objects."""
    position = footers_end = 0
    while position + 8 <= len(stream):
        flags, kind, size = struct.unpack_from("<HHI", stream, position)
        position += 8
        if kind in (0x2EE0, 0x0FD9):  # a comment; headers and footers
            footers_end = position + size
        if (flags & 0xF == 0xF and kind not in (0x03F8, 0x0FC9)) or kind == 0x138B:
            continue  # a container: its records follow
        body = stream[position : position + size]
        position = position + size
        if kind in (0x0FA0, 0x0FA8) or (kind == 0x0FBA and position <= footers_end):
            text = body.decode("latin-1" if kind == 0x0FA8 else "utf-16-le", "replace")
            yield "" if text.startswith("Click to edit") else text
        elif kind == 0x1011:
            try:
                yield zlib.decompressobj().decompress(body[4:], 2**29) if flags >> 4 else body
            except zlib.error as error:
                _logger.debug("cannot decompress an embedded object; using its raw bytes (%s)", type(error).__name__)
                yield body


def convert_with_anydoc(data: bytes, format: Any, with_notes: bool = True) -> str:
    """Convert `data` with anydoc and render it as Markdown.

    The Markdown renderer of anydoc adds escapes and emphasis markers, which would prevent grep from matching phrases.
    """
    try:
        document = anydoc.to_document(data, format)
    except anydoc.EncryptedError as error:
        raise UnreadableError(Status.ENCRYPTED, "encrypted in a way that no password list opens") from error
    except anydoc.ResourceLimitError as error:
        raise UnreadableError(Status.TOO_LARGE, summarize_error(error)) from error
    notes = (f"[^{note.id}]: {_render_blocks(note.blocks)}" for note in document.notes if with_notes)
    return join_paragraphs(_render_blocks(document.blocks), *notes)


def _render_blocks(blocks: list[anydoc.Block] | None, separator: str = "\n\n") -> str:
    return separator.join(filter(None, map(_render_block, blocks or ())))


def _render_block(block: anydoc.Block) -> str:
    if block.table:
        rows = [
            [_render_blocks(slot.cell.blocks, "\n") if slot.cell else "" for slot in row] for row in block.table.grid
        ]
        rows = [row for row in rows if any(row)]
        return (
            join_paragraphs(*(cell for row in rows for cell in row))
            if block.table.kind == "layout"
            else render_table(rows)
        )
    if items := block.list:
        return "\n".join(
            f"{item.marker_label or _format_list_marker(items.marker, number)} "
            + _render_blocks(item.blocks, "\n").replace("\n", "\n  ")
            for number, item in enumerate(items.items, items.start)
        )
    if block.kind == "code_block":
        return f"```\n{block.text}\n```"
    text = (block.text or _render_blocks(block.blocks) or _render_inlines(block.content)).strip()
    return f"{'#' * (block.level or 1)} {' '.join(text.split())}" if text and block.kind == "heading" else text


def _format_list_marker(kind: str, number: int) -> str:
    """Format the marker as the document displays it, because clauses are cited by their markers."""
    if kind == "bullet":
        return "-"
    label = str(number)
    if kind.endswith("alpha") and number > 0:
        label = chr(97 + (number - 1) % 26) * ((number + 25) // 26)
    elif kind.endswith("roman") and 0 < number < 40:
        label = "x" * (number // 10) + ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")[number % 10]
    return f"{label.upper() if kind.startswith('upper') else label}."


def _render_inlines(content: list[anydoc.Inline] | None) -> str:
    parts = []
    for inline in content or ():
        text = inline.text or _render_inlines(inline.content)
        if inline.target and inline.target.kind != "anchor" and text and text != inline.target.value:
            text = f"[{text}]({inline.target.value.replace(' ', '%20')})"
        markers = {
            "line_break": "\n",
            "note_ref": f"[^{inline.note_id}]",
            "checkbox": "[x] " if inline.checked else "[ ] ",
        }
        parts.append(markers.get(inline.kind, text))
    return "".join(parts)
