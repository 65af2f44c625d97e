import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from corpuscle.access import audit_log
from corpuscle.discovery.append_only_table import AppendOnlyTable
from corpuscle.discovery.input_files import read_terms
from corpuscle.discovery.results import Stratum
from corpuscle.discovery.validation_sample import CULLED, FOUND, MISSED, estimate_metrics
from corpuscle.schemas.errors import BadRequestError, ForbiddenError
from tests.support.files import write_tree
from tests.support.matters import make_mail, make_mbox, make_workbook, make_zip

OFFER = make_mail("Offer", "We offer ten dollars a ton for the coal, delivered in May.", {"terms.txt": "net thirty"})
RELAYED_OFFER = b"Received: by relay\n" + OFFER.replace(
    b"buyer@example.com", b'"Buying, Desk" <BUYER@example.com>'
).replace(b"10:00:00 +0000", b"04:00:00 -0600").replace(b"\n", b"\r\n")


def list_documents(corpus, **options):
    return {item.path.removeprefix("/docs/"): item for item in corpus.documents(**options).items}


def test_matter_applies_family_custodian_and_hash_lists(corpus, source_updater, tmp_path):
    zipped = make_mail("Files", "Attached.", {"all.zip": make_zip({"a.txt": "one", "system.ini": "[boot]"})})
    loose = make_zip({"b.txt": "two", "system.ini": "[boot]"})
    source_updater(
        {"sales.mbox": make_mbox(zipped), "legal/old/loose.zip": loose, "legal/m.eml": OFFER, "legal/m-1.txt": "three"}
    )
    lists = {
        "who.csv": "Custodian;Folder\nArchives;legal\\old\n",
        "families.csv": "path,parent\ndocs/legal/m-1.txt,docs/legal/m.eml\nlegal/m.eml,legal/m-1.txt\n",
        "nsrl.txt": f'"SHA-1","MD5"\n"{"a" * 40}","{hashlib.md5(b"[boot]").hexdigest().upper()}"\n',
    }
    write_tree(tmp_path, lists)
    report = corpus.matter(custodians=tmp_path / "who.csv", hashes=tmp_path / "nsrl.txt")
    assert (report.excluded, report.custodians) == (1, {"Archives": 1, "legal": 3, "sales": 4})
    documents = list_documents(corpus)
    head = documents["sales.mbox/0001.eml"]
    assert (head.md5, head.sha256) == (hashlib.md5(zipped).hexdigest(), hashlib.sha256(zipped).hexdigest())
    assert documents["sales.mbox/0001.eml/all.zip/system.ini"].family == head.control_number
    assert documents["legal/old/loose.zip/b.txt"].parent is None and report.families == 4
    assert corpus.matter(families=tmp_path / "families.csv").families == 3  # the parent cycle is broken
    assert corpus.matter(hashes="").excluded == 0
    with pytest.raises(BadRequestError, match="no such path: /docs/leagl; did you mean /docs/legal"):
        corpus.matter(custodians=write_tree(tmp_path, {"bad.csv": "path,custodian\nleagl,X"}) / "bad.csv")


def test_numbers_and_tags_survive_renames_and_a_renumbered_mailbox(corpus, source_updater):
    first = make_mail("One", "first")
    second = make_mail("Two", "second")
    source_updater({"b/note.txt": "note", "b/draft.txt": "draft", "box.mbox": make_mbox(first, second)})
    before = list_documents(corpus)
    corpus.tag("Hot Doc", "/docs/b", "/docs/box.mbox/0002.eml")
    corpus.tag("cold", query="first")
    source_updater(
        {
            "b/note.txt": None,
            "c/moved.txt": "note",
            "b/draft.txt": "edited",
            "a/new.txt": "new",
            "box.mbox": make_mbox(second),
        }
    )
    after = list_documents(corpus)
    assert after["c/moved.txt"].control_number == before["b/note.txt"].control_number
    assert after["b/draft.txt"].control_number > max(item.control_number for item in before.values())
    tags = {path: item.tags for path, item in after.items() if item.tags}
    assert tags == {path: ["hot-doc"] for path in ("b/draft.txt", "c/moved.txt", "box.mbox/0001.eml")}
    assert corpus.tag("hot-doc", "/docs/box.mbox", "/docs/b/draft.txt", remove=True).changed == 2
    assert [(item.tag, item.documents) for item in corpus.tags().items] == [("hot-doc", 1)]
    assert [(item.documents, item.removed) for item in corpus.tags(history=True).items] == [(3, False), (2, True)]
    assert [event["action"] for event in audit_log.iter_events(corpus.store)] == ["untag", "tag", "tag"]


