import hashlib
import json
import sys
from pathlib import Path

import polars as pl
import pytest

from corpuscle import Corpus
from corpuscle.cli.main import main
from corpuscle.discovery.dedupe import near_duplicates
from corpuscle.discovery.privilege import screening
from corpuscle.discovery.production import volume as production
from corpuscle.ingest.executor import LocalExecutor
from corpuscle.maintenance.compaction import compact_corpus
from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.registry import parse_file
from corpuscle.schemas.errors import BadRequestError, ConflictError
from corpuscle.schemas.settings import Settings
from tests.support.files import make_pdf, parse_recursively, write_tree
from tests.support.inline import run_ingest
from tests.support.matters import make_mail, make_mbox, make_workbook, make_zip

ADVICE = "Counsel thinks that the zebrafish clause will not hold in court."


def generate_filler_text(seed):
    return " ".join(f"word{seed}x{n}" for n in range(30))


def read_load_file_rows(report):
    header, *rows, end = Path(report.load_file).read_bytes().decode("utf-8-sig").split("\r\n")
    assert end == ""
    return [dict(zip(*(line[1:-1].split("þ\x14þ") for line in (header, row)), strict=True)) for row in rows]


def extract_all_text(data, name):
    """Return the text of a file and of its members, at any depth."""
    parsed = parse_file(data, name)
    member_texts = [
        extract_all_text(member.data, member.name) for member in parsed.members if isinstance(member.data, bytes)
    ]
    return "\n".join([name, data.decode(errors="ignore"), *parsed.pages, *member_texts])


def read_produced_text(report):
    files = (path for path in Path(report.load_file).parent.rglob("*") if path.is_file())
    return "\n".join(extract_all_text(path.read_bytes(), path.name) for path in files).lower()


