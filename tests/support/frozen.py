"""Replays recorded calls against the corpus fixtures in tests/fixtures."""

from pathlib import Path

from corpuscle.corpus.view import View

FIXTURES = Path(__file__).parents[1] / "fixtures"
BUCKET = "frozen"  # the source is on S3, so that the corpus contains no machine-specific path


def replay_call(corpus, call, user=None, snapshot=None, **arguments):
    if call in vars(View):
        return getattr(corpus.view(user, snapshot), call)(**arguments).model_dump(mode="json")
    result = getattr(corpus, call)(**arguments, **({"user": user} if user else {}))
    return result.decode() if isinstance(result, bytes) else result.model_dump(mode="json")


def select_recorded_fields(actual, recorded):
    """Return `actual` without the fields that `recorded` lacks, because later versions may add fields."""
    if isinstance(actual, dict) and isinstance(recorded, dict):
        return {key: select_recorded_fields(value, recorded[key]) for key, value in actual.items() if key in recorded}
    if isinstance(actual, list) and isinstance(recorded, list) and len(actual) == len(recorded):
        return list(map(select_recorded_fields, actual, recorded, strict=True))
    return actual
