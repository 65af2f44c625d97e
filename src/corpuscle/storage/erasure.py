"""The interface between a purge and the features that store data derived from documents."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from corpuscle.schemas.errors import MissingObjectError
from corpuscle.storage.object_store import ObjectStore

_MAX_CONCURRENT_READS = 16
_CONTENT_ID = re.compile(r"(?=([0-9a-f]{64}))")


@dataclass(frozen=True)
class PurgeTarget:
    """The documents that a purge erases."""

    path: str
    former_paths: Collection[str] = ()  # earlier names of its files, outside `path`
    content_ids: frozenset[str] = frozenset()
    file_ids: Collection[str] = ()

    @cached_property
    def paths(self) -> tuple[str, ...]:
        """`path`, then `former_paths`."""
        return self.path, *self.former_paths

    @cached_property
    def path_pattern(self) -> re.Pattern[str]:
        """Matches `paths` and their descendants, in plain text or JSON-escaped."""
        escaped = {json.dumps(path, ensure_ascii=is_ascii)[1:-1] for path in self.paths for is_ascii in (True, False)}
        return re.compile(rf"(?:{'|'.join(map(re.escape, escaped.union(self.paths)))})(?![\w-]|\.\w)")

    def is_mentioned_in(self, text: str) -> bool:
        """Return whether `text` contains a purged path or content id, in a field or in free text."""
        return bool(self.path_pattern.search(text)) or not self.content_ids.isdisjoint(_CONTENT_ID.findall(text))


# Must be idempotent. One that deletes saved results returns their count, for `PurgeReport.saved_results`.
type EraseFunction = Callable[[ObjectStore, PurgeTarget], int | None]


def find_json_values(text: str, key: str) -> list[Any]:
    """Return the values of `key` at any depth of the JSON document `text`."""
    values = []

    def collect_value(fields: dict[str, Any]) -> None:
        if key in fields:
            values.append(fields[key])

    if json.dumps(key) in text:  # avoids parsing most rows of a large table
        with suppress(ValueError):
            json.loads(text, object_hook=collect_value)
    return values


def delete_matching_objects(store: ObjectStore, keys: Iterable[str], predicate: Callable[[str, bytes], bool]) -> int:
    """Delete each of `keys` for which `predicate(key, data)` is true, and return their count."""

    def is_match(key: str) -> bool:
        try:
            data = store.get_object(key)
        except MissingObjectError:  # deleted since it was listed
            return False
        return predicate(key, data)

    keys = list(keys)
    with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as pool:
        matching_keys = [key for key, matches in zip(keys, pool.map(is_match, keys), strict=True) if matches]
    store.delete_objects(matching_keys)
    return len(matching_keys)
