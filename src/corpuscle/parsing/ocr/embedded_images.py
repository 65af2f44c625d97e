"""Extracts text from the images embedded in a document: scans, screenshots, tables and charts."""

import hashlib
import logging
import struct
import threading
from collections.abc import Iterable, Iterator

from cachetools import LRUCache
from PIL import Image

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.document import (
    LOW_CONFIDENCE_THRESHOLD,
    OCR_LOW_CONFIDENCE,
    OCR_OFF,
    PageText,
    ParsedFile,
    format_name_list,
    format_section,
)
from corpuscle.parsing.formats.images import convert_to_grayscale, open_image, run_ocr
from corpuscle.parsing.formats.office.drawings import parse_metafile
from corpuscle.schemas.status import UnreadableError

_logger = logging.getLogger(__name__)

MIN_IMAGE_PIXELS = 100_000  # a smaller image is a logo, an icon or a rule
_MIN_BODY_CHARS = 200
_HIGH_CONFIDENCE = 0.8
_MAX_NOISE_CHARS = 40  # OCR finds up to this much spurious low-confidence text in a photograph
_MAX_CACHED_PAGES = 1000

_ocr_cache: LRUCache[object, PageText] = LRUCache(_MAX_CACHED_PAGES)  # one letterhead is in thousands of files
_ocr_cache_lock = threading.Lock()


def read_image(image: Image.Image, context: ParseContext) -> PageText:
    """Run OCR on `image`, discarding noise. Successful results are cached by pixel hash."""
    context.depends_on.add("ocr")
    if context.settings.ocr == "off":
        return PageText("", failure_reason=OCR_OFF)
    image = convert_to_grayscale(image)
    key = hashlib.sha256(image.tobytes()).digest(), image.size, context.settings.ocr, context.settings.ocr_languages
    with _ocr_cache_lock:
        page = _ocr_cache.get(key)
    if page is None:
        page = run_ocr(image, context)
        if len(page.markdown) < _MAX_NOISE_CHARS and (page.ocr_confidence or 0) < _HIGH_CONFIDENCE:
            page = PageText("", failure_reason=page.failure_reason)
        if not page.failure_reason:
            with _ocr_cache_lock:
                _ocr_cache[key] = page
    return page


def number_images(images: Iterable[bytes]) -> Iterator[tuple[str, bytes]]:
    """Deduplicate `images` and name them by number, for formats that store no image names."""
    return ((f"picture{number}", data) for number, data in enumerate(dict.fromkeys(images), 1))


def extract_image_text(images: Iterable[tuple[str, bytes]], parsed: ParsedFile, context: ParseContext) -> str:
    """Return a Markdown section with the text of `images`, and record confidence and failures in `parsed`.

    Images below `MIN_IMAGE_PIXELS` are skipped unless the document has almost no text.
    """
    # a workbook has no pages yet
    is_nearly_empty = bool(parsed.pages) and sum(map(len, parsed.pages)) < _MIN_BODY_CHARS
    min_pixels = 0 if is_nearly_empty else MIN_IMAGE_PIXELS
    texts = []
    names_by_reason = dict[str, list[str]]()
    for name, data in images:
        for text, confidence, reason in _read_image_data(data, min_pixels, context):
            texts.append(text)
            if confidence is not None:
                parsed.metadata.setdefault("ocr", {})[name] = round(confidence, 3)
                reason = reason or (OCR_LOW_CONFIDENCE if confidence < LOW_CONFIDENCE_THRESHOLD else None)
            if reason:
                names_by_reason.setdefault(reason, []).append(name)
    parsed.needs_ocr |= OCR_OFF in names_by_reason
    for reason, names in names_by_reason.items():
        parsed.mark_partial(f"{format_name_list(list(dict.fromkeys(names)))}: {reason}")
    return format_section("Text in pictures", dict.fromkeys(texts))


def _read_image_data(data: bytes, min_pixels: int, context: ParseContext) -> Iterator[PageText]:
    try:
        if metafile := parse_metafile(data):
            yield PageText(
                metafile.text, failure_reason="its text is stored as shapes" if metafile.has_glyphs else None
            )
        for bitmap in metafile.bitmaps if metafile else [data]:
            if (image := open_image(bitmap)).width * image.height >= (MIN_IMAGE_PIXELS if metafile else min_pixels):
                yield read_image(image, context)
    except (OSError, ValueError, SyntaxError, struct.error, UnreadableError) as error:
        _logger.debug("cannot read an embedded image (%s)", type(error).__name__)
        yield PageText("", failure_reason="an unreadable picture")
