"""Saves and loads answers. Each is one object, outside the snapshots."""

import re
import secrets
from datetime import UTC, datetime

from pydantic import BaseModel, Field, ValidationError

from corpuscle.agent.results import Answer
from corpuscle.query.context import QueryContext
from corpuscle.schemas.errors import MissingObjectError, NotFoundError, UnavailableError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.storage import snapshots

PREFIX = f"{ObjectPrefix.ANSWERS}/"
_ANSWER_ID = re.compile(r"a[0-9a-f]{15}")


class AnswerSources(BaseModel):
    """Everything that the model was shown. Purge uses it, because an answer may paraphrase uncited documents."""

    paths: set[str] = set()
    content_ids: set[str] = set()
    roots: set[str] = Field(set(), description="The corpus folders that were in scope.")
    anywhere: bool = Field(False, description="SQL or a scan ran, so the answer may depend on any file.")

    def merge_sources(self, other: AnswerSources) -> None:
        """Add the sources in `other` to this instance."""
        self.paths |= other.paths
        self.content_ids |= other.content_ids
        self.roots |= other.roots
        self.anywhere |= other.anywhere


class SavedAnswer(BaseModel):
    owner: str | None
    saved: datetime
    sources: AnswerSources
    answer: Answer


def _get_answer_key(answer_id: str) -> str:
    return f"{PREFIX}{answer_id}.json"


def save_answer(context: QueryContext, answer: Answer, sources: AnswerSources) -> str:
    """Store `answer` and return its id.

    A purge deletes only the answers that already exist, so a concurrent purge is checked for after the write.
    """
    answer_id = f"a{secrets.token_hex(8)[1:]}"  # the leading letter stops spreadsheets from parsing it as a number
    sources.roots.update(context.access.get_roots_within(answer.folder))
    answer_with_id = answer.model_copy(update={"id": answer_id})
    saved = SavedAnswer(owner=context.access.user, saved=datetime.now(UTC), sources=sources, answer=answer_with_id)
    context.store.create_object(_get_answer_key(answer_id), saved.model_dump_json().encode())
    if snapshots.load_snapshot(context.store).purges != context.snapshot.purges:
        context.store.delete_objects([_get_answer_key(answer_id)])
        raise UnavailableError("documents were purged while the answer was being computed; ask again")
    return answer_id


def load_answer(context: QueryContext, answer_id: str) -> SavedAnswer:
    """Return the saved answer `answer_id`.

    Raise NotFoundError if it is missing or, for a non-admin, if it belongs to another user or covers a folder that is
    no longer shared.
    """
    answer_id = answer_id.strip().lower()
    access = context.access
    try:
        saved = (
            SavedAnswer.model_validate_json(context.store.get_object(_get_answer_key(answer_id)))
            if _ANSWER_ID.fullmatch(answer_id)
            else None
        )
    except MissingObjectError:
        saved = None
    except ValidationError:  # its message can quote documents, so it is not kept as the cause
        raise UnavailableError(f"the saved answer {answer_id} is corrupt; ask the question again") from None
    if saved is None or not (
        access.admin or (saved.owner == access.user and access.has_access_to_all(saved.sources.roots))
    ):
        raise NotFoundError(f"no saved answer {answer_id[:80]!r}; pass the id that `ask` printed for this corpus")
    return saved
