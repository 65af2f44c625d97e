"""Finds the last of `<prefix>/1.json`, `2.json` and so on. None is ever deleted, so a full listing is unnecessary."""

import re
from bisect import bisect_left

from corpuscle.storage.object_store import ObjectStore

_PAGE_SIZE = 1000  # the maximum number of keys in one S3 listing response

_last_known_numbers: dict[tuple[str, str], int] = {}  # by corpus URI and prefix


def find_last_number(store: ObjectStore, prefix: str) -> int:
    """Return the highest object number under `prefix`, or 0 if there is no object."""

    def is_missing(number: int) -> bool:
        return not store.has_object(f"{prefix}/{number}.json")

    last_number = _last_known_numbers.get((store.uri, prefix), 0)
    is_listing_complete = False
    if not last_number or is_missing(last_number):  # it is missing if the corpus was recreated
        objects = store.list_objects(f"{prefix}/", max_count=_PAGE_SIZE)
        matches = (re.fullmatch(rf"{prefix}/(\d+)\.json", stored.key) for stored in objects)
        last_number = max((int(match[1]) for match in matches if match), default=0)
        is_listing_complete = len(objects) < _PAGE_SIZE
    if not is_listing_complete:  # exponential search, then binary search
        step = 1
        while not is_missing(last_number + step):
            last_number += step
            step *= 2
        last_number += bisect_left(range(last_number + 1, last_number + step), True, key=is_missing)
    _last_known_numbers[store.uri, prefix] = last_number
    return last_number
