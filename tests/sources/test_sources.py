import gzip
import hashlib
import io
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from urllib.parse import quote_plus, unquote

import polars as pl
import pytest
from botocore.awsrequest import AWSResponse
from urllib3 import HTTPResponse

from corpuscle.schemas.errors import BadRequestError, UnavailableError
from corpuscle.sources.base import escape_name
from corpuscle.sources.registry import open_source
from corpuscle.storage import s3
from corpuscle.storage.locations import open_store
from tests.support.corpora import inject_concurrent_writer, read_texts
from tests.support.inline import run_ingest
from tests.support.s3 import HAS_MINIO, KEY, SECRET, run_s3_server


def put_objects(bucket, objects, profile=""):
    def put_object(key):
        s3.get_client(profile).put_object(Bucket=bucket.removeprefix("s3://"), Key=key, Body=objects[key])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(put_object, objects))


@contextmanager
def mock_responses(operation, get_response):
    """Mock the response to `operation` whenever `get_response(url)` returns a status and a body."""

    def send_response(request, **_):
        if response := get_response(request.url):
            status, body = response
            body = body if status == 200 else f"<Error><Code>{body}</Code></Error>"
            return AWSResponse(request.url, status, {}, HTTPResponse(io.BytesIO(body.encode()), preload_content=False))
        return None

    s3.get_client().meta.events.register(f"before-send.s3.{operation}", send_response)
    try:
        yield
    finally:
        s3.get_client().meta.events.unregister(f"before-send.s3.{operation}", send_response)


def build_listing_response(*entries):
    contents = "".join(
        f"<Contents><Key>{quote_plus(key)}</Key><ETag>1</ETag><Size>1</Size>"
        f"<LastModified>2026-01-01T00:00:00.000Z</LastModified>{extra_xml}</Contents>"
        for key, extra_xml in entries
    )
    return 200, f"<R><EncodingType>url</EncodingType><IsTruncated>false</IsTruncated>{contents}</R>"


def test_escape_name_is_injective_and_returns_valid_paths():
    names = {"".join(parts) for parts in product(["", "\\", "/", ".", "xe9", "x5c", "\udce9", "\n"], repeat=5)}
    paths = {escape_name(name) for name in names}
    assert len(paths) == len(names)
    assert not {part for path in paths for part in path.split("/")} & {"", ".", ".."}


def test_keys_with_special_characters_are_read(corpus, bucket):
    keys = ["line\nbreak.txt", "a b+c%20.txt", "東京.txt", "Case.txt", "case.txt", "back\\xe9.txt"]
    put_objects(
        bucket,
        {"docs/folder/": "", "docs-old/x.txt": "no", **{f"docs/{key}": f"text {n}" for n, key in enumerate(keys)}},
    )
    run_ingest(corpus, f"{bucket}/docs", vectors=False)
    assert read_texts(corpus) == {f"/docs/{escape_name(key)}": f"text {n}" for n, key in enumerate(keys)}


def test_keys_that_minio_rejects_are_read(corpus, bucket):
    keys = ["a.txt", "a.txt/b.txt", "a//b.txt", "../up.txt", "\\../up.txt"]
    with (
        mock_responses("ListObjectsV2", lambda url: build_listing_response(*((f"docs/{key}", "") for key in keys))),
        mock_responses("GetObject", lambda url: (200, unquote(url).partition("/docs/")[2])),
    ):
        run_ingest(corpus, f"{bucket}/docs", vectors=False)
    assert read_texts(corpus) == {f"/docs/{escape_name(key)}": key for key in keys}


def test_parallel_listing_returns_every_key(bucket, monkeypatch):
    monkeypatch.setattr("corpuscle.sources.s3_listing.PAGE_KEYS", 20)
    rng, prefixes = random.Random(0), ["", "a/", "a/b/", "a-b/", "Z/y/x/", "é/"]
    keys = {f"{rng.choice(prefixes)}{rng.getrandbits(20):x}" for _ in range(150)} | {"b", "a/0", "a/z"}
    keys |= {f"flat/doc-{n:04}" for n in range(0, 900, 3)}
    put_objects(bucket, {f"docs/{key}": "x" for key in keys})
    urls, source = [], open_source(f"{bucket}/docs", "/")
    with mock_responses("ListObjectsV2", urls.append):
        assert source.list_files([]).files["path"].to_list() == sorted(f"/{key}" for key in keys)
    assert sum("start-after" in url for url in urls) > 3
    with (
        mock_responses("ListObjectsV2", lambda url: "start-after" in url and (403, "AccessDenied")),
        pytest.raises(UnavailableError),
    ):
        source.list_files([])


