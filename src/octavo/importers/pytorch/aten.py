"""What each ATen operator means in our primitives.

A handler takes the builder, the result's type (a list of them for several results) and the operator's own
arguments, in which a tensor is a value's name and a size is an int or an expression.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Type
from octavo.graph.ops.elementwise import FUNCTIONS
from octavo.graph.ops.record import resized
from octavo.graph.sizes import Expression, Size

Handler = Callable[..., Any]
HANDLERS: dict[str, Handler] = {}

_WIDTH = {"bool": 0, "int64": 1, "float32": 2}


def handles(names: str) -> Callable[[Handler], Handler]:
    """A name covers all of an operator's overloads, unless it names one."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def _refuse_unless(holds: object, what: str) -> None:
    if not holds:
        raise OctavoError(what)


def _as(b: Builder, x: Any, dtype: str) -> str:
    """A tensor, size or number as a value of this dtype."""
    if isinstance(x, Expression):
        x = b.size_value(x)
    return b.convert(x, dtype) if isinstance(x, str) else b.scalar(x, dtype)


def _common_dtype(b: Builder, operands: Sequence[Any]) -> str:
    def dtype(x: Any) -> str:
        return b.dtype(x) if isinstance(x, str) else {bool: "bool", float: "float32"}.get(type(x), "int64")

    return max(map(dtype, operands), key=_WIDTH.__getitem__)


def _axis(b: Builder, x: str, dim: int) -> int:
    return dim % max(1, b.types[x].rank)


# Elementwise


def _function(name: str, b: Builder, out: Type, *operands: Any) -> str:
    takes = FUNCTIONS[name].takes
    dtype = _common_dtype(b, operands)
    if dtype not in takes:
        dtype = next((wider for wider in reversed(takes) if _WIDTH[wider] > _WIDTH[dtype]), takes[0])
    return b.convert(b.apply(name, *(_as(b, x, dtype) for x in operands)), out.dtype)


for _name, _record in FUNCTIONS.items():
    handles(_record.aten)(functools.partial(_function, _name))
handles("min.other")(functools.partial(_function, "minimum"))
handles("max.other")(functools.partial(_function, "maximum"))
handles("mul")(functools.partial(_function, "mul"))
handles("gt")(lambda b, out, x, y: _function("less", b, out, y, x))
handles("ge")(lambda b, out, x, y: _function("less_equal", b, out, y, x))
handles("ne")(lambda b, out, x, y: b.apply("not", _function("equal", b, out, x, y)))
handles("logical_xor")(lambda b, out, x, y: b.apply("not", b.apply("equal", _as(b, x, "bool"), _as(b, y, "bool"))))
handles("isnan")(lambda b, out, x: b.apply("not", b.apply("equal", x, x)))
handles("relu")(lambda b, out, x: b.apply("relu", x) if out.dtype == "float32" else b.apply("maximum", x, 0))
handles("gelu")(lambda b, out, x, approximate="none": b.apply("gelu" if approximate == "none" else "gelu_tanh", x))
handles("leaky_relu")(
    lambda b, out, x, slope=0.01: b.apply("where", b.apply("less", x, 0), b.apply("mul", x, slope), x)
)
handles("reciprocal")(lambda b, out, x: b.apply("div", 1, _as(b, x, "float32")))
handles("rsqrt")(lambda b, out, x: b.apply("div", 1, b.apply("sqrt", _as(b, x, "float32"))))
handles("floor")(lambda b, out, x: b.apply("floor", x) if out.dtype == "float32" else x)


@handles("round.default")
def _round(b: Builder, out: Type, x: str) -> str:
    return b.apply("round", x) if out.dtype == "float32" else x


handles("ceil")(lambda b, out, x: b.apply("neg", b.apply("floor", b.apply("neg", x))) if out.dtype == "float32" else x)
handles("square")(lambda b, out, x: _function("mul", b, out, x, x))
handles("where.self where.ScalarOther where.ScalarSelf where.Scalar")(
    lambda b, out, condition, x, y: b.apply(
        "where", _as(b, condition, "bool"), _as(b, x, out.dtype), _as(b, y, out.dtype)
    )
)
handles("masked_fill")(lambda b, out, x, mask, value: b.apply("where", mask, _as(b, value, out.dtype), x))


def _bitwise(name: str, b: Builder, out: Type, *operands: Any) -> str:
    _refuse_unless(out.dtype == "bool", "on integers")
    return _function(name, b, out, *operands)


