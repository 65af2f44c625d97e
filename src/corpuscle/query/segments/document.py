"""One file's stored text, addressed by character, line or page."""

from bisect import bisect_right
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

# Texts of at least this length are decoded and scanned for line breaks once and then cached, so that reading one page
# does not process the entire text.
LONG_TEXT_CHARS = 200_000
LONG_TEXT_CACHE_SIZE = 8


@lru_cache(maxsize=LONG_TEXT_CACHE_SIZE)
def _find_line_breaks(markdown: str) -> NDArray[np.int64]:
    return np.flatnonzero(np.frombuffer(markdown.encode("utf-32-le", "surrogatepass"), np.uint32) == ord("\n"))


def get_line_number(markdown: str, position: int) -> int:
    """Return the 1-based number of the line that contains the character at `position`."""
    if len(markdown) < LONG_TEXT_CHARS:
        return markdown.count("\n", 0, position) + 1
    return int(_find_line_breaks(markdown).searchsorted(position)) + 1


@dataclass(frozen=True)
class StoredDocument:
    path: str
    status: str
    reason: str | None
    content_id: str | None
    markdown: str = ""
    page_starts: list[int] = field(default_factory=list)
    title: str | None = None
    author: str | None = None
    created: datetime | None = None

    def get_page_number(self, position: int) -> int:
        """Return the 1-based number of the page that contains the character at `position`."""
        return max(1, bisect_right(self.page_starts, position))

    def get_line_number(self, position: int) -> int:
        """Return the 1-based number of the line that contains the character at `position`."""
        return get_line_number(self.markdown, position)

    @property
    def line_count(self) -> int:
        return self.get_line_number(len(self.markdown) - 1) if self.markdown else 0

    def get_page_start(self, page: int) -> int:
        """Return the character offset of `page`, or the text length if there is no such page."""
        return self.page_starts[page - 1] if page <= len(self.page_starts) else len(self.markdown)

    def get_line_start(self, line: int) -> int:
        """Return the character offset of `line`, or the text length if there is no such line."""
        if line > self.line_count:
            return len(self.markdown)
        if line > 1 and len(self.markdown) >= LONG_TEXT_CHARS:
            return int(_find_line_breaks(self.markdown)[line - 2]) + 1
        return len(self.markdown) - len(self.markdown.split("\n", line - 1)[-1])
