"""Reads OLE compound files, which contain legacy Office documents, encrypted documents and embedded objects."""

import io
import logging
import re
import struct
from collections.abc import Iterator
from typing import Any

import olefile

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.decoding import decode_text
from corpuscle.parsing.document import ContainerMember, ParsedFile
from corpuscle.parsing.format_detection import OLE_SIGNATURE, detect_format
from corpuscle.parsing.formats.office.drawings import extract_office_images
from corpuscle.parsing.timestamps import convert_to_utc
from corpuscle.schemas.status import Status, UnreadableError

_logger = logging.getLogger(__name__)

_READ_ONLY_PASSWORD = "VelvetSweatshop"  # Excel's default, for workbooks that open without a prompt
_SECTOR_BYTES = 4096
_FREE_SECTOR = 0xFFFFFFFF
_END_OF_CHAIN = 0xFFFFFFFE
_FAT_SECTOR = 0xFFFFFFFD
_DOCUMENT_STREAMS = {"worddocument", "workbook", "book", "powerpoint document"}
_HEADER = 0x14
_FOOTER = 0x15
_CONTINUATION = 0x3C
_DRAWINGS = 0xEB
_TEXT_OBJECT = 0x1B6  # BIFF record types
_SHEET_CODES = re.compile(r'&"[^"]*"|&K\w{6}|&\d+|&[A-Z&]')


def decrypt_office_file(data: bytes, context: ParseContext) -> bytes:
    """Return the decrypted bytes of an Office file, or `data` if it is not encrypted."""
    import msoffcrypto

    try:
        if not msoffcrypto.OfficeFile(io.BytesIO(data)).is_encrypted():
            return data
    except Exception as error:  # too old or corrupt for msoffcrypto; the format's parser determines the status
        _logger.debug("msoffcrypto cannot inspect an Office file (%s)", type(error).__name__)
        if olefile.OleFileIO(io.BytesIO(data)).exists("EncryptedPackage"):
            raise UnreadableError(Status.ENCRYPTED, "needs a rights-management key") from error
        return data

    def try_password(password: str) -> bytes | None:
        file = msoffcrypto.OfficeFile(io.BytesIO(data))
        decrypted = io.BytesIO()
        try:
            file.load_key(password=password, **({"verify_password": True} if file.format == "ooxml" else {}))
            file.decrypt(decrypted)
        except (msoffcrypto.exceptions.InvalidKeyError, msoffcrypto.exceptions.DecryptionError) as error:
            _logger.debug("a password did not decrypt an Office file (%s)", type(error).__name__)
            return None
        return decrypted.getvalue()

    return try_password(_READ_ONLY_PASSWORD) or context.try_passwords(try_password)


def read_properties_and_members(data: bytes, parsed: ParsedFile) -> list[ContainerMember]:
    """Set the title, author and dates of `parsed`, and return the embedded files."""
    file = olefile.OleFileIO(io.BytesIO(data))
    summary = file.get_metadata()

    def decode_property(value: object) -> str | None:
        encoding = {-535: "utf-8", 10000: "mac-roman"}.get(summary.codepage, f"cp{summary.codepage}")
        decoded = decode_text(value, encoding).text if isinstance(value, bytes) else str(value or "")
        return decoded.strip("\0 ") or None

    parsed.title = decode_property(summary.title)
    parsed.author = decode_property(summary.author)
    parsed.created = convert_to_utc(summary.create_time)
    extra_metadata = {
        "modified": convert_to_utc(summary.last_saved_time),
        "modified_by": decode_property(summary.last_saved_by),
    }
    parsed.metadata |= {key: value for key, value in extra_metadata.items() if value}
    pool = file.root.kids_dict.get("objectpool")
    storages = [(child, [pool.name, child.name]) for child in pool.kids] if pool else []
    storages += [(child, [child.name]) for child in file.root.kids if child.name.startswith("MBD")]
    members = (
        _extract_storage_member(file, storage, path, f"object{number}")
        for number, (storage, path) in enumerate(storages, 1)
    )
    return [member for member in members if member]


