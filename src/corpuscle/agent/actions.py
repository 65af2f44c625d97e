"""Tool specifications, the JSON schema of an agent step, and the parsing and execution of tool calls."""

import functools
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from corpuscle.agent import calculator
from corpuscle.agent.failures import record_failure
from corpuscle.agent.json_schemas import (
    Schema,
    build_array_schema,
    build_enum_schema,
    build_object_schema,
    build_string_schema,
)
from corpuscle.agent.results import Action, Calculation, Phase
from corpuscle.agent.run_context import Agent
from corpuscle.agent.state import AgentState
from corpuscle.agent.verification.numbers import extract_numbers
from corpuscle.discovery.tools import match
from corpuscle.query.context import QueryContext
from corpuscle.query.tools import browse, grep, links, names, read, search, sql
from corpuscle.query.tools.declaration import index_tools
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.results import Result
from corpuscle.utils.paths import is_within, normalize_path

MAX_ACTIONS = 6
_LINES_BEFORE_HIT = 2
_TRIAGE_GROUPS = ("relevant", "maybe", "skip")
_COUNTING_TOOLS = ("grep", "match", "glob", "ls", "links")  # `search` is excluded: its total is bounded by `top`
_FILTER_PARAMETERS = ("type", "since", "until")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")

# Declarations of the TOOL_SPECS entries without a `description`. Their descriptions are part of the system
# prompt, so changing one requires a new `prompts.PROMPT_VERSION`.
TOOLS = index_tools(
    browse.list_directory,
    browse.list_tree,
    grep.grep_documents,
    links.list_links,
    match.match_documents,
    names.glob_files,
    names.find_files,
    read.read_document,
    read.preview_files,
    search.search_documents,
    sql.run_sql,
)


@dataclass(frozen=True)
class ToolSpec:
    """A tool as it is offered to the model. If `description` is None, that of `TOOLS[name]` is used."""

    phase: Phase
    parameters: tuple[str, ...]
    required_count: int = 1  # the number of leading `parameters` that are required
    description: str | None = None


TOOL_SPECS = {
    "search": ToolSpec("scan", ("query", "folder")),
    "grep": ToolSpec("scan", ("pattern", "folder", "ignore_case", *_FILTER_PARAMETERS, "cursor")),
    "match": ToolSpec("scan", ("query", "folder", "cursor")),
    "tree": ToolSpec("scan", ("path",), 0),
    "ls": ToolSpec("scan", ("path", "cursor"), 0),
    "glob": ToolSpec("scan", ("pattern", *_FILTER_PARAMETERS, "cursor")),
    "find": ToolSpec("scan", ("name",)),
    "preview": ToolSpec("scan", ("path", "cursor")),
    "sort": ToolSpec(
        "dive", _TRIAGE_GROUPS, 3, "Sort documents, as three lists of handles. The relevant ones are read at once."
    ),
    "read": ToolSpec("dive", ("path", "pages", "lines", "section", "grep", "cursor")),
    "scan": ToolSpec(
        "scan", ("criterion", "folder"), 1, 'Judge every document, for "all", "every" and "how many" questions. Costly.'
    ),
    "links": ToolSpec("backtrack", ("path", "back")),
    "sql": ToolSpec("compute", ("query",)),
    "calculate": ToolSpec("compute", ("expression",), 1, f"Arithmetic on plain numbers: {calculator.SYNTAX_HELP}."),
    "analyse": ToolSpec(
        "dive", ("path", "question"), 2, "Have an analyst go through a long document and bring quotes."
    ),
    "explore": ToolSpec(
        "scan",
        ("question", "folder"),
        1,
        "Hand a self-contained sub-question to another explorer. Several run at once.",
    ),
}
SUB_AGENT_TOOLS = ("analyse", "explore")
AGGREGATE_TOOLS = ("sql", "scan")  # their results depend on files that they do not name
_DOCUMENT_TOOLS = ("sort", "read", "links", "analyse")


def describe_tool(name: str) -> str:
    """Return the signature and description of the tool `name`, for the system prompt."""
    spec = TOOL_SPECS[name]
    return f"{name}({', '.join(spec.parameters)}): {spec.description or TOOLS[name].description}"


@functools.cache
def _build_parameter_schemas(name: str) -> Schema:
    fields = {} if TOOL_SPECS[name].description else TOOLS[name].arguments_model.model_fields
    boolean_names = {key for key, field in fields.items() if field.annotation is bool}
    return {
        key: {"type": "boolean"} if key in boolean_names else build_string_schema()
        for key in TOOL_SPECS[name].parameters
    }


