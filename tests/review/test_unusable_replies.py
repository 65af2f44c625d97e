"""A document or question without a usable reply widens the recall bound, is never cached, and can fail the run."""

import random
import re

import polars as pl
import pytest

from corpuscle import Corpus
from corpuscle.models.chat.protocol import ModelServerError, ModelServerTimeoutError, Reply, WindowExceededError
from corpuscle.review.results import ReviewFailedError
from corpuscle.schemas.errors import UnavailableError
from tests.support.chat import ScriptedModel, make_action_reply, make_tool_call, run_chat_server
from tests.support.files import write_tree
from tests.support.reviews import CLAUSE, RuleModel, answer_rent_question, classify_by_clause, run_batch, run_scan

UNUSABLE_REPLIES = {
    "truncated": Reply('Perhaps {"verdict": "skip"}, but', 100, 400, is_truncated=True),
    "refusal": "I cannot help with that.",
    "empty": "",
    "wrong_schema": {"relevant": False},
    "invented_quote": {"verdict": "relevant", "quote": "words that are not there"},
    "server_error": ModelServerError("the server answered 500"),
    "small_window": WindowExceededError(),
}


def build_faulty_model(reply, marker="Faulty"):
    return RuleModel(lambda messages, _: reply if marker in messages[1]["content"] else classify_by_clause(messages))


def build_notes(relevant_count, faulty_count, other_count):
    texts = [CLAUSE] * relevant_count + [f"Faulty. {CLAUSE}"] * faulty_count + ["Soup."] * other_count
    return {f"{index:04}.txt": f"Note {index}. {text}" for index, text in enumerate(texts)}


@pytest.mark.parametrize("exhaustive", [True, False])
@pytest.mark.parametrize("name", UNUSABLE_REPLIES)
def test_many_unusable_replies_fail_the_scan_and_the_rerun_recovers(view_of, corpus, tmp_path, name, exhaustive):
    view_of(build_notes(4, 12, 34))
    with pytest.raises(ReviewFailedError, match="no usable verdict for 12 of 50 documents") as raised:
        run_scan(
            corpus, build_faulty_model(UNUSABLE_REPLIES[name]), exhaustive=exhaustive, out=str(tmp_path / "out.csv")
        )
    report = raised.value.report
    assert (report.recall.low, report.recall.high, report.recall.unknown) == (4 / 16, 1, 12)
    assert "0.250 to 1.000" in report.render() and "exact" not in report.render()
    assert pl.read_csv(tmp_path / "out.csv").filter(pl.col("by").is_null())["verdict"].to_list() == ["maybe"] * 12

    report = run_scan(corpus, RuleModel(classify_by_clause), exhaustive=exhaustive)
    assert (report.verdicts["relevant"], report.recall.low, report.usage.calls) == (16, 1, 12)


def test_one_unusable_reply_lowers_the_bound_without_failing_the_scan(view_of, corpus):
    view_of(build_notes(3, 1, 6))
    report = run_scan(corpus, build_faulty_model("No."))
    assert (report.recall.low, report.usage.failures) == (0.75, 1)
    assert "target of 0.9 is not met" in report.render()


def test_a_maybe_verdict_lowers_the_bound_and_is_cached(view_of, corpus):
    view_of(build_notes(2, 6, 2))
    reports = [run_scan(corpus, build_faulty_model({"verdict": "maybe"})) for _ in range(2)]
    assert [(r.recall.low, r.recall.undecided, r.recall.unknown) for r in reports] == [(0.25, 6, 0)] * 2
    assert reports[1].usage.calls == 0


def test_a_skip_after_an_unverifiable_relevant_is_a_maybe(view_of, corpus):
    view_of({"a.txt": CLAUSE})
    model = ScriptedModel(UNUSABLE_REPLIES["invented_quote"], {"verdict": "skip"})
    assert run_scan(corpus, model).verdicts == {"maybe": 1}


@pytest.mark.parametrize("reply", ["No.", ModelServerError("500"), {"verdict": "maybe"}], ids=str)
@pytest.mark.parametrize("faulty_count", [4, 12])
def test_the_sampled_bound_covers_the_true_recall(view_of, corpus, reply, faulty_count):
    rng = random.Random(faulty_count)
    notes = build_notes(90, faulty_count, 500)
    view_of({name: f"{text} w{rng.randrange(50)}" for name, text in notes.items()})
    report = run_scan(corpus, build_faulty_model(reply))
    assert report.recall.low <= report.verdicts["relevant"] / (90 + faulty_count) <= report.recall.high
    assert report.usage.calls < len(notes) and report.recall.sampled > 0


def test_a_model_that_gives_no_verdict_is_not_sent_the_whole_scope(view_of, corpus):
    view_of(build_notes(0, 300, 0))
    model = build_faulty_model("No.")
    with pytest.raises(UnavailableError, match="first 200 passages"):
        run_scan(corpus, model, exhaustive=True)
    assert len(set(model.prompts)) < 300


@pytest.mark.parametrize(("error_type", "probe_count"), [(ModelServerError, 1), (ModelServerTimeoutError, 0)])
def test_a_stalled_run_ends_after_its_first_failure(view_of, corpus, monkeypatch, error_type, probe_count):
    monkeypatch.setattr("corpuscle.review.llm_executor._MAX_SECONDS_WITHOUT_SUCCESS", 0)
    view_of(build_notes(0, 30, 0))
    model = build_faulty_model(error_type("the server is not answering"), marker="")
    with pytest.raises(ModelServerError, match="not answering"):
        run_scan(corpus, model)
    assert len(model.prompts) <= 2 + probe_count  # two requests are in flight


