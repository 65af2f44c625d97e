"""A cache of the latest object of a numbered series, revalidated without holding a lock across storage I/O."""

import math
import threading
import time
from collections.abc import Callable
from typing import Protocol

from corpuscle.storage.object_store import ObjectStore

_HEDGE_SECONDS = 0.1  # how long callers wait for another thread's revalidation before one of them starts its own


class _HasNumber(Protocol):
    @property
    def number(self) -> int: ...


class LatestVersionCache[T: _HasNumber]:
    """Caches the last of `<prefix>/<n>.json`, and revalidates it by checking whether the next object exists.

    A caller gets a value that was the latest at most `ttl_seconds` before its call. If storage cannot confirm that, the
    call raises: an expired value is never returned.
    """

    def __init__(self, store: ObjectStore, prefix: str, load: Callable[[ObjectStore], T], ttl_seconds: float) -> None:
        self._store = store
        self._prefix = prefix
        self._load = load
        self._ttl_seconds = ttl_seconds
        self._value: T | None = None
        self._validated_at = -math.inf  # the start of the latest revalidation that succeeded
        self._started_at = -math.inf  # the start of the latest revalidation
        self._validated = threading.Condition()

    def _has_next(self, value: T) -> bool:
        return self._store.has_object(f"{self._prefix}/{value.number + 1}.json")

    def get_if_fresh(self) -> T | None:
        """Return the value if that takes no network request and no parsing. A zero TTL implies a local store."""
        is_fresh = time.monotonic() < self._validated_at + self._ttl_seconds  # read before `_value`, set after it
        if (value := self._value) is None:
            return None
        return value if (is_fresh if self._ttl_seconds else not self._has_next(value)) else None

    def get_latest(self) -> T:
        """Return the value, revalidating it if its TTL has expired."""
        return self._get_validated_after(time.monotonic() - self._ttl_seconds)

    def refresh_latest(self) -> T:
        """Return the value, revalidating it regardless of its TTL."""
        return self._get_validated_after(time.monotonic())

    def _get_validated_after(self, earliest: float) -> T:
        with self._validated:
            while True:
                if self._value is not None and self._validated_at > earliest:
                    return self._value
                now = time.monotonic()
                if self._started_at <= earliest or now >= self._started_at + _HEDGE_SECONDS:
                    break
                self._validated.wait(self._started_at + _HEDGE_SECONDS - now)
            self._started_at = now
            value = self._value
        if value is None or self._has_next(value):
            value = self._load(self._store)
        with self._validated:
            if self._value is None or value.number > self._value.number:  # a slower thread may bring an older value
                self._value = value
            self._validated_at = max(self._validated_at, now)
            self._validated.notify_all()
            return self._value
