"""Parses a search term. Syntax that another tool might interpret differently is rejected, with the reason."""

import functools
import re
import unicodedata
from typing import Any

import polars as pl
from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken

from corpuscle.discovery.terms.syntax_tree import (
    AndNode,
    DateNode,
    FieldNode,
    NotNode,
    OrNode,
    PhraseNode,
    ProximityNode,
    TermNode,
    TermWord,
    has_positions,
)
from corpuscle.index.tokenization import WORD_PATTERN, normalize_texts
from corpuscle.query.tools.arguments import MAX_TEXT_CHARS
from corpuscle.schemas.errors import BadRequestError

MAX_DISTANCE = 1000
_MAX_DEPTH = 50
_MAX_CHARS_IN_ERROR = 120

# Lark calls the `_SyntaxTreeBuilder` method with the name of each rule or alias.
_GRAMMAR = r"""
?start: clause
?clause: operand
       | operand ((AND | OR | NOT) operand)+ -> build_boolean
?operand: NOT operand -> build_negation
        | near
?near: atom
     | atom (NEAR atom)+ -> build_proximity
?atom: (BARE | QUOTED)+ -> build_phrase
     | "(" clause ")"
     | FIELD value -> build_field
     | DATE -> build_date
?value: (BARE | QUOTED) -> build_phrase
      | "(" clause ")"

NEAR.4: /(not\s+)?(w|pre)\s*\/\s*[0-9]+(?![^\s()"])/i
DATE.4: /date\s*(:?\s*[<>]=?|[:=])\s*(\[[^\]]*\]|[^\s()"]+|"[^"]*")/i
AND.3: /and(?![^\s()"])/i
OR.3: /or(?![^\s()"])/i
NOT.3: /not(?![^\s()"])/i
FIELD.2: /[^\W\d][\w-]*:(?!\/\/)/
QUOTED: /"[^"]*"/
BARE: /[^\s()"]+/
%ignore /\s+/
"""

_CHARACTER_REPLACEMENTS = str.maketrans(
    dict.fromkeys("“”„‟«»＂", '"') | dict.fromkeys("\u200b\ufeff", " ") | {"\xad": ""}
)
_UNSUPPORTED_SYNTAX_HINTS = {
    r"(?i)^(w|pre)?/(s|p|sent|para|seg)$|^\+[sp]$": "sentences and paragraphs are not counted; use w/N",
    r"(?i)^(w|pre)/|^[/+][0-9]{1,3}$|^(o?near|adj|within|[npw])/[0-9]": "write w/N or pre/N, with spaces around it",
    r"^(O?NEAR|ADJ|WITHIN|SAME|BEFORE|AFTER)[0-9]*$|^[Ww]/?[0-9]+/$": "write w/N or pre/N",
    r"(?i)^(xor|andany|andnot|butnot|xfirstword|xlastword|xfilter|atleast[0-9]*)$|^(&+|\|+)$|\|": "use AND, OR and NOT",
    r"^[-+!]\D|^[-+!]$": "use AND and NOT",
    r"!$": "use * for any ending",
    r"~[0-9~]|^~|(?<![0-9])%|%.": "there is no fuzzy, range or ~N search; use wildcards or w/N",
    r"^#\D|[\^\[\]{}<>\\]|^/.*/$": "there are no phonic, weighted, bracketed or regular expressions",
}


def parse_term(raw_term: str) -> TermNode:
    """Return the syntax tree of `raw_term`. Raise BadRequestError if it is invalid, ambiguous or unsupported."""
    text = unicodedata.normalize("NFC", raw_term).translate(_CHARACTER_REPLACEMENTS).strip()
    try:
        if len(text) > MAX_TEXT_CHARS:
            raise BadRequestError(f"the term is longer than {MAX_TEXT_CHARS:,} characters; split it")
        node: TermNode = _get_parser().parse(text)  # type: ignore[assignment]
        _validate_node(node, 0, False)
        return node
    except UnexpectedCharacters as error:
        raise _build_parse_error(text, "a quote is never closed") from error
    except UnexpectedToken as error:
        raise _build_parse_error(text, _explain_unexpected_token(text, error.token, error.expected)) from error
    except BadRequestError as error:
        raise _build_parse_error(text, str(error)) from error


def _build_parse_error(text: str, reason: str) -> BadRequestError:
    excerpt = f"{text[:_MAX_CHARS_IN_ERROR]}…" if len(text) > _MAX_CHARS_IN_ERROR else text
    return BadRequestError(f"cannot parse {excerpt!r}: {reason}")


def _explain_unexpected_token(text: str, token: Token, expected: set[str]) -> str:
    if token.type == "$END":
        return "a parenthesis is never closed" if text.count("(") > text.count(")") else "expected a word at the end"
    if token.type == "RPAR" and text.count(")") > text.count("("):
        return "a parenthesis is never opened"
    if token.type in ("BARE", "QUOTED", "LPAR", "FIELD", "DATE") and "AND" in expected:
        _reject_unsupported_syntax(token)
        return f"AND, OR or w/N is missing before {token.value!r}; to search for several words, quote them"
    return f"expected a word before {token.value!r}; to search for an operator's name, quote it"