def test_archived_object_is_not_retried_until_restored(corpus, bucket):
    put_objects(bucket, {"docs/old.txt": "thawed"})
    archived = "<StorageClass>GLACIER</StorageClass>"
    restored = archived + "<RestoreStatus><RestoreExpiryDate>2099-01-01T00:00:00Z</RestoreExpiryDate></RestoreStatus>"
    for state, response, status, fetch_count in [
        (archived, (403, "InvalidObjectState"), "archived", 1),
        (archived, (403, "InvalidObjectState"), "archived", 0),
        (restored, (200, "thawed"), "ok", 1),
    ]:
        requested_urls = []
        with (
            mock_responses("ListObjectsV2", lambda url, state=state: build_listing_response(("docs/old.txt", state))),
            mock_responses(
                "GetObject",
                lambda url, requested_urls=requested_urls, response=response: requested_urls.append(url) or response,
            ),
        ):
            assert (run_ingest(corpus, f"{bucket}/docs", vectors=False).statuses, len(requested_urls)) == (
                {status: 1},
                fetch_count,
            )


def test_throttled_request_is_retried_with_backoff(corpus, bucket, monkeypatch):
    put_objects(bucket, {"docs/a.txt": "text"})
    delays, throttled_responses = [], iter([(503, "SlowDown"), (400, "KMS.ThrottlingException")] * 4)
    monkeypatch.setattr("botocore.endpoint.time.sleep", delays.append)
    with mock_responses("GetObject", lambda url: next(throttled_responses, None)):
        assert run_ingest(corpus, f"{bucket}/docs", vectors=False).statuses == {"ok": 1}
    assert max(delays) > 5


def test_listing_continues_after_empty_truncated_page(bucket):
    empty = "<R><IsTruncated>true</IsTruncated><NextContinuationToken>on</NextContinuationToken></R>"
    pages = iter([*[(200, empty)] * 7, build_listing_response(("docs/a.txt", ""))])
    with mock_responses("ListObjectsV2", lambda url: next(pages)):
        assert open_source(f"{bucket}/docs", "/").list_files([]).files["path"].to_list() == ["/a.txt"]


@pytest.mark.parametrize("code", ["KMS.DisabledException", "InvalidRequest"])
def test_unavailable_encryption_key_fails_only_its_object(corpus, bucket, code):
    put_objects(bucket, {"docs/a.txt": "text", "docs/locked.txt": "locked"})
    with mock_responses("GetObject", lambda url: "locked" in url and (400, code)):
        assert run_ingest(corpus, f"{bucket}/docs", vectors=False).statuses == {"ok": 1, "failed": 1}


