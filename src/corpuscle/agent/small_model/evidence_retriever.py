"""Retrieves evidence without a chat model, for one too small to call tools. A cross-encoder scores the passages."""

import math
import re
from collections.abc import Iterator

from corpuscle.agent.results import Action
from corpuscle.agent.run_context import Agent
from corpuscle.agent.state import AgentState, Excerpt
from corpuscle.models.encoders.reranker import get_shared_reranker
from corpuscle.query.search.page_ranking import focus_query
from corpuscle.query.search.query import SearchQuery
from corpuscle.query.search.retrieval import Passage
from corpuscle.query.sentences import SENTENCE_OR_BLOCK_BOUNDARY
from corpuscle.query.tools.declaration import MAX_TEXT_CHARS
from corpuscle.query.tools.read import read_document
from corpuscle.query.tools.search import search_documents
from corpuscle.utils.formatting import format_count
from corpuscle.utils.paths import get_base_name

MAX_EVIDENCE_CHARS = 2000
_WINDOW_CHARS = 450
_MAX_UNSPLIT_DOCUMENT_CHARS = 800
_MIN_SENTENCE_CHARS = 30
_SEARCH_HIT_COUNT = 6
_PRIORITY_HIT_COUNT = 3
_RANK_PENALTY_WEIGHT = 3.0
_MAX_FOLLOW_UPS = 3
_DOCUMENT_HEAD_CHARS = 2000
_LONG_DOCUMENT_CHARS = 8000
_SCORE_MARGIN = 9.0  # in reranker logits: passages this far below the best are dropped
_STOP_WORDS_TEXT = (
    "a an and any are as at be been between both by can did do does for from had has have he her his how if in is it "
    "its many much no not of on or s she that the their there they this to was were what when where which who whom "
    "whose why will with yes true false"
)
_STOP_WORDS = frozenset(_STOP_WORDS_TEXT.split())


def extract_stems(text: str) -> set[str]:
    """Return the words of `text` except stop words, truncated so that most inflections have the same stem."""
    return {word[:6].removesuffix("s") for word in re.findall(r"[^\W_]+", text.lower()) if word not in _STOP_WORDS}


def split_excerpt(state: AgentState, excerpt: Excerpt) -> Iterator[Excerpt]:
    """Yield the sentences of `excerpt`. A heading or another short fragment is joined to the next sentence."""
    markdown, start = state.get_document(excerpt.path).markdown, excerpt.start
    boundaries = [match.span() for match in SENTENCE_OR_BLOCK_BOUNDARY.finditer(markdown, excerpt.start, excerpt.end)]
    for end, next_start in [*boundaries, (excerpt.end, excerpt.end)]:
        while end - start > 2 * _WINDOW_CHARS:
            split_offset = max(
                markdown.rfind(separator, start + _WINDOW_CHARS, start + 2 * _WINDOW_CHARS) for separator in (";", "\n")
            )
            split_offset = (
                split_offset
                if split_offset > 0
                else markdown.rfind(" ", start + _WINDOW_CHARS, start + 2 * _WINDOW_CHARS)
            )
            piece_end = split_offset + 1 if split_offset > 0 else start + 2 * _WINDOW_CHARS
            yield Excerpt(excerpt.path, start, piece_end)
            start = piece_end
        text = markdown[start:end]
        if len(text) >= _MIN_SENTENCE_CHARS or (end == excerpt.end and text.strip()):
            yield Excerpt(excerpt.path, end - len(text.lstrip()), start + len(text.rstrip()))
            start = next_start


