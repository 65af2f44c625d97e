"""The explorer against one-shot retrieval of five passages, with the same model, on the same questions.

    python -m benchmarks.explorer CORPORA --work FOLDER [--llm-url URL] [--questions 100] [--seconds 240]

Each finished pair is appended to a file in FOLDER, so rerunning the command resumes an interrupted run.
"""

import argparse
import itertools
import json
import random
import re
import shutil
import time
import unicodedata
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from corpuscle import Corpus
from corpuscle.agent import json_schemas
from corpuscle.agent.conversation import Conversation, run_agent
from corpuscle.agent.prompts import wrap_untrusted_text
from corpuscle.agent.run_context import Agent, RunContext
from corpuscle.agent.small_model.explorer import SHORT_ANSWER_SCHEMA, strip_markdown
from corpuscle.agent.state import AgentState, Excerpt
from corpuscle.agent.verification.answer_checks import AgentResult, ClaimedQuote, verify_quoted_answer
from corpuscle.agent.verification.numbers import extract_numbers, find_missing_numbers
from corpuscle.agent.verification.quotes import split_plain_sentences
from corpuscle.models.chat.factory import open_chat_model

SETS = ("acquisition", "cuad-pdf", "hotpotqa")
ARMS = ("one_shot", "explorer")
ONE_SHOT_PROMPT = """\
Answer the question from the evidence, in a few words, and quote the sentence that says so. A later document may amend \
an earlier one. Reply in JSON: {"answer": "...", "quote": "..."}"""


class OneShotReply(BaseModel):
    answer: str
    quote: str


def load_shuffled_questions(corpora, name):
    rows = [json.loads(line) for line in (corpora / name / "questions.jsonl").read_text().splitlines()]
    random.Random(0).shuffle(rows)
    return [{**row, "set": name} for row in rows]


def sample_questions(corpora, size):
    """Sample round-robin from the sets, so that an interrupted run is also balanced."""
    rounds = itertools.zip_longest(*(load_shuffled_questions(corpora, name) for name in SETS))
    return [row for rows in rounds for row in rows if row][:size]


def split_folder_prefix(question):
    """Return (question, folder). Acquisition questions start with a folder that a user would pass as --in."""
    match = re.match(r"Look in (\w+)/\. ", question)
    return (question[match.end() :], f"/docs/{match[1]}") if match else (question, "/")


def run_one_shot(view, model, question, folder):
    """Answer with one search and one model call. A small model selects its quote from a list, so it is verbatim."""
    state = AgentState(view, folder)
    run_context = RunContext(view.settings, model, view.settings.max_question_tokens, None)
    hits = view.search(question, folder, top=5, per="page").items
    state.excerpts = [Excerpt(hit.path, hit.start, hit.end) for hit in reversed(hits)]
    blocks = [
        f"{state.get_document(excerpt.path).title or excerpt.path}: {strip_markdown(state.get_text(excerpt))}"
        for excerpt in state.excerpts
    ]
    choices = [sentence for excerpt in state.excerpts for sentence in split_plain_sentences(state.get_text(excerpt))]
    small_model_fields = {"answer": SHORT_ANSWER_SCHEMA, "quote": json_schemas.build_enum_schema(choices or ["none"])}
    schema = json_schemas.build_object_schema(
        small_model_fields
        if model.small
        else {"answer": json_schemas.build_string_schema(), "quote": json_schemas.build_string_schema()}
    )

    def request_answer() -> AgentResult:
        observation = f"{wrap_untrusted_text(chr(10).join(blocks))}\n\nQuestion: {question}"
        reply = Conversation(Agent(run_context), ONE_SHOT_PROMPT).request_reply(observation, schema, OneShotReply, 1024)
        return verify_quoted_answer(state, question, reply.answer, [ClaimedQuote(quote=reply.quote)])

    result = run_agent(request_answer)
    return result.status, result.text, result.citations, run_context.usage


def run_explorer(view, model, question, folder):
    answer = view.ask(question, folder, model=model, save=False)
    return answer.status, answer.answer, answer.citations, answer.usage


def split_words(text):
    letters = unicodedata.normalize("NFKD", text.lower()).encode("ascii", "ignore").decode()
    return [word for word in re.findall(r"[a-z0-9]+", letters) if word not in ("a", "an", "the")]


def is_same_passage(quote, label):
    """Return whether half of the shorter text's word trigrams are in the other. Parsers differ in spacing and order."""
    quote_trigrams, label_trigrams = (
        set(zip(tokens, tokens[1:], tokens[2:], strict=False)) for tokens in (split_words(quote), split_words(label))
    )
    if not quote_trigrams or not label_trigrams:
        return f" {' '.join(split_words(label))} " in f" {' '.join(split_words(quote))} "
    return len(quote_trigrams & label_trigrams) >= min(len(quote_trigrams), len(label_trigrams)) / 2


