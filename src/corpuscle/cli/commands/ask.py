"""Commands that answer a question and recheck a saved answer."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from corpuscle.agent.results import Answer
from corpuscle.cli.command_factory import ReportedError, define_command
from corpuscle.cli.options import ChatModelOptions, ViewOptions
from corpuscle.cli.output import print_message
from corpuscle.corpus.corpus import Corpus
from corpuscle.models.chat.factory import DEFAULT_LOCAL_MODEL, open_chat_model
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.results import Result

if TYPE_CHECKING:
    from corpuscle.corpus.view import View


class AgentOptions:
    max_steps: Annotated[int | None, Option(min=2, help="The maximum number of agent steps.", show_default="12")] = None
    max_question_seconds: Annotated[
        int | None, Option("--max-seconds", min=1, max=86_400, help="The time limit in seconds.", show_default="600")
    ] = None


@define_command(AgentOptions, ChatModelOptions, ViewOptions)
def ask_question(
    corpus: Corpus,
    question: Annotated[str, Argument(help="A question about the documents.")],
    folder: Annotated[
        str | None,
        Option(
            "--in",
            help="Include only files at or below this path.",
            metavar="FOLDER",
            show_default="that of --after, or /",
        ),
    ] = None,
    source: Annotated[
        str | None, Option(help="Ask about this directory or S3 prefix without ingesting it first.")
    ] = None,
    after: Annotated[str | None, Option(help="Follow up on this saved answer.", metavar="ID")] = None,
    save: Annotated[bool, Option(help="Save the answer in the corpus, for recheck and follow-ups.")] = True,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The maximum total number of tokens.", show_default="400,000")
    ] = None,
    **view_options: Any,
) -> Result:
    """Explore the corpus and answer, with checked citations."""
    # Fail early: check the server before parsing a source, and the path before loading a local model.
    model = open_chat_model(corpus.settings) if corpus.settings.llm_url else None
    view = _open_view(corpus, source, view_options)
    view.catalog.resolve_path(folder or "/")
    if model is None:
        print_message(f"No model server is set, so {corpus.settings.llm_model or DEFAULT_LOCAL_MODEL} runs locally.")
    answer = view.ask(
        question,
        folder,
        on_step=lambda step: print_message(step.render()),
        model=model,
        after=after,
        save=save,
        max_tokens=max_tokens,
    )
    print_message("")
    if answer.status == "error":
        raise ReportedError("the model gave no usable reply; check its server, or try a larger model", answer)
    return answer


@define_command(ViewOptions)
def recheck_saved_answer(
    corpus: Corpus,
    answer: Annotated[str, Argument(help="A saved answer's id, or a file with the output of `ask --json`.")],
    source: Annotated[str | None, Option(help="The directory or S3 prefix passed to `ask --source`.")] = None,
    **view_options: Any,
) -> Result:
    """Check whether an answer's quotes are still present in the newest snapshot."""
    from corpuscle.agent.verification import recheck

    is_file = os.path.exists(answer)  # noqa: PTH110 (Path raises on long names)
    answer_or_id = _read_answer(Path(answer)) if is_file else answer
    return recheck.recheck_answer(_open_view(corpus, source, view_options), answer_or_id)


def _open_view(corpus: Corpus, source: str | None, view_options: dict[str, Any]) -> View:
    if source and view_options:
        raise typer.BadParameter("--source reads the current files, so it cannot be combined with --snapshot or --as")
    return corpus.view_source(source, progress=True) if source else corpus.view(**view_options)


def _read_answer(file: Path) -> Answer:
    try:
        return Answer.model_validate(json.loads(file.read_bytes()))
    except (OSError, ValueError) as error:
        raise BadRequestError(f"{file} does not contain an answer; write one with `ask --json > FILE`") from error


def register_commands(app: typer.Typer) -> None:
    """Add `ask` and `recheck` to `app`."""
    commands: dict[str, Callable[..., None]] = {"ask": ask_question, "recheck": recheck_saved_answer}
    for name, function in commands.items():
        app.command(name, rich_help_panel="Ask")(function)
