import random

import polars as pl
import pytest

from corpuscle import Corpus
from corpuscle.models.chat.protocol import ModelServerError, WindowExceededError
from corpuscle.review.erasure import erase_cached_responses
from corpuscle.review.results import ReviewFailedError, ScanRequest
from corpuscle.review.scan.runner import ScanRunner
from corpuscle.schemas.errors import UnavailableError
from corpuscle.storage.erasure import PurgeTarget
from tests.support.files import make_pdf
from tests.support.inline import run_ingest
from tests.support.models import TINY_CHAT_MODEL
from tests.support.reviews import CLAUSE, RuleModel, classify_by_clause, run_review, run_scan

FILLER = "".join(f"Paragraph {n} is about the parking of bicycles in the yard.\n\n" for n in range(200))
LEASES = {
    "a.pdf": make_pdf("A cover.", CLAUSE),
    "b.txt": "Nothing of note.",
    "copy.txt": "Nothing of note.",
    "cut.pdf": make_pdf("x")[:300],
    "long.txt": f"{FILLER}{CLAUSE}\n\n{FILLER}",
}


def get_verdicts(report):
    return {item.path.removeprefix("/docs/"): item.verdict for item in report.items}


def test_every_file_gets_verdict_and_each_content_is_classified_once(view_of, corpus, tmp_path):
    view_of(LEASES)
    report = run_scan(corpus, model := RuleModel(classify_by_clause), exhaustive=True, out=str(tmp_path / "out.csv"))
    assert get_verdicts(report) == {
        "a.pdf": "relevant",
        "long.txt": "relevant",
        "cut.pdf": "unreadable",
        "b.txt": "skip",
        "copy.txt": "skip",
    }
    assert (report.items[0].quote, report.items[0].page, report.items[0].by) == (CLAUSE, 2, "model")
    assert len(model.prompts) == report.usage.calls == 3
    assert (report.recall.low, report.recall.unreadable) == (1, 1)
    assert pl.read_csv(tmp_path / "out.csv")["verdict"].to_list() == [item.verdict for item in report.items]


def test_skipped_document_is_read_completely_with_small_context_window(view_of, corpus):
    def reject_long_passages(messages, schema):
        if len(messages[1]["content"]) > 1500:
            raise WindowExceededError
        passages_read.append(messages[1]["content"])
        return {"verdict": "skip"}

    view_of({"long.txt": FILLER})
    passages_read = []
    assert get_verdicts(run_scan(corpus, RuleModel(reject_long_passages), exhaustive=True)) == {"long.txt": "skip"}
    assert all(any(line in passage for passage in passages_read) for line in FILLER.splitlines())


@pytest.mark.parametrize(
    "reply", ["Yes!", '{"verdict": "rele', {"verdict": "relevant", "quote": "words that are not there"}]
)
def test_unusable_reply_gives_maybe_with_reason_and_is_not_cached(view_of, corpus, reply):
    view_of({"a.txt": CLAUSE})
    with pytest.raises(ReviewFailedError, match="no usable verdict for 1 of 1 document") as raised:
        run_scan(corpus, RuleModel(lambda *_: reply))
    (item,) = raised.value.report.items
    assert (item.verdict, item.by) == ("maybe", None) and "the model's" in item.reason
    assert get_verdicts(run_scan(corpus, RuleModel(classify_by_clause))) == {"a.txt": "relevant"}


def test_capped_scan_marks_unread_files_maybe_and_rerun_resumes(view_of, corpus):
    view_of({f"{n}.txt": f"Note {n:02}." for n in range(20)})
    request = ScanRequest(criterion="x", exhaustive=True)
    before = ScanRunner(corpus.store, corpus.view(), "rule", request, model_key="rule").estimate_cost()
    first = run_scan(corpus, RuleModel(classify_by_clause), "x", exhaustive=True, max_tokens=900)
    assert first.usage.capped and 0 < first.usage.calls * 110 <= 900
    assert first.verdicts == {"maybe": 20 - first.usage.calls, "skip": first.usage.calls}
    assert first.recall.low == 0
    after = ScanRunner(corpus.store, corpus.view(), "rule", request, model_key="rule").estimate_cost()
    assert (before.jobs, after.jobs) == (20, 20 - first.usage.calls)
    assert run_scan(corpus, RuleModel(classify_by_clause), "x", exhaustive=True).usage.calls == after.jobs
    assert run_scan(corpus, RuleModel(classify_by_clause), "another criterion", exhaustive=True).usage.calls == 20


