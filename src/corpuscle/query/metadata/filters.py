"""Applies a call's filters to catalog rows, and explains a filter that matches no file."""

import difflib
import hashlib
import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import polars as pl
from pydantic import ByteSize, TypeAdapter

from corpuscle.index.row_sets import RowSet
from corpuscle.query.catalog.catalog import Catalog
from corpuscle.query.metadata.json_fields import list_metadata_keys, select_metadata_value
from corpuscle.query.patterns import build_path_regex, validate_regex
from corpuscle.query.tools.arguments import MAX_TEXT_CHARS
from corpuscle.schemas.errors import BadRequestError
from corpuscle.utils.formatting import format_bytes
from corpuscle.utils.globs import escape_regex, translate_glob
from corpuscle.utils.paths import get_descendant_bounds

_CONDITION = re.compile(r"\s*([^=!<>~]*[^=!<>~\s])\s*(==|!=|<=|>=|=|<|>|~)\s*(.*?)\s*", re.DOTALL)
_PERIOD = re.compile(r"([0-9]{4})(?:[-/]([0-9]{1,2})(?:[-/]([0-9]{1,2}))?)?")
_FIELD_IN_PATTERN = re.compile(r"\{(\w+)\}")
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_SHORTHANDS = {"since": ("date", ">="), "until": ("date", "<="), "min_size": ("size", ">="), "max_size": ("size", "<=")}
_FILE_FIELDS = ("path", "size", "modified", "status")
_DOCUMENT_FIELDS = ("format", "title", "author", "created")
_MAX_FILTER_VALUES = 100
_MAX_COMPARED_VALUES = 3000
_MAX_SUGGESTED_VALUES = 5


class _Condition(NamedTuple):
    """One filter. With the relations `=` and `glob`, a row passes if it matches any of `values`."""

    field: str
    relation: str
    values: tuple[str, ...]

    def __str__(self) -> str:
        if self.relation.endswith("glob"):
            return f"glob {' or '.join(self.relation.removesuffix('glob') + value for value in self.values)}"
        return f"{self.field}{self.relation}{' or '.join(self.values)}"


def _list_filter_values(argument: Any) -> Sequence[str]:
    if argument is None:
        return []
    values = argument if isinstance(argument, tuple) else [str(argument)]
    if len(values) > _MAX_FILTER_VALUES or sum(map(len, values)) > MAX_TEXT_CHARS:
        raise BadRequestError(f"a filter takes at most {_MAX_FILTER_VALUES} values and {MAX_TEXT_CHARS:,} characters")
    return values


def _parse_conditions(filters: Mapping[str, Any]) -> Iterator[_Condition]:
    alternatives: dict[tuple[str, str], list[str]] = {}
    for glob in _list_filter_values(filters.get("glob")):
        relation = "!glob" if glob.startswith("!") else "glob"
        alternatives.setdefault(("path", relation), []).append(glob.removeprefix("!"))
    for types in _list_filter_values(filters.get("type")):
        alternatives.setdefault(("type", "="), []).extend(
            extension.strip().lstrip("*.") for extension in types.split(",")
        )
    for name, (field, relation) in _SHORTHANDS.items():
        yield from (_Condition(field, relation, (value.strip(),)) for value in _list_filter_values(filters.get(name)))
    for raw_value in _list_filter_values(filters.get("where")):
        if not (match := _CONDITION.fullmatch(raw_value)):
            raise BadRequestError(f"invalid filter {raw_value!r}; write FIELD=VALUE, or use != < <= > >= or ~")
        value = match[3][1:-1] if re.fullmatch(r"([\"']).*\1|“.*”", match[3]) else match[3]
        if match[2] in ("=", "=="):
            alternatives.setdefault((match[1].lower(), "="), []).append(value)
        else:
            yield _Condition(match[1].lower(), match[2], (value,))
    yield from (_Condition(field, relation, tuple(values)) for (field, relation), values in alternatives.items())