def unwrap_embedded_object(name: str, data: bytes) -> ContainerMember | None:
    """Return the file inside an embedded object, or None for an object such as a control or an equation."""
    if not data.startswith(OLE_SIGNATURE):
        return ContainerMember(name, data)
    try:
        file = olefile.OleFileIO(io.BytesIO(data))
        return _extract_storage_member(file, file.root, [], name.rpartition(".")[0] or name, data)
    except (OSError, ValueError, struct.error) as error:
        _logger.debug("cannot unwrap an embedded object; using its raw bytes (%s)", type(error).__name__)
        return ContainerMember(name, data)


def _extract_storage_member(
    file: Any, storage: Any, path: list[str], stem: str, file_data: bytes | None = None
) -> ContainerMember | None:
    streams = {child.name.lower(): child for child in storage.kids}
    if "\x01ole10native" in streams:
        return unwrap_native_package(file.openstream([*path, "\x01Ole10Native"]).read(), stem)
    if wrapped := streams.get("package") or streams.get("package_stream") or streams.get("contents"):
        data = file.openstream([*path, wrapped.name]).read() if wrapped.entry_type == olefile.STGTY_STREAM else b""
        if not data.startswith((b"PK", b"%PDF")):
            return None
    elif streams.keys() & {*_DOCUMENT_STREAMS, "__properties_version1.0", "visiodocument", "encryptedpackage"}:
        data = file_data or repack_storage(file, storage, path)
    else:
        return None
    try:
        return ContainerMember(f"{stem}.{detect_format(data, stem)}", data)
    except UnreadableError:
        return ContainerMember(stem, data)


def unwrap_native_package(packet: bytes, stem: str) -> ContainerMember:
    """Return the file in an Ole10Native `packet`, which a document displays as an icon."""
    if not (header := re.match(rb"(?s).{4}\x02\x00([^\0]*)\0[^\0]*\0.{8}[^\0]*\0(.{4})", packet)):
        return ContainerMember(stem, packet[4:])
    name = header[1].decode("cp1252", "replace").rpartition("\\")[2]
    return ContainerMember(name or stem, packet[header.end() :][: int.from_bytes(header[2], "little")])


