"""The documents, excerpts and calculations that one agent has seen."""

from dataclasses import dataclass, field
from typing import NamedTuple

from corpuscle.agent.results import Calculation, Citation, Unresolved
from corpuscle.agent.saved_answers import AnswerSources
from corpuscle.agent.verification.quotes import find_quote
from corpuscle.query.context import QueryContext
from corpuscle.query.references.listing import Reference, list_references_in_span
from corpuscle.query.segments.document import StoredDocument
from corpuscle.query.tools.read import ReadResult
from corpuscle.schemas.results import Listing, Result
from corpuscle.utils.paths import is_within

_MAX_UNRESOLVED_REFERENCES = 30
_MAX_FOLLOW_UP_PATHS = 15


class Excerpt(NamedTuple):
    """A character range in the Markdown of the document at `path`."""

    path: str
    start: int
    end: int


@dataclass
class AgentState:
    """What one agent has seen in `folder`. A handle is a short name, such as d1, that the model uses for a path."""

    context: QueryContext
    folder: str
    handles: dict[str, str] = field(default_factory=dict)  # by path
    hit_lines: dict[str, int] = field(default_factory=dict)  # by path: the line of the latest search or grep hit
    follow_up_paths: dict[str, str] = field(default_factory=dict)  # by path: the reason to read it
    newer_versions: dict[str, list[str]] = field(default_factory=dict)  # by path: its newer versions
    maybe_paths: list[str] = field(default_factory=list)
    excerpts: list[Excerpt] = field(default_factory=list)
    calculations: list[Calculation] = field(default_factory=list)
    sources: AnswerSources = field(default_factory=AnswerSources)
    _documents: dict[str, StoredDocument] = field(default_factory=dict)
    _references: dict[Excerpt, list[Reference]] = field(default_factory=dict)

    def assign_handle(self, path: str) -> str:
        """Record `path` as a source, and return its handle, creating one on first use."""
        self.sources.paths.add(path)
        return self.handles.setdefault(path, f"d{len(self.handles) + 1}")

    def resolve_handle(self, handle: str) -> str:
        """Return the path of `handle`, or `handle` itself if it is not a known handle."""
        return next((path for path, path_handle in self.handles.items() if path_handle == handle.strip("[] ")), handle)

    def is_file_in_scope(self, path: str) -> bool:
        """Return whether `path` is a file within `folder`."""
        return is_within(path, self.folder) and self.context.catalog.find_row(path) is not None

    def get_document(self, path: str) -> StoredDocument:
        """Return the document at `path`, loading it on first use."""
        if path not in self._documents:
            self._documents[path] = self.context.read_document(path)
        return self._documents[path]

    def get_text(self, excerpt: Excerpt) -> str:
        """Return the Markdown of `excerpt`."""
        return self.get_document(excerpt.path).markdown[excerpt.start : excerpt.end]

    @property
    def paths_read(self) -> list[str]:
        return list(dict.fromkeys(excerpt.path for excerpt in self.excerpts))

    def mark_read(self, excerpt: Excerpt) -> None:
        """Record and audit an excerpt that the model is shown without the `read` tool, which audits its own calls."""
        self.excerpts.append(excerpt)
        self.assign_handle(excerpt.path)
        self.context.record_audit_event("read", {"path": excerpt.path}, self.build_citation(excerpt))

    def get_references(self, excerpt: Excerpt) -> list[Reference]:
        """Return the references in `excerpt`, extracting them on first use."""
        if excerpt not in self._references:
            self._references[excerpt] = list_references_in_span(
                self.context, self.get_document(excerpt.path), *excerpt[1:]
            )
        return self._references[excerpt]

    def list_unresolved_references(self) -> list[Unresolved]:
        """Return the references in `excerpts` whose target is missing, ambiguous or outside `folder`."""
        candidates_by_reference = {}
        references = (
            reference for excerpt in dict.fromkeys(self.excerpts) for reference in self.get_references(excerpt)
        )
        for reference in references:
            if not (reference.target and is_within(reference.target, self.folder)):
                candidates = [reference.target] if reference.target else reference.candidates
                candidates_by_reference[reference.path, reference.text] = candidates
        unresolved = [
            Unresolved(path=path, text=text, candidates=targets)
            for (path, text), targets in candidates_by_reference.items()
        ]
        return unresolved[:_MAX_UNRESOLVED_REFERENCES]

    def record_result(self, result: Result) -> str:
        """Record a tool's `result`, and return its text for the model, with a handle before each document."""
        if isinstance(result, ReadResult):
            return self._record_read_result(result)
        items = [item for item in getattr(result, "items", []) if isinstance(item, Result)]
        if not items or not isinstance(result, Listing):
            return result.render()
        for item in reversed(items):
            if line := getattr(item, "line", None) or next(
                (match.line for match in getattr(item, "matches", [])), None
            ):
                self.hit_lines[getattr(item, "path", "")] = line
        self.sources.paths.update(getattr(item, "path", self.folder) for item in items)
        return result.render_items(self._render_with_handle)

    def _render_with_handle(self, item: Result) -> str:
        """Render `item`. If it is a file in the question's folder, insert its handle after the indentation."""
        text = item.render()
        path = getattr(item, "path", self.folder)
        if not self.is_file_in_scope(path):
            return text
        indent_length = len(text) - len(text.lstrip())
        return f"{text[:indent_length]}[{self.assign_handle(path)}] {text[indent_length:]}"

    def _record_read_result(self, result: ReadResult) -> str:
        path = result.path
        document = self.get_document(path)
        text = f"[{self.assign_handle(path)}] {result.render()}"
        if result.matches is not None:
            lines = [match.line for match in result.matches]
            excerpts = [
                Excerpt(path, document.get_line_start(line), document.get_line_start(line + 1)) for line in lines
            ]
        elif result.markdown and result.lines:
            start = max(0, document.markdown.find(result.markdown, document.get_line_start(result.lines[0])))
            excerpts = [Excerpt(path, start, start + len(result.markdown))]
        else:
            excerpts = []
        self.excerpts += excerpts
        referenced_paths = (
            target for reference in result.references for target in (reference.target, *reference.candidates) if target
        )
        self.sources.paths.update(referenced_paths, result.backlinks, (version.path for version in result.versions))
        self.newer_versions[path] = [
            version.path for version in result.versions if version.newer and self.is_file_in_scope(version.path)
        ]
        follow_ups = dict.fromkeys(self.newer_versions[path], f"a newer version of {path}")
        follow_ups |= self.find_follow_up_paths(excerpts)
        follow_ups |= {
            backlink: f"it refers to {path}"
            for backlink in result.backlinks
            if self.is_file_in_scope(backlink) and backlink not in follow_ups
        }
        unread_follow_ups = {target: reason for target, reason in follow_ups.items() if target not in self.paths_read}
        self.follow_up_paths = unread_follow_ups | self.follow_up_paths
        unread_lines = (
            f"Not read yet: [{self.assign_handle(target)}] {target}"
            for target in list(unread_follow_ups)[:_MAX_FOLLOW_UP_PATHS]
        )
        return "\n".join([text, *unread_lines])

    def find_follow_up_paths(self, excerpts: list[Excerpt]) -> dict[str, str]:
        """Return the other documents that `excerpts` refer to, each with the reason to read it."""
        return {
            target: f'{excerpt.path} refers to "{reference.text}"'
            for excerpt in excerpts
            for reference in self.get_references(excerpt)
            for target in ([reference.target] if reference.target else reference.candidates)
            if target != excerpt.path and self.is_file_in_scope(target)
        }

    def merge_state(self, other: AgentState) -> None:
        """Add the excerpts, calculations and sources of the sub-agent state `other`."""
        self.excerpts += other.excerpts
        self.newer_versions |= other.newer_versions
        self.calculations += other.calculations
        self.sources.merge_sources(other.sources)
        for path in other.paths_read:
            self.assign_handle(path)

    def build_citation(self, excerpt: Excerpt) -> Citation:
        """Return the citation of `excerpt` in the current snapshot."""
        document = self.get_document(excerpt.path)
        return Citation(
            path=excerpt.path,
            page=document.get_page_number(excerpt.start),
            quote=self.get_text(excerpt),
            content_id=document.content_id or "",
            snapshot=self.context.snapshot.number,
        )

    def locate_quote(self, handle: str | None, quote: str) -> Citation | None:
        """Return a citation of `quote` in the document `handle`, or else in another document that was read, or None."""
        cited_path = self.resolve_handle(handle or "")
        for path in dict.fromkeys([*([cited_path] if cited_path in self.handles else []), *reversed(self.paths_read)]):
            # Boilerplate can occur several times, so prefer the first match after the start of an excerpt.
            starts = [excerpt.start for excerpt in reversed(self.excerpts) if excerpt.path == path] or [0]
            spans = [
                (span[0] - start, span)
                for start in starts
                if (span := find_quote(self.get_document(path), quote, start))
            ]
            if spans:
                return self.build_citation(Excerpt(path, *min(spans, key=lambda entry: (entry[0] < 0, entry[0]))[1]))
        return None
