"""Generates one command per declared tool."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args

import typer

from corpuscle.cli.command_factory import set_signature
from corpuscle.cli.options import CorpusOption, JsonOption, SnapshotOption, UserOption
from corpuscle.cli.output import print_message, print_result
from corpuscle.corpus.corpus import Corpus
from corpuscle.corpus.view import TOOLS
from corpuscle.query.context import QueryContext
from corpuscle.query.tools.declaration import Filters, Flag, Tool
from corpuscle.schemas.errors import BadArgumentsError
from corpuscle.schemas.results import Listing, Result
from corpuscle.utils.formatting import format_count

_OutOption = Annotated[
    str | None,
    typer.Option("--out", help="Write every item to a .csv, .xlsx, .jsonl or .parquet file.", metavar="FILE"),
]


def _build_typer_parameter(parameter: inspect.Parameter) -> inspect.Parameter:
    value_type, *metadata = get_args(parameter.annotation)
    union_members = get_args(value_type)
    if len(union_members) > 2 and str in union_members:  # command-line arguments are always strings
        value_type = list[str] | None if list[str] in union_members else str | None
    help = next((marker.description for marker in metadata if getattr(marker, "description", None)), None)
    default_names = () if parameter.default is parameter.empty else (f"--{parameter.name.replace('_', '-')}",)
    names = next((marker.names for marker in metadata if isinstance(marker, Flag)), default_names)
    panel = "Filters" if parameter.name in Filters.__annotations__ else None
    declaration = typer.Option(*names, help=help, rich_help_panel=panel) if names else typer.Argument(help=help)
    return parameter.replace(annotation=Annotated[value_type, declaration], kind=parameter.KEYWORD_ONLY)


def _export_result(tool: Tool, context: QueryContext, arguments: dict[str, Any], out: str) -> Result:
    import polars as pl

    from corpuscle.tabular.files import check_output, write_table

    check_output(out)
    result = tool(context, {**arguments, "all": True})
    assert isinstance(result, Listing)
    if items := result.model_dump(mode="json")["items"]:
        table = pl.DataFrame(items, infer_schema_length=None)
    else:
        (item_type,) = get_args(type(result).model_fields["items"].annotation)
        table = pl.DataFrame(
            schema=dict.fromkeys(getattr(result, "columns", None) or item_type.model_fields, pl.String)
        )
    write_table(out, table)
    print_message("\n".join([f"Wrote {format_count(table.height, 'row')} to {out}", *result.notes]))
    return result


def _build_command(tool: Tool) -> Callable[..., None]:
    def run_tool(
        *,
        corpus: CorpusOption = None,
        snapshot: SnapshotOption = None,
        user: UserOption = None,
        as_json: JsonOption = False,
        out: _OutOption = None,
        **arguments: Any,
    ) -> None:
        try:
            view = Corpus(corpus).view(user, snapshot)
            result = _export_result(tool, view, arguments, out) if out else tool(view, arguments)
        except BadArgumentsError as error:
            raise typer.BadParameter(str(error)) from error
        if as_json or not out:
            print_result(result, as_json)

    *shared_parameters, out_option, _ = inspect.signature(run_tool).parameters.values()
    parameters = [*map(_build_typer_parameter, tool.parameters), *shared_parameters]
    if issubclass(tool.result_type, Listing) and any(parameter.name == "all" for parameter in parameters):
        parameters.append(out_option)
    return set_signature(run_tool, parameters)


def register_commands(app: typer.Typer) -> None:
    """Add a command for each tool to `app`."""
    for tool in TOOLS.values():
        app.command(tool.name, help=tool.description, rich_help_panel="Explore")(_build_command(tool))
