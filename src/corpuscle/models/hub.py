"""Model file lookup. The network is used only if the files are not on this machine."""

import hashlib
import logging
import os
import textwrap
from pathlib import Path

from corpuscle.schemas.errors import UnavailableError, summarize_error

_CONFIG_FILE_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja"]
_OTHER_RUNTIME_PATTERNS = ["onnx/*", "openvino/*", "coreml/*", "runs/*"]

_logger = logging.getLogger(__name__)


def locate_model(name: str, revision: str | None = None) -> Path:
    """Return the directory of a local or Hugging Face model, downloading the model if it is not cached."""
    local_directory = Path(name).expanduser()
    if local_directory.is_dir():
        return local_directory.resolve()
    if directory := find_cached_model(name, revision):
        return directory
    _logger.info("Downloading model %s", name)
    if directory := _download_snapshot(name, revision, None, local_files_only=False):
        return directory
    raise UnavailableError(f"the model {name} has no weight files; check its name")


def find_cached_model(name: str, revision: str | None = None, cache_directory: Path | None = None) -> Path | None:
    """Return the directory of a Hugging Face model, or None if it is not completely cached."""
    return _download_snapshot(name, revision, cache_directory, local_files_only=True)


def get_cache_directory() -> Path:
    """Return the Hugging Face cache directory."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


def _download_snapshot(
    name: str, revision: str | None, cache_directory: Path | None, local_files_only: bool
) -> Path | None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

    for weights_pattern in ("*.safetensors", "*pytorch_model.bin"):
        try:
            directory = snapshot_download(
                name,
                revision=revision,
                cache_dir=cache_directory,
                allow_patterns=[*_CONFIG_FILE_PATTERNS, weights_pattern],
                ignore_patterns=_OTHER_RUNTIME_PATTERNS,
                local_files_only=local_files_only,
            )
        except HFValidationError as error:
            raise UnavailableError(
                f"the model {name} is neither a folder nor a Hugging Face model name; check the name"
            ) from error
        except Exception as error:  # the hub's errors share no base class with its HTTP client's
            if local_files_only and isinstance(error, LocalEntryNotFoundError):
                _logger.debug("Model %s is not cached with weights matching %s", name, weights_pattern)
                continue
            cause = textwrap.shorten(summarize_error(error.__cause__ or error), 100, placeholder=" ...")
            raise UnavailableError(
                f"cannot get the model {name} ({cause}); check its name, "
                "or download it with `corpuscle models FOLDER` on a machine with network access"
            ) from error
        if any(Path(directory).rglob(weights_pattern)):
            return Path(directory)
    return None


def compute_revision(name: str, directory: Path) -> str:
    """Return the commit hash of a Hugging Face model, or a digest of a local model's files."""
    if not Path(name).expanduser().is_dir():
        return directory.name
    digest = hashlib.sha256()
    for path in sorted(path for path in directory.rglob("*") if path.is_file() and ".git" not in path.parts):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


def get_version(name: str, directory: Path) -> str:
    """Return a value that changes with the model's files. Unlike `compute_revision`, it reads none of them."""
    if not Path(name).expanduser().is_dir():
        return directory.name
    statuses = {path.name: path.stat() for path in sorted(directory.iterdir()) if path.is_file()}
    return repr([(file_name, status.st_size, status.st_mtime_ns) for file_name, status in statuses.items()])


def suppress_library_logs() -> None:
    """Disable the progress bars and warnings of transformers."""
    from transformers.utils import logging as transformers_logging

    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
