import json
import sys

import pytest

from corpuscle.cli.main import main
from corpuscle.corpus.view import TOOLS
from corpuscle.models.encoders.model_cache import DEFAULT_EMBEDDER
from tests.support.chat import answer_price_question, run_chat_server
from tests.support.files import EXAMPLES, write_tree
from tests.support.processes import find_free_port, run_cli, run_cli_json
from tests.support.s3 import HAS_MINIO

TOOL_CALLS = {
    "ls": (["/examples"], "/examples/agreements"),
    "tree": (["--depth", "3"], "amendment-1.pdf"),
    "glob": (["*.docx"], "disclosure-letter.docx"),
    "find": (["escrow"], "escrow-agreement.pdf"),
    "locate": (["survey"], "/examples/diligence/site-survey.html"),
    "grep": (["-i", "-F", "-C", "1", "QUILLON", "--in", "/examples/agreements"], "Quillon Trust"),
    "search": (["compressors", "--top", "2", "--mode", "keyword", "--per", "page"], "site-survey.html"),
    "match": (["quillon w/3 trust*"], "escrow-agreement.pdf"),
    "preview": (["/examples/finance"], "Operating profit"),
    "read": (["/examples/agreements/share-purchase-agreement.pdf", "--pages", "2:2", "--snapshot", "1"], "Delaware"),
    "links": (["/examples/agreements/share-purchase-agreement.pdf"], "Exhibit B"),
    "exceptions": ([], "no exceptions"),
    "sql": (["select count(*) * 1111 as n from files"], "7777"),
    "status": ([], "all-MiniLM"),
}


@pytest.fixture
def cli_runner(monkeypatch, capsys):
    """A function that runs a command in this process and returns its exit code, standard output and standard error."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["corpuscle", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run_command


@pytest.mark.parametrize("name", TOOLS)
def test_every_tool_command_prints_text_and_json(cli_runner, deal_room, name):
    arguments, expected = TOOL_CALLS[name]
    code, text, _ = cli_runner(name, *arguments, "--corpus", deal_room.store.uri)
    assert code == 0 and expected in text
    as_json = json.dumps(json.loads(cli_runner(name, *arguments, "--corpus", deal_room.store.uri, "--json")[1]))
    assert ('"items": []' if name == "exceptions" else expected) in as_json


def test_read_command_imports_neither_ray_nor_prefect(deal_room):
    process = run_cli("grep", "price", "--corpus", deal_room.store.uri, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "polars" in imported
    assert not imported & {"ray", "prefect", "torch", "boto3"}


def test_ask_prints_steps_to_stderr_and_answer_to_stdout(cli_runner, deal_room):
    with run_chat_server(answer_price_question) as url:
        code, out, err = cli_runner(
            "ask", "What is the price?", "--corpus", deal_room.store.uri, "--llm-url", url, "--json"
        )
    assert (code, json.loads(out)["citations"][0]["path"]) == (0, "/examples/agreements/amendment-1.pdf")
    assert "read /examples/agreements/amendment-1.pdf" in err


def test_ask_source_works_without_ingest(tmp_path):
    write_tree(
        tmp_path / "examples", {"agreements/amendment-1.pdf": (EXAMPLES / "agreements/amendment-1.pdf").read_bytes()}
    )
    with run_chat_server(answer_price_question) as url:
        result = run_cli_json("ask", "What is the price?", "--source", "examples", "--llm-url", url, cwd=tmp_path)
    assert result["status"] == "answered"
    assert not (tmp_path / ".corpuscle").exists()


def assert_one_line_error(result, expected_text):
    code, out, err = result
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert expected_text in err


def test_user_errors_print_one_line_and_exit_1(cli_runner, deal_room, tmp_path):
    corpus = "--corpus", deal_room.store.uri
    assert_one_line_error(cli_runner("ingest", tmp_path / "nowhere", *corpus), "does not exist")
    assert_one_line_error(cli_runner("read", "/examples/nothing.pdf", *corpus), "no such path")
    assert_one_line_error(cli_runner("ls", "--corpus", tmp_path), "no corpus")
    assert_one_line_error(
        cli_runner("ask", "Why?", "--llm-url", f"http://127.0.0.1:{find_free_port()}", *corpus),
        "cannot reach the model",
    )


def test_s3_errors_print_one_line_and_exit_1(cli_runner, bucket, tmp_path, monkeypatch):
    assert_one_line_error(cli_runner("ingest", f"{bucket}-not/docs", "--corpus", tmp_path), "does not exist")
    assert_one_line_error(cli_runner("ingest", f"{bucket}/nothing", "--corpus", tmp_path), "no files")
    if HAS_MINIO:  # moto accepts any key
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert_one_line_error(cli_runner("ingest", f"{bucket}/docs", "--corpus", tmp_path), "refused the credentials")


def test_usage_error_exits_2(cli_runner, deal_room):
    assert cli_runner("search", "x", "--top", "0", "--corpus", deal_room.store.uri)[0] == 2
    assert cli_runner("search", "x", "--mode", "psychic")[0] == 2


def test_flags_override_environment_which_overrides_settings_file(cli_runner, deal_room, tmp_path, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path, {"corpuscle.toml": 'corpus = "from-file"'}))
    assert "from-file" in cli_runner("ls")[2]
    monkeypatch.setenv("CORPUSCLE_CORPUS", "from-variable")
    assert "from-variable" in cli_runner("ls")[2]
    assert "from-flag" in cli_runner("ls", "--corpus", "from-flag")[2]


def test_output_contains_no_escape_sequences_from_documents(cli_runner, view_of):
    view = view_of({"a\x1b[2J.txt": "[bold]plain[/bold] words"})
    out = cli_runner("grep", "plain", "--corpus", view.uri)[1]
    assert "[bold]plain[/bold]" in out and "\x1b" not in out


def test_settings_file_accepts_bom_and_crlf(cli_runner, tmp_path, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path, {"corpuscle.toml": b'\xef\xbb\xbfcorpus = "from-file"\r\n'}))
    assert "from-file" in cli_runner("ls")[2]


@pytest.mark.parametrize(
    ("file", "variables", "expected_text"),
    [
        ('llm-url = "x"', {}, "did you mean llm_url?"),
        ("corpus = ", {}, "not valid UTF-8 TOML"),
        ("", {"CORPUSCLE_CORPOS": "x"}, "did you mean CORPUSCLE_CORPUS?"),
        ("", {"CORPUSCLE_PATH_PATTERNS": "{client}/**"}, "as JSON"),
        ("", {"CORPUSCLE_PORT": "tcp://x", "CORPUSCLE_SERVICE_HOST": "x", "CORPUSCLE_HEAD_SVC_PORT": "x"}, "no corpus"),
    ],
)
def test_invalid_setting_prints_one_line(cli_runner, tmp_path, monkeypatch, file, variables, expected_text):
    monkeypatch.chdir(write_tree(tmp_path, {"corpuscle.toml": file}))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert_one_line_error(cli_runner("ls"), expected_text)


def test_model_without_chat_template_is_rejected(cli_runner, deal_room):
    code, _, err = cli_runner("ask", "Why?", "--llm-model", DEFAULT_EMBEDDER, "--corpus", deal_room.store.uri)
    assert code == 1 and "no chat template" in err.splitlines()[-1]
