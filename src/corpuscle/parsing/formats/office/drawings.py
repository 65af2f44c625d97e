"""Extracts images from Office drawing records, RTF files and Windows metafiles."""

import logging
import re
import struct
import zlib
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

_logger = logging.getLogger(__name__)

# Record type -> instances, which form an image record's first 4 bytes. An odd instance has a second ID.
_INSTANCES = {
    0xF01A: (0x3D4,),  # EMF
    0xF01B: (0x216,),  # WMF
    0xF01D: (0x46A, 0x6E2),  # JPEG
    0xF01E: (0x6E0,),  # PNG
    0xF01F: (0x7A8,),  # DIB
    0xF029: (0x6E4,),  # TIFF
    0xF02A: (0x46A, 0x6E2),  # JPEG in CMYK
}
_RECORD = re.compile(
    b"|".join(
        re.escape(struct.pack("<HH", (instance + odd) << 4, kind))
        for kind, instances in _INSTANCES.items()
        for instance in instances
        for odd in (0, 1)
    )
)
_RTF_IMAGE = re.compile(
    rb"\\nonshppict|\\(?:(?:png|jpeg|emf)blip|wmetafile|dibitmap)(?s:.{0,1000}?)"
    rb"(?:\\bin(?P<size>\d+) ?|(?<=[\s}])(?P<digits>[0-9a-fA-F][0-9a-fA-F\s]{64,}+)\})"
)
_PLACEABLE_WMF_SIGNATURE = b"\xd7\xcd\xc6\x9a"
_EMF_BITMAP_OFFSETS = {76: 84, 77: 84, 80: 48, 81: 48, 114: 84}  # record type -> offset of the bitmap's location fields
_WMF_BITMAP_OFFSETS = {0x0940: 22, 0x0B41: 26, 0x0F43: 28}  # record type -> offset of the bitmap
_GLYPH_INDEX_FLAG = 0x10
_MAX_DECOMPRESSED_BYTES = 2**29


def extract_office_images(stream: bytes) -> Iterator[bytes]:
    """Yield the images in a stream of a Word, Excel or PowerPoint 97 file."""
    position = 0
    while (record := _RECORD.search(stream, position)) and record.end() + 4 <= len(stream):
        flags, kind, size = struct.unpack_from("<HHI", stream, record.start())
        start = record.end() + 4 + (32 if flags & 0x10 else 16)
        position = record.end() + 4 + size
        if not start + 34 < position <= len(stream):  # a false match
            position = record.end()
        elif kind > 0xF01B:
            yield stream[start + 1 : position]
        else:
            try:
                yield zlib.decompressobj().decompress(stream[start + 34 : position], _MAX_DECOMPRESSED_BYTES)
            except zlib.error as error:  # the metafile may be uncompressed
                _logger.debug("cannot decompress a metafile; using its raw bytes (%s)", type(error).__name__)
                yield stream[start + 34 : position]


def extract_rtf_images(data: bytes) -> Iterator[bytes]:
    """Yield the images in an RTF file, without their fallback copies."""
    is_fallback_copy = False  # RTF repeats an image for older readers
    for match in _RTF_IMAGE.finditer(data):
        if match["size"] and not is_fallback_copy:
            yield data[match.end() : match.end() + int(match["size"])]
        elif match["digits"] and not is_fallback_copy:
            yield decode_hex(match["digits"])
        is_fallback_copy = not match.lastgroup


def decode_hex(digits: bytes) -> bytes:
    """Decode hexadecimal `digits`, ignoring whitespace and a trailing odd digit."""
    digits = b"".join(digits.split())
    return bytes.fromhex(digits[: len(digits) // 2 * 2].decode())


class Metafile(NamedTuple):
    """The text and bitmaps in an EMF or WMF image."""

    text: str
    bitmaps: list[bytes]
    has_glyphs: bool  # some text is stored as glyph indices, which cannot be decoded


def parse_metafile(data: bytes) -> Metafile | None:
    """Parse an EMF or WMF image, such as a pasted table or chart. Return None for any other format."""
    if data[40:44] == b" EMF":
        elements = list(_iter_emf_elements(data))
    else:
        data = data[22:] if data.startswith(_PLACEABLE_WMF_SIGNATURE) else data
        if not data.startswith((b"\1\0\x09\0", b"\2\0\x09\0")):
            return None
        elements = list(_iter_wmf_elements(data))
    rows = groupby((element for element in elements if isinstance(element, tuple)), lambda element: element[0])
    lines = (" ".join(" ".join(text for _, text in row).replace("\0", "").split()) for _, row in rows)
    return Metafile(
        "\n".join(filter(None, lines)),
        [element for element in elements if isinstance(element, bytes)],
        None in elements,
    )


def _iter_emf_elements(data: bytes) -> Iterator[tuple[int, str] | bytes | None]:
    """Yield (y, text) for each text record, bytes for each bitmap, and None for each run of glyph indices."""
    position = 0
    while position + 8 <= len(data) and (size := struct.unpack_from("<I", data, position + 4)[0]) >= 8:
        record = data[position : position + size]
        position = position + size
        if (kind := int.from_bytes(record[:4], "little")) in (83, 84):
            y, length, start, options = struct.unpack_from("<iIII", record, 40)
            width, encoding = (2, "utf-16-le") if kind == 84 else (1, "cp1252")
            yield (
                None
                if options & _GLYPH_INDEX_FLAG
                else (y, record[start:][: width * length].decode(encoding, "ignore"))
            )
        elif kind in _EMF_BITMAP_OFFSETS:
            header, header_size, bits, bits_size = struct.unpack_from("<4I", record, _EMF_BITMAP_OFFSETS[kind])
            if header_size:
                yield record[header : header + header_size] + record[bits : bits + bits_size]


def _iter_wmf_elements(data: bytes) -> Iterator[tuple[int, str] | bytes]:
    position = 18
    while position + 6 <= len(data) and (size := 2 * struct.unpack_from("<I", data, position)[0]) >= 6:
        record = data[position : position + size]
        position = position + size
        if (kind := int.from_bytes(record[4:6], "little")) == 0x0521:
            (length,) = struct.unpack_from("<H", record, 6)
            (y,) = struct.unpack("<h2x", record[-4:])
            yield y, record[8 : 8 + length].decode("cp1252", "ignore")
        elif kind == 0x0A32:
            y, length, options = struct.unpack_from("<h2xHH", record, 6)
            yield y, record[22 if options & 6 else 14 :][:length].decode("cp1252", "ignore")
        elif kind in _WMF_BITMAP_OFFSETS and len(bitmap := record[_WMF_BITMAP_OFFSETS[kind] :]) > 40:
            yield bitmap
