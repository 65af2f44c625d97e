"""The interface of a chat model that replies in JSON of a given schema, and its errors."""

import hashlib
import json
import math
import re
import time
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypedDict

from corpuscle.schemas.errors import CorpuscleError, UnavailableError

SMALL_MODEL_PARAMETER_LIMIT = 4e9
_REPLY_HANDLING_VERSION = 2  # increment when a change to requests or to reply parsing invalidates cached results
# The first size in a name is the total: Qwen3-30B-A3B, llama3.2:1b, Mixtral-8x7B. Llama's 1M is a context length.
_SIZE_IN_NAME = re.compile(r"(?<![a-z\d.])(?:(\d+)x)?(?:(\d+(?:\.\d+)?)b|(\d{2,3})m)(?![a-z\d])", re.IGNORECASE)

# The time.monotonic() value by which calls in this context must end.
deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)
# How many tokens one call made in this context may generate, reasoning included.
output_token_budget: ContextVar[float] = ContextVar("output_token_budget", default=math.inf)


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True)
class Reply:
    text: str
    input_tokens: int
    output_tokens: int
    is_truncated: bool = False  # generation stopped at max_tokens


class WindowExceededError(CorpuscleError):
    """The request exceeds the model's context window."""


class ModelServerError(UnavailableError):
    """One request failed. The server may be down, or may reject only that request."""


class ModelServerTimeoutError(ModelServerError):
    """The server shows no activity for any request."""


class OutOfBudgetError(CorpuscleError):
    """The token or time budget is exhausted."""


class ChatModel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def window_tokens(self) -> int: ...

    @property
    def small(self) -> bool:
        """Whether the model is too small to select tool calls, so that code must retrieve its evidence."""

    @property
    def cache_key(self) -> str:
        """A hash of every option that affects a reply."""

    def complete(
        self, messages: Sequence[Message], schema: dict[str, Any], max_tokens: int, *, reasoning: bool = False
    ) -> Reply:
        """Return the final reply, without reasoning text.

        `max_tokens` bounds the final reply; the implementation adds any allowance for reasoning tokens. `reasoning`
        asks a model that can switch it to reason first. A failing or unresponsive server raises ModelServerError.
        """


def compute_cache_key(**options: object) -> str:
    """Hash the JSON-serializable `options` of a chat model, with the version of the reply handling."""
    return hashlib.sha256(json.dumps([_REPLY_HANDLING_VERSION, options], sort_keys=True).encode()).hexdigest()


def check_deadline() -> float:
    """Return the seconds until `deadline`, or raise OutOfBudgetError if it has passed."""
    remaining_seconds = deadline.get() - time.monotonic()
    if remaining_seconds <= 0:
        raise OutOfBudgetError("the time allowed ran out")
    return remaining_seconds


def estimate_tokens(messages: Sequence[Message]) -> int:
    """Overestimate the token count of `messages`. Across scripts, bytes predict tokens better than characters."""
    return sum(len(message["content"].encode(errors="replace")) // 3 + 5 for message in messages)


def is_small_model(name: str, window_tokens: int) -> bool:
    """Return whether the parameter count in `name` is small, or `window_tokens` too few for tools and results."""
    if window_tokens < 8192:
        return True
    if size := _SIZE_IN_NAME.search(name):
        return (
            int(size[1] or 1) * (float(size[2]) * 1e9 if size[2] else float(size[3]) * 1e6)
            < SMALL_MODEL_PARAMETER_LIMIT
        )
    return False
