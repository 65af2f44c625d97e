import bz2
import gzip
import io
import json
import lzma
import tarfile

import py7zr
import pytest
import pyzipper

from corpuscle.parsing import context
from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.registry import extract_members
from tests.support.files import make_zip, parse_recursively

FILES = {"a/é.txt": b"first", "none.txt": b"", "b.txt": b"second"}


def build_tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, data in files.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def build_7z(files, password=None, **options):
    with py7zr.SevenZipFile(buffer := io.BytesIO(), "w", password=password, **options) as archive:
        for name, data in files.items():
            archive.writestr(data, name)
    return buffer.getvalue()


def build_aes_zip(files, password):
    with pyzipper.AESZipFile(buffer := io.BytesIO(), "w", encryption=pyzipper.WZ_AES) as archive:
        archive.setpassword(password.encode())
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def parse_member_texts(data, name="x", context=None):
    return {
        path.removeprefix(f"{name}/"): "".join(parsed.pages).encode()
        for path, parsed in parse_recursively(data, name, context).items()
        if path != name
    }


def parse_statuses(data):
    return {path: part.status for path, part in parse_recursively(data, "x").items()}


@pytest.mark.parametrize(
    "build_archive",
    [make_zip, build_tar, build_7z, *(lambda f, m=m: m.compress(build_tar(f)) for m in (gzip, bz2, lzma))],
)
def test_all_members_are_extracted(build_archive):
    assert parse_member_texts(build_archive(FILES)) == FILES


def test_compressed_member_name_does_not_expose_container_name():
    data = gzip.compress(b"a;b\n1;2")
    assert parse_member_texts(data, "falcon.csv.gz") == {"content.csv": b"| a | b |\n| --- | --- |\n| 1 | 2 |"}
    assert extract_members(data, "/copy.gz", ["/copy.gz/content.csv"]) == {"/copy.gz/content.csv": b"a;b\n1;2"}
    with gzip.GzipFile("rows.txt", "wb", fileobj=(buffer := io.BytesIO())) as stream:
        stream.write(b"words")
    assert parse_member_texts(buffer.getvalue(), "falcon.csv.gz") == {"rows.txt": b"words"}


@pytest.mark.parametrize("build_archive", [build_aes_zip, build_7z, lambda *a: build_7z(*a, header_encryption=True)])
def test_password_list_decrypts_archive(build_archive):
    data = build_archive(FILES, "sésame")
    assert parse_statuses(data)["x"] == "encrypted"
    assert parse_member_texts(data, context=ParseContext(passwords=["wrong", "sésame"])) == FILES


def test_corrupt_member_is_reported_and_others_are_parsed():
    data = bytearray(make_zip({"a.txt": "first", "b.txt": "second" * 9, "c.txt": "third"}))
    data[data.index(b"b.txt") + 7] ^= 0xFF
    assert parse_statuses(bytes(data)) == {"x": "partial", "x/a.txt": "ok", "x/b.txt": "corrupt", "x/c.txt": "ok"}
    assert "b.txt" in parse_recursively(bytes(data), "x")["x"].reason


@pytest.mark.parametrize("tail", [b"damage" * 200, None])
def test_truncated_tar_is_partial_and_retains_earlier_members(tail):
    data = build_tar({"a.txt": b"first", "b.txt": b"x" * 5000})
    assert parse_statuses(data[:1024] + tail if tail else data[:3000]) == {"x": "partial", "x/a.txt": "ok"}


def test_member_over_expansion_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(context, "_ALWAYS_ALLOWED_BYTES", 1000)
    files = {"a.txt": b"first", "bomb.txt": bytes(5_000_000)}
    assert parse_statuses(make_zip(files)) == {"x": "partial", "x/a.txt": "ok", "x/bomb.txt": "too_large"}
    assert parse_statuses(gzip.compress(build_tar(files)))["x/bomb.txt"] == "too_large"
    for data in (gzip.compress(files["bomb.txt"]), build_7z(files)):
        assert parse_statuses(data) == {"x": "too_large"}


def test_slack_export_is_grouped_by_channel_and_thread():
    start = {"user": "U1", "ts": "1704103200.000100", "thread_ts": "1704103200.000100", "text": "AT&amp;T, <@U2>?"}
    export = {
        "deal/2024-01-01.json": [start, {"user": "U2", "ts": "1704103300.0", "text": "<https://example.org|Lunch>"}],
        "deal/2024-01-02.json": [{"user": "U2", "ts": "1704189600.0", "thread_ts": start["ts"], "text": "Signed"}],
        "deal/2024-01-03.json": "not a list",
        "users.json": [{"id": "U1", "name": "ann"}, {"id": "U2", "profile": {"real_name": "Bo"}}],
    }
    member_texts = parse_member_texts(make_zip({name: json.dumps(content) for name, content in export.items()}))
    thread = member_texts.pop("deal/2024-01-01 100000.000100 thread.md")
    assert thread.endswith(b"ann (2024-01-01 10:00 UTC): AT&T, @Bo?\n\nBo (2024-01-02 10:00 UTC): Signed\n")
    assert b"[Lunch](https://example.org)" in member_texts.pop("deal/2024-01-01.md")
    assert sorted(member_texts) == ["deal/2024-01-03.json", "users.json"]


def test_notion_export_has_nested_pages_and_database_tables(view_of):
    one, two, three = (digit * 32 for digit in "123")
    export = {
        f"Plan {one}/Tasks/Sign {three}.md": f"# Sign\n[Up](../../Plan%20{one}.md)",
        f"Plan {one}/Tasks {two}_all.csv": "Name,Days\nSign,3\nPay,4\n",
        f"Plan {one}/Tasks {two}.csv": "Name,Days\nSign,3\n",
        f"Plan {one}.md": f"# Plan\n[Sign](Plan%20{one}/Tasks/Sign%20{three}.md)",
    }
    view = view_of({"n.zip": make_zip(export)})
    plan = "/docs/n.zip/Plan.md"
    assert {row["path"]: row["parent"] for row in view.sql("select * from files", folder=plan).items} == {
        plan: "/docs/n.zip",
        f"{plan}/Tasks.csv": plan,
        f"{plan}/Tasks (view).csv": plan,
        f"{plan}/Tasks.csv/Sign.md": f"{plan}/Tasks.csv",
    }
    assert view.sql(f"select sum(Days)::int as days from '{plan}/Tasks.csv'").items == [{"days": 7}]
    assert "(Plan.md/Tasks.csv/Sign.md)" in view.read(plan).markdown
    assert "(../../Plan.md)" in view.read(f"{plan}/Tasks.csv/Sign.md").markdown
