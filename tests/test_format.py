"""Every version must open the corpora that earlier versions wrote. If a test fails, fix the code, not the fixture."""

import json
import zipfile

import numpy as np
import pytest

from corpuscle import Corpus
from corpuscle.index.row_sets import RowSet
from corpuscle.schemas.snapshot import FORMAT_VERSION
from corpuscle.storage import s3
from tests.support.corpora import find_objects_containing
from tests.support.files import write_tree
from tests.support.frozen import BUCKET, FIXTURES, replay_call, select_recorded_fields
from tests.support.inline import run_ingest
from tests.support.s3 import upload_tree


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def fixture_path(request):
    return FIXTURES / f"format-{request.param}.zip"


@pytest.fixture
def frozen_corpus(fixture_path, tmp_path):
    with zipfile.ZipFile(fixture_path) as archive:
        archive.extractall(tmp_path)
    return Corpus(tmp_path / "corpus")


def assert_answers(corpus, fixture_path, call_names=None):
    for entry in json.loads(fixture_path.with_suffix(".json").read_text("utf-8")):
        if call_names is None or entry["ask"]["call"] in call_names:
            assert select_recorded_fields(replay_call(corpus, **entry["ask"]), entry["answer"]) == entry["answer"], (
                entry["ask"]
            )


def test_fixture_verifies_and_returns_recorded_answers(frozen_corpus, fixture_path):
    assert frozen_corpus.verify().problems == []
    assert_answers(frozen_corpus, fixture_path)


def test_vector_indexes_open_and_current_embedder_matches_stored_vectors(frozen_corpus):
    from corpuscle.ingest.segments import iter_chunk_texts
    from corpuscle.models.encoders.embedder import get_shared_embedder

    view = frozen_corpus.view()
    embedder = get_shared_embedder(view.snapshot.embedder, frozen_corpus.settings.cache_directory, False, threads=1)
    for segment in view.segments:
        tables = map(frozen_corpus.store.read_table, (segment.manifest.documents, segment.manifest.chunks))
        current_vectors = embedder.embed_documents(list(iter_chunk_texts(*tables)))
        stored = segment.vectors[:].astype(np.float32)
        assert np.vecdot(current_vectors, stored).min() > 0.99
        nearest = [segment.vector_index.search_rows(vector, RowSet(0, len(stored)), 1)[0][0] for vector in stored]
        assert nearest == list(range(len(stored)))


def test_indexes_can_be_rebuilt_after_deletion(frozen_corpus, fixture_path):
    frozen_corpus.store.delete_objects([stored.key for stored in frozen_corpus.store.list_objects("indexes/")])
    assert frozen_corpus.verify(frozen_corpus.compact(reindex=True).snapshot).problems == []
    view = frozen_corpus.view()
    assert view.search("boats pulling a vessel", mode="semantic").items[0].path == "/docs/deal/towage.txt"
    assert [hit.path for hit in view.grep("Payment is due").items] == ["/docs/mail/box.zip/offer.eml/terms.txt"]


def test_fixture_supports_refresh_maintenance_and_production(frozen_corpus, fixture_path, s3_environment, tmp_path):
    s3.get_client().create_bucket(Bucket=BUCKET)
    new_files = {"deal/new.txt": "A crane arrives.", "hr/medical.txt": "purged, so it stays out"}
    upload_tree(write_tree(tmp_path / "docs", new_files), f"s3://{BUCKET}/docs")
    report = run_ingest(frozen_corpus, None)
    assert (report.added, report.changed, report.removed, report.left_out) == (1, 0, 0, 1)
    assert frozen_corpus.view("dana").search("crane").items[0].path == "/docs/deal/new.txt"
    frozen_corpus.compact()
    frozen_corpus.gc(keep_days=0)
    assert (frozen_corpus.verify().problems, find_objects_containing(frozen_corpus.store, "stays out")) == ([], [])
    assert_answers(frozen_corpus, fixture_path, call_names={"holds", "download", "users", "groups", "shares", "tags"})
    frozen_corpus.produce(tmp_path / "volume", prefix="ACME", query="crane")
    assert [path.stem for path in (tmp_path / "volume").rglob("ACME*.txt")][:1] == ["ACME0000002"]
