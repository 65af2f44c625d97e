"""A production withholds a document when the evidence is ambiguous."""

import polars as pl
import pytest

from corpuscle.discovery.privilege import screening
from corpuscle.discovery.validation_sample import FOUND, MISSED, NO_VERDICT
from tests.discovery.test_production import AFTER, BEFORE, MORE, OPINION, generate_filler_text, read_produced_text
from tests.discovery.test_retention import run_maintenance
from tests.support.matters import make_mail, make_mbox

SIGNATURE = "Kind regards,\nAnn Lee\nDeputy General Counsel | Acme Holdings Limited\n4 Harbour Street, Wellington 6011"
DISCLAIMER = (
    "This e-mail and any files sent with it are confidential. If you are not the intended\n"
    "recipient, please notify the sender and delete it. We accept no liability for any damage\n"
    "that is caused by opening it or by relying on what it says."
)
DUTCH_FOOTER = "Dit bericht is vertrouwelijk en uitsluitend bestemd voor de persoon aan wie het is gericht."


@pytest.mark.parametrize(
    ("name", "date", "mail_count"), [("a.eml", AFTER, 105), ("a.txt", AFTER, 105), ("a.eml", BEFORE, 12)]
)
def test_widely_repeated_advice_is_withheld_but_its_disclaimer_is_not(
    corpus, source_updater, tmp_path, name, date, mail_count
):
    footer = f"{SIGNATURE}\n\n{DISCLAIMER}" if name == "a.eml" else DISCLAIMER
    advice = f"Dear Bob,\n\n{OPINION}\n\n{MORE}\n\n{footer}"
    quotes = [make_mail(f"News {n}", f"{generate_filler_text(n)}\n\n{OPINION}", date=date) for n in range(mail_count)]
    others = [
        make_mail(f"Lunch {n}", f"{generate_filler_text(-n)}\n\n{footer}", date=date) for n in range(1, mail_count + 1)
    ]
    source_updater(
        {name: make_mail("Advice", advice) if name == "a.eml" else advice, "box.mbox": make_mbox(*quotes, *others)}
    )
    corpus.tag("privileged", f"/docs/{name}")
    report = corpus.produce(tmp_path / "out", prefix="A", folder="/")
    assert report.withheld == {screening.PASSAGE: mail_count, screening.TAGGED: 1} and report.documents == mail_count


def test_footer_that_the_sender_always_appends_is_not_advice(corpus, source_updater, tmp_path):
    earlier = [make_mail(f"Lunch {n}", f"{generate_filler_text(n)}\n\n{DUTCH_FOOTER}", date=BEFORE) for n in range(12)]
    source_updater({"a.eml": make_mail("Advice", f"{OPINION}\n\n{DUTCH_FOOTER}"), "box.mbox": make_mbox(*earlier)})
    corpus.tag("privileged", "/docs/a.eml")
    assert corpus.produce(tmp_path / "out", prefix="A", folder="/").withheld == {screening.TAGGED: 1}


@pytest.mark.parametrize("is_compacted", [False, True])
@pytest.mark.parametrize("keeps_headers", [False, True])
def test_edits_to_a_tagged_message_in_a_mailbox_are_withheld(
    corpus, source_updater, tmp_path, keeps_headers, is_compacted
):
    lunch = make_mail("Lunch", "At noon.")
    source_updater(
        {"box.mbox": make_mbox(make_mail("Draft", "First thoughts."), lunch), "quote.txt": f"Item 3. {OPINION} Item 4."}
    )
    corpus.tag("privileged", "/docs/box.mbox/0001.eml")
    for number, body in enumerate([OPINION, "Offer 5M for the zebrafish."]):
        messages = [lunch, make_mail("Draft", body)] if keeps_headers else [make_mail(f"Take {number}", body), lunch]
        source_updater({"box.mbox": make_mbox(*messages)})
        if is_compacted:
            run_maintenance(corpus)
    produced_text = read_produced_text(corpus.produce(tmp_path / "out", prefix="A", folder="/"))
    assert "zebrafish" not in produced_text and "at noon" in produced_text


def test_tag_and_sample_count_the_same_documents_as_found(corpus, source_updater, tmp_path):
    verdicts = ["relevant,model", "relevant,model", "maybe,model", "maybe,", "skip,model", "skip,ranker", "unreadable,"]
    source_updater({f"{n}.txt": f"text {n}" for n in range(len(verdicts))})
    scan = tmp_path / "scan.csv"
    scan.write_text("path,verdict,by\n" + "".join(f"/docs/{n}.txt,{verdict}\n" for n, verdict in enumerate(verdicts)))
    for options, found_count in (({"verdict": ["relevant", "maybe"]}, 3), ({}, 2)):
        strata = corpus.sample(scan=scan, out=tmp_path / "sample.csv", **options).strata
        assert {stratum.name: stratum.documents for stratum in strata} == {
            FOUND: found_count,
            MISSED: 5 - found_count,
            NO_VERDICT: 2,
        }
        assert corpus.tag("responsive", scan=scan, **options).documents == found_count
    is_responsive = pl.col("path").is_in(["/docs/0.txt", "/docs/3.txt"])
    pl.read_csv(tmp_path / "sample.csv").with_columns(responsive=is_responsive).write_csv(tmp_path / "coded.csv")
    report = corpus.sample(coded=tmp_path / "coded.csv")
    assert (report.recall.estimate, report.elusion.estimate, report.elusion_of_review.estimate) == (0.5, 0.2, 0)
    assert corpus.tag("privileged", scan=scan).documents == 4
