"""Verifies an answer: each quote must be in the stored text, and each number in a quote or a calculation."""

from dataclasses import dataclass, field
from decimal import Decimal

from pydantic import BaseModel

from corpuscle.agent.calculator import evaluate_expression
from corpuscle.agent.results import AnswerStatus, Calculation, Citation
from corpuscle.agent.state import AgentState
from corpuscle.agent.verification.numbers import (
    NumberMention,
    extract_claimed_numbers,
    extract_numbers,
    find_declared_scales,
    find_missing_numbers,
)
from corpuscle.utils.paths import get_base_name

# Operands that need no quote: counts for averages, periods per year and unit conversion factors.
_CONSTANTS = {Decimal(n) for n in (*range(13), 24, 30, 52, 60, 100, 360, 365, 10**3, 10**6, 10**9)}


class ClaimedQuote(BaseModel):
    """A quote as the model wrote it, before verification."""

    path: str | None = None
    quote: str


@dataclass
class AgentResult:
    """An agent's answer and its evidence. `problems` are shown to the model on a retry, and to the user as notes."""

    status: AnswerStatus
    text: str
    citations: list[Citation] = field(default_factory=list)
    calculations: list[Calculation] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def verify_quoted_answer(state: AgentState, question: str, answer: str, quotes: list[ClaimedQuote]) -> AgentResult:
    """Locate `quotes` in the stored text and verify `answer` against them. A missing quote makes it "unsupported"."""
    citations = [state.locate_quote(quote.path, quote.quote) for quote in quotes]
    result = verify_answer(
        state,
        question,
        answer,
        [citation for index, citation in enumerate(citations) if citation and citation not in citations[:index]],
    )
    for quote in (quote for quote, citation in zip(quotes, citations, strict=True) if citation is None):
        result.status = "unsupported"
        result.problems.insert(0, f'The quote "{quote.quote[:200]}" is not in the document.')
    return result


def verify_answer(state: AgentState, question: str, answer: str, citations: list[Citation]) -> AgentResult:
    """Check that `answer` has evidence, and that each of its numbers is in `citations` or in a calculation."""
    result = AgentResult("answered", answer.strip(), citations)
    quotes = [citation.quote for citation in citations]
    prose = answer
    for path in state.handles:
        if "." in get_base_name(path):
            prose = prose.replace(path, " ").replace(get_base_name(path), " ")
    unsupported_numbers = []
    unquoted_numbers = find_missing_numbers(extract_claimed_numbers(prose), quotes)
    if unquoted_numbers:  # whole documents are searched for declared scales only when necessary
        texts = {citation.path: state.get_document(citation.path).markdown for citation in citations}
        unquoted_numbers = find_missing_numbers(
            unquoted_numbers, quotes, set().union(*map(find_declared_scales, texts.values()))
        )
    for mention in unquoted_numbers:
        if _is_identifier(mention, state, question, citations):
            continue
        if source_calculations := _find_source_calculations(mention, state.calculations):
            _verify_calculation(source_calculations[-1], state, [question, *quotes], result)
        else:
            unsupported_numbers.append(mention.text.strip())
    if unsupported_numbers:
        result.problems.append(f"No quote or calculation holds {', '.join(dict.fromkeys(unsupported_numbers))}.")
    if not result.text or not (
        citations or any(calculation.tool != "calculate" for calculation in result.calculations)
    ):
        result.problems.append("It needs both an answer and a quote.")
    if result.problems:
        result.status = "unsupported"
    return result


def _find_source_calculations(mention: NumberMention, calculations: list[Calculation]) -> list[Calculation]:
    return [
        calculation
        for calculation in calculations
        if any(mention.is_rounding_of(Decimal(value)) for value in calculation.values)
    ]


def _is_identifier(mention: NumberMention, state: AgentState, question: str, citations: list[Citation]) -> bool:
    """Return whether `mention` is a year from `question` or a label such as "Section 4", found in a cited document."""
    if mention.is_amount or not (mention.is_label or not find_missing_numbers([mention], [question])):
        return False
    texts = (
        f"{citation.path} {citation.page if mention.is_label else ''} {state.get_document(citation.path).markdown}"
        for citation in citations
    )
    return not citations or any(str(mention.number) in text for text in texts)


def _verify_calculation(calculation: Calculation, state: AgentState, evidence: list[str], result: AgentResult) -> None:
    """Add `calculation` to `result`, with a problem for each unsupported operand: `x + 0` must not support `x`."""
    if calculation in result.calculations:
        return
    if calculation.tool == "calculate":
        value, operands = evaluate_expression(calculation.expression)
        evidence_numbers = [mention for text in evidence for mention in extract_numbers(text)]
        supported_values = {
            number
            for mention in evidence_numbers
            for number in (mention.number, mention.value, mention.value.scaleb(-3), mention.value.scaleb(-6))
        }
        supported_values |= {
            base + sign * mention.number / 100
            for mention in evidence_numbers
            if mention.is_percent
            for base, sign in ((0, 1), (1, 1), (1, -1))
        }
        previous_calculations = state.calculations[: state.calculations.index(calculation)]
        constants = set() if _CONSTANTS.issuperset(operands) or abs(value) in operands else _CONSTANTS
        for operand in dict.fromkeys(operand for operand in operands if operand not in supported_values | constants):
            mention = NumberMention(
                str(operand), operand, 0, is_percent=False, is_amount=True, is_label=False, is_spelled_out=False
            )
            if source_calculations := _find_source_calculations(mention, previous_calculations):
                _verify_calculation(source_calculations[-1], state, evidence, result)
            else:
                result.problems.append(f"No quote holds {operand:,f}, which went into {calculation.expression}.")
    result.calculations.append(calculation)
