"""Builds commands from functions that take a corpus and return a result, so that shared options are declared once."""

import inspect
from collections.abc import Callable
from typing import Any

from corpuscle.cli.options import CorpusOption, JsonOption
from corpuscle.cli.output import print_result
from corpuscle.corpus.corpus import Corpus
from corpuscle.ingest.results import RunFailedError
from corpuscle.schemas.errors import CorpuscleError
from corpuscle.schemas.results import Result
from corpuscle.schemas.settings import Settings

_KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY


class ReportedError(CorpuscleError):
    """A failure that has a report, which is printed before the error message."""

    def __init__(self, message: str, report: Result) -> None:
        super().__init__(message)
        self.report = report


class _CommonOptions:
    corpus: CorpusOption = None
    as_json: JsonOption = False


def define_command(*groups: type) -> Callable[[Callable[..., Result]], Callable[..., None]]:
    """Return a decorator that adds the options of `groups`, --corpus and --json, and prints the function's result.

    Each group declares its options as attributes. The function receives the corpus, its own parameters, and, as
    keywords, the group options that are not None.
    An option with the name of a setting is passed to `Corpus` instead.
    """
    shared_parameters = [
        inspect.Parameter(
            name, _KEYWORD_ONLY, default=getattr(group, name, inspect.Parameter.empty), annotation=annotation
        )
        for group in (*groups, _CommonOptions)
        for name, annotation in inspect.get_annotations(group).items()
    ]

    def decorate_function(function: Callable[..., Result]) -> Callable[..., None]:
        def run_command(**arguments: Any) -> None:
            values = {parameter.name: arguments.pop(parameter.name) for parameter in shared_parameters}
            options = {name: value for name, value in values.items() if value is not None}
            as_json = options.pop("as_json")
            settings = {name: options.pop(name) for name in Settings.model_fields if name in options}
            try:
                corpus = Corpus(settings.pop("corpus", None), **settings)
                print_result(function(corpus, **arguments, **options), as_json)
            except (ReportedError, RunFailedError) as error:
                print_result(error.report, as_json)
                raise

        _, *parameters = inspect.signature(function).parameters.values()
        parameters = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
        run_command.__doc__ = function.__doc__
        return set_signature(run_command, [*parameters, *shared_parameters])

    return decorate_function


def set_signature(command: Callable[..., None], parameters: list[inspect.Parameter]) -> Callable[..., None]:
    """Set the signature and the annotations of `command` to `parameters`, because Typer reads both."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
