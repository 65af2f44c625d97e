"""Commands that inspect and maintain a corpus."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Argument, Option

from corpuscle.cli.command_factory import ReportedError, define_command
from corpuscle.cli.options import AllOption, ChatModelOptions, LimitOption, UserOptions
from corpuscle.corpus.corpus import Corpus
from corpuscle.schemas.results import Result
from corpuscle.utils.formatting import format_count

DryRunOption = Annotated[bool, Option("--dry-run", help="Report what would be deleted without deleting it.")]


class PaginationOptions:
    cursor: Annotated[str | None, Option(help="The `next` value of the previous page.")] = None
    all: AllOption = False


@define_command(PaginationOptions, UserOptions)
def list_snapshots(corpus: Corpus, limit: LimitOption = 50, **options: Any) -> Result:
    """List the snapshots that can be read, newest first."""
    return corpus.snapshots(limit=limit, **options)


@define_command()
def list_runs(corpus: Corpus, limit: LimitOption = 20, all: AllOption = False) -> Result:
    """List the reports of past ingests and refreshes, newest first."""
    return corpus.runs(limit=limit, all=all)


@define_command(PaginationOptions, UserOptions)
def diff_snapshots(
    corpus: Corpus,
    first: Annotated[int, Argument(help="The first snapshot's number.")],
    second: Annotated[int | None, Argument(help="The second snapshot's number.", show_default="the newest")] = None,
    limit: LimitOption = 100,
    **options: Any,
) -> Result:
    """List the paths that were added, changed, removed or renamed between two snapshots."""
    return corpus.diff(first, second, limit=limit, **options)


@define_command()
def roll_back_snapshot(
    corpus: Corpus, snapshot: Annotated[int, Argument(help="The number of the snapshot to restore.")]
) -> Result:
    """Create a new snapshot with the contents of an earlier one."""
    return corpus.rollback(snapshot)


@define_command()
def unmount_source(corpus: Corpus, mount: Annotated[str, Argument(help="The source's path in the corpus.")]) -> Result:
    """Remove a source from the corpus. Earlier snapshots retain it."""
    return corpus.unmount(mount)


@define_command()
def compact_segments(
    corpus: Corpus,
    full: Annotated[
        bool, Option("--full", help="Rewrite a large segment even if only one document is unreferenced.")
    ] = False,
    reindex: Annotated[bool, Option("--reindex", help="Rebuild every index from the Parquet tables.")] = False,
) -> Result:
    """Merge small segments, and drop content that no path references."""
    return corpus.compact(full=full, reindex=reindex)


@define_command()
def collect_garbage(
    corpus: Corpus,
    keep_days: Annotated[
        float | None, Option(min=0, help="Retain a superseded snapshot for this many days.", show_default="7")
    ] = None,
    dry_run: DryRunOption = False,
) -> Result:
    """Expire old snapshots, and delete unreferenced objects."""
    return corpus.gc(keep_days=keep_days, dry_run=dry_run)


@define_command()
def verify_corpus(
    corpus: Corpus, snapshot: Annotated[int | None, Option(help="Check only this snapshot.", show_default="all")] = None
) -> Result:
    """Check every object against its checksum, and the tables against each other."""
    if not (report := corpus.verify(snapshot)).ok:
        raise ReportedError(
            f"the corpus has {format_count(len(report.problems), 'problem')}, such as: {report.problems[0]}; "
            "restore from a backup, or roll back to an intact snapshot",
            report,
        )
    return report


@define_command()
def purge_path(
    corpus: Corpus,
    path: Annotated[str, Argument(help="A file or a folder in the corpus.")],
    dry_run: DryRunOption = False,
    lift: Annotated[bool, Option("--lift", help="Let refreshes read a purged path again.")] = False,
) -> Result:
    """Permanently erase a path's text and vectors from every snapshot, and exclude it from later refreshes."""
    if lift and dry_run:
        raise typer.BadParameter("--lift deletes nothing, so it cannot be combined with --dry-run")
    return corpus.lift_purge(path) if lift else corpus.purge(path, dry_run=dry_run)


@define_command()
def manage_holds(
    corpus: Corpus,
    path: Annotated[str | None, Argument(help="A file or a folder. Omit it to list the holds.")] = None,
    reason: Annotated[str, Option(help="The reason for the hold, such as the matter's name.")] = "",
    release: Annotated[bool, Option("--release", help="Release the hold.")] = False,
) -> Result:
    """Put a path under a legal hold: purge refuses it, gc retains its versions, and its originals are stored."""
    if path is not None:
        return corpus.release(path) if release else corpus.hold(path, reason)
    if release or reason:
        raise typer.BadParameter("--release and --reason require a path")
    return corpus.holds()


@define_command(ChatModelOptions)
def run_diagnostics(corpus: Corpus) -> Result:
    """Check the corpus, its sources, the disk, Ray, Prefect, the GPU, OCR and the model. It changes nothing."""
    if not (report := corpus.doctor()).ok:
        failures = [check for check in report.items if not check.ok]
        names = ", ".join(check.name for check in failures)
        raise ReportedError(f"{format_count(len(failures), 'check')} failed ({names}): {failures[0].detail}", report)
    return report


def register_commands(app: typer.Typer) -> None:
    """Add the maintenance commands to `app`."""
    commands: dict[str, Callable[..., None]] = {
        "runs": list_runs,
        "snapshots": list_snapshots,
        "diff": diff_snapshots,
        "rollback": roll_back_snapshot,
        "unmount": unmount_source,
        "compact": compact_segments,
        "gc": collect_garbage,
        "verify": verify_corpus,
        "purge": purge_path,
        "hold": manage_holds,
        "doctor": run_diagnostics,
    }
    for name, function in commands.items():
        app.command(name, rich_help_panel="Maintenance")(function)
