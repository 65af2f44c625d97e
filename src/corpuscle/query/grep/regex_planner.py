"""Derives the words that a document must contain for a regular expression to match.

Patterns use Rust's syntax, for which Python has no parser. Each token that the two languages interpret differently is
first replaced by a less restrictive one, and the result is parsed by the standard library.
"""

import logging
import re
from functools import lru_cache
from itertools import product
from re import _parser
from typing import Any, NamedTuple

from corpuscle.index.word_index import AndQuery, IndexQuery, OrQuery, PhraseQuery, build_phrases
from corpuscle.schemas.errors import BadRequestError

_logger = logging.getLogger(__name__)

MAX_UNROLLED_CHARS = 2000  # the engine's worst-case time per byte grows with the unrolled pattern length
MATCH_ALL = AndQuery(())

_MAX_LITERAL_VARIANTS = 16
_MAX_CLASS_RANGE = 6
_MAX_PHRASES = 600
_SEPARATOR = " "  # represents one or more non-word characters, or the start or end of a line

_ESCAPE = r"\\[pPxuU]\{[^}]*\}|\\b\{[a-z-]+\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\."
_TOKEN = re.compile(rf"{_ESCAPE}|\[\^?\]?|\(\?P?<[^>]*>|\(\?[a-zA-Z-]*[:)]|\{{[^}}]*\}}|.", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"{_ESCAPE}|\[\^?\]?|.", re.DOTALL)
_PLAIN_CLASS = re.compile(r"\[\^?(?:\\[dswDSWtrn]|\\[^\w<>]|(?!--|&&|~~|\|\|)[^\\\[\]])+\]")
_WORD_BOUNDARY = re.compile(r"\\[b<>]|\\b\{(?:start|end)\}")


class RegexPlan(NamedTuple):
    index_query: IndexQuery
    # Runs on a full text. It matches wherever the pattern matches a line, and possibly elsewhere. None if unknown.
    prefilter_regex: str | None
    # Runs on a full text. A non-empty match without a line break is also a match of the pattern.
    multiline_regex: str | None


def _tokenize_regex(regex: str) -> list[str]:
    """Split `regex` into tokens. A character class, including nested classes, is one token."""
    tokens = []
    start = 0
    while match := _TOKEN.match(regex, start):
        class_depth = 1 if match[0].startswith("[") else 0
        end = match.end()
        while class_depth and (class_token := _CLASS_TOKEN.match(regex, end)):
            if class_token[0].startswith("["):
                class_depth += 1
            elif class_token[0] == "]":
                class_depth -= 1
            end = class_token.end()
        tokens.append(regex[start:end])
        start = end
    return tokens


def _translate_token(token: str) -> str:
    if _WORD_BOUNDARY.fullmatch(token):
        return r"(?:\b)"
    if token in ("^", "$", r"\A", r"\z"):
        return "(?:^)"
    if token == r"\B" or token.startswith(r"\b{"):
        return "(?:)"
    if token.startswith("(?"):  # flags are dropped; the index already folds case
        return "" if token.endswith(")") else "(?:"
    if token.startswith("["):
        return token if _PLAIN_CLASS.fullmatch(token) else "."
    if token.startswith("{"):
        return "".join(token.split())
    if token[:2] in (r"\x", r"\u", r"\U"):
        return re.escape(chr(int(token[2:].strip("{}"), 16)))
    return "." if token[:2] in (r"\p", r"\P") else token


def _parse_tokens(tokens: list[str]) -> Any:
    """Parse `tokens` with Python's parser.

    Rust allows a repetition of a repetition, such as a{2}+, which Python rejects or reads as possessive. Each repeated
    atom is therefore wrapped in a group.
    """
    atoms: list[list[str]] = [[]]  # one list per open group
    may_be_lazy = False
    for token in filter(None, map(_translate_token, tokens)):
        is_repetition = token[0] in "*+?{" and not (token == "?" and may_be_lazy)
        if is_repetition:
            atoms[-1][-1] = f"(?:{atoms[-1][-1]}){token}"
        elif token in ("(", "(?:"):
            atoms.append([])
        elif token == ")":
            group = f"({''.join(atoms.pop())})"
            atoms[-1].append(group)
        elif token != "?":
            atoms[-1].append(token)
        may_be_lazy = is_repetition
    return _parser.parse("".join(atoms[0]))


def _expand_character_class(members: Any) -> set[str] | None:
    characters: set[str] = set()
    for kind, value in members:
        if kind.name == "LITERAL":
            characters.add(chr(value))
        elif kind.name == "RANGE" and value[1] - value[0] < _MAX_CLASS_RANGE:
            characters.update(map(chr, range(value[0], value[1] + 1)))
        elif kind.name == "CATEGORY" and value.name in ("CATEGORY_SPACE", "CATEGORY_NOT_WORD"):
            characters.add(_SEPARATOR)
        else:
            return None
    return characters


