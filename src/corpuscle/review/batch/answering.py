"""Answers one question of a batch, and computes the documents on which the answer depends."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import polars as pl
from pydantic import BaseModel, ConfigDict, Field

from corpuscle.agent.actions import AGGREGATE_TOOLS, TOOLS, format_delegation_outcome, get_path_parameter, narrow_path
from corpuscle.agent.explorer import run_explorer
from corpuscle.agent.results import Answer
from corpuscle.models.chat.protocol import ChatModel, WindowExceededError
from corpuscle.query.context import QueryContext
from corpuscle.query.references.listing import get_outgoing_edges, list_referrer_rows
from corpuscle.query.tools import browse, search
from corpuscle.review.batch.answer_types import AnswerType
from corpuscle.review.erasure import WHOLE_SCOPE
from corpuscle.review.response_cache import compute_digest
from corpuscle.review.scan.agent_tool import run_scan_tool
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.results import Listing
from corpuscle.utils.paths import is_within

_logger = logging.getLogger(__name__)

TOKENS_PER_QUESTION = 6000  # one search, two reads and an answer
_MAX_TRACKED_HITS = 10
_MAX_TRACKED_PREVIEWS = 20
_MAX_TRACKED_ITEMS = 1000
_TOTALS_KEY = "#"
_INITIAL_TREE_CALL = "map"  # the stored name of the `tree` call that starts every explorer


class BatchQuestion(NamedTuple):
    text: str
    folder: str
    type: AnswerType
    is_single_document: bool

    @property
    def estimated_tokens(self) -> int:
        return TOKENS_PER_QUESTION


class AnswerRow(BaseModel):
    """An answer, with the tool calls that produced it. In the cache, `dependencies` has the key "basis"."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    status: str
    answer: str | None = None
    value: str | None = None
    unit: str | None = None
    citations: list[dict[str, Any]] = []
    calls: list[tuple[str, dict[str, Any]]] = []
    dependencies: dict[str, str] = Field(default={}, validation_alias="basis", serialization_alias="basis")
    failed: bool = Field(False, exclude=True, description="The model failed, or the row was not asked.")


@dataclass
class QuestionResult:
    row: AnswerRow
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    is_partial: bool = False  # the model failed on a subtask, so the row must not be cached
    is_small_model: bool = False


def compute_dependencies(
    context: QueryContext, question: BatchQuestion, calls: Sequence[tuple[str, dict[str, Any]]]
) -> dict[str, str]:
    """Replay `calls` without a model, and return the content id of each document that they return, by path.

    While the result is unchanged, the explorer would see the same documents, so a cached answer is valid.
    """
    selection = context.select_files(question.folder)
    paths: set[str] = {question.folder}
    totals: list[object] = []
    initial_tree_roots: list[str] = []
    depends_on_whole_scope = False
    for tool, arguments in [] if question.is_single_document else calls:
        path, folder = (narrow_path(arguments.get(name), question.folder) for name in ("path", "folder"))
        # Any change alters the initial tree, so it is a dependency only if a call uses a path not seen elsewhere.
        uses_unseen_path = tool != _INITIAL_TREE_CALL and not all(
            any(is_within(seen_path, target) for seen_path in paths) for target in (path, folder)
        )
        for root in [*(initial_tree_roots if uses_unseen_path else []), *([path] if tool == "tree" else [])]:
            try:
                entries = browse.list_tree(context, root).items
            except BadRequestError as error:
                _logger.debug("replaying a tree call failed: %s", type(error).__name__)
                continue
            paths |= {entry.path for entry in entries}
            totals.append([(entry.path, entry.files) for entry in entries])
        initial_tree_roots = [
            *([] if uses_unseen_path else initial_tree_roots),
            *([path] if tool == _INITIAL_TREE_CALL else []),
        ]
        try:
            if tool == "search":
                paths |= {
                    hit.path
                    for hit in search.search_documents(context, arguments["query"], folder, top=_MAX_TRACKED_HITS).items
                }
            elif tool in ("grep", "glob", "find", "ls", "preview"):
                # The explorer may have paginated, or answered with the total.
                tool_arguments: dict[str, Any] = (
                    {"path": path} if get_path_parameter(tool) == "path" else {**arguments, "folder": folder}
                )
                tool_arguments |= {
                    "cursor": None,
                    "limit": _MAX_TRACKED_PREVIEWS if tool == "preview" else _MAX_TRACKED_ITEMS,
                }
                if tool == "grep":
                    tool_arguments["files_only"] = True
                listing = cast("Listing[Any]", TOOLS[tool](context, tool_arguments))
                paths |= {item.path for item in listing.items}
                totals.append(listing.total)
            elif tool in (*AGGREGATE_TOOLS, "match"):
                depends_on_whole_scope = True
            if "path" in arguments and (catalog_row := context.catalog.find_row(path)) is not None:
                paths.add(path)
                # Reading a file shows its references in both directions, which may include a new amendment.
                paths.update(get_outgoing_edges(context, catalog_row)["target"].head(_MAX_TRACKED_ITEMS).drop_nulls())
                paths.update(
                    map(context.catalog.paths.item, list_referrer_rows(context, catalog_row)[:_MAX_TRACKED_ITEMS])
                )
        except (BadRequestError, KeyError, TypeError) as error:
            # The call was invalid originally or is now, so it contributes no paths.
            _logger.debug("replaying a tool call failed: %s", type(error).__name__)
    files = selection.files.select("path", "content_id").drop_nulls()
    rows = [
        row
        for path in paths
        if is_within(path, question.folder) and (row := context.catalog.find_row(path)) is not None
    ]
    dependencies = dict(context.catalog.files[rows].select("path", "content_id").drop_nulls().iter_rows())
    if depends_on_whole_scope or (question.is_single_document and files.height > 1):
        dependencies[WHOLE_SCOPE] = compute_digest(files.select(pl.concat_str(pl.all()).str.join()).item())
    if totals:
        dependencies[_TOTALS_KEY] = compute_digest(totals)
    return dependencies


