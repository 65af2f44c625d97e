import json
import logging

import pytest
import typer.main
from typer.testing import CliRunner

from corpuscle import Corpus
from corpuscle.cli.main import app
from tests.support.chat import make_action_reply, make_answer_reply, make_read_call, run_chat_server
from tests.support.files import write_tree
from tests.support.processes import run_cli


def walk_commands(command):
    yield command
    for subcommand in getattr(command, "commands", {}).values():
        yield from walk_commands(subcommand)


def test_every_command_has_exactly_one_verbose_option():
    for command in walk_commands(typer.main.get_command(app)):
        flags = [flag for parameter in command.params for flag in parameter.opts]
        expected_short_count = 0 if command.name == "grep" else 1
        assert (flags.count("-v"), flags.count("--verbose")) == (expected_short_count, 1), command.name


def test_grep_rejects_short_verbose_flag():
    """Users expect `grep -v` to invert the match, so it must not silently return the matches."""
    result = CliRunner().invoke(app, ["grep", "-v", "text"])
    assert result.exit_code == 2
    assert "No such option" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_count"),
    [(["-v", "ls"], 1), (["ls", "--verbose"], 1), (["-v", "ls", "-v"], 1), (["ls"], 0)],
)
def test_verbose_prints_package_records_once_on_stderr(corpus, view_of, monkeypatch, arguments, expected_count):
    view = view_of({"a.txt": "text"})

    def log_and_get_view(*_):
        logging.getLogger("corpuscle.example").debug("own record")
        logging.getLogger("other_library").info("foreign record")
        return view

    monkeypatch.setattr(Corpus, "view", log_and_get_view)
    result = CliRunner().invoke(app, [*arguments, "--corpus", corpus.store.uri, "--json"])
    assert json.loads(result.stdout)["total"] == 1
    assert result.stderr.count("DEBUG corpuscle.example: own record") == expected_count
    assert "foreign record" not in result.stderr
    assert not logging.getLogger("corpuscle").handlers


def test_verbose_commands_log_no_document_text_or_secret(tmp_path):
    sentence = "The zanzibar covenant expires in March."
    source = write_tree(tmp_path / "docs", {"a.txt": sentence})
    secrets = {"CORPUSCLE_TOKEN": "service-token-0123456789abcdef", "CORPUSCLE_LLM_API_KEY": "api-key-0123456789"}
    failures = [(503, {"error": f"cannot process {sentence} with {secrets['CORPUSCLE_LLM_API_KEY']}"})]

    def handle_request(request):
        if failures:
            return failures.pop()
        return (
            make_action_reply(make_read_call("/docs/a.txt"))
            if len(request["messages"]) == 2
            else make_answer_reply("In March.", sentence)
        )

    def run_verbose(*arguments):
        process = run_cli("-v", *arguments, "--corpus", tmp_path / "corpus", "--json", env=secrets)
        assert process.returncode == 0, process.stderr
        json.loads(process.stdout)
        return process.stderr

    log = run_verbose("ingest", source, "--no-vectors") + run_verbose("search", "expires", "--mode", "keyword")
    with run_chat_server(handle_request) as url:
        log += run_verbose("ask", "When does it expire?", "--llm-url", url)
    assert "a chat request failed in attempt 1 (status 503)" in log
    assert "stamina" not in log
    for confidential_text in ("zanzibar", *secrets.values()):
        assert confidential_text not in log
