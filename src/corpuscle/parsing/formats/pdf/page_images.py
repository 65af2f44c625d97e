"""Finds the images on PDF pages that may contain text missing from the text layer."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import pypdfium2
from liteparse import ParsedPage
from PIL import Image
from pypdfium2 import raw

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.document import PageText
from corpuscle.parsing.formats.images import convert_to_grayscale
from corpuscle.parsing.ocr.embedded_images import MIN_IMAGE_PIXELS, read_image

_logger = logging.getLogger(__name__)

MAX_OCR_PIXELS = 25_000_000
_MIN_IMAGE_AREA = 12_000  # square points: two lines across a page
_MIN_AREA_PER_CHARACTER = 500  # an image under denser text is a background, or a scan that already has OCR text
_MAX_FORM_DEPTH = 15
# An image's dictionary belongs to a stream, so it is never compressed or encrypted.
_WIDTH, _HEIGHT = (re.compile(rb"/%s\s+(\d{1,9})(\s+\d+\s+R)?" % side) for side in (b"Width", b"Height"))
_UNKNOWN_WIDTH = -1

Bounds = tuple[float, float, float, float]  # left, bottom, right, top


class PositionedImage(NamedTuple):
    image: Any
    bounds: Bounds


def compute_area(bounds: Bounds) -> float:
    """Return the area of `bounds` in square points."""
    return (bounds[2] - bounds[0]) * (bounds[3] - bounds[1])


@contextmanager
def open_page_objects(page: Any) -> Iterator[tuple[list[PositionedImage], int]]:
    """Yield the images on `page`, including those in stamp annotations, and the number of other objects."""
    images = []
    shape_count = 0

    # pypdfium2's traversal creates a Python object per glyph, which is slower than extracting the page's text.
    def visit_objects(parts: Iterator[Any], matrix: Any, depth: int, stamp_bounds: Bounds | None = None) -> None:
        nonlocal shape_count
        for part in parts:
            if (kind := raw.FPDFPageObj_GetType(part)) == raw.FPDF_PAGEOBJ_IMAGE:
                image = pypdfium2.PdfObject(part, page=page, pdf=page.pdf)
                images.append(PositionedImage(image, stamp_bounds or matrix.on_rect(*image.get_bounds())))
            elif kind == raw.FPDF_PAGEOBJ_FORM and depth < _MAX_FORM_DEPTH:
                inner = (raw.FPDFFormObj_GetObject(part, index) for index in range(raw.FPDFFormObj_CountObjects(part)))
                visit_objects(
                    inner, pypdfium2.PdfObject(part, page=page).get_matrix().multiply(matrix), depth + 1, stamp_bounds
                )
            else:
                shape_count += 1

    handle = page.raw
    identity = pypdfium2.PdfMatrix()
    annotations = [raw.FPDFPage_GetAnnot(handle, index) for index in range(raw.FPDFPage_GetAnnotCount(handle))]
    try:
        visit_objects(
            (raw.FPDFPage_GetObject(handle, index) for index in range(raw.FPDFPage_CountObjects(handle))), identity, 0
        )
        for annotation in annotations:
            is_stamp = raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_STAMP
            if is_stamp and raw.FPDFAnnot_GetRect(annotation, box := raw.FS_RECTF()):
                parts = (
                    raw.FPDFAnnot_GetObject(annotation, index)
                    for index in range(raw.FPDFAnnot_GetObjectCount(annotation))
                )
                visit_objects(parts, identity, 0, identity.on_rect(box.left, box.bottom, box.right, box.top))
        yield images, shape_count
    finally:
        for annotation in annotations:
            raw.FPDFPage_CloseAnnot(annotation)


class _MergedImage(NamedTuple):
    """An image reassembled from the strips that printer drivers split it into."""

    strips: list[PositionedImage]
    bounds: Bounds

    @property
    def key(self) -> bytes:
        digest = hashlib.sha256(repr(self.bounds).encode())
        for strip in self.strips:
            digest.update(strip.image.get_data())
        return digest.digest()

    @property
    def pixel_count(self) -> int:
        return sum(width * height for width, height in (strip.image.get_px_size() for strip in self.strips))

    def render_image(self) -> Image.Image:
        """Render the strips as one grayscale image of at most `MAX_OCR_PIXELS` pixels."""
        left, bottom, right, top = self.bounds
        scale = (min(self.pixel_count, MAX_OCR_PIXELS) / compute_area(self.bounds)) ** 0.5
        canvas = Image.new("L", (round((right - left) * scale), round((top - bottom) * scale)), "white")
        for image, bounds in self.strips:
            x, x_end = (round((edge - left) * scale) for edge in bounds[::2])
            y_end, y = (round((top - edge) * scale) for edge in bounds[1::2])
            if x_end > x and y_end > y:
                canvas.paste(
                    convert_to_grayscale(image.get_bitmap(render=True).to_pil()).resize((x_end - x, y_end - y)), (x, y)
                )
        return canvas


def _is_adjacent_strip(previous_bounds: Bounds, bounds: Bounds) -> bool:
    left, bottom, right, top = bounds
    vertical_gap = min(abs(previous_bounds[1] - top), abs(previous_bounds[3] - bottom))
    return abs(previous_bounds[0] - left) + abs(previous_bounds[2] - right) + vertical_gap < 1.5


def _merge_strips(positioned_images: list[PositionedImage]) -> list[_MergedImage]:
    merged_images: list[_MergedImage] = []
    for strip in positioned_images:
        left, bottom, right, top = strip.bounds
        previous_bounds = merged_images[-1].bounds if merged_images else None
        if previous_bounds and _is_adjacent_strip(previous_bounds, strip.bounds):
            merged_images[-1].strips.append(strip)
            merged_images[-1] = merged_images[-1]._replace(
                bounds=(left, min(bottom, previous_bounds[1]), right, max(top, previous_bounds[3]))
            )
        else:
            merged_images.append(_MergedImage([strip], strip.bounds))
    return merged_images


def get_largest_figure_area(layer: ParsedPage) -> float:
    """Return the area of the largest figure block in `layer`, or 0 if there is none."""
    boxes = (block.bbox for block in layer.blocks or () if block.kind == "figure")
    return max((box.width * box.height for box in boxes if box), default=0)


def _scan_image_widths(data: bytes) -> set[int]:
    """Return the pixel widths of the images in `data` that are large enough for OCR, alone or as strips."""
    widths = _WIDTH.findall(data)
    heights = _HEIGHT.findall(data)
    if len(widths) != len(heights) or any(is_indirect for _, is_indirect in widths + heights):
        return {_UNKNOWN_WIDTH}
    sizes = [(int(width), int(height)) for (width, _), (height, _) in zip(widths, heights, strict=True)]
    strip_counts = Counter(width for width, height in sizes if height < width / 10 and width**2 >= MIN_IMAGE_PIXELS)
    return {width for width, height in sizes if width * height >= MIN_IMAGE_PIXELS or strip_counts[width] > 2}


class PdfImageReader:
    """Finds the images of one PDF, and runs OCR once per distinct image."""

    def __init__(self, file: Any, data: bytes, context: ParseContext) -> None:
        self._file = file
        self._context = context
        self._unseen_widths = _scan_image_widths(data)
        self._text_by_key: dict[bytes, PageText] = {}

    def _iter_page_images(self, number: int) -> Iterator[_MergedImage]:
        with closing(self._file[number - 1]) as page, open_page_objects(page) as (positioned_images, _):
            self._context.reset_timeout()
            self._unseen_widths -= {positioned.image.get_px_size()[0] for positioned in positioned_images}
            large_images = [
                image
                for image in _merge_strips(positioned_images)
                if compute_area(image.bounds) >= _MIN_IMAGE_AREA and image.pixel_count >= MIN_IMAGE_PIXELS
            ]
            text_page = page.get_textpage() if large_images else None
            if not text_page:
                return
            for merged_image in large_images:
                character_count = len(text_page.get_text_bounded(*merged_image.bounds))
                if character_count * _MIN_AREA_PER_CHARACTER < compute_area(merged_image.bounds):
                    yield merged_image

    def find_images(self, figure_areas: dict[int, float]) -> dict[int, list[bytes]]:
        """Return the image keys of each page. A repeated image, such as a letterhead, has one key.

        `figure_areas` has the area of each page's largest figure according to LiteParse, which misses images in forms,
        stamps and strips. Inspecting a page adds 20% to its parse time, so pages without a large figure are inspected
        only while `_unseen_widths` is not empty.
        """
        sorted_numbers = sorted(figure_areas, key=figure_areas.__getitem__, reverse=True)
        numbers = (
            number for number in sorted_numbers if figure_areas[number] >= _MIN_IMAGE_AREA or self._unseen_widths
        )
        return {
            number: keys
            for number in numbers
            if (keys := [merged_image.key for merged_image in self._iter_page_images(number)])
        }

    def read_images(self, number: int, keys: list[bytes]) -> list[PageText]:
        """Return the OCR result for each of the image `keys` on page `number`."""
        for merged_image in self._iter_page_images(number) if any(key not in self._text_by_key for key in keys) else ():
            if (key := merged_image.key) not in self._text_by_key:
                try:
                    self._text_by_key[key] = read_image(merged_image.render_image(), self._context)
                except pypdfium2.PdfiumError as error:
                    _logger.debug("cannot render an image on page %d (%s)", number, type(error).__name__)
                    self._text_by_key[key] = PageText("", failure_reason="an unreadable picture")
        return [self._text_by_key[key] for key in keys]
