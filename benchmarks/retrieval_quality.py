"""Measures retrieval quality on real data: BM25 nDCG compared with LanceDB, and the recall of the vector index."""

import argparse
import json
import tarfile
import tempfile
from pathlib import Path

import lancedb
import numpy as np
from lancedb.index import FTS

from corpuscle import Corpus
from corpuscle.index import vectors as vector_index
from corpuscle.index.row_sets import RowSet
from corpuscle.query.search import retrieval
from tests.support.inline import run_ingest

TOP = 10


def load_questions(directory):
    return [json.loads(line) for line in (directory / "questions.jsonl").read_text().splitlines()]


def compute_ndcg(paths, question):
    relevant = {Path(entry["path"]).name for entry in question["relevant"]}
    gains = 1 / np.log2(np.arange(TOP) + 2)
    ranked_names = list(dict.fromkeys(Path(path).name for path in paths))[:TOP]
    return (
        sum(gain for gain, name in zip(gains, ranked_names, strict=False) if name in relevant)
        / gains[: len(relevant)].sum()
    )


def compare_bm25(directory, questions):
    with tempfile.TemporaryDirectory() as work_directory, tarfile.open(directory / "docs.tar.gz") as archive:
        archive.extractall(work_directory, filter="data")
        corpus = Corpus(f"{work_directory}/corpus")
        run_ingest(corpus, f"{work_directory}/docs", vectors=False)
        view = corpus.view()
        table = lancedb.connect(work_directory).create_table(
            "chunks", view.sql("SELECT path, text FROM chunks", all=True).items
        )
        table.create_index("text", config=FTS(stem=True, remove_stop_words=True))
        rankings = (
            table.search(question["question"], query_type="fts").limit(100).to_arrow()["path"].to_pylist()
            for question in questions
        )
        peer_scores = np.array(list(map(compute_ndcg, rankings, questions, strict=True)))
        rankings = (
            [hit.path for hit in view.search(question["question"], mode="keyword").items] for question in questions
        )
        corpuscle_scores = np.array(list(map(compute_ndcg, rankings, questions, strict=True)))
    margin = 1.96 * (corpuscle_scores - peer_scores).std() / len(questions) ** 0.5
    print(
        f"keyword nDCG@10: {corpuscle_scores.mean():.3f}; LanceDB {peer_scores.mean():.3f}; "
        f"difference within ±{margin:.3f}"
    )


def check_recall(views, questions):
    """Measure the recall of one approximate index over all vectors, at the candidate count of `search_vectors`."""
    points = np.concatenate([segment.vectors[:] for view in views for segment in view.segments])
    vectors = np.array([retrieval.embed_query(views[0], question["question"]) for question in questions])
    scores = vectors @ points.astype(np.float32).T
    vector_index.MIN_IVF_VECTORS = 0
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(vector_index.build_index(points))
        index = vector_index.VectorIndex(Path(file.name))
    for fraction in (1, 0.3, 0.01):
        is_allowed = np.random.default_rng(0).random(len(points)) < fraction
        recalls = []
        for vector, exact_scores in zip(vectors, scores, strict=True):
            rows, _ = index.search_rows(vector, RowSet.from_mask(is_allowed), retrieval.compute_candidate_count(TOP))
            recalls.append(
                min(TOP, np.count_nonzero(exact_scores[rows] >= np.sort(exact_scores[is_allowed])[-TOP])) / TOP
            )
        print(
            f"recall@10 in {fraction:.0%} of {len(points):,} real vectors, {len(recalls)} questions: "
            f"{np.mean(recalls):.3f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path, help="the directory of public corpora")
    parser.add_argument("ingested", type=Path, help="a directory of corpora with vectors, named after their sets")
    arguments = parser.parse_args()
    names = sorted(path.parent.name for path in arguments.ingested.glob("*/vectors"))
    views = {name: Corpus(arguments.ingested / name).view() for name in names}
    compare_bm25(arguments.corpora / "cranfield", load_questions(arguments.corpora / "cranfield"))
    check_recall(
        list(views.values()), [question for name in names for question in load_questions(arguments.corpora / name)[:60]]
    )


if __name__ == "__main__":
    main()
