"""The device to train on, and products in bfloat16, where it makes that two to four times as fast.

Its error is far below that of any pruning or rounding. Factorizations, and whatever judges a model, stay in float32.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import torch

from octavo.errors import OctavoError, first_line
from octavo.graph.ir import Array
from octavo.interop.pytorch.fx.eager import EagerGraph, Tensors


def choose_device(asked: str | None) -> torch.device:
    try:
        device = torch.device(asked or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type in ("cpu", "cuda"):
            return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise OctavoError(f"cannot use the device {asked!r}: {first_line(error)}") from error
    raise OctavoError(f"the device must be cpu or cuda, not {asked!r}")


def _has_bfloat16(device: torch.device) -> bool:
    return torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()


def run_fast(
    model: EagerGraph, inputs: Mapping[str, Array], wanted: Iterable[str], given: Tensors | None = None
) -> Tensors:
    """As the graph's own `run`, in mixed precision. Some of the values are then bfloat16."""
    with torch.autocast(model.device.type, torch.bfloat16, _has_bfloat16(model.device)):
        return model.run(inputs, wanted, given)


def as_float32(values: Tensors) -> Tensors:
    return {name: value.float() if value.is_floating_point() else value for name, value in values.items()}


@contextlib.contextmanager
def rounded_factors() -> Iterator[None]:
    """Products on the CPU round their factors, and still sum in float32, so a covariance stays a true one."""
    products = torch.backends.mkldnn.matmul
    before = products.fp32_precision
    products.fp32_precision = "bf16" if _has_bfloat16(torch.device("cpu")) else before
    try:
        yield
    finally:
        products.fp32_precision = before