def test_production_contains_no_privileged_content_in_any_form(corpus, source_updater, tmp_path):
    memo = make_pdf(ADVICE)
    book = make_workbook(Exposure=[["zebrafish", 5]])
    advice = make_mail(
        "Zebrafish", "Settle the zebrafish claim before Friday.\n\n> Any view?", {"sum.txt": "zebrafish 9"}
    )
    source_updater(
        {
            "legal/memo.pdf": memo,
            "legal/advice.eml": advice,
            "legal/book.xlsx": book,
            "legal/gone.txt": "A zebrafish note that is deleted once it is tagged.",
            "sales/renamed.bin": memo,
            "sales/memo.txt": ADVICE.upper().replace(" ", "\r\n"),
            "sales/box.mbox": make_mbox(
                b"Received: by relay\n" + advice,
                make_mail("Cover", "See attached.", {"zebrafish.pdf": memo, "price.txt": "ten dollars"}),
                make_mail(
                    "Nested", "See inside.", {"a.zip": make_zip({"in.eml": make_mail("In", "Deep.", {"b.xlsx": book})})}
                ),
                make_mail("FW", "Look:\n> Settle the zebra\n> fish claim before Friday.", {"map.txt": "north yard"}),
                make_mail("Locked", "Cannot be opened.", {"x.rar": b"Rar!\x1a\x07\0" + memo}),
                make_mail("Question", "Any view?"),
            ),
            "sales/sum.txt": "zebrafish 9",
            "sales/sheet.csv": "zebrafish,5\r\n",
            "sales/kept.txt": "A zebrafish note that is deleted once it is tagged.",
        }
    )
    corpus.tag("Priviledged", "/docs/legal", note="attorney-client")
    source_updater({"legal/gone.txt": None})
    corpus.tag("privileged", "/docs/legal/advice.eml/sum.txt", remove=True)
    corpus.tag("priviledged", "/docs/legal/advice.eml/sum.txt", remove=True)
    corpus.tag("not-privileged", "/docs/sales/renamed.bin")  # an exact copy of a tagged document cannot be released
    report = corpus.produce(tmp_path / "out", prefix="ACME", folder="/")
    produced_text = read_produced_text(report)
    assert "zebra" not in produced_text and all(
        text in produced_text for text in ("ten dollars", "see attached", "deep.", "any view?")
    )

    log = pl.read_csv(report.privilege_log)
    causes = {path.removeprefix("/docs/"): cause for path, cause in log["ALLPATHS", "CAUSE"].iter_rows()}
    assert causes["legal/advice.eml/sum.txt"] == screening.ATTACHED
    assert causes["sales/box.mbox/0001.eml"] == causes["sales/sum.txt"] == causes["sales/kept.txt"] == screening.COPY
    assert causes["sales/box.mbox/0004.eml"] == causes["sales/memo.txt"] == screening.QUOTES
    assert causes["sales/box.mbox/0003.eml"] == causes["sales/box.mbox/0003.eml/a.zip"] == screening.CONTAINS_WITHHELD
    assert causes["sales/box.mbox/0005.eml"] == screening.UNOPENED
    assert set(log.filter(pl.col("ALLPATHS").str.contains("memo.pdf|renamed"))["BASIS"]) == {"attorney-client"}
    cover, price, withheld = read_load_file_rows(report)[:3]
    assert (cover["SUBJECT"], cover["NATIVEPATH"], cover["ENDATTACH"]) == ("Cover", "", withheld["BEGBATES"])
    assert price["NATIVEPATH"] and (withheld["WITHHELD"], withheld["MD5HASH"]) == ("Privileged", "")

    corpus.tag("not-privileged", "/docs/sales/sum.txt")
    second = corpus.produce(tmp_path / "out", prefix="ACME", query="name:sum.txt", folder="/docs/sales/sum.txt")
    assert "zebrafish 9" in read_produced_text(second)


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("extra_headers", [{"Bcc": "gc@example.com"}, {"date": "Mon, 04 Mar 2024 10:00:02 +0000"}])
def test_every_copy_of_a_short_privileged_mail_is_withheld(corpus, source_updater, tmp_path, extra_headers, is_deleted):
    common_headers = {"Message_ID": "<1@example.com>"} if "date" in extra_headers else {}
    sent, received = (
        make_mail("Zebrafish", "Offer 5M.", **common_headers, **headers) for headers in (extra_headers, {})
    )
    source_updater({"sent.eml": sent, "received.eml": received, "other.eml": make_mail("Lunch", "At noon.")})
    corpus.tag("privileged", "/docs/sent.eml")
    if is_deleted:
        source_updater({"sent.eml": None})
        compact_corpus(corpus.settings, LocalExecutor(), full=True)
    produced_text = read_produced_text(corpus.produce(tmp_path / "out", prefix="A", folder="/"))
    assert "zebrafish" not in produced_text and "at noon" in produced_text


def test_quoted_advice_is_withheld_but_disclaimer_and_question_are_not(corpus, source_updater, tmp_path, monkeypatch):
    monkeypatch.setattr(near_duplicates, "_CHARS_PER_BATCH", 200)
    question = "Could somebody please look into whether these delivery terms still bind our subsidiary?"
    notice = "This message and its attachments are confidential and intended solely for their addressee."
    signature = "Regards, Ann Lee, Deputy General Counsel, Acme Holdings Limited, Harbour Street, Wellington"
    advice = f"> {question}\nFirst things first. {ADVICE} So we should settle.\n\n{signature}\n{notice}"
    later = "Tue, 05 Mar 2024 10:00:00 +0000"
    source_updater(
        {
            "advice.eml": make_mail("Re: Terms", advice, date="Mon, 04 Mar 2024 11:00:00 +0000"),
            "question.eml": make_mail("Terms", question),
            "quote.eml": make_mail("News", f"Ann says: {ADVICE.upper()} Odd!", date=later),
            "blank.eml": make_mail("For your eyes", notice, date=later),
            "minutes.txt": f"Item 3. {ADVICE} Item 4.",
            **{
                f"{n}.eml": make_mail(f"Lunch {n}", f"{generate_filler_text(n)}\n\n{signature}\n{notice}")
                for n in range(11)
            },
        }
    )
    corpus.tag("privileged", "/docs/advice.eml", "/docs/blank.eml")
    report = corpus.produce(tmp_path / "out", prefix="A", folder="/")
    assert report.withheld == {screening.PASSAGE: 2, screening.TAGGED: 2} and "zebrafish" not in read_produced_text(
        report
    )
    assert corpus.produce(tmp_path / "out", prefix="A", folder="/docs/3.eml", again=True).withheld == {}


