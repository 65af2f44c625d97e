"""The `-v` option, which prints the `corpuscle` logger's records on standard error."""

import logging
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperGroup, TyperOption

from corpuscle.cli.output import print_message

_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
# Users expect `grep -v` to invert the match, so it must be a usage error instead of a wrong result.
_COMMANDS_WITHOUT_SHORT_FLAG = frozenset({"grep"})


class _StderrHandler(logging.Handler):
    """Prints with `print_message`, which replaces the control characters that a logged path may contain."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print `record` to standard error."""
        try:
            print_message(self.format(record))
        except Exception:
            self.handleError(record)


@contextmanager
def enable_verbose_logging() -> Generator[None]:
    """Print every record of the `corpuscle` logger until the block ends. Other libraries' loggers are unaffected."""
    logger = logging.getLogger("corpuscle")
    if any(isinstance(handler, _StderrHandler) for handler in logger.handlers):  # as in `corpuscle -v ingest -v`
        yield
        return
    previous_level = logger.level
    previous_propagate = logger.propagate
    handler = _StderrHandler()
    handler.setFormatter(logging.Formatter(_FORMAT, "%H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # Prefect adds a root handler, which would print each record again
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


def _handle_verbose_option(context: Any, _parameter: object, is_verbose: bool) -> None:
    if is_verbose:
        context.find_root().with_resource(enable_verbose_logging())


def _add_verbose_option(command: Any) -> None:
    option = TyperOption(
        param_decls=["--verbose"] if command.name in _COMMANDS_WITHOUT_SHORT_FLAG else ["--verbose", "-v"],
        is_flag=True,
        default=False,
        expose_value=False,
        callback=_handle_verbose_option,
        help="Log stages, retries and handled errors on standard error.",
    )
    command.params.append(option)
    if isinstance(command, TyperGroup):
        for subcommand in command.commands.values():
            _add_verbose_option(subcommand)


class VerboseGroup(TyperGroup):
    """A command group that adds `--verbose` to itself and to every command below it."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        _add_verbose_option(self)
