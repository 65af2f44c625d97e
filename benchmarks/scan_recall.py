"""Scans to a recall target with a set's labels in place of the chat model.

Reports the input tokens to reach a true recall of 0.9 and to certify it, compared with classifying whole documents in
search order, and how often the reported interval contains the true recall.
"""

import argparse
import json
import random
import re
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from corpuscle import Corpus
from corpuscle.agent.verification.quotes import find_quote
from corpuscle.review.results import ScanRequest
from corpuscle.review.scan import strategy
from corpuscle.review.scan.classifier import ClassificationResult, WindowVerdict
from corpuscle.review.scan.state import ScanState
from corpuscle.review.scan.windows import ScanWindows
from tests.support.inline import run_ingest

TARGET_RECALL = 0.9


class OracleClassifier:
    """A classifier that marks a window as relevant if it overlaps labelled evidence."""

    def __init__(self, spans_by_row):
        self.spans_by_row = spans_by_row
        self.tokens = 0
        self.found_rows = set()
        self.tokens_at_target = None

    def __call__(self, jobs):
        for job in jobs:
            result = ClassificationResult()
            for start, end in job.windows:
                self.tokens += job._replace(windows=[(start, end)]).estimated_tokens
                hit = next(
                    (span for span in self.spans_by_row.get(job.catalog_row, []) if span[0] < end and start < span[1]),
                    None,
                )
                result.window_verdicts.append(
                    WindowVerdict("relevant", (max(hit[0], start), min(hit[1], end))) if hit else WindowVerdict("skip")
                )
                if hit:
                    self.found_rows.add(job.catalog_row)
                    break
            if self.tokens_at_target is None and len(self.found_rows) >= TARGET_RECALL * len(self.spans_by_row):
                self.tokens_at_target = self.tokens
            yield job, result


def load_questions(path, prefix):
    """Load questions by id prefix. CUAD sweeps list only files, so quotes come from same-category clause questions."""
    all_questions = [json.loads(line) for line in path.open()]
    questions = [question for question in all_questions if question["id"].startswith(prefix)]
    for question in questions:
        category = question["id"].removeprefix("cuad-sweep-")
        clauses = (entry for entry in all_questions if re.sub(r"^cuad-clause-\d+-", "", entry["id"]) == category)
        quoted = [entry for clause in clauses for entry in clause["relevant"] if "quote" in entry]
        quoted_paths = {entry["path"] for entry in quoted}
        question["relevant"] = quoted + [entry for entry in question["relevant"] if entry["path"] not in quoted_paths]
    return questions


def locate_evidence(view, windows, relevant):
    """Map catalog rows to evidence spans. If no quote is found, the evidence is in the first window."""
    rows = dict(windows.contents.iter_rows())
    spans = {}
    for entry in relevant:
        document = view.read_document("/" + entry["path"])
        quote = entry.get("quote", "")
        offset = document.markdown.find(quote)
        span = (offset, offset + len(quote)) if quote and offset >= 0 else find_quote(document, quote) or (0, 200)
        if document.content_id in rows:
            spans.setdefault(rows[document.content_id], []).append(span)
    return spans


def count_baseline_tokens(windows, question, spans_by_row):
    scores = windows.compute_window_scores(windows.search_chunks(question))
    order = windows.rank_contents(scores)
    sizes = np.add.reduceat(windows.spans[:, 1] - windows.spans[:, 0], windows.first_windows[:-1]) // 4
    cumulative_relevant = np.isin(windows.contents["row"].to_numpy()[order], list(spans_by_row)).cumsum()
    return int(sizes[order][: cumulative_relevant.searchsorted(TARGET_RECALL * len(spans_by_row)) + 1].sum()), int(
        sizes.sum()
    )


def run_trials(windows, question, spans, seeds):
    baseline, total_tokens = count_baseline_tokens(windows, question, spans)
    for seed in seeds:
        classifier = OracleClassifier(spans)
        request = ScanRequest(criterion=question, seed=seed)
        state = ScanState(windows, question, classifier)
        recall = strategy.scan_to_recall_target(state, request, lambda _: None).compute_recall(state, request, "labels")
        true_recall = len(classifier.found_rows) / len(spans)
        yield {
            "covered": recall.low - 1e-9 <= true_recall <= recall.high + 1e-9,
            "exact": recall.low == recall.high,
            "recall": true_recall,
            "to_reach": classifier.tokens_at_target or classifier.tokens,
            "to_certify": classifier.tokens,
            "search_order": baseline,
            "everything": total_tokens,
        }


def generate_dataset(directory, size):
    """Write random-word documents. 2% are relevant; of those, 80% have four cue words, 14% one and 6% none."""
    rng = random.Random(0)
    relevant = []
    words = [f"w{n}" for n in range(5000)]
    cues = [f"cue{n}" for n in range(40)]
    for number in range(size):
        is_relevant = rng.random() < 0.02
        strength = rng.choices([0, 1, 4], [6, 14, 80])[0] if is_relevant else int(rng.random() < 0.05)
        path = Path(directory, f"docs/{number // 1000}/{number}.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(" ".join(rng.choices(words, k=25) + rng.choices(cues, k=strength)))
        if is_relevant:
            relevant.append({"path": str(path.relative_to(directory))})
    return [{"question": " ".join(cues[:3]), "relevant": relevant}]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", help="a corpus with the set's docs/ mounted at /docs")
    parser.add_argument("--questions", type=Path, help="the set's questions.jsonl")
    parser.add_argument("--ids", default="", help="use the questions whose id starts with this")
    parser.add_argument("--simulate", type=int, metavar="DOCUMENTS", help="generate a set instead")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.simulate:
            questions = generate_dataset(directory, arguments.simulate)
            corpus = Corpus(f"{directory}/corpus")
            run_ingest(corpus, f"{directory}/docs", vectors=False)
        else:
            questions = load_questions(arguments.questions, arguments.ids)
            corpus = Corpus(arguments.corpus)
        view = corpus.view()
        windows = ScanWindows(view.select_files("/docs"))
        rows = []
        for question in questions:
            rows += run_trials(
                windows,
                question["question"],
                locate_evidence(view, windows, question["relevant"]),
                range(arguments.seeds),
            )
    table = pl.DataFrame(rows)
    mean = table.mean().row(0, named=True)
    print(f"{len(questions)} questions, {arguments.seeds} seeds each, {windows.contents.height:,} documents")
    covered = table["covered"].sum()
    exact = table["exact"].sum()
    print(f"the 95% interval contained the true recall in {covered} of {table.height} scans ({exact} were exact)")
    print(f"true recall: mean {mean['recall']:.3f}, lowest {table['recall'].min():.3f}")
    for name in ("to_reach", "to_certify", "search_order", "everything"):
        print(f"mean input tokens, {name}: {mean[name]:,.0f} ({mean[name] / mean['search_order']:.2f} of search order)")


if __name__ == "__main__":
    main()
