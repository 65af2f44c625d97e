"""Corpuscle turns a bucket of documents into something an agent can explore like a file system."""

from corpuscle.utils.telemetry import disable_telemetry

disable_telemetry()  # libraries read their telemetry environment variables on import

from corpuscle.corpus.corpus import Corpus  # noqa: E402
from corpuscle.schemas.errors import CorpuscleError  # noqa: E402

__all__ = ["Corpus", "CorpuscleError"]
