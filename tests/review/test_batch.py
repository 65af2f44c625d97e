import re

import openpyxl
import polars as pl
import pytest

from corpuscle import Corpus
from corpuscle.models.chat.protocol import ModelServerError
from corpuscle.review import standing_questions
from corpuscle.review.batch.answer_types import AnswerType
from corpuscle.review.batch.answering import BatchQuestion, compute_dependencies
from corpuscle.review.batch.runner import BatchRunner
from corpuscle.review.results import BatchRequest, ReviewFailedError
from corpuscle.schemas.errors import BadRequestError, ConflictError, UnavailableError
from corpuscle.storage import snapshots
from corpuscle.tabular.files import read_file, write_table
from tests.support.chat import make_action_reply, make_answer_reply, make_read_call
from tests.support.files import make_pdf, write_tree
from tests.support.inline import run_ingest
from tests.support.reviews import RuleModel, answer_rent_question, run_batch, run_review

LEASES = {
    "north/lease.txt": "The rent is $100.",
    "south/lease.txt": "The rent is $200.",
    "south/copy.txt": "The rent is $100.",
}


@pytest.fixture
def write_sheet(tmp_path):
    return lambda text: write_tree(tmp_path, {"questions.csv": text}) / "questions.csv"


def test_output_keeps_row_order_and_columns_despite_invalid_rows(view_of, corpus, write_sheet, tmp_path):
    view_of(LEASES)
    questions = write_sheet(
        "id,question,folder,type,answer,note\n"
        "007,What is the rent?,/docs/south/lease.txt,number,200,=1+1\n"
        "b,What is the rent?,/docs/nowhere,,,\n"
        f"c,{'long ' * 40_000},,,,\n"
        "d,What is the rent?,docs/north/,,$150,\n"
    )
    report = run_batch(corpus, RuleModel(answer_rent_question), questions, out=str(tmp_path / "out.xlsx"))
    assert [(row["id"], row["status"], row["value"], row["correct"]) for row in report.items] == [
        ("007", "answered", "200", True),
        ("b", "error", None, None),
        ("c", "error", None, None),
        ("d", "answered", None, False),
    ]
    assert report.items[3]["citations"] == [{"path": "/docs/north/lease.txt", "page": 1, "quote": "The rent is $100."}]
    assert (report.items[3]["input_answer"], report.items[3]["answer"]) == ("$150", "$100")
    assert "1 of 2 match" in report.render()
    note = openpyxl.load_workbook(tmp_path / "out.xlsx").active["F2"]
    assert (note.value, note.data_type) == ("=1+1", "s")


def test_grid_asks_each_content_once_and_cites_each_path(view_of, corpus, write_sheet, tmp_path):
    view_of({**LEASES, "south/cut.pdf": make_pdf("x")[:300]})
    report = run_batch(
        corpus,
        RuleModel(answer_rent_question),
        write_sheet("question\nWhat is the rent?"),
        each="**",
        wide=True,
        out=str(tmp_path / "grid.csv"),
    )
    assert report.usage.calls == 4
    assert all(row["citations"][0]["path"] == row["path"] for row in report.items if row["status"] == "answered")
    grid = dict(pl.read_csv(tmp_path / "grid.csv").select("path", "What is the rent?").iter_rows())
    assert grid.pop("/docs/south/cut.pdf") is None
    assert grid == {"/docs/north/lease.txt": "$100", "/docs/south/copy.txt": "$100", "/docs/south/lease.txt": "$200"}


def test_rerun_asks_only_unanswered_or_invalidated_questions(view_of, corpus, write_sheet):
    view_of(LEASES)
    questions = write_sheet("question,folder\nWhat is the rent?,/docs/north\nWhat is the rent?,/docs/south\n")
    assert run_batch(corpus, RuleModel(answer_rent_question), questions, max_tokens=300).statuses == {
        "answered": 1,
        "out_of_budget": 1,
    }
    assert run_batch(corpus, RuleModel(answer_rent_question), questions).usage.calls == 2
    view_of({"north/menu.txt": "Soup on Fridays."})
    assert run_batch(corpus, RuleModel(answer_rent_question), questions).usage.calls == 0
    view_of({"north/lease.txt": "The rent is $150."})
    report = run_batch(corpus, RuleModel(answer_rent_question), questions)
    assert (report.usage.calls, report.items[0]["answer"]) == (2, "$150")


def test_questions_and_output_support_s3(view_of, corpus, bucket):
    view_of(LEASES)
    write_table(f"{bucket}/in/q.parquet", pl.DataFrame({"n": [7], "question": ["What is the rent?"]}))
    run_batch(
        corpus,
        RuleModel(answer_rent_question),
        f"{bucket}/in/q.parquet",
        out=f"{bucket}/out/a.jsonl",
        folder="/docs/north",
    )
    assert pl.read_ndjson(read_file(f"{bucket}/out/a.jsonl")).select("n", "answer").row(0) == (7, "$100")


@pytest.mark.parametrize(
    ("out", "cause"), [("questions.csv", "overwrite"), ("answers.doc", "its suffix must be one of")]
)
def test_invalid_output_is_rejected_before_model_calls(view_of, corpus, write_sheet, tmp_path, out, cause):
    view_of(LEASES)
    with pytest.raises(BadRequestError, match=cause):
        run_batch(
            corpus, model := RuleModel(answer_rent_question), write_sheet("question\nWhy?"), out=str(tmp_path / out)
        )
    assert model.prompts == []


