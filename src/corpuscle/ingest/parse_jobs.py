"""Processes one batch of files on a worker: fetch, hash, parse, chunk, store.

Work that is too large for one job is stored under the run's prefix and returned to the scheduler: packs of a large
container's members, and groups of pages of a long or scanned file.
"""

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import polars as pl

from corpuscle.ingest.content_claims import ContentClaims
from corpuscle.ingest.executor import LossCause, WorkerContext
from corpuscle.ingest.parse_watchdog import ParseWatchdog, limit_parser_resources
from corpuscle.ingest.stored_contents import select_config_terms
from corpuscle.models.encoders.tokenization import get_shared_tokenizer
from corpuscle.parsing.chunking import split_into_chunks
from corpuscle.parsing.context import Dependency, ParseContext
from corpuscle.parsing.document import PageText, ParsedFile
from corpuscle.parsing.failures import KILLED
from corpuscle.parsing.mentions import add_mentions
from corpuscle.parsing.registry import parse_file, read_pages
from corpuscle.schemas.snapshot import FrozenModel, ObjectRef
from corpuscle.schemas.status import Status, UnreadableError
from corpuscle.schemas.tables import CHUNKS, DOCUMENTS, OUTCOMES
from corpuscle.sources.base import SourceReader

FILE_OVERHEAD_BYTES = 2000  # the fixed cost of opening a file, as an equivalent number of bytes read
MAX_PACK_COST = 4_000_000

_TOKENIZER_BATCH_SIZE = 2048  # tokens take a hundred times the memory of their text
_PACK_SCHEMA = pl.Schema(
    {"content_id": pl.String(), "name": pl.String(), "data": pl.Binary(), "format": pl.String(), "depth": pl.Int64()}
)

DocumentRow = dict[str, Any]


class RawContent(NamedTuple):
    """The bytes of a source file or container member, before parsing."""

    content_id: str
    name: str
    data: bytes
    format: str | None = None
    depth: int = 0  # the number of enclosing containers


@dataclass(frozen=True)
class ParseRunContext:
    """The state that all parse jobs of one run share."""

    worker_context: WorkerContext
    source: SourceReader
    claims: ContentClaims
    output_prefix: str
    parser_config: str
    passwords: Sequence[str] = field(repr=False)
    has_gpus: bool = False


@dataclass
class PendingDocument:
    """A document with deferred pages that separate jobs still have to parse."""

    row: DocumentRow
    parsed: ParsedFile
    depends_on: set[Dependency]
    original: ObjectRef
    pages: dict[int, PageText] = field(default_factory=dict)


@dataclass(frozen=True)
class ParseJob:
    """One batch of work for `parse_batch`."""

    run_context: ParseRunContext
    batch_id: int
    work: pl.DataFrame | ObjectRef | PendingDocument  # a LISTING, a pack of members, or a document with all its pages
    track_current_content: bool = False  # whether to record each content id in `claims` before parsing it
    crashed_content_ids: frozenset[str] = frozenset()  # the contents that crashed earlier attempts
    loss_causes: tuple[LossCause, ...] = ()  # of earlier attempts


@dataclass(frozen=True)
class PagesJob:
    """One group of deferred pages for `parse_pages`."""

    run_context: ParseRunContext
    original: ObjectRef
    format: str
    page_numbers: list[int]
    gpu: bool
    loss_causes: tuple[LossCause, ...] = ()  # of earlier attempts


class ParsedBatch(FrozenModel):
    """The checkpoint of a batch. It is stored under runs/, so its field names must not change.

    A row of `outcomes` that has a content id takes its status from that document.
    """

    outcomes: ObjectRef
    documents: ObjectRef
    chunks: ObjectRef
    file_count: int
    document_count: int
    page_count: int
    text_bytes: int


@dataclass
class ParseJobOutput:
    """The checkpoint of a batch, and the follow-up work that the batch produced."""

    checkpoint: ParsedBatch
    packs: list[ObjectRef]
    pending_documents: list[PendingDocument]


def parse_batch(job: ParseJob) -> ParseJobOutput:
    """Parse `job.work`, and store its outcomes, documents and chunks under the run's prefix."""
    parser = _BatchParser(job)
    outcomes = OUTCOMES.to_frame()
    worker_context = job.run_context.worker_context
    output_prefix = job.run_context.output_prefix
    if isinstance(job.work, PendingDocument):
        job.work.parsed.deferred = []
        job.work.parsed.set_pages(job.work.pages)
        job.work.parsed.finalize_status(has_members=bool(job.work.row["members"]))
        parser.add_document(job.work.row, job.work.parsed, job.work.depends_on)
    elif isinstance(job.work, ObjectRef):
        parser.parse_contents([RawContent(*row) for row in worker_context.store.read_table(job.work).iter_rows()])
    else:
        outcomes, contents = _fetch_files(job.run_context, job.work)
        parser.parse_contents(parser.claim_contents(contents))
    documents = add_mentions(_build_documents_table(parser.rows))
    # Files named in a load file's record are parts of that record, not references.
    documents = documents.with_columns(pl.when(pl.col("format").ne_missing("record")).then("mentions"))
    checkpoint = ParsedBatch(
        outcomes=worker_context.store.add_table(output_prefix, outcomes),
        documents=worker_context.store.add_table(output_prefix, documents),
        chunks=worker_context.store.add_table(output_prefix, chunk_documents(worker_context, documents)),
        file_count=outcomes.height,
        document_count=documents.height,
        page_count=int(documents["page_starts"].list.len().sum()),
        text_bytes=int(documents["markdown"].str.len_bytes().sum()),
    )
    return ParseJobOutput(checkpoint, parser.packs, parser.pending_documents)


