"""Scores `search` against the labelled questions of each set, and times it.

The weights were chosen on the questions at odd positions (the first, the third, ...); the rest are held out.
"""

import argparse
import json
import math
import statistics
import tarfile
import time
from pathlib import Path

from corpuscle import Corpus

# Set name -> (result unit, target score).
SETS = {
    "financebench": ("page", 0.55),
    "cuad-pdf": ("page", 0.80),
    "hotpotqa": ("document", 0.92),
    "musique": ("document", 0.68),
    "cranfield": ("document", 0.44),
}
VARIANTS = {
    "default": {},
    "no-rerank": {"rerank": False},
    "cross-encoder": {"cross_encoder": True},
    "keyword": {"mode": "keyword"},
}


def open_dataset(corpora, work_directory, name, vectors=True):
    """Return a view of the set, mounted at /docs. It is ingested unless it is cached in `work_directory`."""
    corpus = Corpus(work_directory / name)
    docs = corpora / name / "docs"
    if not (work_directory / name).exists():
        if not docs.exists():
            with tarfile.open(corpora / name / "docs.tar.gz") as archive:
                archive.extractall(work_directory / "unpacked" / name, filter="data")
            docs = work_directory / "unpacked" / name / "docs"
        corpus.ingest(docs, vectors=vectors)
    return corpus.view()


def load_labelled_questions(corpora, name):
    """Yield each question with its relevant (path, page) pairs, skipping questions whose pages are unknown."""
    by_page = SETS[name][0] == "page"
    for line in (corpora / name / "questions.jsonl").read_text().splitlines():
        question = json.loads(line)
        locations = {
            (f"/{location['path']}", location.get("page") if by_page else 1) for location in question["relevant"]
        }
        if relevant := {location for location in locations if location[1]}:
            yield question["question"], relevant


def score_hits(name, relevant, hits):
    relevance = [(hit.path, hit.page) in relevant for hit in hits]
    if name != "cranfield":
        return sum(relevance[:5]) / len(relevant)
    gains = [1 / math.log2(rank + 2) for rank in range(10)]
    return sum(gain for gain, is_relevant in zip(gains, relevance, strict=False) if is_relevant) / sum(
        gains[: len(relevant)]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("work", type=Path, help="the directory that caches the ingested sets")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["default"])
    parser.add_argument("--most", dest="max_count", type=int, help="the approximate number of questions per set")
    arguments = parser.parse_args()
    print(
        "| Set | Variant | Questions | Tuned half | Held-out half | All | Target | Median ms | Mean CPU ms |\n"
        + "|---" * 9
        + "|"
    )
    for name in arguments.sets:
        view = open_dataset(arguments.corpora, arguments.work, name)
        (per, target) = SETS[name]
        questions = list(load_labelled_questions(arguments.corpora, name))
        stride = len(questions) // (arguments.max_count or len(questions)) | 1  # odd, so both halves are sampled
        questions = questions[::stride]
        for variant in arguments.variants:
            view.search(questions[0][0], **VARIANTS[variant])  # loads the models
            scores = []
            seconds = []
            cpu_before = time.process_time()
            for question, relevant in questions:
                started = time.perf_counter()
                hits = view.search(question, per=per, **VARIANTS[variant]).items
                seconds.append(time.perf_counter() - started)
                scores.append(score_hits(name, relevant, hits))
            means = " | ".join(f"{statistics.mean(part):.3f}" for part in (scores[::2], scores[1::2], scores))
            cpu = (time.process_time() - cpu_before) / len(scores)
            times = f"{1000 * statistics.median(seconds):.0f} | {1000 * cpu:.0f}"
            print(f"| {name} | {variant} | {len(scores)} | {means} | {target} | {times} |", flush=True)


if __name__ == "__main__":
    main()