@pytest.mark.skipif(not HAS_MINIO, reason="moto accepts any access key")
def test_renewed_credentials_file_is_reloaded(bucket, tmp_path, monkeypatch):
    def save_credentials(key):
        (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    save_credentials("expired-key")
    s3.get_client()
    save_credentials(KEY)
    assert open_store(bucket).create_object("a/b", b"c")


def test_large_object_uses_multipart_upload(bucket, monkeypatch):
    monkeypatch.setattr("corpuscle.storage.s3_store._MAX_PUT_BYTES", 100)
    store, data = open_store(bucket), random.Random(0).randbytes(9 * 1024**2)
    with mock_responses("PutObject", lambda url: (400, "EntityTooLarge")):
        assert [store.create_object("originals/a", data), store.create_object("originals/a", data)] == [True, False]
    assert store.get_object("originals/a") == data


def test_partial_delete_failure_is_retried_only_if_transient(bucket):
    def mock_delete_failure(code):
        responses = iter([(200, f"<R><Error><Key>a/b</Key><Code>{code}</Code></Error></R>")])
        return mock_responses("DeleteObjects", lambda url: next(responses, None))

    store = open_store(bucket)
    store.create_object("a/b", b"c")
    with mock_delete_failure("AccessDenied"), pytest.raises(UnavailableError, match=r"a/b \(AccessDenied"):
        store.delete_objects(["a/b"])
    with mock_delete_failure("InternalError"):
        store.delete_objects(["a/b"])
    assert store.list_objects("a/") == []


def test_object_changed_after_listing_is_read_in_next_run(corpus, bucket):
    for text in ("first", "second"):
        put_objects(bucket, {"docs/a.txt": text})
        if text == "first":
            run_ingest(corpus, f"{bucket}/docs", vectors=False)
    with inject_concurrent_writer(lambda: put_objects(bucket, {"docs/a.txt": "third"}), at="/open"):
        assert (run_ingest(corpus, None, vectors=False).stale, read_texts(corpus)) == (1, {"/docs/a.txt": "first"})
    assert (run_ingest(corpus, None, vectors=False).stale, read_texts(corpus)) == (0, {"/docs/a.txt": "third"})


def write_inventory(bucket, day, objects, format, created):
    name = bucket.removeprefix("s3://")
    rows = [(key, "true", "false", len(text), hashlib.md5(text.encode()).hexdigest()) for key, text in objects.items()]
    rows += [("docs/deleted.txt", "true", "true", None, None), ("docs/deleted.txt", "false", "false", 1, "old")]
    table = pl.DataFrame(rows, ["key", "is_latest", "is_delete_marker", "size", "e_tag"], orient="row")
    table = table.with_columns(last_modified_date=pl.datetime(2026, 1, 1, time_unit="ms"))
    if format == "CSV":
        table = table.with_columns(key=pl.Series(map(quote_plus, table["key"])))
        data = gzip.compress(table.write_csv(include_header=False, datetime_format="%FT%T%.3fZ").encode())
    elif format == "ORC":
        from pyarrow import orc

        orc.write_table(table.to_arrow(), buffer := io.BytesIO())
        data = buffer.getvalue()
    else:
        table.write_parquet(buffer := io.BytesIO())
        data = buffer.getvalue()
    manifest = {
        "sourceBucket": name,
        "creationTimestamp": str(int(created * 1000)),
        "fileFormat": format,
        "fileSchema": "Key, IsLatest, IsDeleteMarker, Size, ETag, LastModifiedDate",
        "files": [{"key": f"lists/data/{day}", "MD5checksum": hashlib.md5(data).hexdigest()}],
    }
    report_prefix = f"lists/2026-01-0{day}T01-00Z"
    put_objects(bucket, {f"lists/data/{day}": data, f"{report_prefix}/manifest.json": json.dumps(manifest)})
    put_objects(
        bucket, {f"{report_prefix}/manifest.checksum": "x", "lists/2026-01-09T01-00Z/manifest.json": "incomplete"}
    )


@pytest.mark.parametrize("format", ["CSV", "Parquet", "ORC"])
def test_inventory_replaces_listing_and_preserves_newer_files(corpus, bucket, format):
    objects = {"docs/a b+é.txt": "one", "docs/b.txt": "two", "other/c.txt": "no"}
    put_objects(bucket, {**objects, "docs/newer.txt": "newer"})
    write_inventory(bucket, 1, objects, format, time.time() - 60)
    assert run_ingest(corpus, f"{bucket}/docs", inventory=f"{bucket}/lists", vectors=False).statuses == {"ok": 2}
    live = run_ingest(corpus, f"{bucket}/docs", inventory="", vectors=False)
    assert (live.added, live.unchanged) == (1, 2)
    assert run_ingest(corpus, f"{bucket}/docs", inventory=f"{bucket}/lists", vectors=False).unchanged == 3
    write_inventory(bucket, 2, objects, format, time.time() + 60)
    assert run_ingest(corpus, None, vectors=False).removed == 1
    put_objects(bucket, {"lists/data/2": "cut"})
    with pytest.raises(UnavailableError, match="damaged"):
        run_ingest(corpus, None, vectors=False)
    write_inventory(bucket, 3, objects, format, 0)
    with pytest.raises(UnavailableError, match="dates from 1970"):
        run_ingest(corpus, None, vectors=False)


def test_source_profile_sets_credentials_and_endpoint(bucket, tmp_path, monkeypatch):
    from corpuscle import Corpus

    with run_s3_server(tmp_path / "other", key="archive-reader") as other:
        (tmp_path / "config").write_text(
            f"[profile archive]\nendpoint_url = {other['AWS_ENDPOINT_URL']}\naws_access_key_id = archive-reader\n"
            f"aws_secret_access_key = {other['AWS_SECRET_ACCESS_KEY']}\n"
        )
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        s3.get_client("archive").create_bucket(Bucket="theirs")
        put_objects("theirs", {"docs/a.txt": "text"}, "archive")
        corpus = Corpus(f"{bucket}/corpus")
        with pytest.raises(BadRequestError, match="typo"):
            run_ingest(corpus, "s3://theirs/docs", profile="typo")
        run_ingest(corpus, "s3://theirs/docs", profile="archive", vectors=False)
        assert run_ingest(corpus, None, vectors=False).statuses == {"ok": 1}
