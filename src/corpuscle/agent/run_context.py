"""State shared by all agents of one question: the model, the budget, the tracer and the steps."""

import contextvars
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from opentelemetry import trace

from corpuscle.agent.results import MAIN_AGENT, Action, Phase, Step, Usage
from corpuscle.agent.tracing import Tracing, record_token_usage
from corpuscle.models.chat import protocol
from corpuscle.models.chat.protocol import ChatModel, Message, OutOfBudgetError, Reply, estimate_tokens
from corpuscle.query.context import QueryContext
from corpuscle.schemas.results import Result
from corpuscle.schemas.settings import Settings

_MAX_THREADS = 8
_MIN_REPLY_TOKENS = 64
_SUB_AGENT_BUDGET_FRACTION = (
    0.75  # sub-agents stop at this fraction of the token and time budgets, so that the main agent can still answer
)


class ScanToolResult(NamedTuple):
    report: Result
    is_partial: bool  # some documents have no usable verdict


class ScanTool(Protocol):
    """The implementation of the `scan` tool. Callers pass it in, because `review` depends on this package."""

    def __call__(
        self, context: QueryContext, model: ChatModel, criterion: str, folder: str, max_tokens: int, limit: int, /
    ) -> ScanToolResult: ...


class RunContext:
    """The model, budget, usage and steps of one question. `lock` guards the mutable attributes."""

    def __init__(
        self,
        settings: Settings,
        model: ChatModel,
        max_tokens: int,
        on_step: Callable[[Step], None] | None,
        scan_tool: ScanTool | None = None,
    ) -> None:
        self.scan_tool = scan_tool
        self.settings = settings
        self.model = model
        self.max_tokens = max_tokens
        self.on_step = on_step
        self.tracing = Tracing(settings)
        self.usage = Usage(model=model.name)
        self.steps: list[Step] = []
        self.start_time = time.monotonic()
        self.committed_tokens = 0  # used, or reserved for calls in flight
        self.sub_agent_numbers = itertools.count(1)
        self.lock = threading.Lock()


@dataclass(frozen=True)
class Agent:
    """The explorer or one of its sub-agents: a ChatModel whose calls are counted, capped and traced."""

    run_context: RunContext
    label: str = MAIN_AGENT
    parent: int | None = None
    budget_fraction: float = 1.0
    span: trace.Span | None = None  # the parent span of calls from threads that have no current span

    @property
    def name(self) -> str:
        return self.run_context.model.name

    @property
    def window_tokens(self) -> int:
        return self.run_context.model.window_tokens

    @property
    def small(self) -> bool:
        return self.run_context.model.small

    @property
    def cache_key(self) -> str:
        return self.run_context.model.cache_key

    @property
    def remaining_tokens(self) -> int:
        return int(self.run_context.max_tokens * self.budget_fraction) - self.run_context.committed_tokens

    @property
    def elapsed_time_fraction(self) -> float:
        """The elapsed time as a fraction of this agent's time budget."""
        budget_seconds = self.run_context.settings.max_question_seconds * self.budget_fraction
        return (time.monotonic() - self.run_context.start_time) / budget_seconds

    def create_bulk_agent(self) -> Agent:
        """Return a copy with a sub-agent's budget, for a tool that calls the model from its own threads."""
        return replace(self, budget_fraction=_SUB_AGENT_BUDGET_FRACTION, span=trace.get_current_span())

    def create_sub_agent(self, role: str) -> Agent:
        """Return a sub-agent whose label is `role` and a sequence number."""
        return replace(
            self,
            label=f"{role}-{next(self.run_context.sub_agent_numbers)}",
            budget_fraction=_SUB_AGENT_BUDGET_FRACTION,
            span=None,
        )

    def complete(
        self, messages: Sequence[Message], schema: dict[str, Any], max_tokens: int, *, reasoning: bool = False
    ) -> Reply:
        """Call the model within this agent's budget, and record its usage. Raise OutOfBudgetError if none is left."""
        run_context = self.run_context
        prompt_tokens = estimate_tokens(messages)
        with run_context.lock:
            available_tokens = self.remaining_tokens - prompt_tokens
            if available_tokens < min(max_tokens, _MIN_REPLY_TOKENS):
                raise OutOfBudgetError(f"the {run_context.max_tokens:,} tokens allowed ran out")
            max_tokens = min(max_tokens, available_tokens)
            run_context.committed_tokens += prompt_tokens + max_tokens
        reply = None
        previous_deadline = protocol.deadline.set(
            run_context.start_time + run_context.settings.max_question_seconds * self.budget_fraction
        )
        previous_budget = protocol.output_token_budget.set(available_tokens)
        try:
            protocol.check_deadline()
            with run_context.tracing.start_span("chat", self.name, parent=self.span) as span:
                reply = run_context.model.complete(messages, schema, max_tokens, reasoning=reasoning)
                record_token_usage(span, reply.input_tokens, reply.output_tokens)
            return reply
        finally:
            protocol.deadline.reset(previous_deadline)
            protocol.output_token_budget.reset(previous_budget)
            with run_context.lock:
                run_context.committed_tokens -= prompt_tokens + max_tokens
                if reply:
                    run_context.committed_tokens += reply.input_tokens + reply.output_tokens
                    run_context.usage.calls += 1
                    run_context.usage.input_tokens += reply.input_tokens
                    run_context.usage.output_tokens += reply.output_tokens

    def record_step(self, phase: Phase, reason: str, actions: Sequence[Action] = ()) -> int:
        """Append a step, pass it to `on_step` while holding the lock, and return its number."""
        steps = self.run_context.steps
        with self.run_context.lock:
            number = len(steps) + 1
            steps.append(
                Step(
                    number=number,
                    phase=phase,
                    reason=reason,
                    actions=list(actions),
                    agent=self.label,
                    parent=self.parent,
                )
            )
            if self.run_context.on_step:
                self.run_context.on_step(steps[-1])
            return len(steps)


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Apply `function` to `items` concurrently, in copies of the current context so that spans nest correctly."""
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(min(len(items), _MAX_THREADS)) as pool:
        futures = [pool.submit(contextvars.copy_context().run, function, item) for item in items]
    return [future.result() for future in futures]
