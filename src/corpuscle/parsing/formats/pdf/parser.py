"""Parses PDF files. Each page is read from its text layer, with OCR, or with Docling's layout models."""

import functools
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime, timedelta
from typing import Any

import pypdfium2
from liteparse import LiteParse, ParsedPage

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.coverage import find_missing_paragraphs, split_into_word_runs
from corpuscle.parsing.document import (
    ContainerMember,
    PageGroup,
    PageText,
    ParsedFile,
    format_page_ranges,
    format_section,
    join_paragraphs,
)
from corpuscle.parsing.formats.images import plan_model_page_groups, run_ocr
from corpuscle.parsing.formats.pdf.page_images import (
    MAX_OCR_PIXELS,
    PdfImageReader,
    compute_area,
    get_largest_figure_area,
    open_page_objects,
)
from corpuscle.parsing.formats.pdf.text_layer import render_page
from corpuscle.parsing.timestamps import convert_to_utc
from corpuscle.schemas.errors import summarize_error
from corpuscle.schemas.status import Status, UnreadableError

_logger = logging.getLogger(__name__)

MAX_UNSPLIT_PAGES = 500  # a longer file is split across workers
_PAGES_PER_BATCH = 250
_MAX_SCAN_OVERLAY_CHARS = 1000  # a legend stamped on a full-page scan
_MAX_SPARSE_PAGE_CHARS = 400  # a running head or a caption
_MIN_TEXT_PAGE_CHARS = 100
_MIN_SCAN_COVERAGE = 0.4  # fraction of the page area that images cover
_MIN_OUTLINE_TEXT_SHAPES = 100  # letters drawn as shapes
_OCR_DPI = 200
_UNMAPPED = re.compile(r"[\x00-\x08\x0e-\x1f\x80-\x9f\ue000-\uefff\ufffd]")
_NON_LOWERCASE = re.compile(r"[^a-z]+")
_MIN_VOWEL_RATIO = 0.25  # English has 0.4
_RARE_SYMBOLS = re.compile(r"""[!"#&'+;<>?@\\^`{}~]""")
_LATIN_WORD = re.compile(r"[!-~]{4,}")
_PLAUSIBLE_WORD = re.compile(r"\W*(?:[\d\W_]+|(?=.*[aeiouyAEIOUY])(?:[A-Z]?[a-z]+|[A-Z]+)(?:\W+\w+)*)\W*")
_DATE = re.compile(r"(?:D:)?(\d{4})(\d\d)(\d\d)(\d\d)?(\d\d)?(\d\d)?(?:([+-])(\d\d)'?(\d\d)?)?")


