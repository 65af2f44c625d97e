"""Runs the code blocks of a manual page in order, in one shell and one Python session.

The shell is bash. Its `corpuscle` function forwards each command to this process, so that no command has to start Ray
or Prefect.
"""

import io
import os
import re
import subprocess
import sys
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from corpuscle.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_SHELL_PRELUDE = """
set -e -o pipefail
forward_call() {
  cat > "$CALL/input"; printf '%s\\0' "$@" > "$CALL/arguments"; env -0 > "$CALL/environment"
  echo >&$REQUESTS; read -r status <&$REPLIES; cat "$CALL/output"; return "$status"
}
corpuscle() { forward_call corpuscle "$@"; }
"""


@dataclass
class CodeBlock:
    language: str
    code: str
    is_executable: bool


def parse_blocks(page):
    matches = re.findall(r"^(<!-- not run -->\n)?```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [
        CodeBlock(language, code, not skip_marker and language in ("sh", "python"))
        for skip_marker, language, code in matches
    ]


def run_blocks(blocks, working_directory, intercept):
    """Run `blocks` and return the standard output of each.

    `intercept(arguments)` is called before each `corpuscle` command, and returns true if it ran the command itself.
    """
    call_directory = working_directory.parent / "call"
    call_directory.mkdir()
    script = _SHELL_PRELUDE
    for index, block in enumerate(blocks):
        (call_directory / f"{index}.py").write_text(block.code)
        code = block.code if block.language == "sh" else f'forward_call python "$CALL/{index}.py"\n'
        script += f'{{\n{code}}} > "$CALL/{index}.stdout"\n'
    request_read_fd, request_write_fd = os.pipe()
    reply_read_fd, reply_write_fd = os.pipe()
    shell_fds = (request_write_fd, reply_read_fd)
    environment = {
        **os.environ,
        "CALL": str(call_directory),
        "REQUESTS": str(request_write_fd),
        "REPLIES": str(reply_read_fd),
    }
    python_globals = {}
    log = io.StringIO()
    with ExitStack() as stack:
        shell = stack.enter_context(
            subprocess.Popen(
                ["bash", "-c", script],
                cwd=working_directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=shell_fds,
            )
        )
        for descriptor in shell_fds:
            os.close(descriptor)
        replies = stack.enter_context(os.fdopen(reply_write_fd, "w", 1))
        for _ in stack.enter_context(os.fdopen(request_read_fd)):
            program, *arguments = (call_directory / "arguments").read_text().split("\0")[:-1]
            print("$", program, *arguments, file=log)
            with chdir(working_directory), _use_shell_environment(call_directory), redirect_stderr(log):
                if program == "python":
                    exec(compile(Path(arguments[0]).read_text(), arguments[0], "exec"), python_globals)
                exit_code = 0 if program == "python" or intercept(arguments) else _run_command(arguments)
            print(exit_code, file=replies)
        assert shell.wait() == 0, log.getvalue()[-2000:] + shell.stderr.read().decode()
    return [(call_directory / f"{index}.stdout").read_text() for index in range(len(blocks))]


@contextmanager
def _use_shell_environment(call_directory):
    """Apply the settings, standard input and standard output of the forwarded call."""
    variables = dict(entry.split("=", 1) for entry in (call_directory / "environment").read_text().split("\0")[:-1])
    settings = {name: value for name, value in variables.items() if name.startswith("CORPUSCLE_")}
    with (
        patch.dict(os.environ, settings),
        patch("huggingface_hub.constants.HF_HUB_CACHE", variables["HF_HUB_CACHE"]),
        (call_directory / "input").open() as stdin,
        patch.object(sys, "stdin", stdin),
        (call_directory / "output").open("w") as stdout,
        redirect_stdout(stdout),
    ):
        yield


def _run_command(arguments):
    with patch.object(sys, "argv", ["corpuscle", *arguments]):
        try:
            main()
        except SystemExit as exit:
            return exit.code
