"""Determines which models the settings need, and downloads or checks each.

An output directory has the layout of the Hugging Face cache, so that vLLM also finds its model there.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from corpuscle.ingest import persisted_settings
from corpuscle.maintenance.results import ModelAvailability, ModelListing, ModelRole, ModelState
from corpuscle.models import hub, offline_bundle
from corpuscle.models.chat.factory import DEFAULT_LOCAL_MODEL
from corpuscle.models.encoders.model_cache import DEFAULT_EMBEDDER
from corpuscle.parsing.formats.pdf import docling_layout
from corpuscle.parsing.ocr import tesseract_engine
from corpuscle.schemas.errors import BadRequestError, UnavailableError
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import EmbedderConfig, Snapshot

_logger = logging.getLogger(__name__)

_DOCLING_SUBDIRECTORY = "docling"  # of the output directory
_TABLE_REVISION = "v2.3.0"  # the revision that Docling's own downloader uses


@dataclass(frozen=True)
class _ModelRequirement:
    role: ModelRole
    name: str
    revision: str | None = None
    directory: Path | None = None  # set for a model that is loaded from its own directory, not by name


def download_models(
    settings: Settings,
    snapshot: Snapshot | None,
    output_directory: str | os.PathLike[str] | None,
    check: bool,
    chat: bool,
) -> ModelListing:
    """Download the models that `settings` and `snapshot` need, to `output_directory` or the default cache.

    With `check`, only report their state. With `chat`, include the local chat model.
    """
    if "://" in os.fspath(output_directory or ""):
        raise BadRequestError(
            f"the models need a local directory, got {output_directory}; download them locally, then copy them there"
        )
    root = None if output_directory is None else Path(output_directory).expanduser().resolve()
    docling_directory = None
    if any(parser_settings.pdf_mode != "fast" for parser_settings in _list_parser_settings(settings, snapshot)):
        docling_directory = root / _DOCLING_SUBDIRECTORY if root else docling_layout.get_weights_directory(settings)
    items = [
        _ensure_model(requirement, root, check)
        for requirement in _list_requirements(
            settings, snapshot.embedder if snapshot else None, docling_directory, chat
        )
    ]
    items += [_check_ocr_engine(*ocr) for ocr in list_ocr_engines(settings, snapshot)]
    environment = {"HF_HUB_OFFLINE": "1"}
    note = "All models are present. To disable further downloads:"
    if root:
        environment["HF_HUB_CACHE"] = str(root)
        if docling_directory:
            environment["CORPUSCLE_DOCLING_MODELS"] = str(docling_directory)
        note = "To use this directory (on another machine, substitute its path there):"
    return ModelListing(items=items, total=len(items), notes=[note], environment=environment)


def _list_parser_settings(settings: Settings, snapshot: Snapshot | None) -> list[Settings]:
    sources = snapshot.sources.values() if snapshot else ()
    # Uploads are parsed with `settings` unchanged, and each source with its persisted settings.
    return [
        settings,
        *(
            persisted_settings.apply_parser_settings(
                settings, persisted_settings.merge_parser_settings(settings, source)
            )
            for source in sources
        ),
    ]


def list_ocr_engines(settings: Settings, snapshot: Snapshot | None) -> list[tuple[str, str | None]]:
    """List each distinct (engine, languages) that the settings or a source of `snapshot` selects."""
    parsers = _list_parser_settings(settings, snapshot)
    return list(
        dict.fromkeys(
            (parser_settings.ocr, parser_settings.ocr_languages)
            for parser_settings in parsers
            if parser_settings.ocr != "off"
        )
    )


def _list_requirements(
    settings: Settings, embedder: EmbedderConfig | None, docling_directory: Path | None, chat: bool
) -> Iterator[_ModelRequirement]:
    if embedder:  # it embeds queries until the vectors of a new embedder are complete
        yield _ModelRequirement("embedder", embedder.model, embedder.revision)
    if not embedder or settings.embedder not in (None, embedder.model):
        yield _ModelRequirement("embedder", settings.embedder or DEFAULT_EMBEDDER)
    yield _ModelRequirement("reranker", settings.reranker)
    if chat and not settings.llm_url and "://" not in (settings.vllm or ""):  # Ray reads a model in a bucket itself
        yield _ModelRequirement("chat", settings.vllm or settings.llm_model or DEFAULT_LOCAL_MODEL)
    if docling_directory:
        yield _create_docling_requirement("layout", docling_directory, docling_layout.LAYOUT_MODEL_DIRECTORY, None)
        yield _create_docling_requirement(
            "tables", docling_directory, docling_layout.TABLE_MODEL_DIRECTORY, _TABLE_REVISION
        )


def _create_docling_requirement(
    role: ModelRole, directory: Path, weights: str, revision: str | None
) -> _ModelRequirement:
    repository = weights.partition("/")[0]
    return _ModelRequirement(role, repository.replace("--", "/"), revision, directory / repository)


def _ensure_model(requirement: _ModelRequirement, root: Path | None, check: bool) -> ModelState:
    def build_state(state: ModelAvailability, directory: Path | None, note: str | None = None) -> ModelState:
        size = sum(path.stat().st_size for path in offline_bundle.list_model_files(directory)) if directory else None
        return ModelState(
            role=requirement.role,
            name=requirement.name,
            state=state,
            folder=str(directory) if directory else None,
            size=size,
            note=note,
        )

    local_directory = Path(requirement.name).expanduser()
    if local_directory.is_dir():
        return build_state(
            "present",
            local_directory,
            "a local directory, which the other machine needs at the same path" if root else None,
        )
    try:
        model_directory, problem = _find_model(requirement, root)
        if not problem:
            return build_state("present", model_directory)
        if not check:
            _logger.info("downloading the %s model %s", requirement.role, requirement.name)
            _download_model(requirement, root)
            model_directory, problem = _find_model(requirement, root)
        return build_state("missing", None, problem) if problem else build_state("fetched", model_directory)
    except UnavailableError as error:
        _logger.info("model %s is unavailable: %s", requirement.name, type(error).__name__)
        return build_state("missing", None, str(error))
    except OSError as error:
        raise UnavailableError(
            f"cannot use {requirement.directory or root}: {error.strerror}; choose another directory"
        ) from error


def _find_model(requirement: _ModelRequirement, root: Path | None) -> tuple[Path | None, str | None]:
    """Return the model's directory and its problem, if any. Only a copy made for offline use has checksums."""
    if requirement.directory:
        model_directory = requirement.directory if any(requirement.directory.rglob("*.safetensors")) else None
    else:
        model_directory = hub.find_cached_model(requirement.name, requirement.revision, root)
    if not model_directory:
        return None, f"not in {requirement.directory or root or hub.get_cache_directory()}"
    if root or (model_directory / offline_bundle.CHECKSUM_FILE_NAME).exists():
        return model_directory, offline_bundle.find_integrity_error(model_directory)
    return model_directory, None


def _download_model(requirement: _ModelRequirement, root: Path | None) -> None:
    source = hub.locate_model(requirement.name, requirement.revision)
    if requirement.directory:
        offline_bundle.copy_model(source, requirement.directory)
    elif root:
        repository = root / source.parents[1].name
        offline_bundle.copy_model(source, repository / "snapshots" / source.name)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(source.name)


def _check_ocr_engine(engine: str, languages: str | None) -> ModelState:
    if engine == "rapidocr":
        return ModelState(role="ocr", name="rapidocr", state="present", note="installed with Corpuscle")
    try:
        tesseract_engine.check_languages(languages)
    except UnavailableError as error:
        return ModelState(role="ocr", name="tesseract", state="missing", note=str(error))
    return ModelState(role="ocr", name="tesseract", state="present", note="a system package, which each machine needs")
