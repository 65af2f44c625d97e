"""Parses MIME messages and mbox files."""

import contextlib
import email.errors
import email.header
import email.message
import email.utils
import mimetypes
import re
import warnings
from collections.abc import Iterator
from datetime import datetime

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.decoding import decode_document, decode_part, decode_text, normalize_newlines
from corpuscle.parsing.document import ContainerMember, ParsedFile, join_paragraphs
from corpuscle.parsing.format_detection import MBOX_ENVELOPE
from corpuscle.parsing.formats.html_pages import append_image_text, convert_html
from corpuscle.parsing.timestamps import convert_to_utc
from corpuscle.schemas.status import Status, UnreadableError

# Notes and Exchange exports store full names, and sometimes the only Bcc list, in the X- headers.
_TEXT_HEADERS = ("From", "Sender", "Reply-To", "To", "Cc", "Bcc", "Date", "Subject", "X-From", "X-To", "X-cc", "X-bcc")
_METADATA_HEADERS = (
    *_TEXT_HEADERS,
    "Message-ID",
    "In-Reply-To",
    "References",
    "Thread-Index",
    "X-Folder",
    "X-Gmail-Labels",
)
_STRUCTURAL_DEFECTS = (
    email.errors.StartBoundaryNotFoundDefect,
    email.errors.CloseBoundaryNotFoundDefect,
    email.errors.NoBoundaryInMultipartDefect,
    email.errors.InvalidBase64LengthDefect,
)
_ENCODED_WORDS = re.compile(r"=\?[^?\s]+\?[bBqQ]\?[^?]*\?=(?:\s*=\?[^?\s]+\?[bBqQ]\?[^?]*\?=)*")
_MESSAGE_START = re.compile(
    rb"^(?:%s|From \S+ +\w{3},? [^\r\n]*\d:\d\d[^\r\n]*\d{4}\r?\n)" % MBOX_ENVELOPE, re.MULTILINE
)
_QUOTED_FROM = re.compile(rb"^>(>*From )", re.MULTILINE)
_MIME_TYPES = mimetypes.MimeTypes()  # ignores the host's MIME database, so member names are the same on every host
_WORD = re.compile(r"[^\W\d_]{3,}|\d+")
_MARKUP = re.compile(r"\]\([^)\s]*\)|^[\s>]*\d+\. ")  # a link's target, and a list item's number


class _MimePart(email.message.Message):
    def get_content_type(self) -> str:
        """Return the content type with `message/` masked, so that the parser preserves an attached message's bytes."""
        return re.sub("^message/", "attached/", super().get_content_type())


