"""The work and storage of a refresh scale with the change, not with the size or age of the corpus."""

import io
import random
import zipfile
from collections import Counter

import polars as pl

from benchmarks.refresh import measure_repeated_refreshes
from corpuscle.ingest.executor import LocalExecutor
from corpuscle.sources.registry import open_source
from corpuscle.storage import snapshots
from corpuscle.storage.local_store import LocalStore
from corpuscle.storage.ranged_columns import add_ranged_table, read_row_groups
from corpuscle.workspace.uploads import UploadWriter
from tests.support.corpora import read_file_table, read_texts
from tests.support.files import write_tree
from tests.support.inline import run_ingest


def make_notes(count):
    generator = random.Random(0)
    return {f"{n:05}.txt": f"Note {n}: {generator.randbytes(150).hex(' ', 3)}" for n in range(count)}


def test_repeated_refreshes_rewrite_neither_the_first_segment_nor_every_table(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("corpuscle.ingest.file_tables._HOT_TABLE_ROW_RANGE", (20, 20))
    docs = write_tree(tmp_path / "docs", make_notes(600))
    measure_repeated_refreshes(docs, corpus.store.uri, refresh_count=10, vectors=False)
    history = snapshots.load_history(corpus.store, snapshots.load_snapshot(corpus.store))
    assert max(len(snapshot.segments) for snapshot in history) == 9
    assert history[-1].segments[0] == history[0].segments[0]
    *_, previous_tables, latest_tables = (
        set(snapshot.list_file_tables()) for snapshot in history if snapshot.operation != "compact"
    )
    assert len(latest_tables - previous_tables) < len(latest_tables) / 2
    assert read_texts(corpus) == {f"/docs/{path.name}": path.read_text() for path in docs.iterdir()}

    read_counts = Counter()
    get_object = LocalStore.get_object
    monkeypatch.setattr(
        LocalStore, "get_object", lambda store, key, *span: read_counts.update([key]) or get_object(store, key, *span)
    )
    corpus.snapshots(limit=2)
    assert len(read_counts) == 3  # including a probe for the nonexistent snapshot after the latest
    read_counts.clear()
    assert corpus.verify().ok and max(n for key, n in read_counts.items() if not key.startswith("snapshots/")) <= 3


def test_large_directory_is_listed_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("corpuscle.sources.local_source._BATCH_SIZE", 7)
    docs = write_tree(tmp_path / "docs", {**make_notes(30), "below/a.txt": "a"})
    batches = []
    listed_files = open_source(str(docs), "/").list_files([], batches.append).files
    assert listed_files["path"].to_list() == [f"/{name}" for name in [*make_notes(30), "below/a.txt"]]
    assert max(map(len, batches)) < 14


def test_read_row_groups_reads_only_groups_with_requested_rows(corpus):
    ref = add_ranged_table(corpus.store, "vectors", pl.DataFrame({"n": range(100)}), rows_per_group=10)
    assert read_row_groups(corpus.store, ref, [99, 10, 19])["n"].to_list() == [*range(10, 20), *range(90, 100)]


def test_edited_file_reuses_the_vectors_of_unchanged_chunks(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("corpuscle.ingest.embedding.jobs._VECTORS_PER_ROW_GROUP", 2)
    sections = "# Ships\n\n" + "A ship sails. " * 60 + "\n\n# Rent\n\n" + "The rent is due. " * 50
    run_ingest(
        corpus,
        docs := write_tree(tmp_path / "docs", {**{f"{n}.txt": f"note {n}" for n in range(15)}, "5.md": sections}),
    )
    embedded_count = run_ingest(corpus, write_tree(docs, {"5.md": sections + "Or else."})).embedded
    old_vectors, new_vectors = (
        corpus.store.read_table(segment.vectors.table) for segment in snapshots.load_snapshot(corpus.store).segments
    )
    shared_vectors = new_vectors.join(old_vectors, on="text_hash")
    assert shared_vectors.height == new_vectors.height - embedded_count > 0 and shared_vectors["vector"].equals(
        shared_vectors["vector_right"]
    )


def test_upload_does_not_reparse_stored_content(corpus, tmp_path):
    run_ingest(corpus, write_tree(tmp_path / "docs", {"a.csv": "x,y\n1,2\n"}), vectors=False)
    with zipfile.ZipFile(zip_buffer := io.BytesIO(), "w") as archive:
        archive.writestr("same.txt", "x,y\n1,2\n")
        archive.writestr("new.txt", "new")
    original_text = read_texts(corpus)["/docs/a.csv"]
    writer = UploadWriter(corpus.settings, LocalExecutor(), "dana")
    for name, data in {
        "copy.txt": b"x,y\n1,2\n",
        "a.zip": zip_buffer.getvalue(),
        "b.zip": zip_buffer.getvalue(),
    }.items():
        snapshot, _ = writer.put_file(f"/notes/{name}", data, "upload", None)
    assert [segment.document_count for segment in snapshot.segments] == [1, 2]
    assert (read_texts(corpus)["/notes/b.zip/same.txt"], set(read_file_table(corpus)["status"])) == (
        original_text,
        {"ok"},
    )
