"""Locates a quote in a document's stored text."""

import re
from collections.abc import Iterable

from corpuscle.agent.verification.numbers import extract_claimed_numbers, find_missing_numbers
from corpuscle.query.segments.document import StoredDocument
from corpuscle.query.sentences import SENTENCE_OR_LINE_BOUNDARY

MIN_QUOTE_CHARS = 4
MAX_QUOTE_CHARS = 5000
_MARKUP = r"[\s*_`|#\\]"
_EQUIVALENT_CHARACTERS = ("'‘’", '"“”', "-‐‑–—−")


def normalize_quote(quote: str) -> str:
    """Remove whitespace, Markdown markup and enclosing punctuation from `quote`."""
    return re.sub(_MARKUP, "", quote).strip('."“”…')


def find_quote(document: StoredDocument, quote: str, start_offset: int = 0) -> tuple[int, int] | None:
    """Return the span of `quote`, ignoring case, whitespace and Markdown, or None.

    The first match from `start_offset` is preferred. The span is extended to whole words and numbers, so that "5,000"
    is not reported for "45,000".
    """
    characters = normalize_quote(quote)
    if not MIN_QUOTE_CHARS <= len(characters) <= MAX_QUOTE_CHARS:
        return None
    character_classes = (
        next((f"[{re.escape(group)}]" for group in _EQUIVALENT_CHARACTERS if char in group), re.escape(char))
        for char in characters
    )
    pattern = re.compile(f"{_MARKUP}*+".join(character_classes), re.IGNORECASE)
    text = document.markdown
    if (match := pattern.search(text, start_offset) or pattern.search(text)) is None:
        return None
    start, end = match.span()
    leading_match = re.search(
        r"(?:[0-9][.,](?=[0-9])|[A-Za-z0-9$€£])*.\Z", text[max(0, start - 40) : start + 1], re.DOTALL
    )
    trailing_match = re.match(
        r"(?:[.,](?=[0-9])|[A-Za-z0-9%])*(?: (?:thousand|[mb]illion)\b)?\.?", text[end : end + 40]
    )
    return start - (len(leading_match[0]) - 1 if leading_match else 0), end + (
        trailing_match.end() if trailing_match else 0
    )


def split_plain_sentences(text: str) -> list[str]:
    """Return the sentences and table rows of `text`, without Markdown markup."""
    plain_parts = (" ".join(re.sub(r"[*`|#]", " ", part).split()) for part in SENTENCE_OR_LINE_BOUNDARY.split(text))
    return [sentence for sentence in plain_parts if len(re.findall(r"\w", sentence)) >= 2 * MIN_QUOTE_CHARS]


def find_unsupported_numbers(answer: str, evidence: Iterable[str]) -> list[str]:
    """Return the text of each number in `answer` that is not in `evidence`."""
    return [mention.text for mention in find_missing_numbers(extract_claimed_numbers(answer), evidence)]
