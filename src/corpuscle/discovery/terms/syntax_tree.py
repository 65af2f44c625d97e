"""The syntax tree of a search term. `str(node)` is the term in canonical form."""

import re
from dataclasses import dataclass

PROXIMITY_RULE = (
    "a w/N b: in either order; a pre/N b: in that order. Word positions differ by at most N, so neighbours are w/1. "
    "Between phrases, the nearest ends count, and the two sides may not overlap. There are no stop words."
)

_WILDCARDS = {"*": ".*", "?": ".", "=": "[0-9]"}


@dataclass(frozen=True)
class TermWord:
    text: str  # case-folded, including wildcards
    stemmed: bool = False

    @property
    def prefix(self) -> str:
        """The text before the first wildcard."""
        return re.split(r"[*?=]", self.text)[0]

    @property
    def is_plain(self) -> bool:
        """Whether the word has no wildcard and is not stemmed."""
        return not self.stemmed and self.prefix == self.text

    @property
    def regex(self) -> str:
        """The word with its wildcards translated to a regular expression."""
        return "".join(_WILDCARDS.get(character, character) for character in self.text)

    def __str__(self) -> str:
        return f"{self.text}~" if self.stemmed else self.text


@dataclass(frozen=True)
class PhraseNode:
    words: tuple[TermWord, ...]

    def __str__(self) -> str:
        text = " ".join(map(str, self.words))
        return f'"{text}"' if len(self.words) > 1 or text in ("and", "or", "not") else text


@dataclass(frozen=True)
class ProximityNode:
    left: TermNode
    right: TermNode
    distance: int
    ordered: bool
    negated: bool  # matches an occurrence of `left` with no `right` within `distance`

    def __str__(self) -> str:
        operator = f"{'NOT ' if self.negated else ''}{'pre' if self.ordered else 'w'}/{self.distance}"
        return f"{_format_operand(self.left)} {operator} {_format_operand(self.right)}"


@dataclass(frozen=True)
class OrNode:
    parts: tuple[TermNode, ...]

    def __str__(self) -> str:
        return " OR ".join(map(_format_operand, self.parts))


@dataclass(frozen=True)
class AndNode:
    parts: tuple[TermNode, ...]

    def __str__(self) -> str:
        return " AND ".join(map(_format_operand, self.parts))


@dataclass(frozen=True)
class NotNode:
    part: TermNode

    def __str__(self) -> str:
        return f"NOT {_format_operand(self.part)}"


@dataclass(frozen=True)
class FieldNode:
    name: str
    part: TermNode

    def __str__(self) -> str:
        return f"{self.name}:{f'({self.part})' if isinstance(self.part, NotNode) else _format_operand(self.part)}"


@dataclass(frozen=True)
class DateNode:
    relation: str  # one of : < <= > >=
    period: str  # after ":", also FIRST..LAST or "none"

    def __str__(self) -> str:
        return f"date{self.relation}{self.period}"


TermNode = PhraseNode | ProximityNode | OrNode | AndNode | NotNode | FieldNode | DateNode


def _format_operand(node: TermNode) -> str:
    return f"({node})" if isinstance(node, ProximityNode | OrNode | AndNode) else str(node)


def has_positions(node: TermNode) -> bool:
    """Return whether `node` matches at word positions, and so can be an operand of w/N."""
    return (
        all(map(has_positions, node.parts))
        if isinstance(node, OrNode)
        else isinstance(node, PhraseNode | ProximityNode)
    )
