"""Assigns each content to one batch, so that it is parsed once however many paths refer to it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import polars as pl


class ContentClaims(Protocol):
    """The workers' interface to the claim table of one run."""

    def claim_contents(self, batch_id: int, content_ids: Sequence[str]) -> list[bool]:
        """Return, for each of `content_ids`, whether the batch `batch_id` should parse it."""

    def set_current_content(self, batch_id: int, content_id: str) -> None:
        """Record the content that a batch is about to parse, to attribute a crash. An empty id means no content."""

    def pop_current_content(self, batch_id: int) -> str | None:
        """Return and clear the id that `set_current_content` last recorded for `batch_id`."""


class ContentClaimTable:
    """An in-memory implementation of `ContentClaims`."""

    def __init__(self, reusable_ids: pl.Series) -> None:
        """Create a table in which no batch can claim `reusable_ids`, the contents that need no parsing."""
        self._reusable_keys = np.sort(reusable_ids.str.head(32).str.decode("hex").to_numpy().astype("S16"))
        self._batch_id_by_key: dict[bytes, int] = {}
        self._current_content_ids: dict[int, str] = {}

    def claim_contents(self, batch_id: int, content_ids: Sequence[str]) -> list[bool]:
        """Claim the unclaimed `content_ids`, and return whether `batch_id` owns each."""
        keys = [bytes.fromhex(content_id[:32]) for content_id in content_ids]
        key_array = np.array(keys, "S16")
        reusable_mask = self._reusable_keys.searchsorted(key_array) < self._reusable_keys.searchsorted(
            key_array, "right"
        )
        return [
            not is_reusable and self._batch_id_by_key.setdefault(key, batch_id) == batch_id
            for key, is_reusable in zip(keys, reusable_mask, strict=True)
        ]

    def set_current_content(self, batch_id: int, content_id: str) -> None:
        """Record the content that `batch_id` is about to parse."""
        self._current_content_ids[batch_id] = content_id

    def pop_current_content(self, batch_id: int) -> str | None:
        """Return and clear the content that `batch_id` was parsing."""
        return self._current_content_ids.pop(batch_id, None)
