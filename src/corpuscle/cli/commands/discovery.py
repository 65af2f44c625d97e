"""Commands for legal discovery: matter settings, search terms, tags, samples and productions."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Argument, Option

from corpuscle.cli.command_factory import define_command
from corpuscle.cli.options import AllOption, ViewOptions
from corpuscle.corpus.corpus import Corpus
from corpuscle.discovery.results import FOUND_VERDICTS
from corpuscle.schemas.results import Result

_DEDUPE_HELP = "Remove duplicate families across: none, matter or custodian."

OutputSheetOption = Annotated[str | None, Option(help="Write the result to this .csv or .xlsx file.", metavar="FILE")]
ScanResultOption = Annotated[str | None, Option(help="The output file of `scan --out`.", metavar="FILE")]


def _build_filter_option(help: str, *names: str, **options: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Document filters", **options)


def _build_load_file_option(help: str, **options: Any) -> Any:
    return Option(help=help, rich_help_panel="Load file", **options)


class SearchScopeOptions:
    folder: Annotated[
        str | None, _build_filter_option("Include only documents at or below this path.", "--in", metavar="FOLDER")
    ] = None
    query: Annotated[str | None, _build_filter_option("Include only documents that match this `match` query.")] = None


class DocumentFilterOptions:
    since: Annotated[
        str | None,
        _build_filter_option("Include only families dated in or after this period: 2024, 2024-03 or 2024-03-15."),
    ] = None
    until: Annotated[str | None, _build_filter_option("Include only families dated in or before this period.")] = None
    tag: Annotated[list[str] | None, _build_filter_option("Include only documents with one of these tags.")] = None
    dedupe: Annotated[str | None, _build_filter_option(_DEDUPE_HELP, show_default="the matter's setting")] = None


class MatterOptions:
    timezone: Annotated[str | None, Option(help="The time zone of all dates, such as America/Chicago.")] = None
    custodian_level: Annotated[
        int | None, Option(help="The depth of the folder that names the custodian; 0 is the source.")
    ] = None
    custodians: Annotated[str | None, Option(help="A sheet with path and custodian columns.", metavar="FILE")] = None
    families: Annotated[str | None, Option(help="A sheet with path and parent columns.", metavar="FILE")] = None
    hashes: Annotated[
        str | None, Option(help="A list of MD5 or SHA-256 hashes of system files to exclude.", metavar="FILE")
    ] = None
    dedupe: Annotated[str | None, Option(help=_DEDUPE_HELP)] = None


@define_command(MatterOptions, ViewOptions)
def configure_matter(corpus: Corpus, **options: Any) -> Result:
    """Set the matter's time zone, custodians and exclusions, and print a summary. An empty FILE removes that list."""
    return corpus.matter(**options)


class DocumentListOptions:
    out: OutputSheetOption = None
    threads: Annotated[bool, Option("--threads", help="Find mail threads and their inclusive messages.")] = False
    near: Annotated[float | None, Option(help="Group near-duplicates with at least this similarity, such as 0.8.")] = (
        None
    )
    limit: Annotated[
        int, Option("--limit", "-n", min=1, help="The maximum number of documents to print; --out receives all.")
    ] = 50
    cursor: Annotated[str | None, Option(help="The `next` value of the previous page.")] = None
    all: AllOption = False


@define_command(DocumentListOptions, SearchScopeOptions, DocumentFilterOptions, ViewOptions)
def list_documents(corpus: Corpus, **options: Any) -> Result:
    """List documents with their control numbers, families, custodians, hashes and duplicates."""
    if options.pop("all"):
        del options["limit"]
    return corpus.documents(**options)


@define_command(SearchScopeOptions, DocumentFilterOptions, ViewOptions)
def report_search_terms(
    corpus: Corpus,
    terms: Annotated[
        str, Argument(help="A file with one term per line, or a sheet with a term column.", metavar="FILE")
    ],
    out: OutputSheetOption = None,
    all: Annotated[bool, Option("--all", hidden=True)] = False,  # the list is never truncated
    **options: Any,
) -> Result:
    """Report each search term's documents, documents with family and unique hits."""
    return corpus.terms(terms, out=out, **options)


_DEFAULT_VERDICTS = ", ".join(FOUND_VERDICTS)


class TagOptions:
    scan: ScanResultOption = None
    verdict: Annotated[
        list[str] | None,
        Option(
            help="The scan verdicts to tag.", show_default=f"{_DEFAULT_VERDICTS}; for privilege, also maybe and unknown"
        ),
    ] = None
    family: Annotated[bool, Option("--family", help="Include the families of the selected documents.")] = False
    remove: Annotated[bool, Option("--remove", help="Remove the tag.")] = False
    note: Annotated[
        str | None, Option(help="The reason for the tag; for privilege, the basis in the privilege log.")
    ] = None


