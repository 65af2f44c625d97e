"""Runs the parts of a query on all cores. Polars, tantivy and faiss release the GIL while they compute."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import polars as pl

CORE_COUNT = pl.thread_pool_size()
_thread_pool = ThreadPoolExecutor(CORE_COUNT, "cores")


def map_in_parallel[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `function` applied to each of `items`, in order.

    The calling thread also processes items, so a query never waits for pool threads that are busy with another query.
    """
    results: dict[int, R] = {}
    pending_items = enumerate(items)

    def process_pending_items() -> None:
        for index, item in pending_items:
            results[index] = function(item)

    futures = [_thread_pool.submit(process_pending_items) for _ in range(min(CORE_COUNT, len(items)) - 1)]
    process_pending_items()
    for future in futures:
        if not future.cancel():
            future.result()
    return [results[index] for index in range(len(items))]


def select_in_parallel(table: pl.DataFrame, *columns: str | pl.Expr, **named_columns: pl.Expr) -> pl.DataFrame:
    """Evaluate `table.select` with the streaming engine, because the eager engine uses one core per column."""
    return table.lazy().select(*columns, **named_columns).collect(engine="streaming")
