"""The Python interface to a corpus."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from corpuscle.corpus.discovery_methods import DiscoveryMethods
from corpuscle.corpus.maintenance_methods import MaintenanceMethods
from corpuscle.corpus.model_methods import ModelMethods
from corpuscle.corpus.review_methods import ReviewMethods
from corpuscle.corpus.runtime import CorpusRuntime
from corpuscle.corpus.workspace_methods import WorkspaceMethods
from corpuscle.ingest.results import IngestReport
from corpuscle.schemas.settings import load_settings

if TYPE_CHECKING:
    from corpuscle.corpus.view import View
    from corpuscle.flows.refresh_stages import IngestRequest

_logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]


class Corpus(WorkspaceMethods, MaintenanceMethods, ReviewMethods, DiscoveryMethods, ModelMethods):
    """A directory or S3 prefix that contains parsed documents.

    Keyword arguments are settings (docs/reference/settings.md). Each method imports its own dependencies, so that
    reading never loads Ray or Prefect.
    """

    def __init__(self, uri: Location | None = None, **settings: Any) -> None:
        from corpuscle.storage.locations import open_corpus_store

        loaded_settings = load_settings(corpus=None if uri is None else os.fspath(uri), **settings)
        store = open_corpus_store(loaded_settings)
        super().__init__(store, loaded_settings.model_copy(update={"corpus": store.uri}), CorpusRuntime())

    def ingest(
        self,
        source: Location,
        *,
        at: str | None = None,
        vectors: bool = True,
        allow_mass_delete: bool = False,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        remove_include: Sequence[str] = (),
        remove_exclude: Sequence[str] = (),
        inventory: str | None = None,
        profile: str | None = None,
        dry_run: bool = False,
        progress: bool = False,
    ) -> IngestReport:
        """Update the corpus from a directory or an S3 prefix.

        The globs, `inventory` and `profile` are saved for later runs: None keeps the saved value, and an empty value
        clears it. `include` and `exclude` add to the saved globs; `remove_include` and `remove_exclude` remove from
        them.
        """
        from corpuscle.flows.refresh_stages import IngestRequest

        request = IngestRequest(
            os.fspath(source),
            at,
            vectors,
            allow_mass_delete,
            progress,
            include=include,
            exclude=exclude,
            remove_include=remove_include,
            remove_exclude=remove_exclude,
            inventory=inventory,
            profile=profile,
        )
        return self._run_ingest(request, dry_run)

    def refresh(
        self, *, vectors: bool = True, allow_mass_delete: bool = False, dry_run: bool = False, progress: bool = False
    ) -> IngestReport:
        """Update the corpus from all of its sources."""
        from corpuscle.flows.refresh_stages import IngestRequest

        return self._run_ingest(IngestRequest(None, None, vectors, allow_mass_delete, progress), dry_run)

    def _run_ingest(self, request: IngestRequest, dry_run: bool) -> IngestReport:
        from corpuscle.flows.launch import launch_ingest
        from corpuscle.flows.refresh_stages import IngestPipeline

        ingest = IngestPipeline(self.settings, request)
        return ingest.preview_changes() if dry_run else launch_ingest(ingest)

    def view_source(self, source: Location, *, progress: bool = False) -> View:
        """Return a view of a source without ingesting it. Its text is stored in the cache, with no vectors."""
        from corpuscle.flows.refresh_stages import IngestPipeline, IngestRequest
        from corpuscle.storage.locations import normalize_location
        from corpuscle.storage.scratch_corpus import update_scratch_corpus

        uri = normalize_location(source)
        _logger.info("updating the scratch corpus of a source that is not ingested")
        scratch_corpus = Corpus(self._get_scratch_directory(uri), **self.settings.model_dump(exclude={"corpus"}))
        with update_scratch_corpus(self._get_scratch_directory(uri)):
            request = IngestRequest(uri, vectors=False, allow_mass_delete=True, progress=progress)
            ingest = IngestPipeline(scratch_corpus.settings, request)
            from corpuscle.ray_jobs.task_executor import RayExecutor

            with RayExecutor() as executor:
                ingest.run_stages(executor)
        return scratch_corpus.view()
