"""Times `corpuscle terms` on 100 random terms, compared with single passes of ripgrep over the same files."""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from corpuscle import Corpus

# Template -> term count. Placeholders are words from a passage, so that the terms have hits.
# Upper-case placeholders are truncated and end with `*`.
TERM_TEMPLATES = {
    "{a} w/{n} {c}": 15,
    "{A} w/{n} {C}": 20,
    "({A} OR {x}) w/{n} ({C} OR {y})": 15,
    '"{phrase}" w/{n} {C}': 10,
    "{A} pre/{n} {c}": 10,
    "{a} NOT w/{n} {C}": 3,
    "{a}~ w/{n} {c}": 5,
    "{A}": 6,
    "*{tail}": 2,
    '"{phrase}"': 6,
    "({A} w/{n} {c}) AND NOT {x}": 8,
}


def draw_terms(view, seed):
    rng = random.Random(seed)

    def draw_passage():
        while True:
            text = view.read_document_text(rng.randrange(view.document_starts[-1])).lower()
            if matches := re.findall(r"\b(([a-z]{5,}) [a-z]+) (?:[a-z]+ ){0,2}([a-z]{5,})\b", text):
                return rng.choice(matches)

    for template, term_count in TERM_TEMPLATES.items():
        for _ in range(term_count):
            (phrase, a, c) = draw_passage()
            (_, x, y) = draw_passage()
            stems = {name: f"{word[: max(5, len(word) - 3)]}*" for name, word in {"A": a, "C": c}.items()}
            yield template.format(
                a=a, c=c, x=x, y=y, phrase=phrase, tail=c[-6:], n=rng.choice((5, 10, 15, 25)), **stems
            )


def time_command(*command):
    started = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode and process.stderr:
        sys.exit(process.stderr)
    return time.perf_counter() - started, process.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="the output of benchmarks.million_files")
    parser.add_argument("corpus", help="the corpus ingested from source")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--passes", type=int, default=3, help="ripgrep runs; the first may fill the page cache")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        terms = Path(work_directory) / "terms.txt"
        terms.write_text("\n".join(draw_terms(Corpus(arguments.corpus).view(), arguments.seed)))
        seconds, output = time_command(
            sys.executable, "-m", "corpuscle", "terms", terms, "--corpus", arguments.corpus, "--json"
        )
    report = json.loads(output)
    hit_count = sum(item["documents"] for item in report["items"])
    print(f"seed {arguments.seed}: {seconds:.1f} s for {report['total']} terms over {report['searched']:,} documents")
    print(f"{hit_count:,} hits, in {report['union']:,} documents", flush=True)
    for _ in range(arguments.passes):
        ripgrep_seconds, _ = time_command("rg", "-lF", "zugzwang", arguments.source)
        print(
            f"ripgrep: {ripgrep_seconds:.1f} s, so the report took {seconds / ripgrep_seconds:.1f} passes", flush=True
        )


if __name__ == "__main__":
    main()
