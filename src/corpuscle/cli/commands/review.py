"""Commands that run a model over many documents or many questions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer import Argument, Option

from corpuscle.cli.command_factory import ReportedError, define_command
from corpuscle.cli.options import ChatModelOptions, FolderOption, ViewOptions
from corpuscle.corpus.corpus import Corpus
from corpuscle.review.results import (
    DEFAULT_CONCURRENCY,
    DEFAULT_CONFIDENCE,
    DEFAULT_RECALL,
    DEFAULT_SEED,
    ReviewFailedError,
)
from corpuscle.schemas.results import Result

_FORMATS_HELP = "A .csv, .xlsx, .jsonl or .parquet file, on disk or in S3."


@contextmanager
def _print_report_on_failure() -> Iterator[None]:
    try:
        yield
    except ReviewFailedError as error:
        raise ReportedError(str(error), error.report) from error


class ReviewCommandOptions:
    folder: FolderOption = "/"
    max_tokens: Annotated[int | None, Option(help="Stop starting requests that would exceed this token budget.")] = None
    concurrency: Annotated[int, Option(help="The maximum number of concurrent requests to the model server.")] = (
        DEFAULT_CONCURRENCY
    )
    dry_run: Annotated[bool, Option("--dry-run", help="Estimate the token count without sending requests.")] = False
    save: Annotated[
        str | None, Option(help="Save it under this name, to rerun after each refresh.", metavar="NAME")
    ] = None
    all: Annotated[bool, Option("--all", help="Return every item, not the first 1,000.")] = False


class ScanCommandOptions:
    out: Annotated[str | None, Option(help=_FORMATS_HELP)] = None
    exhaustive: Annotated[bool, Option("--exhaustive", help="Send every document to the model.")] = False
    recall: Annotated[float, Option(help="Without --exhaustive, stop once a sample shows this recall.")] = (
        DEFAULT_RECALL
    )
    confidence: Annotated[float, Option(help="The confidence level of the recall interval.")] = DEFAULT_CONFIDENCE
    seed: Annotated[int, Option(help="The random seed of the sample.")] = DEFAULT_SEED


@define_command(ScanCommandOptions, ReviewCommandOptions, ChatModelOptions, ViewOptions)
def scan_documents(
    corpus: Corpus, criterion: Annotated[str, Argument(help="What makes a document relevant.")], **options: Any
) -> Result:
    """Give every document in scope a verdict: relevant, maybe, skip or unreadable."""
    with _print_report_on_failure():
        return corpus.scan(criterion, progress=True, **options)


class BatchCommandOptions:
    out: Annotated[str, Option(help="The output file: .csv, .xlsx, .jsonl or .parquet.")]
    each: Annotated[
        str | None, Option(help="Ask each question about each matching file. Ignores case.", metavar="GLOB")
    ] = None
    wide: Annotated[bool, Option("--wide", help="With --each, write one row per file and one column per question.")] = (
        False
    )


@define_command(BatchCommandOptions, ReviewCommandOptions, ChatModelOptions, ViewOptions)
def answer_questions(corpus: Corpus, questions: Annotated[str, Argument(help=_FORMATS_HELP)], **options: Any) -> Result:
    """Answer a sheet of questions, keeping its rows and columns."""
    with _print_report_on_failure():
        return corpus.batch(questions, progress=True, **options)


@define_command()
def manage_standing_questions(
    corpus: Corpus,
    run: Annotated[bool, Option("--run", help="Run the saved scans and batches now.")] = False,
    remove: Annotated[str | None, Option(help="Remove the saved scan or batch with this name.", metavar="NAME")] = None,
) -> Result:
    """List the saved scans and batches, which run after each refresh."""
    reports = corpus.standing(run=run, remove=remove)
    if failed := next((report for report in reports.items if report.error), None):
        raise ReportedError(f"{failed.name} failed: {failed.error}", reports)
    return reports


def register_commands(app: typer.Typer) -> None:
    """Add `scan`, `batch` and `standing` to `app`."""
    commands: dict[str, Callable[..., None]] = {
        "scan": scan_documents,
        "batch": answer_questions,
        "standing": manage_standing_questions,
    }
    for name, function in commands.items():
        app.command(name, rich_help_panel="Ask")(function)