def _build_call_schema(name: str, handles: list[str]) -> Schema:
    spec = TOOL_SPECS[name]
    properties = {"tool": build_enum_schema([name]), **_build_parameter_schemas(name)}
    if name == "sort":
        properties |= {
            group: build_array_schema(build_enum_schema(handles), 0, MAX_ACTIONS if group == "relevant" else 20)
            for group in _TRIAGE_GROUPS
        }
    elif name in _DOCUMENT_TOOLS:
        properties["path"] = build_enum_schema(handles)
    return build_object_schema(properties, ["tool", *spec.parameters[: spec.required_count]])


def build_step_schema(state: AgentState, tools: list[str], is_last_step: bool) -> Schema:
    """Return the JSON schema of the model's next reply.

    Document arguments are limited to known handles, and an answer requires an excerpt or a calculation in `state`.
    """
    handles = list(state.handles.values())
    call_schemas = [_build_call_schema(name, handles) for name in tools if handles or name not in _DOCUMENT_TOOLS]
    actions_schema = build_object_schema(
        {"reason": build_string_schema(), "actions": build_array_schema({"anyOf": call_schemas}, 1, MAX_ACTIONS)}
    )
    final_schemas = (
        [build_object_schema({"not_found": build_string_schema()})]
        if is_last_step or state.excerpts or state.calculations or not handles
        else []
    )
    if state.excerpts or state.calculations:
        quote_schema = build_object_schema(
            {"path": build_enum_schema(handles) if handles else build_string_schema(), "quote": build_string_schema()}
        )
        answer_properties = {
            "answer": build_string_schema(),
            "citations": build_array_schema(quote_schema, 0 if state.calculations else 1, 20),
        }
        final_schemas.insert(
            0, build_object_schema({**answer_properties, "conflicting": {"type": "boolean"}}, list(answer_properties))
        )
    return {"type": "object", "anyOf": final_schemas if is_last_step else [*final_schemas, actions_schema]}


def parse_actions(state: AgentState, calls: list[dict[str, Any]]) -> list[Action]:
    """Convert `calls` to actions with handles resolved, adding a `read` for each document sorted as relevant."""
    actions: list[Action] = []
    for call in calls[:MAX_ACTIONS]:
        arguments = {key: value for key, value in call.items() if key != "tool" and value not in (None, "")}
        arguments |= {key: state.resolve_handle(str(arguments[key])) for key in ("path", "folder") if key in arguments}
        call_actions = [Action(tool=str(call.get("tool")), arguments=arguments)]
        if call.get("tool") == "sort":
            handles_by_group = {
                group: value if isinstance(value := arguments.get(group), list) else [] for group in _TRIAGE_GROUPS
            }
            triage_groups = {
                group: [state.resolve_handle(str(handle)) for handle in handles]
                for group, handles in handles_by_group.items()
            }
            state.maybe_paths += filter(state.is_file_in_scope, triage_groups["maybe"])
            state.follow_up_paths |= {
                path: f"set aside as {group} before" for group in _TRIAGE_GROUPS[1:] for path in triage_groups[group]
            }
            read_actions = [
                Action(tool="read", arguments={"path": path}) for path in triage_groups["relevant"][:MAX_ACTIONS]
            ]
            call_actions = [Action(tool="sort", arguments=triage_groups), *read_actions]
        for action in call_actions:
            if action.tool in ("read", "analyse") and action.arguments.get("path") not in state.paths_read:
                action.because = state.follow_up_paths.get(action.arguments.get("path", ""))
            if action not in actions:
                actions.append(action)
    return actions


def validate_action(action: Action, tools: list[str]) -> None:
    """Raise BadRequestError if `action` has an invalid tool or argument name. Some servers ignore the reply schema."""
    if action.tool not in tools:
        raise BadRequestError(f"there is no tool {action.tool!r}; use one of {', '.join(tools)}")
    spec = TOOL_SPECS[action.tool]
    if unknown_names := set(action.arguments) - set(spec.parameters):
        raise BadRequestError(
            f"{action.tool} takes {', '.join(spec.parameters)}, not {', '.join(sorted(unknown_names))}"
        )
    if missing_names := [key for key in spec.parameters[: spec.required_count] if key not in action.arguments]:
        raise BadRequestError(f"{action.tool} needs {', '.join(missing_names)}")


def get_path_parameter(tool_name: str) -> str:
    """Return the parameter that limits a tool to part of the corpus: "folder" or "path"."""
    spec_parameters = TOOL_SPECS[tool_name].parameters if tool_name in TOOL_SPECS else ()
    tool_parameters = TOOLS[tool_name].arguments_model.model_fields if tool_name in TOOLS else spec_parameters
    return "folder" if "folder" in tool_parameters and "path" not in spec_parameters else "path"