class _LiteralCollector:
    """Collects the literal strings that a pattern can match, splitting at each part that is not literal."""

    def __init__(self) -> None:
        # Each requirement is a set of literals or a list of collectors, of which at least one must match.
        self.requirements: list[Any] = []
        self.literal_variants = {""}
        self.is_fully_literal = True

    def end_literal(self) -> _LiteralCollector:
        """Record the current variants as a requirement, and start a new literal."""
        self.requirements.append(self.literal_variants)
        self.literal_variants = {""}
        self.is_fully_literal = False
        return self

    def append_variants(self, variants: set[str] | None) -> None:
        """Extend the current literal by each of `variants`. None means a part that cannot be enumerated."""
        if variants is not None:
            variants = {_normalize_variant(variant) for variant in variants}
        if variants is None or len(variants) * len(self.literal_variants) > _MAX_LITERAL_VARIANTS:
            self.end_literal()
        if variants is not None:
            self.literal_variants = set(map("".join, product(self.literal_variants, variants)))

    def visit_nodes(self, nodes: Any) -> _LiteralCollector:
        """Collect the literals of the parsed pattern `nodes`."""
        for kind, value in nodes:
            if kind.name == "LITERAL":
                self.append_variants({chr(value)})
            elif kind.name == "AT":
                self.append_variants({_SEPARATOR})
            elif kind.name == "IN":
                self.append_variants(_expand_character_class(value))
            elif kind.name == "SUBPATTERN":
                self.visit_nodes(value[-1])
            elif kind.name == "BRANCH":
                self._visit_alternation([_LiteralCollector().visit_nodes(branch) for branch in value[1]])
            elif kind.name == "MAX_REPEAT":
                self._visit_repetition(*value)
            else:
                self.end_literal()
        return self

    def _visit_alternation(self, branches: list[_LiteralCollector]) -> None:
        if all(branch.is_fully_literal for branch in branches):
            self.append_variants(set().union(*(branch.literal_variants for branch in branches)))
        else:
            self.end_literal().requirements.append([branch.end_literal() for branch in branches])

    def _visit_repetition(self, min_count: int, max_count: int, nodes: Any) -> None:
        body = _LiteralCollector().visit_nodes(nodes)
        if not body.is_fully_literal:
            self.end_literal().requirements.extend(body.end_literal().requirements if min_count else [])
        elif max_count <= 1 or body.literal_variants == {_SEPARATOR}:
            self.append_variants(body.literal_variants if min_count else body.literal_variants | {""})
        elif min_count:  # the match both starts and ends with the body
            self.append_variants(body.literal_variants)
            self.end_literal().append_variants(body.literal_variants)
        else:
            self.end_literal()

    def list_literals(self) -> list[str]:
        """Return every literal in the requirements, including nested ones."""
        return [
            literal
            for requirement in self.requirements
            for entry in requirement
            for literal in ([entry] if isinstance(entry, str) else entry.list_literals())
        ]

    def build_index_query(self, phrase_by_literal: dict[str, PhraseQuery]) -> IndexQuery:
        """Build the query that requires one alternative of every requirement."""

        def convert_entry(entry: str | _LiteralCollector) -> IndexQuery:
            return phrase_by_literal[entry] if isinstance(entry, str) else entry.build_index_query(phrase_by_literal)

        return AndQuery(tuple(OrQuery(tuple(map(convert_entry, requirement))) for requirement in self.requirements))


def _normalize_variant(variant: str) -> str:
    if not variant.isascii():
        return variant
    return _SEPARATOR if len(variant) == 1 and not variant.isalnum() else variant.lower()


def _measure_pattern(nodes: Any) -> tuple[int, int]:
    """Return the pattern's length as written, and its length with every repetition unrolled."""
    written_length = 0
    unrolled_length = 0
    for kind, value in nodes:
        children: list[Any] = []
        repeat_count = 1
        if kind.name == "BRANCH":
            children = value[1]
        elif kind.name == "SUBPATTERN":
            children = [value[-1]]
        elif kind.name == "MAX_REPEAT":
            min_count, max_count, body = value
            children = [body]
            repeat_count = max(1, min_count if max_count == _parser.MAXREPEAT else max_count)
        lengths = [_measure_pattern(child) for child in children] or [(1, 1)]
        written_length += sum(written for written, _ in lengths)
        unrolled_length += repeat_count * sum(unrolled for _, unrolled in lengths)
    return written_length, unrolled_length


@lru_cache(maxsize=256)
def plan_regex(regex: str) -> RegexPlan:
    """Return the index query and prefilters for `regex`, which must be valid in Rust's syntax.

    Raises `BadRequestError` if it contains a line break or unrolls to more than `MAX_UNROLLED_CHARS` extra characters.
    """
    tokens = _tokenize_regex(regex)
    flags = "".join(token[2:-1] for token in tokens if re.fullmatch(r"\(\?[a-zA-Z-]*[:)]", token))
    if r"\n" in tokens:
        raise BadRequestError("a pattern cannot hold a line break, as it matches within a line")
    try:
        tree = _parse_tokens(tokens)
        written_length, unrolled_length = _measure_pattern(tree)
    except (re.error, IndexError, ValueError, OverflowError, RecursionError) as error:
        _logger.debug("cannot analyze a pattern (%s); grep will not use the word index", type(error).__name__)
        return RegexPlan(MATCH_ALL, None, None)
    if unrolled_length - written_length > MAX_UNROLLED_CHARS:
        raise BadRequestError(
            f"the pattern repeats to over {MAX_UNROLLED_CHARS:,} characters; use + or * for a large {{n}}"
        )
    if set(flags) & set("xuR"):  # these flags redefine whitespace, words and lines
        return RegexPlan(MATCH_ALL, None, None)
    collector = _LiteralCollector().visit_nodes(tree).end_literal()
    literals = collector.list_literals()
    index_query: IndexQuery = MATCH_ALL
    if len(literals) <= _MAX_PHRASES:
        index_query = collector.build_index_query(dict(zip(literals, build_phrases(literals), strict=True)))
    if "m" in flags or {r"\A", r"\z"} & set(tokens):
        return RegexPlan(index_query, None, None)
    # A Unicode word boundary disables the engine's fast path.
    prefilter = "".join("(?:)" if _WORD_BOUNDARY.fullmatch(token) else token for token in tokens)
    return RegexPlan(index_query, f"(?m){prefilter}", f"(?m){regex}")
