"""Snippets: the part of a passage that shows why it matched."""

import functools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping

from corpuscle.index.bm25 import stem_text

SNIPPET_CHARS = 320
_LEAD_CHARS = 60
_NON_ASCII_WORD_CHARACTER = re.compile(r"[^\W\x00-\x7f]")
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")


@functools.lru_cache(maxsize=100_000)
def _stem_word(word: str) -> str:
    return "".join(stem_text(word))


def _get_invariant_prefix(term: str) -> str:
    """Return a prefix of every word that stems to `term`. "Dying" stems to "die", and "skies" to "sky"."""
    return term.removesuffix("ie").rstrip("eily") or term[0]


def _find_term_spans(text: str, weights: Mapping[str, float]) -> list[tuple[int, int, str]]:
    """Return (start, end, term) for each word in `text` that stems to a term in `weights`."""
    if text.isascii() or not _NON_ASCII_WORD_CHARACTER.search(text):
        # Stemming changes only suffixes, so only words with a matching prefix need to be stemmed.
        lowercase_text = text.lower()
        words = []
        for prefix in {_get_invariant_prefix(term) for term in weights}:
            offset = -1
            while (offset := lowercase_text.find(prefix, offset + 1)) >= 0:
                is_inside_word = offset > 0 and lowercase_text[offset - 1].isalnum()
                if not is_inside_word and (word := _WORD.match(text, offset)):
                    words.append(word)
    else:
        words = list(_WORD.finditer(text))
    return sorted({(*word.span(), stem) for word in words if (stem := _stem_word(word[0])) in weights})


def build_snippet(passage: str, weights: Mapping[str, float]) -> tuple[str, list[tuple[int, int]]]:
    """Return the window of `passage` with the highest total term weight, on one line, and the term spans in it."""
    text = " ".join(passage.split())
    term_spans = _find_term_spans(text, weights)
    term_starts, term_ends, terms = zip(*term_spans, strict=True) if term_spans else ((), (), ())

    def score_window(start: int) -> float:
        window_terms = terms[bisect_left(term_starts, start) : bisect_right(term_ends, start + SNIPPET_CHARS)]
        return sum(map(weights.__getitem__, dict.fromkeys(window_terms)))

    max_start = max(0, len(text) - SNIPPET_CHARS)
    window_starts = [0, *(min(max_start, max(0, term_start - _LEAD_CHARS)) for term_start, _, _ in term_spans)]
    start = max(dict.fromkeys(window_starts), key=score_window)
    end = start + SNIPPET_CHARS
    if start:
        start = text.find(" ", start - 1, start + _LEAD_CHARS // 2) + 1 or start
    if end < len(text):
        end = max(text.rfind(" ", start, end + 1), end - _LEAD_CHARS // 2)
    prefix = "…" if start else ""
    suffix = "…" if end < len(text) else ""
    shift = len(prefix) - start
    highlights = [
        (term_start + shift, term_end + shift)
        for term_start, term_end, _ in term_spans
        if start <= term_start and term_end <= end
    ]
    return prefix + text[start:end] + suffix, highlights
