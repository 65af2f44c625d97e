"""Parses Outlook .msg, .pst and winmail.dat files. Items are converted deterministically to MIME messages."""

import base64
import codecs
import ctypes
import email.parser
import email.utils
import functools
import importlib
import io
import logging
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote

import olefile

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.decoding import DEFAULT_CODE_PAGE, decode_document, decode_text, normalize_newlines
from corpuscle.parsing.document import ContainerMember, ParsedFile, join_paragraphs
from corpuscle.parsing.format_detection import OLE_SIGNATURE
from corpuscle.parsing.formats.html_pages import convert_html
from corpuscle.parsing.formats.mail.mime import parse_mail
from corpuscle.parsing.formats.office import ole
from corpuscle.parsing.timestamps import convert_to_utc
from corpuscle.schemas.errors import summarize_error
from corpuscle.schemas.status import Status, UnreadableError

_logger = logging.getLogger(__name__)

# MAPI property types and property tags.
_INTEGER = 0x03
_ANSI = 0x1E
_UNICODE = 0x1F
_TIME = 0x40
_CLASS = 0x001A
_SUBJECT = 0x0037
_HEADERS = 0x007D
_BODY = 0x1000
_RTF = 0x1009
_HTML = 0x1013
_ATTACHMENT_DATA = 0x3701
_ATTACH_METHOD = 0x3705
_RECIPIENT_KIND = 0x0C15
_CODE_PAGES = 0x3FFD, 0x3FDE
_SENT_TIME = 0x0039, 0x0E06, 0x3007
_FILE_NAME = 0x3707, 0x3704, 0x3001
_SENDER_NAME = (0x0042, 0x0C1A)
_SENDER_ADDRESS = (0x5D02, 0x5D01, 0x0065, 0x0C1F)
_RECIPIENT_NAME = (0x3001,)
_RECIPIENT_ADDRESS = (0x39FE, 0x3003)
_RECIPIENTS = {"To": (1, 0x0E04), "Cc": (2, 0x0E03), "Bcc": (3, 0x0E02)}  # (recipient type, tag of the display list)
_THREADING_HEADERS = {"Message-ID": 0x1035, "In-Reply-To": 0x1042, "References": 0x1039}
_TIME_RANGE = {"Start": 0x0060, "End": 0x0061}
_EMBEDDED_MESSAGE = 5
_BOUNDARY = "=_part"  # cannot occur in base64


