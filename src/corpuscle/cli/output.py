"""Prints results and messages. Document text is never interpreted as markup or as terminal escape sequences."""

import re
import sys
from typing import TextIO

from corpuscle.schemas.results import Result

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_message(text: str, stream: TextIO | None = None) -> None:
    """Print `text` to `stream`, by default standard error, with control characters replaced."""
    stream = stream or sys.stderr
    text = _CONTROL_CHARACTERS.sub("\ufffd", text)
    if stream.isatty():
        text = re.sub(r"\*\*(\S.*?)\*\*", "\x1b[1m\\1\x1b[0m", text)
    print(text, file=stream, flush=True)


def print_result(result: Result, as_json: bool) -> None:
    """Print `result` to standard output, as JSON or as text."""
    if as_json:
        print(result.model_dump_json(), flush=True)
    else:
        print_message(result.render(), sys.stdout)
