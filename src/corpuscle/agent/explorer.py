"""The entry point of `ask`: loads previous turns, runs the explorer and saves the answer."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from corpuscle.agent.conversation import run_agent
from corpuscle.agent.loop import Explorer
from corpuscle.agent.results import MAIN_AGENT, Answer, Coverage, Step
from corpuscle.agent.run_context import Agent, RunContext, ScanTool
from corpuscle.agent.saved_answers import AnswerSources, load_answer, save_answer
from corpuscle.agent.small_model.explorer import run_small_model_explorer
from corpuscle.agent.state import AgentState
from corpuscle.agent.tracing import record_token_usage
from corpuscle.agent.verification.answer_checks import AgentResult
from corpuscle.models.chat.factory import open_chat_model
from corpuscle.models.chat.protocol import ChatModel
from corpuscle.query.context import QueryContext
from corpuscle.query.tools.declaration import MAX_TEXT_CHARS
from corpuscle.schemas.errors import BadRequestError, NotFoundError, UnavailableError
from corpuscle.utils.formatting import format_count

_logger = logging.getLogger(__name__)

_MAX_PREVIOUS_TURNS = 6


def run_explorer(
    context: QueryContext,
    question: str,
    folder: str | None = None,
    on_step: Callable[[Step], None] | None = None,
    model: ChatModel | None = None,
    *,
    scan_tool: ScanTool,
    after: Answer | str | None = None,
    save: bool = True,
    max_tokens: int | None = None,
) -> Answer:
    """Answer `question` from the documents in `folder`.

    `after` is the answer, or the id of the answer, that this question follows. `folder` defaults to the folder of
    `after`, or to "/". An answer whose status is "error" is not saved.
    """
    question = question.encode(errors="replace").decode().strip()
    if not question or len(question) > MAX_TEXT_CHARS:
        raise BadRequestError(f"question must have 1 to {MAX_TEXT_CHARS:,} characters, got {len(question):,}")
    if max_tokens is not None and max_tokens < 1:
        raise BadRequestError(f"max_tokens must be positive, got {max_tokens}")
    previous_turns, inherited_sources = _load_previous_turns(context, after)
    if folder is None:
        folder = previous_turns[-1].folder if previous_turns else "/"
    state = AgentState(context, context.catalog.resolve_path(folder))
    state.sources.merge_sources(inherited_sources)
    model = model or open_chat_model(context.settings)
    run_context = RunContext(
        context.settings, model, max_tokens or context.settings.max_question_tokens, on_step, scan_tool
    )
    _logger.info("answering a question with %s, within %d tokens", model.name, run_context.max_tokens)
    with run_context.tracing.start_span("invoke_agent", MAIN_AGENT, question) as span:
        explorer_arguments = Agent(run_context), state, question, previous_turns
        result = run_agent(
            lambda: (
                run_small_model_explorer(*explorer_arguments)
                if model.small
                else Explorer(*explorer_arguments).run_loop()
            )
        )
        if run_context.usage.failures:
            result = _report_failures(result, run_context.usage.failures)
        span.set_attributes({"corpuscle.status": result.status, "corpuscle.snapshot": context.snapshot.number})
        record_token_usage(span, run_context.usage.input_tokens, run_context.usage.output_tokens)
        trace_id = f"{span.get_span_context().trace_id:032x}" if span.is_recording() else None
    selection = context.select_files(state.folder)
    run_context.usage.seconds = round(time.monotonic() - run_context.start_time, 2)
    _logger.info("question finished: status %s, model calls %d", result.status, run_context.usage.calls)
    small_model_note = (
        f"{model.name} is a small model: check the quotes. For reliable answers, set --llm-url to a larger model."
    )
    answer = Answer(
        follows=previous_turns[-1].id if previous_turns else None,
        question=question,
        folder=state.folder,
        status=result.status,
        answer=result.text,
        citations=result.citations,
        calculations=result.calculations,
        coverage=Coverage(files=len(selection.rows), unreadable=selection.unreadable_count, read=len(state.paths_read)),
        unresolved=state.list_unresolved_references(),
        steps=run_context.steps,
        usage=run_context.usage,
        snapshot=context.snapshot.number,
        trace_id=trace_id,
        notes=[*result.problems, *([small_model_note] if model.small else [])],
    )
    if save and answer.status != "error":
        _try_save_answer(state, answer)
    context.record_audit_event("ask", answer.model_dump(include={"question", "folder", "id", "status"}), answer)
    return answer


def _report_failures(result: AgentResult, failure_count: int) -> AgentResult:
    """Convert "not_found" to "error", because a failed subtask may have missed the answer; annotate other results."""
    cause = f"the model gave no usable reply in {format_count(failure_count, 'subtask')}"
    if result.status == "not_found":
        return AgentResult("error", f"No answer: {cause}.")
    return replace(result, problems=[*result.problems, f"The search was incomplete: {cause}."])


def _load_previous_turns(context: QueryContext, after: Answer | str | None) -> tuple[list[Answer], AnswerSources]:
    """Return up to `_MAX_PREVIOUS_TURNS` answers that end with `after`, oldest first, and their sources."""
    if after is None:
        return [], AnswerSources()
    if isinstance(after, Answer) and after.id is None:
        turns = [after]
        sources = AnswerSources(roots={after.folder}, anywhere=True)
    else:
        saved_answer = load_answer(context, after if isinstance(after, str) else str(after.id))
        turns = [saved_answer.answer]
        sources = saved_answer.sources
    while (previous_id := turns[0].follows) and len(turns) < _MAX_PREVIOUS_TURNS:
        try:
            turns.insert(0, load_answer(context, previous_id).answer)
        except NotFoundError:
            _logger.debug("previous answer %s is unavailable; the conversation starts after it", previous_id)
            break
    return turns, sources


def _try_save_answer(state: AgentState, answer: Answer) -> None:
    """Save `answer` and set its id. On failure, as with read-only access, add a note instead of raising."""
    catalog = state.context.catalog
    sources = state.sources
    rows = [row for path in sources.paths if (row := catalog.find_row(path)) is not None]
    sources.content_ids |= set(catalog.files["content_id"].gather(rows).drop_nulls()) if rows else set()
    try:
        answer.id = save_answer(state.context, answer, sources)
    except UnavailableError as error:
        _logger.info("the answer was not saved: %s", type(error).__name__)
        # `error` names the bucket, so only admins see it.
        cause = f": {error}" if state.context.access.admin else "; ask again, or tell an admin"
        answer.notes.append(f"The answer was not saved{cause}.")
