"""Reads user-supplied files: term lists, custodian and family mappings, hash lists and scan results."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import polars as pl

from corpuscle.discovery.matter.documents import MatterDocuments, RowMask
from corpuscle.discovery.terms.parser import parse_term
from corpuscle.discovery.terms.syntax_tree import TermNode
from corpuscle.parsing.decoding import NotTextError, decode_input_file
from corpuscle.parsing.document import normalize_text
from corpuscle.parsing.registry import parse_file
from corpuscle.query.catalog.catalog import Catalog
from corpuscle.query.context import QueryContext
from corpuscle.schemas.errors import BadRequestError, NotFoundError
from corpuscle.schemas.settings.s3 import S3Options
from corpuscle.storage.locations import normalize_location
from corpuscle.tabular.files import read_file
from corpuscle.tabular.reader import ColumnRoles, InputSheet, read_sheet
from corpuscle.utils.formatting import format_count
from corpuscle.utils.paths import normalize_path

MAX_TERMS = 5000
UNKNOWN = "unknown"  # the model gave no usable verdict; a scan writes it as `maybe` with an empty `by`

_MAX_REPORTED_ERRORS = 10
_PATH_HEADERS = ("path", "folder", "file", "filepath", "folderpath", "mailbox", "source")
_TERM_HEADERS = ("term", "terms", "searchterm", "searchterms", "query", "queries", "keyword", "keywords")
_CUSTODIAN_HEADERS = ("custodian", "custodianname", "custodians", "owner", "name")
_SHEET_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
_VERDICTS = ("relevant", "maybe", "skip", "unreadable", UNKNOWN)
_LIST_MARKER = re.compile(r"^(?:[0-9]{1,4}[.)]|\([0-9]{1,4}\)|[•·▪*-])\s+")


def raise_for_errors(name: str, errors: Sequence[str]) -> None:
    """Raise one BadRequestError for all `errors` of the input `name`, so that the user can fix them in one pass."""
    if errors:
        omitted_count = len(errors) - _MAX_REPORTED_ERRORS
        suffix = f" (and {omitted_count:,} more)" if omitted_count > 0 else ""
        raise BadRequestError(f"{name}: {' | '.join(errors[:_MAX_REPORTED_ERRORS])}{suffix}")


def load_sheet(context: QueryContext, location: str, roles: ColumnRoles, *required_roles: str) -> InputSheet:
    """Read the sheet at `location`, and check that it has a column for each of `required_roles`."""
    sheet = read_sheet(read_file(normalize_location(location), context.store.s3_options), location, roles)
    missing_roles = [role for role in required_roles if not sheet.find_column(role)]
    raise_for_errors(location, [f"no column named {role}; add that header" for role in missing_roles])
    return sheet


def _decode_text(data: bytes, location: str) -> str:
    try:
        return normalize_text(decode_input_file(data))
    except NotTextError as error:
        raise BadRequestError(f"{location} is not text; save it as .txt, .csv or .xlsx") from error


def read_terms(source: str | Sequence[str], s3_options: S3Options | None = None) -> list[tuple[str, TermNode]]:
    """Return each term's text and syntax tree. `source` is a list of terms, a sheet, or a file with one per line."""
    name = source if isinstance(source, str) else "the term list"
    if not isinstance(source, str):
        lines = list(source)
    elif PurePosixPath(source).suffix.lower() in _SHEET_SUFFIXES:
        sheet = read_sheet(
            read_file(normalize_location(source), s3_options), source, {"term": _TERM_HEADERS}, headerless=True
        )
        lines = sheet.get_texts("term")
    else:
        lines = [
            line.strip() for line in _decode_text(read_file(normalize_location(source), s3_options), source).split("\n")
        ]
        lines = ["" if re.match(r"#(\s|$)", line) else _LIST_MARKER.sub("", line) for line in lines]
    term_count = sum(map(bool, lines))
    if not 0 < term_count <= MAX_TERMS:
        raise BadRequestError(f"{name} has {term_count:,} terms; expected 1 to {MAX_TERMS:,}")
    terms = []
    errors = []
    for line_number, line in enumerate(lines, 1):
        if not line:
            continue
        try:
            terms.append((line, parse_term(line)))
        except BadRequestError as error:
            errors.append(f"line {line_number}: {error}")
    raise_for_errors(name, errors)
    return terms