def narrow_path(raw_path: object, directory: str) -> str:
    """Normalize a path argument of the model. An empty path, or an ancestor of `directory`, means `directory`."""
    path = normalize_path(str(raw_path or "/"))
    return directory if is_within(directory, path) else path


def format_delegation_outcome(agent_label: str) -> str:
    """Return the `Action.outcome` of the call that started the sub-agent `agent_label`."""
    return f"handed to {agent_label}"


def confine_path(state: AgentState, raw_path: object) -> str:
    """Normalize `raw_path`, and raise BadRequestError if it is outside `state.folder`."""
    path = narrow_path(raw_path, state.folder)
    if not is_within(path, state.folder):
        raise BadRequestError(f"{path} is outside {state.folder}, where this question is asked")
    return path


def execute_action(agent: Agent, state: AgentState, action: Action, max_chars: int) -> Result:
    """Run the tool call `action`, with size limits that keep its result near `max_chars`."""
    name = action.tool
    arguments = action.arguments
    if name == "calculate":
        result, _ = calculator.evaluate_expression(str(arguments["expression"]))
        return Calculation(tool=name, expression=str(arguments["expression"]), values=[f"{result:f}"])
    path_parameter = get_path_parameter(name)
    path = confine_path(state, arguments.get(path_parameter))
    if name == "scan":
        return _run_scan(agent, state.context, str(arguments["criterion"]), path, max_chars // 200)
    fields = TOOLS[name].arguments_model.model_fields
    size_limits = {"limit": max_chars // 200, "top": max(3, max_chars // 800), "max_count": 3, "max_chars": max_chars}
    if name in ("preview", "grep"):
        size_limits |= {"limit": max(1, max_chars // 700), "max_chars": 600}
    tool_arguments = {key: value for key, value in {**size_limits, "per": "page"}.items() if key in fields} | arguments
    tool_arguments[path_parameter] = path
    if name == "read" and set(arguments) == {"path"} and len(state.get_document(path).markdown) > max_chars:
        tool_arguments["lines"] = f"{max(1, state.hit_lines.get(path, 1) - _LINES_BEFORE_HIT)}:"
    return TOOLS[name](state.context, tool_arguments)


def _run_scan(agent: Agent, context: QueryContext, criterion: str, directory: str, limit: int) -> Result:
    if agent.run_context.scan_tool is None:
        raise BadRequestError("scan is not available for this question")
    bulk_agent = agent.create_bulk_agent()
    max_tokens = max(1, bulk_agent.remaining_tokens * 2 // 3)
    result = agent.run_context.scan_tool(context, bulk_agent, criterion, directory, max_tokens, limit)
    if result.is_partial:
        record_failure(agent)
    return result.report


def extract_calculation(action: Action, result: Result) -> Calculation | None:
    """Return the numbers in `result` that code computed, excluding query literals and numbers in document text."""
    if isinstance(result, Calculation):
        return result
    expression = " ".join(map(str, action.arguments.values()))
    total = str(getattr(result, "total", 0))
    if action.tool == "scan":
        counts = getattr(result, "verdicts", {})
        description = f"{', '.join(counts)} for {expression}"
        return Calculation(tool="scan", expression=description, values=[str(number) for number in counts.values()])
    if action.tool in _COUNTING_TOOLS and total.isdecimal():  # a grep that stopped early has no total
        return Calculation(
            tool=action.tool, expression=f"the number of results for {expression or '/'}", values=[total]
        )
    if action.tool != "sql" or not re.search(r"\b(?:files|documents|chunks)\b", expression, re.IGNORECASE):
        return None
    cells = [cell for row in getattr(result, "items", []) for cell in row.values() if not isinstance(cell, bool)]
    numbers = [Decimal(str(cell)) for cell in cells if _is_number(cell)]
    # 1 and 2 are usually column positions, as in GROUP BY 1, 2.
    query_literals = {mention.number for mention in extract_numbers(expression) if mention.number > 2}
    values = [f"{number:f}" for number in numbers if number not in query_literals]
    return Calculation(tool="sql", expression=expression, values=values if total == "1" else [*values, total])


def _is_number(cell: object) -> bool:
    """Return whether `cell` is a finite number. DuckDB's sums and decimals are returned as strings."""
    return math.isfinite(cell) if isinstance(cell, int | float) else bool(_NUMBER.fullmatch(str(cell)))
