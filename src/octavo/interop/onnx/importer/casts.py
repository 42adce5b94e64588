"""Cast and CastLike. A value of a narrow type is held in float32 or int64, with that type's rounding or wrapping."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from octavo.formats import parse_format
from octavo.graph.builder import Builder
from octavo.graph.ir import Cast, Trait
from octavo.graph.ops.record import expect
from octavo.graph.patterns import call, match
from octavo.interop.onnx.importer.call import Call, Translator, Typed
from octavo.interop.onnx.importer.size_arithmetic import floats_as_sizes
from octavo.interop.onnx.importer.values import Halves, Values, dtype_for, holds_sizes, is_known

_FLOAT32_MANTISSA = 23
_LONGEST_AXIS = 2**24  # that is assumed, to show that a position or a count fits in 32 bits
_DEEPEST = 10
# How the names begin of the operators whose integer results may not fit their type.
_OVERFLOWING = ("Abs", "Add", "BitwiseNot", "Cum", "Div", "Einsum", "Mul", "Neg", "Pow", "Reduce", "Scatter", "Sub")
_WRAPPED_TO_INT32 = call("sub", "x", call("mul", call("floor_div", call("add", "x", 2**31), 2**32), 2**32))


def integer_range(element_type: ir.DataType) -> tuple[int, int]:
    if element_type == ir.DataType.BOOL:
        return 0, 1
    facts = ml_dtypes.iinfo(element_type.numpy())
    return int(facts.min), int(facts.max)


def _wrapped(b: Builder, x: str, element_type: ir.DataType) -> str:
    lowest, highest = integer_range(element_type)
    return b.wrapped(x, lowest, highest - lowest + 1)


def unwrapped_ids(b: Builder, ids: str) -> str:
    """Ids as they were before a cast to int32. One that the cast would change is in no table, and so is refused."""
    found = match(b, ids, _WRAPPED_TO_INT32)
    return found["x"] if found else ids


def within_type(v: Values, op: str, x: str, element_type: ir.DataType) -> str:
    """An arithmetic result, wrapped around as its type would. Signed 32-bit overflow is undefined, and is left."""
    if (
        not op.startswith(_OVERFLOWING)
        or not element_type.is_integer()
        or element_type in (ir.DataType.INT32, ir.DataType.INT64)
    ):
        return x
    if element_type != ir.DataType.UINT64:
        return _wrapped(v.builder, x, element_type)
    expect(op not in ("Sub", "BitwiseNot"), "its uint64 result may be past the range of int64")
    return x


def _magnitude(b: Builder, x: str, depth: int = _DEEPEST) -> float:
    """A bound on an integer value that comes from masks, positions and constants, and otherwise infinity."""
    node = b.producers.get(x)
    if b.dtype(x) == "bool" or (x in b.inputs and b.inputs[x].is_mask):
        return 1
    if x in b.constants:
        return float(np.abs(b.constants[x], dtype=np.float64).max(initial=0))
    if node is None or not depth:
        return math.inf
    if node.op == "range":
        return _LONGEST_AXIS * abs(node.attrs["step"]) + (
            abs(start) if isinstance(start := node.attrs["start"], int) else 0
        )
    if node.op in ("reduce", "cumsum"):
        return _LONGEST_AXIS * _magnitude(b, node.input, depth - 1)
    if node.has(Trait.VIEW) or node.op in ("convert", "slice", "gather"):
        return _magnitude(b, node.input, depth - 1)
    join: Any = {"add": sum, "sub": sum, "mul": math.prod, "where": max, "minimum": max, "maximum": max}.get(node.kind)
    return join(_magnitude(b, name, depth - 1) for name in node.operands) if join else math.inf


def _to_integer(b: Builder, x: str, source: ir.DataType, target: ir.DataType) -> str:
    """A value converted to an integer type.

    From a float, a result out of range is undefined. From an integer, it wraps around.
    """
    whole, (lowest, highest) = b.convert(x, "int64"), integer_range(target)
    if source.is_floating_point():
        return _wrapped(b, whole, target) if target.bitwidth < 32 else whole
    least, most = integer_range(source)
    if (lowest <= least and most <= highest) or target == ir.DataType.INT64 or (lowest and _magnitude(b, x) <= highest):
        return whole
    expect(target != ir.DataType.UINT64, f"it casts {source} to {target}, whose upper half Octavo cannot hold")
    return _wrapped(b, whole, target)


def rounded_to_narrow_float(b: Builder, x: str, target: ir.DataType, saturate: bool) -> str:
    """Rounds to a float of up to 8 bits with ordinary arithmetic, so that the rounding stays under any recipe."""
    expect(target != ir.DataType.FLOAT8E8M0, f"Octavo does not support a cast to {target}")
    facts = ml_dtypes.finfo(target.numpy())
    highest, step = float(facts.max), float(facts.smallest_subnormal)
    saturate = saturate or target.bitwidth < 8  # which has neither infinity nor NaN
    reach = highest if saturate else 2 * highest
    held = b.apply("minimum", b.apply("maximum", x, -reach), reach)
    # Veltkamp's splitting, which keeps the leading bits and sends a tie to the even one.
    spread = b.apply("mul", held, 2.0 ** (_FLOAT32_MANTISSA - facts.nmant) + 1)
    normal = b.apply("sub", spread, b.apply("sub", spread, held))
    subnormal = b.apply("mul", b.apply("round", b.apply("div", held, step)), step)
    result = b.apply("where", b.apply("less", b.apply("abs", held), float(facts.smallest_normal)), subnormal, normal)
    if target.bitwidth < 8:
        return b.apply("where", b.apply("equal", x, x), result, 0.0)
    if saturate:
        return result
    overflow = b.apply("mul", result, math.inf) if target == ir.DataType.FLOAT8E5M2 else math.nan
    return b.apply("where", b.apply("less", highest, b.apply("abs", result)), overflow, result)


def _to_half(v: Values, x: str, target: ir.DataType) -> str:
    b, name = v.builder, target.name.lower()
    if v.halves is Halves.WORKING_PRECISION:
        return x
    if v.halves is Halves.OUR_CASTS and v.rank(x):
        return b.cast(x, Cast(parse_format(name)))
    return b.apply(f"round_{name}", x)


def _cast(v: Values, c: Call, target: ir.DataType) -> Typed:
    b, x, source = v.builder, c.inputs[0], c.element_type(0)
    saturate, held = c.flag("saturate", True), dtype_for(target)
    c.choice("round_mode", "up", "down", "nearest")  # only for FLOAT8E8M0, which is refused
    if source == target or (holds_sizes(x) and target in (ir.DataType.INT32, ir.DataType.INT64)):
        return Typed(x, target)
    is_unsettled = source.is_floating_point() and held == "int64" and target.bitwidth < 8
    expect(not is_unsettled, f"runtimes disagree on how a float is cast to {target}")
    is_narrow_float = held == "float32" and target.bitwidth < 16
    if is_known(x) and not holds_sizes(x):
        v.spend(x.size)
        if is_narrow_float:
            x = v.constant(rounded_to_narrow_float(b, b.convert(v.tensor(x), held), target, saturate), "input")
        with np.errstate(all="ignore"):
            wide = x if x.dtype.kind != "V" and target.bitwidth >= 8 else x.astype(dtype_for(source)).astype(held)
            return Typed(wide.astype(target.numpy()), target)
    x = v.tensor(x)
    if held == "int64":
        as_sizes = floats_as_sizes(v, x) if source == ir.DataType.FLOAT and target.bitwidth >= 32 else None
        return Typed(_to_integer(b, x, source, target) if as_sizes is None else as_sizes, target)
    x = b.convert(x, held)
    if is_narrow_float:
        return Typed(rounded_to_narrow_float(b, x, target, saturate), target)
    is_exact = source == ir.DataType.BOOL or source.bitwidth <= 8
    is_rounded = held == "float32" and target.bitwidth == 16 and not is_exact
    return Typed(_to_half(v, x, target) if is_rounded else x, target)


CASTS: dict[str, Translator] = {
    "Cast": lambda v, c: _cast(v, c, ir.DataType(c.attrs["to"])),
    "CastLike": lambda v, c: _cast(v, c, c.element_type(1)),
}
