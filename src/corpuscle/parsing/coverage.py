"""Finds source text that is missing from a file's converted Markdown."""

import re
from collections.abc import Iterable, Iterator, Sequence

_NON_ALPHANUMERIC = re.compile(r"[\W_]+")
_LINK_TARGET = re.compile(r"\]\([^)\s]*\)|<br>")


def keep_alphanumerics(text: str) -> str:
    """Return `text` with only its letters and digits."""
    return _NON_ALPHANUMERIC.sub("", text)


def split_into_word_runs(text: str) -> Iterator[list[str]]:
    """Yield each line as a paragraph with one run per word, so that matching ignores differences in layout."""
    return ([f"{word} " for word in _LINK_TARGET.sub(" ", line).split()] for line in text.split("\n"))


def find_missing_paragraphs(markdown: str, paragraphs: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yield, once, the text of each paragraph that has a run which does not occur in `markdown`."""
    haystack = keep_alphanumerics(_LINK_TARGET.sub("", markdown))
    offset = 0
    yielded_texts: set[str] = set()
    for runs in paragraphs:
        for run in filter(None, map(keep_alphanumerics, runs)):
            # Most runs follow the previous one, so searching near `offset` first keeps this linear.
            match_offset = haystack.find(run, offset, offset + len(run) + 2000)
            if match_offset < 0:
                match_offset = haystack.find(run)
            if match_offset < 0:
                if (text := " ".join("".join(runs).split())) not in yielded_texts:
                    yielded_texts.add(text)
                    yield text
                break
            offset = match_offset
