"""Runs OCR with the Tesseract executable."""

import io
import logging
import os
import shutil
import subprocess
from itertools import groupby

from PIL import Image

from corpuscle.parsing.document import PageText, join_paragraphs
from corpuscle.parsing.failures import TESSERACT_FAILED, TESSERACT_TIMED_OUT
from corpuscle.parsing.reading_order import join_lines
from corpuscle.schemas.errors import UnavailableError

_logger = logging.getLogger(__name__)

_DEFAULT_LANGUAGES = "eng"
_TIMEOUT_SECONDS = 100


def _run_tesseract(*arguments: str, image: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    if not (program := shutil.which("tesseract")):
        raise UnavailableError("ocr is set to tesseract, which is not on PATH; install it, or set ocr to rapidocr")
    environment = {**os.environ, "OMP_THREAD_LIMIT": "1"}  # each worker has one core
    return subprocess.run(
        [program, *arguments], input=image, capture_output=True, env=environment, timeout=_TIMEOUT_SECONDS
    )


def check_languages(languages: str | None) -> None:
    """Raise UnavailableError unless Tesseract has data for each of the "+"-separated `languages`."""
    installed = _run_tesseract("--list-langs").stdout.decode(errors="replace").split()
    if missing_languages := [name for name in (languages or _DEFAULT_LANGUAGES).split("+") if name not in installed]:
        raise UnavailableError(
            f"Tesseract has no data for {', '.join(missing_languages)}; install it, or change ocr_languages"
        )


def read_page(image: Image.Image, languages: str | None) -> PageText:
    """Recognize the text of `image`. A timeout or a nonzero exit status is returned as `failure_reason`."""
    image.save(buffer := io.BytesIO(), "PPM")
    options = "-l", languages or _DEFAULT_LANGUAGES, "--psm", "1", "-c", "tessedit_create_tsv=1"
    try:
        process = _run_tesseract("stdin", "stdout", *options, image=buffer.getvalue())
    except subprocess.TimeoutExpired as error:
        _logger.debug("Tesseract timed out after %d s (%s)", _TIMEOUT_SECONDS, type(error).__name__)
        return PageText("", failure_reason=f"{TESSERACT_TIMED_OUT} {_TIMEOUT_SECONDS} s")
    if process.returncode:
        check_languages(languages)
        return PageText("", failure_reason=f"{TESSERACT_FAILED} with status {process.returncode}")
    # The columns are level, page, block, paragraph, line, word, four of position, confidence and text.
    rows = (line.split("\t") for line in process.stdout.decode(errors="replace").split("\n")[1:])
    if not (words := [row for row in rows if len(row) == 12 and row[11].strip()]):
        return PageText("")
    blocks = (
        join_lines(" ".join(word[11] for word in line) for _, line in groupby(paragraph, lambda word: word[4]))
        for _, paragraph in groupby(words, lambda word: word[2:4])
    )
    return PageText(join_paragraphs(*blocks), sum(float(word[10]) for word in words) / len(words) / 100)
