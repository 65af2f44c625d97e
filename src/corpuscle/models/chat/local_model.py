"""An in-process chat model, with decoding constrained to the reply schema."""

import itertools
import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import llguidance

from corpuscle.models import hub
from corpuscle.models.chat.protocol import (
    SMALL_MODEL_PARAMETER_LIMIT,
    Message,
    Reply,
    WindowExceededError,
    check_deadline,
    compute_cache_key,
)
from corpuscle.schemas.errors import CorpuscleError, UnavailableError, summarize_error
from corpuscle.utils.imports import pause_garbage_collection

_logger = logging.getLogger(__name__)

with pause_garbage_collection():
    import torch

    from corpuscle.models.chat import llama_decoder


# Fixed single-line JSON formatting. Otherwise a small model can emit whitespace until `max_tokens`.
_JSON_LAYOUT: Any = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_PREFILL_BATCH_TOKENS = 768  # bounds activation memory, and the interval between deadline checks
_DRAFT_MATCH_TOKENS = 3
_DRAFT_TOKENS = 11


class Decoder(Protocol):
    """A causal language model with its tokenizer and its key-value cache."""

    can_truncate: bool  # false for recurrent layers, whose cache can only be extended or emptied
    precision: str
    parameter_count: int
    window_tokens: int
    vocabulary: llguidance.LLTokenizer

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Return the tokens of `messages` in the chat template, up to the start of the assistant's reply."""

    def decode_tokens(self, tokens: list[int]) -> str:
        """Return the text of `tokens`, without special tokens."""

    def truncate_cache(self, token_count: int) -> None:
        """Keep only the first `token_count` cached tokens."""

    def compute_logits(self, tokens: list[int], position_count: int) -> torch.Tensor:
        """Append `tokens` to the cache, and return a float32 CPU row of logits for the last `position_count`."""


def _load_decoder(directory: Path) -> Decoder:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and llama_decoder.is_supported(directory):
        return llama_decoder.LlamaDecoder(directory)
    with pause_garbage_collection():
        from corpuscle.models.chat.transformers_decoder import TransformersDecoder
    return TransformersDecoder(directory, device)


class LocalChatModel:
    """A ChatModel that runs in this process, one request at a time."""

    def __init__(self, name: str, small: bool | None) -> None:
        directory = hub.locate_model(name)
        self.name = name
        try:
            self._decoder = _load_decoder(directory)
        except Exception as error:  # each library raises its own type for a corrupt file or an unknown architecture
            raise UnavailableError(
                f"{name} does not load as a chat model ({summarize_error(error)}); "
                "set llm_model to another model, or set llm_url"
            ) from error
        self.small = self._decoder.parameter_count < SMALL_MODEL_PARAMETER_LIMIT if small is None else small
        self.window_tokens = self._decoder.window_tokens
        self.cache_key = compute_cache_key(
            model=name, version=hub.get_version(name, directory), small=self.small, precision=self._decoder.precision
        )
        _logger.info("loaded the chat model %s (%s)", name, self._decoder.precision)
        self._lock = threading.Lock()
        self._cached_tokens: list[int] = []

    def complete(
        self, messages: Sequence[Message], schema: dict[str, Any], max_tokens: int, *, reasoning: bool = False
    ) -> Reply:
        """Return the greedy reply that matches `schema`. The grammar allows no reasoning, so `reasoning` is ignored."""
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=_JSON_LAYOUT)
        matcher = llguidance.LLMatcher(self._decoder.vocabulary, grammar, log_level=0)
        with self._lock, torch.inference_mode():
            prompt = self._decoder.encode_chat(messages)
            if len(prompt) + max_tokens > self.window_tokens:
                raise WindowExceededError(f"the conversation outgrew the window of {self.name}")
            reply = self._generate_tokens(prompt, matcher, max_tokens)
            if matcher.is_error():
                raise CorpuscleError(f"constrained decoding failed: {matcher.get_error().splitlines()[0]}")
            return Reply(
                self._decoder.decode_tokens(reply), len(prompt), len(reply), is_truncated=not matcher.is_stopped()
            )

    def _generate_tokens(self, prompt: list[int], matcher: llguidance.LLMatcher, max_tokens: int) -> list[int]:
        reply: list[int] = []
        is_prefilled = False
        while len(reply) < max_tokens and not matcher.is_stopped():
            if forced_tokens := matcher.compute_ff_tokens():  # forced tokens are added to the next forward pass
                matcher.consume_tokens(forced_tokens)
                reply += forced_tokens
                continue
            # One pass verifies a whole draft. Each token is still the model's own choice, so the reply is unchanged.
            context = [*prompt, *reply]
            can_draft = is_prefilled and self._decoder.can_truncate
            draft = _propose_draft(context)[: max_tokens - len(reply) - 1] if can_draft else []
            for index, logits in enumerate(self._compute_logits([*context, *draft], len(draft) + 1)):
                token = _select_token(logits, matcher)
                matcher.consume_token(token)
                reply.append(token)
                if draft[index : index + 1] != [token] or matcher.is_stopped() or matcher.compute_ff_tokens():
                    break
            is_prefilled = True
        return reply

    def _compute_logits(self, tokens: list[int], position_count: int) -> torch.Tensor:
        """Return the logits after each of the last `position_count` tokens, reusing the cached common prefix."""
        pairs = zip(self._cached_tokens, tokens[:-position_count], strict=False)
        shared_count = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        if shared_count < len(self._cached_tokens) and not self._decoder.can_truncate:
            shared_count = 0
        self._cached_tokens = []  # if a batch fails, only some layers have cached its tokens
        self._decoder.truncate_cache(shared_count)
        pending = tokens[shared_count:]
        while len(pending) > _PREFILL_BATCH_TOKENS + position_count:
            check_deadline()
            self._decoder.compute_logits(pending[:_PREFILL_BATCH_TOKENS], 1)
            pending = pending[_PREFILL_BATCH_TOKENS:]
        check_deadline()
        logits = self._decoder.compute_logits(pending, position_count)
        self._cached_tokens = tokens
        return logits


def _propose_draft(context: list[int]) -> list[int]:
    """Return the tokens that followed the previous occurrence of the end of `context`: replies copy from evidence."""
    suffix = context[-_DRAFT_MATCH_TOKENS:]
    for end in range(len(context) - 1, _DRAFT_MATCH_TOKENS - 1, -1):
        if context[end - _DRAFT_MATCH_TOKENS : end] == suffix:
            return context[end : end + _DRAFT_TOKENS]
    return []


def _select_token(logits: torch.Tensor, matcher: llguidance.LLMatcher) -> int:
    """Return the likeliest token that the schema allows."""
    allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logits)]
    return int(logits.masked_fill(allowed == 0, -torch.inf).argmax())