for _name in ("and", "or", "not"):
    handles(f"bitwise_{_name} __{_name}__")(functools.partial(_bitwise, _name))


def _add_or_sub(name: str, b: Builder, out: Type, x: Any, y: Any, alpha: float = 1) -> str:
    return _function(name, b, out, x, y if alpha == 1 else _function("mul", b, out, y, alpha))


handles("add")(functools.partial(_add_or_sub, "add"))
handles("sub")(functools.partial(_add_or_sub, "sub"))
handles("rsub")(lambda b, out, x, y, alpha=1: _add_or_sub("sub", b, out, y, x, alpha))


@handles("sign")
def _sign(b: Builder, out: Type, x: str) -> str:
    return b.apply("sub", b.convert(b.apply("less", 0, x), out.dtype), b.convert(b.apply("less", x, 0), out.dtype))


@handles("div true_divide")
def _div(b: Builder, out: Type, x: Any, y: Any, rounding_mode: str | None = None) -> str:
    if rounding_mode is None:
        return _function("div", b, out, x, y)
    _refuse_unless(out.dtype == "int64", "with rounding on floats")
    x, y = _as(b, x, "int64"), _as(b, y, "int64")
    if rounding_mode == "floor":
        return b.apply("floor_div", x, y)
    signs = b.apply("mul", _sign(b, out, x), _sign(b, out, y))
    return b.apply("mul", signs, b.apply("floor_div", b.apply("abs", x), b.apply("abs", y)))


handles("floor_divide")(lambda b, out, x, y: _div(b, out, x, y, "floor"))
handles("remainder")(
    lambda b, out, x, y: _function("sub", b, out, x, _function("mul", b, out, _div(b, out, x, y, "floor"), y))
)


@handles("pow")
def _pow(b: Builder, out: Type, x: Any, exponent: Any) -> str:
    base = _as(b, x, out.dtype)
    if exponent in (1, 2, 3, 4):
        return functools.reduce(functools.partial(b.apply, "mul"), [base] * int(exponent))
    if exponent in (0.5, -0.5):
        return b.apply("sqrt", base) if exponent > 0 else b.apply("div", 1, b.apply("sqrt", base))
    _refuse_unless(out.dtype == "float32", "on integers")
    return b.apply("pow", base, _as(b, exponent, "float32"))


@handles("clamp clip")
def _clamp(b: Builder, out: Type, x: str, min: Any = None, max: Any = None) -> str:
    x = x if min is None else _function("maximum", b, out, x, min)
    return x if max is None else _function("minimum", b, out, x, max)


handles("hardtanh")(lambda b, out, x, min_val=-1, max_val=1: _clamp(b, out, x, min_val, max_val))


@handles("clone contiguous alias detach detach_copy lift_fresh_copy to _to_copy type_as")
def _copy(b: Builder, out: Type, x: str, *_: Any, **__: Any) -> str:
    return b.convert(x, out.dtype)


handles("copy")(lambda b, out, _target, x, non_blocking=False: b.broadcast(b.convert(x, out.dtype), out.shape))


@handles("dropout")
def _dropout(b: Builder, out: Type, x: str, p: float, train: bool) -> str:
    _refuse_unless(not train or p == 0, "in training mode, which is random")
    return b.emit("dropout", x, p=float(p))


# Making tensors


def _full(b: Builder, out: Type, value: Any) -> str:
    return b.broadcast(_as(b, value, out.dtype), out.shape)


handles("zeros zeros_like new_zeros empty empty_like new_empty")(lambda b, out, *_, **__: _full(b, out, 0))
handles("ones ones_like new_ones")(lambda b, out, *_, **__: _full(b, out, 1))
handles("full full_like fill")(lambda b, out, _shape, value, **_: _full(b, out, value))
handles("new_full")(lambda b, out, _x, _shape, value, **_: _full(b, out, value))
handles("scalar_tensor")(lambda b, out, value, **_: _full(b, out, value))


@handles("arange")
def _arange(b: Builder, out: Type, *bounds: Any, **_: Any) -> str:
    start, step = (0 if len(bounds) == 1 else bounds[0]), (bounds[2] if len(bounds) == 3 else 1)
    if isinstance(start, int | Expression) and isinstance(step, int):
        return b.convert(b.range(out.shape[0], start, step), out.dtype)
    return _function("add", b, out, _function("mul", b, out, b.range(out.shape[0]), step), start)


