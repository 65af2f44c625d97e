"""Detects a file's format from its signature bytes. The file name only distinguishes between text formats."""

import io
import re
import zipfile

from corpuscle.schemas.status import Status, UnreadableError

OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
MBOX_ENVELOPE = rb"From [^\r\n]*\d:\d\d[^\r\n]*\r?\n(?=>?[!-9;-~]+[: ])"  # the first line of each mbox message

_SIGNATURES = {
    "pdf": rb"(?:\xef\xbb\xbf)?\s*%PDF-\d",
    "zip": rb"PK(?:\x03\x04|\x05\x06|\x07\x08)",
    "ole": re.escape(OLE_SIGNATURE),
    "rtf": rb"\s*\{\\rtf",
    "gz": rb"\x1f\x8b\x08",
    "bz2": rb"BZh\d1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "sevenzip": rb"7z\xbc\xaf\x27\x1c",
    "pst": rb"!BDN....S[MO]",
    "tnef": rb"\x78\x9f\x3e\x22",
    "image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II[*+]\x00|MM\x00[*+]|BM....\x00{4}|RIFF....WEBP|\x00{3}\x0cjP  ",
    "rar": rb"Rar!\x1a\x07",
    "mbox": MBOX_ENVELOPE,
    "tar": rb".{257}ustar(?:\x00|  \x00)",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), p) for name, p in _SIGNATURES.items()), re.DOTALL)

_OLE_STREAMS = {
    "encryptedpackage": "locked-office",
    "worddocument": "doc",
    "workbook": "xls",
    "book": "xls",
    "powerpoint document": "ppt",
    "__properties_version1.0": "msg",
}
_ZIP_PARTS = {
    "word/document.xml": "docx",
    "word/document2.xml": "docx",
    "ppt/presentation.xml": "pptx",
    "xl/workbook.xml": "xlsx",
    "xl/workbook.bin": "xlsb",
}
_ZIP_TYPES = {b".text": "odt", b".presentation": "odp", b".spreadsheet": "ods", b"epub+zip": "epub"}
_ZIP_SUFFIXES = {"pages": "pages", "key": "keynote", "numbers": "numbers"}


def _index_by_suffix(**formats: str) -> dict[str, str]:
    return {suffix: format for format, suffixes in formats.items() for suffix in suffixes.split()}


_TEXT_SUFFIXES = _index_by_suffix(
    markdown="md markdown mdx qmd rmd",
    html="html htm xhtml",
    csv="csv tsv tab psv",
    json="json jsonl ndjson geojson ipynb",
    xml="xml nxml xsd svg rss atom xbrl",
    eml="eml mht mhtml",
    mbox="mbox",
    asciidoc="adoc asciidoc",
    latex="tex latex",
    calendar="ics ical",
    boxnote="boxnote",
    text="txt text log vtt rst py js ts c h cpp java go rs rb php sh sql yaml yml toml ini vue jsx tsx patch diff",
)
_BINARY_SUFFIX = re.compile("pdf|(doc|xls|ppt)x?|od[tsp]|epub|zip|7z|t?gz|msg|pst|png|jpe?g|tiff?")

_HEADERS = re.compile(rb"(?:\xef\xbb\xbf)?(?:[!-9;-~]+:.*\r?\n(?:[ \t].*\n)*){2,}")
_MAIL_HEADER = re.compile(rb"^(from|to|subject|date|received|message-id|mime-version):", re.IGNORECASE | re.MULTILINE)
_MARKUP = re.compile(
    rb"\W*(?:(?P<html>(?:\?xml[^>]*>\s*<)?(?:!?doctype html|html|head|body|table)\b[^<]*>)|\?xml )", re.I
)


def get_suffix(name: str) -> str:
    """Return the lowercase extension of `name` without the dot, or "" if it has none."""
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return suffix.lower() if dot else ""


def detect_format(data: bytes, name: str) -> str:
    """Return the format of the file with content `data` and file name `name`."""
    suffix = get_suffix(name)
    if signature := _SIGNATURE.match(data):
        match signature.lastgroup:
            case "zip":
                return _detect_zip_format(data, suffix)
            case "ole":
                return _detect_ole_format(data)
            case "mbox" if suffix == "eml" and not re.search(b"\n" + MBOX_ENVELOPE, data):
                return "eml"  # Thunderbird saves one message with its envelope
            case "sevenzip":
                return "7z"
            case format:
                return str(format)
    suffix_format = _TEXT_SUFFIXES.get(suffix)
    if suffix_format in (None, "text") and (headers := _HEADERS.match(data, 0, 32_768)):
        header_names = {header.lower() for header in _MAIL_HEADER.findall(headers[0])}
        # A memo in a .txt file has From and To lines too.
        if len(header_names) >= 2 and (suffix_format is None or b"mime-version" in header_names):
            return "eml"
    if suffix_format:
        return suffix_format
    head = data[:1024]
    if suffix == "pdf" and b"%PDF-" in head:
        return "pdf"
    if b"<" in head[:64] and (markup := _MARKUP.match(head.replace(b"\0", b""))):
        return markup.lastgroup or "xml"
    if suffix in ("dat", "opt"):  # a load file, or else text
        return suffix
    return "csv" if suffix == "xls" else "text"  # many programs export tab-separated text as .xls


def build_not_text_error(name: str) -> UnreadableError:
    """Build the error for a file that has no known signature and is not text."""
    if _BINARY_SUFFIX.fullmatch(suffix := get_suffix(name)):
        return UnreadableError(Status.CORRUPT, f"it does not start as a .{suffix} file does")
    return UnreadableError(Status.UNSUPPORTED, "neither text nor a known document format")


def _detect_zip_format(data: bytes, suffix: str) -> str:
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except zipfile.BadZipFile as error:
        raise UnreadableError(Status.CORRUPT, "cut short or damaged: its table of contents is missing") from error
    names = set(archive.namelist())
    if "[Content_Types].xml" in names:
        for part, format in _ZIP_PARTS.items():
            if part in names:
                return format
    if "mimetype" in names and not archive.getinfo("mimetype").flag_bits & 1:
        mime_type = archive.open("mimetype").read(200)
        return next((format for marker, format in _ZIP_TYPES.items() if marker in mime_type), "zip")
    return _ZIP_SUFFIXES.get(suffix, "zip")


def _detect_ole_format(data: bytes) -> str:
    import olefile

    names = {entry.name.lower() for entry in olefile.OleFileIO(io.BytesIO(data)).root.kids}
    return next((format for stream, format in _OLE_STREAMS.items() if stream in names), "ole")
