"""Parses Word, PowerPoint, OpenDocument, EPUB and the other formats that Docling converts without models.

Docling's output is compared with the file's XML, and any paragraph that it omitted is appended.
"""

import importlib
import io
import logging
import re
import warnings
from collections.abc import Iterable
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.coverage import find_missing_paragraphs, split_into_word_runs
from corpuscle.parsing.decoding import decode_document
from corpuscle.parsing.document import ParsedFile, format_section, join_paragraphs
from corpuscle.parsing.formats.office.docling_internals import get_backend
from corpuscle.parsing.formats.office.legacy import convert_with_anydoc
from corpuscle.parsing.formats.office.packages import OfficePackage
from corpuscle.parsing.xml_entities import expand_entities
from corpuscle.schemas.status import Status, UnreadableError

if TYPE_CHECKING:
    from docling_core.types.doc.document import DoclingDocument

_logger = logging.getLogger(__name__)

# Format -> (Docling input format, backend). `DocumentConverter` would import every backend and pipeline.
_BACKENDS = {
    "docx": ("docx", "msword_backend.MsWordDocumentBackend"),
    "pptx": ("pptx", "mspowerpoint_backend.MsPowerpointDocumentBackend"),
    "odt": ("odt", "opendocument_backend.OdtDocumentBackend"),
    "odp": ("odp", "opendocument_backend.OdpDocumentBackend"),
    "epub": ("epub", "epub_backend.EpubDocumentBackend"),
    "asciidoc": ("asciidoc", "asciidoc_backend.AsciiDocBackend"),
    "latex": ("latex", "latex_backend.LatexDocumentBackend"),
    "calendar": ("calendar", "calendar_backend.CalendarDocumentBackend"),
    "boxnote": ("boxnote", "boxnote_backend.BoxNoteDocumentBackend"),
    "pages": ("iwork_pages", "iwork_backend.IWorkPagesDocumentBackend"),
    "keynote": ("iwork_keynote", "iwork_backend.IWorkKeynoteDocumentBackend"),
    "numbers": ("iwork_numbers", "iwork_backend.IWorkNumbersDocumentBackend"),
    "jats": ("xml_jats", "xml.jats_backend.JatsDocumentBackend"),
    "uspto": ("xml_uspto", "xml.uspto_backend.PatentUsptoDocumentBackend"),
}
_XML_FORMATS = ("jats", "uspto")
_ALL_LAYERS = ("body", "furniture", "invisible", "notes")
_BODY_PARTS = r"word/document\d?\.xml|content\.xml|.*\.x?html?"
_MAX_DOCLING_BODY_BYTES = 3_000_000  # larger XML bodies go to anydoc, which is about 100 times faster
_XML_TAG = re.compile(r"<[^<>]*>")
_XML_BLOCK_END = re.compile(r"</(?:p|title|ref|tr|row|claim|PARA)>")
_SOURCE_WORD = re.compile(r"(\\[a-zA-Z]+(?:\{[\w:.*-]*\})?|[^\W\d_]+)")

logging.getLogger("docling").setLevel(logging.CRITICAL)  # failures are reported in the file's status
logging.getLogger("docling_core").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", module="docling")


def _convert_document(data: bytes, format: str) -> DoclingDocument:
    from docling.datamodel.base_models import InputFormat
    from docling.datamodel.document import InputDocument

    name, path = _BACKENDS[format]
    module, _, class_name = path.rpartition(".")
    backend_class = getattr(importlib.import_module(f"docling.backend.{module}"), class_name)
    source = InputDocument(io.BytesIO(data), InputFormat(name), backend_class, filename=f"file.{format}")
    if not source.valid:
        raise UnreadableError(Status.CORRUPT, f"not a valid {format} file")
    backend = get_backend(source)
    try:
        return backend.convert()  # type: ignore[no-any-return]
    finally:
        backend.unload()


def _create_serializer(document: DoclingDocument, layers: tuple[str, ...], page: int | None = None) -> Any:
    """Create a serializer without escapes or emphasis, so that grep matches AT&T, user_id and partly bold phrases."""
    from docling_core.transforms.serializer.markdown import MarkdownDocSerializer, MarkdownParams
    from docling_core.types.doc.common.content_layer import ContentLayer

    options = MarkdownParams(
        layers={ContentLayer(layer) for layer in layers},
        pages={page} if page else None,
        escape_html=False,
        escape_underscores=False,
        include_formatting=False,
        compact_tables=True,
        image_placeholder="",
    )
    return MarkdownDocSerializer(doc=document, params=options)