def parse_pages(job: PagesJob) -> tuple[dict[int, PageText], set[Dependency]]:
    """Parse `job.page_numbers`, and return the pages and the settings that affected them."""
    worker_context = job.run_context.worker_context
    settings = worker_context.settings
    data = worker_context.store.fetch_object(job.original)
    with limit_parser_resources(settings, len(data), job.gpu) as watchdog:
        watchdog.start_timeout(len(data))
        context = ParseContext(settings, job.run_context.passwords, watchdog.reset_timeout, gpu=job.gpu)
        return read_pages(data, job.format, job.page_numbers, context), context.depends_on


def _fetch_files(run_context: ParseRunContext, files: pl.DataFrame) -> tuple[pl.DataFrame, list[RawContent]]:
    """Fetch and hash `files`. Return one OUTCOMES row per file, and the contents that were fetched."""
    max_file_bytes = run_context.worker_context.settings.max_file_bytes

    def fetch_content(file: tuple[str, bytes | None, str, int]) -> RawContent | UnreadableError:
        path, key, version, size = file
        if size > max_file_bytes:
            return UnreadableError(Status.TOO_LARGE, f"over max_file_bytes ({max_file_bytes:,})")
        try:
            data = run_context.source.fetch_file(path, key, version)
        except UnreadableError as error:
            return error
        return RawContent(hashlib.sha256(data).hexdigest(), path, data)

    listing_rows = files.select("path", "key", "version", "size").iter_rows()
    with ThreadPoolExecutor(run_context.source.max_concurrent_fetches) as pool:
        results = list(
            (pool.map if run_context.source.max_concurrent_fetches > 1 else map)(fetch_content, listing_rows)
        )
    outcome_rows = [
        (result.content_id, None, None)
        if isinstance(result, RawContent)
        else (None, result.status.value, result.reason)
        for result in results
    ]
    columns = pl.DataFrame(outcome_rows, dict.fromkeys(("content_id", "status", "reason"), pl.String), orient="row")
    return files.with_columns(columns).select(OUTCOMES.names()), [
        result for result in results if isinstance(result, RawContent)
    ]


