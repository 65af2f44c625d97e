"""Runs a plain Llama checkpoint, such as the default model, on the CPU without importing transformers.

That import takes about as long as answering a question. `is_supported` accepts only the options implemented here; every
other model runs through transformers_decoder.
"""

import json
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import llguidance
import torch
from jinja2 import TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

from corpuscle.models.chat import cpu_kernels
from corpuscle.models.chat.protocol import Message

_TEMPLATES = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)  # as transformers renders them
_PREFETCH_BYTES = 1 << 20  # Linux caps each request at the device's readahead or transfer size
_UNSUPPORTED_OPTIONS = ("attention_bias", "mlp_bias", "quantization_config", "rope_parameters", "rope_scaling")
_REQUIRED_OPTIONS = ("num_key_value_heads", "rms_norm_eps", "rope_theta")


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def is_supported(directory: Path) -> bool:
    """Return whether LlamaDecoder implements the architecture, tokenizer and chat template in `directory`."""
    try:
        config = _read_json(directory / "config.json")
        tokenizer_config = _read_json(directory / "tokenizer_config.json")
        template_variables = meta.find_undeclared_variables(_TEMPLATES.parse(tokenizer_config["chat_template"]))
    except OSError, ValueError, KeyError, TypeError, TemplateError:
        return False
    return (
        config.get("architectures") == ["LlamaForCausalLM"]
        and config.get("hidden_act") == "silu"
        and all(config.get(option) for option in _REQUIRED_OPTIONS)
        and not any(config.get(option) for option in _UNSUPPORTED_OPTIONS)
        and tokenizer_config.get("tokenizer_class") == "GPT2Tokenizer"
        and isinstance(tokenizer_config.get("eos_token"), str)
        and isinstance(tokenizer_config["chat_template"], str)
        and template_variables <= {"messages", "add_generation_prompt"}
        and not (directory / "chat_template.jinja").exists()
        and all((directory / name).is_file() for name in ("model.safetensors", "tokenizer.json"))
    )


def _prefetch_file(path: Path) -> None:
    """Read `path` into the page cache in the background, while the caller retrieves evidence."""

    def request_blocks() -> None:
        with suppress(OSError), path.open("rb") as file:  # loading the weights reports the error
            for offset in range(0, path.stat().st_size, _PREFETCH_BYTES):
                os.posix_fadvise(file.fileno(), offset, _PREFETCH_BYTES, os.POSIX_FADV_WILLNEED)

    if hasattr(os, "posix_fadvise"):
        threading.Thread(target=request_blocks, daemon=True).start()


