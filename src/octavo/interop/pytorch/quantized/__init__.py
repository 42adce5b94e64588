"""Makes a float twin of a module that torchao or torch.ao has quantized, or prepared for that. See `source_casts`."""

from __future__ import annotations

import copy
import warnings
from typing import Any, NamedTuple

import torch

from octavo.errors import OctavoError, blaming
from octavo.interop.pytorch.quantized import torch_ao, torchao
from octavo.interop.source_casts import QuantizedLayer


class Twin(NamedTuple):
    module: Any
    layers: list[QuantizedLayer]
    has_markers: bool = False  # of activations' casts, which only tracing the module itself finds


def float_twin(module: Any) -> Twin | None:
    """A float copy of a quantized module, or None for one that is not quantized. The module is left as it was."""
    is_pt2e, by_torchao, by_torch_ao = (
        torchao.is_prepared_pt2e(module),
        torchao.is_used_in(module),
        torch_ao.is_used_in(module),
    )
    if not (is_pt2e or by_torchao or by_torch_ao):
        return None
    if isinstance(module, torch.jit.ScriptModule):
        raise OctavoError("a TorchScript module cannot be traced again. Give the module that it was made from.")
    with (
        warnings.catch_warnings(),
        torch.no_grad(),
        blaming(f"cannot read the quantized {type(module).__name__}", Exception),
    ):
        warnings.simplefilter("ignore")
        twin = copy.deepcopy(module)
        if is_pt2e:
            return Twin(torchao.converted_pt2e(twin), [])
        layers = list(torchao.dequantize(twin)) if by_torchao else []
        twin, more, has_markers = torch_ao.dequantize(twin) if by_torch_ao else (twin, [], False)
        return Twin(twin.to("cpu").float(), [*layers, *more], has_markers)
