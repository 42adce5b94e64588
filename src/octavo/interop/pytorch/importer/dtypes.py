"""PyTorch's dtypes as the graph's three. A narrow one is held in a wide one, and each result is rounded to it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from octavo.errors import OctavoError
from octavo.graph.builder import Builder
from octavo.graph.ir import Array

_ROUNDINGS = {torch.float16: "round_float16", torch.bfloat16: "round_bfloat16"}
_WRAPPING = (torch.int16, torch.int8, torch.uint8)
# These round a number to their tensor's dtype first. Products and quotients keep it whole.
_ROUND_NUMBERS = ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "rsub")


def dtype_name(dtype: Any) -> str:
    """The graph's dtype for PyTorch's. Integers widen to 64 bits, and doubles narrow to floats."""
    if dtype in (torch.float32, torch.float64, *_ROUNDINGS):
        return "float32"
    if dtype in (torch.int64, torch.int32, *_WRAPPING, torch.bool):
        return "bool" if dtype == torch.bool else "int64"
    raise OctavoError(f"on {dtype} values")


def to_numpy(tensor: Any) -> Array:
    """A copy in one of the graph's dtypes."""
    tensor = tensor.detach().cpu()
    if tensor.is_complex() or tensor.is_quantized:
        raise OctavoError(f"Octavo cannot take {tensor.dtype} tensors. Give it the float model.")
    if tensor.layout != torch.strided:
        raise OctavoError(f"Octavo cannot take {tensor.layout} tensors. Make them dense.")
    dtype = torch.float32 if tensor.is_floating_point() else torch.bool if tensor.dtype == torch.bool else torch.int64
    return np.array(tensor.to(dtype).numpy(), order="C")


def narrowed(b: Builder, x: str, dtype: Any) -> str:
    """What a tensor of this dtype holds: 16-bit floats are rounded, and integers of 8 or 16 bits wrap around."""
    if dtype in _ROUNDINGS:
        return b.apply(_ROUNDINGS[dtype], x)
    if dtype in _WRAPPING:
        return b.wrapped(x, torch.iinfo(dtype).min, 2 ** torch.iinfo(dtype).bits)
    return x


def narrowed_arguments(node: Any) -> tuple[Any, ...]:
    """A node's positional arguments, with each number rounded as its operator does beside a 16-bit float."""
    if str(node.target).split(".")[1] not in _ROUND_NUMBERS:
        return node.args
    dtype = getattr(getattr(node.args[0], "meta", {}).get("val"), "dtype", None)
    if dtype not in _ROUNDINGS:
        return node.args
    return tuple(torch.tensor(x, dtype=dtype).item() if isinstance(x, int | float) else x for x in node.args)
