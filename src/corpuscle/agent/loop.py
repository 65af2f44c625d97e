"""The explorer's loop: the model selects actions and code runs them, until an answer is verified or the budget ends."""

import json
import logging
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, model_validator

from corpuscle.agent import actions
from corpuscle.agent.conversation import Conversation, run_agent
from corpuscle.agent.document_analyst import analyse_document
from corpuscle.agent.failures import record_failure
from corpuscle.agent.prompts import build_system_prompt, format_previous_turns, wrap_untrusted_text
from corpuscle.agent.results import Action, Answer, Phase
from corpuscle.agent.run_context import Agent, map_in_threads
from corpuscle.agent.state import AgentState
from corpuscle.agent.verification.answer_checks import AgentResult, ClaimedQuote, verify_quoted_answer
from corpuscle.models.chat.protocol import OutOfBudgetError, estimate_tokens
from corpuscle.query.tools.declaration import MAX_TEXT_CHARS
from corpuscle.schemas.errors import BadRequestError, CorpuscleError
from corpuscle.schemas.results import Listing, Result
from corpuscle.utils.formatting import format_count

_logger = logging.getLogger(__name__)

_REPLY_TOKENS = 2048
_MAX_RESULT_CHARS = 8000
_ANSWER_TIME_FRACTION = 0.8  # fraction of the time budget after which the model must answer
_REPEATED_CALL_OUTCOME = "already done; see above"
# A step is labelled with the first of these phases that any of its actions has.
_PHASE_PRIORITY: tuple[Phase, ...] = ("backtrack", "dive", "compute", "scan")


class AgentReply(BaseModel):
    """The model's reply in one step: actions, an answer, or a `not_found` statement."""

    reason: str = ""
    actions: list[dict[str, Any]] = []
    answer: str | None = None
    citations: list[ClaimedQuote] = []
    conflicting: bool = False
    not_found: str | None = None

    @model_validator(mode="after")
    def _require_actions_or_answer(self) -> AgentReply:
        if not self.actions and self.answer is None and self.not_found is None:
            raise ValueError("the reply must contain actions, answer or not_found")
        return self