@define_command(TagOptions, SearchScopeOptions, ViewOptions)
def tag_documents(
    corpus: Corpus,
    name: Annotated[str, Argument(help="A tag, such as responsive, privileged or not-privileged.", metavar="TAG")],
    paths: Annotated[
        list[str] | None, Argument(help="Documents to tag. A folder or mailbox selects all of its documents.")
    ] = None,
    **options: Any,
) -> Result:
    """Tag documents by path, by query or by a scan's result."""
    return corpus.tag(name, *paths or (), **options)


@define_command(ViewOptions)
def list_tags(
    corpus: Corpus,
    path: Annotated[str, Argument(help="A document or a folder.")] = "/",
    history: Annotated[bool, Option("--history", help="List every change, with its author and time.")] = False,
    **options: Any,
) -> Result:
    """List tags and how many documents have each."""
    return corpus.tags(path, history=history, **options)


class SampleOptions:
    out: Annotated[
        str | None, Option(help="Draw a sample and write it to this .csv or .xlsx file.", metavar="FILE")
    ] = None
    coded: Annotated[str | None, Option(help="Evaluate the review from this coded sheet.", metavar="FILE")] = None
    terms: Annotated[str | None, Option(help="The terms that culled the documents.", metavar="FILE")] = None
    scan: ScanResultOption = None
    verdict: Annotated[
        list[str] | None, Option(help="The scan verdicts that count as found.", show_default=_DEFAULT_VERDICTS)
    ] = None
    found: Annotated[
        str | None, Option(help="Instead of --scan, the tag of the documents that were found.", metavar="TAG")
    ] = None
    size: Annotated[int, Option(help="The sample size per stratum.")] = 400
    seed: Annotated[int, Option(help="The random seed. The same seed draws the same sample.")] = 0
    confidence: Annotated[float, Option(help="The confidence level of the intervals.")] = 0.95


@define_command(SampleOptions, SearchScopeOptions, DocumentFilterOptions, ViewOptions)
def sample_documents(corpus: Corpus, **options: Any) -> Result:
    """Draw a blind sample, or estimate recall, precision, richness and elusion from a coded one."""
    return corpus.sample(**options)


class VolumeOptions:
    out: Annotated[str, Option(help="The output directory for the volume and its privilege log.", metavar="FOLDER")]
    prefix: Annotated[str, Option(help="The prefix of the Bates numbers, such as ACME.")]
    volume: Annotated[str | None, Option(help="The volume's name.", show_default="VOL001, VOL002, ...")] = None
    start: Annotated[int | None, Option(help="The first Bates number.", show_default="the next unused")] = None
    digits: Annotated[int, Option(help="The number of digits in each Bates number.")] = 7
    again: Annotated[bool, Option("--again", help="Include previously produced families, under new numbers.")] = False
    fields: Annotated[str | None, _build_load_file_option("A comma-separated list of FIELD or FIELD=HEADER.")] = None
    separator: Annotated[str | None, _build_load_file_option("The field separator.", show_default="0x14")] = None
    quote: Annotated[
        str | None, _build_load_file_option("The character that encloses each value.", show_default="þ")
    ] = None
    newline: Annotated[
        str | None, _build_load_file_option("The replacement for a line break in a value.", show_default="®")
    ] = None
    encoding: Annotated[str, _build_load_file_option("utf-8-sig, utf-8 (no byte-order mark) or utf-16.")] = "utf-8-sig"
    date_format: Annotated[str, _build_load_file_option("The strftime format of dates.")] = "%m/%d/%Y"
    path_separator: Annotated[str, _build_load_file_option("The separator in the paths of native and text files.")] = (
        "\\"
    )


@define_command(VolumeOptions, SearchScopeOptions, DocumentFilterOptions, ViewOptions)
def produce_volume(corpus: Corpus, **options: Any) -> Result:
    """Write a volume of natives, text and a Concordance load file, withholding privileged documents."""
    return corpus.produce(**options)


def register_commands(app: typer.Typer) -> None:
    """Add the discovery commands to `app`."""
    commands: dict[str, Callable[..., None]] = {
        "matter": configure_matter,
        "documents": list_documents,
        "terms": report_search_terms,
        "tag": tag_documents,
        "tags": list_tags,
        "sample": sample_documents,
        "produce": produce_volume,
    }
    for name, function in commands.items():
        app.command(name, rich_help_panel="Discovery")(function)
