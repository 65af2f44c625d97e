"""The request parameters that one server accepts, learned from its 400 responses."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from corpuscle.models.chat.protocol import Message
from corpuscle.models.chat.strict_schema import build_strict_schema

# Each parameter that a request works without, and how error messages refer to it.
_OPTIONAL_PARAMETERS = {
    "temperature": r"\btemperature\b",
    "store": r"\bstore\b",
    "stream_options": r"\bstream_options\b|\binclude_usage\b",
    "stream": r"\bstream(?:ing)?\b",
    "chat_template_kwargs": r"\bchat_template|\benable_thinking\b",
    "reasoning_effort": r"\breasoning.effort\b|\bthinking\b",
    "return_progress": r"\breturn_progress\b",
}
# Gemini rejects a complex schema with no more detail than "contains an invalid argument".
_FORMAT_ERROR = re.compile(
    r"response.?format|schema|grammar|structured.output|json.mode|any_?of|\bstrict\b|an invalid argument", re.I
)
_SYSTEM_ROLE_ERROR = re.compile(r"system.{0,20}(?:role|message|instruction)|role.{0,40}system|developer instr", re.I)


class ReplyFormat(IntEnum):
    """Ways to request JSON, in the order in which they are tried."""

    SCHEMA = 0
    STRICT_SCHEMA = 1
    JSON_OBJECT = 2
    PROMPT_ONLY = 3


@dataclass(frozen=True)
class Dialect:
    """The request format that one server accepts. `omitted` lists the optional parameters that it rejects."""

    reply_format: ReplyFormat
    token_parameter: str = "max_tokens"
    omitted: frozenset[str] = frozenset()
    has_system_role: bool = True

    def build_request(
        self, messages: Sequence[Message], schema: dict[str, Any], max_tokens: int, optional: dict[str, Any]
    ) -> dict[str, Any]:
        """Return a request body, without `model`, that has those `optional` parameters that the server accepts."""
        request = {key: value for key, value in optional.items() if key not in self.omitted}
        if "stream" not in request:
            request.pop("stream_options", None)
        if self.reply_format <= ReplyFormat.STRICT_SCHEMA:
            sent_schema = build_strict_schema(schema) if self.reply_format == ReplyFormat.STRICT_SCHEMA else schema
            json_schema = {"name": "reply", "strict": True, "schema": sent_schema}
            request["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        else:
            content = f"{messages[0]['content']}\n\nReply with JSON that matches this schema: {json.dumps(schema)}"
            messages = [Message(role=messages[0]["role"], content=content), *messages[1:]]
            if self.reply_format == ReplyFormat.JSON_OBJECT:
                request["response_format"] = {"type": "json_object"}
        if not self.has_system_role and len(messages) > 1 and messages[0]["role"] == "system":
            content = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            messages = [Message(role="user", content=content), *messages[2:]]
        return {"messages": messages, self.token_parameter: max_tokens, **request}

    def adapt_to_error(self, request: dict[str, Any], error_text: str) -> Dialect | None:
        """Return the dialect to try after the server rejected `request`, or None if the error names nothing in it."""
        error_text = _remove_echoed_input(error_text)
        if self.token_parameter == "max_tokens" and "max_completion_tokens" in error_text:
            return replace(self, token_parameter="max_completion_tokens")
        sent_names = (request.keys() & _OPTIONAL_PARAMETERS.keys()) - self.omitted
        if rejected_names := {name for name in sent_names if re.search(_OPTIONAL_PARAMETERS[name], error_text)}:
            return replace(self, omitted=self.omitted | rejected_names)
        if self.reply_format < ReplyFormat.PROMPT_ONLY and _FORMAT_ERROR.search(error_text):
            return replace(self, reply_format=ReplyFormat(self.reply_format + 1))
        if self.has_system_role and _SYSTEM_ROLE_ERROR.search(error_text):
            return replace(self, has_system_role=False)
        return None


def _remove_echoed_input(error_text: str) -> str:
    """Drop the copy of the request that Pydantic's validation errors contain, because it names every parameter."""
    try:
        return json.dumps(json.loads(error_text, object_hook=lambda item: item | {"input": None}))
    except ValueError:
        return error_text