class Explorer:
    """Runs the loop of the main agent or of a sub-explorer."""

    def __init__(self, agent: Agent, state: AgentState, question: str, previous_turns: list[Answer]) -> None:
        self.agent = agent
        self.state = state
        self.question = question
        self.previous_turns = previous_turns
        is_main_agent = agent.parent is None
        self.tools = [name for name in actions.TOOL_SPECS if is_main_agent or name != "explore"]
        max_steps = agent.run_context.settings.max_steps
        self.max_steps = max_steps if is_main_agent else max(2, max_steps // 2)
        self.max_chars = max(1000, min(_MAX_RESULT_CHARS, agent.window_tokens // 3, agent.remaining_tokens // 8))
        self.conversation = Conversation(agent, build_system_prompt(False, self.tools))
        # `conversation.truncation_count` when each call was last made.
        self.truncation_count_by_call: dict[str, int] = {}

    def run_loop(self) -> AgentResult:
        """Run up to `max_steps` steps, and return the final result. Each kind of retry reason causes one retry."""
        query = " ".join([*(turn.question for turn in self.previous_turns[-1:]), self.question])[-MAX_TEXT_CHARS:]
        overview_tool = "preview" if self.state.is_file_in_scope(self.state.folder) else "tree"
        initial_calls = [{"tool": overview_tool, "path": self.state.folder}, {"tool": "search", "query": query}]
        observation = self._execute_step("Map the folder and search for the question.", initial_calls)
        if previous_citations := [
            citation
            for turn in self.previous_turns
            for citation in turn.citations
            if self.state.is_file_in_scope(citation.path)
        ]:
            quotes = "\n".join(
                f"[{self.state.assign_handle(citation.path)}] {citation.render()}" for citation in previous_citations
            )
            observation += f"\n\nCited earlier:\n{wrap_untrusted_text(quotes[-self.max_chars :])}"
        repeated_step_count = 0
        retried_kinds: set[str] = set()
        for step_number in range(1, self.max_steps + 1):
            is_budget_exhausted = step_number == self.max_steps or self._is_budget_nearly_exhausted(observation)
            is_last_step = is_budget_exhausted or repeated_step_count == 2
            instruction = "\nNo steps are left: answer now." if is_last_step else ""
            reply = self.conversation.request_reply(
                f"{observation}\n\n{format_previous_turns(self.previous_turns)}Question: {self.question}{instruction}",
                actions.build_step_schema(self.state, self.tools, is_last_step),
                AgentReply,
                _REPLY_TOKENS,
            )
            if reply.answer is not None or reply.not_found is not None:
                result = self._build_result(reply, is_budget_exhausted)
                retry_reason = self._get_retry_reason(result)
                if is_last_step or retry_reason is None or retry_reason[0] in retried_kinds:
                    return result
                kind, observation = retry_reason
                retried_kinds.add(kind)
                _logger.debug("%s: requesting another answer: %s", self.agent.label, kind)
                self.agent.record_step("check", observation)
            elif is_last_step:
                break
            else:
                previous_calls = dict(self.truncation_count_by_call)
                observation = self._execute_step(reply.reason or "Look further.", reply.actions)
                repeated_step_count = repeated_step_count + 1 if self.truncation_count_by_call == previous_calls else 0
        return AgentResult("out_of_budget", f"No answer after {format_count(step_number, 'step')}.")

    def _build_result(self, reply: AgentReply, is_budget_exhausted: bool) -> AgentResult:
        if reply.answer is None:
            return AgentResult("out_of_budget" if is_budget_exhausted else "not_found", reply.not_found or "")
        result = verify_quoted_answer(self.state, self.question, reply.answer, reply.citations)
        return replace(result, status="conflicting") if reply.conflicting and not result.problems else result

    def _get_retry_reason(self, result: AgentResult) -> tuple[str, str] | None:
        """Return the kind of reason to reject `result` and the message for the model, or None to accept it."""
        state = self.state
        if result.problems:
            return "verification problems", f"That answer does not stand. {' '.join(result.problems)}"
        if result.citations:
            kind = "newer versions"
            paths = [path for citation in result.citations for path in state.newer_versions.get(citation.path, [])]
        else:
            kind = "documents sorted as maybe"
            paths = state.maybe_paths
        unread_handles = [state.assign_handle(path) for path in dict.fromkeys(paths) if path not in state.paths_read]
        if not unread_handles:
            return None
        return kind, f"First read these {kind}, if they bear on the question: {', '.join(unread_handles)}."

    def _is_budget_nearly_exhausted(self, observation: str) -> bool:
        """Return whether another step would leave too few tokens or too little time for an answer."""
        call_tokens = min(self.agent.window_tokens, estimate_tokens(self.conversation.messages) + len(observation) // 3)
        return (
            self.agent.remaining_tokens < 2 * call_tokens + self.max_chars
            or self.agent.elapsed_time_fraction > _ANSWER_TIME_FRACTION
        )

    def _execute_step(self, reason: str, calls: list[dict[str, Any]]) -> str:
        """Run `calls`, record the step, and return the observation for the model."""
        step_actions = actions.parse_actions(self.state, calls)
        runnable_actions = []
        for action in step_actions:
            try:
                actions.validate_action(action, self.tools)
            except BadRequestError as error:
                _logger.debug("%s: invalid tool call", self.agent.label)
                action.outcome = str(error)
            if not action.outcome and self._register_call(action) and action.tool != "sort":
                runnable_actions.append(action)
        tool_actions = [action for action in runnable_actions if action.tool not in actions.SUB_AGENT_TOOLS]
        results = map_in_threads(self._execute_action, tool_actions)
        observations = {
            id(action): self._record_observation(action, result)
            for action, result in zip(tool_actions, results, strict=True)
        }
        jobs = [
            job
            for action in runnable_actions
            if action.tool in actions.SUB_AGENT_TOOLS and (job := self._create_sub_agent(action))
        ]
        phases = {
            "backtrack" if action.because else actions.TOOL_SPECS[action.tool].phase for action in runnable_actions
        }
        step_number = self.agent.record_step(
            next((phase for phase in _PHASE_PRIORITY if phase in phases), "scan"), reason, step_actions
        )
        jobs = [(action, replace(agent, parent=step_number), state) for action, agent, state in jobs]
        for (action, _, state), agent_result in zip(jobs, map_in_threads(_run_sub_agent, jobs), strict=True):
            observations[id(action)] = self._merge_sub_agent_result(action, state, agent_result)
        return "\n\n".join(f"{action.tool}: {observations.get(id(action), action.outcome)}" for action in step_actions)

    def _register_call(self, action: Action) -> bool:
        """Record `action` and return whether to run it. A repeat runs only after a truncation of the history."""
        hit_line = self.state.hit_lines.get(action.arguments.get("path", "")) if action.tool == "read" else None
        call_key = json.dumps([action.tool, action.arguments, hit_line], sort_keys=True)
        is_new = self.truncation_count_by_call.get(call_key) != self.conversation.truncation_count
        self.truncation_count_by_call[call_key] = self.conversation.truncation_count
        action.outcome = "noted" if is_new else _REPEATED_CALL_OUTCOME
        return is_new

    def _execute_action(self, action: Action) -> Result | CorpuscleError:
        try:
            with self.agent.run_context.tracing.start_span("execute_tool", action.tool, json.dumps(action.arguments)):
                return actions.execute_action(self.agent, self.state, action, self.max_chars)
        except (BadRequestError, OutOfBudgetError) as error:
            _logger.debug("%s: tool %s failed: %s", self.agent.label, action.tool, type(error).__name__)
            return error

    def _record_observation(self, action: Action, result: Result | CorpuscleError) -> str:
        if isinstance(result, CorpuscleError):
            action.outcome = str(result)
            return action.outcome
        text = self.state.record_result(result)
        action.outcome = _describe_result_size(result)
        if calculation := actions.extract_calculation(action, result):
            self.state.calculations.append(calculation)
            if action.tool == "calculate":
                action.outcome = calculation.values[0]
        if action.tool in actions.AGGREGATE_TOOLS:
            self.state.sources.anywhere = True
        return f"{action.outcome}\n{self._wrap_observation(text)}"

    def _wrap_observation(self, text: str) -> str:
        max_chars = 2 * self.max_chars
        truncation_notice = f"\nCut at {max_chars:,} characters; ask for less." if len(text) > max_chars else ""
        return wrap_untrusted_text(text[:max_chars]) + truncation_notice

    def _create_sub_agent(self, action: Action) -> tuple[Action, Agent, AgentState] | None:
        try:
            path = actions.confine_path(self.state, action.arguments.get(actions.get_path_parameter(action.tool)))
            path = self.state.context.catalog.resolve_path(path)
            if action.tool == "analyse":
                self.state.get_document(path)
        except BadRequestError as error:
            _logger.debug("%s: cannot start a sub-agent: %s", self.agent.label, type(error).__name__)
            action.outcome = str(error)
            return None
        agent = self.agent.create_sub_agent(_get_sub_agent_role(action))
        action.outcome = actions.format_delegation_outcome(agent.label)
        return action, agent, AgentState(self.state.context, path)

    def _merge_sub_agent_result(self, action: Action, state: AgentState, result: AgentResult) -> str:
        self.state.merge_state(state)
        quotes = (f"[{self.state.assign_handle(citation.path)}] {citation.render()}" for citation in result.citations)
        report = [
            *result.problems,
            result.text,
            *quotes,
            *(calculation.render() for calculation in result.calculations),
        ]
        return f"{action.arguments['question']} ({result.status})\n{self._wrap_observation('\n'.join(report))}"


def _get_sub_agent_role(action: Action) -> str:
    return "analyst" if action.tool == "analyse" else "explorer"


def _describe_result_size(result: Result) -> str:
    if not isinstance(result, Listing):
        return format_count(len(getattr(result, "markdown", "")), "character")
    return (
        f"over {format_count(len(result.items), 'result')}"
        if result.total is None
        else format_count(result.total, "result")
    )


def _run_sub_agent(job: tuple[Action, Agent, AgentState]) -> AgentResult:
    action, agent, state = job
    question = str(action.arguments["question"]).strip()[:MAX_TEXT_CHARS] or "What does it say?"
    with agent.run_context.tracing.start_span("invoke_agent", _get_sub_agent_role(action), question) as span:
        if action.tool == "analyse":
            result = analyse_document(agent, state, question)
        else:
            result = run_agent(Explorer(agent, state, question, []).run_loop)
            if result.status == "error":
                record_failure(agent)
        span.set_attribute("corpuscle.status", result.status)
    agent.record_step(
        "check", f"{result.status}, with {format_count(len(result.citations), 'quote')}. {result.text[:300]}"
    )
    return result
