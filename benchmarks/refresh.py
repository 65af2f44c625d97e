"""Times two runs of `corpuscle ingest --no-vectors` over an ingested source: one unchanged, and one with 1% changed.

It edits, adds and deletes 1% of the source's files, and then restores them.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks import commands

SCANDIR_SCRIPT = """
import os, sys
directories = [sys.argv[1]]
while directories:
    for entry in os.scandir(directories.pop()):
        directories.append(entry.path) if entry.is_dir() else entry.stat()
"""


def time_command(*command):
    started = time.monotonic()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - started


def time_ingest(label, source, corpus):
    seconds, _, driver_bytes, report = commands.run_command("ingest", source, "--corpus", corpus, "--no-vectors")
    counts = ", ".join(f"{report[name]:,} {name}" for name in ("added", "changed", "removed", "unchanged", "resumed"))
    print(f"{label}: {seconds:.1f} s, driver {driver_bytes / 1e9:.2f} GB ({counts})", flush=True)
    return seconds


@contextmanager
def change_one_percent(source, seed):
    """Temporarily change a random 1% of files: per five, edit three, delete one and add a sibling to one."""
    paths = sorted(f"{directory}/{name}" for directory, _, names in os.walk(source) for name in names)
    sampled_paths = map(Path, random.Random(seed).sample(paths, len(paths) // 100))
    originals = {path: (path.read_bytes(), path.stat()) for path in sampled_paths}
    try:
        for index, (path, (data, _)) in enumerate(originals.items()):
            if index % 5 == 0:
                path.unlink()
            else:
                target = path.with_name(f"new-{path.name}") if index % 5 == 1 else path
                target.write_bytes(data + f"\nAmended, note {seed}-{index}.\n".encode())
        yield
    finally:
        for index, (path, (data, stat)) in enumerate(originals.items()):
            if index % 5 == 1:
                path.with_name(f"new-{path.name}").unlink(missing_ok=True)
            else:
                path.write_bytes(data)
                os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def compare_refresh_times(source, corpus, seed):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "docs").mkdir()
        Path(directory, "docs/a.txt").write_text("one file")
        time_ingest("one file", f"{directory}/docs", f"{directory}/corpus")
        startup_seconds = time_ingest("one file, unchanged", f"{directory}/docs", f"{directory}/corpus")
    rounds = [
        (
            time_command(sys.executable, "-c", SCANDIR_SCRIPT, source),
            time_command("find", source, "-printf", "%p %s %T@ %C@\n"),
            time_ingest("unchanged", source, corpus),
        )
        for _ in range(3)
    ]
    scandir_seconds, find_seconds, refresh_seconds = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"medians: os.scandir {scandir_seconds:.1f} s, find {find_seconds:.1f} s, unchanged {refresh_seconds:.1f} s; "
        f"excluding start-up: "
        f"{(refresh_seconds - startup_seconds) / scandir_seconds:.2f}x os.scandir and "
        f"{(refresh_seconds - startup_seconds) / find_seconds:.2f}x find, target 1.5x"
    )
    with change_one_percent(source, seed):
        time_ingest("1% changed", source, corpus)


def measure_repeated_refreshes(source, corpus, refresh_count=100, seed=0, vectors=True):
    """Refresh `refresh_count` times, each after editing four text files, adding two, renaming one and deleting one.

    The source is not restored. Returns the seconds per refresh, excluding Python, Prefect and Ray start-up.
    """
    from corpuscle import Corpus
    from corpuscle.flows.refresh_stages import IngestPipeline, IngestRequest
    from corpuscle.ingest.executor import LocalExecutor

    settings = Corpus(corpus).settings
    rng = random.Random(seed)
    durations = []
    request = IngestRequest(str(source), vectors=vectors)
    IngestPipeline(settings, request).run_stages(LocalExecutor())
    paths = sorted(
        f"{directory}/{name}"
        for directory, _, names in os.walk(source)
        for name in names
        if name.endswith((".txt", ".md"))
    )
    for refresh_index in range(refresh_count):
        sampled_paths = [Path(paths.pop(rng.randrange(len(paths)))) for _ in range(8)]
        edited = sampled_paths[:4]
        copied = sampled_paths[4:6]
        renamed = sampled_paths[6]
        deleted = sampled_paths[7]
        added = [
            path.with_name(f"night-{seed}-{refresh_index}-{index}{path.suffix}")
            for index, path in enumerate(sampled_paths[4:7])
        ]
        for old_path, new_path in zip([*edited, *copied], [*edited, *added[:2]], strict=True):
            new_path.write_bytes(
                old_path.read_bytes() + f"\nAmended on night {seed}-{refresh_index}, in {new_path.name}.\n".encode()
            )
        renamed.rename(added[2])
        deleted.unlink()
        paths += map(str, [*edited, *copied, *added])
        started = time.monotonic()
        IngestPipeline(settings, request).run_stages(LocalExecutor())
        durations.append(time.monotonic() - started)
    return durations


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a directory, such as the output of benchmarks.million_files")
    parser.add_argument("corpus")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    compare_refresh_times(arguments.source, arguments.corpus, arguments.seed)


if __name__ == "__main__":
    main()
