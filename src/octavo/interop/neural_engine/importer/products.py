"""InnerProduct, Matmul and attention."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from octavo.errors import OctavoError, unknown
from octavo.formats import INT8_CHANNEL, INT8_STATIC, UINT8_STATIC, Codes
from octavo.graph import sizes
from octavo.graph.ir import Array, Cast
from octavo.graph.ops.attention import INT8_CASTS
from octavo.graph.ops.record import expect
from octavo.interop.neural_engine.dialect import ACTIVATIONS, Coding, codes_per_unit
from octavo.interop.neural_engine.importer.files import Operator
from octavo.interop.neural_engine.importer.tensors import Tensors, without_shape_source

_ADDITIONS = ("sum", "binary_add")
_STATIC = {"u8": UINT8_STATIC, "s8": INT8_STATIC}
_NEGLIGIBLE_CODES = 1e-3


@dataclass(frozen=True)
class Operands:
    """The input list that InnerProduct and Matmul share. `ranges` are the pairs for the two sources and the output."""

    sources: list[str]
    bias: str | None
    addend: str | None
    ranges: list[list[str]]

    @classmethod
    def of(cls, operator: Operator) -> Operands:
        inputs, after = without_shape_source(operator), operator.attrs.get("append_op", "")
        if after and after not in (*_ADDITIONS, *ACTIVATIONS):
            raise unknown("append_op", after, (*_ADDITIONS, *ACTIVATIONS))
        adds, rest = after in _ADDITIONS, inputs[2:]
        expect(len(inputs) >= 2 + adds and (len(rest) - adds) // 2 in (0, 2, 3), f"it cannot take {len(inputs)} inputs")
        bias = rest.pop(0) if (len(rest) - adds) % 2 else None
        addend = rest.pop(0) if adds else None
        return cls(inputs[:2], bias, addend, [rest[first : first + 2] for first in (0, 2, 4)])


def _cast(tensors: Tensors, name: str, coding: Coding) -> tuple[Cast, float]:
    """A static cast with a whole zero point, and the shift of the values that then gives the engine's exact codes."""
    zero_point = float(np.clip(np.rint(-coding.origin * coding.per_unit), 0, 255))
    shift = coding.origin + zero_point / coding.per_unit

    def constant(label: str, number: float) -> str:
        return tensors.builder.shared_constant(np.array([number], np.float32), f"{name}:{label}")

    scale = constant("scale", 1 / coding.per_unit)
    cast = Cast(_STATIC[coding.dtype], scale, constant("zero_point", zero_point) if coding.dtype == "u8" else None)
    return cast, shift if abs(shift * coding.per_unit) > _NEGLIGIBLE_CODES else 0.0


def _shifted(tensors: Tensors, name: str, cast: Cast, shift: float, width: int) -> Cast:
    def vector(label: str, number: float) -> str:
        return tensors.builder.shared_constant(np.full(width, number, np.float32), f"{name}:{label}")

    return replace(cast, offset=vector("offset", shift), multiplier=vector("multiplier", 1)) if shift else cast


def _bias(tensors: Tensors, name: str | None, count: int, sums_per_unit: Array | float, factor: float) -> Array:
    """The bias in real units, with the zero point's term still in it. Its dtype tells the two dialects apart."""
    stored = np.zeros(count, np.float32) if name is None else tensors.constant(name).ravel()
    expect(stored.size == count and stored.itemsize == 4, f"the bias {name!r} does not fit {count} outputs")
    return stored * factor / sums_per_unit if stored.dtype.kind == "i" else stored.astype(np.float64)


