"""Checks the manual: its examples run, the names in it exist, and its generated pages are up to date."""

import json
import re
import shlex
import shutil
import socket
import tomllib
from contextlib import ExitStack
from dataclasses import replace

import openpyxl
import pytest
import typer.main
from huggingface_hub import constants

from corpuscle import Corpus
from corpuscle.cli.main import app
from corpuscle.ray_jobs.cluster import connect_to_ray
from corpuscle.schemas.settings import Settings
from scripts.write_reference import RENDERERS, render_page
from tests.support.chat import make_action_reply, make_answer_reply, make_read_call, run_chat_server
from tests.support.files import EXAMPLES
from tests.support.pages import PAGES, ROOT, parse_blocks, run_blocks
from tests.support.processes import find_free_port
from tests.support.s3 import upload_tree
from tests.support.service import build_test_api, serve_on_loopback

MANUAL = [page for page in PAGES if page.name != "benchmarks.md"]
CLI = typer.main.get_command(app)
OTHER_PROGRAMS_OPTIONS = {"--api-key", "--target", "--data-binary", "--pool", "--help"}
PAGES_WITH_EXAMPLES = [page for page in MANUAL if any(block.is_executable for block in parse_blocks(page))]
# These pages create the corpus themselves. The others start with `examples` already ingested.
PAGES_WITHOUT_CORPUS = {"README.md", "tutorial.md"}


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


# Words of the question, the file to read, the answer, and its quote.
SCRIPTED_ANSWERS = [
    ("escrow agent", "escrow-agreement.pdf", "Quillon Trust Company", "The escrow agent is Quillon Trust Company."),
    ("purchase price", "amendment-1.pdf", "$17,650,000", "The purchase price is reduced to $17,650,000."),
]


def generate_reply(request):
    """Classify a scan window by its words, or answer one of the manual's questions from `SCRIPTED_ANSWERS`."""
    schema = json.dumps(request["response_format"])
    messages = [message["content"] for message in request["messages"]]
    if '"verdict"' in schema and '"actions"' not in schema:
        match = re.search(r"(The|a lower) purchase price[^\n]*", messages[1])
        return {"verdict": "relevant", "quote": match[0]} if match else {"verdict": "skip"}
    if '"unit"' in schema:
        return {"value": 17_650_000, "unit": "USD"}
    question = re.findall(r"Question: (.*)", "\n".join(messages))[-1]
    for words, name, text, quote in SCRIPTED_ANSWERS:
        if words in question:
            path = re.search(rf"/\S*{name}", "\n".join(messages))[0]
            return (
                make_answer_reply(text, quote, path=path)
                if '"citations"' in schema and len(messages) > 2
                else make_action_reply(make_read_call(path))
            )
    return {"not_found": "It is not stated."}


@pytest.fixture(scope="module")
def llm_url(s3_environment):
    """The URL of a scripted chat server. All pages share one Ray instance."""
    with run_chat_server(generate_reply) as url, connect_to_ray():
        yield url


@parametrize_pages(PAGES_WITH_EXAMPLES)
def test_examples_run_and_print_expected_output(page, llm_url, bucket, deal_room, tmp_path, monkeypatch):
    working_directory = tmp_path / "checkout"
    port = find_free_port()
    shutil.copytree(EXAMPLES, working_directory / "examples")
    upload_tree(EXAMPLES, f"{bucket}/archive")
    if page.name not in PAGES_WITHOUT_CORPUS:
        shutil.copytree(deal_room.store.uri, working_directory / ".corpuscle")
    monkeypatch.setenv("CORPUSCLE_LLM_URL", llm_url)
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    addresses = {"s3://firm": bucket, "http://gpu-1:8000/v1": llm_url, "127.0.0.1:8000": f"127.0.0.1:{port}"}
    blocks = [
        replace(block, code=re.sub("|".join(addresses), lambda match: addresses[match[0]], block.code))
        for block in parse_blocks(page)
    ]

    def intercept(arguments):
        if "--coded" in arguments:
            mark_sample_responsive(arguments[-1])
        if arguments == ["serve"]:  # test_main_job.py runs it on Ray Serve
            with monkeypatch.context() as patch:
                patch.setattr(
                    socket, "create_server", lambda _, create=socket.create_server: create(("127.0.0.1", port))
                )
                return servers.enter_context(serve_on_loopback(build_test_api(Corpus())))
        return False

    with ExitStack() as servers:
        outputs = iter(run_blocks([block for block in blocks if block.is_executable], working_directory, intercept))
    for block in blocks:
        if block.is_executable:
            output_lines = [" ".join(line.split()) for line in next(outputs).splitlines()]
        elif block.language == "text":
            for line in block.code.splitlines():
                pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
                assert any(re.fullmatch(pattern, actual) for actual in output_lines), (line, output_lines)


