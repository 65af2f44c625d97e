"""Writes a small corpus of the current storage format to tests/fixtures, with its source and its answers.

    python -m scripts.write_format_fixture

Run it once for each new format. A fixture represents the corpora that users already have, so it is never rewritten.
"""

import contextlib
import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest.mock import patch

from corpuscle import Corpus
from corpuscle.access import audit_log
from corpuscle.corpus.view import TOOLS
from corpuscle.schemas.snapshot import FORMAT_VERSION
from corpuscle.storage import s3
from tests.support import chat
from tests.support.files import make_mail, make_pdf, make_zip, write_tree
from tests.support.frozen import BUCKET, FIXTURES, replay_call
from tests.support.inline import run_ingest
from tests.support.s3 import run_s3_server, upload_tree

LEASE_PATH = "/docs/deal/lease.md"
NOTE_PATH = "/home/dana/plan.md"
PAY_PATH = "/docs/hr/pay.txt"
RENT_QUOTE = "The rent is $46,000 a year"
INITIAL_FILES = {
    "deal/README.md": "# The harbour deal\n\nStart with the [lease](lease.md).",
    "deal/lease.md": "# Lease\n\n## Rent\n\nThe rent is $45,000 a year.\n\n## Repairs\n\nSee the [survey](survey.pdf).",
    "deal/survey.pdf": make_pdf("The roof of the warehouse leaks.", "The quay wall is sound."),
    "deal/costs.csv": "item,cost\nroof,1200\ngate,300\n",
    "deal/draft.txt": "Two tugs will tow the barge at dawn.",
    "deal/broken.pdf": b"%PDF-1.7\nnothing follows",
    "mail/box.zip": make_zip(
        {"offer.eml": make_mail("We accept the offer.", {"terms.txt": b"Payment is due in May."})}
    ),
    "hr/pay.txt": "Wages rise by two percent in the spring.",
    "hr/medical.txt": "This note is purged before the corpus is frozen.",
    "東京/café.txt": "Crème brûlée für alle. 東京の倉庫。",
}
UPDATED_FILES = {"deal/lease.md": INITIAL_FILES["deal/lease.md"].replace("45,000", "46,000")}

# Only fields that reflect stored data are recorded. Later versions may change wording and ranking.
RECORDED_FIELDS = {
    *("items", "total", "path", "previous", "change", "status", "statuses", "markdown", "matches", "line", "page"),
    *("text", "target", "snapshot", "operation", "name", "admin", "groups", "members", "tokens", "id", "to", "role"),
    *("tag", "tags", "by", "user", "action", "paths", "version", "stands", "quote", "reason", "description", "n"),
    *("content_id", "file_id", "parent", "timezone", "documents", "added", "size", "title", "folder", "with"),
}


def write_corpus() -> tuple[Corpus, str]:
    """Build the fixture corpus, and return it with the id of its saved answer."""
    corpus = Corpus("corpus", ocr="off")
    source = f"s3://{BUCKET}/docs"
    s3.get_client().create_bucket(Bucket=BUCKET)
    docs = write_tree(Path("docs"), INITIAL_FILES)
    upload_tree(docs, source)
    with patch("corpuscle.index.vectors.MIN_IVF_VECTORS", 0):  # forces an IVF index, as in a large segment
        run_ingest(corpus, source)
        corpus.purge("/docs/hr/medical.txt")
    (docs / "hr/medical.txt").unlink()
    (docs / "deal/draft.txt").rename(docs / "deal/towage.txt")
    s3.get_client().delete_object(Bucket=BUCKET, Key="docs/deal/draft.txt")
    upload_tree(write_tree(docs, UPDATED_FILES), source)
    run_ingest(corpus, source)
    corpus.hold("/docs/hr", "Matter 7")

    for name in ("dana", "eli"):
        corpus.add_user(name)  # only the token's hash is stored; the token is discarded
    corpus.add_to_group("buyers", ["dana"])
    corpus.share("/docs/deal", "buyers")
    corpus.share("/docs/hr", "eli")
    corpus.write(NOTE_PATH, "# Plan\n\nAsk about the roof.", user="dana")
    corpus.edit(NOTE_PATH, "the roof", "the roof and the gate", user="dana")
    corpus.describe("/home/dana", "Notes on the deal", user="dana")

    corpus.matter(timezone="Europe/London")
    corpus.tag("hot", LEASE_PATH, "/docs/mail/box.zip", note="for the first meeting")
    corpus.produce("volume", prefix="ACME", folder="/docs/hr")
    model = chat.ScriptedModel(
        chat.make_action_reply(chat.make_read_call(LEASE_PATH)), chat.make_answer_reply("$46,000", RENT_QUOTE)
    )
    saved = corpus.view("dana").ask("What is the rent?", model=model)
    assert saved.id and saved.status == "answered"
    audit_log.flush_events()
    return corpus, saved.id