class _BatchParser:
    """Parses the contents of one job, and accumulates their rows and follow-up work."""

    def __init__(self, job: ParseJob) -> None:
        self._job = job
        self._run_context = job.run_context
        self._settings = job.run_context.worker_context.settings
        self._seen_content_ids: set[str] = set()
        self._queued_members: list[RawContent] = []
        self._queued_cost = 0
        self.rows: list[DocumentRow] = []
        self.packs: list[ObjectRef] = []
        self.pending_documents: list[PendingDocument] = []

    def claim_contents(self, contents: list[RawContent]) -> list[RawContent]:
        """Return those of `contents` that are neither stored already nor claimed by another batch."""
        unseen_contents = []
        for content in contents:
            if content.content_id not in self._seen_content_ids:
                self._seen_content_ids.add(content.content_id)
                unseen_contents.append(content)
        if not unseen_contents:
            return []
        is_claimed = self._run_context.claims.claim_contents(
            self._job.batch_id, [content.content_id for content in unseen_contents]
        )
        return list(compress(unseen_contents, is_claimed))

    def parse_contents(self, contents: list[RawContent]) -> None:
        """Parse `contents`, then their members, one nesting level at a time."""
        self._seen_content_ids.update(content.content_id for content in contents)
        while contents:
            with limit_parser_resources(self._settings, max(len(content.data) for content in contents)) as watchdog:
                for content in contents:
                    self._set_current_content(content.content_id)
                    self._parse_content(content, watchdog)
            self._set_current_content("")
            contents = self._claim_queued_members()

    def _set_current_content(self, content_id: str) -> None:
        if self._job.track_current_content:
            self._run_context.claims.set_current_content(self._job.batch_id, content_id)

    def _claim_queued_members(self) -> list[RawContent]:
        members = self._queued_members
        self._queued_members = []
        self._queued_cost = 0
        return self.claim_contents(members)

    def _parse_content(self, content: RawContent, watchdog: ParseWatchdog) -> None:
        run_context = self._run_context
        watchdog.start_timeout(len(content.data))
        context = ParseContext(
            self._settings,
            run_context.passwords,
            watchdog.reset_timeout,
            may_defer=True,
            has_remote_gpu=run_context.has_gpus,
        )
        if content.content_id in self._job.crashed_content_ids:
            parsed = ParsedFile("", [], Status.FAILED, KILLED)
        else:
            parsed = parse_file(content.data, content.name, context, content.format)
        row = {
            "content_id": content.content_id,
            "md5": hashlib.md5(content.data, usedforsecurity=False).hexdigest(),
            "members": list(self._extract_members(content, parsed, context, watchdog)) if parsed.members else None,
        }
        if parsed.deferred:
            watchdog.cancel_timeout()
            parsed.members = ()
            original = run_context.worker_context.store.add_object(run_context.output_prefix, ".original", content.data)
            self.pending_documents.append(PendingDocument(row, parsed, context.depends_on, original))
        else:
            self.add_document(row, parsed, context.depends_on)

    def _extract_members(
        self, container: RawContent, parsed: ParsedFile, context: ParseContext, watchdog: ParseWatchdog
    ) -> Iterator[DocumentRow]:
        """Yield one entry per member and queue it for parsing. A queue over `MAX_PACK_COST` is stored as a pack."""
        is_too_deep = container.depth >= self._settings.max_nesting
        for name, data, modified, format, within in parsed.members:
            entry: DocumentRow = {"name": name, "within": within, "modified": modified, "size": 0}
            if isinstance(data, bytes):
                entry["size"] = len(data)
                data = context.build_too_large_error("max_nesting") if is_too_deep else data
            if isinstance(data, UnreadableError):
                yield entry | {"status": data.status.value, "reason": data.reason}
                continue
            content_id = hashlib.sha256(data).hexdigest()
            yield entry | {"content_id": content_id}
            self._queued_members.append(RawContent(content_id, name, data, format, container.depth + 1))
            self._queued_cost += len(data) + FILE_OVERHEAD_BYTES
            if self._queued_cost > MAX_PACK_COST:
                watchdog.cancel_timeout()
                if members := self._claim_queued_members():
                    pack = pl.DataFrame(members, _PACK_SCHEMA, orient="row")
                    self.packs.append(
                        self._run_context.worker_context.store.add_table(self._run_context.output_prefix, pack)
                    )
            watchdog.reset_timeout()

    def add_document(self, row: DocumentRow, parsed: ParsedFile, depends_on: set[Dependency]) -> None:
        """Complete `row` with the text and metadata of `parsed`, and append it to `rows`."""
        markdown, page_starts = parsed.join_pages()
        self.rows.append(
            row
            | {
                "status": parsed.status.value,
                "reason": _replace_surrogates(parsed.reason),
                "format": parsed.format or None,
                "parser": _select_config_terms(self._run_context.parser_config, frozenset(depends_on)),
                "title": _replace_surrogates(parsed.title),
                "author": _replace_surrogates(parsed.author),
                "created": parsed.created,
                "metadata": _replace_surrogates(json.dumps(parsed.metadata, ensure_ascii=False, default=str))
                if parsed.metadata
                else None,
                "page_starts": page_starts,
                "markdown": _replace_surrogates(markdown),
            }
        )


_select_config_terms = functools.lru_cache(maxsize=64)(select_config_terms)


def _replace_surrogates(text: str | None) -> str | None:
    """Replace lone surrogates, which some formats can represent and UTF-8 cannot."""
    return text if text is None or text.isascii() else text.encode(errors="replace").decode()


def _build_documents_table(rows: list[DocumentRow]) -> pl.DataFrame:
    """Build the table with Arrow, because Polars converts Python list columns slowly, one row at a time."""
    import pyarrow as pa

    return pl.DataFrame(pa.Table.from_pylist(rows, DOCUMENTS.to_frame().to_arrow().schema))


def chunk_documents(worker_context: WorkerContext, documents: pl.DataFrame) -> pl.DataFrame:
    """Split `documents` into chunks that fit the embedder's window, and return their CHUNKS rows."""
    check_window_fit = get_shared_tokenizer(
        worker_context.settings.cache_directory, worker_context.embedder
    ).check_window_fit

    def check_texts_fit(texts: Sequence[str]) -> list[bool]:
        return [
            is_fitting
            for start in range(0, len(texts), _TOKENIZER_BATCH_SIZE)
            for is_fitting in check_window_fit(texts[start : start + _TOKENIZER_BATCH_SIZE])
        ]

    rows = [
        (content_id, *chunk)
        for content_id, markdown, page_starts in documents.select("content_id", "markdown", "page_starts").iter_rows()
        for chunk in split_into_chunks(markdown, page_starts, check_texts_fit)
    ]
    return pl.DataFrame(rows, CHUNKS, orient="row")