def _triangle(lower: bool, b: Builder, out: Type, x: str, diagonal: Size = 0) -> str:
    rows, columns = out.shape[-2:]
    row, column = b.reshape(b.range(rows, diagonal), (rows, 1)), b.reshape(b.range(columns), (1, columns))
    return b.apply("where", b.apply("less_equal", *((column, row) if lower else (row, column))), x, 0)


handles("tril")(functools.partial(_triangle, True))
handles("triu")(functools.partial(_triangle, False))


# Moving elements

handles("view.default _unsafe_view reshape squeeze unsqueeze flatten unflatten view_as reshape_as")(
    lambda b, out, x, *_, **__: b.reshape(x, out.shape)
)
handles("expand expand_as broadcast_to")(lambda b, out, x, *_, **__: b.broadcast(x, out.shape))
handles("permute")(lambda b, out, x, dims: b.transpose(x, [_axis(b, x, dim) for dim in dims]))
handles("transpose swapaxes")(lambda b, out, x, first, second: b.swap_axes(x, first, second))
handles("numpy_T")(lambda b, out, x: b.transpose(x, range(out.rank)[::-1]))
handles("mT")(lambda b, out, x: b.swap_axes(x, -1, -2))
handles("t")(lambda b, out, x: b.swap_axes(x, 0, -1))


def _place(b: Builder, x: str, axis: int, index: Size) -> Size:
    """An index from the start. An expression counts from the end if all its terms are negative."""
    negative = index < 0 if isinstance(index, int) else all(times < 0 for _, times in index.terms)
    return b.shape(x)[axis] + index if negative else index


@handles("slice")
def _slice(
    b: Builder, out: Type, x: str, dim: int = 0, start: Size | None = None, end: Any = None, step: int = 1
) -> str:
    axis = _axis(b, x, dim)
    first = _place(b, x, axis, start or 0)
    whole = step == 1 and out.shape == b.shape(x)
    return x if whole else b.slice(x, axis, max(first, 0) if isinstance(first, int) else first, out.shape[axis], step)


handles("narrow")(lambda b, out, x, dim, start, length: _slice(b, out, x, dim, start))


@handles("select")
def _select(b: Builder, out: Type, x: str, dim: int, index: Size) -> str:
    axis = _axis(b, x, dim)
    return b.reshape(b.slice(x, axis, _place(b, x, axis, index), 1), out.shape)


@handles("split split_with_sizes chunk")
def _split(b: Builder, out: list[Type], x: str, _sizes: Any, dim: int = 0) -> list[str]:
    axis = _axis(b, x, dim)
    lengths = [part.shape[axis] for part in out]
    return [b.slice(x, axis, sum(lengths[:index]), length) for index, length in enumerate(lengths)]


handles("unbind")(lambda b, out, x, dim=0: [_select(b, part, x, dim, index) for index, part in enumerate(out)])


@handles("cat concat")
def _cat(b: Builder, out: Type, parts: list[str], dim: int = 0) -> str:
    kept = [b.convert(part, out.dtype) for part in parts if b.shape(part) != (0,)] or parts[:1]
    return kept[0] if len(kept) == 1 else b.emit("concat", *kept, axis=dim % out.rank)


@handles("stack")
def _stack(b: Builder, out: Type, parts: list[str], dim: int = 0) -> str:
    return _cat(b, out, [b.reshape(part, resized(out.shape, dim % out.rank, 1)) for part in parts], dim)


@handles("repeat")
def _repeat(b: Builder, out: Type, x: str, repeats: list[Size]) -> str:
    x = b.with_rank(x, out.rank)
    for axis, times in enumerate(repeats):
        before, (size, *after) = b.shape(x)[:axis], b.shape(x)[axis:]
        if size == 1:
            x = b.broadcast(x, (*before, times, *after))
        elif times != 1:
            copies = b.broadcast(b.reshape(x, (*before, 1, size, *after)), (*before, times, size, *after))
            x = b.reshape(copies, (*before, times * size, *after))
    return x


