"""Commands that run a service."""

from collections.abc import Callable
from typing import Annotated

import typer
from typer import Option

from corpuscle.cli.options import CorpusOption, LlmModelOption, LlmSmallOption, LlmUrlOption, SnapshotOption, UserOption
from corpuscle.cli.output import print_message
from corpuscle.corpus.corpus import Corpus


def run_service(
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    watch: Annotated[bool, Option("--watch", help="Watch the local sources and refresh when files change.")] = False,
    shards: Annotated[int | None, Option(min=0, help="Distribute the segments across this many replicas.")] = None,
    vllm: Annotated[
        str | None, Option(help="Host this model on vLLM in the same application.", metavar="MODEL")
    ] = None,
    llm_url: LlmUrlOption = None,
    llm_model: LlmModelOption = None,
    llm_small: LlmSmallOption = None,
    corpus: CorpusOption = None,
) -> None:
    """Serve the web app, the HTTP API and MCP, on Ray Serve."""
    target = Corpus(corpus, shards=shards, vllm=vllm, llm_url=llm_url, llm_model=llm_model, llm_small=llm_small)
    target.view()  # fail before importing Ray if the corpus cannot be opened
    from corpuscle.serve.run import run_server

    run_server(target.settings, host, port, watch, print_message)


def run_mcp_server(
    read_only: Annotated[bool, Option("--read-only", help="Disable the tools that write notes.")] = False,
    llm_url: LlmUrlOption = None,
    llm_model: LlmModelOption = None,
    llm_small: LlmSmallOption = None,
    corpus: CorpusOption = None,
    user: UserOption = None,
) -> None:
    """Serve the tools to an external agent, as MCP over standard input and output."""
    import asyncio

    from corpuscle.serve.answer_streams import QuestionRunner
    from corpuscle.serve.auth.authenticator import Caller
    from corpuscle.serve.mcp import McpServer
    from corpuscle.serve.operations import build_operations
    from corpuscle.serve.served_corpus import ServedCorpus

    served = ServedCorpus(
        Corpus(corpus, llm_url=llm_url, llm_model=llm_model, llm_small=llm_small).settings, None, user=user
    )
    caller = Caller(served, user, served.directory.get_directory().is_admin(user))
    asyncio.run(McpServer(build_operations(), QuestionRunner(), lambda _: caller, read_only).serve_stdio())


def warm_local_cache(corpus: CorpusOption = None, snapshot: SnapshotOption = None) -> None:
    """Fill this machine's cache now, so that no query waits for a download."""
    from corpuscle.query import cache_warming

    view = Corpus(corpus).view(snapshot=snapshot)
    cache_warming.warm_cache(view)
    print_message(f"Snapshot {view.snapshot.number} is cached in {view.cache.root}")


def register_commands(app: typer.Typer) -> None:
    """Add `serve`, `mcp` and `warm` to `app`."""
    commands: dict[str, Callable[..., None]] = {"serve": run_service, "mcp": run_mcp_server, "warm": warm_local_cache}
    for name, function in commands.items():
        app.command(name, rich_help_panel="Serve")(function)