def test_same_question_in_two_folders_has_separate_outcomes(view_of, corpus, write_sheet):
    request = BatchRequest(
        questions=str(write_sheet("question,folder\nRent?,/docs/north\nRent?,/docs/south/lease.txt\n"))
    )

    def run_and_collect_outcomes(files):
        run_review(
            review := BatchRunner(corpus.store, view_of(files), "rule", request, model_key="rule"),
            RuleModel(answer_rent_question),
        )
        return standing_questions.collect_outcomes(review)

    (change,) = standing_questions.diff_outcomes(
        run_and_collect_outcomes(LEASES), run_and_collect_outcomes({"north/lease.txt": "The rent is $150."})
    )
    assert (change.subject, change.before, change.after) == ("Rent? (in /docs/north)", "$100", "$150")


def test_dependencies_cover_counted_and_searched_files(view_of):
    other_files = {f"south/{n:03}.txt": f"Rent rent rent {n}." for n in range(120)}
    before, after = (
        view_of({**other_files, "north/a.txt": "Soup."}),
        view_of({"south/z/z.txt": "Rent.", "north/z.txt": "A low rent."}),
    )
    for folder, call in [
        ("/docs/south", ("grep", {"pattern": "Rent"})),
        ("/docs/south", ("glob", {"pattern": "*.txt"})),
        ("/docs/south", ("ls", {})),
        ("/docs/south", ("tree", {})),
        ("/docs/north", ("search", {"query": "rent", "folder": "/"})),
    ]:
        question = BatchQuestion("How many?", folder, AnswerType("text"), is_single_document=False)
        assert compute_dependencies(before, question, [call]) != compute_dependencies(after, question, [call]), call


def test_sub_explorer_search_is_replayed_in_its_folder(view_of, corpus, write_sheet):
    def delegate_to_sub_explorer(messages, schema):
        if len(messages) == 2 and "Question: What rent?" in messages[1]["content"]:
            return make_action_reply({"tool": "explore", "question": "rent", "folder": "/docs/north"})
        return {"not_found": "None."}

    view_of({**{f"south/{n}.txt": f"Rent rent rent {n}." for n in range(15)}, "north/a.txt": "Soup."})
    questions = write_sheet("question\nWhat rent?")
    assert [run_batch(corpus, RuleModel(delegate_to_sub_explorer), questions).usage.calls for _ in range(2)] == [3, 0]
    view_of({"north/lease.txt": "Under this lease of a shop in the north, the rent is $100."})
    assert run_batch(corpus, RuleModel(delegate_to_sub_explorer), questions).usage.calls == 3


def test_failed_rows_give_partial_report_but_outage_raises(view_of, corpus, write_sheet):
    def build_failing_model(word):
        def respond(messages, schema):
            if word in messages[1]["content"]:
                raise ModelServerError("the server answered 500")
            return answer_rent_question(messages, schema)

        return RuleModel(respond)

    view_of(LEASES)
    questions = write_sheet("question\nRent?\nPoison?\nPoison again?")
    with pytest.raises(UnavailableError):
        run_batch(corpus, build_failing_model(""), questions)
    for _ in range(2):
        with pytest.raises(ReviewFailedError, match="2 of 3 questions") as raised:
            run_batch(corpus, build_failing_model("Poison"), questions)
        assert raised.value.report.statuses == {"answered": 1, "error": 2}


def test_unrecognized_type_column_is_only_copied(view_of, corpus, write_sheet):
    view_of(LEASES)
    report = run_batch(corpus, RuleModel(answer_rent_question), write_sheet("question,type\nRent?,commercial"))
    assert (report.items[0]["status"], report.items[0]["type"]) == ("answered", "commercial")
    assert "only copied" in report.render()


def test_out_of_budget_row_is_retried_with_larger_budget(view_of, corpus, write_sheet):
    view_of(LEASES)
    questions = write_sheet("question\nRent?")
    low_budget_corpus = Corpus(corpus.store.uri, max_question_tokens=1000)
    assert run_batch(low_budget_corpus, RuleModel(answer_rent_question), questions).statuses == {"out_of_budget": 1}
    assert run_batch(corpus, RuleModel(answer_rent_question), questions).statuses == {"answered": 1}


def test_parser_change_invalidates_cached_answer(view_of, corpus, write_sheet, tmp_path):
    view_of(LEASES)
    run_batch(corpus, RuleModel(answer_rent_question), questions := write_sheet("question\nRent?"))
    run_ingest(Corpus(corpus.store.uri, max_nesting=2), tmp_path / "docs", vectors=False)
    assert run_batch(corpus, RuleModel(answer_rent_question), questions).usage.calls == 2


def test_tree_change_invalidates_answer_found_through_tree(view_of, corpus, write_sheet):
    def read_latest_version(messages, schema):
        path = "/docs/" + max(re.findall(r"v\d\.txt", messages[1]["content"]))
        if len(messages) == 2:
            return make_action_reply(make_read_call(path))
        return make_answer_reply(quote := re.search(r"Take \w+\.", messages[-1]["content"])[0], quote, path=path)

    view_of({"v1.txt": "Take one."})
    questions = write_sheet("question\nLatest?")
    assert [run_batch(corpus, RuleModel(read_latest_version), questions).usage.calls for _ in range(2)] == [2, 0]
    view_of({"v2.txt": "Take two."})
    assert run_batch(corpus, RuleModel(read_latest_version), questions).items[0]["answer"] == "Take two."


def test_concurrent_purge_discards_cached_answers(view_of, corpus, write_sheet):
    def purge_before_answering(messages, schema):
        reply = answer_rent_question(messages, schema)
        if "answer" in reply:
            snapshots.commit_update(
                corpus.store, "purge", lambda latest_snapshot: {"purges": latest_snapshot.purges + 1}
            )
        return reply

    view_of(LEASES)
    with pytest.raises(ConflictError, match="purged"):
        run_batch(corpus, RuleModel(purge_before_answering), write_sheet("question\nRent?"))
    assert corpus.store.list_objects("reviews/") == []
