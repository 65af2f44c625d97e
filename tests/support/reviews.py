"""Rule-based chat models for scans and batches, and helpers that run a review without a Prefect flow."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

from corpuscle.models.chat.protocol import Reply
from corpuscle.review.batch.runner import BatchRunner
from corpuscle.review.llm_executor import JobDispatcher, ThreadLlmExecutor
from corpuscle.review.results import BatchRequest, ScanRequest
from corpuscle.review.scan.runner import ScanRunner
from tests.support.chat import make_action_reply, make_answer_reply, make_read_call

CLAUSE = "Either party may end this lease on a change of control."


def classify_by_clause(messages, schema=None):
    return {"verdict": "relevant", "quote": CLAUSE} if CLAUSE in messages[1]["content"] else {"verdict": "skip"}


def answer_rent_question(messages, schema):
    """Read the top hit and quote its rent. If the schema asks for a value, restate the rent as a number."""
    if "value" in schema.get("properties", {}):
        return {"value": int(re.findall(r"\d+", messages[-1]["content"])[-1]), "unit": "USD"}
    if len(messages) == 2:
        return make_action_reply(make_read_call(re.findall(r"\[(d\d+)\] /\S+  p\. ", messages[-1]["content"])[0]))
    match = re.search(r"The rent is \$(\d+)\.", messages[-1]["content"])
    return make_answer_reply(f"${match[1]}", match[0]) if match else {"not_found": "No rent is stated."}


class RuleModel:
    name = "rule"
    window_tokens = 100_000
    small = False
    cache_key = "rule"

    def __init__(self, rule):
        self.rule = rule
        self.prompts = []

    def complete(self, messages, schema, max_tokens, *, reasoning=False):
        self.prompts.append(messages[1]["content"])
        reply = self.rule(messages, schema)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, Reply):
            return reply
        return Reply(reply if isinstance(reply, str) else json.dumps(reply), 100, 10)


def run_review(review, model):
    with ThreadPoolExecutor(2) as pool:
        executor = ThreadLlmExecutor(review.context, model, pool, 2)
        return review.run_review(JobDispatcher(executor, model.name, review.request.max_tokens), lambda _: None)


def run_scan(corpus, model, criterion="has a change of control clause", **options):
    request = ScanRequest(criterion=criterion, **options)
    return run_review(ScanRunner(corpus.store, corpus.view(), model.name, request, model_key=model.cache_key), model)


def run_batch(corpus, model, questions, **options):
    request = BatchRequest(questions=str(questions), **options)
    return run_review(BatchRunner(corpus.store, corpus.view(), model.name, request, model_key=model.cache_key), model)