@handles("pad")
def _pad(b: Builder, out: Type, x: str, pad: list[Size], mode: str = "constant", value: float | None = None) -> str:
    _refuse_unless(mode == "constant", f"in mode {mode!r}")
    for index, amount in enumerate(pad):
        axis, at_end = out.rank - 1 - index // 2, index % 2
        if isinstance(amount, int) and amount <= 0:
            x = b.slice(x, axis, 0 if at_end else -amount, b.shape(x)[axis] + amount)
        else:
            border = _full(b, Type(out.dtype, resized(b.shape(x), axis, amount)), value or 0)
            x = b.emit("concat", *((x, border) if at_end else (border, x)), axis=axis)
    return x


handles("constant_pad_nd")(lambda b, out, x, pad, value=0: _pad(b, out, x, pad, value=value))


@handles("index.Tensor")
def _index(b: Builder, out: Type, x: str, indices: list[str | None]) -> str:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    _refuse_unless(all(b.dtype(index) == "int64" for index in given), "with a boolean index")
    if axes == list(range(axes[0], axes[-1] + 1)):
        return b.emit("gather", x, *given, axis=axes[0])
    # Indices that are apart put their axes first.
    others = [axis for axis in range(b.types[x].rank) if axis not in axes]
    return b.emit("gather", b.transpose(x, axes + others), *given, axis=0)


handles("index_select")(
    lambda b, out, x, dim, index: b.reshape(b.emit("gather", x, index, axis=_axis(b, x, dim)), out.shape)
)


@handles("gather")
def _gather(b: Builder, out: Type, x: str, dim: int, index: str, sparse_grad: bool = False) -> str:
    ones = (1,) * out.rank
    counts = [b.reshape(b.range(size), resized(ones, axis, size)) for axis, size in enumerate(out.shape)]
    counts[_axis(b, x, dim)] = index
    return b.emit("gather", x, *counts, axis=0)


# Reductions


