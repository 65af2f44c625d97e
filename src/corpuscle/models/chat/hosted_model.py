"""Lets commands find the model that `serve --vllm` hosts on this machine, through a file with mode 0600."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from pydantic import SecretStr

from corpuscle.schemas.settings import Settings

_logger = logging.getLogger(__name__)


def _get_registration_path(settings: Settings) -> Path:
    return settings.cache_directory / "hosted" / f"{hashlib.sha256(settings.corpus.encode()).hexdigest()[:32]}.json"


@contextmanager
def register_hosted_model(settings: Settings, url: str) -> Iterator[None]:
    """Register the hosted model for the duration of the block. `url` is the service's URL, ending in /v1."""
    assert settings.token
    registration = {
        "url": url,
        "key": settings.token.get_secret_value(),
        "model": settings.vllm,
        "process": os.getpid(),
    }
    path = _get_registration_path(settings)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(0o600)
    path.write_text(json.dumps(registration))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def apply_hosted_model(settings: Settings) -> Settings:
    """Return `settings` with the hosted model's URL and key, if it is running and they select no other model."""
    try:
        registration = json.loads(_get_registration_path(settings).read_bytes())
    except FileNotFoundError:
        return settings
    except (OSError, ValueError) as error:
        _logger.debug("ignoring an unreadable model registration: %s", type(error).__name__)
        return settings
    if settings.llm_url or settings.llm_model not in (None, registration["model"]):
        return settings
    if not psutil.pid_exists(registration["process"]):  # the service was killed, and another process may have its port
        return settings
    return settings.model_copy(update={"llm_url": registration["url"], "llm_api_key": SecretStr(registration["key"])})
