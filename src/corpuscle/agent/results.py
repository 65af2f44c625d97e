"""The result models of `ask` and `recheck`."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from corpuscle.schemas.results import Listing, Result
from corpuscle.utils.formatting import format_count

AnswerStatus = Literal["answered", "not_found", "conflicting", "unsupported", "out_of_budget", "error"]
Phase = Literal["scan", "dive", "backtrack", "compute", "check"]
QuoteStatus = Literal["unchanged", "moved", "kept", "changed", "unreadable", "removed"]
MAIN_AGENT = "explorer"


class Citation(Result):
    path: str
    page: int
    quote: str = Field(description="The quoted text, exactly as stored.")
    content_id: str = Field(description="The SHA-256 of the file.")
    snapshot: int

    def render(self) -> str:
        """Return the path, page and quote on one line."""
        return f'{self.path}, page {self.page}: "{" ".join(self.quote.split())}"'


class Calculation(Result):
    tool: str = Field(description="calculate, sql, or a tool whose results were counted.")
    expression: str
    values: list[str]

    def render(self) -> str:
        """Return the tool, expression and values on one line."""
        return f"{self.tool}: {self.expression} = {', '.join(self.values)}"


class Action(BaseModel):
    tool: str
    arguments: dict[str, Any]
    outcome: str = ""
    because: str | None = Field(None, description="The reason for which the explorer followed up on this document.")

    def render(self) -> str:
        """Return the call and its outcome on one line."""
        arguments = " ".join(str(value) for value in self.arguments.values())
        return f"{self.tool} {arguments} -> {self.outcome}{f' ({self.because})' if self.because else ''}"


class Step(Result):
    number: int
    phase: Phase
    reason: str
    actions: list[Action]
    agent: str = MAIN_AGENT
    parent: int | None = Field(None, description="The step that started this sub-agent.")

    def render(self) -> str:
        """Return the step and its actions, indented if it belongs to a sub-agent."""
        indent = "" if self.parent is None else "   "
        agent_prefix = "" if self.parent is None else f"{self.agent}, "
        calls = (f"{indent}   {action.render()}" for action in self.actions)
        return "\n".join([f"{indent}{self.number}. {agent_prefix}{self.phase}: {self.reason}", *calls])


class Coverage(BaseModel):
    files: int = Field(description="Files in scope.")
    unreadable: int
    read: int = Field(description="Files read, in whole or in part.")


class Usage(BaseModel):
    model: str
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0
    failures: int = Field(0, description="Sub-agents, document parts and scans for which a model reply was unusable.")


class Unresolved(BaseModel):
    path: str = Field(description="The document that contains the reference.")
    text: str
    candidates: list[str] = Field([], description="Possible targets. Empty if the target is missing.")


class Answer(Result):
    id: str | None = Field(None, description="For `recheck` and follow-up questions. Null if it was not saved.")
    follows: str | None = Field(None, description="The id of the previous answer in the conversation.")
    question: str
    folder: str = "/"
    status: AnswerStatus
    answer: str
    citations: list[Citation]
    calculations: list[Calculation] = []
    coverage: Coverage
    unresolved: list[Unresolved] = Field(
        [], description="References in the text that was read that have no unique target."
    )
    steps: list[Step]
    usage: Usage
    snapshot: int
    trace_id: str | None = None
    notes: list[str] = []

    def render(self) -> str:
        """Return the answer, its evidence, coverage and notes as text."""
        tokens = format_count(self.usage.input_tokens + self.usage.output_tokens, "token")
        return "\n".join(
            [
                self.answer if self.status == "answered" else f"[{self.status}] {self.answer}",
                "",
                *(f"[{number}] {citation.render()}" for number, citation in enumerate(self.citations, 1)),
                *(calculation.render() for calculation in self.calculations),
                *(
                    f"{'Ambiguous' if reference.candidates else 'Not found'}: {reference.text}, in {reference.path}"
                    for reference in self.unresolved
                ),
                f"Read {self.coverage.read:,} of {format_count(self.coverage.files, 'file')} in scope "
                f"({self.coverage.unreadable:,} unreadable), in {self.usage.seconds:.0f} s and {tokens}.",
                *self.notes,
                *([f"Saved as {self.id}, for `recheck` and `ask --after`."] if self.id else []),
            ]
        )


class QuoteCheck(Result):
    path: str = Field(description="The path in the original citation.")
    quote: str
    status: QuoteStatus
    stands: bool
    now: Citation | None = Field(None, description="The quote's location in the current snapshot.")

    def render(self) -> str:
        """Return the status, location and quote on one line."""
        location = f", now {self.now.path}, page {self.now.page}" if self.now and self.status != "unchanged" else ""
        return f'{self.status}: {self.path}{location}: "{" ".join(self.quote.split())}"'


class Recheck(Listing[QuoteCheck]):
    id: str | None
    question: str
    answer: str
    answered_at_snapshot: int
    snapshot: int
    stands: bool = Field(description="Whether the answer has quotes, and all of them are still valid.")

    def render(self) -> str:
        """Return a summary, then one line per quote."""
        valid_quotes = f"{sum(item.stands for item in self.items)} of {format_count(len(self.items), 'quote')}"
        verdict = "Valid" if self.stands else "Not valid" if self.items else "No quotes to check"
        summary = (
            f"{verdict}: {valid_quotes} found in snapshot {self.snapshot} (answered at {self.answered_at_snapshot})."
        )
        return "\n".join([summary, *(item.render() for item in self.items), *self.notes])