class _PdfReader:
    """An open PDF, decrypted with the password list if necessary."""

    def __init__(self, data: bytes, context: ParseContext) -> None:
        self._data = data
        self._context = context
        self._password: str | None = None
        self._attachment_pages: list[int] = []  # pages with a file attachment annotation
        self.file: Any = self._open_document(None)
        if self.file is None:
            self.file = context.try_passwords(self._open_document)

    def _open_document(self, password: str | None) -> Any:
        self._password = password
        try:
            return pypdfium2.PdfDocument(self._data, password)
        except pypdfium2.PdfiumError as error:
            if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
                return None
            if error.err_code == pypdfium2.raw.FPDF_ERR_SECURITY:
                raise UnreadableError(Status.ENCRYPTED, "needs a certificate or a rights-management key") from error
            is_truncated = b"%%EOF" not in self._data[-2048:]
            raise UnreadableError(
                Status.CORRUPT, "the PDF is cut short" if is_truncated else summarize_error(error)
            ) from error

    def close(self) -> None:
        """Close the PDF."""
        self.file.close()

    def _extract_text_layers(self, numbers: Sequence[int]) -> dict[int, ParsedPage]:
        parser = LiteParse(
            target_pages=format_page_ranges(numbers),
            password=self._password,
            ocr_enabled=False,
            output_format="markdown",
            image_mode="placeholder",
            keep_headers_footers=True,
            keep_clipped_text=True,
            preserve_very_small_text=True,
            extract_blocks=True,
            extract_annotations=True,
            extract_form_fields=True,
            continue_on_page_error=True,
            max_pages=2**31 - 1,  # the default silently stops at 1,000 pages
            num_workers=1,
            quiet=True,
        )
        return {page.page_num: page for page in parser.parse(self._data).pages}

    def read_pages(self, numbers: Sequence[int]) -> tuple[dict[int, PageText], list[PageGroup]]:
        """Return the pages with the 1-based `numbers`, except those in the returned groups for other workers."""
        pages: dict[int, PageText] = {}
        scanned_numbers = []
        layout_numbers = []
        notes = {}
        mode = self._context.settings.pdf_mode
        figure_areas = {}
        for start in range(0, len(numbers), _PAGES_PER_BATCH):
            batch = numbers[start : start + _PAGES_PER_BATCH]
            layers = self._extract_text_layers(batch)
            for number in batch:
                if (layer := layers.get(number)) is None:
                    pages[number] = PageText("", failure_reason="unreadable")
                    continue
                markdown, is_complex = render_page(layer, functools.partial(self._extract_raw_text, number))
                notes[number] = _render_annotations(layer)
                if any(
                    annotation.subtype.lower().replace("_", "") == "fileattachment"
                    for annotation in layer.annotations or ()
                ):
                    self._attachment_pages.append(number)
                pages[number] = PageText(markdown)
                if is_garbage(layer.text) or self._is_scan(number, layer):
                    scanned_numbers.append(number)
                    continue
                figure_areas[number] = get_largest_figure_area(layer)
                if markdown and (mode == "accurate" or (mode == "auto" and is_complex)):
                    layout_numbers.append(number)
            self._context.reset_timeout()
        image_reader = PdfImageReader(self.file, self._data, self._context)
        image_keys = image_reader.find_images(figure_areas)
        if scanned_numbers or image_keys:
            self._context.depends_on.add("ocr")
        key_counts = Counter(key for keys in image_keys.values() for key in keys)
        unique_image_numbers = [
            number for number, keys in image_keys.items() if min(key_counts[key] for key in keys) == 1
        ]
        ocr_numbers = scanned_numbers + unique_image_numbers if self._context.settings.ocr != "off" else []
        model_numbers = sorted({*layout_numbers, *ocr_numbers})
        if groups := plan_model_page_groups(model_numbers, self._context):
            for number in model_numbers:
                del pages[number]
        for number in scanned_numbers:
            if number in pages:
                pages[number] = self._recognize_page(number, pages[number].markdown)
        if layout_numbers and not groups:
            from corpuscle.parsing.formats.pdf.docling_layout import convert_pages_with_docling

            pages |= convert_pages_with_docling(
                self.file, {number: pages[number].markdown for number in layout_numbers}, self._context
            )
        for number in image_keys.keys() & pages.keys():
            merged = _merge_ocr_text(pages[number].markdown, image_reader.read_images(number, image_keys[number]))
            pages[number] = merged._replace(failure_reason=pages[number].failure_reason or merged.failure_reason)
        annotated_pages = {
            number: page._replace(markdown=join_paragraphs(page.markdown, notes.get(number)))
            for number, page in pages.items()
        }
        return annotated_pages, groups

    def _extract_raw_text(self, number: int) -> str:
        with closing(self.file[number - 1]) as page:
            return str(page.get_textpage().get_text_range())

    def _is_scan(self, number: int, layer: ParsedPage) -> bool:
        """Return whether the page probably displays text that its text layer lacks."""
        character_count = sum(len(item.text) for item in layer.text_items)
        if character_count > _MAX_SCAN_OVERLAY_CHARS:
            return False
        with closing(self.file[number - 1]) as page, open_page_objects(page) as (images, shape_count):
            image_areas = [compute_area(image.bounds) for image in images]
        if not character_count:
            return bool(image_areas or shape_count)
        coverage = sum(image_areas) / max(1, layer.width * layer.height)
        if character_count > _MAX_SPARSE_PAGE_CHARS:
            return coverage > 2 * _MIN_SCAN_COVERAGE
        return coverage > _MIN_SCAN_COVERAGE or (
            character_count < _MIN_TEXT_PAGE_CHARS and (coverage > 0.1 or shape_count > _MIN_OUTLINE_TEXT_SHAPES)
        )

    def _recognize_page(self, number: int, layer_text: str) -> PageText:
        try:
            with closing(self.file[number - 1]) as page:
                width, height = page.get_size()
                scale = min(_OCR_DPI / 72, (MAX_OCR_PIXELS / max(1, width * height)) ** 0.5)
                ocr_page = run_ocr(page.render(scale, grayscale=True).to_pil(), self._context)
        except pypdfium2.PdfiumError as error:
            _logger.debug("cannot render page %d for OCR (%s)", number, type(error).__name__)
            return PageText(layer_text, failure_reason="unreadable")
        if is_garbage(layer_text):
            # Codes and identifiers also look like garbage. If OCR agrees with the text layer, the layer is exact.
            ocr_words = ocr_page.markdown.split()
            matches_layer = sum(word in layer_text for word in ocr_words) > len(ocr_words) / 2
            if matches_layer or not ocr_page.markdown:
                return PageText(layer_text, failure_reason=ocr_page.failure_reason)
            return ocr_page
        return _merge_ocr_text(layer_text, [ocr_page]) if layer_text else ocr_page

    def _iter_raw_attachments(self) -> Iterator[Any]:
        yield from map(self.file.get_attachment, range(self.file.count_attachments()))
        raw = pypdfium2.raw
        must_scan_all_pages = not self._attachment_pages and b"/FileAttachment" in self._data
        for number in range(1, len(self.file) + 1) if must_scan_all_pages else self._attachment_pages:
            with closing(self.file[number - 1]) as page:
                for index in range(raw.FPDFPage_GetAnnotCount(page)):
                    annotation = raw.FPDFPage_GetAnnot(page, index)
                    if handle := raw.FPDFAnnot_GetFileAttachment(annotation):
                        yield pypdfium2.PdfAttachment(handle, self.file)
                    raw.FPDFPage_CloseAnnot(annotation)

    def iter_attachments(self) -> Iterator[ContainerMember]:
        """Yield the embedded files and the files in attachment annotations."""
        for attachment in self._iter_raw_attachments():
            name = attachment.get_name().replace("\\", "/").rpartition("/")[2] or "attachment"
            try:
                yield ContainerMember(name, bytes(attachment.get_data()))
            except pypdfium2.PdfiumError as error:
                _logger.debug("cannot read a PDF attachment (%s)", type(error).__name__)
                yield ContainerMember(name, UnreadableError(Status.CORRUPT, summarize_error(error)))


