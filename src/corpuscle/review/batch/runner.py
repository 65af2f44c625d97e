"""Runs one batch of questions, from its sheet to its report."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator

import polars as pl

from corpuscle.agent.prompts import PROMPT_VERSION
from corpuscle.query.context import QueryContext
from corpuscle.query.patterns import build_path_regex
from corpuscle.query.tools.declaration import MAX_TEXT_CHARS
from corpuscle.review.batch.answer_types import AnswerType, is_expected_answer
from corpuscle.review.batch.answering import (
    TOKENS_PER_QUESTION,
    AnswerRow,
    BatchQuestion,
    answer_question,
    compute_dependencies,
)
from corpuscle.review.batch.grid import build_question_columns
from corpuscle.review.llm_executor import JobDispatcher, has_too_many_failures
from corpuscle.review.response_cache import ResponseCache, compute_digest
from corpuscle.review.results import (
    BATCH_TRUNCATION_NOTE,
    MAX_RETURNED_ITEMS,
    BatchReport,
    BatchRequest,
    Estimate,
    ReviewFailedError,
    Score,
)
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.status import READABLE
from corpuscle.storage.object_store import ObjectStore
from corpuscle.tabular.files import check_output, read_file, write_table
from corpuscle.tabular.reader import MAX_ROWS, read_sheet
from corpuscle.utils.formatting import format_count
from corpuscle.utils.paths import is_within, normalize_path

_logger = logging.getLogger(__name__)

_CACHED_STATUSES = ("answered", "conflicting", "not_found", "unsupported")
_RETRY_LAST = "retry_last"  # stored in place of a row that exhausted its budget or is unsupported
_SETTINGS_IN_CACHE_KEY = {"max_steps", "max_question_tokens", "query_prefix", "reranker"}
_CITATIONS_DTYPE = pl.List(pl.Struct({"path": pl.String, "page": pl.Int64, "quote": pl.String}))


class BatchRunner:
    """A planned batch on one snapshot. The constructor reads the sheet and loads the cached answers."""

    kind = "batch"

    def __init__(
        self,
        store: ObjectStore,
        context: QueryContext,
        model_name: str,
        request: BatchRequest,
        sheet: bytes | None = None,
        *,
        model_key: str,
    ) -> None:
        self.model_key = model_key
        self.writes_failed_output = True
        self.context = context
        self.request = request
        self.model_name = model_name
        if sheet is None:
            sheet = read_file(request.questions, context.settings.s3_options)
        self._sheet = read_sheet(sheet, request.questions)
        if request.out == request.questions:
            raise BadRequestError(f"--out would overwrite the questions in {request.questions}; choose another file")
        if request.wide and not request.each:
            raise BadRequestError("--wide requires --each")
        if request.out:
            check_output(request.out, context.settings.s3_options)
        options = context.settings.model_dump(include=_SETTINGS_IN_CACHE_KEY)
        self._cache = ResponseCache(
            store, context.snapshot, "batches", PROMPT_VERSION, model_key, options, context.access.key
        )
        self._folder = context.catalog.resolve_path(request.folder)
        self._notes: list[str] = []
        self._kinds: list[str] = []  # the answer type of each row of the sheet
        # Per output row: the sheet row index, the file path, and the question or its error.
        self._cells = list(self._build_cells())
        if not self._cells:
            raise BadRequestError(f"no file that matches {request.each} is in the folder of any question")
        self._content_ids_by_path: dict[str, list[str]] = {}
        self._keys = {
            cell: self._compute_cache_key(cell) for _, _, cell in self._cells if isinstance(cell, BatchQuestion)
        }
        self._answers: dict[str, AnswerRow] = {}
        self._pending_questions: dict[str, BatchQuestion] = {}
        for question, key in self._keys.items():
            if key not in self._answers and key not in self._pending_questions:
                if row := self._get_cached_row(question, key):
                    self._answers[key] = row
                else:
                    self._pending_questions[key] = question
        self.size = (len(self._pending_questions), "questions")
        self.all_items = False
        self.table = pl.DataFrame()  # the output table, set by `run_review`
        self.rows: list[tuple[str, AnswerRow]] = []  # pairs of question name and answer, set by `run_review`

    def _build_cells(self) -> Iterator[tuple[int, str | None, BatchQuestion | AnswerRow]]:
        questions: list[BatchQuestion | AnswerRow] = []
        texts, folders, kinds, options = map(self._sheet.get_texts, ("question", "folder", "type", "choices"))
        if any(kinds) and not any(kind and AnswerType.resolve_kind(kind) for kind in set(kinds)):
            kinds = [""] * len(kinds)
            self._notes.append(
                "The type column contains none of text, number, date, yes/no or choice, so it was only copied."
            )
        for text, folder, kind, choices in zip(texts, folders, kinds, options, strict=True):
            try:
                if not 0 < len(text) <= MAX_TEXT_CHARS:
                    raise BadRequestError(f"question must have 1 to {MAX_TEXT_CHARS:,} characters, got {len(text):,}")
                questions.append(
                    BatchQuestion(
                        text,
                        self._resolve_folder(folder),
                        AnswerType.from_cells(kind, choices),
                        is_single_document=False,
                    )
                )
            except BadRequestError as error:
                _logger.debug("question %d is invalid: %s", len(questions) + 1, type(error).__name__)
                questions.append(AnswerRow(status="error", answer=str(error)))
        self._kinds = [cell.type.kind if isinstance(cell, BatchQuestion) else "text" for cell in questions]
        if not self.request.each:
            yield from ((index, None, cell) for index, cell in enumerate(questions))
            return
        regex = f"(?i){build_path_regex(self.request.each, self._folder)}"
        files = self.context.select_files(self._folder).files.filter(pl.col("path").str.contains(regex))
        file_count = files.height
        if not 0 < file_count * len(questions) <= MAX_ROWS:
            raise BadRequestError(
                f"{self.request.each} matches {format_count(file_count, 'file')}; "
                f"a grid must have 1 to {MAX_ROWS:,} cells"
            )
        for path, status, reason in files.select("path", "status", "reason").iter_rows():
            for index, cell in enumerate(questions):
                if isinstance(cell, AnswerRow):
                    yield index, path, cell
                elif not is_within(path, cell.folder):
                    continue
                elif status in READABLE:
                    yield index, path, cell._replace(folder=path, is_single_document=True)
                else:
                    yield index, path, AnswerRow(status="error", answer=f"unreadable ({status}: {reason})")

    def _resolve_folder(self, raw_folder: str) -> str:
        """Resolve a row's folder from the corpus root if that is within the batch's folder, and else relative to it."""
        folder = normalize_path(raw_folder) if raw_folder else self._folder
        return self.context.catalog.resolve_path(folder if is_within(folder, self._folder) else self._folder + folder)

    def _compute_cache_key(self, question: BatchQuestion) -> str:
        """Return the cache key. A single-document question is keyed by content, so that copies share an answer."""
        location: object = question.folder
        if question.is_single_document:
            if question.folder not in self._content_ids_by_path:
                self._content_ids_by_path[question.folder] = sorted(
                    compute_dependencies(self.context, question, []).values()
                )
            location = self._content_ids_by_path[question.folder]
        return compute_digest(question.text, location, question.type.kind, question.type.choices)

    def _get_cached_row(self, question: BatchQuestion, key: str) -> AnswerRow | None:
        if (cached_value := self._cache.get_value(key)) in (None, _RETRY_LAST):
            return None
        row = AnswerRow.model_validate(cached_value)
        if question.is_single_document or compute_dependencies(self.context, question, row.calls) == row.dependencies:
            return row
        return None

    def estimate_cost(self) -> Estimate:
        """Estimate the input tokens for the questions that have no cached answer."""
        job_count = len(self._pending_questions)
        basis = f"for {format_count(job_count, 'question')} at a typical {TOKENS_PER_QUESTION:,} each"
        return Estimate(
            snapshot=self.context.snapshot.number,
            jobs=job_count,
            input_tokens=job_count * TOKENS_PER_QUESTION,
            basis=basis,
        )

    def run_review(self, dispatcher: JobDispatcher, advance: Callable[[int], None]) -> BatchReport:
        """Answer the pending questions and write `request.out`. Raise ReviewFailedError if too many of them fail."""
        _logger.info("batch started: %d questions to ask, %d cached", len(self._pending_questions), len(self._answers))
        self._answer_questions(dispatcher, advance)
        failed_rows = [row for row in self._answers.values() if row.failed]
        _logger.info("batch finished: %d of %d questions failed", len(failed_rows), len(self._answers))
        has_failed = has_too_many_failures(len(failed_rows), len(self._answers))
        names = self._build_question_names()
        self.rows = [
            (f"{path}: {names[index]}" if path else names[index], self._get_row(cell))
            for index, path, cell in self._cells
        ]
        table = self._build_table()
        self.table = self._build_grid() if self.request.wide else table
        if self.request.out and (self.writes_failed_output or not has_failed):
            write_table(self.request.out, self.table, self.context.settings.s3_options)
        correct_flags = table["correct"].drop_nulls() if self._is_scored else pl.Series([], dtype=pl.Boolean)
        listed_rows = table if self.all_items else table.head(MAX_RETURNED_ITEMS)
        truncation_notes = [BATCH_TRUNCATION_NOTE] if len(listed_rows) < len(table) else []
        report = BatchReport(
            items=listed_rows.to_dicts(),
            total=table.height,
            notes=self._notes + truncation_notes,
            snapshot=self.context.snapshot.number,
            out=self.request.out,
            statuses=dict(table["status"].value_counts(sort=True).iter_rows()),
            score=Score(right=int(correct_flags.sum()), scored=len(correct_flags)) if len(correct_flags) else None,
            usage=dispatcher.usage.model_copy(update={"failures": len(failed_rows)}),
        )
        if has_failed:
            raise ReviewFailedError(
                f"the batch failed: no usable reply for {len(failed_rows):,} of "
                f"{format_count(len(self._answers), 'question')} "
                f"({(failed_rows[-1].answer or '')[:300]}); check the model server, then rerun",
                report,
            )
        return report

    def _answer_questions(self, dispatcher: JobDispatcher, advance: Callable[[int], None]) -> None:
        # Rows that exhausted their budget go last, or they could use up `max_tokens` on every rerun.
        keys = sorted(self._pending_questions, key=lambda key: self._cache.get_value(key) == _RETRY_LAST)
        with self._cache.flush_in_background():
            for question, result in dispatcher.run_jobs(
                answer_question, (self._pending_questions[key] for key in keys)
            ):
                key = self._keys[question]
                if result is None:
                    self._answers[key] = AnswerRow(
                        status="error", answer=dispatcher.describe_last_failure(self.context.access), failed=True
                    )
                else:
                    self._answers[key] = result.row
                    # "unsupported" is routine for a small model, but can indicate a faulty server for a large one.
                    is_retryable = result.row.status == "unsupported" and not result.is_small_model
                    if result.row.status == "out_of_budget" or is_retryable:
                        self._cache.put_value(key, _RETRY_LAST)
                    elif result.row.status in _CACHED_STATUSES and not result.is_partial:
                        self._cache.put_value(key, result.row.model_dump())
                advance(1)
        if all(row.status == "error" for row in self._answers.values()):
            dispatcher.raise_on_outage()

    def _build_question_names(self) -> list[str]:
        """Return a unique name per sheet row: its question, with its folder and row number if necessary."""
        names = self._sheet.get_texts("question")
        folders = [f" (in {folder})" if folder else "" for folder in self._sheet.get_texts("folder")]
        for suffixes in (folders, [f" ({index + 1})" for index in range(len(names))]):
            name_counts = Counter(names)
            names = [
                name + suffix if name_counts[name] > 1 else name for name, suffix in zip(names, suffixes, strict=True)
            ]
        return names

    def _get_row(self, cell: BatchQuestion | AnswerRow) -> AnswerRow:
        if isinstance(cell, AnswerRow):
            return cell
        row = self._answers.get(self._keys[cell]) or AnswerRow(
            status="out_of_budget", answer="not asked: the token cap was reached", failed=True
        )
        if not cell.is_single_document or not row.dependencies:
            return row
        # The question may have been asked about another path with the same content.
        asked_path = min((path for path in row.dependencies if path.startswith("/")), key=len)
        citations = [
            {**citation, "path": cell.folder + citation["path"].removeprefix(asked_path)} for citation in row.citations
        ]
        dependencies = {
            cell.folder + path.removeprefix(asked_path): content_id
            for path, content_id in row.dependencies.items()
            if path.startswith("/")
        }
        return row.model_copy(update={"citations": citations, "dependencies": dependencies})

    @property
    def _is_scored(self) -> bool:
        return any(self._sheet.get_texts("expected"))

    def _build_table(self) -> pl.DataFrame:
        """Return the sheet's rows and columns, followed by the result columns."""
        sheet_indexes = [index for index, _, _ in self._cells]
        rows = [row for _, row in self.rows]
        kinds = [cell.type.kind if isinstance(cell, BatchQuestion) else "text" for _, _, cell in self._cells]
        names = ["status", "answer", *(["value", "unit"] if set(kinds) != {"text"} else [])]
        result_columns = (
            [pl.Series("path", [path for _, path, _ in self._cells], pl.String)] if self.request.each else []
        )
        result_columns += [pl.Series(name, [getattr(row, name) for row in rows], pl.String) for name in names]
        result_columns.append(pl.Series("citations", [row.citations for row in rows], _CITATIONS_DTYPE))
        if self._is_scored:
            expected = self._sheet.get_texts("expected")
            correct_flags = (
                row.status in ("answered", "conflicting")
                and is_expected_answer(expected[index], row.answer or "", row.value, kind)
                if expected[index]
                else None
                for index, row, kind in zip(sheet_indexes, rows, kinds, strict=True)
            )
            result_columns.append(pl.Series("correct", list(correct_flags), pl.Boolean))
        input_table = self._sheet.table[sheet_indexes]
        result_names = {column.name for column in result_columns}
        for name in (name for name in input_table.columns if name.casefold() in result_names):
            new_name = f"input_{name}"
            while new_name in input_table.columns:
                new_name = f"input_{new_name}"
            input_table = input_table.rename({name: new_name})
        return input_table.with_columns(result_columns)

    def _build_grid(self) -> pl.DataFrame:
        """Return one row per document, with the columns of `build_question_columns` for each question."""
        texts = self._sheet.get_texts("question")
        headers = [
            text if texts.count(text) == 1 and text != "path" else f"{text} ({index + 1})"
            for index, text in enumerate(texts)
        ]
        rows = {(index, path): row for (index, path, _), (_, row) in zip(self._cells, self.rows, strict=True)}
        paths = list(dict.fromkeys(path for _, path in rows))
        columns = [pl.Series("path", paths, pl.String)]
        for index, (header, kind) in enumerate(zip(headers, self._kinds, strict=True)):
            columns += build_question_columns(header, kind, [rows.get((index, path)) for path in paths])
        return pl.DataFrame(columns)


def format_answer_cell(row: AnswerRow) -> str:
    """Return the answer in `row` as one string, prefixed by its status unless that is "answered"."""
    text = " ".join(filter(None, [row.value, row.unit])) or row.answer or ""
    return text if row.status == "answered" else f"[{row.status}] {text}"