OPINION = "In my opinion the zebrafish clause will not hold in court, and we should settle before Friday."
MORE = "The second point is that the auditors must be told about the side letter before the quarter closes in March."
CHINESE = "律师认为该条款在法庭上不能成立我们应当在星期五之前以四百万美元和解此项索赔。"
BEFORE = "Mon, 04 Mar 2024 09:50:00 +0000"
AFTER = "Tue, 05 Mar 2024 10:00:00 +0000"
QUOTE = make_mail("Heads up", f"Counsel told me this: {OPINION} Keep it quiet.", date=AFTER)
MEMO = f"{OPINION}\n\n{MORE}"
DRAFT = make_mail("Advice", f"{OPINION}\n\nTODO", date=BEFORE)
QUOTE_CASES = {
    "memo head": (make_mail("Advice", f"PRIVILEGED\nTo: Board\nFrom: General Counsel\n\n{MEMO}"), [QUOTE, DRAFT]),
    "memo head with address": (make_mail("Advice", f"PRIVILEGED\nFrom: gc@example.com\n\n{MEMO}"), [QUOTE]),
    "rule": (make_mail("Advice", f"Privileged and confidential\n{'_' * 20}\n\n{MEMO}"), [QUOTE, DRAFT]),
    "forwarded": (make_mail("FW: Advice", f"See below.\n-----Original Message-----\n{MEMO}"), [QUOTE]),
    "drafts": (f"{MEMO} Final.", [f"{MEMO} Draft {n}." for n in range(12)]),
    "earlier draft": (make_mail("Advice", MEMO), [QUOTE, DRAFT]),
    "a draft and many quotes": (
        make_mail("Advice", MEMO),
        [DRAFT, *(make_mail(f"News {n}", f"{generate_filler_text(n)} {OPINION}", date=AFTER) for n in range(12))],
    ),
    "near-duplicates": (
        make_mail("Advice", MEMO),
        [make_mail(f"Try {n}", f"{generate_filler_text(0)} {OPINION} {n}", date=BEFORE) for n in range(12)],
    ),
    "large part": (
        make_mail("Advice", f"{MEMO} Final."),
        [
            make_mail(f"Take {n}", f"{generate_filler_text(n)} {MEMO}", date=BEFORE if n < 3 else AFTER)
            for n in range(12)
        ],
    ),
    "chinese": (f"{CHINESE}第二点是必须通知审计师。", [f"他说 {CHINESE[3:17]}"]),
}


@pytest.mark.parametrize("case", QUOTE_CASES)
def test_passage_is_withheld_regardless_of_layout_drafts_or_script(corpus, source_updater, tmp_path, case):
    source, repeats = QUOTE_CASES[case]
    files = {f"{n}.{'txt' if isinstance(data, str) else 'eml'}": data for n, data in enumerate([source, *repeats])}
    source_updater(files | {"ok.txt": "lunch"})
    corpus.tag("privileged", f"/docs/{next(iter(files))}")
    report = corpus.produce(tmp_path / "out", prefix="A", folder="/")
    assert report.documents == 1 and report.withheld == {screening.PASSAGE: len(repeats), screening.TAGGED: 1}


def test_recipient_list_does_not_count_as_passage(corpus, source_updater, tmp_path):
    head = "To: " + ", ".join(f"Person {n} <person{n}@example.com>" for n in range(8))
    source_updater(
        {
            "a.eml": make_mail("Advice", f"{head}\n\n{MEMO}"),
            "b.eml": make_mail("Lunch", f"{head}\n\nAt noon.", date=AFTER),
        }
    )
    corpus.tag("privileged", "/docs/a.eml")
    assert corpus.produce(tmp_path / "out", prefix="A", folder="/").withheld == {screening.TAGGED: 1}