class LlamaDecoder:
    """A `local_model.Decoder` for Llama checkpoints."""

    can_truncate = True

    def __init__(self, directory: Path) -> None:
        self._config = _read_json(directory / "config.json")
        tokenizer_config = _read_json(directory / "tokenizer_config.json")
        tokenizer_json = (directory / "tokenizer.json").read_text("utf-8")
        self._template = _TEMPLATES.from_string(tokenizer_config["chat_template"])
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        _prefetch_file(directory / "model.safetensors")
        self._weights = load_file(directory / "model.safetensors")
        self._embeddings = self._weights["model.embed_tokens.weight"]
        is_tied = self._config.get("tie_word_embeddings")
        self._output_weight = self._embeddings if is_tied else self._weights["lm_head.weight"]
        is_native = cpu_kernels.has_native_bf16() and self._embeddings.dtype == torch.bfloat16
        self._linear = cpu_kernels.apply_linear_natively if is_native else cpu_kernels.apply_linear_in_float32
        self._head_size = (
            self._config.get("head_dim") or self._config["hidden_size"] // self._config["num_attention_heads"]
        )
        self.precision = "cpu bf16" if is_native else "cpu f32"
        self.parameter_count = sum(weight.numel() for weight in self._weights.values())
        self.window_tokens = int(self._config["max_position_embeddings"])
        # Slices speed up masks by less, over a short reply, than they cost to build.
        self.vocabulary = llguidance.LLTokenizer(
            tokenizer_json,
            n_vocab=len(self._output_weight),
            eos_token=self._tokenizer.token_to_id(tokenizer_config["eos_token"]),
            slices=[],
        )
        self._cache: dict[str, Tensor] = {}  # by layer: [keys or values, head, token, head_size]
        self._cached_count = 0

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Return the tokens of `messages` in the chat template."""
        text = self._template.render(messages=messages, add_generation_prompt=True)
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode_tokens(self, tokens: list[int]) -> str:
        """Return the text of `tokens`, without special tokens."""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def truncate_cache(self, token_count: int) -> None:
        """Keep only the first `token_count` cached tokens."""
        self._cached_count = token_count

    def compute_logits(self, tokens: list[int], position_count: int) -> Tensor:
        """Append `tokens` to the cache, and return the logits of the last `position_count` positions."""
        positions = torch.arange(self._cached_count, self._cached_count + len(tokens))
        frequencies = self._config["rope_theta"] ** -(torch.arange(0, self._head_size, 2) / self._head_size)
        angles = torch.outer(positions, frequencies).repeat(1, 2)
        rotation = angles.cos(), angles.sin()
        mask = torch.arange(self._cached_count + len(tokens)) <= positions[:, None]
        hidden = self._embeddings[tokens].float()
        layer_count = self._config["num_hidden_layers"]
        for index in range(layer_count):
            layer = f"model.layers.{index}"
            hidden += self._apply_attention(
                self._apply_rms_norm(hidden, f"{layer}.input_layernorm"), layer, rotation, mask
            )
            if index == layer_count - 1:
                hidden = hidden[-position_count:]
            normalized = self._apply_rms_norm(hidden, f"{layer}.post_attention_layernorm")
            gated = functional.silu(self._apply_projection(normalized, f"{layer}.mlp.gate_proj"), inplace=True)
            gated *= self._apply_projection(normalized, f"{layer}.mlp.up_proj")
            hidden += self._apply_projection(gated, f"{layer}.mlp.down_proj")
        self._cached_count += len(tokens)
        return self._linear(self._apply_rms_norm(hidden, "model.norm"), self._output_weight)

    def _apply_projection(self, hidden: Tensor, module: str) -> Tensor:
        return self._linear(hidden, self._weights[f"{module}.weight"])

    def _apply_rms_norm(self, hidden: Tensor, module: str) -> Tensor:
        weight = self._weights[f"{module}.weight"].float()
        return functional.rms_norm(hidden, [len(weight)], weight, self._config["rms_norm_eps"])

    def _apply_attention(self, hidden: Tensor, layer: str, rotation: tuple[Tensor, Tensor], mask: Tensor) -> Tensor:
        queries, keys, values = (
            self._apply_projection(hidden, f"{layer}.self_attn.{name}_proj")
            .unflatten(1, (-1, self._head_size))
            .transpose(0, 1)
            for name in "qkv"
        )
        keys, values = self._extend_cache(layer, torch.stack([_apply_rotary_embedding(keys, *rotation), values]))
        attended = functional.scaled_dot_product_attention(
            _apply_rotary_embedding(queries, *rotation)[None], keys[None], values[None], mask, enable_gqa=True
        )
        return self._apply_projection(attended[0].transpose(0, 1).flatten(1), f"{layer}.self_attn.o_proj")

    def _extend_cache(self, layer: str, entries: Tensor) -> Tensor:
        """Append `entries` to the layer's keys and values, and return all of them."""
        start = self._cached_count
        end = start + entries.shape[2]
        cache = self._cache.get(layer, entries[:, :, :0])
        if cache.shape[2] < end:  # spare capacity saves a copy for each generated token
            grown = entries.new_empty(*entries.shape[:2], end + 256, self._head_size)
            grown[:, :, :start] = cache[:, :, :start]
            cache = grown
            self._cache[layer] = cache
        cache[:, :, start:end] = entries
        return cache[:, :, :end]


def _apply_rotary_embedding(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * cosines + torch.cat([-second, first], dim=-1) * sines