class _MapiProperties:
    """The properties of one MAPI object, as tag -> (type, bytes)."""

    def __init__(self, values: dict[int, tuple[int, bytes]], inherited_encoding: str | None = None) -> None:
        self.values = values
        declared_encoding = next(
            (f"cp{page}" for tag in _CODE_PAGES if (page := self.get_integer(tag)) and _is_ansi(page)), None
        )
        ansi = b"\n".join(data.rstrip(b"\0") for kind, data in values.values() if kind == _ANSI)
        self.encoding: str = (
            declared_encoding
            or inherited_encoding
            or (DEFAULT_CODE_PAGE if ansi.isascii() else decode_text(ansi, code_page=DEFAULT_CODE_PAGE).encoding)
        )

    def get_bytes(self, tag: int) -> bytes:
        """Return the raw value of `tag`, or empty bytes if it is absent."""
        return self.values.get(tag, (0, b""))[1]

    def get_integer(self, tag: int) -> int:
        """Return the 32-bit value of `tag`, or 0 if it is absent."""
        return int.from_bytes(self.get_bytes(tag)[:4], "little")

    def get_text(self, *tags: int) -> str:
        """Return the first non-empty string among `tags`."""
        for kind, data in (self.values[tag] for tag in tags if tag in self.values):
            if text := data.decode("utf-16-le" if kind == _UNICODE else self.encoding, errors="replace").strip("\0"):
                return text
        return ""

    def get_time(self, *tags: int) -> datetime | None:
        """Return the first valid timestamp among `tags`, in UTC."""
        ticks = next((value for tag in tags if 0 < (value := int.from_bytes(self.get_bytes(tag), "little")) < 2**60), 0)
        return convert_to_utc(datetime(1601, 1, 1, tzinfo=UTC) + timedelta(microseconds=ticks // 10))

    def format_address(self, name_tags: tuple[int, ...], address_tags: tuple[int, ...]) -> str:
        """Format a display name and an email address for a message header."""
        name = self.get_text(*name_tags)
        candidates = [self.get_text(tag) for tag in address_tags]
        address = next(
            (address for address in candidates if "@" in address), "" if name else self.get_text(*address_tags)
        )
        if not address or name.strip("'") in ("", address):
            return address or name
        return f'"{email.utils.quote(name)}" <{address}>' if "," in name else f"{name} <{address}>"


def _is_ansi(code_page: int) -> bool:
    try:
        return codecs.lookup(f"cp{code_page}").name != "utf-8"
    except LookupError:
        return False


@dataclass
class _MapiItem:
    """A message, meeting, contact or task."""

    properties: _MapiProperties
    recipients: list[_MapiProperties]
    attachments: list[tuple[_MapiProperties, bytes | _MapiItem | None]]

    def build_mime_message(self) -> bytes:
        """Serialize the item as a multipart MIME message."""
        parts = [self._build_body()]
        for properties, content in self.attachments:
            name = properties.get_text(*_FILE_NAME) or "attachment"
            content_type = "application/octet-stream"
            if isinstance(content, _MapiItem):
                name = f"{name.removesuffix('.msg').replace('/', '_')}.eml"
                content_type = "message/rfc822"
                content = content.build_mime_message()
            elif content is None:
                content_type = "message/external-body"
            parts.append(
                (
                    f"{content_type}\nContent-Disposition: attachment; filename*=utf-8''{quote(name, safe='')}",
                    content or b"",
                )
            )
        header_lines = [
            f"{name}: {' '.join(value.split())}" for name, value in self._build_headers().items() if value.strip()
        ]
        header_lines += ["MIME-Version: 1.0", f'Content-Type: multipart/mixed; boundary="{_BOUNDARY}"', "", ""]
        body = b"".join(
            f"--{_BOUNDARY}\nContent-Type: {content_type}\nContent-Transfer-Encoding: base64\n\n".encode()
            + base64.encodebytes(data)
            + b"\n"
            for content_type, data in parts
        )
        return "\n".join(header_lines).encode() + body + f"--{_BOUNDARY}--\n".encode()

    def _build_headers(self) -> dict[str, str]:
        properties = self.properties
        sent_time = properties.get_time(*_SENT_TIME)
        subject = properties.get_text(_SUBJECT)
        headers = {
            "From": properties.format_address(_SENDER_NAME, _SENDER_ADDRESS),
            "Date": email.utils.format_datetime(sent_time) if sent_time else "",
            "Subject": subject[2:] if subject.startswith("\x01") else subject,
        }
        for name, (kind, display_tag) in _RECIPIENTS.items():
            recipients = [
                recipient for recipient in self.recipients if recipient.get_integer(_RECIPIENT_KIND) & 3 == kind
            ]
            addresses = (recipient.format_address(_RECIPIENT_NAME, _RECIPIENT_ADDRESS) for recipient in recipients)
            headers[name] = ", ".join(addresses) or properties.get_text(display_tag)
        headers |= {name: properties.get_text(tag) for name, tag in _THREADING_HEADERS.items()}
        transport_headers = email.parser.HeaderParser().parsestr(properties.get_text(_HEADERS))
        return {name: value or str(transport_headers.get(name, "")) for name, value in headers.items()}

    def _build_body(self) -> tuple[str, bytes]:
        properties = self.properties
        text = properties.get_text(_BODY)
        fields = []
        if not properties.get_text(_CLASS).lower().startswith(("ipm.note", "report.")):  # a meeting, contact or task
            fields = [
                f"{name}: {timestamp:%Y-%m-%d %H:%M} UTC"
                for name, tag in _TIME_RANGE.items()
                if (timestamp := properties.get_time(tag))
            ]
            tags = (tag for tag, (kind, _) in properties.values.items() if kind in (_ANSI, _UNICODE))
            fields += dict.fromkeys(
                properties.get_text(tag) for tag in sorted(tags) if tag >= 0x8000 or tag >> 8 == 0x3A
            )
        if not text.strip() and _HTML in properties.values:
            kind, data = properties.values[_HTML]
            html = properties.get_text(_HTML).encode() if kind == _UNICODE else data
            return "text/html", html + "<br>".join(fields).encode()
        if not text.strip() and _RTF in properties.values:
            import compressed_rtf

            text = _convert_rtf_body(compressed_rtf.decompress(properties.get_bytes(_RTF)))
        return "text/plain; charset=utf-8", join_paragraphs(text.strip(), "\n".join(filter(None, fields))).encode()


def _convert_rtf_body(rtf: bytes) -> str:
    from corpuscle.parsing.formats.office.legacy import convert_rtf

    return convert_rtf(rtf.rstrip(b"\0"))


def parse_msg(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse an Outlook .msg file."""
    file = olefile.OleFileIO(io.BytesIO(data))
    return parse_mail(_read_msg_item(file, file.root, []).build_mime_message(), format, context)


def _read_msg_item(file: Any, storage: Any, path: list[str]) -> _MapiItem:
    def read_properties(
        entry: Any, entry_path: list[str], header_bytes: int, inherited_encoding: str | None
    ) -> _MapiProperties:
        table = file.openstream([*entry_path, "__properties_version1.0"]).read()[header_bytes:]
        fixed_size_entries = struct.iter_unpack("<HH4x8s", table[: len(table) // 16 * 16])
        values = {tag: (kind, data) for kind, tag, data in fixed_size_entries if kind in (_INTEGER, _TIME)}
        for child in entry.kids:
            if (
                child.name.startswith("__substg1.0_")
                and len(child.name) == 20
                and child.entry_type == olefile.STGTY_STREAM
            ):
                values[int(child.name[12:16], 16)] = (
                    int(child.name[16:], 16),
                    file.openstream([*entry_path, child.name]).read(),
                )
        return _MapiProperties(values, inherited_encoding)

    item = _MapiItem(read_properties(storage, path, 24 if path else 32, None), [], [])
    for child in sorted(storage.kids, key=lambda child: child.name):
        entry_path = [*path, child.name]
        if child.name.startswith("__recip_"):
            item.recipients.append(read_properties(child, entry_path, 8, item.properties.encoding))
        elif child.name.startswith("__attach_"):
            attachment_properties = read_properties(child, entry_path, 8, item.properties.encoding)
            content: bytes | _MapiItem | None = (
                attachment_properties.get_bytes(_ATTACHMENT_DATA)
                if _ATTACHMENT_DATA in attachment_properties.values
                else None
            )
            if inner := child.kids_dict.get("__substg1.0_3701000d"):
                is_message = attachment_properties.get_integer(_ATTACH_METHOD) == _EMBEDDED_MESSAGE
                content = (_read_msg_item if is_message else ole.repack_storage)(file, inner, [*entry_path, inner.name])
            item.attachments.append((attachment_properties, content))
    return item


def parse_pst(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a .pst mailbox into one member per item."""
    return ParsedFile(format, [], members=_iter_pst_members(data))


def _iter_pst_members(data: bytes) -> Iterator[ContainerMember]:
    import pypff

    file = pypff.file()
    file.open_file_object(io.BytesIO(data))
    store = _read_pst_properties(file.message_store)
    # the folder that Outlook shows as the mailbox itself
    top_folder_id = int.from_bytes(store.get_bytes(0x35E0)[-4:], "little")

    def iter_folder(folder: Any, path: str) -> Iterator[ContainerMember]:
        for index in range(folder.number_of_sub_messages):
            name = f"{path}{index + 1:04}.eml"
            try:
                open_message = functools.partial(folder.get_sub_message, index)
                item = _read_pst_item(open_message(), open_message)
                member = ContainerMember(name, item.build_mime_message(), item.properties.get_time(*_SENT_TIME), "eml")
            except MemoryError:
                raise
            except Exception as error:
                _logger.debug("cannot read a PST message (%s)", type(error).__name__)
                member = ContainerMember(name, UnreadableError(Status.CORRUPT, summarize_error(error)))
            yield member
        for index in range(folder.number_of_sub_folders):
            try:
                child = folder.get_sub_folder(index)
                child_prefix = (
                    "" if child.identifier == top_folder_id else f"{(child.name or 'unnamed').replace('/', '_')}/"
                )
                yield from iter_folder(child, path + child_prefix)
            except OSError as error:
                _logger.debug("cannot read a PST folder (%s)", type(error).__name__)
                yield ContainerMember(
                    f"{path}folder {index + 1}", UnreadableError(Status.CORRUPT, summarize_error(error))
                )

    yield from iter_folder(file.root_folder, "")


def _read_pst_properties(item: Any, index: int = 0, inherited_encoding: str | None = None) -> _MapiProperties:
    entries = item.get_record_set(index).entries
    return _MapiProperties(
        {entry.entry_type: (entry.value_type, entry.data) for entry in entries if entry.data}, inherited_encoding
    )


def _read_pst_item(message: Any, open_wrapper: Callable[[], Any]) -> _MapiItem:
    message_properties = _read_pst_properties(message)
    recipient_table = message.recipients
    recipients = [
        _read_pst_properties(recipient_table, index, message_properties.encoding)
        for index in range(recipient_table.number_of_record_sets if recipient_table else 0)
    ]
    item = _MapiItem(message_properties, recipients, [])
    for attachment in message.attachments:
        properties = _read_pst_properties(attachment, 0, message_properties.encoding)
        content: bytes | _MapiItem | None
        try:
            if properties.get_integer(_ATTACH_METHOD) == _EMBEDDED_MESSAGE:
                with _open_attached_message(attachment, open_wrapper()) as inner:
                    content = _read_pst_item(inner, open_wrapper)
            else:
                content = attachment.read_buffer(attachment.size) if attachment.size else b""
        except (OSError, ValueError) as error:
            _logger.debug("cannot read a PST attachment (%s)", type(error).__name__)
            content = None
        item.attachments.append((properties, content))
    return item


@contextmanager
def _open_attached_message(attachment: Any, wrapper: Any) -> Iterator[Any]:
    """Open an attached message through libpff, whose Python binding does not expose that function.

    The first field of each binding object is its libpff handle, so the handle of `wrapper` is temporarily replaced with
    that of the attached message.
    """
    library = ctypes.PyDLL(importlib.import_module("pypff").__file__)
    attachment_handle, handle = (
        ctypes.c_void_p.from_address(id(item) + object.__basicsize__) for item in (attachment, wrapper)
    )
    message_handle = ctypes.c_void_p()
    original_handle = handle.value
    if (
        not hasattr(library, "libpff_attachment_get_item")
        or library.libpff_attachment_get_item(attachment_handle, ctypes.byref(message_handle), None) != 1
    ):
        raise OSError("cannot open the attached message")
    handle.value = message_handle.value
    try:
        yield wrapper
    finally:
        handle.value = original_handle
        library.libpff_item_free(ctypes.byref(message_handle), None)


def parse_tnef(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a TNEF (winmail.dat) file. Attachments become members."""
    from tnefparse import TNEF

    logging.getLogger("tnefparse").setLevel(logging.CRITICAL)
    packet = TNEF(data, do_checksum=False)
    bodies = (body or "" for body in (packet.body, packet.htmlbody))
    plain, html = (body if isinstance(body, str) else decode_document(body.rstrip(b"\0"), context) for body in bodies)
    text = plain or convert_html(html).pages[0] or (_convert_rtf_body(packet.rtfbody) if packet.rtfbody else "")
    return ParsedFile(
        format, [normalize_newlines(text).rstrip("\0")], members=list(map(_build_tnef_member, packet.attachments))
    )


def _build_tnef_member(file: Any) -> ContainerMember:
    try:
        name = file.long_filename()
    except UnicodeDecodeError as error:  # tnefparse decodes short names as UTF-8
        _logger.debug("TNEF attachment name is not UTF-8; decoding it with its code page (%s)", type(error).__name__)
        name = decode_text(error.object, file.codepage).text.strip("\0")
    is_object = file.data.startswith(OLE_SIGNATURE, 16)  # the signature follows a 16-byte interface ID
    return ContainerMember(name or "attachment", file.data[16:] if is_object else file.data)