def read_hashes(location: str, s3_options: S3Options | None = None) -> pl.DataFrame:
    """Return every MD5 and SHA-256 `hash` in a plain list, an NSRL export or the output of md5sum."""
    data = read_file(normalize_location(location), s3_options)
    if location.lower().endswith(".xlsx"):
        data = b"\n".join(sheet.data for sheet in parse_file(data, location).members if isinstance(sheet.data, bytes))
    lines = pl.Series(_decode_text(data, location).lower().split("\n"))
    hashes_by_line = lines.str.extract_all(r"\b(?:[0-9a-f]{64}|[0-9a-f]{32})\b")
    is_malformed = (hashes_by_line.list.len() == 0) & lines.str.contains("[0-9a-f]{20}")
    malformed_indices = is_malformed.arg_true()[:1000]
    raise_for_errors(
        location, [f"line {index + 1} has no MD5 (32 digits) or SHA-256 (64)" for index in malformed_indices]
    )
    hashes = hashes_by_line.explode().drop_nulls().unique()
    if hashes.is_empty():
        raise BadRequestError(f"{location} contains no MD5 or SHA-256 hash")
    return hashes.sort().to_frame("hash")


def _resolve_path(catalog: Catalog, raw_path: str) -> str:
    """Resolve `raw_path`, which may be relative to its source or use backslashes."""
    variants = dict.fromkeys([raw_path, raw_path.replace("\\", "/")])
    for prefixes in (["/"], catalog.mounts):
        candidates = {normalize_path(f"{prefix}/{variant}") for prefix in prefixes for variant in variants}
        existing_paths = sorted(filter(catalog.has_path, candidates))
        if len(existing_paths) > 1:
            raise NotFoundError(f"{raw_path} matches {' and '.join(existing_paths)}; use the full path")
        if existing_paths:
            return existing_paths[0]
    is_relative_to_mount = len(catalog.mounts) == 1 and raw_path[0] != "/"
    return catalog.resolve_path(f"{catalog.mounts[0]}/{raw_path}" if is_relative_to_mount else raw_path)


def _read_path_mapping(context: QueryContext, location: str, role: str, headers: Sequence[str]) -> dict[str, str]:
    """Map each path of a sheet to its value in the `role` column, whose header is one of `headers`."""
    catalog = context.catalog
    sheet = load_sheet(context, location, {"path": _PATH_HEADERS, role: headers}, role)
    mapping: dict[str, str] = {}
    errors = []
    for raw_path, raw_value in zip(sheet.get_texts("path"), sheet.get_texts(role), strict=True):
        try:
            if not raw_path or not (raw_value or role == "parent"):
                errors.append(f"the row of {raw_path or raw_value!r} has no {role if raw_path else 'path'}")
            elif raw_value:
                path = _resolve_path(catalog, raw_path)
                value = _resolve_path(catalog, raw_value) if role == "parent" else raw_value
                if mapping.setdefault(path, value) != value:
                    errors.append(f"{path} has two {role}s, {mapping[path]} and {value}")
        except NotFoundError as error:
            errors.append(str(error))
    raise_for_errors(location, errors)
    return mapping


def read_custodians(context: QueryContext, location: str) -> pl.DataFrame:
    """Return the `path` and `custodian` pairs of the sheet at `location`."""
    mapping = _read_path_mapping(context, location, "custodian", _CUSTODIAN_HEADERS)
    rows = [(path.rstrip("/"), unicodedata.normalize("NFC", custodian)) for path, custodian in mapping.items()]
    return pl.DataFrame(rows, {"path": pl.String, "custodian": pl.String}, orient="row")


