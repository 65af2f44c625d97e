"""Produced documents that would now be withheld are reported in the tag's result and in the privilege log."""

import polars as pl
import pytest

from corpuscle.corpus.purge_hooks import PURGE_HOOKS
from corpuscle.discovery.privilege import screening
from corpuscle.ingest.executor import LocalExecutor
from corpuscle.maintenance.purge import purge_path
from tests.discovery.test_production import read_load_file_rows
from tests.discovery.test_retention import ADVICE, run_maintenance
from tests.support.matters import make_mail, make_mbox, make_zip

REPLY_DATE = "Tue, 05 Mar 2024 10:00:00 +0000"
MEMO = "Reserve four million."
FILES = {
    "legal/advice.eml": make_mail("Advice", ADVICE),
    "legal/memo.txt": MEMO,
    "sales/reply.eml": make_mail("Re: Advice", f"Agreed.\n> {ADVICE}", date=REPLY_DATE),
    "sales/cover.eml": make_mail(
        "Cover", "See inside.", {"a.zip": make_zip({"in.eml": make_mail("In", "Hi.", {"m.txt": MEMO})})}
    ),
    "sales/copy.eml": b"Received: by relay\n" + make_mail("Advice", ADVICE),
    "sales/lunch.txt": "Lunch is at noon.",
}
EXPECTED_CAUSES = {
    "advice.eml": screening.TAGGED,
    "memo.txt": screening.TAGGED,
    "reply.eml": screening.QUOTES,
    "cover.eml": screening.CONTAINS_WITHHELD,
    "a.zip": screening.CONTAINS_WITHHELD,
    "in.eml": screening.CONTAINS_WITHHELD,
    "m.txt": screening.COPY,
    "copy.eml": screening.COPY,
}


def produce_numbers(corpus, tmp_path, folder):
    report = corpus.produce(tmp_path / "out", prefix="A", folder=folder)
    return {row["FILENAME"]: row["BEGBATES"] for row in read_load_file_rows(report)}


def read_logged_causes(report):
    log = pl.read_csv(report.privilege_log)
    assert not log["BEGBATES"].has_nulls() and not log["CONTROLNUMBER"].has_nulls()
    entries = log.drop_nulls("PRODUCEDAS")["PRODUCEDAS", "CAUSE"].iter_rows()
    return {number: cause for numbers, cause in entries for number in numbers.split("; ")}


@pytest.mark.parametrize("change", ["none", "moved", "deleted", "compacted"])
def test_tag_result_and_log_report_every_affected_bates_number(corpus, source_updater, tmp_path, change):
    source_updater(FILES)
    numbers = produce_numbers(corpus, tmp_path, "/docs/sales") | produce_numbers(corpus, tmp_path, "/docs/legal")
    sales = {name: data for name, data in FILES.items() if name.startswith("sales/")}
    moved = {f"moved/{name}": data for name, data in sales.items()} if change == "moved" else {}
    source_updater({"new.txt": "Unrelated."} | ({} if change == "none" else dict.fromkeys(sales)) | moved)
    if change == "compacted":
        run_maintenance(corpus)
    expected = {numbers[name]: cause for name, cause in EXPECTED_CAUSES.items()}
    if change in ("deleted", "compacted"):
        expected[numbers["m.txt"]] = screening.TAGGED  # the only file with its content is now the tagged one

    tagged = corpus.tag("privileged", "/docs/legal")
    assert {item.bates: item.cause for item in tagged.clawback} == expected
    assert all(number in tagged.notes[-1] for number in expected) and numbers["lunch.txt"] not in tagged.render()
    assert read_logged_causes(corpus.produce(tmp_path / "out", prefix="A", folder="/docs/new.txt")) == expected
    assert read_logged_causes(corpus.produce(tmp_path / "out", prefix="A", folder="/")) == expected
    # Nothing is left to produce, but the log is still written.
    assert read_logged_causes(corpus.produce(tmp_path / "out", prefix="A", folder="/docs/new.txt")) == expected


def test_earlier_version_is_reported_but_not_its_template(corpus, source_updater, tmp_path):
    source_updater({"memo.txt": "First thoughts.", "template.txt": "First thoughts."})
    numbers = produce_numbers(corpus, tmp_path, "/")
    source_updater({"memo.txt": ADVICE})
    (item,) = corpus.tag("privileged", query="zebrafish").clawback
    assert (item.bates, item.path, item.cause) == (numbers["memo.txt"], None, screening.EARLIER_VERSION)


def test_renumbered_message_keeps_its_bates_number(corpus, source_updater, tmp_path):
    source_updater({"box.mbox": make_mbox(make_mail("Lunch", "At noon."), FILES["sales/reply.eml"])})
    numbers = produce_numbers(corpus, tmp_path, "/")
    source_updater({"box.mbox": make_mbox(FILES["sales/reply.eml"], FILES["legal/advice.eml"])})
    (item,) = corpus.tag("privileged", "/docs/box.mbox/0002.eml").clawback
    assert (item.bates, item.path) == (numbers["0002.eml"], "/docs/box.mbox/0001.eml")


def test_removing_release_tag_reports_the_released_document(corpus, source_updater, tmp_path):
    source_updater({name: FILES[name] for name in ("legal/advice.eml", "sales/reply.eml")})
    corpus.tag("privileged", "/docs/legal")
    corpus.tag("not-privileged", "/docs/sales")
    numbers = produce_numbers(corpus, tmp_path, "/")
    assert corpus.tag("privileged", "/docs/legal").clawback == []
    assert [item.bates for item in corpus.tag("not-privileged", "/docs/sales", remove=True).clawback] == [
        numbers["reply.eml"]
    ]


def test_clawback_lists_only_documents_visible_to_the_user(corpus, source_updater, tmp_path):
    source_updater(FILES)
    numbers = produce_numbers(corpus, tmp_path, "/")
    corpus.add_user("dana")
    corpus.share("/docs/legal", "dana")
    corpus.tag("privileged", "/docs/sales/lunch.txt")
    report = corpus.tag("privileged", "/docs/legal/advice.eml", user="dana")
    assert [item.bates for item in report.clawback] == [numbers["advice.eml"]]


def test_purged_document_is_reported_as_unchecked(corpus, source_updater, tmp_path):
    source_updater({name: FILES[name] for name in ("legal/advice.eml", "sales/reply.eml")})
    numbers = produce_numbers(corpus, tmp_path, "/docs/sales")
    purge_path(corpus.settings, LocalExecutor(), "/docs/sales/reply.eml", False, PURGE_HOOKS)
    note = corpus.tag("privileged", "/docs/legal").notes[-1]
    assert "no longer stored" in note and numbers["reply.eml"] in note
