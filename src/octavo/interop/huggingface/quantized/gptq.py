"""The layouts of GPTQ and AWQ. Each stands for `(code - zero point) * scale`, by output and by group of inputs.

| | `qweight` | `qzeros` | `scales` | `g_idx` |
|---|---|---|---|---|
| GPTQ | [inputs, outputs], packed down | [groups, outputs], packed across, less 1 | Likewise | Of each input |
| AWQ | The same, packed across in a shuffled order | Packed likewise | The same | |
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from octavo.formats import INT8_GROUPS, Integer
from octavo.graph.ir import Array
from octavo.graph.ops.record import expect
from octavo.interop.huggingface.quantized.shards import Shards, group_order, unpacked
from octavo.interop.quantized import Coded
from octavo.interop.source_casts import QuantizedLayer, casting_to

_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of each of eight outputs among its word's nibbles


def _group_length(inputs: int, groups: int, settings: Mapping[str, Any], has_places: bool = False) -> int:
    """The stated one, or for a layer that has its own, what its scales imply.

    That is a guess if the last group may be short. So it must be a usual length, unless a `g_idx` will check it.
    """
    stated, implied = settings.get("group_size") or -1, -(-inputs // groups)
    if stated > 0 and -(-inputs // stated) == groups:
        return stated
    is_sure = has_places or groups == 1 or implied.bit_count() == 1
    expect(is_sure, f"its group_size of {stated} does not make {groups} groups of {inputs} inputs")
    return implied


def _coded(shards: Shards, module: str, codes: Array, zero_points: Array, bits: int, group: int) -> Coded:
    """From codes by output, and zero points by group."""
    shards.expect_floats(scales := f"{module}.scales")
    return Coded.of(
        codes, Integer(bits, False), shards.read(scales).T, zero_points.T, (1, group), shards.grid_of(scales)
    )


def read_gptq_layers(shards: Shards, settings: Mapping[str, Any]) -> Iterator[QuantizedLayer]:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    expect(layout in ("gptq", "gptq_v2") and not settings.get("is_marlin_format"), f"its layout {layout!r} is a GPU's")

    def read(module: str, shape: tuple[int, int], bits: int, group: int, order: Array | None) -> Coded:
        codes = unpacked(shards.read(f"{module}.qweight").T, bits, shape[1])
        zero_points = unpacked(shards.read(f"{module}.qzeros"), bits, shape[0]).astype(np.int32)
        zero_points = (zero_points + (layout == "gptq")) % 2**bits
        return _coded(shards, module, codes if order is None else codes[:, order], zero_points, bits, group)

    for module in shards.modules_with("qweight"):
        shards.claim(module, *_PARTS)
        (groups, outputs), bits = shards.shapes[f"{module}.scales"], settings["bits"]
        if settings.get("dynamic"):  # some layers have settings of their own
            bits = round(shards.shapes[f"{module}.qzeros"][1] * 32 / outputs)
        expect(bits in range(2, 9), f"{module} has {bits} bits")
        places = shards.read(f"{module}.g_idx") if f"{module}.g_idx" in shards.shapes else None
        inputs = shards.shapes[f"{module}.qweight"][0] * 32 // bits if places is None else len(places)
        is_shuffled = settings.get("desc_act") and not settings.get("static_groups") and groups > 1
        expect(places is not None or not is_shuffled, f"it has desc_act, and lacks the tensor {module}.g_idx")
        group = _group_length(inputs, groups, settings, places is not None)
        order = None if places is None else group_order(places, group)
        reader = functools.partial(read, module, (outputs, inputs), bits, group, order)
        yield QuantizedLayer(f"{module}.weight", (outputs, inputs), reader, casting_to(INT8_GROUPS), order)


def read_awq_layers(shards: Shards, settings: Mapping[str, Any]) -> Iterator[QuantizedLayer]:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    expect(layout == "gemm" and settings.get("bits", 4) == 4, f"its layout is {layout!r}, and not GEMM in 4 bits")
    for module in set(shards.modules_with("scales")) - set(shards.modules_with("qweight")):
        expect(False, f"it scales the result of {module}, which transformers' model does not")

    def read(module: str, outputs: int, group: int) -> Coded:
        codes, zero_points = (
            unpacked(shards.read(f"{module}.{part}"), 4, outputs).reshape(-1, 8)[:, _AWQ_PLACES].reshape(-1, outputs)
            for part in ("qweight", "qzeros")
        )
        return _coded(shards, module, np.ascontiguousarray(codes.T), zero_points, 4, group)

    for module in shards.modules_with("qweight"):
        shards.claim(module, *_PARTS)
        (groups, outputs), inputs = shards.shapes[f"{module}.scales"], shards.shapes[f"{module}.qweight"][0]
        reader = functools.partial(read, module, outputs, _group_length(inputs, groups, settings))
        yield QuantizedLayer(f"{module}.weight", (outputs, inputs), reader, casting_to(INT8_GROUPS))
