"""The Python interface to one snapshot."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from corpuscle.agent.results import Answer, Recheck, Step
from corpuscle.discovery.tools import exceptions, match
from corpuscle.query.context import QueryContext
from corpuscle.query.tools import browse, grep, links, names, read, search, sql, status
from corpuscle.query.tools.declaration import index_tools

if TYPE_CHECKING:
    from corpuscle.models.chat.protocol import ChatModel

# The tools of the CLI, the HTTP API and MCP, in the order in which they are listed.
TOOLS = index_tools(
    browse.list_directory,
    browse.list_tree,
    exceptions.list_exceptions,
    grep.grep_documents,
    links.list_links,
    match.match_documents,
    names.glob_files,
    names.find_files,
    names.locate_file,
    read.read_document,
    read.preview_files,
    search.search_documents,
    sql.run_sql,
    status.get_status,
)


class View(QueryContext):
    """One snapshot as one user sees it, with every tool as a method. `Corpus.view()` returns one."""

    ls = browse.list_directory
    tree = browse.list_tree
    glob = names.glob_files
    find = names.find_files
    locate = names.locate_file
    grep = grep.grep_documents
    match = match.match_documents
    search = search.search_documents
    preview = read.preview_files
    read = read.read_document
    links = links.list_links
    sql = sql.run_sql
    exceptions = exceptions.list_exceptions
    status = status.get_status

    def ask(
        self,
        question: str,
        folder: str | None = None,
        *,
        on_step: Callable[[Step], None] | None = None,
        model: ChatModel | None = None,
        after: Answer | str | None = None,
        save: bool = True,
        max_tokens: int | None = None,
    ) -> Answer:
        """Explore the corpus and answer with verified citations. `after` is the previous answer or its id."""
        from corpuscle.agent.explorer import run_explorer
        from corpuscle.review.scan.agent_tool import run_scan_tool

        return run_explorer(
            self,
            question,
            folder,
            on_step,
            model,
            scan_tool=run_scan_tool,
            after=after,
            save=save,
            max_tokens=max_tokens,
        )

    def recheck(self, answer: Answer | str) -> Recheck:
        """Check whether the quotes of `answer` (an answer or a saved answer's id) are still in this snapshot."""
        from corpuscle.agent.verification.recheck import recheck_answer

        return recheck_answer(self, answer)
