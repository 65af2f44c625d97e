"""Commands that update a corpus from its sources and download the required models."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from corpuscle.cli.command_factory import ReportedError, define_command
from corpuscle.cli.options import ChatModelOptions
from corpuscle.corpus.corpus import Corpus
from corpuscle.schemas.results import Result

Globs = list[str] | None


class ParserOptions:
    embedder: Annotated[str | None, Option(help="A sentence-transformers model, by name or directory.")] = None
    pdf_mode: Annotated[
        Literal["fast", "accurate", "auto"] | None, Option("--pdf", help="The PDF parsing mode.", show_default="fast")
    ] = None
    ocr: Annotated[
        Literal["rapidocr", "tesseract", "off"] | None,
        Option(help="The OCR engine for scanned pages.", show_default="rapidocr"),
    ] = None


class IngestRunOptions:
    password_file: Annotated[
        Path | None, Option("--passwords", help="A file of passwords to try, one per line.", resolve_path=True)
    ] = None
    vectors: Annotated[bool, Option(help="Compute embeddings after the text is published.")] = True
    allow_mass_delete: Annotated[
        bool, Option("--allow-mass-delete", help="Proceed even if most files would be removed.")
    ] = False
    max_failed: Annotated[
        int | None, Option(min=0, help="Fail if more files than this cannot be read.", show_default="10, or 2%")
    ] = None
    dry_run: Annotated[bool, Option("--dry-run", help="Report the planned changes without making them.")] = False


class IngestSourceOptions:
    at: Annotated[
        str | None,
        Option(help="The source's path in the corpus.", show_default="the source's base name", metavar="PATH"),
    ] = None
    include: Annotated[Globs, Option(help="Read only matching files. Adds to the saved globs.", metavar="GLOB")] = None
    exclude: Annotated[Globs, Option(help="Skip matching files. Adds to the saved globs.", metavar="GLOB")] = None
    remove_include: Annotated[Globs, Option(help="Remove a saved --include glob.", metavar="GLOB")] = None
    remove_exclude: Annotated[Globs, Option(help="Remove a saved --exclude glob.", metavar="GLOB")] = None
    inventory: Annotated[
        str | None, Option(help="List objects from this S3 Inventory. Saved for refreshes.", metavar="URI")
    ] = None
    profile: Annotated[
        str | None, Option("--source-profile", help="The AWS profile that reads the source. Saved for refreshes.")
    ] = None


@define_command(IngestSourceOptions, ParserOptions, IngestRunOptions)
def ingest_source(
    corpus: Corpus, source: Annotated[str, Argument(help="A directory or s3://bucket/prefix.")], **options: Any
) -> Result:
    """Update the corpus from a directory or an S3 prefix."""
    return _set_failure_limit(corpus, options.pop("max_failed", None)).ingest(source, progress=True, **options)


@define_command(ParserOptions, IngestRunOptions)
def refresh_sources(corpus: Corpus, **options: Any) -> Result:
    """Update the corpus from all of its sources."""
    return _set_failure_limit(corpus, options.pop("max_failed", None)).refresh(progress=True, **options)


def _set_failure_limit(corpus: Corpus, max_failed: int | None) -> Corpus:
    if max_failed is not None:
        corpus.settings = corpus.settings.model_copy(update={"max_failed_files": max_failed, "max_failed_share": 0})
    return corpus


@define_command(ParserOptions, ChatModelOptions)
def download_models(
    corpus: Corpus,
    folder: Annotated[
        str | None, Argument(help="An output directory for an offline bundle.", show_default="this machine's caches")
    ] = None,
    check: Annotated[bool, Option("--check", help="Check offline that no model is missing.")] = False,
    chat: Annotated[bool, Option(help="Also download the chat model, unless a model server is set.")] = True,
) -> Result:
    """Download every model that the settings require, for offline use."""
    report = corpus.models(folder, check=check, chat=chat)
    if missing_models := [model for model in report.items if model.state == "missing"]:
        missing_model = missing_models[0]
        if check and missing_model.role != "ocr":
            raise ReportedError(
                f"{missing_model.name}: {missing_model.note}; run `corpuscle models` with network access", report
            )
        raise ReportedError(missing_model.note or missing_model.name, report)
    return report


def register_commands(app: typer.Typer) -> None:
    """Add `ingest`, `refresh` and `models` to `app`."""
    commands: dict[str, Callable[..., None]] = {
        "ingest": ingest_source,
        "refresh": refresh_sources,
        "models": download_models,
    }
    for name, function in commands.items():
        app.command(name, rich_help_panel="Ingest")(function)
