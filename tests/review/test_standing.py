"""Scans and batches as flows on Prefect and Ray, against a server; saved, and run again after a refresh."""

import threading
import time

import pytest

from corpuscle import Corpus
from corpuscle.ray_jobs.cluster import connect_to_ray
from corpuscle.schemas.errors import NotFoundError
from tests.support.chat import run_chat_server
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.processes import find_free_port, run_cli_json
from tests.support.reviews import CLAUSE, answer_rent_question, classify_by_clause


class ConcurrencyRecorder:
    def __init__(self):
        self.lock = threading.Lock()
        self.in_flight = 0
        self.max_in_flight = 0

    def __call__(self, request):
        with self.lock:
            self.in_flight += 1
            self.max_in_flight = max(self.max_in_flight, self.in_flight)
        time.sleep(0.02)
        with self.lock:
            self.in_flight -= 1
        rule = classify_by_clause if "Criterion:" in request["messages"][0]["content"] else answer_rent_question
        return rule(request["messages"], request["response_format"]["json_schema"]["schema"])


def test_refresh_reruns_affected_questions_and_reports_changed_documents(tmp_path):
    notes = {f"notes/{n}.txt": f"Note {n}. {CLAUSE if n % 3 == 0 else 'Soup.'}" for n in range(300)}
    docs = write_tree(
        tmp_path / "docs", {**notes, "north/lease.txt": "The rent is $100.", "south/lease.txt": "The rent is $7."}
    )
    questions = (
        write_tree(tmp_path, {"q.csv": "question,folder\nNorth rent?,/docs/north\nSouth rent?,/docs/south"}) / "q.csv"
    )
    with run_chat_server(server := ConcurrencyRecorder()) as url, connect_to_ray():
        corpus = Corpus(tmp_path / "corpus", llm_url=url)
        run_ingest(corpus, docs, vectors=False)
        first = corpus.scan("change of control", folder="/docs/notes", concurrency=3, save="control")
        assert first.verdicts["relevant"] == 100 and first.usage.calls < 300 and 1 < server.max_in_flight <= 3
        corpus.batch(questions, out=tmp_path / "a.csv", save="rents")

        write_tree(
            docs, {"notes/new.txt": CLAUSE, "notes/0.txt": "Struck out.", "north/lease.txt": "The rent is $150."}
        )
        control, rents = Corpus(tmp_path / "corpus").ingest(docs, vectors=False).standing

    assert [(c.subject, c.before, c.after) for c in control.changes] == [
        ("/docs/notes/new.txt", None, "relevant"),
        ("/docs/notes/0.txt", "relevant", "skip"),
    ]
    assert [(c.subject, c.before, c.after, c.documents) for c in rents.changes] == [
        ("North rent?", "$100", "$150", ["/docs/north/lease.txt"])
    ]
    assert (control.usage.calls, rents.usage.calls) == (2, 2)
    assert "$150" in (tmp_path / "a.csv").read_text()

    unreachable = Corpus(corpus.store.uri, llm_url=f"http://127.0.0.1:{find_free_port()}")
    assert "cannot reach the model server" in unreachable.standing(run=True).items[0].error
    assert [item.name for item in corpus.standing(remove="control").items] == ["rents"]
    with pytest.raises(NotFoundError):
        corpus.standing(remove="control")


def test_dry_run_needs_no_model(deal_room):
    estimate = run_cli_json(
        "scan", "mentions escrow", "--dry-run", "--in", "/examples/agreements", "--corpus", deal_room.store.uri
    )
    assert estimate["jobs"] == 3 and 500 < estimate["input_tokens"] < 2000