def _collapse_blank_lines(markdown: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", markdown).strip()


def render_docling_document(document: DoclingDocument, layers: tuple[str, ...], page: int | None = None) -> str:
    """Render the content `layers` of `document` as Markdown, for one `page` or for all."""
    return _collapse_blank_lines(_create_serializer(document, layers, page).serialize().text)


def _convert_to_pages(data: bytes, format: str, layers: tuple[str, ...]) -> list[str]:
    document = _convert_document(data, format)
    if format not in ("pptx", "odp", "keynote") or not document.pages:
        return [render_docling_document(document, layers)]
    # Serialize once, because Docling traverses the whole document to serialize a single page.
    slides = [list[str]() for _ in range(max(document.pages))]
    number = 1
    for part in _create_serializer(document, layers).get_parts():
        number = next((span.item.prov[0].page_no for span in part.spans if span.item.prov), number)
        slides[number - 1].append(part.text)
    return [_collapse_blank_lines(join_paragraphs(*parts)) for parts in slides]


def parse_package(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a .docx, .pptx, .odt, .odp or EPUB file, including its notes, images and embedded files."""
    package = OfficePackage(data, context)
    parsed = ParsedFile(format, [])
    parsed.members = package.read_properties_and_members(parsed)
    layers = ("body", "invisible") if format in ("docx", "pptx") else ("body", "invisible", "notes")
    try:
        is_long = format != "odp" and package.get_total_size(_BODY_PARTS) > _MAX_DOCLING_BODY_BYTES
        pages = [] if is_long else _convert_to_pages(data, format, layers)
    except ImportError, MemoryError:
        raise
    except Exception as error:  # Docling rejects some files that Office opens
        _logger.debug("Docling cannot convert a %s file; using the fallback parser (%s)", format, type(error).__name__)
        pages = []
    if format == "pptx":
        parts_by_slide = []
        for page, slide in zip_longest(pages, package.iter_slides()):
            body, notes, parts = slide or ([], "", [])
            parsed.pages.append(join_paragraphs(page, *find_missing_paragraphs(page or "", body), notes))
            parts_by_slide.append(parts)
        for index, parts in enumerate(parts_by_slide):
            parsed.pages[index] = join_paragraphs(parsed.pages[index], package.extract_image_text(parsed, parts))
    else:
        is_word = format == "docx"
        parsed.pages = pages or [convert_with_anydoc(data, format, with_notes=not is_word)]
        iter_paragraphs = {"docx": package.iter_word_paragraphs, "epub": package.iter_epub_paragraphs}.get(
            format, package.iter_odf_paragraphs
        )
        missing_paragraphs = find_missing_paragraphs("\n".join(parsed.pages), iter_paragraphs())
        notes = package.render_word_notes() if is_word else package.render_odf_notes()
        parsed.pages[-1] = join_paragraphs(parsed.pages[-1], format_section("Other text", missing_paragraphs), notes)
    return _append_image_text(parsed, package)


def _append_image_text(parsed: ParsedFile, package: OfficePackage) -> ParsedFile:
    if image_text := package.extract_image_text(parsed):
        parsed.pages[-1:] = [join_paragraphs(*parsed.pages[-1:], image_text)]
    return parsed


def parse_iwork(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a Pages, Keynote or Numbers file."""
    package = OfficePackage(data, context)
    return _append_image_text(ParsedFile(format, _convert_to_pages(data, format, _ALL_LAYERS)), package)


def parse_markup(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a text-based markup format. Fall back to the source text if Docling cannot convert it."""
    source = decode_document(data, context)
    try:
        (text,) = _convert_to_pages(data if format in _XML_FORMATS else source.encode(), format, _ALL_LAYERS)
    except MemoryError:
        raise
    except Exception as error:  # markup that does not parse is still text
        _logger.debug("Docling cannot convert a %s file; using its source text (%s)", format, type(error).__name__)
        return ParsedFile(format, [expand_entities(source) if format in _XML_FORMATS else source])
    words: Iterable[list[str]] = ()
    if format in _XML_FORMATS:  # Docling omits elements such as inventors, numbers and notes
        words = split_into_word_runs(expand_entities(_XML_TAG.sub(" ", _XML_BLOCK_END.sub("\n", source))))
    elif format in ("asciidoc", "latex"):  # comments and unknown macros also contain text
        lines = (_SOURCE_WORD.split(line) for line in source.split("\n"))
        words = ([word for word in line if not word.startswith("\\")] for line in lines)
    return ParsedFile(
        format,
        [join_paragraphs(text, format_section("Other text", find_missing_paragraphs(text, words))) if text else source],
    )
