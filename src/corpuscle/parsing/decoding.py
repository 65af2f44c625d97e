"""Decodes bytes to text. Every parser and every reader of users' files calls `decode_text`."""

import contextlib
import re
from typing import NamedTuple

import chardet

from corpuscle.parsing.context import ParseContext
from corpuscle.schemas.errors import BadRequestError

DEFAULT_CODE_PAGE = "cp1252"
_MULTIBYTE_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
_CODE_PAGES = (
    *("cp1252", "cp1250", "iso-8859-2", "cp1254", "cp1257"),
    *("cp1251", "koi8-r", "cp866", "cp1253", "cp1255", "cp1256", "cp874"),
)
# Below this, chardet's ranking of code pages is noise: it reads a Western sheet with one "£" as Thai.
_MIN_CONFIDENCE = 0.15
# Programs declare these charsets for text in their supersets.
_SUPERSETS = {"iso-8859-1": "cp1252", "gb2312": "gb18030", "ks_c_5601-1987": "cp949", "shift_jis": "cp932"}
_MARKUP_CODE_PAGE = re.compile(
    rb"""(?i)(?:charset|encoding)=["']?(windows-125[0-8]|iso-8859-(?:[2-9]|15)|koi8-[ru])\b"""
)
_ANSI_COLOR_CODE = re.compile(rb"\x1b\[[0-9;]{0,30}[mK]")  # terminal logs contain them inside words


class NotTextError(ValueError):
    def __init__(self) -> None:
        super().__init__("not text in any known encoding")


class DecodedText(NamedTuple):
    text: str
    encoding: str
    is_binary: bool = False
    is_undetected: bool = False  # `encoding` is the code page, because chardet was confident of none

    @property
    def is_garbled(self) -> bool:
        """Whether the text looks like mojibake, as UTF-8 with a stray byte does."""
        if not self.is_undetected:
            return False
        from ftfy.badness import is_bad

        return is_bad(self.text)


def decode_text(data: bytes, charset: str | None = None, code_page: str | None = None) -> DecodedText:
    """Decode `data` with its declared `charset` if it is valid in that, and otherwise as chardet detects.

    `code_page` is the only single-byte encoding to consider.
    """
    if charset:
        with contextlib.suppress(LookupError, ValueError):
            return DecodedText(data.decode(_SUPERSETS.get(charset, charset)), charset)
    candidates = (*_MULTIBYTE_ENCODINGS, *([code_page] if code_page else _CODE_PAGES))
    default_encoding = code_page or DEFAULT_CODE_PAGE
    result = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=candidates,
        no_match_encoding=default_encoding,
        compat_names=False,
    )
    detected = result["encoding"] if result["confidence"] >= _MIN_CONFIDENCE else None
    encoding = detected or default_encoding
    return DecodedText(data.decode(encoding, "replace"), encoding, result["encoding"] is None, detected is None)


def decode_input_file(data: bytes) -> str:
    """Decode a command's input file. Garbled text raises, because there is no status to record a warning in."""
    decoded = decode_text(data)
    if decoded.is_binary:
        raise NotTextError
    if decoded.is_garbled:
        raise BadRequestError("the file is not valid UTF-8, and its encoding could not be detected; save it as UTF-8")
    return normalize_newlines(decoded.text)


def decode_document(data: bytes, context: ParseContext, code_page: str | None = None) -> str:
    """Decode a document, and record in `context` if the result is garbled. `code_page` overrides the setting."""
    decoded = decode_part(_ANSI_COLOR_CODE.sub(b"", data), context, code_page=code_page)
    if decoded.is_binary:
        raise NotTextError
    return normalize_newlines(decoded.text)


def decode_part(
    data: bytes, context: ParseContext, charset: str | None = None, code_page: str | None = None
) -> DecodedText:
    """Decode with the `code_page` setting as the default, and record in `context` if the result is garbled.

    A `code_page` argument comes from the file or its format, and is trusted.
    """
    decoded = decode_text(data, charset, code_page or context.settings.code_page)
    if not data.isascii() and not code_page and decoded.encoding != charset:
        context.depends_on.add("code_page")
    if not code_page and not decoded.is_binary and decoded.is_garbled:
        context.encoding_warning = (
            f"its encoding could not be detected, and it was read as {decoded.encoding}; "
            "save it as UTF-8, or set code_page"
        )
    return decoded


def decode_markup(data: bytes, context: ParseContext) -> str:
    """Decode HTML or XML.

    Editors leave a stale charset declaration when they save as UTF-8, so the declaration only selects the code page.
    """
    declaration = _MARKUP_CODE_PAGE.search(data, 0, 2048)
    return decode_document(data, context, declaration[1].decode() if declaration else None)


def normalize_newlines(text: str) -> str:
    """Replace CRLF and CR with LF."""
    return text.replace("\r\n", "\n").replace("\r", "\n")