def _reject_unsupported_syntax(token: Token) -> None:
    if token.type == "QUOTED" and (operator := re.search(r"(?i)\s(w|pre)/[0-9]+\s", token)):
        raise BadRequestError(f"{operator[0].strip()} is inside quotes; quote each side of it instead")
    for pattern, hint in _UNSUPPORTED_SYNTAX_HINTS.items():
        if token.type == "BARE" and re.search(pattern, token):
            raise BadRequestError(f"{token.value!r} is not supported: {hint}, or quote it if it is text")


def _validate_node(node: TermNode, depth: int, is_in_field: bool) -> None:
    if depth > _MAX_DEPTH:
        raise BadRequestError(f"the term nests deeper than {_MAX_DEPTH} levels")
    if is_in_field and isinstance(node, FieldNode | DateNode):
        raise BadRequestError("a field is nested inside another; join them with AND")
    match node:
        case OrNode(parts) | AndNode(parts):
            children = parts
        case ProximityNode(left, right):
            children = left, right
        case NotNode(part) | FieldNode(_, part):
            children = (part,)
        case _:
            children = ()
    for child in children:
        _validate_node(child, depth + 1, is_in_field or isinstance(node, FieldNode))
    if isinstance(node, ProximityNode) and not all(map(has_positions, children)):
        raise BadRequestError(
            "each side of w/N must be words, a phrase, an OR group or another w/N; for a field, write subject:(a w/5 b)"
        )


def _tokenize_phrase(text: str) -> list[TermWord]:
    """Tokenize `text` like a document, except that a wildcard joins the letters on both sides of it."""
    words: list[TermWord] = []
    previous_piece = ""  # empty unless the previous piece was part of a word
    # Normalization puts spaces around Chinese characters, which must not turn an adjacent * into a separate word.
    normalized = normalize_texts(pl.Series([re.sub(r"\s", "\n", text)])).str.replace_all(r" ?\* ?", "*")
    pieces = normalized.str.extract_all(rf"(?s){WORD_PATTERN}|.")[0]
    for piece, is_letters in zip(pieces, pieces.str.contains(WORD_PATTERN), strict=True):
        is_wildcard = piece in "*?="
        if piece == "~":
            if not previous_piece or not words[-1].is_plain:
                raise BadRequestError("~ must end a word that has no wildcard")
            words[-1] = TermWord(words[-1].text, stemmed=True)
        elif previous_piece and (is_wildcard or (is_letters and previous_piece in "*?=")):
            words[-1] = TermWord(re.sub(r"\*+", "*", words[-1].text + piece))
        elif is_letters or is_wildcard:
            words.append(TermWord(piece))
        previous_piece = piece if is_letters or is_wildcard else ""
    return words


class _SyntaxTreeBuilder(Transformer[Token, TermNode]):
    def build_phrase(self, tokens: list[Token]) -> TermNode:
        """Build the node for adjacent bare or quoted words."""
        for token in tokens:
            _reject_unsupported_syntax(token)
        words = _tokenize_phrase(" ".join(tokens))
        if all(word.text == "*" for word in words):
            raise BadRequestError(f"{' '.join(tokens)} has no letter or digit; only grep finds punctuation")
        return PhraseNode(tuple(words))

    def build_negation(self, children: list[Any]) -> TermNode:
        """Build the node for `NOT a`."""
        return NotNode(children[1])

    def build_field(self, children: list[Any]) -> TermNode:
        """Build the node for `field:a`."""
        return FieldNode(children[0][:-1].lower(), children[1])

    def build_date(self, tokens: list[Token]) -> TermNode:
        """Build the node for a condition such as `date>=2001` or `date:[2000 TO 2001]`."""
        relation = re.search(r"[<>]=?", tokens[0])
        period = re.sub(r"(?i)^date[\s:<>=]*", "", tokens[0]).strip('"[] ')
        return DateNode(relation[0] if relation else ":", re.sub(r"(?i)\s+to\s+", "..", period).lower())

    def build_proximity(self, children: list[Any]) -> TermNode:
        """Build left-associative nodes for `a w/N b w/N c`."""
        node: TermNode = children[0]
        for operator, right in zip(children[1::2], children[2::2], strict=True):
            digits = operator.partition("/")[2].strip()
            name = operator.lower()
            if len(digits) > 9 or not 1 <= int(digits) <= MAX_DISTANCE:
                raise BadRequestError(f"N in w/N must be from 1 to {MAX_DISTANCE:,}")
            node = ProximityNode(node, right, int(digits), ordered="pre" in name, negated="not" in name)
        return node

    def build_boolean(self, children: list[Any]) -> TermNode:
        """Build the node for operands joined by AND and NOT, or by OR alone."""
        operators = [token.type for token in children[1::2]]
        if "OR" not in operators:
            operands = zip(operators, children[2::2], strict=True)
            return AndNode(
                (children[0], *(NotNode(part) if operator == "NOT" else part for operator, part in operands))
            )
        if len(set(operators)) > 1:
            raise BadRequestError(
                f"{min(operators)} and OR are mixed without parentheses, and tools differ in precedence; add them"
            )
        return OrNode(tuple(children[::2]))


@functools.cache
def _get_parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", lexer="basic", transformer=_SyntaxTreeBuilder())