def mark_sample_responsive(path):
    workbook = openpyxl.load_workbook(path)
    header, *rows = workbook.active.iter_rows()
    for row in rows:
        row[[cell.value for cell in header].index("responsive")].value = "yes"
    workbook.save(path)


def resolve_command(words):
    command = CLI
    while words and words[0] in getattr(command, "commands", ()):
        command = command.commands[words[0]]
        words = words[1:]
    return command, words


def collect_options(command):
    options = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    return options.union(*map(collect_options, getattr(command, "commands", {}).values()))


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@parametrize_pages(MANUAL)
def test_unexecuted_blocks_name_existing_commands_and_files(page):
    for block in parse_blocks(page):
        assert block.language in ("sh", "python", "text", "toml", "json", "mermaid")
        if block.language == "toml":
            Settings(**tomllib.loads(block.code))
        elif block.language == "json":
            for server in json.loads(block.code)["mcpServers"].values():
                parse_command(server.get("args", ["serve"]))
        elif block.language == "sh" and not block.is_executable:
            for line in block.code.replace("\\\n", " ").splitlines():
                program, *words = shlex.split(line, comments=True)
                if program == "corpuscle":
                    parse_command(words)
                elif program == "make":
                    assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
    for path in re.findall(r"\b(?:infra|tests|scripts|src)/[\w./-]*\w", page.read_text()):
        assert (ROOT / path).exists(), path


def parse_command(words):
    command, arguments = resolve_command(words)
    assert command is not CLI, words
    command.make_context(command.name, arguments)


@parametrize_pages(MANUAL)
def test_options_in_prose_exist(page):
    for span in re.findall(r"`([^`]+)`", read_prose(page)):
        command, _ = resolve_command(span.removeprefix("corpuscle ").split())
        assert command is not CLI or not span.startswith("corpuscle "), span
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]+", span)) <= collect_options(command) | OTHER_PROGRAMS_OPTIONS, (
            span
        )


def test_every_command_is_in_a_hand_written_page():
    text = "\n".join(page.read_text() for page in MANUAL if page not in RENDERERS)
    assert [name for name in CLI.commands if not re.search(rf"(`|corpuscle ){name}\b", text)] == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@parametrize_pages(PAGES)
def test_link_targets_exist(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", read_prose(page))):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in list_anchors(target), f"{name}#{anchor}"


def test_pages_named_in_source_exist():
    for path in [*(ROOT / "src").rglob("*.py"), *(ROOT / "infra").rglob("*.yaml")]:
        for name in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", path.read_text()):
            assert (ROOT / name).exists(), f"{path} names {name}"


@parametrize_pages(list(RENDERERS))
def test_generated_page_is_up_to_date(page):
    assert page.read_text() == render_page(page), f"{page.name} is stale; run `make docs`"


def test_every_setting_has_a_description():
    assert [name for name, field in Settings.model_fields.items() if not field.description] == []


def test_settings_page_lists_every_setting_once_with_its_default():
    page = (ROOT / "docs/reference/settings.md").read_text()
    rows = re.findall(r"^\| `([a-z]\w+)` \| `?([^ `]+)", page, re.MULTILINE)
    assert sorted(name for name, _ in rows) == sorted(Settings.model_fields)
    for name, documented_default in rows:
        default = Settings.model_fields[name].default
        if type(default) in (int, float, str, bool):
            assert documented_default.lower() == str(default).lower(), name


def test_readme_links_to_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"({page.relative_to(ROOT)})" not in readme.read_text()] == []
