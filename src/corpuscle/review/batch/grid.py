"""The `--wide` layout of a batch: one row per file, and typed columns for each question."""

from collections.abc import Sequence

import polars as pl

from corpuscle.review.batch.answering import AnswerRow


def build_question_columns(header: str, kind: str, rows: Sequence[AnswerRow | None]) -> list[pl.Series]:
    """Return the columns of one question. An item of `rows` is None for a file outside the question's folder.

    The first column has the type that `kind` names, and is null unless the status is "answered".
    """

    def build_column(suffix: str, cells: Sequence[str | None]) -> pl.Series:
        return pl.Series(header + suffix, cells, pl.String)

    answered_rows = [row if row and row.status == "answered" else None for row in rows]
    values = build_column("", [(row.answer if kind == "text" else row.value) if row else None for row in answered_rows])
    citations = [
        (row and "\n".join(f"p. {citation['page']}: {citation['quote']}" for citation in row.citations)) or None
        for row in rows
    ]
    return [
        _cast_values(values, kind),
        *([build_column(" [unit]", [row.unit if row else None for row in answered_rows])] if kind == "number" else []),
        build_column(" [citations]", citations),
        build_column(" [status]", [row.status if row else None for row in rows]),
        build_column(" [note]", [row.answer if row and row.status != "answered" else None for row in rows]),
    ]


def _cast_values(values: pl.Series, kind: str) -> pl.Series:
    match kind:
        case "number":
            return values.cast(pl.Float64)
        case "date":
            return values.str.to_date("%Y-%m-%d")
        case "yes/no":
            return values == "yes"
        case _:
            return values
