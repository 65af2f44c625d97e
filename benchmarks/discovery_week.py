"""Runs the discovery workflow on the two Enron sets, re-ingests the production, and ingests the sample load files.

Topic labels replace the reviewer and the sample coder, so the true recall is known.
"""

import argparse
import csv
import hashlib
import json
import tarfile
import tempfile
import time
from collections import Counter
from pathlib import Path

import polars as pl

from corpuscle import Corpus

TERMS = [
    "price w/5 cap*",
    "FERC OR CPUC",
    "regulat*",
    '"master netting"',
    "(ISDA OR swap*) w/10 (schedule OR agreement~)",
]
PRIVILEGE_QUERY = "attorney w/3 client w/5 privileg*"


def run_step(name, call, *arguments, **options):
    started = time.perf_counter()
    result = call(*arguments, **options)
    print(f"\n== {name}: {time.perf_counter() - started:.2f} s", flush=True)
    return result


def run_review(corpora, work_directory):
    """Run every step from ingest to production, and return the path of the load file."""
    for name in ("enron-mailbox", "enron-topics"):
        with tarfile.open(corpora / name / "docs.tar.gz") as archive:
            archive.extractall(work_directory / "mail", filter="data")
    corpus = Corpus(work_directory / "matter")
    print(run_step("ingest", corpus.ingest, work_directory / "mail" / "docs", vectors=False).statuses)
    families = corpora / "enron-mailbox" / "manifest.jsonl"
    print(
        run_step("matter", corpus.matter, timezone="America/Chicago", families=families, dedupe="matter").render()[:330]
    )
    items = run_step("documents", corpus.documents, threads=True, near=0.8, out=work_directory / "documents.xlsx").items
    threads = Counter(item.thread for item in items if item.thread)
    print(
        f"{len(items):,} after duplicates; {threads.total():,} mails in {len(threads):,} threads, "
        f"{sum(bool(item.inclusive) for item in items):,} inclusive; "
        f"{sum(bool(item.near_group) for item in items):,} near"
    )
    (work_directory / "terms.txt").write_text("\n".join(TERMS))
    print(run_step("terms", corpus.terms, work_directory / "terms.txt", out=work_directory / "terms.xlsx").render())
    print(run_step("tag", corpus.tag, "responsive", query=" OR ".join(f"({term})" for term in TERMS)).render())
    print(corpus.tag("privileged", query=PRIVILEGE_QUERY, note="attorney-client").render())

    topic = json.loads((corpora / "enron-topics" / "questions.jsonl").read_text().split("\n")[0])
    relevant = [f"/{entry['path']}" for entry in topic["relevant"]]
    run_step("sample", corpus.sample, out=work_directory / "sample.csv", terms=work_directory / "terms.txt", seed=1)
    sheet = pl.read_csv(work_directory / "sample.csv")
    sheet.with_columns(responsive=pl.col("path").is_in(relevant)).write_csv(work_directory / "sample.csv")
    print(corpus.sample(coded=work_directory / "sample.csv").render())
    is_tagged = ["responsive" in item.tags for item in corpus.documents().items if item.path in relevant]
    print(f"true recall: {sum(is_tagged) / len(is_tagged):.1%}")
    production = run_step("produce", corpus.produce, work_directory / "out", prefix="ENR", tag="responsive")
    print(production.render())
    return Path(production.load_file)


def reingest_production(load_file, work_directory):
    """Ingest the production and assert that it matches `load_file`."""
    with load_file.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\x14", quotechar="þ"))
    received = Corpus(work_directory / "received")
    run_step("ingest back", received.ingest, load_file.parent, vectors=False)
    items = received.documents().items
    bates = {item.control_number: item.path.rpartition("/")[2] for item in items}
    expected = [(row["BEGBATES"], row["MD5HASH"] if row["NATIVEPATH"] else None, row["BEGATTACH"]) for row in rows]
    assert expected == [(bates[item.control_number], item.md5, bates[item.family]) for item in items]
    for row in (row for row in rows if row["NATIVEPATH"]):
        native = load_file.parent / row["NATIVEPATH"].replace("\\", "/")
        assert hashlib.md5(native.read_bytes()).hexdigest() == row["MD5HASH"]
    assert received.view().match(PRIVILEGE_QUERY).total == 0
    print(f"{len(items):,} documents in {len({item.family for item in items}):,} families; counts and hashes equal")


def ingest_sample_load_files(corpora, work_directory):
    corpus = Corpus(work_directory / "samples")
    run_step("sample load files", corpus.ingest, corpora / "loadfiles" / "docs", vectors=False)
    print(dict(Counter(item.path.split("/")[2] for item in corpus.documents().items)))
    print(dict(Counter(item.reason[:19] for item in corpus.view().exceptions(all=True).items)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="the directory of public corpora")
    parser.add_argument("--keep", type=Path, help="a new working directory that is not deleted afterwards")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = arguments.keep or Path(temporary_directory)
        reingest_production(run_review(arguments.corpora, work_directory), work_directory)
        ingest_sample_load_files(arguments.corpora, work_directory)


if __name__ == "__main__":
    main()
