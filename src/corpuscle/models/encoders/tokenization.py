"""Tokenization for the embedder, and the check that a text fits in its context window."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from corpuscle.models.encoders.model_cache import load_tokenizer
from corpuscle.schemas.snapshot import EmbedderConfig

TokenIds = NDArray[np.int32]

_MAX_CACHED_WORDS = 500_000
_MAX_CACHED_WORD_CHARS = 40


class _WordTokenCache(dict[str, bytes]):
    """Token ids by word. They are stored as bytes, which concatenate faster than lists or arrays."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, word: str) -> bytes:
        token_ids = np.array(self._tokenizer.encode(word, add_special_tokens=False).ids, np.int32).tobytes()
        if len(word) <= _MAX_CACHED_WORD_CHARS:
            if len(self) >= _MAX_CACHED_WORDS:
                self.clear()
            self[word] = token_ids
        return token_ids


def _is_whitespace_separable(tokenizer: Tokenizer) -> bool:
    """Return whether no token can span whitespace, so that words can be tokenized independently."""
    return (
        isinstance(tokenizer.normalizer, BertNormalizer)
        and isinstance(tokenizer.pre_tokenizer, BertPreTokenizer)
        and all(token.content.split() == [token.content] for token in tokenizer.get_added_tokens_decoder().values())
    )


class CachingTokenizer:
    """A tokenizer that caches token ids per word if the model allows it. Words repeat, so this is many times faster."""

    def __init__(self, cache_directory: Path, config: EmbedderConfig) -> None:
        self._tokenizer = load_tokenizer(cache_directory, config)
        self._config = config
        self._encode_word = (
            _WordTokenCache(self._tokenizer).__getitem__ if _is_whitespace_separable(self._tokenizer) else None
        )
        sample = self._tokenizer.encode("a")
        text_indices = np.flatnonzero(np.logical_not(sample.special_tokens_mask))
        self._leading_ids, _, self._trailing_ids = np.split(
            np.array(sample.ids, np.int32), [text_indices[0], text_indices[-1] + 1]
        )
        self._max_text_tokens = config.window_tokens - len(self._leading_ids) - len(self._trailing_ids)

    def _encode_without_special_tokens(self, texts: Sequence[str], prefix: str) -> list[TokenIds]:
        texts = [prefix + text for text in texts]
        if encode_word := self._encode_word:
            return [
                np.frombuffer(b"".join(map(encode_word, text.replace("\n", " ").split(" "))), np.int32)
                for text in texts
            ]
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def check_window_fit(self, texts: Sequence[str]) -> list[bool]:
        """Return whether each text fits in the context window, including the document prefix and special tokens."""
        return [
            len(token_ids) <= self._max_text_tokens
            for token_ids in self._encode_without_special_tokens(texts, self._config.document_prefix)
        ]

    def encode_texts(self, texts: Sequence[str], prefix: str) -> list[TokenIds]:
        """Return the model input for each text: prefixed, truncated to the window, and with special tokens."""
        return [
            np.concatenate((self._leading_ids, token_ids[: self._max_text_tokens], self._trailing_ids))
            for token_ids in self._encode_without_special_tokens(texts, prefix)
        ]


@functools.lru_cache(maxsize=2)
def get_shared_tokenizer(cache_directory: Path, config: EmbedderConfig) -> CachingTokenizer:
    """Return the process-wide tokenizer, so that embedding reuses the word cache that chunking filled."""
    return CachingTokenizer(cache_directory, config)
