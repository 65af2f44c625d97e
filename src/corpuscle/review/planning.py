"""Validates a review request and plans its work, before any flow, cluster or model is started."""

from corpuscle.models.chat.factory import DEFAULT_LOCAL_MODEL, is_served, open_chat_model
from corpuscle.models.chat.protocol import compute_cache_key
from corpuscle.query.context import QueryContext
from corpuscle.review.batch.runner import BatchRunner
from corpuscle.review.results import BatchRequest, ScanRequest
from corpuscle.review.scan.runner import ScanRunner
from corpuscle.storage.object_store import ObjectStore


def plan_review(
    store: ObjectStore, context: QueryContext, request: ScanRequest | BatchRequest, sheet: bytes | None = None
) -> ScanRunner | BatchRunner:
    """Return the runner for `request`. If `sheet` is set, a batch reads it and `request.questions` is only a name."""
    settings = context.settings
    if is_served(settings):
        model = open_chat_model(settings)
        name = model.name
        key = model.cache_key
    else:  # planning must not load the weights
        name = settings.llm_model or DEFAULT_LOCAL_MODEL
        key = compute_cache_key(local_model=name, small=settings.llm_small)
    if isinstance(request, ScanRequest):
        return ScanRunner(store, context, name, request, model_key=key)
    return BatchRunner(store, context, name, request, sheet, model_key=key)