def _merge_ocr_text(layer_text: str, ocr_pages: list[PageText]) -> PageText:
    """Append the OCR lines that `layer_text` lacks. The text layer is exact, so OCR never replaces it."""
    lines = split_into_word_runs("\n".join(page.markdown for page in ocr_pages))
    confidence = min((page.ocr_confidence for page in ocr_pages if page.ocr_confidence is not None), default=None)
    return PageText(
        join_paragraphs(layer_text, *find_missing_paragraphs(layer_text, lines)),
        confidence,
        next((page.failure_reason for page in ocr_pages if page.failure_reason), None),
    )


def is_garbage(text: str) -> bool:
    """Return whether `text` appears to come from fonts with a missing or incorrect Unicode mapping."""
    sample = " ".join(text.split())[:3000]
    if len(_UNMAPPED.findall(sample)) > max(5, 0.1 * len(sample)):
        return True
    if len(_RARE_SYMBOLS.findall(sample)) > max(10, 0.15 * len(sample)):
        return True
    lowercase = _NON_LOWERCASE.sub("", sample)
    is_mostly_lowercase = len(lowercase) > max(50, len(sample) / 2)
    if is_mostly_lowercase and sum(map(lowercase.count, "aeiouy")) < _MIN_VOWEL_RATIO * len(lowercase):
        return True
    words = [word[:30] for word in sample.split()[:120] if _LATIN_WORD.fullmatch(word)]
    implausible_chars = sum(len(word) for word in words if not _PLAUSIBLE_WORD.fullmatch(word))
    return implausible_chars > max(40, sum(map(len, words)) / 2, len(sample) / 20)


