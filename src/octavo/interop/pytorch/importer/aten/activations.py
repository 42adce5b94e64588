"""Activations, and dropout, which does nothing outside training."""

from __future__ import annotations

from typing import Any

from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.record import expect
from octavo.interop.pytorch.importer.aten.elementwise import clamp, expm1, log1p
from octavo.interop.pytorch.importer.aten.registry import along, axis_of, handles

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_MISH_IS_IDENTITY = 20.0  # from here on, in float32


def leaky(b: Builder, x: str, slope: str | float) -> str:
    return b.apply("where", b.apply("less", x, 0), b.apply("mul", x, slope), x)


handles("relu")(lambda b, out, x: b.apply("relu", x) if out.dtype == "float32" else b.apply("maximum", x, 0))
handles("relu6")(lambda b, out, x: clamp(b, out, x, 0, 6))
handles("hardtanh")(lambda b, out, x, min_val=-1, max_val=1: clamp(b, out, x, min_val, max_val))
handles("hardswish")(lambda b, out, x: b.apply("hardswish", x))
handles("hardsigmoid")(lambda b, out, x: b.apply("div", clamp(b, out, b.apply("add", x, 3), 0, 6), 6))
handles("gelu")(lambda b, out, x, approximate="none": b.apply("gelu" if approximate == "none" else "gelu_tanh", x))
handles("leaky_relu")(lambda b, out, x, slope=0.01: leaky(b, x, slope))
handles("prelu")(lambda b, out, x, slope: leaky(b, x, along(b, slope, 1, out.rank) if out.rank > 1 else slope))


@handles("elu")
def _elu(b: Builder, out: Type, x: str, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> str:
    below = b.apply("mul", expm1(b, b.apply("mul", x, input_scale)), alpha * scale)
    return b.apply("where", b.apply("less", x, 0), below, b.apply("mul", x, scale))


handles("selu")(lambda b, out, x: _elu(b, out, x, SELU_ALPHA, SELU_SCALE))
handles("celu")(lambda b, out, x, alpha=1: _elu(b, out, x, alpha, 1, 1 / alpha))


@handles("softplus")
def _softplus(b: Builder, out: Type, x: str, beta: float = 1, threshold: float = 20) -> str:
    scaled = b.apply("mul", x, beta)
    curved = b.apply("div", log1p(b, b.apply("exp", scaled)), beta)
    return b.apply("where", b.apply("less", threshold, scaled), x, curved)


handles("log_sigmoid")(lambda b, out, x: _softplus(b, out, x, -1))


@handles("mish")
def _mish(b: Builder, out: Type, x: str) -> str:
    """Mish, in which `tanh(log(1 + e))` is `n / (n + 2)`, where `n = e * (e + 2)`."""
    e = b.apply("exp", b.apply("minimum", x, _MISH_IS_IDENTITY))
    n = b.apply("mul", e, b.apply("add", e, 2))
    return b.apply("mul", x, b.apply("div", n, b.apply("add", n, 2)))


@handles("glu")
def _glu(b: Builder, out: Type, x: str, dim: int = -1) -> str:
    axis = axis_of(b, x, dim)
    half = out.shape[axis]
    return b.apply("mul", b.slice(x, axis, 0, half), b.apply("sigmoid", b.slice(x, axis, half, half)))


@handles("softmax _softmax")
def _softmax(b: Builder, out: Type, x: str, dim: int, *_: Any, **__: Any) -> str:
    return b.swap_axes(b.emit("softmax", b.swap_axes(b.convert(x, "float32"), dim, -1)), dim, -1)


@handles("log_softmax _log_softmax")
def _log_softmax(b: Builder, out: Type, x: str, dim: int, *_: Any, **__: Any) -> str:
    below = b.apply("sub", x, b.reduce("max", x, axis_of(b, x, dim)))
    return b.apply("sub", below, b.apply("log", b.reduce("sum", b.apply("exp", below), axis_of(b, x, dim))))


@handles("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(b: Builder, out: Type, x: str, p: float, train: bool) -> str:
    expect(not train or p == 0, "in training mode, which is random")
    return b.emit("dropout", x, p=float(p))