def parse_mail(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a MIME message. Attachments become members."""
    message = email.message_from_bytes(data.removeprefix(b"\xef\xbb\xbf").lstrip(b"\r\n"), _MimePart)
    if not message.keys():
        return ParsedFile("text", [decode_document(data, context)])
    raw_headers: dict[str, list[str]] = {}
    for name, value in message.raw_items():
        raw_headers.setdefault(name.lower(), []).append(value)
    headers = {
        key: text
        for key in map(str.lower, _METADATA_HEADERS)
        if (text := ", ".join(map(_decode_header, raw_headers.get(key, ()))))
    }
    members: list[ContainerMember] = []
    html_bodies: list[str] = []
    body = _extract_body(message, members, html_bodies, context)
    lines = [f"{name}: {headers[name.lower()]}" for name in _TEXT_HEADERS if name.lower() in headers]
    lines += [f"Attachments: {', '.join(member.name for member in members)}"] if members else []
    parsed = ParsedFile(
        format,
        [join_paragraphs("\n".join(lines), body) + "\n"],
        title=headers.get("subject"),
        author=headers.get("from"),
        created=parse_mail_date(headers.get("date", "")),
        metadata=headers,
        members=members,
    )
    append_image_text("".join(html_bodies), parsed, context)
    if any(isinstance(defect, _STRUCTURAL_DEFECTS) for part in message.walk() for defect in part.defects):
        parsed.mark_partial("the message is cut short or its parts are damaged")
    return parsed


def parse_mail_date(text: str) -> datetime | None:
    """Parse a Date header as UTC. Return None if it is incomplete or ambiguous."""
    if not text or re.search(r"(?<![\w:+-])0\d{3} +\d+:", text):  # the standard library reads the year 0002 as 2002
        return None
    if re.fullmatch(r"(\w+, *)?\d+ \w{3} \d+ [\d:]+ ([+-]\d{4}|[A-Z]{1,3}T|UTC)( \(.*\))?", text):
        with contextlib.suppress(ValueError, OverflowError):
            return convert_to_utc(email.utils.parsedate_to_datetime(text))
    from dateutil import parser

    zone_offsets = {
        f"{zone}{kind}T": 3600 * (daylight_offset - hours)
        for hours, zone in enumerate("ECMP", 5)
        for daylight_offset, kind in enumerate("SD")
    }
    text = re.sub(r"\(.*\)|(?:GMT|UTC)(?=[+-]\d)", "", text)
    day_first = (False, False) if re.match(r"\d{4}-", text) else (False, True)
    try:
        with warnings.catch_warnings(action="ignore"):
            candidates = {
                parser.parse(text, default=default, dayfirst=order, tzinfos=zone_offsets)
                for default, order in zip((datetime(2000, 1, 1), datetime(2004, 3, 2)), day_first, strict=True)
            }
        return convert_to_utc(candidates.pop()) if len(candidates) == 1 else None
    except ValueError, OverflowError:
        return None


def _decode_header(value: str) -> str:
    def decode_words(words: re.Match[str]) -> str:
        try:
            parts = email.header.decode_header(words[0])
        except email.errors.HeaderParseError:
            return words[0]
        return "".join(part if isinstance(part, str) else decode_text(part, charset).text for part, charset in parts)

    if not value.isascii():
        value = decode_text(value.encode(errors="surrogateescape"), "utf-8").text
    return " ".join(_ENCODED_WORDS.sub(decode_words, " ".join(value.split())).split())


def _get_file_name(part: email.message.Message) -> str:
    decoded_headers = email.message.Message()  # the methods of `part` would replace raw 8-bit characters in names
    for name, value in part.raw_items():
        if name.lower() in ("content-type", "content-disposition"):
            decoded_headers[name] = decode_text(value.encode(errors="surrogateescape"), "utf-8").text
    return _decode_header(decoded_headers.get_filename() or "").replace("\\", "/").rpartition("/")[2]


def _extract_body(
    part: email.message.Message, members: list[ContainerMember], html_bodies: list[str], context: ParseContext
) -> str:
    """Return the text of `part`. Append its attachments to `members`, and its HTML source to `html_bodies`."""
    content_type = part.get_content_type()
    if part.is_multipart():
        children: list[email.message.Message] = part.get_payload()  # type: ignore[assignment]
        if content_type == "multipart/encrypted":
            members.append(ContainerMember("encrypted.asc", UnreadableError(Status.ENCRYPTED, "needs a PGP key")))
            return ""
        texts = [_extract_body(child, members, html_bodies, context) for child in children]
        return _merge_alternatives(texts) if content_type == "multipart/alternative" else join_paragraphs(*texts)
    data: bytes = part.get_payload(decode=True) or b""  # type: ignore[assignment]
    name = _get_file_name(part)
    is_text = (
        content_type in ("text/plain", "text/html", "text/enriched", "attached/delivery-status")
        or "multipart/" in content_type
    )
    if is_text and not name and part.get_content_disposition() != "attachment":
        text = normalize_newlines(decode_part(data, context, part.get_content_charset()).text)
        if content_type == "text/html":
            html_bodies.append(text)
            text = convert_html(text).pages[0]
        return text.strip("\n").rstrip()
    if content_type == "attached/rfc822":
        members.append(
            ContainerMember(name or "message.eml", data, format=None if data.startswith(b"\xd0\xcf") else "eml")
        )
    elif content_type == "attached/external-body":
        members.append(
            ContainerMember(name or "attachment", UnreadableError(Status.UNSUPPORTED, "its bytes are not in the mail"))
        )
    elif content_type.endswith("pkcs7-mime") and part.get_param("smime-type") != "signed-data":
        members.append(ContainerMember(name or "smime.p7m", UnreadableError(Status.ENCRYPTED, "needs an S/MIME key")))
    else:
        members.append(ContainerMember(name or f"attachment{_MIME_TYPES.guess_extension(content_type) or ''}", data))
    return ""


def _merge_alternatives(alternatives: list[str]) -> str:
    """Return the first non-empty alternative, followed by the lines of later ones that contain new words."""
    first, *others = [alternative for alternative in alternatives if alternative] or [""]
    known_words = set(_WORD.findall(first.lower()))
    lines = (line for other in others for line in other.split("\n"))
    return join_paragraphs(
        first, *(line for line in lines if set(_WORD.findall(_MARKUP.sub("", line).lower())) - known_words)
    )


def parse_mbox(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse an mbox file into one member per message."""
    return ParsedFile(format, [], members=_iter_mbox_messages(data))


def _iter_mbox_messages(data: bytes) -> Iterator[ContainerMember]:
    """Yield the messages, named by position, so that appending a message renames no other."""
    start = number = 0
    for envelope in [*_MESSAGE_START.finditer(data), None]:
        message = data[start : envelope.start() if envelope else len(data)]
        if start or message.strip():
            number += 1
            if message.endswith((b"\r\n\r\n", b"\n\n")):  # the blank line belongs to the mailbox
                message = message[:-1].removesuffix(b"\r")
            message = _QUOTED_FROM.sub(rb"\1", message) if b">From " in message else message
            yield ContainerMember(f"{number:04}.eml", message, format="eml")
        start = envelope.end() if envelope else start
