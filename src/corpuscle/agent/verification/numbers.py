"""Extracts the numbers in a text, and compares them by value."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from decimal import Decimal

_SCALES = {"thousand": 3, "k": 3, "million": 6, "m": 6, "mm": 6, "billion": 9, "bn": 9, "b": 9, "trillion": 12}
_ONES = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_TEENS = ("ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_NUMBER_BY_WORD = {word: n for n, word in enumerate((*_ONES, *_TEENS), 1)} | {
    word: 10 * n for n, word in enumerate(_TENS, 2)
}
_NUMBER_MENTION = re.compile(
    r"(?P<currency>[$€£¥]\s?)?"
    r"(?:(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?)"
    rf"|\b(?P<words>(?:{'|'.join(_TENS)})[- ](?:{'|'.join(_ONES)})|{'|'.join(_NUMBER_BY_WORD)})\b)"
    rf"(?:\s?(?P<scale>{'|'.join(_SCALES)})\b)?(?P<percent>\s?(?:%|per ?cent))?",
    re.IGNORECASE,
)
_UNIT = re.compile(r"[- ](?:business |working )?(?:hour|day|week|month|year|dollar|euro|pound)", re.IGNORECASE)
_LABEL = re.compile(
    r"\b(?:no|number|pages?|p|sections?|clause|article|exhibit|schedule|annex|appendix|amendment|version)\.? ?\Z",
    re.IGNORECASE,
)
_TABLE_UNIT = re.compile(r"(?:\bin |\(\$? ?)\$?(thousand|million|billion)s\b|[$(£€'’]000s?\b", re.IGNORECASE)
_LIST_MARKER = re.compile(r"^\s*\d{1,2}[.)] (?=\D)|\[d?\d{1,2}\]|\bd\d{1,3}\b", re.MULTILINE)


@dataclass(frozen=True)
class NumberMention:
    """A number in a text, with its notation."""

    text: str
    number: Decimal
    scale: int  # the exponent of the following scale word: 6 for "million"
    is_percent: bool
    is_amount: bool  # money, a percentage or a duration, as opposed to a year or a section number
    is_label: bool  # follows a word such as "section" or "page"
    is_spelled_out: bool

    @property
    def value(self) -> Decimal:
        return self.number.scaleb(self.scale)

    def has_same_value(self, other: NumberMention, scales: Collection[int]) -> bool:
        """Compare by value. An unscaled `other` may use any of `scales`: in thousands, 11,935 equals 11.935 million."""
        return self.value == other.value or (
            not other.scale and any(self.value == other.number.scaleb(scale) for scale in scales)
        )

    def is_rounding_of(self, exact: Decimal) -> bool:
        """Return whether this is `exact` rounded to the digits shown. The sign is ignored: prose states it in words."""
        tolerance = Decimal(5).scaleb(int(self.number.as_tuple().exponent) - 1)
        shifts = (0, 2) if self.is_percent else {0, -self.scale, min(0, 3 - self.scale), min(0, 6 - self.scale)}
        return any(abs(abs(exact).scaleb(shift) - self.number) <= tolerance for shift in shifts)


def extract_numbers(text: str) -> list[NumberMention]:
    """Return the numbers in `text`, written in digits or in words."""
    mentions = []
    for match in _NUMBER_MENTION.finditer(text):
        spelled_value = sum(_NUMBER_BY_WORD.get(word, 0) for word in re.split("[- ]", (match["words"] or "").lower()))
        number = Decimal(match["digits"].replace(",", "") if match["digits"] else spelled_value)
        scale = _SCALES.get((match["scale"] or "").lower(), 0)
        amount_indicators = match["currency"], scale, match["percent"], "," in match[0], _UNIT.match(text, match.end())
        label = _LABEL.search(text, max(0, match.start() - 12), match.start())
        mentions.append(
            NumberMention(
                match[0],
                number,
                scale,
                bool(match["percent"]),
                any(amount_indicators),
                bool(label),
                bool(spelled_value),
            )
        )
    return mentions


def find_declared_scales(text: str) -> set[int]:
    """Return the exponents of the table units that `text` declares: 3 for "in thousands"."""
    return {_SCALES[(word or "thousand").lower()] for word in _TABLE_UNIT.findall(text)}


def extract_claimed_numbers(answer: str) -> list[NumberMention]:
    """Return the numbers in `answer`, except list markers and spelled-out non-amounts ("one of the two parties")."""
    return [
        mention
        for mention in extract_numbers(_LIST_MARKER.sub(" ", answer))
        if mention.is_amount or not mention.is_spelled_out
    ]


def find_missing_numbers(
    mentions_to_check: Iterable[NumberMention], texts: Iterable[str], scales: Collection[int] = ()
) -> list[NumberMention]:
    """Return the items of `mentions_to_check` whose value is in none of `texts`."""
    if not (mentions_to_check := list(mentions_to_check)):
        return []
    text_mentions = {mention for text in texts for mention in extract_numbers(text)}
    return [
        mention
        for mention in mentions_to_check
        if not any(mention.has_same_value(other, scales) for other in text_mentions)
    ]
