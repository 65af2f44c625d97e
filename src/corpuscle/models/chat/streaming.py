"""Reads OpenAI-style chat responses, streamed or whole."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from corpuscle.models.chat.endpoint import UNREACHABLE, ServerResponse
from corpuscle.models.chat.liveness import RequestProgress

INTERRUPTED = ServerResponse(UNREACHABLE, "the response ended before the reply was complete")


@dataclass
class Completion:
    """The first choice of a response, accumulated from one body or from many stream chunks."""

    content: str = ""
    reasoning: str = ""
    refusal: str = ""
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    system_fingerprint: str | None = None

    def add_chunk(self, chunk: dict[str, Any]) -> None:
        """Append a stream chunk or a whole response body."""
        self.usage = chunk.get("usage") or self.usage
        self.system_fingerprint = chunk.get("system_fingerprint") or self.system_fingerprint
        for choice in (chunk.get("choices") or [])[:1]:
            message = choice.get("delta") or choice.get("message") or {}
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            self.reasoning += str(message.get("reasoning_content") or message.get("reasoning") or "")
            self.refusal += message.get("refusal") or ""
            content = message.get("content") or ""
            for part in content if isinstance(content, list) else [{"text": content}]:
                if part.get("type") == "refusal":
                    self.refusal += part["refusal"]
                elif part.get("type", "text") in ("text", "output_text") and not part.get("thought"):
                    self.content += part["text"]
                else:
                    self.reasoning += json.dumps(part)

    def build_response(self) -> ServerResponse:
        """Return the equivalent non-streamed response."""
        message = {"content": self.content, "reasoning_content": self.reasoning, "refusal": self.refusal}
        choices = [{"message": message, "finish_reason": self.finish_reason}]
        body = {"choices": choices, "usage": self.usage, "system_fingerprint": self.system_fingerprint}
        return ServerResponse(200, json.dumps(body))


def read_event_stream(lines: Iterable[bytes], progress: RequestProgress) -> ServerResponse:
    """Assemble server-sent events into one response. A server that ignored `stream` has its body returned as it is."""
    completion = Completion()
    other_lines = []
    is_stream = False
    is_done = False
    for line in lines:
        if not line.startswith(b"data:"):
            other_lines.append(line)  # keep-alive comments are not progress: a proxy sends them for a hung backend too
            continue
        is_stream = True
        data = line[5:].strip().decode(errors="replace")
        if data in ("[DONE]", ""):
            is_done |= bool(data)
            continue
        try:
            chunk = json.loads(data)
            if error := chunk.get("error"):
                code = error.get("code") if isinstance(error, dict) else None
                return ServerResponse(code if isinstance(code, int) and code >= 400 else 500, data)
            length = len(completion.content) + len(completion.reasoning)
            completion.add_chunk(chunk)
        except ValueError, LookupError, TypeError, AttributeError:
            return INTERRUPTED
        if len(completion.content) + len(completion.reasoning) > length or "prompt_progress" in chunk:
            progress.record_output(content=bool(completion.content), prefilling="prompt_progress" in chunk)
    if not is_stream:
        return ServerResponse(200, b"\n".join(other_lines).decode(errors="replace"))
    return completion.build_response() if completion.finish_reason or is_done else INTERRUPTED
