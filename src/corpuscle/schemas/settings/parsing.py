"""Settings of the parsers."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field


class ParsingSettings(BaseModel):
    """Parser settings."""

    pdf_mode: Literal["fast", "accurate", "auto"] = Field(
        "fast",
        description="How PDFs are parsed: from the text layer, with Docling's models, or with Docling for difficult "
        "pages only. Flag: `--pdf`.",
    )
    docling_models: Path | None = Field(
        None,
        description="The directory of Docling's weights. If unset, `DOCLING_ARTIFACTS_PATH` or "
        "`~/.cache/docling/models`.",
    )
    ocr: Literal["rapidocr", "tesseract", "off"] = Field("rapidocr", description="The OCR engine. Flag: `--ocr`.")
    ocr_languages: str | None = Field(
        None,
        pattern=r"^\w[\w/]*(\+\w[\w/]*)*$",
        description="Tesseract's languages, such as `eng+rus`. If unset, `eng`.",
    )
    code_page: str | None = Field(
        None,
        pattern=r"^(cp125[0-8]|cp874|cp437|cp850|cp866|koi8-r|mac-roman)$",
        description="The only single-byte encoding to try: `cp1250` to `cp1258`, `cp874`, `cp437`, `cp850`, `cp866`, "
        "`koi8-r` or `mac-roman`. If unset, the encoding is detected.",
    )
    date_order: Literal["month-first", "day-first"] | None = Field(
        None, description="The order of day and month in a received load file whose own dates do not reveal it."
    )
    password_file: Path | None = Field(
        None, description="A file of passwords to try on encrypted files, one per line. Flag: `--passwords`."
    )
    max_file_bytes: int = Field(
        10 * 1024**3,
        gt=0,
        description="The size limit of a file or a container's member. A worker loads the whole file into memory.",
    )
    max_nesting: int = Field(20, ge=1, le=50, description="The maximum depth of containers inside containers.")
    max_expansion: int = Field(
        250, ge=1, description="An archive may unpack to this multiple of its size. Any archive may unpack to 500 MB."
    )
    parse_seconds: float = Field(
        120,
        gt=0,
        description="The parse timeout of a small file. Each 4 MB adds the same time again. The timer restarts with "
        "each member and each OCR page.",
    )
    parse_memory_bytes: int = Field(
        8 * 1024**3,
        gt=0,
        description="The memory that a parser may use beyond four times the file's size. It is enforced on Linux.",
    )
