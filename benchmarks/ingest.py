"""Compares the wall time of `corpuscle ingest` and the stock pipeline, on the same PDFs and cores."""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
import pypdfium2

COMPARISONS = {
    "vectors": ([], {"float32": 4, "bfloat16": 2}),
    "text": (["--no-vectors"], {"parse": 5}),
}


def copy_sample(source_directory, target, requested_pages, seed):
    """Copy PDFs in a seeded order until `requested_pages` is reached, and return the number of pages copied."""
    paths = sorted(path for path in source_directory.iterdir() if path.suffix.lower() == ".pdf")
    random.Random(seed).shuffle(paths)
    page_count = 0
    while paths and (requested_pages is None or page_count < requested_pages):
        page_count += len(pypdfium2.PdfDocument(shutil.copy(paths.pop(), target)))
    return page_count


def time_module(*command):
    started = time.monotonic()
    process = subprocess.run([sys.executable, "-m", *map(str, command)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("folder", type=Path, help="a directory of PDFs")
    parser.add_argument("--pages", type=int, help="use a sample of about this many pages")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    flags, peers = COMPARISONS[arguments.comparison]
    with tempfile.TemporaryDirectory() as work_directory:
        docs = Path(work_directory, "docs")
        docs.mkdir()
        page_count = copy_sample(arguments.folder, docs, arguments.pages, arguments.seed)
        print(f"{len(list(docs.iterdir()))} PDFs, {page_count:,} pages")
        corpuscle_seconds = time_module("corpuscle", "ingest", docs, "--corpus", f"{work_directory}/corpus", *flags)
        print(f"corpuscle: {corpuscle_seconds:.1f} s, {page_count / corpuscle_seconds:.1f} pages/s", flush=True)
        for mode, target_speedup in peers.items():
            peer_seconds = time_module("benchmarks.stock_recipe", mode, docs, f"{work_directory}/{mode}")
            written = pl.read_parquet(f"{work_directory}/{mode}/*.parquet", columns=["path"])["path"]
            print(
                f"stock, {mode}: {peer_seconds:.1f} s, {page_count / peer_seconds:.1f} pages/s "
                f"({written.n_unique()} files written); "
                f"corpuscle is {peer_seconds / corpuscle_seconds:.1f}x, target {target_speedup}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
