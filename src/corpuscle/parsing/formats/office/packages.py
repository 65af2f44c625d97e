"""Reads properties, headers, footers, revisions and embedded files from Office, OpenDocument, iWork and EPUB files."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

from lxml import etree

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.coverage import split_into_word_runs
from corpuscle.parsing.decoding import decode_markup
from corpuscle.parsing.document import ContainerMember, ParsedFile, format_section, join_paragraphs
from corpuscle.parsing.formats.html_pages import convert_html
from corpuscle.parsing.formats.office import ole
from corpuscle.parsing.timestamps import parse_iso_time
from corpuscle.schemas.status import Status, UnreadableError

_PARSER = etree.XMLParser(resolve_entities=False, no_network=True, huge_tree=True, recover=True, remove_comments=True)
_IMAGE_PART = r"(?i)(?!docProps/|Thumbnails/|QuickLook/|preview).+\.(?:png|jpe?g|tiff?|bmp|gif|webp|[ew]mf)"
_IWORK_ENCRYPTION_TYPES = (0x636A, 0x636B)  # stored in the compression type field
_REVISIONS = {"ins": "Inserted", "del": "Deleted", "moveFrom": "Moved away", "moveTo": "Moved here"}
_BINARY_STRING = re.compile(rb"\x13[\x80-\xff]*[\0-\x7f][\0-\3](..\0\0)", re.DOTALL)
_SHEET_HEADER_FOOTER = re.compile(rb"<(?:\w+:)?headerFooter\b.*?headerFooter>", re.DOTALL)


def _get_local_name(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]


def _get_attribute(element: Any, name: str) -> str:
    return next((str(value) for key, value in element.items() if key.rpartition("}")[2] == name), "")


def _extract_runs(element: Any, include_deleted: bool = False) -> list[str]:
    """Return the text runs of an OOXML element, with a space for each tab, break or paragraph start."""
    nodes = element.iter("{*}t", "{*}tab", "{*}br", "{*}p", *(["{*}delText"] if include_deleted else []))
    return [
        node.text or "" if _get_local_name(node) in ("t", "delText") else " "
        for node in nodes
        if "math" not in node.tag
    ]


def _extract_odf_runs(element: Any) -> list[str]:
    """Return the text runs of an OpenDocument element, including the tail text of its children."""
    runs = [" " if _get_local_name(element) in ("s", "tab", "line-break", "p") else "", element.text or ""]
    for child in element:
        runs += [
            *(
                []
                if _get_local_name(child) in ("annotation", "note", "frame", "binary-data")
                else _extract_odf_runs(child)
            ),
            child.tail or "",
        ]
    return runs


def _join_runs(runs: list[str]) -> str:
    return " ".join("".join(runs).split())


def _format_annotation(label: str, author: str | None, date: str | None, text: str) -> str:
    return f"{label}{f' by {author}' if author else ''}{f' on {date[:10]}' if date else ''}: {text}" if text else ""


class OfficePackage:
    """A zip-based document whose entries are called parts."""

    def __init__(self, data: bytes, context: ParseContext) -> None:
        self._zip = zipfile.ZipFile(io.BytesIO(data))
        self._context = context
        self._names = dict.fromkeys(self._zip.namelist())
        self._unread_images = dict.fromkeys(self._find_part_names(_IMAGE_PART))
        if sum(entry.file_size for entry in self._zip.infolist()) > context.get_expansion_limit(len(data)):
            raise context.build_too_large_error("max_expansion")
        if ".iwpv2" in self._names or any(
            entry.compress_type in _IWORK_ENCRYPTION_TYPES for entry in self._zip.infolist()
        ):
            raise UnreadableError(Status.ENCRYPTED, "an encrypted iWork file, which no password list opens")
        if any(
            next(root.iter("{*}encryption-data"), None) is not None
            for root in self._parse_parts("META-INF/manifest.xml")
        ):
            raise UnreadableError(Status.ENCRYPTED, "an encrypted OpenDocument file, which no password list opens")

    def get_total_size(self, pattern: str) -> int:
        """Return the total uncompressed size, in bytes, of the parts that match `pattern`."""
        return sum(self._zip.getinfo(name).file_size for name in self._find_part_names(pattern))

    def _find_part_names(self, selector: str | list[str]) -> list[str]:
        """Return the part names that match `selector`: a pattern, or a list of names, which avoids a full scan."""
        if isinstance(selector, list):
            return [name for name in dict.fromkeys(selector) if name in self._names]
        return list(filter(re.compile(selector).fullmatch, self._names))

    def _parse_parts(self, selector: str | list[str]) -> Iterator[Any]:
        for name in self._find_part_names(selector):
            data = self._zip.read(name)
            if data.strip() and (root := etree.fromstring(data, _PARSER)) is not None:
                yield root

    def _iter_elements(self, selector: str | list[str], *tags: str) -> Iterator[Any]:
        return (
            element for root in self._parse_parts(selector) for element in root.iter(*(f"{{*}}{tag}" for tag in tags))
        )

    def _read_relationships(self, part: str) -> dict[str, str]:
        """Return the names of the parts that `part` references, keyed by relationship ID."""
        directory, name = posixpath.split(part)
        links = self._iter_elements([f"{directory}/_rels/{name}.rels"], "Relationship")
        return {
            link.get("Id"): posixpath.normpath(posixpath.join(directory, link.get("Target", ""))).lstrip("/")
            for link in links
        }

    def read_properties_and_members(self, parsed: ParsedFile) -> list[ContainerMember]:
        """Set the title, author and dates of `parsed`, and return the embedded files."""
        roots = self._parse_parts(r"docProps/core\.xml|meta\.xml|.*\.opf")
        fields = {
            _get_local_name(element): text
            for root in roots
            for element in reversed(list(root.iter()))
            if (text := (element.text or "").strip())
        }
        parsed.title = fields.get("title")
        parsed.author = fields.get("initial-creator") or fields.get("creator")
        parsed.created = parse_iso_time(fields.get("created") or fields.get("creation-date") or fields.get("date"))
        extra_metadata = {
            "modified": parse_iso_time(fields.get("modified") or fields.get("date")),
            "modified_by": fields.get("lastModifiedBy"),
        }
        extra_metadata |= {key: fields.get(key) for key in ("subject", "keywords", "description")}
        parsed.metadata |= {key: value for key, value in extra_metadata.items() if value}
        names = self._find_part_names(r"\w+/embeddings/[^/]+|Object \d+|word/[^/]+\.(?:mht|html?|rtf|docx)")
        members = (ole.unwrap_embedded_object(posixpath.basename(name), self._zip.read(name)) for name in names)
        return [member for member in members if member]

    def extract_image_text(self, parsed: ParsedFile, parts: Iterable[str] | None = None) -> str:
        """Return a Markdown section with the text of the unread images in `parts` (default: all parts)."""
        names = [name for name in (self._unread_images if parts is None else parts) if name in self._unread_images]
        if not names:
            return ""
        from corpuscle.parsing.ocr.embedded_images import extract_image_text

        for name in names:
            self._unread_images.pop(name, None)
        return extract_image_text(((posixpath.basename(n), self._zip.read(n)) for n in names), parsed, self._context)

    def iter_word_paragraphs(self) -> Iterator[list[str]]:
        """Yield the text runs of each paragraph in a Word document's body and diagrams."""
        for paragraph in self._iter_elements(r"word/(?:document\d?|diagrams/data\d*)\.xml", "p"):
            if next(paragraph.iter("{*}moveFrom", "{*}txbxContent"), None) is None:
                yield _extract_runs(paragraph)

    def render_word_notes(self) -> str:
        """Render a Word document's footnotes, endnotes, headers, footers, comments and tracked changes."""

        def iter_numbered_notes(kind: str) -> Iterator[str]:
            notes = self._iter_elements(rf"word/{kind}s\.xml", kind)
            return (
                f"[^{number}]: {text}"
                for number, text in enumerate(
                    filter(None, (_join_runs(_extract_runs(element)) for element in notes)), 1
                )
            )

        def format_element(label: str, element: Any) -> str:
            return _format_annotation(
                label,
                _get_attribute(element, "author"),
                _get_attribute(element, "date"),
                _join_runs(_extract_runs(element, True)),
            )

        header_footer_texts = (
            _join_runs(_extract_runs(paragraph_element))
            for paragraph_element in self._iter_elements(r"word/(?:header|footer)\d*\.xml", "p")
        )
        watermarks = (element.get("string") for element in self._iter_elements(r"word/header\d*\.xml", "textpath"))
        revisions = self._iter_elements(r"word/(?:document|header|footer|footnotes|endnotes)\d*\.xml", *_REVISIONS)
        return join_paragraphs(
            format_section("Footnotes", iter_numbered_notes("footnote")),
            format_section("Endnotes", iter_numbered_notes("endnote")),
            format_section("Headers and footers", dict.fromkeys([*header_footer_texts, *watermarks])),
            format_section(
                "Comments",
                (
                    format_element("Comment", element)
                    for element in self._iter_elements(r"word/comments\.xml", "comment")
                ),
            ),
            format_section(
                "Tracked changes",
                (
                    format_element(_REVISIONS[_get_local_name(element)], element)
                    for element in _merge_revisions(revisions)
                ),
            ),
        )

    def iter_slides(self) -> Iterator[tuple[list[list[str]], str, list[str]]]:
        """Yield, for each slide, its paragraphs, its speaker notes and comments as Markdown, and its related parts."""
        parts = self._read_relationships("ppt/presentation.xml")
        authors = {
            element.get("id"): element.get("name")
            for element in self._iter_elements(r"ppt/(?:commentA|a)uthors\.xml", "cmAuthor", "author")
        }
        for slide in self._iter_elements(r"ppt/presentation\.xml", "sldId"):
            if not (part := next((parts.get(value) for key, value in slide.items() if key.endswith("}id")), None)):
                continue
            related = list(self._read_relationships(part).values())
            notes_parts, comment_parts, diagrams = (
                [name for name in related if name.startswith(f"ppt/{prefix}")]
                for prefix in ("notesSlides/", "comments/", "diagrams/data")
            )
            notes = (
                paragraph_element
                for paragraph_element in self._iter_elements(notes_parts, "p")
                if paragraph_element.find("{*}r") is not None
            )
            comments = (
                _format_annotation(
                    "Comment",
                    authors.get(element.get("authorId")),
                    element.get("dt") or element.get("created"),
                    element.findtext("{*}text")
                    or _join_runs([run for body in element.findall("{*}txBody") for run in _extract_runs(body)]),
                )
                for element in self._iter_elements(comment_parts, "cm", "reply")
            )
            body = self._iter_elements([part, *diagrams], "p")
            yield (
                [
                    _extract_runs(paragraph_element)
                    for paragraph_element in body
                    if paragraph_element.find("{*}r") is not None
                ],
                join_paragraphs(
                    format_section(
                        "Speaker notes", (_join_runs(_extract_runs(paragraph_element)) for paragraph_element in notes)
                    ),
                    format_section("Comments", comments),
                ),
                related,
            )

    def iter_odf_paragraphs(self) -> Iterator[list[str]]:
        """Yield the text runs of each OpenDocument paragraph outside comments and tracked changes."""
        for paragraph in self._iter_elements(r"(?:Object \d+/)?content\.xml", "p", "h"):
            if next(paragraph.iterancestors("{*}annotation", "{*}changed-region"), None) is None:
                yield _extract_odf_runs(paragraph)

    def iter_epub_paragraphs(self) -> Iterator[list[str]]:
        """Yield the words of each line in an EPUB's HTML parts."""
        for name in self._find_part_names(r"(?i).*\.x?html?"):
            yield from split_into_word_runs(convert_html(decode_markup(self._zip.read(name), self._context)).pages[0])

    def render_odf_notes(self) -> str:
        """Render an OpenDocument file's headers, footers, comments and tracked deletions."""

        def format_element(label: str, element: Any) -> str:
            text = _join_runs(
                [
                    run
                    for paragraph_element in element.iter("{*}p", "{*}h")
                    for run in _extract_odf_runs(paragraph_element)
                ]
            )
            return _format_annotation(label, element.findtext(".//{*}creator"), element.findtext(".//{*}date"), text)

        containers = self._iter_elements(
            r"styles\.xml", "header", "footer", "header-left", "footer-left", "header-first", "footer-first"
        )
        header_footer_texts = (
            _join_runs(_extract_odf_runs(paragraph_element))
            for container in containers
            for paragraph_element in container.iter("{*}p")
            if paragraph_element.text or paragraph_element.find("{*}span") is not None
        )
        annotations = list(self._iter_elements(r"content\.xml", "annotation", "deletion"))
        return join_paragraphs(
            format_section("Headers and footers", dict.fromkeys(header_footer_texts)),
            format_section(
                "Comments",
                (
                    format_element("Comment", element)
                    for element in annotations
                    if _get_local_name(element) == "annotation"
                ),
            ),
            format_section(
                "Tracked changes",
                (
                    format_element("Deleted", element)
                    for element in annotations
                    if _get_local_name(element) == "deletion"
                ),
            ),
        )

    def iter_shared_strings(self) -> Iterator[str]:
        """Yield a workbook's shared strings, which are stored separately from its sheets."""
        yield from (_join_runs(_extract_runs(text)) for text in self._iter_elements(r"xl/sharedStrings\.xml", "si"))
        for name in self._find_part_names(r"xl/sharedStrings\.bin"):
            data = self._zip.read(name)
            end = 0
            while record := _BINARY_STRING.search(data, end):
                end = record.end() + 2 * int.from_bytes(record[1], "little")
                yield data[record.end() : end].decode("utf-16-le", "replace")

    def render_sheet_notes(self) -> str:
        """Render a workbook's comments, headers, footers, text boxes and chart text."""
        if "content.xml" in self._names:
            return self.render_odf_notes()
        parts = self._read_relationships("xl/workbook.xml")
        comments = list[str]()
        header_footer_texts = list[str]()
        for sheet in self._iter_elements(r"xl/workbook\.xml", "sheet"):
            if (part := parts.get(_get_attribute(sheet, "id"), "")) not in self._names:
                continue
            related_parts = self._read_relationships(part).values()
            comment_parts = [name for name in related_parts if "/comment" in name and name.endswith(".xml")]
            for root in self._parse_parts(comment_parts):
                authors = dict(enumerate(author.text for author in root.iter("{*}author")))
                comments += [
                    _format_annotation(
                        f"Comment on {sheet.get('name')}!{element.get('ref')}",
                        authors.get(int(element.get("authorId", 0))),
                        None,
                        _join_runs(_extract_runs(element)),
                    )
                    for element in root.iter("{*}comment")
                ]
            data = self._zip.read(part)  # searched, not parsed: a sheet can be huge
            if match := _SHEET_HEADER_FOOTER.search(data, max(0, data.rfind(b"sheetData"))):
                header_footer_texts += map(ole.strip_sheet_codes, etree.fromstring(match[0], _PARSER).itertext())
        boxes = (
            _join_runs(_extract_runs(paragraph_element))
            for paragraph_element in self._iter_elements(
                r"xl/(?:drawings/drawing|charts/chart|diagrams/data)\d*\.xml", "p"
            )
        )
        return join_paragraphs(
            format_section("Comments", comments),
            format_section("Headers and footers", dict.fromkeys(header_footer_texts)),
            format_section("Text boxes and charts", dict.fromkeys(boxes)),
        )


def _merge_revisions(revisions: Iterator[Any]) -> list[Any]:
    """Merge adjacent revisions by one author. Word splits an edit wherever the formatting or the minute changes."""
    merged: list[Any] = []
    previous = None
    for revision in revisions:
        is_continuation = previous is not None and revision.getprevious() is previous and revision.tag == previous.tag
        if is_continuation and _get_attribute(revision, "author") == _get_attribute(previous, "author"):
            merged[-1].extend(list(revision))
        else:
            merged.append(revision)
        previous = revision
    return merged
