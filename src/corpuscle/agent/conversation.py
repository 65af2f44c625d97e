"""An agent's message history, with truncation to the context window and retries of unusable replies."""

import logging
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from corpuscle.agent.run_context import Agent
from corpuscle.agent.verification.answer_checks import AgentResult
from corpuscle.models.chat.protocol import Message, OutOfBudgetError, WindowExceededError, estimate_tokens
from corpuscle.models.chat.reply_text import find_final_object
from corpuscle.schemas.errors import CorpuscleError

_logger = logging.getLogger(__name__)

DROPPED_RESULTS_NOTICE = "[These results were dropped to save room. Repeat a call if you need its result.]"
_TRUNCATION_MARKER = "\n[... cut to save room ...]\n"
_MIN_OBSERVATION_CHARS = 1000
_MAX_ATTEMPTS = 3


class MalformedReplyError(CorpuscleError):
    """The model's replies did not match the requested schema after all retries."""


def run_agent(run: Callable[[], AgentResult]) -> AgentResult:
    """Call `run`, converting an exhausted budget or malformed replies to a result. Server errors propagate."""
    try:
        return run()
    except (OutOfBudgetError, WindowExceededError) as error:
        _logger.info("agent stopped: %s", type(error).__name__)
        return AgentResult("out_of_budget", f"No answer: {error}.")
    except MalformedReplyError as error:
        _logger.info("agent stopped: %s", type(error).__name__)
        return AgentResult("error", f"No answer: {error}.")


def parse_reply[M: BaseModel](text: str, reply_type: type[M]) -> M | None:
    """Validate the reply's final JSON object, ignoring any reasoning, prose or code fence around it."""
    if (value := find_final_object(text)) is None:
        return None
    try:
        return reply_type.model_validate(value)
    except (ValueError, RecursionError) as error:
        _logger.debug("reply does not match its schema: %s", type(error).__name__)
        return None


class Conversation:
    """The messages that one agent has exchanged with the model."""

    def __init__(self, agent: Agent, system_prompt: str) -> None:
        self.agent = agent
        self.messages = [Message(role="system", content=system_prompt)]
        self.truncation_count = 0

    def request_reply[M: BaseModel](
        self, observation: str, schema: dict[str, Any], reply_type: type[M], max_tokens: int
    ) -> M:
        """Send `observation`, and return the reply as a `reply_type`.

        Unusable replies are not added to the history, because the model would copy them.
        """
        self.messages.append(Message(role="user", content=observation))
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            max_tokens = min(max_tokens, self.agent.window_tokens // 3)
            while estimate_tokens(self.messages) + max_tokens > self.agent.window_tokens and self._truncate_history():
                pass
            while True:
                try:
                    reply = self.agent.complete(self.messages, schema, max_tokens, reasoning=not self.agent.small)
                    break
                except WindowExceededError:
                    _logger.debug("%s: the prompt exceeds the context window; truncating history", self.agent.label)
                    if not self._truncate_history():
                        raise
            if (parsed := parse_reply(reply.text, reply_type)) is not None:
                self.messages.append(Message(role="assistant", content=parsed.model_dump_json(exclude_unset=True)))
                return parsed
            _logger.info("%s: unusable reply in attempt %d of %d", self.agent.label, attempt, _MAX_ATTEMPTS)
            problem = (
                "was cut short. Be brief"
                if reply.is_truncated
                else "was not one JSON object of a given form. Try again"
            )
            self.messages[-1]["content"] += f"\n\nYour last reply {problem}."
            if reply.is_truncated:
                max_tokens *= 2
        raise MalformedReplyError(f"{self.agent.name} did not reply in the JSON that was asked for")

    def _truncate_history(self) -> bool:
        """Shorten the history once, and return whether that was possible.

        The oldest tool results are dropped first, then the oldest turns, then the middle of the last message, which
        ends with the question.
        """
        *previous_messages, observation = self.messages[1:]
        if results := [
            message
            for message in previous_messages
            if message["role"] == "user" and len(message["content"]) > len(DROPPED_RESULTS_NOTICE)
        ]:
            results[0]["content"] = DROPPED_RESULTS_NOTICE
        elif previous_messages:
            del self.messages[1:3]
        elif len(text := observation["content"]) > _MIN_OBSERVATION_CHARS:
            observation["content"] = text[: len(text) // 3] + _TRUNCATION_MARKER + text[-len(text) // 3 :]
        else:
            return False
        self.truncation_count += 1
        return True
