"""Parses the load files of a received production. A DAT or OPT file is a container with one `record` per document.

The natives, text files and images that a record references are ordinary files next to the load file.
discovery/matter/load_file_records.py resolves them.
"""

import contextlib
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.decoding import DEFAULT_CODE_PAGE, decode_document
from corpuscle.parsing.document import ContainerMember, ParsedFile, normalize_text
from corpuscle.parsing.timestamps import convert_to_utc
from corpuscle.schemas.status import Status, UnreadableError
from corpuscle.utils.text_patterns import normalize_header

# Vendors' header names for each field, in order of preference.
_HEADERS_BY_ROLE = {
    "id": "begbates batesbegin beginbates begdoc prodbeg prodbegbates begno batesstart startbates bates batesnumber "
    "controlnumber docid documentid",
    "parent": "parentbates parentid parentdocumentid parentdocid parentcontrolnumber",
    "group": "begattach attachbegin beginattach prodbegattach begfamily familyid groupidentifier groupid",
    "native": "nativepath nativelink nativefile nativefilepath native doclink itempath filepath",
    "text": "textpath textlink textfile textfilepath ocrpath extractedtext fulltext text",
    "md5": "md5hash md5 hash hashvalue",
    "custodian": "custodian custodians allcustodians",
    "from": "from emailfrom sender",
    "to": "to emailto recipients",
    "cc": "cc emailcc",
    "bcc": "bcc emailbcc",
    "subject": "emailsubject subject",
    "title": "title",
    "author": "author",
    "name": "filename",
    "zone": "timezone",
}
_DATE_KINDS = ("sent", "received", "created", "lastmodified", "modified", "")
_KNOWN_HEADERS = frozenset(" ".join(_HEADERS_BY_ROLE.values()).split())
_FILE_PATH = re.compile(r"[^\n<>|]*[\\/][^\n<>|\\/]+\.\w{1,8}|[^\s<>|\\/]+\.(?i:txt)")
_NUMERIC_DATE = re.compile(r"([0-9]{1,2})[/.-]([0-9]{1,2})[/.-][0-9]{2}")
_HEADER_SEARCH_ROWS = 10

NumberedRows = list[tuple[int, list[str]]]  # (line number, cells)


def _decode_dat(data: bytes, context: ParseContext) -> str:
    """Decode a DAT file. Concordance separators are masked, because the detector would classify them as binary."""
    if b"\0" in data[:100] or (b"\x14" not in data and b"\xfe" not in data[:2]):
        return decode_document(data, context)
    context.depends_on.add("code_page")
    # Of the detected code pages, only the default has Concordance's quote character, þ.
    text = decode_document(
        data.replace(b"\x14", b"\t\t<separator>"), context, context.settings.code_page or DEFAULT_CODE_PAGE
    )
    return text.replace("\t\t<separator>", "\x14")


def _read_rows(text: str) -> tuple[NumberedRows, bool]:
    """Return the non-blank rows with their line numbers, and whether the file uses Concordance delimiters."""
    head = text[:100_000]
    delimiter = "\x14" if "\x14" in head else max("¶|\t,;", key=head.lstrip()[:2000].count)
    quote = max(
        '"þ^', key=lambda candidate: len(re.findall(f"(?m)(?:^|{re.escape(delimiter)}){re.escape(candidate)}", head))
    )
    is_concordance = delimiter == "\x14" or quote == "þ"
    reader = csv.reader(
        io.StringIO(text.rstrip("\x1a")), delimiter=delimiter, quotechar="þ" if is_concordance else quote
    )
    csv.field_size_limit(2**31 - 1)
    rows = ([(cell.replace("®", "\n") if is_concordance else cell).strip() for cell in row] for row in reader)
    return [(reader.line_num, row) for row in rows if any(row)], is_concordance