def read_families(context: QueryContext, location: str) -> pl.DataFrame:
    """Return the `file_id` and `parent_id` pairs of the sheet at `location`. File ids survive renames."""
    catalog = context.catalog
    mapping = _read_path_mapping(context, location, "parent", ("parent", "parentpath"))
    row_by_path = {path: catalog.find_row(path) for pair in mapping.items() for path in pair}
    folder_paths = [path for path, catalog_row in row_by_path.items() if catalog_row is None]
    raise_for_errors(location, [f"{path} is a folder, not a document" for path in folder_paths])
    file_ids = catalog.files["file_id"].gather(pl.Series(list(row_by_path.values()), dtype=pl.Int64))
    id_by_path = dict(zip(row_by_path, file_ids, strict=True))
    pairs = [(id_by_path[path], id_by_path[parent]) for path, parent in mapping.items() if path != parent]
    return pl.DataFrame(pairs, {"file_id": pl.String, "parent_id": pl.String}, orient="row")


class ScanVerdictMasks(NamedTuple):
    is_found: RowMask
    is_unreviewed: RowMask  # not found, and unreadable or without a usable verdict
    notes: list[str]


def _validate_verdicts(name: str, verdicts: Sequence[str]) -> None:
    invalid_verdicts = [verdict for verdict in verdicts if verdict not in _VERDICTS]
    raise_for_errors(name, [f"{verdict!r} is not one of {', '.join(_VERDICTS)}" for verdict in invalid_verdicts])


def read_scan(documents: MatterDocuments, location: str, verdicts: Sequence[str]) -> ScanVerdictMasks:
    """Read a scan's sheet, counting `verdicts` as found. A file that has moved is located by its content."""
    _validate_verdicts("verdict", verdicts)
    roles = {"path": ("path",), "verdict": ("verdict",), "content": ("contentid",), "by": ("by",)}
    sheet = load_sheet(documents.context, location, roles, "verdict")
    verdict = pl.col("verdict").str.to_lowercase()
    is_unknown = (verdict == "maybe") & (pl.col("by") == "") & bool(sheet.find_column("by"))
    rows = pl.DataFrame({role: sheet.get_texts(role) for role in sheet.roles}).with_columns(
        verdict=pl.when(is_unknown).then(pl.lit(UNKNOWN)).otherwise(verdict)
    )
    _validate_verdicts(location, sorted(set(rows["verdict"])))
    files = documents.context.catalog.files.select("path", "content_id", row=pl.int_range(pl.len()))
    matched_rows = rows.join(files, on="path")
    unmatched_rows = rows.join(files, on="path", how="anti")
    moved_rows = unmatched_rows.join(files, left_on="content", right_on="content_id")
    has_found_verdict = verdict.is_in(list(verdicts))
    missing_rows = unmatched_rows.filter(has_found_verdict).join(moved_rows, on="path", how="anti")
    raise_for_errors(location, [f"{path} is not in this corpus" for path in missing_rows["path"]])
    located_rows = pl.concat([matched_rows["row", "verdict"], moved_rows["row", "verdict"]])

    def select_documents(predicate: pl.Expr) -> RowMask:
        return documents.find_owners(documents.build_mask(located_rows.filter(predicate)["row"].to_numpy()))

    is_found = select_documents(has_found_verdict)
    notes = []
    is_edited = (pl.col("content") != "") & (pl.col("content") != pl.col("content_id"))
    if edited_count := matched_rows.filter(has_found_verdict, is_edited).height:
        notes.append(f"Edited since the scan: {format_count(edited_count, 'file')}.")
    for undecided in ("maybe", UNKNOWN):
        if document_count := int((select_documents(verdict == undecided) & ~is_found).sum()):
            notes.append(
                f"Not counted as found: {format_count(document_count, 'document')} with --verdict {undecided}."
            )
    return ScanVerdictMasks(is_found, select_documents(verdict.is_in([UNKNOWN, "unreadable"])) & ~is_found, notes)
