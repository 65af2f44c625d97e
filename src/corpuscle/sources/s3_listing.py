"""Lists an S3 prefix over concurrent connections, each on its own key range."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import partial
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.settings.s3 import S3Options
from corpuscle.storage import s3

if TYPE_CHECKING:
    from mypy_boto3_s3.type_defs import ObjectTypeDef


PAGE_KEYS = 1000  # S3's limit
_MAX_CONCURRENT_REQUESTS = 16  # above this, parsing the responses is the bottleneck
_PAGES_PER_TASK = 3
_MAX_SPLIT_POINTS = 8


class _KeyRange(NamedTuple):
    """The keys greater than `after`, up to and including `last`."""

    after: str
    last: str | None
    token: str | None = None  # the continuation token of the previous task
    first: str = ""  # the first key that the previous task listed


def list_pages[T](
    profile: str, options: S3Options, bucket: str, prefix: str, convert: Callable[[list[ObjectTypeDef]], T]
) -> Iterator[T]:
    """Yield `convert(page)` for pages that contain each object exactly once, in no particular order.

    An unfinished key range is split while connections are idle.
    """

    def list_range(key_range: _KeyRange) -> tuple[list[T], _KeyRange | None]:
        pages = []
        first_key = ""
        for _ in range(_PAGES_PER_TASK):
            page = s3.send_request(profile, partial(_request_page, bucket, prefix, key_range), options)
            items = page.get("Contents", [])
            keys = [key_range.after, *(item["Key"] for item in items)]
            # A listing of a single page is complete in any order.
            if (key_range.after or page["IsTruncated"]) and keys != sorted(set(keys)):
                raise UnavailableError(f"s3://{bucket} does not list keys in order; use another kind of bucket")
            items_in_range = [item for item in items if key_range.last is None or item["Key"] <= key_range.last]
            pages.append(convert(items_in_range))
            if not page["IsTruncated"] or len(items_in_range) < len(items):
                return pages, None
            first_key = first_key or (keys[1] if items else "")  # a page may be empty and not the last
            key_range = _KeyRange(keys[-1], key_range.last, page["NextContinuationToken"], first_key)
        return pages, key_range

    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
        running = {pool.submit(list_range, _KeyRange("", None))}
        while running:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for pages, remaining_range in (future.result() for future in finished):
                if remaining_range:
                    key_ranges = (
                        _split_range(remaining_range, len(prefix))
                        if len(running) < _MAX_CONCURRENT_REQUESTS // 2
                        else [remaining_range]
                    )
                    running |= {pool.submit(list_range, key_range) for key_range in key_ranges}
                yield from pages


def _request_page(bucket: str, prefix: str, key_range: _KeyRange, client: Any) -> Any:
    if key_range.token:
        parameters = {"ContinuationToken": key_range.token, "MaxKeys": PAGE_KEYS}
    elif key_range.after:  # a small page, because many ranges are empty
        parameters = {"StartAfter": key_range.after, "MaxKeys": PAGE_KEYS // 10}
    else:
        parameters = {"MaxKeys": PAGE_KEYS}
    return client.list_objects_v2(
        Bucket=bucket, Prefix=prefix, OptionalObjectAttributes=["RestoreStatus"], **parameters
    )


def _split_range(key_range: _KeyRange, start: int) -> list[_KeyRange]:
    """Split `key_range` after the common prefix of the keys just listed, from the character index `start` on.

    If those keys began with `doc-00`, there may be as many from `doc-01`, and again from `doc-1`. The split points
    affect only load balancing: any split points give the complete listing.
    """
    common_prefix = commonprefix([key_range.first, key_range.after])  # noqa: RUF071 (keys are not paths)
    split_points = [
        common_prefix[:index] + chr(ord(common_prefix[index]) + 1)
        for index in reversed(range(start, len(common_prefix)))
        if common_prefix[index].isalnum()
    ]
    split_points = [point for point in split_points if key_range.last is None or point < key_range.last]
    split_points = split_points[:: len(split_points) // _MAX_SPLIT_POINTS + 1]
    if not split_points:
        return [key_range]
    return [
        key_range._replace(last=split_points[0]),
        *map(_KeyRange, split_points, [*split_points[1:], key_range.last], strict=True),
    ]