def parse_period(raw_value: str) -> tuple[datetime, datetime]:
    """Parse a year, month, day or instant, and return its start and its exclusive end in UTC."""
    try:
        if not (match := _PERIOD.fullmatch(raw_value)):
            timestamp = datetime.fromisoformat(raw_value)
            timestamp = timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
            return timestamp, timestamp + (timedelta(microseconds=1) if ":" in raw_value else timedelta(days=1))
        year, month, day = (int(part or 1) for part in match.groups())
        start = datetime(year, month, day, tzinfo=UTC)
        if match[3]:
            return start, start + timedelta(days=1)
        return start, (start + timedelta(days=31 if match[2] else 366)).replace(day=1)
    except (ValueError, OverflowError) as error:
        raise BadRequestError(f"cannot read the date {raw_value!r}; write 2024, 2024-03 or 2024-03-15") from error


def _parse_size(raw_value: str) -> int:
    normalized_value = re.sub(r"(?i)(?<=[kmgt])$", "B", re.sub(r",(?=[0-9]{3}(?![0-9]))", "", raw_value))
    try:
        if not re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)? ?[a-zA-Z]*", normalized_value):
            raise ValueError(raw_value)
        return min(2**62, int(TypeAdapter(ByteSize).validate_python(normalized_value)))
    except ValueError as error:
        raise BadRequestError(f"invalid size {raw_value!r}; write 500, 10kB or 1.5MB") from error


def _compare_values(values: pl.Series, relation: str, raw_value: str) -> pl.Series:
    """Compare dates as periods, sizes and numbers by value, and text case-insensitively."""
    if relation == "!=":
        return ~_compare_values(values, "=", raw_value).fill_null(False)
    if relation == "~":
        return values.cast(pl.String).str.contains(f"(?i){escape_regex(raw_value)}")
    if values.dtype == pl.Datetime:
        start, end = parse_period(raw_value)
        if relation == "=":
            return (values >= start) & (values < end)
        return _COMPARISONS[relation](values, start if relation in ("<", ">=") else end - timedelta(microseconds=1))  # type: ignore[no-any-return]
    if values.dtype.is_integer():
        return _COMPARISONS[relation](values, _parse_size(raw_value))  # type: ignore[no-any-return]
    if relation == "=":
        return values.str.contains(f"(?i)^{escape_regex(raw_value)}$")
    if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", raw_value):
        return _COMPARISONS[relation](values.cast(pl.Float64, strict=False), float(raw_value))  # type: ignore[no-any-return]
    return _COMPARISONS[relation](values.str.to_lowercase(), raw_value.lower())  # type: ignore[no-any-return]


class _FieldResolver:
    """Returns a filter field's value for each catalog row. Computed columns are cached on disk."""

    def __init__(self, catalog: Catalog, path_patterns: Sequence[str]) -> None:
        self._catalog = catalog
        self._patterns = path_patterns
        self._path_fields = {name.lower() for pattern in path_patterns for name in _FIELD_IN_PATTERN.findall(pattern)}

    def __getitem__(self, field: str) -> pl.Series:
        catalog = self._catalog
        if field in self._path_fields:
            return self._get_cached_column([field, *self._patterns], lambda: self._extract_path_field(field))
        if field in _FILE_FIELDS:
            return catalog.files[field]
        if field in _DOCUMENT_FIELDS:
            return catalog.document_metadata[field]
        if field in ("name", "type"):
            return catalog.names.series["extension" if field == "type" else field]
        if field == "date":
            return self._get_cached_column(
                [field], lambda: catalog.document_metadata["created"].fill_null(catalog.files["modified"])
            )
        keys = self._get_cached_column([], self._list_metadata_keys).to_list()
        if columns := [select_metadata_value(key) for key in keys if key.lower() == field]:
            return self._get_cached_column(
                [field], lambda: catalog.document_metadata.select(pl.coalesce(columns)).to_series()
            )
        known_fields = [*sorted(self._path_fields), *_FILE_FIELDS, "name", "type", "date", *_DOCUMENT_FIELDS, *keys]
        similar_fields = difflib.get_close_matches(field[:100], known_fields, n=1)
        remedy = (
            f"did you mean {similar_fields[0]}?"
            if similar_fields
            else f"use a path pattern, or one of {', '.join(known_fields[:40])}"
        )
        raise BadRequestError(f"no file has the field {field!r}; {remedy}")

    def _get_cached_column(self, key: Sequence[str], build: Callable[[], pl.Series]) -> pl.Series:
        name = f"field-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}"
        return self._catalog.get_derived_table(name, lambda: build().to_frame("value")).series["value"]

    def _list_metadata_keys(self) -> pl.Series:
        return pl.Series(list_metadata_keys(self._catalog.document_metadata["metadata"]), dtype=pl.String)

    def _extract_path_field(self, field: str) -> pl.Series:
        """Extract `field` from each path, using the first path pattern that has the field and matches the path."""
        mounts = "|".join(escape_regex(get_descendant_bounds(mount)[0]) for mount in self._catalog.mounts)
        extractions = []
        for pattern in self._patterns:
            pieces = _FIELD_IN_PATTERN.split(pattern.removeprefix("./").rstrip("/"))
            if field in map(str.lower, pieces[1::2]):
                regex = "".join(
                    f"({'' if piece.lower() == field else '?:'}[^/]+)" if index % 2 else translate_glob(piece)
                    for index, piece in enumerate(pieces)
                )
                start = "" if pattern.startswith("/") else f"(?:{mounts})"
                extractions.append(pl.col("path").str.extract(validate_regex(f"^{start}{regex}(?:/|$)", pattern)))
        return self._catalog.files.select(pl.coalesce(extractions)).to_series()