def test_a_job_with_many_unusable_replies_fails_and_can_be_exported(view_of, corpus):
    from tests.support.service import build_test_api, make_client, wait_until

    view_of(build_notes(2, 0, 1))
    with run_chat_server(lambda _: "No.") as url, make_client(build_test_api(corpus, llm_url=url)) as client:
        route = f"/jobs/{client.post('/jobs/scan', json={'criterion': 'x'}).json()['id']}"
        wait_until(lambda: client.get(route).json()["state"] != "running")
        job = client.get(route).json()
        assert job["state"] == "failed" and "no usable verdict for 3 of 3 documents" in job["error"]
        assert client.get(f"{route}/result").status_code == 409
        assert pl.read_csv(client.get(f"{route}/export").content)["verdict"].to_list() == ["maybe"] * 3


def test_cached_results_are_not_reused_after_a_model_option_changes(view_of, corpus, tmp_path):
    from corpuscle.review.planning import plan_review
    from corpuscle.review.results import BatchRequest, ScanRequest
    from tests.support.reviews import run_review

    view_of({"a.txt": "The rent is $100."})
    questions = write_tree(tmp_path, {"q.csv": "question\nRent?"}) / "q.csv"
    requests = {
        classify_by_clause: ScanRequest(criterion="x"),
        answer_rent_question: BatchRequest(questions=str(questions)),
    }
    with run_chat_server(lambda _: {}) as url:
        for rule, request in requests.items():
            call_counts = []
            for options in ({}, {}, {"llm_options": {"top_p": 0.5}}, {"llm_window_tokens": 9000}):
                view = Corpus(corpus.store.uri, llm_url=url, **options).view()
                call_counts.append(run_review(plan_review(corpus.store, view, request), RuleModel(rule)).usage.calls)
            assert [count > 0 for count in call_counts] == [True, False, True, True]


def test_an_unusable_typed_value_is_an_error_and_is_not_cached(view_of, corpus, tmp_path):
    def refuse_value(messages, schema):
        return "I cannot." if "value" in schema.get("properties", {}) else answer_rent_question(messages, schema)

    view_of({"a.txt": "The rent is $100."})
    questions = write_tree(tmp_path, {"q.csv": "question,type\nRent?,number"}) / "q.csv"
    with pytest.raises(ReviewFailedError, match="no usable number value"):
        run_batch(corpus, RuleModel(refuse_value), questions)
    assert run_batch(corpus, RuleModel(answer_rent_question), questions).items[0]["value"] == "100"


@pytest.mark.parametrize(
    "action",
    [
        make_tool_call("scan", criterion="states a rent"),
        make_tool_call("explore", question="Subquestion?"),
        make_tool_call("analyse", path="/docs/a.txt", question="Subquestion?"),
    ],
    ids=lambda action: action["tool"],
)
def test_a_failed_subtask_is_an_error_and_is_not_saved(view_of, corpus, action):
    def fail_subtask(messages, schema):
        if not re.search(r"Question: Rent\?$", messages[1]["content"]):
            return "I cannot help with that."
        return make_action_reply(action) if len(messages) == 2 else {"not_found": "None."}

    answer = view_of({"a.txt": "The rent is $100."}).ask("Rent?", model=RuleModel(fail_subtask))
    assert (answer.status, answer.id) == ("error", None)
    assert "no usable" in answer.answer
    assert corpus.store.list_objects("answers/") == []


def test_a_standing_scan_keeps_its_last_results_while_the_model_fails(view_of, corpus, tmp_path, monkeypatch):
    from corpuscle.flows import review as flows
    from tests.support.reviews import run_review

    def run_standing(model):
        monkeypatch.setattr(flows, "run_review", lambda review, show_progress: run_review(review, model))
        return corpus.standing(run=True).items[0]

    view_of(build_notes(3, 0, 3))
    output = tmp_path / "out.csv"
    monkeypatch.setattr(flows, "run_review", lambda review, _: run_review(review, RuleModel(classify_by_clause)))
    corpus.scan("change of control", out=output, save="control")
    expected_output = output.read_bytes()

    view_of({f"000{index}.txt": f"Faulty {index}. {CLAUSE}" for index in range(2)})
    assert "no usable verdict for 2 of 6" in run_standing(build_faulty_model("No.")).error
    assert output.read_bytes() == expected_output

    report = run_standing(build_faulty_model("No.", marker="Faulty 0"))
    assert report.error and report.changes == []
    report = run_standing(RuleModel(classify_by_clause))
    assert (report.error, report.changes, report.usage.calls) == (None, [], 1)


def test_unsupported_batch_row_is_asked_again(view_of, corpus, tmp_path):
    view_of({"lease.txt": "The rent is $900."})
    questions = write_tree(tmp_path, {"questions.csv": "question,type\nWhat is the rent?,number\n"}) / "questions.csv"

    def refuse_value(messages, schema):
        is_value_request = "value" in schema.get("properties", {})
        return {"value": "I cannot help."} if is_value_request else answer_rent_question(messages, schema)

    assert run_batch(corpus, RuleModel(refuse_value), questions).statuses == {"unsupported": 1}
    assert run_batch(corpus, RuleModel(answer_rent_question), questions).statuses == {"answered": 1}
