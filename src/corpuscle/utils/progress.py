"""Progress on standard error: a bar on a terminal, and periodic lines otherwise."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn

_LOG_INTERVAL_SECONDS = 10


@contextmanager
def track_progress(is_enabled: bool, label: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the progress by an amount, measured in `unit`."""
    console = Console(stderr=True, quiet=not is_enabled or not total, highlight=False)
    columns = label, BarColumn(), TaskProgressColumn(), "{task.description}"
    start_time = time.monotonic()
    last_log_time = start_time
    completed = 0
    with Progress(
        *columns, console=console, disable=console.quiet or not console.is_terminal, refresh_per_second=2
    ) as bar:
        task = bar.add_task(f"0 of {total:,} {unit}", total=total)

        def advance_progress(amount: int) -> None:
            nonlocal completed, last_log_time
            completed += amount
            rate = completed / max(time.monotonic() - start_time, 1e-3)
            remaining_time = timedelta(seconds=round(max(0, total - completed) / rate)) if rate else "?"
            line = f"{completed:,} of {total:,} {unit}, {rate:,.1f}/s, {remaining_time} left"
            bar.update(task, completed=completed, description=line)
            if not console.is_terminal and (
                completed >= total or time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS
            ):
                last_log_time = time.monotonic()
                console.print(f"{label}: {line}")

        yield advance_progress