def parse_dat(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a DAT file into one `record` member per row. Fall back to plain text if it is not a load file."""
    rows, is_concordance = _read_rows(text := _decode_dat(data, context))
    header_indices = (
        n
        for n, (_, row) in enumerate(rows[:_HEADER_SEARCH_ROWS])
        if len(_KNOWN_HEADERS & set(map(normalize_header, row))) > 1
    )
    parsed = ParsedFile(format, [])
    if (header_index := next(header_indices, None)) is not None:
        header = rows[header_index][1]
        body = rows[header_index + 1 :]
        header = [
            n if n and n not in header[:column] else f"{n} Field {column + 1}".strip()
            for column, n in enumerate(header)
        ]
        if not is_concordance and not set(_HEADERS_BY_ROLE["id"].split()) & set(map(normalize_header, header)):
            return ParsedFile("text", [text])
        parsed.members = _iter_records(header, body, parsed, context)
    elif rows and (is_concordance or _is_load_file([row for _, row in rows])):
        parsed.members = _iter_records(_infer_header([row for _, row in rows]), rows, parsed, context)
        parsed.mark_partial(
            "it has no header row that names its fields, so they are numbered, and families are not known"
        )
    else:
        return ParsedFile("text", [text])
    return parsed


def _is_load_file(rows: Sequence[list[str]]) -> bool:
    return all(
        len(row) > 3 and any(re.match(r"(?i).*\b(natives?|text)[\\/]", cell) for cell in row) for row in rows[:20]
    )


def _infer_header(rows: Sequence[list[str]]) -> list[str]:
    """Generate numbered column names. Only path columns can be identified from their values."""
    header = [f"Field {column + 1}" for column in range(len(rows[0]))]
    for column in range(1, len(header)):
        cells = [row[column] for row in rows[:1000] if len(row) > column and row[column]]
        if cells and all(map(_FILE_PATH.fullmatch, cells)):
            is_text = all(cell.lower().endswith(".txt") and "native" not in cell.lower() for cell in cells)
            if (name := "TEXTPATH" if is_text else "NATIVEPATH") not in header:
                header[column] = name
    return header


def _infer_date_order(header: list[str], rows: NumberedRows) -> str | None:
    """Return the date order that the file's unambiguous dates agree on, or None."""
    columns = [column for column, name in enumerate(header) if "date" in name.casefold()]
    dates = (_NUMERIC_DATE.match(row[column]) for _, row in rows for column in columns if column < len(row))
    orders = {
        "day-first" if int(match[1]) > 12 else "month-first"
        for match in dates
        if match and max(map(int, match.groups())) > 12
    }
    return orders.pop() if len(orders) == 1 else None


def _is_ambiguous(date: str) -> bool:
    match = _NUMERIC_DATE.match(date)
    return bool(match and int(match[1]) != int(match[2]) and max(map(int, match.groups())) <= 12)


def _iter_records(
    header: list[str], rows: NumberedRows, parsed: ParsedFile, context: ParseContext
) -> Iterator[ContainerMember]:
    columns = {normalize_header(name): column for column, name in reversed(list(enumerate(header)))}
    columns_by_role = {
        role: [columns[name] for name in names.split() if name in columns] for role, names in _HEADERS_BY_ROLE.items()
    }
    # FILEPATH is often the original collection path, so only the most preferred column is used for natives.
    columns_by_role |= {
        "id": columns_by_role["id"][:1] or [0],
        "native": columns_by_role["native"][:1],
        "text": columns_by_role["text"][:1],
    }
    date_columns = [
        (columns[day], columns.get(day.replace("date", "time")))
        for kind in _DATE_KINDS
        for day in (f"date{kind}", f"{kind}date")
        if day in columns
    ]
    if not (date_order := _infer_date_order(header, rows)):
        context.depends_on.add("date_order")
    date_order = date_order or context.settings.date_order
    first_ambiguous_date = None
    for line, row in rows:
        if len(row) < len(header) or any(row[len(header) :]):
            reason = f"line {line} has {len(row)} fields, not {len(header)}"
            yield ContainerMember(
                row[0][:100].replace("/", "_") or f"line {line}", UnreadableError(Status.CORRUPT, reason)
            )
            continue
        record: dict[str, Any] = {
            role: value
            for role, columns in columns_by_role.items()
            if (value := next((row[column_index] for column_index in columns if row[column_index]), ""))
        }
        record |= {role: normalize_text(value) for role, value in record.items() if role not in ("native", "text")}
        if "text" in record and not _FILE_PATH.fullmatch(record["text"]):
            del record["text"]  # inline text, not a path; it remains in `fields`
        date_texts = (f"{row[day]} {'' if time is None else row[time]}" for day, time in date_columns if row[day])
        date = next(date_texts, "")
        zone = record.pop("zone", "")
        if not date_order and _is_ambiguous(date):
            first_ambiguous_date = first_ambiguous_date or f"{date.strip()} on line {line}"
        elif timestamp := _parse_timestamp(date, date_order == "day-first", zone):
            record["date"] = timestamp.isoformat()
        fields = {name: value for name, value in zip(header, row, strict=False) if value}
        yield _build_record_member({"id": f"line {line}"} | record, fields)
    if first_ambiguous_date:
        parsed.mark_partial(
            f"dates such as {first_ambiguous_date} may be day first or month first, and were left out; set date_order"
        )


def _parse_timestamp(text: str, day_first: bool, zone: str) -> datetime | None:
    from dateutil import parser

    if serial := re.fullmatch(r"([1-6][0-9]{4}(?:\.[0-9]+)?) (.*)", text):  # a spreadsheet serial date
        day = datetime(1899, 12, 30) + timedelta(seconds=round(float(serial[1]) * 86_400))
        text = f"{day.date()} {serial[2] or day.time()}"
    try:
        timestamp: datetime = parser.parse(
            text, default=datetime(1, 1, 1), dayfirst=day_first and not text[:4].isdigit()
        )
    except ValueError, OverflowError:
        return None
    with contextlib.suppress(ValueError, KeyError, OSError):
        timestamp = timestamp.replace(tzinfo=timestamp.tzinfo or ZoneInfo(zone))
    return convert_to_utc(timestamp) and (timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp)


def _build_record_member(record: dict[str, Any], fields: dict[str, str]) -> ContainerMember:
    data = json.dumps({"record": record, "fields": fields}, ensure_ascii=False).encode()
    return ContainerMember(re.sub(r"[\\/]", "_", record["id"])[:200], data, format="record")


def parse_opt(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse an Opticon file. Each line is one page: key, volume, image path, and Y on a document's first page."""
    text = decode_document(data, context)
    rows = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text)) if "".join(row).strip()]
    if not rows or len(rows[0]) < 4 or not re.search(r"(?i)\.(tiff?|jpe?g|png|pdf)$", rows[0][2]):
        return ParsedFile("text", [text])
    return ParsedFile(format, [], members=_iter_image_records(rows))


