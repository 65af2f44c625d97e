"""Arithmetic on bf16 weights for processors without bf16 instructions, where torch's emulation is very slow.

Weights stay in bf16, so they are memory-mapped from the checkpoint and never converted to float32 all at once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from corpuscle.models.encoders import openvino_runtime

_MAX_VECTOR_ROWS = 4  # up to this many input rows, matrix-vector products cost less than converting the weights
_BLOCK_ELEMENTS = 1 << 22  # a converted block is small enough for the allocator to reuse its pages
_MAX_MEMORY_BOUND_ROWS = 32
_CACHE_BLOCK_ELEMENTS = 1 << 17  # for that few input rows, a converted block must stay in the L2 cache


def has_native_bf16() -> bool:
    """Return whether the processor has bf16 instructions."""
    return "bf16" in openvino_runtime.list_precisions()


def apply_linear_natively(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T` in the dtype of `inputs`, computed in the dtype of `weight`."""
    return functional.linear(inputs.to(weight.dtype), weight).to(inputs.dtype)


def apply_linear_in_float32(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias` in the dtype of `inputs`, accumulated in float32."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if 0 < len(rows) <= _MAX_VECTOR_ROWS:
        outputs = torch.stack([torch.mv(weight, row) for row in rows.to(weight.dtype)]).float()
    else:
        rows = rows.float()
        outputs = rows.new_empty(len(rows), len(weight))
        block_elements = _CACHE_BLOCK_ELEMENTS if len(rows) <= _MAX_MEMORY_BOUND_ROWS else _BLOCK_ELEMENTS
        block_rows = min(len(weight), max(1, block_elements // weight.shape[1]))
        buffer = rows.new_empty(block_rows, weight.shape[1])
        for block, block_outputs in zip(weight.split(block_rows), outputs.split(block_rows, dim=1), strict=True):
            torch.mm(rows, buffer[: len(block)].copy_(block).T, out=block_outputs)
    if bias is not None:
        outputs += bias
    return outputs.to(inputs.dtype).reshape(*inputs.shape[:-1], len(weight))


class Float32Arithmetic(TorchFunctionMode):
    """A context in which any model's linear layers and attention compute in float32."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and len(args) >= 2 and args[1].dim() == 2:
            return apply_linear_in_float32(*args, **kwargs)
        if func is functional.scaled_dot_product_attention and args:
            float_kwargs = {name: _upcast(value) for name, value in kwargs.items()}
            return func(*map(_upcast, args), **float_kwargs).to(args[0].dtype)
        return func(*args, **kwargs)


def _upcast(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