def inner_product(tensors: Tensors, operator: Operator) -> None:
    b, operands, factor = tensors.builder, Operands.of(operator), operator.number("output_scale", 1)
    first = tensors.files.constants.get(operands.sources[0])
    is_sparse = first is not None and first.dtype == np.int8
    order = -1 if is_sparse else 1
    (source, weight_name), (source_range, weight_range) = operands.sources[::order], operands.ranges[:2][::order]
    weight, coding = tensors.constant(weight_name), tensors.coding_read(source, source_range)
    expect(weight.ndim == 2, f"the weight {weight_name!r} is not a matrix")
    expect(
        weight.dtype == (np.int8 if coding else np.float32), f"the dtype of {weight_name!r} does not suit {source!r}"
    )
    if is_sparse:
        after = operator.attrs.get("append_op", "sum")
        expect(after in ("sum", "gelu_tanh"), f"the engine's sparse kernel would ignore its append_op {after!r}")
        rows = b.transpose(_matrix(tensors, tensors.value(source)), (1, 0))
    else:
        rows = _matrix(tensors, tensors.permuted(tensors.value(source), operator, "src0_perm"))
        weight = weight.T if operator.ints("src1_perm") == [1, 0] else weight
    count, depth = weight.shape

    if coding is None:
        casts, bias = {}, _bias(tensors, operands.bias, count, 1, 1) * factor
        stored = b.constant(weight * np.float32(factor), weight_name)
    else:
        per_unit = codes_per_unit("s8", *tensors.bounds(weight_range)).astype(np.float64)
        expect(per_unit.size in (1, count), f"the range of {weight_name!r} does not fit {count} outputs")
        expect(factor > 0, "its output_scale must be positive")
        scales = np.broadcast_to(factor / per_unit, count)
        cast, shift = _cast(tensors, source, coding)
        bias = _bias(tensors, operands.bias, count, coding.per_unit * per_unit, factor)
        bias = bias + (shift - coding.origin) * weight.sum(axis=1, dtype=np.int64) * scales
        stored = b.quantized_constant(Codes(np.ascontiguousarray(weight).view(np.uint8), 8, depth), weight_name)
        weight_cast = Cast(INT8_CHANNEL, b.constant(scales.astype(np.float32)[:, None], f"{weight_name}:scale"))
        casts = {"input": _shifted(tensors, source, cast, shift, depth), "weight": weight_cast}

    bias_name = b.constant(bias.astype(np.float32), operands.bias or f"{weight_name}:bias")
    result = b.emit("linear", tensors.by_token(rows), stored, bias_name, casts=casts)
    addend = operands.addend and tensors.plain(operands.addend)
    if addend is not None:
        shape = (count, b.shape(rows)[0]) if is_sparse else (b.shape(rows)[0], count)
        is_whole = b.shape(addend) != shape and sizes.product(b.shape(addend)) == sizes.product(b.shape(result))
        addend = b.with_rank(b.reshape(addend, shape) if is_whole else addend, 2)
        addend = tensors.by_token(b.swap_axes(addend, 0, 1) if is_sparse else addend)
    result = _appended(tensors, operator, result, addend)
    if operands.ranges[2] and "append_op" not in operator.attrs:
        tensors.note_range(result, operands.ranges[2])
    result = b.reshape(result, (b.shape(rows)[0], count))
    _finish(tensors, operator, b.swap_axes(result, 0, 1) if is_sparse else result, operands.ranges[2])


def _matrix(tensors: Tensors, value: str) -> str:
    kind = tensors.builder.types[value]
    expect(kind.rank == 2, f"its input is {kind}, which is not a matrix")
    return value


def _appended(tensors: Tensors, operator: Operator, result: str, addend: str | None) -> str:
    if addend is not None:
        return tensors.builder.apply("add", result, addend)
    function = ACTIVATIONS.get(operator.attrs.get("append_op", ""))
    return tensors.builder.apply(function, result) if function else result


def _finish(tensors: Tensors, operator: Operator, result: str, output_range: list[str]) -> None:
    coding = tensors.coding(operator.output_dtype, output_range)
    tensors.define(operator.output, tensors.reshaped(tensors.permuted(result, operator, "dst_perm"), operator), coding)


def matmul(tensors: Tensors, operator: Operator) -> None:
    b, operands, factor = tensors.builder, Operands.of(operator), operator.number("output_scale", 1)
    expect(operands.bias is None, "Octavo does not read a Matmul with a bias")
    values, casts = [], {}
    for place, (name, slot) in enumerate(zip(operands.sources, ("input", "multiplier"), strict=True)):
        value = tensors.permuted(tensors.value(name), operator, f"src{place}_perm")
        if coding := tensors.coding_read(name, operands.ranges[place]):
            from_zero = replace(coding, lowest=0, highest=coding.highest - coding.origin) if coding.origin else coding
            casts[slot], _ = _cast(tensors, name, from_zero)
            value = b.apply("sub", value, coding.origin) if coding.origin else value  # nothing compensates for it here
        values.append(value)
    result = b.emit("matmul", *values, casts=casts)
    result = result if factor == 1 else b.apply("mul", result, factor)
    result = _appended(tensors, operator, result, operands.addend and tensors.plain(operands.addend))
    _finish(tensors, operator, result, operands.ranges[2])