def _render_annotations(page: ParsedPage) -> str:
    fields = (
        f"{field.alternate_name or field.name or 'Field'}: {value}"
        for field in page.form_fields or ()
        if (value := ", ".join(field.selected_options) or field.value) and value != "Off"
    )
    comments = (
        f"Comment{f' by {annotation.title}' if annotation.title else ''}: {' '.join(annotation.contents.split())}"
        for annotation in page.annotations or ()
        if annotation.contents and annotation.subtype.lower() not in ("link", "widget", "popup")
    )
    return join_paragraphs(format_section("Form fields", dict.fromkeys(fields)), format_section("Comments", comments))


def _parse_pdf_date(text: str) -> datetime | None:
    if not (match := _DATE.match(text)):
        return None
    year, month, day, hour, minute, second, sign, hours, minutes = match.groups("0")
    utc_offset = timedelta(hours=int(hours), minutes=int(minutes)) * (-1 if sign == "-" else 1)
    try:
        return convert_to_utc(
            datetime(int(year), int(month), int(day), int(hour), int(minute), int(second)) - utc_offset
        )
    except ValueError, OverflowError:
        return None


def parse_pdf(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a PDF. Attachments become members, and pages may be deferred to other workers."""
    context.depends_on.add("pdf")
    with closing(_PdfReader(data, context)) as pdf:
        numbers = list(range(1, len(pdf.file) + 1))
        try:
            properties = {key: value.strip() for key, value in pdf.file.get_metadata_dict(skip_empty=True).items()}
        except UnicodeDecodeError as error:
            _logger.debug("cannot decode the PDF's metadata (%s)", type(error).__name__)
            properties = {}
        parsed = ParsedFile(
            format, [""] * len(numbers), title=properties.get("Title") or None, author=properties.get("Author") or None
        )
        parsed.created = _parse_pdf_date(properties.get("CreationDate", ""))
        extra_metadata = {
            "modified": _parse_pdf_date(properties.get("ModDate", "")),
            "subject": properties.get("Subject"),
            "keywords": properties.get("Keywords"),
        }
        parsed.metadata = {key: value for key, value in extra_metadata.items() if value}
        if context.may_defer and len(numbers) > MAX_UNSPLIT_PAGES:
            with closing(pdf.file[len(numbers) // 2]) as page:
                needs_model = (
                    context.settings.pdf_mode != "fast" or page.get_textpage().count_chars() < _MIN_TEXT_PAGE_CHARS
                )
            starts = range(0, len(numbers), _PAGES_PER_BATCH)
            text_groups = [PageGroup(numbers[start : start + _PAGES_PER_BATCH], False) for start in starts]
            parsed.deferred = (plan_model_page_groups(numbers, context) if needs_model else []) or text_groups
        elif numbers:
            pages, parsed.deferred = pdf.read_pages(numbers)
            parsed.set_pages(pages)
        parsed.members = list(pdf.iter_attachments())
        if pdf.file.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
            parsed.mark_partial("it is a dynamic XFA form, whose fields are not read; print it to PDF")
        if data.find(b"endobj", max(0, data.rfind(b"%%EOF"))) >= 0:
            parsed.mark_partial("the PDF is cut short, so pages or later changes may be missing")
    return parsed


def read_pages(data: bytes, numbers: list[int], context: ParseContext) -> dict[int, PageText]:
    """Read the deferred pages with the 1-based `numbers`."""
    with closing(_PdfReader(data, context)) as pdf:
        return pdf.read_pages(numbers)[0]
