"""The recipes that have names, which any other starts from."""

from __future__ import annotations

from typing import Any, NamedTuple

from octavo.formats import BFLOAT16, INT8_CHANNEL, UINT8_STATIC, UINT8_TOKEN, Format, Integer, Scaled
from octavo.graph.ir import OPS, Trait
from octavo.quantization.rule import FAMILIES


class Integers(NamedTuple):
    """Integer linear layers, tables and attention, with smoothing.

    A layer stays in float if its own output's signal-to-noise would be below `least_decibels`. If the model's worst
    items are below `fair_decibels`, compiling looks for the layers that are to blame.
    """

    activations: Format = UINT8_TOKEN
    weights: Format = INT8_CHANNEL  # of linear layers and tables
    other_weights: Format = INT8_CHANNEL  # of convolutions and recurrent layers
    least_decibels: float = 20
    fair_decibels: float = 28
    rounding: str = "nearest"
    head_weights: Format = INT8_CHANNEL  # of a layer that scores a vocabulary, and of the table that is tied to it

    def accepts(self, noise: float) -> bool:
        """Whether a layer may stay quantized if this share of its output's power is error."""
        return noise <= 10 ** (-self.least_decibels / 10)


class Base(NamedTuple):
    """A named recipe. Its `rules` are as in a recipe file, but need not match anything."""

    integers: Integers | None = None
    rules: tuple[dict[str, Any], ...] = ()
    keeps_ranges: bool = False  # stores the calibrated ranges that exporters need


def _dmx_preset(gemm: str, bias: str) -> Base:
    outside_gemms = ["add", "activation", "softmax", "norm", "reduce", "pool"]
    return Base(
        rules=(
            {"family": outside_gemms, "input": "FLOAT16", "output": "FLOAT16"},
            {"family": "add", "residual": "FLOAT16"},
            {"family": ["linear", "conv", "matmul", "embedding"], "output": "FLOAT16"},
            {"family": ["linear", "conv"], "input": gemm, "weight": gemm, "bias": bias},
            {"family": "matmul", "input": gemm, "multiplier": gemm},
        )
    )


# As on a phone, attention keeps wider numbers inside, and a dynamic int8 layer keeps its bias in float32.
_OUTSIDE_ATTENTION = [family for family in FAMILIES if family not in ("attention", "matmul", "softmax")]
_FLOAT16_VALUES: tuple[dict[str, Any], ...] = (
    {"family": _OUTSIDE_ATTENTION, "output": "float16"},
    {"family": "norm", "weight": "float16", "bias": "float16"},
)
_WEIGHTED = [op.family for op in OPS.values() if op.traits & Trait.WEIGHTED]
_FLOAT16_LAYERS = {"family": _WEIGHTED, "input": "float16", "weight": "float16", "bias": "float16"}
_FOUR_BITS = Integers(
    weights=Scaled(Integer(4), 32, scales=BFLOAT16),
    least_decibels=10,
    fair_decibels=12,
    rounding="gptq",
    head_weights=Scaled(Integer(6), "channel"),
)

KEEP_SOURCE = "source"

BASES = {
    "int8": Base(Integers()),
    "int8-static": Base(
        Integers(UINT8_STATIC, least_decibels=12, fair_decibels=14, rounding="gptq"), keeps_ranges=True
    ),
    "int4": Base(_FOUR_BITS),
    "float": Base(),
    KEEP_SOURCE: Base(),  # a source that is quantized already keeps its own casts
    "float16": Base(rules=(*_FLOAT16_VALUES, _FLOAT16_LAYERS)),
    "int8-float16": Base(Integers(), _FLOAT16_VALUES),
    "BASELINE": Base(),
    "BASIC": _dmx_preset("BFP16_64", "BFP32_1"),
    "FP8": _dmx_preset("AFLOAT8", "FLOAT32"),
}
