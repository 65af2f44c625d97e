"""Cached answers and verdicts are keyed by a prompt version, so the model's input must not change without it.

Each test compares the requests and the cache entries of a scripted run with the recording of the current version.
After an intended change, set a new PROMPT_VERSION, run this file with RECORD_PROMPTS=1, and delete the old recording.
"""

import json
import os
import re
from pathlib import Path

import polars as pl

from corpuscle.agent import prompts
from corpuscle.models.chat.protocol import Reply
from corpuscle.review.batch.answer_types import AnswerType
from corpuscle.review.scan import classifier
from tests.support.chat import ScriptedModel, make_action_reply, make_answer_reply, make_read_call, make_tool_call
from tests.support.files import write_tree
from tests.support.reviews import CLAUSE, run_batch, run_scan

RECORDINGS_DIRECTORY = Path(__file__).parent / "prompt_recordings"
LEASE = f"The rent is $100. {CLAUSE}"


def format_requests(model):
    """Return each distinct message and reply schema that `model` received, in order."""
    sections = []
    for messages, schema in model.calls:
        sections += [f"[{message['role']}]\n{message['content']}" for message in messages]
        sections.append(f"[schema]\n{json.dumps(schema)}")
    return list(dict.fromkeys(sections))


def format_cache_entries(store, prefix):
    tables = [pl.read_parquet(store.get_object(stored.key)) for stored in store.list_objects(prefix)]
    return [f"[cached {key}]\n{value}" for key, value in pl.concat(tables).sort("key").iter_rows()]


def assert_matches_recording(name, sections):
    actual = re.sub(r"\d{4}-\d\d-\d\d(?<!2024-03-15)", "DATE", "\n\n".join(sections)) + "\n"  # modification dates
    path = RECORDINGS_DIRECTORY / f"{name}.txt"
    if os.environ.get("RECORD_PROMPTS") and not path.exists():
        path.write_text(actual, encoding="utf-8")
    assert path.exists(), f"{path.name} is missing; run this test with RECORD_PROMPTS=1"
    assert actual == path.read_text(encoding="utf-8"), "revert the change, or set a new PROMPT_VERSION"


def test_batch_requests_and_cache_entries_match_prompt_version(view_of, corpus, tmp_path):
    view_of({"north/lease.txt": LEASE})
    questions = write_tree(tmp_path, {"q.csv": "question,type\nWhat is the rent?,number\n"}) / "q.csv"
    model = ScriptedModel(
        "not JSON",
        make_action_reply(
            make_tool_call("ls", path="/docs/north"),
            make_tool_call("grep", pattern="rent"),
            make_tool_call("glob", pattern="**/*.txt"),
        ),
        make_action_reply(
            make_tool_call("find", name="lease"),
            make_tool_call("match", query="rent"),
            make_tool_call("preview", path="d1"),
        ),
        make_action_reply(
            make_read_call("d1"), make_tool_call("links", path="d1"), make_tool_call("calculate", expression="100 * 12")
        ),
        make_action_reply(
            make_tool_call("sql", query="SELECT count(*) AS n FROM files"),
            make_tool_call("analyse", path="d1", question="Rent?"),
        ),
        {"quotes": ["The rent is $100."], "finding": "It is $100."},
        make_action_reply(make_tool_call("explore", question="Any other rent?", folder="/docs/north")),
        {"not_found": "No other rent."},
        make_answer_reply("$300", "The rent is $300."),
        make_answer_reply("$100", "The rent is $100."),
        {"value": 100, "unit": "USD"},
    )
    assert run_batch(corpus, model, questions).statuses == {"answered": 1}
    assert not model.replies
    for kind, choices in (("date", ""), ("yes/no", ""), ("choice", "lease|loan")):
        model.replies.append({})
        AnswerType.from_cells(kind, choices).request_value(model, "Question?", "Answer.")
    sections = [
        f"[system, small model]\n{prompts.build_system_prompt(small=True)}",
        *format_requests(model),
        *format_cache_entries(corpus.store, "reviews/batches/"),
    ]
    assert_matches_recording(f"batch-{prompts.PROMPT_VERSION}", sections)


def test_scan_requests_and_cache_entries_match_prompt_version(view_of, corpus):
    view_of({"lease.txt": LEASE})
    sections = []
    unusable_replies = ["not JSON", {"verdict": "relevant", "quote": "Absent."}, Reply("{", 100, 10, is_truncated=True)]
    for index, unusable_reply in enumerate(unusable_replies):
        model = ScriptedModel(unusable_reply, {"verdict": "relevant", "quote": CLAUSE})
        assert run_scan(corpus, model, f"criterion {index}", exhaustive=True).verdicts == {"relevant": 1}
        sections += format_requests(model)
    sections += format_cache_entries(corpus.store, "reviews/scans/")
    assert_matches_recording(f"scan-{classifier.PROMPT_VERSION}", dict.fromkeys(sections))