def parse_ole(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a compound file of no known document type as a container of its embedded file."""
    member = unwrap_embedded_object("object", data)
    if member is None or member.data == data:
        raise UnreadableError(Status.UNSUPPORTED, "a compound file, but not of Word, Excel, PowerPoint or Outlook")
    return ParsedFile(format, [], members=[member])


def repack_storage(file: Any, storage: Any, path: list[str]) -> bytes:
    """Serialize `storage` as a standalone compound file.

    Short streams are padded to a full sector, so that no mini stream is needed.
    """
    entries: list[list[Any]] = []  # name, type, next sibling, first child, first sector, size
    sectors = bytearray()
    fat = list[int]()

    def allocate_sectors(data: bytes) -> int:
        first = len(fat)
        sector_count = -(-len(data) // _SECTOR_BYTES)
        fat.extend([*range(first + 1, first + sector_count), _END_OF_CHAIN])
        sectors.extend(data.ljust(sector_count * _SECTOR_BYTES, b"\0"))
        return first

    def add_entry(name: str, kind: int, node: Any, node_path: list[str]) -> int:
        number = len(entries)
        entry = [name, kind, _FREE_SECTOR, _FREE_SECTOR, _END_OF_CHAIN, 0]
        entries.append(entry)
        if kind == olefile.STGTY_STREAM:
            data = file.openstream(node_path).read().ljust(_SECTOR_BYTES, b"\0")
            entry[4:] = allocate_sectors(data), len(data)
        for child_node in sorted(
            node.kids, key=lambda child_node: (len(child_node.name), child_node.name.upper()), reverse=True
        ):
            child = add_entry(child_node.name, child_node.entry_type, child_node, [*node_path, child_node.name])
            entries[child][2] = entry[3]
            entry[3] = child
        return number

    add_entry("Root Entry", olefile.STGTY_ROOT, storage, path)
    directory = b"".join(
        struct.pack("<64sHBBIII36xIQ", name.encode("utf-16-le"), 2 * len(name) + 2, kind, 1, _FREE_SECTOR, *links)
        for name, kind, *links in entries
    )
    start = allocate_sectors(directory)
    used_sector_count = len(fat)
    # the sectors that store the allocation table
    fat_sectors = range(used_sector_count, used_sector_count + -(-used_sector_count // (_SECTOR_BYTES // 4 - 1)))
    if len(fat_sectors) > 109:
        raise UnreadableError(Status.TOO_LARGE, "holds an embedded object of over 450 MB")
    fat += [_FAT_SECTOR] * len(fat_sectors)
    header = struct.pack(
        "<8s16x5H6x9I",
        OLE_SIGNATURE,
        62,
        4,
        0xFFFE,
        12,
        6,
        used_sector_count - start,
        len(fat_sectors),
        start,
        0,
        _SECTOR_BYTES,
        _END_OF_CHAIN,
        0,
        _END_OF_CHAIN,
        0,
    )
    header += struct.pack("<109I", *fat_sectors, *[_FREE_SECTOR] * (109 - len(fat_sectors)))
    return (
        header.ljust(_SECTOR_BYTES, b"\0")
        + sectors
        + struct.pack(f"<{len(fat)}I", *fat).ljust(len(fat_sectors) * _SECTOR_BYTES, b"\xff")
    )


def extract_image_text(data: bytes, parsed: ParsedFile, context: ParseContext) -> str:
    """Return a Markdown section with the text of the images in a Word, Excel or PowerPoint 97 file."""
    file = olefile.OleFileIO(io.BytesIO(data))
    streams = [file.openstream(name).read() for name in ("WordDocument", "Data", "Pictures") if file.exists(name)]
    streams.append(b"".join(body for _, body in _iter_workbook_records(file, {_DRAWINGS})))
    if not (images := [image for stream in streams for image in extract_office_images(stream)]):
        return ""
    from corpuscle.parsing.ocr import embedded_images

    return embedded_images.extract_image_text(embedded_images.number_images(images), parsed, context)


def _iter_workbook_records(file: Any, kinds: set[int]) -> Iterator[tuple[int, bytes]]:
    """Yield the .xls records whose type is in `kinds`, each followed by its continuation records."""
    stream = file.openstream("Workbook").read() if file.exists("Workbook") else b""
    position = 0
    is_selected = False
    while position + 4 <= len(stream):
        kind, size = struct.unpack_from("<HH", stream, position)
        position += 4 + size
        if is_selected := kind in kinds or (kind == _CONTINUATION and is_selected):
            yield kind, stream[position - size : position]


def extract_sheet_notes(data: bytes) -> Iterator[str]:
    """Yield the comments, text boxes, headers and footers of an .xls workbook."""
    expected_length = 0
    text = ""
    for kind, body in _iter_workbook_records(olefile.OleFileIO(io.BytesIO(data)), {_HEADER, _FOOTER, _TEXT_OBJECT}):
        if kind == _TEXT_OBJECT:  # its characters follow in continuation records
            expected_length = int.from_bytes(body[10:12], "little")
            text = ""
        elif kind == _CONTINUATION and len(text) < expected_length:
            text += _decode_biff_string(body)
            if len(text) >= expected_length:
                yield text.strip()
        elif kind != _CONTINUATION and len(body) > 3:
            yield strip_sheet_codes(_decode_biff_string(body[2:]))


def _decode_biff_string(body: bytes) -> str:
    return body[1:].decode("utf-16-le" if body[:1] == b"\1" else "latin-1", "replace")


def strip_sheet_codes(header_text: str) -> str:
    """Remove the font and field codes from a sheet's header or footer."""
    return " ".join(_SHEET_CODES.sub(lambda code: "&" if code[0] == "&&" else " ", header_text).split())
