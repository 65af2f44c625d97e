"""Batched inference. Texts of similar length are batched together to minimize padding."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids")

TokenSequences = Sequence[Sequence[int] | NDArray[np.int32]]
Matrix = NDArray[np.float32]
ModelInputs = dict[str, NDArray[np.int64]]
ForwardFunction = Callable[[ModelInputs], Matrix]


def run_batches(
    forward: ForwardFunction, batch_tokens: int, token_ids: TokenSequences, type_ids: TokenSequences = ()
) -> Matrix:
    """Return one output row per sequence in `token_ids`, in order. `type_ids` marks the two texts of a pair."""
    lengths = np.fromiter(map(len, token_ids), np.int64)
    longest_first = np.argsort(-lengths, kind="stable")
    outputs = []
    start = 0
    while start < len(token_ids):
        padded_length = lengths[longest_first[start]]
        batch_indices = longest_first[start : start + max(1, batch_tokens // max(1, padded_length))]
        attention_mask = np.arange(padded_length) < lengths[batch_indices, None]
        inputs = np.zeros((len(INPUT_NAMES), *attention_mask.shape), np.int64)
        inputs[0][attention_mask] = np.concatenate([token_ids[index] for index in batch_indices])
        inputs[1] = attention_mask
        if type_ids:
            inputs[2][attention_mask] = np.concatenate([type_ids[index] for index in batch_indices])
        outputs.append(forward(dict(zip(INPUT_NAMES, inputs, strict=True))))
        start += len(batch_indices)
    return np.concatenate(outputs)[longest_first.argsort()]