def _evaluate_condition(values: pl.Series, condition: _Condition, directory: str) -> pl.Series:
    if condition.relation.endswith("glob"):
        # As in .gitignore, a matching directory matches all of its descendants.
        regexes = (build_path_regex(glob.rstrip("/"), directory, "(?:/|$)") for glob in condition.values)
        matched = pl.select(pl.any_horizontal(map(values.str.contains, regexes))).to_series()
        return ~matched if condition.relation == "!glob" else matched
    masks = (_compare_values(values, condition.relation, value) for value in condition.values)
    return pl.select(pl.any_horizontal(masks)).to_series().fill_null(False)


def _suggest_values(values: pl.Series, condition: _Condition) -> str:
    """Describe values of the field that would pass `condition`."""
    if (values := values.drop_nulls()).is_empty():
        return f"none has a value for {condition.field}"
    if values.dtype != pl.String:
        bounds: list[Any] = [values.min(), values.max()]
        low, high = (f"{bound:%Y-%m-%d}" if isinstance(bound, datetime) else format_bytes(bound) for bound in bounds)
        return f"{condition.field} runs from {low} to {high}"
    values_by_frequency = values.alias("value").value_counts().sort("count", "value", descending=[True, False])["value"]
    value_by_lowercase = {
        value.lower(): value for value in values_by_frequency.head(_MAX_COMPARED_VALUES).str.head(100).reverse()
    }
    similar_values = difflib.get_close_matches(
        condition.values[0].lower()[:100], value_by_lowercase, n=_MAX_SUGGESTED_VALUES
    )
    if similar_values:
        suggestions = [value_by_lowercase[value] for value in similar_values]
    else:
        suggestions = values_by_frequency.head(_MAX_SUGGESTED_VALUES).str.head(100).to_list()
    return f"{'near' if similar_values else 'some'} values: {', '.join(value or '(none)' for value in suggestions)}"


def apply_filters(
    catalog: Catalog, directory: str, row_set: RowSet, filters: Mapping[str, Any], path_patterns: Sequence[str]
) -> tuple[RowSet, list[str]]:
    """Return the rows of `row_set` that pass `filters`. If none does, a note names the responsible filter."""
    fields = _FieldResolver(catalog, [*_list_filter_values(filters.get("path_pattern")), *path_patterns])
    mask = row_set.to_mask(row_set.end)[row_set.start :]
    notes = list[str]()
    for index, condition in enumerate(_parse_conditions(filters)):
        values = fields[condition.field][row_set.start : row_set.end]
        passed_mask = mask & _evaluate_condition(values, condition, directory).to_numpy()
        if mask.any() and not passed_mask.any():
            qualifier = " that passes the other filters" if index else ""
            suggestion = _suggest_values(values.filter(mask), condition)
            notes.append(f"no file in {directory}{qualifier} matches {condition}; {suggestion}")
        mask = passed_mask
    return RowSet.from_mask(mask, row_set.start), notes
