"""Declares a tool once: a typed function of a `QueryContext`, with a docstring and a Pydantic result.

The explorer sends its tools' docstrings, rendered results and error messages to the chat model, so changing that text
requires a new `agent.prompts.PROMPT_VERSION`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Concatenate

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from corpuscle.query.context import QueryContext
from corpuscle.query.segments.shards import collect_missing_segments
from corpuscle.query.tools.arguments import MAX_TEXT_CHARS, Filters, Flag
from corpuscle.schemas.errors import BadArgumentsError, UnavailableError
from corpuscle.schemas.results import Listing, Result
from corpuscle.schemas.settings import format_validation_error
from corpuscle.utils.formatting import format_count

__all__ = ["MAX_TEXT_CHARS", "Filters", "Flag", "Folder", "Tool", "declare_tool", "get_tool", "index_tools"]


Folder = Annotated[str, Field(description="Only files at or below this path."), Flag("--in")]

_FILTER_NAMES = frozenset(Filters.__annotations__)


@dataclass(frozen=True)
class Tool:
    """A tool's released name and its implementation. Calling it validates the arguments and records an audit event."""

    name: str
    function: Callable[..., Result]

    @property
    def description(self) -> str:
        return inspect.getdoc(self.function) or ""

    @property
    def parameters(self) -> list[inspect.Parameter]:
        """The parameters after the context, with `**filters` expanded."""
        _, *declared = inspect.signature(self.function).parameters.values()
        if not declared or declared[-1].kind != inspect.Parameter.VAR_KEYWORD:
            return declared
        return declared[:-1] + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in Filters.__annotations__.items()
        ]

    @property
    def result_type(self) -> type[Result]:
        return inspect.signature(self.function).return_annotation  # type: ignore[no-any-return]

    @functools.cached_property
    def arguments_model(self) -> type[BaseModel]:
        fields: dict[str, Any] = {
            parameter.name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
            for parameter in self.parameters
        }
        return create_model(f"{self.name.title()}Arguments", __config__=ConfigDict(extra="forbid"), **fields)

    def __call__(self, context: QueryContext, arguments: Mapping[str, Any]) -> Result:
        try:
            validated = vars(self.arguments_model.model_validate(arguments))
        except ValidationError as error:
            raise BadArgumentsError(f"bad arguments for {self.name}: {format_validation_error(error)}") from error
        keywords = {name: value for name, value in validated.items() if value is not None or name not in _FILTER_NAMES}
        context.drop_stale_tables()
        with collect_missing_segments() as missing_ids:
            result = self.function(context, **keywords)
        if isinstance(result, Listing):
            filters = {name: keywords[name] for name in _FILTER_NAMES.intersection(keywords)}
            if filters and not result.items:
                filter_notes = context.select_files(keywords.get("folder", "/"), **filters).notes
                result.notes = list(dict.fromkeys([*result.notes, *filter_notes]))
            if missing_ids:
                result.missing_segments = len(missing_ids)
                result.total = None
                segments = format_count(len(missing_ids), "segment")
                result.notes.append(f"incomplete: no shard answered for {segments}; try again")
        elif missing_ids:
            raise UnavailableError(f"no shard answered for {format_count(len(missing_ids), 'segment')}; try again")
        context.record_audit_event(self.name, arguments, result)
        return result


type ToolFunction[**P, R] = Callable[Concatenate[QueryContext, P], R]


def declare_tool[**P, R: Result](*, name: str) -> Callable[[ToolFunction[P, R]], ToolFunction[P, R]]:
    """Declare a tool, whose calls from Python are validated like those from any other interface.

    `name` is its command, HTTP route, MCP tool and audit action. To publish the tool, add it to `View` and `TOOLS`.
    """

    def decorate(function: ToolFunction[P, R]) -> ToolFunction[P, R]:
        tool = Tool(name, function)
        positional_names = [parameter.name for parameter in tool.parameters if parameter.kind != parameter.KEYWORD_ONLY]

        @functools.wraps(function)
        def call_tool(context: QueryContext, /, *args: P.args, **kwargs: P.kwargs) -> R:
            if len(args) > len(positional_names):
                raise TypeError(f"{name}() takes at most {len(positional_names)} positional arguments")
            return tool(context, dict(**dict(zip(positional_names, args, strict=False)), **kwargs))  # type: ignore[return-value]

        call_tool.tool = tool  # type: ignore[attr-defined]
        return call_tool

    return decorate


def get_tool(function: Callable[..., Result]) -> Tool:
    """Return the declaration of a function that is decorated with `@declare_tool`."""
    tool: Tool = function.tool  # type: ignore[attr-defined]
    return tool


def index_tools(*functions: Callable[..., Result]) -> Mapping[str, Tool]:
    """Map each tool's name to its declaration, in the order of `functions`."""
    return {tool.name: tool for tool in map(get_tool, functions)}
