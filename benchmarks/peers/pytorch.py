"""Eager PyTorch: in float, which is the reference for accuracy, and with dynamic int8."""

from __future__ import annotations

import warnings
from typing import Any

from benchmarks.peers.peer import USUAL, Peer, Runner, needs_linear_layers
from benchmarks.peers.source import Batch, Source
from octavo.graph.ir import Array


def _runners(module: Any, threads: int) -> dict[str, Runner]:
    import torch

    torch.set_num_threads(threads)

    def run(batch: Batch) -> list[Array]:
        with torch.inference_mode():
            return [tensor.numpy() for tensor in module(*map(torch.from_numpy, batch.values()))]

    return {USUAL: run}


def _load_float(source: Source) -> dict[str, Runner]:
    return _runners(source.positional(), source.setup.threads)


def _load_int8(source: Source) -> dict[str, Runner]:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        configs = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        module = torch.ao.quantization.quantize_dynamic(source.positional(), configs, inplace=True)
    return _runners(module, source.setup.threads)


FLOAT = Peer("PyTorch float", "PyTorch", _load_float)
INT8 = Peer("PyTorch int8", "PyTorch", _load_int8, lacks=needs_linear_layers)