def test_non_admin_tags_only_visible_documents_and_cannot_release(corpus, source_updater):
    source_updater({"open/a.txt": "coal", "shut/b.txt": "coal"})
    corpus.add_user("dana")
    corpus.share("/docs/open", "dana")
    corpus.tag("merger", "/docs/shut")
    assert corpus.tag("privileged", query="coal", user="dana").documents == 1
    assert corpus.tags(user="dana").known == ["privileged"] and corpus.tags().items[1].by == "dana"
    for action in (
        lambda: corpus.tag("privileged", "/docs/open", remove=True, user="dana"),
        lambda: corpus.tag("Not Privileged", "/docs/open", user="dana"),
        lambda: corpus.produce("out", prefix="A", folder="/", user="dana"),
        lambda: corpus.documents(user="dana"),
    ):
        with pytest.raises(ForbiddenError):
            action()


def test_concurrent_appends_assign_distinct_numbers(location):
    from corpuscle.storage.locations import open_store

    table = AppendOnlyTable(open_store(location), "numbers", pl.Schema({"number": pl.Int64}))
    with ThreadPoolExecutor(4) as pool:
        assigned_numbers = pool.map(
            lambda _: table.append_rows(lambda rows: pl.DataFrame({"number": rows.height})).item(), range(12)
        )
    assert sorted(assigned_numbers) == table.read_rows()["number"].to_list() == list(range(12))


def test_dedupe_compares_families_and_mail_fields(corpus, source_updater):
    other = OFFER.replace(b"bmV0IHRoaXJ0eQ==", b"bmV0IHNpeHR5")
    source_updater(
        {"a/1.eml": OFFER, "a/2.eml": OFFER, "b/1.eml": RELAYED_OFFER, "b/2.eml": other, "b/terms.txt": "net thirty"}
    )
    deduplicated = list_documents(corpus, dedupe="matter")
    assert list(deduplicated) == ["a/1.eml", "a/1.eml/terms.txt", "b/2.eml", "b/2.eml/terms.txt", "b/terms.txt"]
    assert deduplicated["a/1.eml/terms.txt"].all_custodians == ["a", "b"]
    assert deduplicated["a/1.eml"].all_paths == ["/docs/a/1.eml", "/docs/a/2.eml", "/docs/b/1.eml"]
    assert set(list_documents(corpus)) - set(list_documents(corpus, dedupe="custodian")) == {
        "a/2.eml",
        "a/2.eml/terms.txt",
    }
    assert list_documents(corpus)["b/1.eml"].duplicate_of == deduplicated["a/1.eml"].control_number
    assert corpus.terms(["thirty"], dedupe="matter").items[0].documents == 2


def test_documents_finds_threads_and_near_duplicates(corpus, source_updater):
    question = "Can you deliver the coal to the northern yard by the first of May?"
    words = [f"w{number}" for number in random.Random(0).sample(range(1000), 400)]

    def format_date(day):
        return f"0{day} Mar 2024 10:00:00 +0000"

    source_updater(
        {
            "1.eml": make_mail("Coal", question, {"map.txt": "yard"}, format_date(1), Message_ID="<1@x>"),
            "2.eml": make_mail(
                "Changed", f"Yes.\n> {question[:33]}\n> {question[33:]}", None, format_date(2), In_Reply_To="<1@x>"
            ),
            "3.eml": make_mail("Changed", f"Good.\n> Yes.\n>> {question}", None, format_date(3)),
            "4.eml": make_mail("RE: Coal", f"No.\n> {question.replace('May', 'June')}", None, format_date(4)),
            "5.eml": make_mail("Coal", "Unrelated.", None, format_date(5)),
            "draft.txt": " ".join(words[:200]),
            "final.txt": " ".join([*words[:100], "changed", *words[101:200], "signed"]),
            "other.txt": " ".join(words[100:300]),
        }
    )
    documents = list_documents(corpus, threads=True, near=0.8)
    assert [documents[f"{n}.eml"].inclusive for n in range(1, 6)] == ["attachments", None, "text", "text", "text"]
    assert [documents[f"{n}.eml"].thread == documents["1.eml"].control_number for n in range(1, 6)] == [1, 1, 1, 1, 0]
    groups = [documents[f"{name}.txt"].near_group for name in ("draft", "final", "other")]
    assert groups == [documents["final.txt"].control_number] * 2 + [None]


def test_term_report_counts_documents_families_and_unique_hits(corpus, source_updater, tmp_path):
    source_updater({"1.eml": OFFER, "2.txt": "coal and gas", "3.txt": "oil", "4.pdf": b"%PDF-1.4 broken"})
    report = corpus.terms(["coal", "gas OR thirty", "COAL", "=*"], out=tmp_path / "report.csv")
    assert [(item.documents, item.with_family, item.unique) for item in report.items] == [
        (2, 3, 0),
        (2, 3, 1),
        (2, 3, 0),
        (1, 2, 0),
    ]
    assert (report.union, report.searched, report.unsearchable, report.snapshot) == (3, 5, 1, 1)
    assert pl.read_csv(tmp_path / "report.csv")["query"][3:5].to_list() == ["'=*", "(any term)"]


