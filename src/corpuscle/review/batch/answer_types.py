"""Typed answers, and the comparison of an answer with the expected one."""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal

from pydantic import BaseModel

from corpuscle.agent.conversation import parse_reply
from corpuscle.agent.json_schemas import build_enum_schema, build_object_schema, build_string_schema
from corpuscle.agent.verification.quotes import find_unsupported_numbers
from corpuscle.models.chat.protocol import ChatModel, Message, Reply
from corpuscle.schemas.errors import BadRequestError

_KIND_BY_ALIAS = {
    **dict.fromkeys(("", "text", "string"), "text"),
    **dict.fromkeys(("number", "numeric", "amount"), "number"),
    **dict.fromkeys(("yesno", "boolean", "bool"), "yes/no"),
    "date": "date",
    "choice": "choice",
}
_INSTRUCTION_BY_KIND = {
    "number": 'Give its number, and its unit or currency: {"value": 12.5, "unit": "USD"}.',
    "date": 'Give its date: {"value": "YYYY-MM-DD"}.',
    "yes/no": 'Say whether it is a yes or a no: {"value": "yes"}.',
    "choice": 'Pick the choice that it amounts to: {"value": "..."}.',
}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_SPELLED_DAY = re.compile(r"\b(?:first|second|third|last|\w*(?:our|if|ix|en|igh|in|elf|ie)th)\b", re.IGNORECASE)
_YES_OR_NO = {**dict.fromkeys(("true", "y", "1"), "yes"), **dict.fromkeys(("false", "n", "0"), "no")}


class _TypedValueReply(BaseModel, coerce_numbers_to_str=True):
    value: str
    unit: str | None = None


@dataclass(frozen=True)
class AnswerType:
    """The type of a question's answer: text, number, date, yes/no, or one of `choices`."""

    kind: str
    choices: tuple[str, ...] = ()

    @staticmethod
    def resolve_kind(kind: str) -> str | None:
        """Return the canonical name of the type `kind`, or None if it is unknown."""
        return _KIND_BY_ALIAS.get(re.sub(r"[\W_]", "", kind).casefold())

    @classmethod
    def from_cells(cls, kind: str, choices: str) -> AnswerType:
        """Parse the `type` and `choices` cells of a question row."""
        options = tuple(filter(None, (part.strip(' "[]') for part in re.split(r'[|;\n]|", "', choices))))
        if (resolved_kind := cls.resolve_kind(kind)) is None:
            raise BadRequestError(f"unknown type {kind!r}; use text, number, date, yes/no or choice")
        if options and not kind:
            resolved_kind = "choice"
        if resolved_kind == "choice" and len(options) < 2:
            raise BadRequestError("a choice needs at least two values in the choices column, such as `lease | loan`")
        return cls(resolved_kind, {"choice": options, "yes/no": ("yes", "no")}.get(resolved_kind, ()))

    def request_value(self, model: ChatModel, question: str, answer: str) -> Reply:
        """Ask `model` to restate the verified `answer` as a value of this type."""
        date_schema = {**build_string_schema(), "pattern": r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$"}
        schema = build_object_schema({"value": build_enum_schema(self.choices) if self.choices else date_schema})
        if self.kind == "number":
            schema = build_object_schema({"value": {"type": "number"}, "unit": build_string_schema(24)})
        choices = f"\nChoices: {json.dumps(self.choices)}" if self.kind == "choice" else ""
        messages = [
            Message(
                role="system", content=f"You are given a question and its answer. {_INSTRUCTION_BY_KIND[self.kind]}"
            ),
            Message(role="user", content=f"Question: {question}{choices}\nAnswer: {answer}"),
        ]
        return model.complete(messages, schema, 100)

    def is_usable(self, reply: Reply) -> bool:
        """Return whether `reply` is complete and contains a JSON value, whether correct or not."""
        return not reply.is_truncated and parse_reply(reply.text, _TypedValueReply) is not None

    def parse_value(self, reply: str, answer: str) -> tuple[str, str | None] | None:
        """Return the value and unit in `reply`, or None if it has the wrong type or a number that `answer` lacks."""
        if (parsed_reply := parse_reply(reply, _TypedValueReply)) is None:
            return None
        with suppress(ValueError, ArithmeticError):
            if self.kind == "number":
                number = format(Decimal(parsed_reply.value).normalize(), "f")
                is_stated = number[-1].isdigit() and not find_unsupported_numbers(number, [answer])
                answer_without_negatives = re.sub(r"(?<!\w)[-−][$€£]?\d[\d,.]*", "", answer)
                is_stated = is_stated and (
                    number.startswith("-") or not find_unsupported_numbers(number, [answer_without_negatives])
                )
                return (number, parsed_reply.unit or None) if is_stated else None
            if self.kind == "date":
                day = date.fromisoformat(parsed_reply.value)
                return (day.isoformat(), None) if _mentions_date(answer, day) else None
            if parsed_reply.value in self.choices:
                return parsed_reply.value, None
        return None


def _mentions_date(answer: str, day: date) -> bool:
    """Return whether `answer` contains the year, month and day of `day`."""
    has_day = re.search(rf"(?<!\d)0?{day.day}(?!\d)", answer) or _SPELLED_DAY.search(answer)
    has_month = re.search(rf"(?<!\d)0?{day.month}(?!\d)|{_MONTHS[day.month - 1]}", answer, re.IGNORECASE)
    return bool(has_day and has_month) and f"{day.year % 100:02}" in answer


def _split_words(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+", text.casefold()) if word not in ("a", "an", "the")]


def is_expected_answer(expected: str, answer: str, value: str | None, kind: str) -> bool:
    """Return whether an answer matches `expected`.

    A typed `value` must equal it. A text `answer` must contain its numbers, and either contain its words or reach a
    word F1 of 0.5.
    """
    if value is not None and kind == "date":
        from dateutil import parser

        if re.fullmatch(r"\d{5}(\.0)?", expected):  # a spreadsheet's serial date number
            return value == (date(1899, 12, 30) + timedelta(float(expected))).isoformat()
        with suppress(ValueError, OverflowError):  # 01/02/2024 matches both day-first and month-first
            return value in {
                parser.parse(expected, dayfirst=is_day_first and not expected[:4].isdigit()).date().isoformat()
                for is_day_first in (False, True)
            }
        return False
    if value is not None and kind == "number":
        is_negative = bool(re.match(r"[^\d]*[-−(]\W*\d", expected))
        return not find_unsupported_numbers(value, [expected]) and is_negative == value.startswith("-")
    expected_words = _split_words(expected)
    actual_words = _split_words(answer if value is None else value)
    if value is not None:
        return actual_words == (
            [_YES_OR_NO.get(word, word) for word in expected_words[:1]] if kind == "yes/no" else expected_words
        )
    if find_unsupported_numbers(expected, [answer]):
        return False
    shared_count = (Counter(expected_words) & Counter(actual_words)).total()
    has_only_numbers = not re.search(r"[^\W\d]{2}", re.sub(r"thousand|[mb]illion", "", expected.casefold()))
    return (
        (has_only_numbers and bool(re.search(r"\d", expected)))
        or f" {' '.join(expected_words)} " in f" {' '.join(actual_words)} "
        or 4 * shared_count >= len(expected_words) + len(actual_words)
    )