def _extract_tool_calls(answer: Answer) -> list[tuple[str, dict[str, Any]]]:
    """Return the tool calls of `answer`, with a sub-explorer's paths defaulting to the folder that it was assigned."""
    directories_by_outcome: dict[str, str] = {}
    calls = []
    started_agents: set[str] = set()
    for step in answer.steps:
        for action in step.actions:
            arguments = dict(action.arguments)
            if folder := directories_by_outcome.get(format_delegation_outcome(step.agent)):
                path_parameter = get_path_parameter(action.tool)
                arguments[path_parameter] = narrow_path(arguments.get(path_parameter), folder)
            elif action.tool == "explore":
                directories_by_outcome[action.outcome] = narrow_path(arguments.get("folder"), answer.folder)
            is_initial_tree = action.tool == "tree" and step.agent not in started_agents
            calls.append((_INITIAL_TREE_CALL if is_initial_tree else action.tool, arguments))
        started_agents.add(step.agent)
    return calls + [("read", {"path": citation.path}) for citation in answer.citations]


def answer_question(context: QueryContext, model: ChatModel, question: BatchQuestion) -> QuestionResult:
    """Run the explorer on `question`, and convert the answer to `question.type`."""
    choices = f" Answer with one of: {', '.join(question.type.choices)}." if question.type.choices else ""
    try:
        answer = run_explorer(
            context, question.text + choices, question.folder, model=model, scan_tool=run_scan_tool, save=False
        )
    except BadRequestError as error:
        _logger.debug("a question was rejected: %s", type(error).__name__)
        return QuestionResult(AnswerRow(status="error", answer=str(error)))
    calls = _extract_tool_calls(answer)
    row = AnswerRow(
        status=answer.status,
        answer=answer.answer,
        citations=[citation.model_dump(include={"path", "page", "quote"}) for citation in answer.citations],
        calls=calls,
        dependencies=compute_dependencies(context, question, calls),
        failed=answer.status == "error",
    )
    usage = answer.usage
    result = QuestionResult(
        row,
        usage.calls,
        usage.input_tokens,
        usage.output_tokens,
        is_partial=usage.failures > 0,
        is_small_model=model.small,
    )
    if answer.status == "answered" and question.type.kind != "text":
        try:
            reply = question.type.request_value(model, question.text, answer.answer)
        except WindowExceededError:
            _logger.debug("the request for a typed value exceeds the context window")
            row.status = "out_of_budget"
            return result
        result.calls += 1
        result.input_tokens += reply.input_tokens
        result.output_tokens += reply.output_tokens
        if not question.type.is_usable(reply):
            row.status = "error"
            row.answer = f"the model gave no usable {question.type.kind} value for its answer: {answer.answer}"
            row.failed = True
        elif typed_value := question.type.parse_value(reply.text, answer.answer):
            row.value, row.unit = typed_value
        else:
            row.status = "unsupported"
    return result
