"""The `Corpus` methods for e-discovery, from the matter's inventory to a production."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from corpuscle.discovery import results
from corpuscle.schemas.errors import BadArgumentsError
from corpuscle.schemas.results import Listing
from corpuscle.schemas.settings import format_validation_error

if TYPE_CHECKING:
    from corpuscle.corpus.view import View

FilePath = str | os.PathLike[str]


def _build_request[R: results.DiscoveryRequest](request_type: type[R], **options: Any) -> R:
    arguments = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
        if value is not None
    }
    try:
        return request_type.model_validate(arguments)
    except ValidationError as error:
        raise BadArgumentsError(f"bad arguments: {format_validation_error(error)}") from error


def _resolve_output_uri(out: FilePath | None, view: View) -> str | None:
    from corpuscle.storage.locations import normalize_location
    from corpuscle.tabular.files import check_output

    if out is not None:
        check_output(out := normalize_location(out), view.store.s3_options)
    return out


class DiscoveryMethods(ABC):
    """The options are those of the commands of the same names; see docs/reference/discovery.md."""

    @abstractmethod
    def view(self, user: str | None = None, snapshot: int | None = None) -> View:
        """Return a view of `snapshot` for `user`."""

    def matter(self, *, user: str | None = None, snapshot: int | None = None, **changes: Any) -> results.MatterReport:
        """Apply changes to the time zone, custodians, families, hash list or duplicates, and summarize the matter."""
        from corpuscle.discovery.inventory import configure_matter

        return configure_matter(self.view(user, snapshot), _build_request(results.MatterRequest, **changes))

    def documents(
        self,
        *,
        out: FilePath | None = None,
        threads: bool = False,
        near: float | None = None,
        limit: int | None = None,
        cursor: str | None = None,
        user: str | None = None,
        snapshot: int | None = None,
        **filters: Any,
    ) -> Listing[results.DocumentItem]:
        """List each document with its control number, family, custodians, hashes, duplicates and tags."""
        from corpuscle.access import audit_log
        from corpuscle.discovery.inventory import build_inventory
        from corpuscle.query.tools.pagination import PageWindow
        from corpuscle.tabular.files import write_table

        if near is not None and not 0.5 <= near <= 1:
            raise BadArgumentsError(f"near must be between 0.5 and 1, got {near}")
        page_slice = PageWindow(sys.maxsize, limit or 0, cursor, limit is None).slice
        view = self.view(user, snapshot)
        output_uri = _resolve_output_uri(out, view)
        request = _build_request(results.DocumentFilter, **filters)
        table, total, notes = build_inventory(view, request, threads, near, slice(None) if output_uri else page_slice)
        if output_uri:
            audit_log.record_event(view.store, user, "documents", [request.folder], documents=total)
            write_table(output_uri, table, view.store.s3_options)
        items = [
            results.DocumentItem(**row) for row in (table[page_slice] if output_uri else table).iter_rows(named=True)
        ]
        next_cursor = str(page_slice.stop) if page_slice.stop < total else None
        return Listing[results.DocumentItem](items=items, total=total, next=next_cursor, notes=notes)

    def terms(
        self,
        terms: FilePath | Sequence[str],
        *,
        out: FilePath | None = None,
        user: str | None = None,
        snapshot: int | None = None,
        **filters: Any,
    ) -> results.TermReport:
        """Build the search-term report. `terms` is a file of terms or a list of them."""
        from corpuscle.access import audit_log
        from corpuscle.discovery.input_files import read_terms
        from corpuscle.discovery.terms.report import build_term_table, report_terms
        from corpuscle.tabular.files import write_table

        view = self.view(user, snapshot)
        output_uri = _resolve_output_uri(out, view)
        parsed_terms = read_terms(os.fspath(terms) if isinstance(terms, os.PathLike) else terms, view.store.s3_options)
        request = _build_request(results.DocumentFilter, **filters)
        report = report_terms(view, parsed_terms, request)
        if output_uri or user:
            audit_log.record_event(
                view.store, user, "terms", [request.folder], terms=len(parsed_terms), snapshot=report.snapshot
            )
        if output_uri:
            write_table(output_uri, build_term_table(report), view.store.s3_options)
        return report

    def tag(
        self,
        tag: str,
        *paths: str,
        scan: FilePath | None = None,
        verdict: Sequence[str] | None = None,
        user: str | None = None,
        snapshot: int | None = None,
        **options: Any,
    ) -> results.TagReport:
        """Tag the documents at `paths`, those that match `query`, or those that `scan` found."""
        from corpuscle.discovery import input_files
        from corpuscle.discovery.matter.documents import MatterDocuments
        from corpuscle.discovery.tags import history as tag_history
        from corpuscle.discovery.tags import operations

        view = self.view(user, snapshot)
        request = _build_request(results.TagRequest, tag=tag, paths=paths, **options)
        if not scan:
            return operations.apply_tag(view, request)
        # A document that a privilege scan left undecided is withheld until a person decides.
        undecided_verdicts = (
            ("maybe", input_files.UNKNOWN)
            if tag_history.is_privilege(tag_history.normalize_tag(tag)) and not request.remove
            else ()
        )
        verdicts = (*results.FOUND_VERDICTS, *undecided_verdicts) if verdict is None else verdict
        scan_results = input_files.read_scan(MatterDocuments(view), os.fspath(scan), verdicts)
        report = operations.apply_tag(view, request, scan_results.is_found)
        report.notes = scan_results.notes + report.notes
        return report

    def tags(
        self, path: str = "/", *, history: bool = False, user: str | None = None, snapshot: int | None = None
    ) -> results.TagListing:
        """List the tags of a document or a folder. With `history`, list who changed them and when."""
        from corpuscle.discovery.tags.operations import list_tags

        return list_tags(self.view(user, snapshot), path, history)

    def sample(
        self,
        *,
        coded: FilePath | None = None,
        confidence: float = 0.95,
        user: str | None = None,
        snapshot: int | None = None,
        **options: Any,
    ) -> results.SampleReport:
        """Write a blind sample to the sheet `out`, or evaluate the review against the completed sheet `coded`."""
        from corpuscle.discovery import validation_sample

        if (coded is None) == (options.get("out") is None):
            raise BadArgumentsError("pass either --out to draw a sample or --coded to evaluate one")
        if coded is not None:
            return validation_sample.evaluate_sample(self.view(user, snapshot), os.fspath(coded), confidence)
        return validation_sample.draw_sample(
            self.view(user, snapshot), _build_request(results.SampleRequest, **options)
        )

    def produce(
        self, out: FilePath, *, user: str | None = None, snapshot: int | None = None, **options: Any
    ) -> results.ProductionReport:
        """Write the next volume into the directory `out`, and its privilege log next to it."""
        from corpuscle.discovery.production.volume import produce_volume

        return produce_volume(self.view(user, snapshot), _build_request(results.ProductionRequest, out=out, **options))
