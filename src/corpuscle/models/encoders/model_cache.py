"""Artifacts derived from a sentence-transformers model once per machine, so that inference needs no torch."""

import functools
import hashlib
import logging
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, cast

from pydantic import BaseModel
from tokenizers import Tokenizer

from corpuscle.models import hub
from corpuscle.schemas.errors import BadRequestError, UnavailableError, summarize_error, translate_cache_errors
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.snapshot import EmbedderConfig
from corpuscle.utils.directories import build_directory_once

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_MAX_WINDOW_TOKENS = 8192  # some models declare no limit; chunks are far shorter than this

# (query prefix, document prefix) of model families whose cards require prefixes that their configuration omits.
_MODEL_CARD_PREFIXES = {
    r"(multilingual-)?e5-(small|base|large)(-v2)?": ("query: ", "passage: "),
    r"bge-(small|base|large)-en(-v1\.5)?": ("Represent this sentence for searching relevant passages: ", ""),
}

_logger = logging.getLogger(__name__)


class EmbedderProfile(BaseModel):
    """The properties of an embedding model, cached in `profile.json`."""

    query_prefix: str
    document_prefix: str
    window_tokens: int
    dimensions: int


def cache_per_process[**P, T](load: Callable[P, T]) -> Callable[P, T]:
    """Cache the last two results of `load`. A lock ensures that concurrent callers share one load."""
    cached_load = cast(Callable[P, T], functools.lru_cache(maxsize=2)(load))
    load_lock = threading.Lock()

    @functools.wraps(load)
    def get_cached(*args: P.args, **kwargs: P.kwargs) -> T:
        with load_lock:
            return cached_load(*args, **kwargs)

    return get_cached


def load_model(name: str, revision: str, device: str = "cpu") -> SentenceTransformer:
    """Load a sentence-transformers model, after verifying that its files match `revision`."""
    directory = hub.locate_model(name, revision)
    if hub.compute_revision(name, directory) != revision:
        raise BadRequestError(f"the model in {name} has changed; ingest with --embedder {name} to embed again")
    hub.suppress_library_logs()
    from sentence_transformers import SentenceTransformer

    try:
        model: SentenceTransformer = SentenceTransformer(str(directory), device=device, local_files_only=True)
    except Exception as error:  # the exception type depends on the library that reads the file or architecture
        raise UnavailableError(
            f"{name} does not load as a sentence-transformers model: {summarize_error(error)}"
        ) from error
    return model.eval()


def prepare_artifacts(
    cache_directory: Path, name: str, revision: str, artifact_name: str, build: Callable[[Path], None]
) -> Path:
    """Return the cache directory of the model's `artifact_name`, calling `build` to fill it on first use."""
    digest = hashlib.sha256(f"{name}@{revision}".encode()).hexdigest()[:16]
    with translate_cache_errors(cache_directory / "models"):
        return build_directory_once(cache_directory / "models" / f"{digest}-{artifact_name}", build)


def _prepare_profile(cache_directory: Path, name: str, revision: str) -> Path:
    def write_profile(directory: Path) -> None:
        _logger.info("Caching the profile and tokenizer of model %s", name)
        model = load_model(name, revision)
        tokenizer = getattr(model.tokenizer, "backend_tokenizer", model.tokenizer)
        if not isinstance(tokenizer, Tokenizer):
            raise BadRequestError(
                f"{name} has no tokenizer.json, which is required to measure chunk lengths; use another model"
            )
        prompts = model.prompts
        default_prompt = prompts.get(model.default_prompt_name or "") or ""
        profile = EmbedderProfile(
            query_prefix=prompts.get("query") or default_prompt,
            document_prefix=prompts.get("document")
            or prompts.get("passage")
            or prompts.get("corpus")
            or default_prompt,
            window_tokens=min(model.max_seq_length or _MAX_WINDOW_TOKENS, _MAX_WINDOW_TOKENS),
            dimensions=len(model.encode("a")),
        )
        (directory / "profile.json").write_text(profile.model_dump_json())
        tokenizer.save(str(directory / "tokenizer.json"))

    return prepare_artifacts(cache_directory, name, revision, "profile", write_profile)


def resolve_embedder_config(settings: Settings, current_config: EmbedderConfig | None) -> EmbedderConfig:
    """Return the embedder configuration for `settings`. Unset values default to the corpus's `current_config`."""
    config = current_config
    if settings.embedder or config is None:
        name = settings.embedder or DEFAULT_EMBEDDER
        directory = hub.locate_model(
            name, current_config.revision if current_config and current_config.model == name else None
        )
        name = str(directory) if Path(name).expanduser().is_dir() else name
        revision = hub.compute_revision(name, directory)
        if config is None or (config.model, config.revision) != (name, revision):
            config = _load_default_config(settings.cache_directory, name, revision)
    prefix_overrides = settings.model_dump(include={"query_prefix", "document_prefix"}, exclude_none=True)
    return config.model_copy(update=prefix_overrides)


def _load_default_config(cache_directory: Path, name: str, revision: str) -> EmbedderConfig:
    profile = EmbedderProfile.model_validate_json(
        (_prepare_profile(cache_directory, name, revision) / "profile.json").read_text()
    )
    for family_pattern, prefixes in _MODEL_CARD_PREFIXES.items():
        if re.fullmatch(family_pattern, name.rpartition("/")[2]) and not profile.query_prefix:
            profile.query_prefix, profile.document_prefix = prefixes
    return EmbedderConfig(model=name, revision=revision, **profile.model_dump())


def load_tokenizer(cache_directory: Path, config: EmbedderConfig) -> Tokenizer:
    """Load the model's cached tokenizer, with padding and truncation disabled."""
    tokenizer = Tokenizer.from_file(
        str(_prepare_profile(cache_directory, config.model, config.revision) / "tokenizer.json")
    )
    tokenizer.no_padding()
    tokenizer.no_truncation()  # the limit in tokenizer.json can differ from the model's
    return tokenizer
