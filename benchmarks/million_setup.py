"""Prepares an ingested corpus for benchmarks.tools: adds synthetic vectors, and loads its chunks into LanceDB."""

import argparse
from itertools import chain
from pathlib import Path

import lancedb
import numpy as np
import polars as pl
import pyarrow as pa
from lancedb.index import FTS, BTree, IvfRq

from corpuscle import Corpus
from corpuscle.index import vectors as vector_index
from corpuscle.ingest.segments import iter_chunk_texts
from corpuscle.schemas.snapshot import SegmentVectors
from corpuscle.storage import snapshots
from corpuscle.storage.ranged_columns import add_ranged_table

_TOPIC_COUNT = 4000
_TOPIC_SPREAD = 0.8


def generate_vectors(count, dimensions, seed):
    """Generate clustered unit vectors with a decaying spectrum, which are as hard for an IVF index as real ones."""
    topic_rng = np.random.default_rng(0)
    rng = np.random.default_rng([1, seed])
    basis = np.linalg.qr(topic_rng.normal(size=(dimensions, dimensions)))[0]
    basis = (basis * (np.arange(dimensions)[:, None] + 8.0) ** -0.75).astype(np.float32)
    topics = topic_rng.standard_normal((_TOPIC_COUNT, dimensions), np.float32)
    points = rng.standard_normal((count, dimensions), np.float32)
    points = (points * np.float32(_TOPIC_SPREAD) + topics[rng.integers(_TOPIC_COUNT, size=count)]) @ basis
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def add_vectors(corpus):
    """Add vectors to each segment. Every segment is committed separately, so an interrupted run can resume."""
    store = corpus.store
    for segment_index, segment in enumerate(snapshots.load_snapshot(store).segments):
        if segment.vectors is None:
            snapshot = snapshots.load_snapshot(store)
            points = generate_vectors(segment.chunk_count, snapshot.embedder.dimensions, 10**9 + segment_index).astype(
                np.float16
            )
            table = store.read_table(segment.chunks, ["text_hash"]).with_columns(vector=pl.Series(points))
            segment_vectors = SegmentVectors(
                table=add_ranged_table(store, "vectors", table, 1024),
                index=store.add_object("indexes", ".faiss", vector_index.build_index(points)),
            )
            segments = list(snapshot.segments)
            segments[segment_index] = segment.model_copy(update={"vectors": segment_vectors})
            snapshots.commit_snapshot(
                store, "synthetic vectors", lambda _, segments=tuple(segments): {"segments": segments}
            )


def iter_chunk_batches(view):
    """Yield Arrow batches of the chunks and vectors, each with the first path of its document."""
    paths = view.catalog.files.unique("document", keep="first").select("document", "path")
    for document_offset, segment in zip(view.document_starts, view.segments, strict=False):
        documents = segment.documents
        chunks = segment.chunks.with_columns(documents["content_id"].gather(segment.chunks["document"]))
        table = chunks.select(
            pl.col("document") + document_offset,
            "start",
            text=pl.Series(list(iter_chunk_texts(documents, chunks)), dtype=pl.String),
            vector=pl.Series(segment.vectors[:]),
        )
        table = table.join(paths, on="document", maintain_order="left").to_arrow()
        yield from table.to_batches(50_000)


def load_peer(view, directory):
    database = lancedb.connect(directory)
    if not any(Path(directory).glob("chunks.lance/_versions/*")):
        batches = iter_chunk_batches(view)
        first_batch = next(batches)
        database.create_table(
            "chunks", pa.RecordBatchReader.from_batches(first_batch.schema, chain([first_batch], batches))
        )
    table = database.open_table("chunks")
    for column, config in {
        "path": BTree(),
        "text": FTS(stem=True, remove_stop_words=True),
        "vector": IvfRq("l2", max_iterations=10, sample_rate=64),
    }.items():
        if not any(index.columns == [column] for index in table.list_indices()):
            table.create_index(column, config=config)
            print(f"indexed {column}", flush=True)
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("peer", type=Path, help="the LanceDB directory")
    arguments = parser.parse_args()
    corpus = Corpus(arguments.corpus)
    add_vectors(corpus)
    print(f"{load_peer(corpus.view(), arguments.peer).count_rows():,} chunks")


if __name__ == "__main__":
    main()
