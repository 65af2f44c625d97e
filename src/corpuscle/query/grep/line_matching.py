"""Finds the lines of documents that match a pattern."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from corpuscle.parsing.document import normalize_text
from corpuscle.query.grep.regex_planner import plan_regex
from corpuscle.query.patterns import validate_regex
from corpuscle.query.segments.document import StoredDocument
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.results import Result
from corpuscle.utils.globs import escape_regex

MAX_LINE_CHARS = 400


class LineMatch(Result):
    line: int
    page: int
    text: str
    before: list[str] = []
    after: list[str] = []

    def render(self) -> str:
        """Format the line and its context like grep."""
        return "\n".join(
            [
                *(f"  {self.line - len(self.before) + index}- {text}" for index, text in enumerate(self.before)),
                f"  {self.line}: (p. {self.page}) {self.text}",
                *(f"  {self.line + index}- {text}" for index, text in enumerate(self.after, 1)),
            ]
        )


def build_line_regex(pattern: str, ignore_case: bool, fixed: bool) -> str:
    """Build and validate the regex that matches the user's `pattern` within one line."""
    if "\n" in pattern:
        raise BadRequestError("a pattern cannot hold a line break, as it matches within a line")
    is_plain = fixed or not set(pattern) & set("\\[{?*+")  # normalizing regex syntax could change its meaning
    text = (normalize_text(pattern) or pattern) if is_plain else pattern
    regex = validate_regex(("(?i)" if ignore_case else "") + (escape_regex(text) if fixed else text), pattern)
    plan_regex(regex)  # raises if the regex would be too slow
    return regex


def split_lines(texts: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the lines of all `texts`, and the line count of each text."""
    lines = texts.str.strip_suffix("\n").str.split("\n")
    return lines.explode(), lines.list.len()


def _truncate_line(line: str, match_offset: int, truncate: bool) -> str:
    if not truncate or len(line) <= MAX_LINE_CHARS:
        return line
    start = max(0, match_offset - MAX_LINE_CHARS // 4)
    end = start + MAX_LINE_CHARS
    return ("…" if start else "") + line[start:end] + ("…" if end < len(line) else "")


def find_matches_per_document(
    documents: Sequence[StoredDocument], regex: str, context: int, max_count: int | None
) -> list[tuple[list[LineMatch], int]]:
    """Return each document's first `max_count` matches and its total match count.

    `context` is the number of lines around each match. Long lines are truncated around the match, unless `max_count` is
    None.
    """
    if not documents:
        return []
    lines, line_counts = split_lines(pl.Series([document.markdown for document in documents]))
    match_offsets = lines.str.find(regex, strict=True)
    matching_rows = np.flatnonzero(match_offsets.is_not_null().to_numpy())
    line_starts = np.concatenate([[0], (lines.str.len_chars().to_numpy() + 1).cumsum(dtype=np.int64)])
    first_rows = np.concatenate([[0], line_counts.to_numpy().cumsum(dtype=np.int64)]).tolist()
    bounds = matching_rows.searchsorted(first_rows).tolist()
    truncate = max_count is not None

    def get_context_lines(start: int, end: int) -> list[str]:
        return [_truncate_line(lines.item(row), 0, truncate) for row in range(start, end)]

    results = []
    for document, start, end, match_start, match_end in zip(
        documents, first_rows, first_rows[1:], bounds, bounds[1:], strict=False
    ):
        matches = [
            LineMatch(
                line=row - start + 1,
                page=document.get_page_number(line_starts[row] - line_starts[start]),
                text=_truncate_line(lines.item(row), match_offsets.item(row), truncate),
                before=get_context_lines(max(start, row - context), row),
                after=get_context_lines(row + 1, min(end, row + 1 + context)),
            )
            for row in matching_rows[match_start:match_end][:max_count].tolist()
        ]
        results.append((matches, match_end - match_start))
    return results


def find_matching_lines(
    document: StoredDocument, regex: str, context: int, max_count: int | None
) -> tuple[list[LineMatch], int]:
    """Return the first `max_count` matches in `document` and its total match count."""
    return find_matches_per_document([document], regex, context, max_count)[0]