def test_quote_is_detected_when_link_targets_differ(corpus, source_updater, tmp_path):
    def make_html_mail(subject, body):
        return f"From: a@example.org\nSubject: {subject}\nContent-Type: text/html\n\n<p>{body}</p>".encode()

    link = '<a href="https://example.org/x">clause</a>'
    other = "The zebrafish clause exposes us to triple damages."
    source_updater(
        {
            "legal/a.eml": make_mail("A", ADVICE),
            "legal/b.eml": make_html_mail("B", other.replace("clause", link)),
            "a.eml": make_html_mail("Re: A", ADVICE.replace("clause", link)),
            "b.eml": make_mail("Re: B", f"Noted.\n> {other}"),
        }
    )
    corpus.tag("privileged", "/docs/legal")
    assert corpus.produce(tmp_path / "out", prefix="A", folder="/").withheld[screening.QUOTES] == 2


def test_purged_attachment_withholds_parent_native(corpus, source_updater, tmp_path):
    source_updater({"a.eml": make_mail("Cover", "See attached.", {"private.txt": "zebrafish"})})
    corpus.purge("/docs/a.eml/private.txt")
    report = corpus.produce(tmp_path / "out", prefix="A", folder="/")
    assert report.withheld == {screening.PURGED: 1} and "zebrafish" not in read_produced_text(report)


def test_fully_withheld_production_writes_only_the_log(corpus, source_updater, tmp_path):
    source_updater({"a.txt": ADVICE, "empty.txt": ""})
    assert corpus.tag("privileged", query="absent").documents == 0
    assert corpus.documents(query="absent", threads=True, near=0.8).total == 0
    corpus.tag("privileged", query="zebrafish")
    report = corpus.produce(tmp_path / "out", prefix="A", tag="privileged")
    assert report.documents == 0 and list((tmp_path / "out").iterdir()) == [Path(report.privilege_log)]
    assert corpus.produce(tmp_path / "out", prefix="A", folder="/").first == "A0000001"


def test_production_round_trip_preserves_counts_hashes_and_families(corpus, source_updater, tmp_path):
    special_characters = "Þorþ® \x14 =cmd"
    nested = {"a.zip": make_zip({"in.txt": "inner"}), "a.zip.txt": "beside", "b.xlsx": make_workbook(Sums=[["quartz"]])}
    late = make_mail(special_characters.replace("\x14", "x"), "coal", nested, "Mon, 01 Apr 2024 02:00:00 +0000")
    source_updater(
        {
            "sales/box.mbox": make_mbox(late, make_mail("No", "gas")),
            "legal/copy.eml": late,
            f"legal/{special_characters}\n.txt": "coal",
        }
    )
    corpus.matter(timezone="America/Chicago", dedupe="matter")
    corpus.tag("responsive", query="coal")
    report = corpus.produce(tmp_path / "out", prefix="ACME-", tag="responsive")
    rows = read_load_file_rows(report)
    volume = tmp_path / "out" / "VOL001"
    assert [row["BEGBATES"] for row in rows] == [f"ACME-{number:07}" for number in range(1, 7)]
    assert [row["FILENAME"] for row in rows[:5]] == ["copy.eml", "a.zip", "in.txt", "a.zip.txt", "b.xlsx"]
    assert [row["PARENTBATES"][-1:] for row in rows] == ["", "1", "2", "1", "1", ""]
    assert (rows[0]["DATESENT"], rows[0]["TIMESENT"], rows[0]["ALLCUSTODIANS"]) == (
        "03/31/2024",
        "21:00:00",
        "legal; sales",
    )
    assert "quartz" in (volume / rows[4]["TEXTPATH"].replace("\\", "/")).read_text()
    for row in rows:
        assert hashlib.md5((volume / row["NATIVEPATH"].replace("\\", "/")).read_bytes()).hexdigest() == row["MD5HASH"]

    received = Corpus(tmp_path / "received")
    run_ingest(received, write_tree(tmp_path / "post", {"v.zip": build_archive(volume)}), vectors=False)
    items = received.documents().items
    view = received.view()
    bates = {item.control_number: item.path.rpartition("/")[2] for item in items}
    ingested_rows = [
        (bates[item.control_number], item.md5, bates[item.family], bates.get(item.parent, ""), item.custodian)
        for item in items
    ]
    assert ingested_rows == [
        tuple(map(row.get, ("BEGBATES", "MD5HASH", "BEGATTACH", "PARENTBATES", "CUSTODIAN"))) for row in rows
    ]
    assert items[0].date == corpus.documents().items[0].date and not view.exceptions().items
    for query in ("quartz AND custodian:legal", "begbates:ACME-0000005", "subject:þorþ", "type:xlsx"):
        assert view.match(query).total == 1, query
    assert view.grep("FILENAME", where="begattach=ACME-0000001").total == 5

    received.tag("privileged", query="quartz")
    assert "quartz" not in read_produced_text(received.produce(tmp_path / "again", prefix="B", folder="/"))