def list_calls(answer_id: str) -> list[dict[str, object]]:
    """List the calls whose results are recorded."""
    files = "select path, status, parent, file_id, content_id, size from files order by path"
    return [
        {"call": "audit", "by": "dana"},  # first, because users' calls append to the audit log
        {"call": "ls", "path": "/docs/deal"},
        {"call": "tree"},
        {"call": "glob", "pattern": "**", "user": "dana"},
        {"call": "glob", "pattern": "**", "user": "eli"},
        {"call": "find", "name": "survey", "limit": 1},
        {"call": "locate", "path": "/docs/mail/box.zip/offer.eml/terms.txt"},
        {"call": "grep", "pattern": r"rent is \$\d+|倉庫|quay"},
        {"call": "grep", "pattern": "purged|rent is", "snapshot": 1},
        {"call": "match", "query": "roof w/4 leaks"},
        {"call": "search", "query": "payment", "mode": "keyword", "top": 1},
        {"call": "search", "query": "boats pulling a vessel in the morning", "mode": "semantic", "top": 1},
        {"call": "preview", "path": "/docs/deal/survey.pdf"},
        {"call": "read", "path": "/docs/deal/survey.pdf", "pages": "2:2"},
        {"call": "read", "path": "/docs/東京/café.txt"},
        {"call": "read", "path": LEASE_PATH, "snapshot": 2},
        {"call": "links", "path": LEASE_PATH},
        {"call": "links", "path": LEASE_PATH, "back": True},
        {"call": "sql", "query": files},
        {"call": "sql", "query": "select path, markdown from documents order by path"},
        {"call": "sql", "query": "select path, count(*) as n from chunks group by path order by path"},
        {"call": "exceptions"},
        {"call": "status"},
        {"call": "recheck", "answer": answer_id, "user": "dana"},
        {"call": "snapshots"},
        {"call": "diff", "first": 2},
        {"call": "runs"},
        {"call": "holds"},
        {"call": "download", "path": PAY_PATH},
        {"call": "users"},
        {"call": "groups"},
        {"call": "shares", "folder": "/docs/deal"},
        {"call": "history", "path": NOTE_PATH, "user": "dana"},
        {"call": "details", "path": "/home/dana", "user": "dana"},
        {"call": "matter"},
        {"call": "tags", "path": LEASE_PATH},
        {"call": "tags", "path": "/docs/mail"},
        {"call": "tags", "path": "/docs/hr"},
        {"call": "tags", "history": True},
    ]


def select_recorded_fields(value: object) -> object:
    if isinstance(value, dict):
        return {
            key: item if key == "statuses" else select_recorded_fields(item)
            for key, item in value.items()
            if key in RECORDED_FIELDS
        }
    return list(map(select_recorded_fields, value)) if isinstance(value, list) else value


def main() -> None:
    if (target := FIXTURES / f"format-{FORMAT_VERSION}.zip").exists():
        sys.exit(f"{target} already exists; increment FORMAT_VERSION to write a new fixture")
    with (
        tempfile.TemporaryDirectory() as work_directory,
        contextlib.chdir(work_directory),
        run_s3_server("s3") as environment,
    ):
        os.environ.update(environment)
        corpus, answer_id = write_corpus()
        paths = (path for top in ("corpus", "docs") for path in Path(top).rglob("*"))
        archive_members = {path: path.read_bytes() for path in paths if path.is_file()}
        assert not any(work_directory.encode() in data for data in archive_members.values())
        assert TOOLS.keys() <= {call["call"] for call in list_calls(answer_id)}
        record = [
            {"ask": call, "answer": select_recorded_fields(replay_call(corpus, **call))}
            for call in list_calls(answer_id)
        ]
        audit_log.flush_events()
    with zipfile.ZipFile(target, "w") as archive:  # zipped, so git cannot change checksummed line endings
        for path, data in sorted(archive_members.items()):
            archive.writestr(zipfile.ZipInfo(path.as_posix()), data, zipfile.ZIP_DEFLATED, 9)
    lines = ",\n".join(json.dumps(entry, ensure_ascii=False) for entry in record)
    target.with_suffix(".json").write_text(f"[\n{lines}\n]\n", "utf-8")


if __name__ == "__main__":
    main()
