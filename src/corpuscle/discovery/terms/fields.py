"""Provides the values of searchable fields, such as `from` and `subject`, and evaluates date conditions."""

import difflib
import re

import polars as pl

from corpuscle.discovery.matter.documents import MatterDocuments, RowMask, select_header
from corpuscle.discovery.terms.syntax_tree import DateNode
from corpuscle.query.catalog.catalog import NAME
from corpuscle.query.metadata.filters import parse_period
from corpuscle.query.metadata.json_fields import list_metadata_keys, select_metadata_value
from corpuscle.schemas.errors import BadRequestError
from corpuscle.utils.text_patterns import normalize_header

_FROM = [select_header("from"), select_header("sender"), select_header("x-from")]
_TO = [select_header("to"), select_header("x-to")]
_CC = [select_header("cc"), select_header("x-cc")]
_BCC = [select_header("bcc"), select_header("x-bcc")]
_FIELD_ALIASES = {"filename": "name", "extension": "type", "ext": "type", "sender": "from"}
_FIELDS = {
    "from": _FROM,
    "to": _TO,
    "cc": _CC,
    "bcc": _BCC,
    "recipients": [*_TO, *_CC, *_BCC],
    "participants": [*_FROM, *_TO, *_CC, *_BCC],
    "subject": [select_header("subject")],
    "title": [pl.col("title")],
    "author": [pl.col("author")],
    "custodian": [pl.col("custodian")],
    "name": [pl.coalesce(select_header("name"), NAME)],
    "type": [pl.coalesce(select_header("name"), "path").str.extract(r"\.(\w+)$")],
    "path": [pl.col("path")],
}


def get_field_values(documents: MatterDocuments, name: str) -> pl.DataFrame:
    """Return the `row` and `value` pairs of the field `name`. A row can have several, such as From and Sender."""
    catalog = documents.context.catalog
    name = _FIELD_ALIASES.get(name, name)
    table = catalog.document_metadata.with_columns(catalog.paths, documents.table["custodian"]).with_row_index("row")
    columns = _FIELDS.get(name)
    if not columns:
        keys = list_metadata_keys(table["metadata"])
        columns = [select_metadata_value(key) for key in keys if normalize_header(key) == normalize_header(name)]
        if not columns:
            suggestions = difflib.get_close_matches(name[:100], [*_FIELDS, "date", *map(normalize_header, keys)], n=1)
            if suggestions:
                hint = f"did you mean {suggestions[0]}:?"
            else:
                hint = f"use date, {', '.join(_FIELDS)} or a metadata field."
            raise BadRequestError(f"there is no field {name!r}; {hint} To search for it as text, quote it")
    return pl.concat(table.select("row", value=column).drop_nulls() for column in columns)


def match_date(documents: MatterDocuments, node: DateNode) -> RowMask:
    """Evaluate `node` on each document's family date, in the matter's time zone unless `node` has a UTC offset."""
    dates = documents.table["family_date"]
    if node.period == "none" and node.relation == ":":
        return dates.is_null().to_numpy()
    if not re.search(r":.*(z|[+-][0-9:]{2,5})$", node.period.lower()):
        dates = dates.dt.convert_time_zone(documents.matter.timezone).dt.replace_time_zone("UTC")
    if node.relation != ":":
        start, end = parse_period(node.period.upper())
        is_match = {"<": dates < start, "<=": dates < end, ">": dates >= end, ">=": dates >= start}[node.relation]
    else:
        first_period, separator, last_period = node.period.upper().partition("..")
        start = parse_period(first_period or "0001")[0]
        end = parse_period((last_period or "9998") if separator else first_period)[1]
        if start >= end:
            raise BadRequestError(f"{node} ends before it starts; swap the two dates")
        is_match = (dates >= start) & (dates < end)
    return is_match.fill_null(False).to_numpy()
