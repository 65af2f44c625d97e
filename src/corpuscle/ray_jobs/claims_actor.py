"""The Ray actor that stores each run's `ContentClaimTable`, so that every worker can call it."""

import logging
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import ray

from corpuscle.ingest.content_claims import ContentClaimTable
from corpuscle.schemas.errors import UnavailableError

_logger = logging.getLogger(__name__)


class ClaimsActor:
    """Stores the claim tables of concurrent runs by name."""

    def __init__(self) -> None:
        self._claim_tables: dict[str, ContentClaimTable] = {}

    def put_table(self, name: str, claim_table: ContentClaimTable) -> None:
        """Store `claim_table` under `name`."""
        self._claim_tables[name] = claim_table

    def remove_table(self, name: str) -> None:
        """Remove the table `name`, if it exists."""
        self._claim_tables.pop(name, None)

    def call_method(self, name: str, method: Callable[..., Any], *arguments: object) -> Any:
        """Call `method` on the table `name`, and return its result."""
        return method(self._claim_tables[name], *arguments)


def create_claims_actor() -> Any:
    """Start a `ClaimsActor` on the driver's node, so that the failure of another node loses no claims."""
    node_selector = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(ClaimsActor).options(num_cpus=0, max_restarts=-1, label_selector=node_selector).remote()


def _get_result(result_ref: Any) -> Any:
    try:
        return ray.get(result_ref)
    except (ray.exceptions.RayActorError, KeyError) as error:  # a restarted actor has no tables
        raise UnavailableError("the Ray claims actor died; rerun the command to resume") from error


def _remove_table(actor: Any, name: str) -> None:
    if ray.is_initialized():  # otherwise the call would start Ray
        try:
            actor.remove_table.remote(name)
        except Exception as error:  # the actor may belong to an earlier Ray session
            _logger.debug("cannot remove claim table %s: %s", name, type(error).__name__)


class RayContentClaims:
    """An implementation of `ContentClaims` that forwards each call to a table in a `ClaimsActor`."""

    def __init__(self, actor: Any, claim_table: ContentClaimTable) -> None:
        self._actor = actor
        self._table_name = uuid.uuid4().hex
        _get_result(actor.put_table.remote(self._table_name, claim_table))
        # Unpickling skips __init__, so only the driver's instance removes the table.
        weakref.finalize(self, _remove_table, actor, self._table_name).atexit = False

    def _call_method(self, method: Callable[..., Any], *arguments: object) -> Any:
        return _get_result(self._actor.call_method.remote(self._table_name, method, *arguments))

    def claim_contents(self, batch_id: int, content_ids: Sequence[str]) -> list[bool]:
        """Claim the unclaimed `content_ids`, and return whether `batch_id` owns each."""
        return list(self._call_method(ContentClaimTable.claim_contents, batch_id, content_ids))

    def set_current_content(self, batch_id: int, content_id: str) -> None:
        """Record the content that `batch_id` is about to parse."""
        self._call_method(ContentClaimTable.set_current_content, batch_id, content_id)

    def pop_current_content(self, batch_id: int) -> str | None:
        """Return and clear the content that `batch_id` was parsing."""
        return self._call_method(ContentClaimTable.pop_current_content, batch_id) or None
