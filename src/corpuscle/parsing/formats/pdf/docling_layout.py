"""Converts PDF pages with Docling's layout and table models, whose weights must already be downloaded."""

import functools
import io
import os
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

import pypdfium2

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.coverage import find_missing_paragraphs, split_into_word_runs
from corpuscle.parsing.document import PageText, join_paragraphs
from corpuscle.parsing.failures import DOCLING_FAILED
from corpuscle.schemas.errors import UnavailableError, summarize_error
from corpuscle.schemas.settings.parsing import ParsingSettings

# The directory layout of `docling-tools models download`.
LAYOUT_MODEL_DIRECTORY = "docling-project--docling-layout-heron"
TABLE_MODEL_DIRECTORY = "docling-project--docling-models/model_artifacts/tableformer/accurate"

_PAGES_PER_BATCH = 4
# Docling hashes its options, and so reads one that it has deprecated.
_suppress_deprecation_warnings = functools.partial(
    warnings.catch_warnings, action="ignore", category=DeprecationWarning
)


def get_weights_directory(settings: ParsingSettings) -> Path:
    """Return the configured directory for Docling's weights, which may not exist."""
    configured_path = settings.docling_models or os.environ.get("DOCLING_ARTIFACTS_PATH") or "~/.cache/docling/models"
    return Path(configured_path).expanduser()


def require_weights_directory(settings: ParsingSettings) -> Path:
    """Return the weights directory. Raise UnavailableError if the layout or table weights are missing."""
    directory = get_weights_directory(settings)
    if not all(
        any((directory / model).glob("*.safetensors")) for model in (LAYOUT_MODEL_DIRECTORY, TABLE_MODEL_DIRECTORY)
    ):
        raise UnavailableError(
            f"pdf_mode {settings.pdf_mode} needs Docling's layout and table weights, which are not in {directory}; "
            f"run `corpuscle models --pdf {settings.pdf_mode}`, set docling_models, or set pdf_mode to fast"
        )
    return directory


@functools.lru_cache(maxsize=1)
def _load_converter(directory: Path, gpu: bool) -> Any:
    from docling.datamodel.accelerator_options import AcceleratorOptions
    from docling.datamodel.base_models import InputFormat
    from docling.datamodel.pipeline_options import PdfPipelineOptions
    from docling.document_converter import DocumentConverter, PdfFormatOption

    accelerator = AcceleratorOptions(num_threads=1, device="auto" if gpu else "cpu")
    options = PdfPipelineOptions(artifacts_path=directory, do_ocr=False, accelerator_options=accelerator)
    converter = DocumentConverter([InputFormat.PDF], {InputFormat.PDF: PdfFormatOption(pipeline_options=options)})
    try:
        with _suppress_deprecation_warnings():
            converter.initialize_pipeline(InputFormat.PDF)
    except MemoryError:
        raise
    except Exception as error:
        raise UnavailableError(
            f"the weights in {directory} do not load ({summarize_error(error)}); download them again"
        ) from error
    return converter


def _get_page_errors(result: Any, page_count: int) -> dict[int, str]:
    """Return an error message for each page, counted from 1, that Docling's ConversionResult does not cover."""
    if result.status == "success":
        return {}
    messages = {error.page_no: " ".join(error.error_message.split())[:200] for error in result.errors}
    if result.status == "partial_success" and messages and None not in messages:
        return messages
    default_message = next(iter(messages.values()), f"status {result.status.value}")
    return {number: messages.get(number, default_message) for number in range(1, page_count + 1)}


def convert_pages_with_docling(file: Any, text_layers: dict[int, str], context: ParseContext) -> dict[int, PageText]:
    """Convert the pages in `text_layers` (page number -> Markdown), and append any line that the models omit."""
    from docling_core.types.io import DocumentStream

    from corpuscle.parsing.formats.office.docling_formats import render_docling_document

    converter = _load_converter(require_weights_directory(context.settings), context.gpu)
    pages = {}
    for start in range(0, len(text_layers), _PAGES_PER_BATCH):
        context.reset_timeout()
        numbers = list(text_layers)[start : start + _PAGES_PER_BATCH]
        excerpt = io.BytesIO()
        with closing(pypdfium2.PdfDocument.new()) as batch_document:
            batch_document.import_pages(file, [number - 1 for number in numbers])
            batch_document.save(excerpt)
        with _suppress_deprecation_warnings():
            stream = DocumentStream(name="pages.pdf", stream=io.BytesIO(excerpt.getvalue()))
            result = converter.convert(stream, raises_on_error=False)
        errors = _get_page_errors(result, len(numbers))
        for excerpt_number, number in enumerate(numbers, 1):
            if excerpt_number in errors:
                reason = f"{DOCLING_FAILED} ({errors[excerpt_number]}), so the text is that of pdf_mode fast"
                pages[number] = PageText(text_layers[number], failure_reason=reason)
                continue
            if text := render_docling_document(result.document, ("body", "furniture"), excerpt_number):
                text = join_paragraphs(text, *find_missing_paragraphs(text, split_into_word_runs(text_layers[number])))
            pages[number] = PageText(text or text_layers[number])
    return pages
