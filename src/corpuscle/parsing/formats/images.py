"""Parses images, including multi-page TIFF, with OCR."""

import io
import logging
import warnings
from collections.abc import Sequence

from PIL import Image, ImageOps, UnidentifiedImageError

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.document import OCR_OFF, PageGroup, PageText, ParsedFile
from corpuscle.parsing.failures import OCR_FAILED
from corpuscle.schemas.errors import summarize_error
from corpuscle.schemas.status import Status, UnreadableError

_logger = logging.getLogger(__name__)

_MODEL_PAGES_PER_GROUP = 8
_MAX_GROUPS = 64  # each group fetches the whole file
_MIN_SIDE_PIXELS = 12  # a smaller image cannot contain a line of text


def plan_model_page_groups(numbers: Sequence[int], context: ParseContext) -> list[PageGroup]:
    """Group the pages that need a model, for other workers. Return [] if this worker should read them."""
    if not context.may_defer or (len(numbers) <= _MODEL_PAGES_PER_GROUP and not context.has_remote_gpu):
        return []
    group_size = max(_MODEL_PAGES_PER_GROUP, -(-len(numbers) // _MAX_GROUPS))
    return [PageGroup(list(numbers[start : start + group_size]), True) for start in range(0, len(numbers), group_size)]


def run_ocr(image: Image.Image, context: ParseContext) -> PageText:
    """Recognize the text of `image` with the engine that the `ocr` setting selects."""
    context.depends_on.add("ocr")
    if context.settings.ocr == "off":
        return PageText("", failure_reason=OCR_OFF)
    image = convert_to_grayscale(image)
    darkest, lightest = image.getextrema()
    if min(image.size) < _MIN_SIDE_PIXELS or lightest - darkest < 16:  # type: ignore[operator]
        return PageText("")
    if context.settings.ocr == "tesseract":
        from corpuscle.parsing.ocr.tesseract_engine import read_page

        page = read_page(image, context.settings.ocr_languages)
    else:
        from corpuscle.parsing.ocr.rapidocr_engine import get_engine

        try:
            page = get_engine(context.gpu).read_page(image)
        except ImportError, MemoryError:
            raise
        except Exception as error:  # `image` is already decoded, so the fault is the inference runtime's
            _logger.debug("OCR inference failed (%s)", type(error).__name__)
            page = PageText("", failure_reason=f"{OCR_FAILED} ({summarize_error(error)})")
    context.reset_timeout()
    return page


def convert_to_grayscale(image: Image.Image) -> Image.Image:
    """Convert `image` to 8-bit grayscale, compositing any transparency over white."""
    if image.mode.startswith("I") or image.mode == "F":  # more than 8 bits per pixel
        image = image.convert("F")
        scale = 255 / max(1.0, image.getextrema()[1])  # type: ignore[operator]
        return image.point(lambda value: value * scale).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L")


def open_image(data: bytes) -> Image.Image:
    """Open `data` lazily. Raise UnreadableError if the image is too large or its header is invalid."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return Image.open(io.BytesIO(data))
    except Image.DecompressionBombError as error:
        raise UnreadableError(Status.TOO_LARGE, f"over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels") from error
    except UnidentifiedImageError as error:
        raise UnreadableError(Status.CORRUPT, "the picture's header is damaged") from error


def parse_image(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse an image, with one page per TIFF frame. Pages may be deferred to other workers."""
    image = open_image(data)
    numbers = list(range(1, (getattr(image, "n_frames", 1) if image.format == "TIFF" else 1) + 1))
    context.depends_on.add("ocr")
    parsed = ParsedFile(format, [""] * len(numbers))
    parsed.deferred = plan_model_page_groups(numbers, context) if context.settings.ocr != "off" else []
    if not parsed.deferred:
        parsed.set_pages(read_pages(data, numbers, context))
    return parsed


def read_pages(data: bytes, numbers: list[int], context: ParseContext) -> dict[int, PageText]:
    """Run OCR on the frames with the 1-based `numbers`."""
    image = open_image(data)
    pages = {}
    for number in numbers:
        try:
            image.seek(number - 1)
            upright = ImageOps.exif_transpose(image)
            x_dpi, y_dpi = image.info.get("dpi", (1, 1))
            if 0 < y_dpi * 1.5 < x_dpi:  # a fax's vertical resolution is half its horizontal resolution
                upright = upright.resize((upright.width, round(upright.height * x_dpi / y_dpi)))
            pages[number] = run_ocr(upright, context)
        except (OSError, ValueError, EOFError, SyntaxError) as error:
            _logger.debug("cannot read image frame %d (%s)", number, type(error).__name__)
            pages[number] = PageText("", failure_reason=summarize_error(error))
    return pages
