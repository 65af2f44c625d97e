"""Checks whether an answer's quotes are still present in a later snapshot."""

import polars as pl

from corpuscle.agent.results import Answer, Citation, QuoteCheck, QuoteStatus, Recheck
from corpuscle.agent.saved_answers import load_answer
from corpuscle.agent.state import AgentState, Excerpt
from corpuscle.agent.verification.quotes import find_quote, normalize_quote
from corpuscle.query.context import QueryContext
from corpuscle.query.tools.read import read_document
from corpuscle.schemas.status import READABLE


def recheck_answer(context: QueryContext, answer: Answer | str) -> Recheck:
    """Check the citations of `answer`, or of the saved answer with that id, without calling a model."""
    if isinstance(answer, str):
        answer = load_answer(context, answer).answer
    state = AgentState(context, "/")
    items = [_check_citation(state, citation) for citation in answer.citations]
    notes = [
        f"{version.path} is a newer version of {path}."
        for path in dict.fromkeys(item.now.path for item in items if item.now)
        for version in read_document(context, path, max_chars=1).versions
        if version.newer
    ]
    if answer.status not in ("answered", "conflicting"):
        notes.append(f"The answer was {answer.status} when it was given.")
    return Recheck(
        items=items,
        total=len(items),
        notes=notes,
        id=answer.id,
        question=answer.question,
        answer=answer.answer,
        answered_at_snapshot=answer.snapshot,
        snapshot=context.snapshot.number,
        stands=bool(items) and all(item.stands for item in items),
    )


def _check_citation(state: AgentState, citation: Citation) -> QuoteCheck:
    status, current_citation = _locate_citation(state, citation)
    return QuoteCheck(
        path=citation.path,
        quote=citation.quote,
        status=status,
        stands=current_citation is not None,
        now=current_citation,
    )


def _locate_citation(state: AgentState, citation: Citation) -> tuple[QuoteStatus, Citation | None]:
    """Return the status and current location of `citation`.

    Copies are searched only if the cited path no longer exists, so that an old copy does not validate an edited quote.
    """
    path = citation.path
    if not state.is_file_in_scope(path):
        copies = state.context.select_files("/").files.filter(pl.col("content_id") == citation.content_id)["path"]
        if copies.is_empty():
            return "removed", None
        path = copies[0]
    document = state.get_document(path)
    if document.status not in READABLE:
        return "unreadable", None
    for start in (document.get_page_start(max(1, citation.page)), 0):
        while (span := find_quote(document, citation.quote, start)) and span[1] > start:
            # A match is extended to whole numbers, so a longer one ("$45,000,000" for "$45,000") is rejected.
            if len(normalize_quote(document.markdown[slice(*span)])) == len(normalize_quote(citation.quote)):
                is_same_content = document.content_id == citation.content_id
                status: QuoteStatus = "moved" if path != citation.path else "unchanged" if is_same_content else "kept"
                return status, state.build_citation(Excerpt(path, *span))
            start = span[1]
    return "changed", None
