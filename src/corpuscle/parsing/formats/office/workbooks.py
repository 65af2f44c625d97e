"""Parses spreadsheets. Each sheet is a member. The workbook's text lists the sheets and any text outside cells."""

import csv
import io
import logging
from collections.abc import Iterator
from datetime import datetime, time
from itertools import chain

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.document import ContainerMember, ParsedFile, format_section, join_paragraphs
from corpuscle.parsing.formats.office import ole
from corpuscle.parsing.formats.office.packages import OfficePackage
from corpuscle.schemas.errors import summarize_error
from corpuscle.schemas.status import Status, UnreadableError
from corpuscle.schemas.tables import SHEET_LIST_TITLE

_logger = logging.getLogger(__name__)


def parse_workbook(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse an .xlsx, .xlsb, .xls or .ods workbook."""
    parsed = ParsedFile(format, [])
    if format == "xls":
        embedded_members = ole.read_properties_and_members(data, parsed)
        notes = format_section("Comments and text boxes", ole.extract_sheet_notes(data))
        image_text = ole.extract_image_text(data, parsed, context)
    else:
        package = OfficePackage(data, context)
        embedded_members = package.read_properties_and_members(parsed)
        notes = package.render_sheet_notes()
        image_text = package.extract_image_text(parsed)
    notes = join_paragraphs(notes, image_text)
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    except CalamineError as error:
        _logger.debug("calamine cannot open a %s workbook (%s)", format, type(error).__name__)
        if format == "xls" or not (cell_text := join_paragraphs(*package.iter_shared_strings())):
            raise
        parsed.pages = [join_paragraphs(cell_text, notes)]
        parsed.members = embedded_members
        parsed.mark_partial(
            f"only the words of its cells were read, not their numbers or places: {summarize_error(error)}"
        )
        return parsed
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ != SheetTypeEnum.ChartSheet]
    sheet_lines = (f"- {s.name}{'' if s.visible == SheetVisibleEnum.Visible else ' (hidden)'}" for s in sheets)
    parsed.pages = [join_paragraphs(format_section(SHEET_LIST_TITLE, ["\n".join(sheet_lines)]), notes)]
    parsed.members = chain(_iter_sheet_members(workbook, [sheet.name for sheet in sheets]), embedded_members)
    return parsed


def _iter_sheet_members(workbook: CalamineWorkbook, names: list[str]) -> Iterator[ContainerMember]:
    for name in names:
        try:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            buffer = io.StringIO()
        except CalamineError as error:
            _logger.debug("cannot read a sheet (%s)", type(error).__name__)
            yield ContainerMember(name, UnreadableError(Status.CORRUPT, summarize_error(error)))
            continue
        if sheet.height:  # an empty sheet is listed in the workbook's text, but is not reported as an empty file
            rows = sheet.iter_rows(preserve_errors=True)
            csv.writer(buffer).writerows(
                [cell if type(cell) is str else _format_cell(cell) for cell in row] for row in rows
            )
            yield ContainerMember(name.replace("/", "_"), buffer.getvalue().encode(), format="sheet")


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}" if abs(value) < 1e15 else f"{value:.0f}"  # spreadsheets display 15 digits
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return str(getattr(value, "value", value))  # an error cell stores its text in `value`
