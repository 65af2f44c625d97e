"""Times the tools, through the Python API, against ripgrep, find and LanceDB on the same files and cores."""

import argparse
import random
import subprocess

import lancedb
import numpy as np

from benchmarks.million_setup import generate_vectors
from benchmarks.queries import QuerySampler, format_percentiles, print_comparison, time_calls
from corpuscle import Corpus
from corpuscle.query.cache_warming import warm_cache
from corpuscle.query.search import retrieval
from corpuscle.utils.paths import get_descendant_bounds

TOP = 10
TARGET_RECALL = 0.95


def count_output_lines(*command):
    return subprocess.run(command, capture_output=True).stdout.count(b"\n")


def compare_totals(totals, peer_totals):
    pairs = list(zip(totals, peer_totals, strict=False))
    return f"{len(pairs)} totals equal the peer's" if all(a == b for a, b in pairs) else f"TOTALS DIFFER: {pairs}"


def time_files(view, source, queries, count, peer_count):
    """Time the file tools. ripgrep takes seconds per pattern, so it runs only the first few, in its fastest mode."""
    count_output_lines("rg", "--no-config", "-l", "warming up", source)
    for name, draw, target in [
        ("a literal", queries.draw_literal_pattern, 100),
        ("a common word", queries.draw_common_word, 2),
        ("no literal", queries.draw_nonliteral_pattern, 2),
    ]:
        patterns = [draw() for _ in range(count if target > 2 else count // 10)]
        corpuscle_times, _ = time_calls(view.grep, patterns)
        counting_times, totals = time_calls(lambda pattern: view.grep(pattern, total=True).total, patterns)
        peer_patterns = patterns[: peer_count if target > 2 else peer_count // 2]
        peer_times, expected = time_calls(
            lambda pattern: count_output_lines("rg", "--no-config", "-l", "-e", pattern, source), peer_patterns
        )
        print_comparison(f"grep, {name}: first page", corpuscle_times, peer_times, target)
        print_comparison(
            f"grep, {name}: with the total", counting_times, peer_times, target, compare_totals(totals, expected)
        )
    patterns = [queries.draw_glob() for _ in range(count)]
    corpuscle_times, totals = time_calls(lambda pattern: view.glob(pattern).total, patterns)
    peer_times, expected = time_calls(
        lambda pattern: count_output_lines("find", source, "-name", pattern), patterns[:peer_count]
    )
    print_comparison("glob", corpuscle_times, peer_times, 10, compare_totals(totals, expected))
    directories = [queries.draw_directory(queries.rng.choice([0.05, 0.001])) for _ in range(count)]
    for name, call, inputs in [
        ("ls by date", lambda directory: view.ls(directory, sort="date"), directories),
        ("tree", view.tree, directories),
        ("find", view.find, [queries.draw_short_query() for _ in range(count)]),
        ("read", view.read, queries.rng.sample(view.catalog.paths.to_list(), count)),
    ]:
        call(inputs[0])
        print(f"| {name} | {format_percentiles(time_calls(call, inputs)[0])} | | | | |", flush=True)


def load_passage_texts(view, selection, ranked):
    """Load each chunk's path and text, which the LanceDB queries also return."""
    return [
        (
            view.catalog.paths[selection.find_document_rows(passage.document_index)[0]],
            view.read_document_text(passage.document_index)[passage.start : passage.start + passage.length],
        )
        for passage, _ in ranked
    ]


def filter_by_bounds(search, bounds):
    return search.where("path >= '{}' AND path < '{}'".format(*bounds), prefilter=True) if bounds else search


def time_bm25(view, table, queries, count):
    def search_chunks(query):
        return load_passage_texts(
            view,
            view.select_files(),
            retrieval.search_bm25(view.select_files(), retrieval.compute_text_weights(view, query), TOP),
        )

    def search_peer(query):
        return (
            table.search(query.replace('"', " "), query_type="fts")
            .select(["path", "text", "_score"])
            .limit(TOP)
            .to_arrow()
        )

    def call_search_tool(query):
        return view.search(query, mode="keyword", rerank=False)

    for name, draw in [("short", queries.draw_short_query), ("sentence", queries.draw_sentence)]:
        for call in (search_chunks, search_peer, call_search_tool):
            time_calls(call, [draw() for _ in range(count)])
        texts = [draw() for _ in range(count)]
        peer_times = time_calls(search_peer, texts)[0]
        print_comparison(f"keyword, {name}: best chunks", time_calls(search_chunks, texts)[0], peer_times, 2)
        print_comparison(f"keyword, {name}: `search`", time_calls(call_search_tool, texts)[0], peer_times, 2)


def find_exact_neighbours(selection, vectors):
    """Return the exact nearest neighbours of each vector, as (document index, start) pairs."""
    candidate_lists = [[] for _ in vectors]
    for part in selection.parts:
        chunks = part.segment.chunk_columns
        for rows in np.array_split(part.chunks.to_indexes(), part.chunks.size // 50_000 + 1):
            scores = vectors @ part.segment.vectors[rows].astype(np.float32).T
            for candidates, query_scores in zip(candidate_lists, scores, strict=True):
                top = np.argpartition(-query_scores, min(TOP, len(query_scores) - 1))[:TOP]
                candidates += zip(
                    query_scores[top],
                    chunks["document"][rows[top]] + part.document_offset,
                    chunks["start"][rows[top]],
                    strict=True,
                )
    return [{entry[1:] for entry in sorted(candidates, reverse=True)[:TOP]} for candidates in candidate_lists]


def compute_recall(neighbours, expected_sets):
    return np.mean(
        [len(set(actual) & expected) / TOP for actual, expected in zip(neighbours, expected_sets, strict=True)]
    )


def time_vectors(view, table, bounds, vectors):
    """Time vector search, and return LanceDB's fastest settings that reach `TARGET_RECALL`."""
    where = [f"path>={bounds[0]}", f"path<{bounds[1]}"] if bounds else None
    expected_sets = find_exact_neighbours(view.select_files(where=where), vectors)

    def search_corpuscle(vector):
        selection = view.select_files(where=where)
        ranked = retrieval.search_vectors(selection, vector, TOP)
        load_passage_texts(view, selection, ranked)
        return [(passage.document_index, passage.start) for passage, _ in ranked]

    def search_peer(vector, probes, refine):
        search = table.search(vector).select(["path", "text", "document", "start", "_distance"]).limit(TOP)
        neighbours = filter_by_bounds(search.nprobes(probes).refine_factor(refine), bounds).to_arrow()
        return list(zip(neighbours["document"].to_pylist(), neighbours["start"].to_pylist(), strict=True))

    # LanceDB stores a duplicate only under its first path, so its ground truth comes from an exhaustive search of it.
    peer_expected_sets = [set(search_peer(vector, 10**4, 20)) for vector in vectors] if bounds else expected_sets
    trials = []
    for refine in (3, 6):
        for probes in (4, 6, 9, 13, 20, 30, 45, 70, 100, 150, 220, 330, 500, 1000):
            if (
                compute_recall(
                    [search_peer(vector, probes, refine) for vector in vectors[:20]], peer_expected_sets[:20]
                )
                >= TARGET_RECALL - 0.02
            ):
                times, neighbours = time_calls(
                    lambda vector, options=(probes, refine): search_peer(vector, *options), vectors
                )
                if (peer_recall := compute_recall(neighbours, peer_expected_sets)) >= TARGET_RECALL:
                    trials.append((np.median(times), times, peer_recall, (probes, refine)))
                    break
    _, peer_times, peer_recall, settings = min(trials, key=lambda entry: entry[0])
    time_calls(search_corpuscle, -vectors)
    times, neighbours = time_calls(search_corpuscle, vectors)
    file_fraction = view.select_files(where=where).row_set.size / len(view.catalog.paths)
    note = (
        f"recall {compute_recall(neighbours, expected_sets):.3f}; "
        f"LanceDB {peer_recall:.3f} at nprobes, refine = {settings}"
    )
    print_comparison(f"vectors, {file_fraction:.0%} of the files", times, peer_times, 5, note)
    return settings


def time_hybrid(view, table, queries, count, settings):
    def search_peer(call):
        search = (
            table.search(query_type="hybrid")
            .vector(retrieval.embed_query(view, call[0]))
            .text(call[0].replace('"', " "))
        )
        search = search.select(["path", "text"]).limit(TOP).nprobes(settings[0]).refine_factor(settings[1])
        return filter_by_bounds(search, get_descendant_bounds(call[1])).to_arrow()

    def call_search_tool(call):
        return view.search(*call, rerank=False)

    # Each system gets separate queries, so that neither benefits from cached embeddings.
    draws = [
        [
            (queries.draw_short_query() + " " + queries.draw_short_query(), queries.draw_directory(0.01))
            for _ in range(count)
        ]
        for _ in range(4)
    ]
    _, _, corpuscle_times, peer_times = (
        time_calls(call, calls)[0] for call, calls in zip([call_search_tool, search_peer] * 2, draws, strict=True)
    )
    print_comparison("hybrid in a folder of 1%: `search`", corpuscle_times, peer_times, 2, "both embed the query")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="prepared by benchmarks.million_setup")
    parser.add_argument("source", help="the files that it was ingested from")
    parser.add_argument("peer", help="the LanceDB directory")
    parser.add_argument("--only", nargs="+", default=["files", "words", "vectors"])
    parser.add_argument("--queries", type=int, default=60)
    parser.add_argument("--peer-queries", type=int, default=6, help="for ripgrep and find")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    arguments = parser.parse_args()
    view = Corpus(arguments.corpus).view()
    warm_cache(view)
    queries = QuerySampler(view, arguments.seed)
    count = arguments.queries
    print(f"{len(view.catalog.paths):,} files, {len(view.segments)} segments, seed {arguments.seed}; ms, p50 / p95")
    print("| Operation | Corpuscle | Peer | Ratio | Target | |\n|---|---|---|---|---|---|")
    if "files" in arguments.only:
        time_files(view, arguments.source, queries, count, arguments.peer_queries)
    table = lancedb.connect(arguments.peer).open_table("chunks")
    for index in table.list_indices():
        table.prewarm_index(index.name)
    if "words" in arguments.only:
        time_bm25(view, table, queries, count)
    if "vectors" in arguments.only:
        vectors = generate_vectors(count, view.snapshot.embedder.dimensions, arguments.seed)
        first_third = "/", view.catalog.paths[int(0.3 * len(view.catalog.paths))]
        for bounds in (None, first_third, get_descendant_bounds(queries.draw_directory(0.01))):
            settings = time_vectors(view, table, bounds, vectors)
        time_hybrid(view, table, queries, count, settings)


if __name__ == "__main__":
    main()
