"""Runs any Hugging Face causal language model through transformers, on a GPU if there is one."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

import llguidance.hf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from corpuscle.models import hub
from corpuscle.models.chat import cpu_kernels
from corpuscle.models.chat.protocol import Message

_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}


class TransformersDecoder:
    """A `local_model.Decoder` for any architecture that transformers supports."""

    def __init__(self, directory: Path, device: str) -> None:
        hub.suppress_library_logs()
        self._device = device
        self._tokenizer = cast(Any, AutoTokenizer.from_pretrained(directory, trust_remote_code=False))
        if not self._tokenizer.chat_template:
            raise ValueError("the tokenizer has no chat template")
        self._model: Any = AutoModelForCausalLM.from_pretrained(
            directory, dtype=torch.bfloat16, trust_remote_code=False
        )
        self._model.to(device).eval()
        self._is_native = device != "cpu" or cpu_kernels.has_native_bf16()
        self.precision = f"{device} {'bf16' if self._is_native else 'f32'}"
        self.parameter_count = int(self._model.num_parameters())
        config = self._model.config.get_text_config()
        self.window_tokens = int(config.max_position_embeddings)
        self.vocabulary = llguidance.hf.from_tokenizer(self._tokenizer, config.vocab_size)
        # vLLM pins transformers to a release that accepts only `past_key_values`, and would ignore `cache`.
        parameters = inspect.signature(self._model.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"
        self.can_truncate = set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYER_TYPES
        self._cache = self._create_cache()

    def _create_cache(self) -> DynamicCache:
        # Without a config, sliding-window layers keep every token, which truncation needs.
        return DynamicCache() if self.can_truncate else DynamicCache(config=self._model.config)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Return the tokens of `messages` in the chat template."""
        # The grammar allows no reasoning text, so a template that opens a <think> block must close it.
        return list(
            self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False, enable_thinking=False
            )
        )

    def decode_tokens(self, tokens: list[int]) -> str:
        """Return the text of `tokens`, without special tokens."""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def truncate_cache(self, token_count: int) -> None:
        """Keep only the first `token_count` cached tokens."""
        if token_count == 0:
            self._cache = self._create_cache()
        elif excess_count := self._cache.get_seq_length() - token_count:
            self._cache.crop(-excess_count)

    def compute_logits(self, tokens: list[int], position_count: int) -> torch.Tensor:
        """Append `tokens` to the cache, and return the logits of the last `position_count` positions."""
        inputs = torch.tensor([tokens], device=self._device)
        with nullcontext() if self._is_native else cpu_kernels.Float32Arithmetic():
            outputs = self._model(inputs, logits_to_keep=position_count, **{self._cache_argument: self._cache})
        return cast(torch.Tensor, outputs.logits[0, -position_count:].float().cpu())