def _iter_image_records(rows: Sequence[list[str]]) -> Iterator[ContainerMember]:
    documents: list[list[list[str]]] = []
    for row in rows:
        if len(row) < 3 or not row[0] or not row[2]:
            yield ContainerMember(
                row[0] or "unnamed", UnreadableError(Status.CORRUPT, "its line has no key or no image")
            )
        elif not documents or "".join(row[3:4]).upper() == "Y":
            documents.append([row])
        else:
            documents[-1].append(row)
    for pages in documents:
        record = {"id": pages[0][0], "images": list(dict.fromkeys(page[2] for page in pages))}
        fields = {"BEGBATES": pages[0][0], "ENDBATES": pages[-1][0], "VOLUME": pages[0][1], "PAGES": str(len(pages))}
        yield _build_record_member(record, fields)


def parse_record(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a `record` member produced by `parse_dat` or `parse_opt`."""
    record, fields = (json.loads(data)[key] for key in ("record", "fields"))
    return ParsedFile(
        format,
        ["".join(f"{name}: {value}\n" for name, value in fields.items())],
        title=record.get("subject") or record.get("title") or record.get("name"),
        author=record.get("from") or record.get("author"),
        created=convert_to_utc(datetime.fromisoformat(record["date"])) if "date" in record else None,
        metadata={name: value for name, value in fields.items() if len(value) <= 10_000} | {"record": record},
    )
