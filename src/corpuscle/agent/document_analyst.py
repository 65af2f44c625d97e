"""A sub-agent that reads one long document in parts that fit the context window, and returns verified quotes."""

import logging

from pydantic import BaseModel

from corpuscle.agent.conversation import Conversation, MalformedReplyError
from corpuscle.agent.failures import record_failure
from corpuscle.agent.json_schemas import build_array_schema, build_object_schema, build_string_schema
from corpuscle.agent.prompts import ANALYST_PROMPT, wrap_untrusted_text
from corpuscle.agent.results import Action
from corpuscle.agent.run_context import Agent, map_in_threads
from corpuscle.agent.state import AgentState, Excerpt
from corpuscle.agent.verification.answer_checks import AgentResult
from corpuscle.agent.verification.quotes import find_quote
from corpuscle.models.chat.protocol import OutOfBudgetError, WindowExceededError
from corpuscle.query.tools.search import search_documents
from corpuscle.utils.formatting import format_count

_logger = logging.getLogger(__name__)

_MAX_PART_CHARS = 24_000
_OVERLAP_CHARS = 400
_REPLY_TOKENS = 1024
_REPLY_SCHEMA = build_object_schema(
    {"quotes": build_array_schema(build_string_schema(), 0, 6), "finding": build_string_schema()}
)


class _AnalystReply(BaseModel):
    quotes: list[str]
    finding: str = ""


def analyse_document(agent: Agent, state: AgentState, question: str) -> AgentResult:
    """Answer `question` from the document at `state.folder`.

    Parts are read in order of search rank, within the token budget. `problems` in the result lists the unread pages.
    """
    path = state.folder
    document = state.get_document(path)
    if not (length := len(document.markdown)):
        return AgentResult("not_found", f"{path} has no text ({document.status}).")
    stride = min(_MAX_PART_CHARS, agent.window_tokens) - _OVERLAP_CHARS
    parts = [Excerpt(path, start, min(length, start + stride + _OVERLAP_CHARS)) for start in range(0, length, stride)]
    hits = search_documents(state.context, question, path, top=50, per="page").items if len(parts) > 1 else []
    ranked_parts = [*(parts[hit.start // stride] for hit in hits if hit.path == path), *parts]
    max_part_count = max(1, agent.remaining_tokens // 2 // (stride // 3 + _REPLY_TOKENS))
    selected_parts = list(dict.fromkeys(ranked_parts))[:max_part_count]

    def format_page_range(part: Excerpt) -> str:
        return f"{document.get_page_number(part.start)}:{document.get_page_number(part.end - 1)}"

    def analyse_part(part: Excerpt) -> _AnalystReply | None:
        evidence = wrap_untrusted_text(f"{path}, pages {format_page_range(part)}\n{state.get_text(part)}")
        observation = f"{evidence}\n\nQuestion: {question}"
        conversation = Conversation(agent, ANALYST_PROMPT)
        try:
            reply = conversation.request_reply(observation, _REPLY_SCHEMA, _AnalystReply, _REPLY_TOKENS)
        except OutOfBudgetError:
            _logger.debug("%s: skipped the part at offset %d: budget exhausted", agent.label, part.start)
            return None
        except (WindowExceededError, MalformedReplyError) as error:
            _logger.info("%s: skipped the part at offset %d: %s", agent.label, part.start, type(error).__name__)
            record_failure(agent)
            return None
        # A reply without quotes is inconclusive if the part was truncated.
        return reply if reply.quotes or not conversation.truncation_count else None

    result = AgentResult("not_found", "")
    actions = []
    summaries = []
    reply_by_part = {
        part: reply
        for part, reply in zip(selected_parts, map_in_threads(analyse_part, selected_parts), strict=True)
        if reply
    }
    for part, reply in reply_by_part.items():
        spans = [span for quote in reply.quotes if (span := find_quote(document, quote, part.start))]
        citations = [state.build_citation(Excerpt(path, *span)) for span in dict.fromkeys(spans)]
        result.citations += [citation for citation in citations if citation not in result.citations]
        if citations:
            summaries.append(reply.finding)
        state.mark_read(part)
        arguments = {"path": path, "pages": format_page_range(part)}
        actions.append(Action(tool="read", arguments=arguments, outcome=format_count(len(citations), "quote")))
    agent.record_step("dive", question, actions)
    if unread_ranges := [format_page_range(part) for part in parts if part not in reply_by_part]:
        page_ranges = ", ".join(unread_ranges[:20])
        result.problems.append(
            f"{len(unread_ranges)} of {format_count(len(parts), 'part')} went unread: pages {page_ranges}."
        )
    result.text = " ".join(summaries) or "Nothing that was read bears on the question."
    result.status = "answered" if summaries else "not_found" if reply_by_part else "out_of_budget"
    return result
