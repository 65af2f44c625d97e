"""Times the tools over HTTP and from the command line, and a first query against MinIO with an empty cache."""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.queries import QuerySampler, format_percentiles, time_calls
from corpuscle import Corpus
from corpuscle.corpus.view import TOOLS
from corpuscle.query.cache_warming import warm_cache
from tests.support.processes import CORPUSCLE, find_free_port, is_responding, run_server_process
from tests.support.s3 import run_s3_server, upload_tree

IMPORT_SCRIPT = "import numpy, polars, pyarrow, pydantic_settings, tantivy, typer"


def build_call_samplers(queries):
    return {
        "grep": lambda: ("grep", {"pattern": queries.draw_literal_pattern()}),
        "glob": lambda: ("glob", {"pattern": queries.draw_glob()}),
        "ls": lambda: ("ls", {"path": queries.draw_directory(0.05)}),
        "keyword": lambda: ("search", {"query": queries.draw_short_query(), "mode": "keyword"}),
        "semantic": lambda: ("search", {"query": queries.draw_short_query(), "mode": "semantic"}),
        "hybrid in a folder": lambda: (
            "search",
            {"query": queries.draw_sentence(), "folder": queries.draw_directory(0.01)},
        ),
    }


def round_scores(reply):
    """Round the scores in `reply`: their seventh digit depends on the thread count of the vector product."""
    return re.sub(r'(?<="score":)[-\d.e]+', lambda score: f"{float(score[0]):.3f}", reply)


def measure_memory(process):
    """Return gigabytes, excluding the page cache, of the whole process tree and of its largest process."""
    sizes = []
    for member in [process, *process.children(recursive=True)]:
        kilobytes = re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", Path(f"/proc/{member.pid}/smaps_rollup").read_text())
        sizes.append(sum(map(int, kilobytes)) * 1024 / 1e9)
    return sum(sizes), max(sizes)


def time_http(view, queries, count, shards):
    port = find_free_port()
    samplers = build_call_samplers(queries)
    url = f"http://127.0.0.1:{port}"
    command = [*CORPUSCLE, "serve", "--port", port, "--corpus", view.uri, "--shards", shards]
    with (
        run_server_process(
            command, lambda: is_responding(f"{url}/healthz"), {"CORPUSCLE_TOKEN": "benchmark"}
        ) as process,
        httpx.Client(base_url=f"{url}/v1", headers={"Authorization": "Bearer benchmark"}, timeout=200) as client,
    ):

        def call_remote(call):
            return client.post(call[0], json=call[1]).raise_for_status().text

        def call_local(call):
            return TOOLS[call[0]](view, call[1])

        print(f"| {shards} shards | Python | HTTP | Added | Same result |\n|---|---|---|---|---|")
        all_calls = []
        expected = []
        for name, draw in samplers.items():
            for call in (call_local, call_remote):
                time_calls(call, [draw() for _ in range(10)])
            calls = [draw() for _ in range(count)]
            (local_times, results) = time_calls(call_local, calls)
            (remote_times, texts) = time_calls(call_remote, calls)
            equal_count = sum(
                round_scores(result.model_dump_json()) == round_scores(text)
                for result, text in zip(results, texts, strict=True)
            )
            all_calls = all_calls + calls
            expected = expected + texts
            print(
                f"| {name} | {format_percentiles(local_times)} | {format_percentiles(remote_times)} | "
                f"{format_percentiles(remote_times - local_times)} | {equal_count}/{count} |",
                flush=True,
            )
        order = queries.rng.sample(range(len(all_calls)), len(all_calls))
        with ThreadPoolExecutor(32) as pool:
            (milliseconds,), (texts,) = time_calls(
                lambda _: list(pool.map(call_remote, (all_calls[index] for index in order))), [None]
            )
        mismatch_count = sum(text != expected[index] for index, text in zip(order, texts, strict=True))
        print(
            f"32 clients: {len(texts)} calls, no error, {mismatch_count} wrong, "
            f"{1000 * len(texts) / milliseconds:.0f} per second"
        )
        print(
            "memory: {:.2f} GB in total, {:.2f} GB in the largest process".format(
                *measure_memory(psutil.Process(process.pid))
            )
        )


def time_command(command, **env):
    run = subprocess.run
    return (
        time_calls(lambda _: run(command, check=True, capture_output=True, env=os.environ | env), [None])[0][0] / 1000
    )


def time_commands(view, queries, count):
    rounds = [
        [
            time_command([sys.executable, "-c", IMPORT_SCRIPT]),
            time_command([*CORPUSCLE, "ls", queries.draw_directory(0.05), "--corpus", view.uri]),
            time_command([*CORPUSCLE, "grep", "--corpus", view.uri, "--", queries.draw_literal_pattern()]),
        ]
        for _ in range(count)
    ]
    imports, ls, grep = np.median(rounds, axis=0)
    print(f"imports {imports:.2f} s; ls {ls:.2f} s ({ls / imports:.2f}x); grep {grep:.2f} s ({grep / imports:.2f}x)")


def time_cold_cache(view, queries):
    from corpuscle.storage import s3

    with tempfile.TemporaryDirectory() as work_directory, run_s3_server(f"{work_directory}/minio") as environment:
        os.environ.update(environment)
        s3.get_client().create_bucket(Bucket="cold")
        upload_tree(Path(view.uri), "s3://cold/corpus")
        reference = re.search(r"[A-Z]{3}-\d{7}", view.read_document_at(0).markdown)[0]
        commands = [["ls"], ["grep", reference], ["search", "--mode", "keyword", "--", queries.draw_short_query()]]
        for name, *arguments in commands:
            with tempfile.TemporaryDirectory() as cache:
                command = [*CORPUSCLE, name, "--corpus", "s3://cold/corpus", *arguments]
                cold_seconds, warm_seconds = (time_command(command, CORPUSCLE_CACHE_DIR=cache) for _ in range(2))
                cached_gigabytes = sum(path.stat().st_blocks for path in Path(cache).rglob("*")) * 512 / 1e9
            print(
                f"{name} on an empty cache: {cold_seconds:.1f} s, then {warm_seconds:.2f} s; "
                f"{cached_gigabytes:.2f} GB cached",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a local corpus of files from benchmarks.million_files")
    parser.add_argument("--only", nargs="+", default=["commands", "http", "shards", "cold"])
    parser.add_argument("--queries", type=int, default=40)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    arguments = parser.parse_args()
    view = Corpus(arguments.corpus).view()
    warm_cache(view)
    queries = QuerySampler(view, arguments.seed)
    print(f"{len(view.catalog.paths):,} files, seed {arguments.seed}; ms, p50 / p95")
    parts = {
        "commands": lambda: time_commands(view, queries, 7),
        "http": lambda: time_http(view, queries, arguments.queries, 0),
        "shards": lambda: time_http(view, queries, arguments.queries // 2, 2),
        "cold": lambda: time_cold_cache(view, queries),
    }
    for name in arguments.only:
        parts[name]()


if __name__ == "__main__":
    main()