TERMS = ["“café crème” w/5 price*", "term", "a OR b"]
TERM_FILES = {
    "windows.txt": "\r\n".join(["# agreed", *TERMS, ""]).encode("cp1252"),
    "numbered.txt": "\n\n".join(f"{n}.\t{term} " for n, term in enumerate(TERMS, 1)).encode("utf-16"),
    "bare.csv": "\n".join(TERMS).encode("utf-8-sig"),
    "headed.csv": "\n".join(["No.;Search Term", *(f"1;{term}" for term in TERMS)]).encode(),
    "bare.xlsx": make_workbook(Terms=[[term] for term in TERMS]),
    "titled.xlsx": make_workbook(Terms=[["Exhibit A"], [], ["Terms"], *([term] for term in TERMS)]),
}


@pytest.mark.parametrize("name", TERM_FILES)
def test_read_terms_returns_same_terms_for_every_file_format(tmp_path, name):
    assert [raw_term for raw_term, _ in read_terms(str(write_tree(tmp_path, {name: TERM_FILES[name]}) / name))] == TERMS


def test_read_terms_reports_all_invalid_terms_in_one_error():
    with pytest.raises(BadRequestError, match=r"line 1: .*mixed.* line 3: .*sentences"):
        read_terms(["a AND b OR c", "fine", "a w/s b"])


def test_blind_sample_evaluates_both_terms_and_model(corpus, source_updater, tmp_path):
    # Documents 0 to 19 have the term, and the model finds 0 to 9. Every fourth is responsive.
    source_updater({f"{n}.txt": f"{'coal' if n < 20 else 'fuel'} {n}" for n in range(60)})
    verdicts = "".join(f"/docs/{n}.txt,{'relevant' if n < 10 else 'skip'}\n" for n in range(20))
    write_tree(tmp_path, {"terms.txt": "coal", "scan.csv": f"path,verdict\n{verdicts}"})
    assert corpus.tag("responsive", scan=tmp_path / "scan.csv").documents == 10

    def draw_sheet(**options):
        corpus.sample(out=tmp_path / "sample.csv", terms=tmp_path / "terms.txt", **options)
        return pl.read_csv(tmp_path / "sample.csv")

    def evaluate_sheet(sheet):
        sheet.write_csv(tmp_path / "coded.csv", separator=";")
        return corpus.sample(coded=tmp_path / "coded.csv")

    sheet = draw_sheet(scan=tmp_path / "scan.csv", size=5, seed=1)
    assert sheet.equals(draw_sheet(found="responsive", size=5, seed=1)) and not sheet.equals(draw_sheet(size=5, seed=2))
    assert (sheet.columns, sheet.height) == (["item", "control_number", "path", "responsive"], 15)
    is_responsive = pl.col("path").str.extract(r"(\d+)").cast(int) % 4 == 0
    coded = draw_sheet(found="responsive").with_columns(
        responsive=is_responsive.replace_strict({True: "Y", False: " no"})
    )
    report = evaluate_sheet(coded.reverse())
    assert (report.recall.low, report.recall.high, report.precision.estimate) == (3 / 15, 3 / 15, 0.3)
    assert (report.richness.high, report.elusion.low, report.elusion_of_review.estimate) == (0.25, 12 / 50, 0.2)
    for invalid_sheet, cause in ((coded[1:], "-1 is missing"), (sheet, "not coded")):
        with pytest.raises(BadRequestError, match=cause):
            evaluate_sheet(invalid_sheet)


def test_confidence_intervals_cover_the_true_recall():
    rng = random.Random(0)
    truth = {FOUND: (300, 200), MISSED: (500, 20), CULLED: (3000, 60)}
    covered_count = 0
    for _ in range(40):
        strata = [
            Stratum(
                name=name, documents=size, sampled=100, responsive=sum(n < hits for n in rng.sample(range(size), 100))
            )
            for name, (size, hits) in truth.items()
        ]
        metrics = estimate_metrics(strata, 0.9)
        covered_count += metrics["recall"].low <= 200 / 280 <= metrics["recall"].high
        assert metrics["recall"].high - metrics["recall"].low < 0.7
    assert covered_count >= 36
    # With no responsive document in a sample of n, the exact upper bound is 1 - tail_probability ** (1 / n).
    elusion = estimate_metrics([Stratum(name=CULLED, documents=10**6, sampled=400, responsive=0)], 0.95)["elusion"]
    assert (elusion.low, elusion.high) == (0, pytest.approx(1 - 0.025 ** (1 / 400), rel=1e-3))