def _reduce(
    reduction: str, b: Builder, out: Type, x: str, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> str:
    """`any` and `all` are the max and the min of zeros and ones."""
    x = b.convert(b.convert(x, out.dtype), "int64" if out.dtype == "bool" else out.dtype)
    dims = [dim] if isinstance(dim, int) else dim or range(b.types[x].rank)
    count: Size = 1
    for axis in sorted((_axis(b, x, dim) for dim in dims), reverse=True):
        count *= b.shape(x)[axis]
        x = b.reduce("sum" if reduction == "mean" else reduction, x, axis)
    x = b.apply("div", x, _as(b, count, "float32")) if reduction == "mean" else x
    return b.reshape(b.convert(x, out.dtype), out.shape)


for _names, _name in (
    ("sum", "sum"),
    ("mean", "mean"),
    ("amax any max.default", "max"),
    ("amin all min.default", "min"),
):
    handles(_names)(functools.partial(_reduce, _name))


def _first_place_of(
    reduction: str, b: Builder, out: Type, x: str, dim: int | None = None, keepdim: bool = False
) -> str:
    x = b.reshape(x, (sizes.product(b.shape(x)),)) if dim is None else x
    x, axis = b.convert(x, _common_dtype(b, [x, 0])), _axis(b, x, dim or 0)
    length = b.shape(x)[axis]
    places = b.reshape(b.range(length), resized((1,) * b.types[x].rank, axis, length))
    extreme = b.apply("or", b.apply("equal", x, b.reduce(reduction, x, axis)), b.apply("not", b.apply("equal", x, x)))
    return b.reshape(b.reduce("min", b.apply("where", extreme, places, b.size_value(length)), axis), out.shape)


def _extreme_and_place(
    reduction: str, b: Builder, out: list[Type], x: str, dim: int, keepdim: bool = False
) -> list[str]:
    return [_reduce(reduction, b, out[0], x, dim), _first_place_of(reduction, b, out[1], x, dim)]


for _name in ("max", "min"):
    handles(f"arg{_name}")(functools.partial(_first_place_of, _name))
    handles(f"{_name}.dim")(functools.partial(_extreme_and_place, _name))

handles("cumsum")(lambda b, out, x, dim, dtype=None: b.emit("cumsum", b.convert(x, out.dtype), axis=_axis(b, x, dim)))


@handles("linalg_vector_norm")
def _vector_norm(
    b: Builder, out: Type, x: str, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> str:
    _refuse_unless(ord in (1, 2), f"of order {ord}")
    total = _reduce("sum", b, out, b.apply("abs", x) if ord == 1 else b.apply("mul", x, x), dim)
    return total if ord == 1 else b.apply("sqrt", total)


# Layers


@handles("matmul mm bmm mv dot")
def _matmul(b: Builder, out: Type, left: str, right: str) -> str:
    _refuse_unless(out.dtype == "float32", "on integers")
    right = b.reshape(right, (*b.shape(right), 1)) if b.types[right].rank == 1 else right
    return b.reshape(b.emit("matmul", b.with_rank(left, max(2, b.types[left].rank)), right), out.shape)


@handles("linear")
def _linear(b: Builder, out: Type, x: str, weight: str, bias: str | None = None) -> str:
    if b.types[weight].rank == 2 and weight in b.constants and (bias is None or bias in b.constants):
        return b.emit("linear", x, weight, bias)
    product = _matmul(b, out, x, b.swap_axes(weight, 0, -1))
    return product if bias is None else b.apply("add", product, bias)


@handles("addmm baddbmm")
def _addmm(b: Builder, out: Type, bias: str, left: str, right: str, beta: float = 1, alpha: float = 1) -> str:
    product = b.apply("mul", _matmul(b, out, left, right), alpha)
    return b.apply("add", product, b.apply("mul", bias, beta)) if beta else product


handles("embedding")(lambda b, out, table, ids, *_, **__: b.emit("embedding", ids, table, None))


def _norm(
    b: Builder, x: str, shape: list[int], gain: str | None, shift: str | None, epsilon: float, centre: bool
) -> str:
    flat = Type("float32", (math.prod(shape),))
    gain, shift = (
        _full(b, flat, fill) if given is None else b.reshape(given, flat.shape)
        for given, fill in ((gain, 1), (shift, 0))
    )
    rows = b.reshape(x, (*b.shape(x)[: -len(shape)], *flat.shape))
    return b.reshape(b.emit("norm", rows, gain, shift, epsilon=float(epsilon), centre=centre), b.shape(x))


handles("layer_norm")(
    lambda b, out, x, shape, weight=None, bias=None, eps=1e-5, *_: _norm(b, x, shape, weight, bias, eps, True)
)
handles("rms_norm")(
    lambda b, out, x, shape, weight=None, eps=None: _norm(
        b, x, shape, weight, None, 2**-23 if eps is None else eps, False
    )
)


@handles("softmax _softmax")
def _softmax(b: Builder, out: Type, x: str, dim: int, *_: Any, **__: Any) -> str:
    return b.swap_axes(b.emit("softmax", b.swap_axes(b.convert(x, "float32"), dim, -1)), dim, -1)


@handles("log_softmax _log_softmax")
def _log_softmax(b: Builder, out: Type, x: str, dim: int, *_: Any, **__: Any) -> str:
    below = b.apply("sub", x, b.reduce("max", x, _axis(b, x, dim)))
    return b.apply("sub", below, b.apply("log", b.reduce("sum", b.apply("exp", below), _axis(b, x, dim))))


def _batch_norm(b: Builder, x: str, weight: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> str:
    _refuse_unless(mean is not None, "with the statistics of each batch")
    channels = (b.shape(x)[1], *[1] * (b.types[x].rank - 2))
    gain = b.apply("div", weight or 1, b.apply("sqrt", b.apply("add", variance, epsilon)))
    centred = b.apply("sub", x, b.reshape(mean, channels))
    return b.apply("add", b.apply("mul", centred, b.reshape(gain, channels)), b.reshape(bias, channels) if bias else 0)


handles("batch_norm")(
    lambda b, out, x, weight, bias, mean, variance, training, momentum, eps, *_: _batch_norm(
        b, x, weight, bias, None if training else mean, variance, eps
    )
)
handles("_native_batch_norm_legit_no_training")(
    lambda b, out, x, weight, bias, mean, variance, momentum, eps: [
        _batch_norm(b, x, weight, bias, mean, variance, eps)
    ]
)


@handles("scaled_dot_product_attention")
def _attention(
    b: Builder,
    out: Type,
    query: str,
    key: str,
    value: str,
    attn_mask: str | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> str:
    _refuse_unless(dropout_p == 0, "with dropout, which is random")
    if attn_mask is not None and b.dtype(attn_mask) == "bool":
        attn_mask = b.apply("where", attn_mask, 0.0, -math.inf)
    depth = b.shape(query)[-1]
    _refuse_unless(isinstance(depth, int), "with heads of varying size")
    return b.attend(
        query, key, value, attn_mask, sizes.evaluate(depth, {}) ** -0.5 if scale is None else scale, is_causal
    )
