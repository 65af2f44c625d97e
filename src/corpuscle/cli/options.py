"""Options that several commands share."""

from typing import Annotated

from typer import Option

CorpusOption = Annotated[
    str | None,
    Option("--corpus", help="A directory or s3://bucket/prefix.", show_default="./.corpuscle", metavar="URI"),
]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]
SnapshotOption = Annotated[int | None, Option("--snapshot", help="Read this snapshot.", show_default="the newest")]
UserOption = Annotated[str | None, Option("--as", help="Act as this user, with their permissions.", metavar="USER")]
LlmUrlOption = Annotated[str | None, Option(help="A vLLM or other OpenAI-compatible server.", metavar="URL")]
LlmModelOption = Annotated[str | None, Option(help="The model on --llm-url, or without it the model to run locally.")]
LlmSmallOption = Annotated[
    bool | None,
    Option(
        "--llm-small/--llm-large",
        help="Whether code, instead of the model, chooses what to search and read.",
        show_default="by model size",
    ),
]
FolderOption = Annotated[str, Option("--in", help="Include only files at or below this path.", metavar="FOLDER")]
LimitOption = Annotated[int, Option("--limit", "-n", min=1, help="The maximum number of items to print.")]
AllOption = Annotated[bool, Option("--all", help="Print all items.")]


# Option groups for `define_command`.
class UserOptions:
    user: UserOption = None


class ViewOptions:
    snapshot: SnapshotOption = None
    user: UserOption = None


class ChatModelOptions:
    llm_url: LlmUrlOption = None
    llm_model: LlmModelOption = None
    llm_small: LlmSmallOption = None
