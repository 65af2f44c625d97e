"""The explorer for small models: code retrieves the evidence and selects the quotes; the model writes the answer."""

import re
from dataclasses import replace

from pydantic import BaseModel

from corpuscle.agent.conversation import Conversation
from corpuscle.agent.json_schemas import build_object_schema
from corpuscle.agent.prompts import build_system_prompt, format_previous_turns, wrap_untrusted_text
from corpuscle.agent.results import Action, Answer
from corpuscle.agent.run_context import Agent
from corpuscle.agent.small_model.evidence_retriever import EvidenceRetriever, extract_stems, split_excerpt
from corpuscle.agent.state import AgentState, Excerpt
from corpuscle.agent.verification.answer_checks import AgentResult, verify_answer
from corpuscle.agent.verification.numbers import extract_claimed_numbers, extract_numbers, find_missing_numbers

# Braces are excluded so that the model cannot nest a second JSON object. vLLM fails on a bounded repeat here.
SHORT_ANSWER_SCHEMA = {"type": "string", "pattern": r'^[^{}"\\\n]+$'}
REPLY_TOKENS = 160
_MAX_QUOTES = 3
_IRRELEVANT_LOGIT = -10.0  # a passage with a lower reranker logit is unrelated to the question
_LOW_CONFIDENCE_LOGIT = -6.0
_NO_ANSWER = re.compile(r"^\W*unknown\W*$|^the evidence does not|\bnot \w+ in the (\w+ )?evidence\W*$", re.IGNORECASE)
# These do not match literal marks, as in "[***]", "2**8", "C#" and "# of shares".
_HEADING_MARKER = re.compile(r"^(?:#{2,6} |# (?![a-z]))", re.MULTILINE)
_BOLD_TEXT = re.compile(r"(?<![\w*])\*\*([\w$€£\"“][^*\n]*)(?<!\s)\*\*(?![\w*])")


class _ShortAnswerReply(BaseModel):
    answer: str


def strip_markdown(markdown: str) -> str:
    """Remove bold and heading markup from `markdown`, and collapse whitespace."""
    return " ".join(_BOLD_TEXT.sub(r"\1", _HEADING_MARKER.sub("", markdown)).split())


def run_small_model_explorer(
    agent: Agent, state: AgentState, question: str, previous_turns: list[Answer]
) -> AgentResult:
    """Retrieve evidence for `question`, request a short answer from the model, and verify it."""
    # A follow-up can be as short as "and when?", so the search query includes the previous question.
    retriever = EvidenceRetriever(agent, state, " ".join([*(turn.question for turn in previous_turns[-1:]), question]))
    evidence = retriever.retrieve_evidence()
    if not evidence or max(retriever.logits.values()) < _IRRELEVANT_LOGIT:
        return AgentResult("not_found", "No retrieved passage is relevant to the question.")
    for excerpt in evidence:
        state.mark_read(excerpt)
    blocks = []
    for path in reversed(state.paths_read):  # a small model attends most to the end of the prompt
        passages = (strip_markdown(state.get_text(excerpt)) for excerpt in sorted(evidence) if excerpt.path == path)
        blocks.append(f"{retriever.get_title(path)}: {' '.join(passages)}")
    read_actions = (
        Action(
            tool="read",
            arguments={"path": excerpt.path, "chars": f"{excerpt.start}:{excerpt.end}"},
            outcome=f"page {state.build_citation(excerpt).page}",
        )
        for excerpt in evidence
    )
    agent.record_step("dive", "Read the best passages.", list(read_actions))
    observation = (
        f"{wrap_untrusted_text('\n'.join(blocks))}\n\n{format_previous_turns(previous_turns[-2:])}Question: {question}"
    )
    conversation = Conversation(agent, build_system_prompt(small=True))
    answer = conversation.request_reply(
        observation, build_object_schema({"answer": SHORT_ANSWER_SCHEMA}), _ShortAnswerReply, REPLY_TOKENS
    ).answer
    if _NO_ANSWER.search(answer):
        return AgentResult("not_found", "The retrieved passages do not contain the answer.")
    quotes = _select_quotes(answer, question, retriever, evidence)
    texts = [state.get_text(quote) for quote in quotes]
    result = verify_answer(
        state, question, _restore_number_format(answer, texts), [state.build_citation(quote) for quote in quotes]
    )
    answer_stems = extract_stems(answer) - extract_stems(question)
    quoted_stems = extract_stems(" ".join([*texts, *(retriever.get_title(quote.path) for quote in quotes)]))
    if not extract_claimed_numbers(answer) and len(answer_stems & quoted_stems) < len(answer_stems) / 2:
        result.problems.append("Most words of the answer are not in any quote.")
    if max(retriever.logits.values()) < _LOW_CONFIDENCE_LOGIT and not extract_stems(retriever.question) & quoted_stems:
        result.problems.append("No quote contains a term of the question.")
    return replace(result, status="unsupported") if result.problems else result


def _restore_number_format(answer: str, quotes: list[str]) -> str:
    """Strip quotation marks from `answer`, and give a bare number the notation that it has in `quotes`."""
    answer = answer.strip(' "')
    if not re.fullmatch(r"\d[\d,]*(\.\d+)?", answer):
        return answer
    return next(
        (
            mention.text
            for quote in quotes
            for mention in extract_numbers(quote)
            if not mention.is_spelled_out and mention.value == extract_numbers(answer)[0].value
        ),
        answer,
    )


def _select_quotes(answer: str, question: str, retriever: EvidenceRetriever, evidence: list[Excerpt]) -> list[Excerpt]:
    """Greedily select sentences that cover the numbers of `answer`, then its words. Reranker scores break ties."""
    state = retriever.state
    penalties = {
        sentence: retriever.rank_penalties[excerpt]
        for excerpt in evidence
        for sentence in split_excerpt(state, excerpt)
    }
    logits = retriever.reranker.score_texts(retriever.question, [state.get_text(sentence) for sentence in penalties])
    costs = {sentence: penalties[sentence] - logit for sentence, logit in zip(penalties, logits, strict=True)}
    texts = {sentence: state.get_text(sentence) for sentence in sorted(costs, key=costs.__getitem__)}
    uncovered_numbers = extract_claimed_numbers(answer)
    uncovered_stems = extract_stems(answer) - extract_stems(question)
    quotes: list[Excerpt] = []

    def compute_coverage_gain(sentence: Excerpt) -> tuple[int, int]:
        number_count = len(uncovered_numbers) - len(find_missing_numbers(uncovered_numbers, [texts[sentence]]))
        return number_count, len(uncovered_stems & extract_stems(texts[sentence]))

    while len(quotes) < _MAX_QUOTES:
        best_sentence = max(texts, key=compute_coverage_gain)
        if quotes and compute_coverage_gain(best_sentence) < (0, 2):
            break
        quotes.append(best_sentence)
        uncovered_numbers = find_missing_numbers(uncovered_numbers, [texts[best_sentence]])
        uncovered_stems -= extract_stems(texts[best_sentence])
    return quotes