def attention(tensors: Tensors, operator: Operator) -> None:
    """MultiHeadAttention: it takes Q, K, V, perhaps a mask, and the ranges of Q, K, V, the softmax and the output.

    The engine's fixed scales in here round most of a long row's probabilities to zero. Octavo's int8 attention takes
    their place: it is as fast as they would be, and nearer to the float model.
    """
    b, inputs = tensors.builder, without_shape_source(operator)
    expect(len(inputs) in (3, 4, 5, 6, 13, 14), f"it cannot take {len(inputs)} inputs")
    query, key, value = (
        tensors.permuted(tensors.value(name), operator, f"{role}_perm")
        for name, role in zip(inputs, "QKV", strict=False)
    )
    expect(all(b.types[x].rank == 4 for x in (query, key, value)), "its operands need four axes")
    bias = None if len(inputs) % 2 else tensors.plain(inputs[3])
    casts = INT8_CASTS if any(name in tensors.codings for name in inputs[:3]) else {}
    mixed = b.attend(query, b.swap_axes(key, 2, 3), value, bias, operator.number("output_scale", 1), casts=casts)
    _finish(tensors, operator, mixed, inputs[4 - len(inputs) % 2 :][-2:])


def fuse_attention(operators: list[Operator], results: tuple[str, ...]) -> list[Operator]:
    """Writes each Matmul, Softmax and Matmul of heads as the engine's own MultiHeadAttention."""
    makers = {name: operator for operator in operators for name in operator.outputs}
    readers = Counter([*results, *(name for operator in operators for name in operator.inputs)])

    def private_maker(operator: Operator | None, kind: str) -> Operator | None:
        maker = makers.get(operator.inputs[0]) if operator and operator.inputs else None
        return maker if maker and maker.kind == kind and operator and readers[operator.inputs[0]] == 1 else None

    fused, absorbed = [], set()
    for last in operators:
        softmax = private_maker(last, "Softmax") if last.kind == "Matmul" else None
        first = private_maker(softmax, "Matmul")
        whole = first and softmax and _as_attention(first, softmax, last)
        absorbed |= {first.name, softmax.name} if first and softmax and whole else set()
        fused.append(whole or last)
    return [operator for operator in fused if operator.name not in absorbed]


def _as_attention(first: Operator, softmax: Operator, last: Operator) -> Operator | None:
    try:
        scores, mixing = Operands.of(first), Operands.of(last)
        is_plain = (
            len(first.ints("src1_perm")) == 4
            and softmax.int("axis", -1) in (-1, 3)
            and last.ints("src0_perm") in ([], [0, 1, 2, 3])
            and last.number("output_scale", 1) == 1
        )
    except OctavoError:
        return None  # translating them one by one will name the fault
    extras = scores.bias or mixing.bias or {"dst_perm", "reshape"} & first.attrs.keys() or "append_op" in last.attrs
    if not is_plain or extras or first.output_dtype != "fp32" or first.attrs.get("append_op") in ACTIVATIONS:
        return None
    renamed = {"Q_perm": (first, "src0_perm"), "K_perm": (first, "src1_perm"), "V_perm": (last, "src1_perm")}
    attrs = {new: operator.attrs.get(old, "") for new, (operator, old) in renamed.items()}
    attrs = {**last.attrs, **attrs, "output_scale": first.attrs.get("output_scale", "1")}
    source = last.inputs[-1:] if "reshape_dims" in last.attrs else ()
    inputs = (*scores.sources, mixing.sources[1], *filter(None, [scores.addend]), *mixing.ranges[2], *source)
    return Operator(last.name, "MultiHeadAttention", inputs, last.outputs, attrs)
