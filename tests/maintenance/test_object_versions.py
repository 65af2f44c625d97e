"""`purge` on a versioned bucket."""

import uuid

import pytest

from corpuscle import Corpus
from corpuscle.schemas.errors import NotFoundError, UnavailableError
from corpuscle.storage import s3
from tests.support.corpora import find_objects_containing
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.s3 import HAS_MINIO, run_faulty_proxy

pytestmark = pytest.mark.skipif(not HAS_MINIO, reason="moto's versioning and Object Lock are approximate")


def set_versioning(bucket_name, status):
    s3.get_client().put_bucket_versioning(Bucket=bucket_name, VersioningConfiguration={"Status": status})


def create_corpus(**bucket_options):
    bucket_name = uuid.uuid4().hex
    s3.get_client().create_bucket(Bucket=bucket_name, **bucket_options)
    return Corpus(f"s3://{bucket_name}/corpus")


def list_versions(store):
    return s3.get_client().list_object_versions(Bucket=store.bucket)


def find_versions_with_text(store, word):
    """Return the key of every version, current or not, that contains `word`."""
    copy = create_corpus().store
    for version in list_versions(store)["Versions"]:
        data = s3.read_object("", Bucket=store.bucket, Key=version["Key"], VersionId=version["VersionId"])
        copy.create_object(f"{version['VersionId']}/{version['Key']}", data)
    return find_objects_containing(copy, word)


def ingest_files(corpus, tmp_path, secret="zebrafish one"):
    files = {"secret.txt": secret, "a.txt": "public a", "b.txt": "public b"}
    run_ingest(corpus, write_tree(tmp_path / "docs", files), vectors=False)


@pytest.fixture
def corpus(s3_environment):
    corpus = create_corpus()
    set_versioning(corpus.store.bucket, "Enabled")
    return corpus


@pytest.mark.parametrize(
    "states", [("Enabled", "Enabled"), ("Enabled", "Suspended"), ("Suspended", "Suspended"), (None, "Enabled")]
)
def test_purge_erases_versions_that_gc_and_compaction_deleted(s3_environment, tmp_path, states):
    corpus = create_corpus()
    for state, secret in zip(states, ("zebrafish one", "zebrafish two"), strict=True):
        if state:
            set_versioning(corpus.store.bucket, state)
        ingest_files(corpus, tmp_path, secret)
    corpus.compact(full=True)
    corpus.gc(keep_days=0)
    assert find_versions_with_text(corpus.store, "zebrafish")
    assert corpus.purge("/docs/secret.txt").old_versions
    assert find_versions_with_text(corpus.store, "zebrafish") == []
    markers = list_versions(corpus.store).get("DeleteMarkers", [])
    assert [marker for marker in markers if marker["VersionId"] != "null" or "/documents/" in marker["Key"]] == []
    assert corpus.verify().ok and corpus.view().grep("public").total == 2


def test_purge_erases_a_path_that_only_old_versions_contain(corpus, tmp_path):
    ingest_files(corpus, tmp_path)
    (tmp_path / "docs/secret.txt").unlink()
    run_ingest(corpus, None, vectors=False)
    corpus.compact(full=True)
    corpus.gc(keep_days=0)
    assert not find_objects_containing(corpus.store, "zebrafish")
    with pytest.raises(NotFoundError):
        corpus.purge("/docs/typo.txt")
    assert find_versions_with_text(corpus.store, "zebrafish")
    corpus.purge("/docs/secret.txt")
    assert find_versions_with_text(corpus.store, "zebrafish") == []


def test_purge_keeps_versions_of_user_files_and_needed_objects(corpus, tmp_path):
    ingest_files(corpus, tmp_path)
    corpus.purge("/docs/secret.txt")
    index_key = corpus.view().snapshot.segments[0].indexes["words"].key
    corpus.store.create_object("documents/my notes.txt", b"mine")
    corpus.store.delete_objects([index_key, "documents/my notes.txt"])
    corpus.purge("/docs/secret.txt")
    retained_keys = {version["Key"] for version in list_versions(corpus.store)["Versions"]}
    assert {f"corpus/{index_key}", "corpus/documents/my notes.txt"} <= retained_keys


def test_purge_fails_under_object_lock_and_rerun_finishes(s3_environment, tmp_path):
    corpus = create_corpus(ObjectLockEnabledForBucket=True)
    ingest_files(corpus, tmp_path)
    key = corpus.view().snapshot.segments[0].documents.key
    version_id = s3.get_client().head_object(Bucket=corpus.store.bucket, Key=f"corpus/{key}")["VersionId"]
    locked_version = {"Bucket": corpus.store.bucket, "Key": f"corpus/{key}", "VersionId": version_id}
    s3.get_client().put_object_legal_hold(**locked_version, LegalHold={"Status": "ON"})
    with pytest.raises(UnavailableError, match=f"keeps 1 old object version.*{key} version {version_id}"):
        corpus.purge("/docs/secret.txt")
    assert not corpus.store.has_object(key) and corpus.view().grep("zebrafish").total == 0
    s3.get_client().put_object_legal_hold(**locked_version, LegalHold={"Status": "OFF"})
    corpus.purge("/docs/secret.txt")
    assert find_versions_with_text(corpus.store, "zebrafish") == []


def test_purge_fails_without_permission_to_list_versions(corpus, s3_environment, tmp_path, monkeypatch):
    ingest_files(corpus, tmp_path)

    def deny_versions(request):
        return (403, "AccessDenied") if "version" in request.path.partition("?")[2].split("&")[0] else None

    with run_faulty_proxy(s3_environment["AWS_ENDPOINT_URL"], deny_versions) as url, monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(UnavailableError, match="s3:ListBucketVersions"):
            corpus.purge("/docs/secret.txt")
    corpus.purge("/docs/secret.txt")
    assert find_versions_with_text(corpus.store, "zebrafish") == []