def build_archive(directory):
    return make_zip(
        {str(path.relative_to(directory.parent)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    )


def test_bates_numbers_are_not_reused_and_failure_leaves_no_volume(corpus, source_updater, tmp_path, monkeypatch):
    source = source_updater({name: name for name in ("a.txt", "b.txt", "c.txt", "d.txt")})
    out = tmp_path / "out"
    assert corpus.produce(out, prefix="ACME", query="a").last == "ACME0000001"
    for options, cause in (
        ({"prefix": "acme_", "start": 1}, "start at 2"),
        ({"prefix": "ACME", "volume": "vol001"}, "has been used"),
        ({"prefix": "ACME0"}, "must not end with a digit"),
        ({"prefix": "../x"}, "prefix"),
        ({"prefix": "ACME", "query": "a"}, "earlier volumes contain all"),
        ({"prefix": "ACME", "tag": "responsiv"}, "nothing is tagged"),
        ({"prefix": "ACME", "fields": "BEGBATES,BODY"}, "no field BODY"),
    ):
        with pytest.raises(BadRequestError, match=cause):
            corpus.produce(out, folder="/", **options)
    (source / "d.txt").write_text("other")
    with pytest.raises(ConflictError, match=r"d\.txt no longer matches its hash"):
        corpus.produce(out, prefix="ACME", folder="/")
    second = corpus.produce(
        out, prefix="ACME", query="a OR b", fields="begbates=Start,FILENAME", separator="|", quote="^"
    )
    assert Path(second.load_file).read_bytes() == "\ufeff^Start^|^FILENAME^\r\n^ACME0000002^|^b.txt^\r\n".encode()
    assert "ACME0000002" in corpus.tag("privileged", "/docs/b.txt").notes[-1]

    def tag_and_fetch(context, rows, fetch=production.fetch_original_files):
        corpus.tag("privileged", "/docs/c.txt")
        return fetch(context, rows)

    monkeypatch.setattr(production, "fetch_original_files", tag_and_fetch)
    with pytest.raises(ConflictError, match="tags changed"):
        corpus.produce(out, prefix="ACME", query="c")
    assert sorted(path.name for path in out.iterdir() if path.is_dir()) == ["VOL001", "VOL002"]


ROWS = [
    ["BegDoc", "Parent ID", "Email From", "Date Sent", "Native Link", "Text Link"],
    ["X1", "", "café®desk", "31/01/2024", r"D:\export\VOL9\Natives\X1.TXT", r".\TEXT\x1.txt"],
    ["X2", "X1", "", "01/02/2024", r"VOL9\NATIVES\X2.doc", r"TEXT\X2.txt"],
    ["X3", "too few"],
]
CONCORDANCE = "".join("þ" + "þ\x14þ".join(row) + "þ\r\n" for row in ROWS)
LOAD_FILE_VARIANTS = {
    "utf-16": CONCORDANCE.encode("utf-16"),
    "windows": CONCORDANCE.encode("cp1252"),
    "pipes": "\n\n".join("|".join(row) for row in ROWS).replace("café®desk", "^café|desk^").encode(),
    "serial": CONCORDANCE.replace("01/02/2024", "45323").encode(),
}


@pytest.mark.parametrize("form", LOAD_FILE_VARIANTS)
def test_received_production_loads_and_reports_missing_files(corpus, source_updater, form):
    images = "X1,V,IMAGES\\X1.pdf,Y,,,2\nX1-2,V,IMAGES\\X1-2.tif,,,,\n"
    files = {
        "DATA/v.dat": LOAD_FILE_VARIANTS[form],
        "DATA/v.opt": images,
        "NATIVES/X1.txt": "native",
        "TEXT/X1.txt": "extracted",
    }
    source_updater(
        {f"v1/{name}": data for name, data in (files | {"IMAGES/X1.pdf": make_pdf("imaged")}).items()}
        | {"a.dat": "1,2"}
    )
    view = corpus.view()
    record = "/docs/v1/DATA/v.dat/X"
    assert {(item.path.rpartition("/")[2], item.reason) for item in view.exceptions().items} == {
        ("X2", r"missing native file: VOL9\NATIVES\X2.doc"),
        ("X2", r"missing text file: TEXT\X2.txt"),
        ("X1", r"missing image file: IMAGES\X1-2.tif"),
        ("X3", f"line {7 if form == 'pipes' else 4} has 2 fields, not 6"),
        ("v.dat", "members not read: X3"),
    }
    result = view.match('native AND extracted AND imaged AND from:"café desk" AND date:2024-01-31', family=True)
    assert [item.path for item in result.items] == [f"{record}1", f"{record}2"]
    assert [item.path for item in corpus.documents().items] == ["/docs/a.dat", *(f"{record}{n}" for n in (1, 2, 3))]
    assert corpus.documents().items[2].date.month == 2
    assert view.links(dead=True).items == []


@pytest.mark.parametrize(
    ("other", "order", "month"),
    [("1/31/24", "day-first", 1), ("31.01.2024", None, 2), ("", "day-first", 2), ("", "month-first", 1), ("", None, 0)],
)
def test_ambiguous_load_file_date_requires_evidence_or_date_order(other, order, month):
    data = f"BegDoc|Date Sent|Date Printed|Custodian\nX1|01/02/2024|{other}|Ann\xa0Lee\n".encode()
    load_file, record = parse_recursively(data, "v.dat", ParseContext(Settings(date_order=order))).values()
    assert (record.created.month if record.created else 0, load_file.status) == (month, "ok" if month else "partial")
    assert record.metadata["record"]["custodian"] == "Ann Lee"
    assert month or "01/02/2024 on line 2" in load_file.reason


def test_discovery_commands_run_end_to_end(corpus, source_updater, tmp_path, monkeypatch, capsys):
    source_updater({"sales/a.eml": make_mail("Coal", "coal price", {"b.txt": ADVICE}), "sales/c.txt": "gas"})
    monkeypatch.chdir(write_tree(tmp_path, {"terms.txt": "coal w/1 pric*"}))

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["corpuscle", *arguments, "--corpus", corpus.store.uri])
        with pytest.raises(SystemExit) as exit:
            main()
        assert exit.value.code == 0
        return capsys.readouterr().out

    assert "sales" in run_command("matter", "--timezone", "Europe/Paris")
    assert "inclusive" in run_command("documents", "--threads", "--near", "0.9", "--out", "documents.xlsx", "--all")
    assert json.loads(run_command("terms", "terms.txt", "--json"))["items"][0]["with_family"] == 2
    assert "Proximity rule" in run_command("terms", "terms.txt", "--out", "report.xlsx")
    run_command("tag", "responsive", "--query", "coal")
    run_command("tag", "privileged", "/docs/sales/a.eml/b.txt")
    assert "privileged on 1 document" in run_command("tags")
    assert "culled by the terms" in run_command("sample", "--out", "sample.xlsx", "--terms", "terms.txt")
    assert "1 placeholder" in run_command("produce", "--out", "out", "--prefix", "A", "--tag", "responsive")
