"""Separates a model's final reply from the reasoning and prose that some servers leave around it."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_TAG = r"(?:\w+:)?(?:think|thinking|thought|thoughts|reason|reasoning|reflection|analysis|scratchpad)"
# XML-style tags, then Mistral, Kimi, OpenThinker, Cohere, gpt-oss (with and without special tokens) and Gemma.
_REASONING_START = (
    rf"<{_TAG}>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|START_THINKING\|>|<\|channel\|>analysis|<\|channel>thought"
)
_REASONING_END = (
    rf"</{_TAG}>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<\|END_THINKING\|>"
    r"|<\|channel\|>final[^{]{0,40}?<\|message\|>|assistantfinal|<channel\|>"
)
_TOKEN = re.compile(rf'(?P<start>{_REASONING_START})|(?P<end>{_REASONING_END})|(?P<object>\{{\s*["}}])', re.IGNORECASE)
_WRAPPER = r"(?:[ \t\r]|`+(?:json)?|<[^<>\n]{1,30}>)*"  # code fences, and tags such as <answer> or <|return|>
_LINE_START = re.compile(rf"(?:\A|\n){_WRAPPER}\Z")
_LINE_END = re.compile(rf"{_WRAPPER}(?:\n|\Z)")
_TEXT_END = re.compile(rf"(?:{_WRAPPER}\n)*{_WRAPPER}\Z")
_SENTENCE_END = re.compile(r"[`*]*[.!]?\s*\Z")
_INTRODUCTION = re.compile(r"[:!][\s`*]*\Z")
_NESTED_POSITION = re.compile(r'(?:"\s*:|[\[,])\s*\Z')
_LOOKBEHIND_CHARS = 80
_DECODER = json.JSONDecoder(strict=False)


class _Token(NamedTuple):
    kind: str  # start, end, object or malformed
    start: int
    end: int
    value: Any = None


def _tokenize_reply(text: str) -> Iterator[_Token]:
    """Yield the top-level JSON objects of `text` and the reasoning markers outside them."""
    position = 0
    in_malformed_object = False
    while match := _TOKEN.search(text, position):
        position = match.end()
        if match.lastgroup != "object":
            in_malformed_object = False
            yield _Token(str(match.lastgroup), *match.span())
            continue
        try:
            value, position = _DECODER.raw_decode(text, match.start())
        except RecursionError:
            yield _Token("malformed", match.start(), len(text))
            return
        except ValueError:
            in_malformed_object = True
            yield _Token("malformed", *match.span())
            continue
        if not (in_malformed_object and _is_preceded_by(_NESTED_POSITION, text, match.start())):
            yield _Token("object", match.start(), position, value)


def _is_preceded_by(pattern: re.Pattern[str], text: str, index: int) -> bool:
    return bool(pattern.search(text, max(0, index - _LOOKBEHIND_CHARS), index))


def strip_reasoning(text: str) -> str:
    """Return the text after the last reasoning block, or "" if that block is never closed.

    A closing marker needs no opening one, because many chat templates put the opening marker in the prompt.
    """
    markers = [token for token in _tokenize_reply(text) if token.kind in ("start", "end")]
    if not markers:
        return text
    return text[markers[-1].end :].strip() if markers[-1].kind == "end" else ""


def is_json_prefix(text: str) -> bool:
    """Check whether `text` is one JSON value or the start of one, with no prose before or after it."""
    text = text.strip().removeprefix("```json").strip("`\n ")
    try:
        return _DECODER.raw_decode(text)[1] == len(text)
    except ValueError, RecursionError:
        return text.startswith(("{", "[", '"'))


def find_final_object(text: str) -> dict[str, Any] | None:
    """Return the JSON object that is the model's final reply, or None if there is none or it is ambiguous.

    An object in a reasoning block or in the middle of a sentence is a mention, not a reply.
    """
    text = strip_reasoning(text)
    tokens = list(_tokenize_reply(text))
    if not tokens or tokens[-1].kind == "malformed":
        return None
    objects = [token for token in tokens if token.kind == "object"]
    last = objects[-1]
    line_start_objects = [token for token in objects if _is_preceded_by(_LINE_START, text, token.start)]
    standalone_objects = [token for token in line_start_objects if _LINE_END.match(text, token.end)]
    final = None
    if _TEXT_END.match(text, last.end):
        final = last
    elif _SENTENCE_END.match(text, last.end):
        final = last if all(token.value == last.value for token in line_start_objects) else None
    elif standalone_objects:
        later_objects = [token for token in objects if token.start > standalone_objects[-1].start]
        final = (
            None
            if any(_is_preceded_by(_INTRODUCTION, text, token.start) for token in later_objects)
            else standalone_objects[-1]
        )
    elif len(objects) == 1 and (line_start_objects or _is_preceded_by(_INTRODUCTION, text, last.start)):
        final = last
    return final.value if final else None
