"""Times every feature through each interface that offers it.

    python -m benchmarks.interfaces CORPUS [--through python cli http mcp web upkeep]

CORPUS is a local corpus whose source still exists. The benchmark runs on a hard-linked copy in a sibling directory,
with a separate cache. The chat model is a mock with no latency.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, urlencode

import httpx
import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from benchmarks import commands
from benchmarks.features import ArgumentSampler, generate_mock_reply
from corpuscle import Corpus
from corpuscle.query.cache_warming import warm_cache
from corpuscle.schemas.settings import Settings
from tests.support.chat import run_chat_server
from tests.support.processes import CORPUSCLE, find_free_port, is_responding, run_server_process
from tests.support.service import OPERATOR_TOKEN, make_auth_headers

INTERFACES = ("python", "cli", "http", "mcp", "web", "upkeep")
COLUMNS = ("python", "cli", "cli MB", "http", "mcp", "web")
_SECONDS_PER_CELL = 1.5


class InterfaceTimer:
    def __init__(self, corpus, work_directory, seed, repeats):
        self.corpus = corpus
        self.work_directory = work_directory
        self.repeats = repeats
        self.cells = defaultdict(dict)
        self.time_command("first search, with an empty cache", "search", "what was agreed")
        warm_cache(corpus.view())
        self.features = ArgumentSampler(corpus.view(), seed)

    def time_call(self, feature, interface, function, draw=tuple, repeats=None):
        """Record the median ms of calls within `_SECONDS_PER_CELL`, excluding the first unless it is alone."""
        times = []
        max_calls = repeats or self.repeats + 1
        while len(times) < max_calls and (len(times) < 2 or sum(times[1:]) < _SECONDS_PER_CELL):
            arguments = draw()
            started = time.perf_counter()
            result = function(arguments)
            times.append(time.perf_counter() - started)
        self.cells[feature][interface] = 1000 * statistics.median(times[1:] or times)
        return result

    def time_command(self, feature, *arguments):
        command_result = commands.run_command(*arguments)
        self.cells[feature] |= {"cli": 1000 * command_result.seconds, "cli MB": command_result.peak_bytes / 1e6}
        return command_result.result

    def write_file(self, name, content):
        path = self.work_directory / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def time_python(self):
        corpus = self.corpus
        view = self.corpus.view()
        features = self.features

        def time_feature(feature, *call_arguments, **options):
            return self.time_call(feature, "python", *call_arguments, **options)

        for label, (tool, draw) in features.build_tool_calls().items():
            time_feature(label, lambda arguments, tool=tool: getattr(view, tool)(**arguments), draw)
        saved = time_feature("ask", view.ask, features.draw_question)
        time_feature("recheck", lambda _: view.recheck(saved.id))
        time_feature("terms", corpus.terms, features.draw_terms)
        time_feature("tag", lambda path: corpus.tag("responsive", path), features.draw_path)
        time_feature("documents", lambda _: corpus.documents(limit=100))
        time_feature("snapshots", lambda _: corpus.snapshots())
        time_feature("diff", lambda _: corpus.diff(1))
        time_feature("write", lambda note: corpus.write(*note), features.draw_note, repeats=3)

    def time_cli(self):
        features = self.features
        for label, (tool, draw) in features.build_tool_calls().items():
            arguments = draw()
            if str(first := next(iter(arguments.values()), "")).startswith("-"):
                first = first.lstrip("-") or "the"
            options = [f"--{name}={value}" for name, value in list(arguments.items())[1:]]
            self.time_command(label, tool, *filter(None, [first]), *options)
        self.time_command("recheck", "recheck", self.time_command("ask", "ask", features.draw_question())["id"])
        self.time_command("scan", "scan", "names a fee", "--in", features.draw_path())
        sheet = self.write_file(
            "questions.jsonl", "\n".join(json.dumps({"question": features.draw_question()}) for _ in range(10))
        )
        self.time_command("batch", "batch", sheet, "--out", self.work_directory / "answers.csv")
        self.time_command("terms", "terms", self.write_file("terms.txt", "\n".join(features.draw_terms())))
        self.time_command("tag", "tag", "responsive", features.draw_path())
        self.time_command("documents", "documents", "--limit", "100")
        self.time_command("sample", "sample", "--found", "responsive", "--out", self.work_directory / "sample.csv")
        self.time_command(
            "produce", "produce", "--tag", "responsive", "--out", self.work_directory / "volumes", "--prefix", "BENCH"
        )
        self.time_command("write", "write", *features.draw_note())
        path, data = features.draw_upload()
        self.time_command("upload", "upload", self.write_file("upload.pdf", data), path)

    def time_http(self, url):
        features = self.features
        with httpx.Client(base_url=f"{url}/v1", headers=make_auth_headers(OPERATOR_TOKEN), timeout=600) as client:

            def time_feature(feature, route, draw, **options):
                def post_json(body):
                    return client.post(route, json=body).raise_for_status().json()

                return self.time_call(feature, "http", post_json, draw, **options)

            def upload_file(file):
                client.post("upload", params={"path": file[0]}, content=file[1]).raise_for_status()

            for label, (tool, draw) in features.build_tool_calls().items():
                time_feature(label, tool, draw)
            saved = time_feature("ask", "ask", lambda: {"question": features.draw_question()})
            time_feature("recheck", "recheck", lambda: {"answer": saved["id"]})
            time_feature(
                "scan",
                "scan",
                lambda: {"criterion": features.draw_question(), "folder": features.draw_path()},
                repeats=2,
            )
            time_feature(
                "batch", "batch", lambda: {"questions": [features.draw_question() for _ in range(10)]}, repeats=2
            )
            time_feature("terms", "terms", lambda: {"terms": features.draw_terms()})
            time_feature("tag", "tag", lambda: {"tag": "responsive", "paths": [features.draw_path()]})
            yield  # writes run last, because the background work that they trigger would slow other calls
            time_feature(
                "write", "write", lambda: dict(zip(("path", "text"), features.draw_note(), strict=True)), repeats=3
            )
            self.time_call("upload", "http", upload_file, features.draw_upload, repeats=3)

    def time_mcp(self, url):
        from anyio.from_thread import start_blocking_portal

        with start_blocking_portal() as portal, ExitStack() as stack:
            http_client = httpx2.AsyncClient(headers=make_auth_headers(OPERATOR_TOKEN), timeout=600)
            connection = Client(streamable_http_client(f"{url}/mcp", http_client=http_client))
            client = stack.enter_context(portal.wrap_async_context_manager(connection))

            def call_tool(tool, arguments):
                if (result := portal.call(client.call_tool, tool, arguments)).is_error:
                    raise RuntimeError(result.content[0].text)

            ask_call = {"ask": ("ask", lambda: {"question": self.features.draw_question()})}
            for label, (tool, draw) in (self.features.build_tool_calls() | ask_call).items():
                self.time_call(label, "mcp", lambda arguments, tool=tool: call_tool(tool, arguments), draw)

    def time_web(self, url):
        """Time each page in Chromium, from navigation until the first result is visible."""
        from playwright.sync_api import sync_playwright

        features = self.features
        queries = self.features.queries
        offline_flags = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline_flags).new_page()
            page.add_init_script(f"sessionStorage.setItem('corpuscle.token', '{OPERATOR_TOKEN}')")
            page.set_default_timeout(120_000)
            results = (
                page.get_by_role("list", name="Results").get_by_role("listitem").or_(page.get_by_text("No results"))
            )

            def time_feature(feature, address, expected_element, after_load=lambda: None):
                def draw_address():
                    page.goto("about:blank")
                    return address()

                def load_page(address):
                    page.goto(f"{url}/#{address}")
                    after_load()
                    expected_element.first.wait_for()

                self.time_call(feature, "web", load_page, draw_address, repeats=4)

            def create_search_sampler(query, **mode):
                return lambda: f"/search?{urlencode({'q': query(), **mode})}"

            def draw_page_address():
                page_number = queries.rng.randint(1, features.page_count)
                return f"/search?{urlencode({'open': features.longest_path, 'page': page_number})}"

            files = page.get_by_role("table", name="Files").locator("tbody bdi")
            time_feature("ls", lambda: f"/browse{quote(features.largest_directory)}", files)
            time_feature("grep", create_search_sampler(queries.draw_literal_pattern, mode="regex"), results)
            time_feature("keyword search", create_search_sampler(queries.draw_short_query, mode="keyword"), results)
            time_feature("search", create_search_sampler(queries.draw_sentence), results)
            time_feature("read", draw_page_address, page.locator(".panel .body [data-line]"))
            click_ask = page.get_by_role("button", name="Ask").click
            time_feature(
                "ask",
                lambda: f"/ask?{urlencode({'q': features.draw_question()})}",
                page.get_by_role("region", name="Answer"),
                click_ask,
            )

    def time_server(self, interfaces):
        port = find_free_port()
        url = f"http://127.0.0.1:{port}"
        started = time.monotonic()
        command = [*CORPUSCLE, "serve", "--port", port]
        with run_server_process(
            command, lambda: is_responding(f"{url}/healthz"), {"CORPUSCLE_TOKEN": OPERATOR_TOKEN}
        ) as process:
            self.cells["serve"]["cli"] = 1000 * (time.monotonic() - started)
            http_phases = self.time_http(url) if "http" in interfaces else iter([None])
            next(http_phases)
            for name in {"mcp", "web"}.intersection(interfaces):
                getattr(self, f"time_{name}")(url)
            next(http_phases, None)
            self.cells["serve"]["cli MB"] = (
                sum(map(commands.get_private_bytes, commands.list_process_tree(process.pid))) / 1e6
            )

    def time_maintenance(self):
        target_path = self.features.draw_path()
        self.time_command("refresh, with nothing changed", "refresh", "--no-vectors")
        self.time_command("users add", "users", "add", "reader")
        self.time_command("share", "share", self.features.largest_directory, "--with", "reader")
        self.time_command("first search as a user", "search", "what was agreed", "--as", "reader")
        self.time_command("snapshots", "snapshots")
        self.time_command("diff", "diff", 1)
        self.time_command("hold", "hold", target_path)
        commands.run_command("hold", target_path, "--release")
        self.time_command("rollback", "rollback", self.corpus.view().snapshot.number - 1)
        for name in ("verify", "compact", "gc"):
            self.time_command(name, name)
        self.time_command("purge", "purge", target_path)


def measure_interfaces(location, interfaces=INTERFACES, seed=0, repeats=15):
    """Return milliseconds, and peak megabytes for commands, by feature and interface."""
    models = Settings().cache_directory / "models"
    original_environment = dict(os.environ)
    with tempfile.TemporaryDirectory(dir=location.parent) as name, run_chat_server(generate_mock_reply) as llm_url:
        cache = Path(name, "cache")
        cache.mkdir()
        (cache / "models").symlink_to(models)
        copy = shutil.copytree(location, f"{name}/corpus", copy_function=os.link)
        os.environ.update(CORPUSCLE_CACHE_DIR=str(cache), CORPUSCLE_CORPUS=copy, CORPUSCLE_LLM_URL=llm_url)
        try:
            timings = InterfaceTimer(Corpus(), Path(name), seed, repeats)
            for interface in ("python", "cli"):
                if interface in interfaces:
                    getattr(timings, f"time_{interface}")()
            if {"http", "mcp", "web"}.intersection(interfaces):
                timings.time_server(interfaces)
            if "upkeep" in interfaces:
                timings.time_maintenance()
        finally:
            os.environ.clear()
            os.environ.update(original_environment)
            print_report(timings.cells)
    return timings.cells


def format_number(value):
    return "" if value is None else f"{value:,.{0 if value >= 10 else 1}f}"


def print_report(cells):
    print(f"| ms | {' | '.join(COLUMNS)} |\n|---|{'---|' * len(COLUMNS)}")
    for feature, row in cells.items():
        print(f"| {feature} | {' | '.join(format_number(row.get(column)) for column in COLUMNS)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    arguments = parser.parse_args()
    print(f"seed {arguments.seed}")
    measure_interfaces(arguments.corpus.resolve(), arguments.through, arguments.seed)


if __name__ == "__main__":
    main()