def test_failed_documents_give_partial_report_but_outage_raises(view_of, corpus):
    def build_failing_model(word):
        def respond(messages, schema):
            if word in messages[1]["content"]:
                raise ModelServerError("the server answered 500")
            return {"verdict": "skip"}

        return RuleModel(respond)

    view_of(
        {
            **{f"bad/{n}.txt": f"Poison note, {n}." for n in range(45)},
            **{f"{n}.txt": f"Another note, {n}." for n in range(30)},
        }
    )
    with pytest.raises(UnavailableError, match="500"):
        run_scan(corpus, build_failing_model(""), exhaustive=True)
    for _ in range(2):  # the second run retries only the failed documents
        with pytest.raises(ReviewFailedError, match=r"45 of 75 documents \(the server answered 500") as raised:
            run_scan(corpus, build_failing_model("Poison"), exhaustive=True)
        assert raised.value.report.verdicts == {"maybe": 45, "skip": 30}


def test_recall_target_scan_reads_subset_and_bounds_recall(view_of, corpus):
    rng, words = random.Random(0), [f"w{n}" for n in range(300)]
    # The criterion shares no word with the clause, and five relevant notes look like any other.
    notes = {
        f"{n:04}.txt": " ".join(rng.choices(words, k=12)) + (f". {CLAUSE}" if n % 6 == 0 else ".") for n in range(1500)
    }
    unmarked_relevant_notes = [notes[f"{n:04}.txt"] for n in (1, 2, 3, 4, 5)]

    def respond(messages, schema):
        return next(
            ({"verdict": "relevant", "quote": t} for t in unmarked_relevant_notes if t in messages[1]["content"]),
            classify_by_clause(messages),
        )

    view_of(notes)
    report = run_scan(corpus, RuleModel(respond), "takeover")
    assert 0.9 <= report.recall.low <= report.verdicts["relevant"] / 255 <= report.recall.high
    assert report.usage.calls < 1000 and report.recall.sampled > 0
    assert "relative to the judge" in report.render()
    rerun_report = run_scan(corpus, RuleModel(respond), "takeover")
    assert (rerun_report.usage.calls, rerun_report.items) == (0, report.items)
    assert ("skip", "ranker") in {(item.verdict, item.by) for item in report.items}


def test_scope_without_text_is_unreadable(view_of, corpus):
    view_of({"cut.pdf": make_pdf("x")[:300]})
    assert run_scan(corpus, RuleModel(classify_by_clause)).verdicts == {"unreadable": 1}


def test_real_model_verdicts_have_valid_quotes(view_of, corpus):
    from corpuscle.models.chat.factory import open_chat_model

    view = view_of({"a.txt": CLAUSE, "b.txt": "The yard is swept on Fridays."})
    model = open_chat_model(Corpus(corpus.store.uri, llm_model=TINY_CHAT_MODEL).settings)
    report = run_scan(corpus, model, "mentions a lease")
    assert [(item.by, item.reason) for item in report.items] == [("model", None)] * 2
    assert all(item.quote in view.read(item.path).markdown for item in report.items if item.verdict == "relevant")


def test_previous_run_is_not_reused_after_parser_change(view_of, corpus, tmp_path):
    view_of({"a.txt": CLAUSE, "b.txt": "Soup."})
    first = run_scan(corpus, RuleModel(classify_by_clause))
    run_ingest(Corpus(corpus.store.uri, max_nesting=2), tmp_path / "docs", vectors=False)
    review = ScanRunner(corpus.store, corpus.view(), "rule", ScanRequest(criterion=first.criterion), model_key="rule")
    review.reuse_previous_run([first.items[0].content_id], first.recall)
    assert run_review(review, RuleModel(classify_by_clause)).items == first.items


def test_purging_one_document_keeps_other_verdicts(view_of, corpus):
    view = view_of({"a.txt": CLAUSE, "b.txt": "Nothing of note."})
    run_scan(corpus, RuleModel(classify_by_clause))
    content_ids = frozenset([view.read("/docs/a.txt").content_id])
    erase_cached_responses(corpus.store, PurgeTarget("/docs/a.txt", content_ids=content_ids))
    run_scan(corpus, model := RuleModel(classify_by_clause))
    assert [CLAUSE in passage for passage in model.prompts] == [True]
