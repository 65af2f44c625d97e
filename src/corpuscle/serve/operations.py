"""The operations that HTTP and MCP expose as one call with JSON arguments, built from tools and `Corpus` methods."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, create_model

from corpuscle.agent.results import Answer, Recheck, Step
from corpuscle.agent.saved_answers import load_answer
from corpuscle.corpus.corpus import Corpus
from corpuscle.corpus.view import TOOLS, View
from corpuscle.ingest import report_store
from corpuscle.ingest.results import IngestReport
from corpuscle.query.tools.declaration import MAX_TEXT_CHARS, Tool
from corpuscle.schemas.results import Result
from corpuscle.serve.discovery_operations import list_tags, report_terms, update_tag

_FORBID_EXTRA = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class ApiOperation:
    """A named call with its argument and result models. `handler` takes the corpus, the user and the arguments."""

    name: str
    description: str
    arguments_model: type[BaseModel]
    result_model: type[Result]
    handler: Callable[[Corpus, str | None, dict[str, Any]], Result]

    def __call__(self, corpus: Corpus, user: str | None, arguments: BaseModel) -> Result:
        return self.handler(corpus, user, {name: getattr(arguments, name) for name in arguments.model_fields_set})


def _format_model_name(name: str) -> str:
    return "".join(map(str.title, name.replace("/", "_").split("_"))) + "Call"


def _build_tool_operation(tool: Tool) -> ApiOperation:
    def call_tool(corpus: Corpus, user: str | None, arguments: dict[str, Any]) -> Result:
        return tool(corpus.view(user, arguments.pop("snapshot", None)), arguments)

    snapshot: Any = int | None, Field(None, description="Read this snapshot instead of the latest.")
    arguments_model = create_model(_format_model_name(tool.name), __base__=tool.arguments_model, snapshot=snapshot)
    return ApiOperation(tool.name, tool.description, arguments_model, tool.result_type, call_tool)


def _build_method_operation(name: str, method: Callable[..., Result]) -> ApiOperation:
    """Wrap `method`, which takes the corpus first and the acting user as `user`. Clients cannot set `user`."""
    signature = inspect.signature(method)
    _, *parameters = (p for p in signature.parameters.values() if p.name != "user")
    fields: dict[str, Any] = {p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters}
    return ApiOperation(
        name,
        inspect.getdoc(method) or "",
        create_model(_format_model_name(name), __config__=_FORBID_EXTRA, **fields),
        signature.return_annotation,
        lambda corpus, user, arguments: method(corpus, **arguments, user=user),
    )


class AskRequest(BaseModel):
    model_config = _FORBID_EXTRA

    question: str = Field(pattern=r"\S", max_length=MAX_TEXT_CHARS)
    folder: str | None = Field(None, description="Defaults to the folder of `after`, or to /.")
    snapshot: int | None = None
    after: str | None = Field(None, description="The id of the answer that this question follows.")
    save: bool = True

    def open_view(self, corpus: Corpus, user: str | None) -> View:
        """Return the user's view, after validating the request so that errors are raised before a stream starts."""
        view = corpus.view(user, self.snapshot)
        view.catalog.resolve_path(self.folder or "/")
        if self.after is not None:
            load_answer(view, self.after)
        return view

    def answer_question(self, view: View, on_step: Callable[[Step], None]) -> Answer:
        """Answer the question in `view`, calling `on_step` after each step."""
        return view.ask(self.question, self.folder, on_step=on_step, after=self.after, save=self.save)


class LastRefresh(Result):
    started: datetime | None = None
    seconds: float = 0
    snapshot: int | None = None
    failed: bool = False
    report: IngestReport | None = Field(None, description="Admins only: it covers files that users cannot read.")


def get_last_refresh(corpus: Corpus, *, user: str | None) -> LastRefresh:
    """Report when the sources were last refreshed, and whether the refresh failed."""
    for run in report_store.list_reports(corpus.store, 1).items:
        report = run if corpus.directory.get_directory().is_admin(user) else None
        summary_fields = run.model_dump(include={"started", "seconds", "snapshot"})
        return LastRefresh(**summary_fields, failed=bool(run.error), report=report)
    return LastRefresh()


def get_saved_answer(corpus: Corpus, id: str, *, user: str | None) -> Answer:
    """Show a saved answer."""
    view = corpus.view(user)
    answer = load_answer(view, id).answer
    view.record_audit_event("answer", {"id": id}, answer)
    return answer


def recheck_saved_answer(corpus: Corpus, answer: str, snapshot: int | None = None, *, user: str | None) -> Recheck:
    """Check whether a saved answer's quotes are still valid."""
    return corpus.view(user, snapshot).recheck(answer)


_METHODS: dict[str, Callable[..., Result]] = {
    "answer": get_saved_answer,
    "recheck": recheck_saved_answer,
    "last_refresh": get_last_refresh,
    "tag": update_tag,
    "tags": list_tags,
    "terms": report_terms,
    "me": Corpus.me,
    "people": Corpus.people,
    "share": Corpus.share,
    "unshare": Corpus.unshare,
    "shares": Corpus.shares,
    "audit": Corpus.audit,
    "write": Corpus.write,
    "edit": Corpus.edit,
    "mkdir": Corpus.mkdir,
    "describe": Corpus.describe,
    "move": Corpus.move,
    "rename": Corpus.rename,
    "delete": Corpus.delete,
    "details": Corpus.details,
    "history": Corpus.history,
    "users/add": Corpus.add_user,
    "users/list": Corpus.users,
    "users/token": Corpus.new_token,
    "users/revoke": Corpus.revoke,
    "users/admin": Corpus.set_admin,
    "users/remove": Corpus.remove_user,
    "users/restore": Corpus.restore_user,
    "groups/add": Corpus.add_to_group,
    "groups/remove": Corpus.remove_from_group,
    "groups/list": Corpus.groups,
}


def build_operations() -> dict[str, ApiOperation]:
    """Return every operation, keyed by its route name."""
    operations = (
        *map(_build_tool_operation, TOOLS.values()),
        *(_build_method_operation(name, method) for name, method in _METHODS.items()),
    )
    return {operation.name: operation for operation in operations}