def score_answer(row, answer, citations):
    """Score from 0 to 1, regardless of status. Only the first citation counts, so extra citations gain nothing."""
    if row["set"] == "hotpotqa":
        return float(f" {' '.join(split_words(row['answer']))} " in f" {' '.join(split_words(answer))} ")
    if row["set"] == "cuad-pdf":
        pairs = itertools.product(citations[:1], row["relevant"])
        return float(
            any(
                citation["path"] == f"/{label['path']}" and is_same_passage(citation["quote"], label["quote"])
                for citation, label in pairs
            )
        )
    expected_numbers = extract_numbers(row["answer"])
    names = set(split_words(" ".join(re.findall(r"\b[A-Z]\w+", row["answer"])))) - set(split_words(row["question"]))
    matched_count = (
        len(expected_numbers)
        - len(find_missing_numbers(expected_numbers, [answer]))
        + len(names & set(split_words(answer)))
    )
    return matched_count / (len(expected_numbers) + len(names))


def open_dataset(corpora, work_directory, name, settings):
    corpus = Corpus(work_directory / name, **settings)
    if not (work_directory / name / "snapshots").exists():
        docs = corpora / name / "docs"
        if not docs.exists():
            shutil.unpack_archive(corpora / name / "docs.tar.gz", work_directory / f"{name}-source", filter="data")
            docs = work_directory / f"{name}-source" / "docs"
        corpus.ingest(docs, progress=True)
    return corpus.view()


def print_report(pairs):
    print("| Set | Pairs | One-shot | Explorer | Difference (95% interval) | Tokens/question | Seconds/question |")
    print("|---|---|---|---|---|---|---|")
    for name in (*SETS, "all"):
        if not (rows := [pair for pair in pairs if name in ("all", pair["set"])]):
            continue
        baseline_scores, explorer_scores = (
            np.array([score_answer(row, row[arm]["answer"], row[arm]["citations"]) for row in rows]) for arm in ARMS
        )
        means = (
            np.random.default_rng(0).choice(explorer_scores - baseline_scores, (10_000, len(rows))).mean(axis=1)
        )  # a paired bootstrap
        low, high = np.quantile(means, [0.025, 0.975])
        tokens, seconds = ([np.mean([row[arm][key] for row in rows]) for arm in ARMS] for key in ("tokens", "seconds"))
        print(
            f"| {name} | {len(rows)} | {baseline_scores.mean():.2f} | {explorer_scores.mean():.2f} "
            f"| {(explorer_scores - baseline_scores).mean():+.2f} ({low:+.2f} to {high:+.2f}) "
            f"| {tokens[0]:,.0f}, {tokens[1]:,.0f} | {seconds[0]:.1f}, {seconds[1]:.1f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="the directory for ingested sets and results")
    parser.add_argument("--llm-url")
    parser.add_argument("--llm-model")
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="do not start a new pair after this many seconds"
    )
    arguments = parser.parse_args()
    started = time.monotonic()
    settings = {"llm_url": arguments.llm_url, "llm_model": arguments.llm_model}
    views = {name: open_dataset(arguments.corpora, arguments.work, name, settings) for name in SETS}
    model = open_chat_model(views[SETS[0]].settings)
    log_path = (
        arguments.work / f"{re.sub(r'[^A-Za-z0-9.]+', '-', model.name)}-{'small' if model.small else 'large'}.jsonl"
    )
    log_path.touch()
    finished_pairs = {pair["id"]: pair for pair in map(json.loads, log_path.read_text().splitlines())}
    rows = sample_questions(arguments.corpora, arguments.questions)
    for row in (row for row in rows if row["id"] not in finished_pairs):
        if time.monotonic() - started > arguments.seconds:
            break
        for arm, run in zip(ARMS, (run_one_shot, run_explorer), strict=True):
            arm_started = time.monotonic()
            status, answer, citations, usage = run(views[row["set"]], model, *split_folder_prefix(row["question"]))
            row[arm] = {
                "status": status,
                "answer": answer,
                "citations": [citation.model_dump() for citation in citations],
                "tokens": usage.input_tokens + usage.output_tokens,
                "seconds": time.monotonic() - arm_started,
            }
        finished_pairs[row["id"]] = row
        with log_path.open("a") as file:
            file.write(json.dumps(row) + "\n")
    print(model.name)
    print_report([finished_pairs[row["id"]] for row in rows if row["id"] in finished_pairs])


if __name__ == "__main__":
    main()
