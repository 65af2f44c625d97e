"""Generates a source of a given shape and size, and times `corpuscle ingest` on it.

    python -m benchmarks.growth CORPORA WORK SHAPE SIZE [--vectors]

The corpus is written to WORK/SHAPE-SIZE/corpus, as input for benchmarks.interfaces. An existing source is reused.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks import commands, million_files
from benchmarks.large_inputs import write_mailbox, write_pdf
from benchmarks.refresh import measure_repeated_refreshes

_REFRESHED_FILE_COUNT = 10_000
_SEED = 2027

SHAPES = {
    "files": lambda corpora, source, size: million_files.write_archive(corpora, source, size, _SEED),
    "folder": lambda corpora, source, size: million_files.write_archive(corpora, source, size, _SEED, flat=True),
    "pdf": lambda corpora, source, size: write_pdf(corpora, source / "filings.pdf", size),
    "mailbox": lambda corpora, source, size: write_mailbox(corpora, source / "mail.mbox", size),
    "nights": lambda corpora, source, _: million_files.write_archive(corpora, source, _REFRESHED_FILE_COUNT, _SEED),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("size", type=int, help="the number of files, pages, messages or refreshes")
    parser.add_argument("--vectors", action="store_true")
    parser.add_argument("--write-only", action="store_true")
    arguments = parser.parse_args()
    source, corpus = (arguments.work / f"{arguments.shape}-{arguments.size}" / name for name in ("source", "corpus"))
    if not source.exists():
        source.mkdir(parents=True)
        SHAPES[arguments.shape](arguments.corpora, source, arguments.size)
    if arguments.write_only:
        return
    command = commands.run_command(
        "ingest", source, "--corpus", corpus, *([] if arguments.vectors else ["--no-vectors"])
    )
    memory = f"{command.peak_bytes / 1e9:.2f} GB in total, {command.driver_bytes / 1e9:.2f} GB in the driver"
    print(
        f"{arguments.shape}, {arguments.size:,}: {command.seconds:.1f} s, {memory}; {command.result['statuses']}",
        flush=True,
    )
    if arguments.shape == "nights":
        refresh_seconds = measure_repeated_refreshes(source, corpus, arguments.size, _SEED, arguments.vectors)
        print(f"the last ten refreshes, in one process: {statistics.median(refresh_seconds[-10:]):.2f} s at the median")
    print(f"stored: {sum(path.stat().st_size for path in corpus.rglob('*') if path.is_file()) / 1e6:,.1f} MB")


if __name__ == "__main__":
    main()