class EvidenceRetriever:
    """Searches, reranks and follows references for one question."""

    def __init__(self, agent: Agent, state: AgentState, question: str) -> None:
        self.agent = agent
        self.state = state
        self.question = question
        self.reranker = get_shared_reranker(state.context.settings.reranker, state.context.settings.cache_directory)
        self.logits: dict[Excerpt, float] = {}  # the reranker's scores
        # Penalties for a low search rank, because search uses signals that the reranker does not see.
        self.rank_penalties: dict[Excerpt, float] = {}

    def get_title(self, path: str) -> str:
        """Return the title of the document at `path`, or else its file name."""
        return self.state.get_document(path).title or get_base_name(path)

    def retrieve_evidence(self) -> list[Excerpt]:
        """Return non-overlapping excerpts of up to `MAX_EVIDENCE_CHARS` in total, best first."""
        action, hits = self._search_passages(self.question, self.state.folder, _SEARCH_HIT_COUNT)
        self.agent.record_step("scan", "Search for the question.", [action])
        if not hits:
            # Without vectors, search misses documents that use other words than the question.
            selection = self.state.context.select_files(self.state.folder)
            if len(selection.rows) <= _SEARCH_HIT_COUNT:
                hits = [self._get_document_head(path) for path in selection.files["path"]]
        if not hits or not (ranked_windows := self._triage_hits(hits)):
            return []
        top_windows = [
            window
            for window in ranked_windows
            if self.get_score(window) > self.get_score(ranked_windows[0]) - _SCORE_MARGIN
        ]
        follow_up_windows = self._follow_references(top_windows[:_MAX_FOLLOW_UPS])
        # The reranker scores passages independently, so it underrates second-hop hits. Keep the top search hits.
        priority_windows = [
            next((other for other in ranked_windows if other.path == hit.path), ranked_windows[0])
            for hit in hits[:_PRIORITY_HIT_COUNT]
        ]
        evidence: list[Excerpt] = []
        remaining_chars = MAX_EVIDENCE_CHARS
        for window in dict.fromkeys(
            [
                ranked_windows[0],
                *priority_windows,
                *follow_up_windows[:1],
                *top_windows[1:2],
                *follow_up_windows[1:],
                *top_windows,
            ]
        ):
            has_overlap = any(
                other.path == window.path and other.start < window.end and window.start < other.end
                for other in evidence
            )
            if not has_overlap and window.end - window.start <= remaining_chars:
                evidence.append(window)
                remaining_chars -= window.end - window.start
        return evidence

    def _get_document_head(self, path: str) -> Excerpt:
        return Excerpt(path, 0, min(_DOCUMENT_HEAD_CHARS, len(self.state.get_document(path).markdown)))

    def _search_passages(self, query: str, folder: str, top: int) -> tuple[Action, list[Excerpt]]:
        with self.agent.run_context.tracing.start_span("execute_tool", "search", query):
            hits = search_documents(self.state.context, query[:MAX_TEXT_CHARS], folder, top=top, per="page").items
        arguments = {"query": query} | ({} if folder == self.state.folder else {"folder": folder})
        self.state.sources.paths.update(hit.path for hit in hits)
        action = Action(tool="search", arguments=arguments, outcome=format_count(len(hits), "result"))
        return action, [Excerpt(hit.path, hit.start, hit.end) for hit in hits]

    def _triage_hits(self, hits: list[Excerpt]) -> list[Excerpt]:
        top_path = hits[0].path
        context = self.state.context
        if len(self.state.get_document(top_path).markdown) >= _LONG_DOCUMENT_CHARS:
            # The terms that identify a long document would match its first page, so rank by the other terms.
            selection = context.select_files(top_path)
            document_index = int(context.catalog.document_indexes[selection.rows[0]])
            _, start, end = hits[0]
            passage = Passage(
                document_index, self.state.get_document(top_path).get_page_number(start), start, end - start, None
            )
            self.question = focus_query(SearchQuery(selection, self.question, with_vectors=False), passage)
        ranked_windows = self._rank_windows(hits)
        score_by_path = {window.path: self.get_score(window) for window in reversed(ranked_windows)}
        triage_groups: dict[str, list[str]] = {}
        for path, score in sorted(score_by_path.items(), key=lambda entry: -entry[1]):
            score_gap = self.get_score(ranked_windows[0]) - score
            group = "skip" if score_gap > _SCORE_MARGIN else "maybe" if score_gap > _SCORE_MARGIN / 2 else "relevant"
            triage_groups.setdefault(group, []).append(path)
        actions = [
            Action(tool="sort", arguments={"paths": ", ".join(paths)}, outcome=group)
            for group, paths in triage_groups.items()
        ]
        self.agent.record_step("dive", "Weigh each passage against the question.", actions)
        return ranked_windows

    def _rank_windows(self, hits: list[Excerpt]) -> list[Excerpt]:
        """Split `hits` into windows of a few sentences, and return them by descending score."""
        windows: list[Excerpt] = []
        for rank, hit in enumerate(hits):
            first_index = len(windows)
            is_short_document = len(self.state.get_document(hit.path).markdown) <= _MAX_UNSPLIT_DOCUMENT_CHARS
            for sentence in split_excerpt(self.state, hit):
                if len(windows) > first_index and (
                    is_short_document or sentence.end - windows[-1].start <= _WINDOW_CHARS
                ):
                    windows[-1] = windows[-1]._replace(end=sentence.end)
                else:
                    windows.append(sentence)
            for window in windows[first_index:]:
                self.rank_penalties.setdefault(window, _RANK_PENALTY_WEIGHT * math.log1p(rank))
        texts = [f"{self.get_title(window.path)}: {self.state.get_text(window)}" for window in windows]
        self.logits |= zip(windows, self.reranker.score_texts(self.question, texts).tolist(), strict=True)
        return sorted(dict.fromkeys(windows), key=self.get_score, reverse=True)

    def get_score(self, window: Excerpt) -> float:
        """Return the reranker logit of `window` minus its search rank penalty."""
        return self.logits[window] - self.rank_penalties[window]

    def _follow_references(self, ranked_windows: list[Excerpt]) -> list[Excerpt]:
        """Return the best window of each document that `ranked_windows` refer to, and of each newer version."""
        follow_ups = self.state.find_follow_up_paths(ranked_windows)
        for version in read_document(self.state.context, ranked_windows[0].path, max_chars=1).versions:
            if version.newer and self.state.is_file_in_scope(version.path):
                follow_ups = {version.path: f"a newer version of {ranked_windows[0].path}"} | follow_ups
        actions = []
        follow_up_windows = []
        for path, reason in [
            item for item in follow_ups.items() if item[0] not in {other.path for other in ranked_windows}
        ][:_MAX_FOLLOW_UPS]:
            action, hits = self._search_passages(self.question, path, 2)
            actions.append(action.model_copy(update={"because": reason}))
            follow_up_windows += self._rank_windows(hits or [self._get_document_head(path)])[:1]
        if actions:
            self.agent.record_step("backtrack", "Follow what the best passages refer to.", actions)
        return sorted(follow_up_windows, key=lambda window: -self.get_score(window))
