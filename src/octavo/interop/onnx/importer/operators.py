"""The table of translators, and what is done to every result that they give."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from octavo.graph import sizes
from octavo.interop.onnx.importer.arithmetic import ARITHMETIC
from octavo.interop.onnx.importer.attention import ATTENTION
from octavo.interop.onnx.importer.call import Call, Translator, Typed
from octavo.interop.onnx.importer.casts import CASTS, within_type
from octavo.interop.onnx.importer.contrib import CONTRIB, UNOFFICIAL
from octavo.interop.onnx.importer.control_flow import CONTROL_FLOW
from octavo.interop.onnx.importer.indexing import INDEXING
from octavo.interop.onnx.importer.integer_products import INTEGER_PRODUCTS, on_integer_sums
from octavo.interop.onnx.importer.layers import LAYERS
from octavo.interop.onnx.importer.norms import NORMS
from octavo.interop.onnx.importer.quantization import QUANTIZATION, on_codes
from octavo.interop.onnx.importer.reductions import REDUCTIONS
from octavo.interop.onnx.importer.resize import RESIZE
from octavo.interop.onnx.importer.shapes import MOVEMENT
from octavo.interop.onnx.importer.size_arithmetic import on_sizes
from octavo.interop.onnx.importer.values import Values, holds_sizes, is_known

OPERATORS: dict[str, Translator] = {
    **ARITHMETIC,
    **ATTENTION,
    **CASTS,
    **CONTROL_FLOW,
    **INDEXING,
    **INTEGER_PRODUCTS,
    **LAYERS,
    **MOVEMENT,
    **NORMS,
    **QUANTIZATION,
    **REDUCTIONS,
    **RESIZE,
}
_MOST_FOLDED = 1024  # elements of a result that may still be part of a shape, or a condition
_UNFOLDED = ("Range", "Trilu")  # since passes read their meaning
_HELD_TYPES = {"float32": ir.DataType.FLOAT, "int64": ir.DataType.INT64, "bool": ir.DataType.BOOL}


def translator_for(domain: str, op: str, is_defined: bool) -> Translator | None:
    """An operator's translator. `is_defined` says whether ONNX has the operator at the file's opset."""
    if domain:
        return CONTRIB.get(op) if domain == "com.microsoft" else None
    if not is_defined:
        return UNOFFICIAL.get(op)
    return functools.partial(_standard, op) if op in OPERATORS else None


def _standard(op: str, v: Values, c: Call) -> Any:
    for special in (on_sizes, on_codes, on_integer_sums):
        if (result := special(op, v, c)) is not None:
            return result
    return OPERATORS[op](v, c)


def settled(v: Values, op: str, operands: Sequence[Typed], result: Any, element_type: ir.DataType | None) -> Typed:
    """A node's result with its type: wrapped around to fit that, and worked out if it is small and constant."""
    if isinstance(result, Typed):
        return result
    if isinstance(result, np.generic):
        result = np.asarray(result)
    element_type = element_type or _apparent_type(v, operands, result)
    given = [operand.value for operand in operands if operand.value is not None]
    if isinstance(result, str) and element_type is not None:
        result = within_type(v, op, result, element_type)
        count = sizes.product(v.shape(result))
        is_small = isinstance(count, int) and count <= _MOST_FOLDED and op not in _UNFOLDED
        if is_small and all(is_known(x) and not holds_sizes(x) for x in given):
            result = v.constant(result, "result")
    if is_known(result) and not holds_sizes(result) and element_type is not None:
        with np.errstate(all="ignore"):
            result = result.astype(element_type.numpy(), copy=False)
    return Typed(result, element_type)


def _apparent_type(v: Values, operands: Sequence[Typed], result: Any) -> ir.DataType | None:
    """The type of a result that no signature decides. A float is of the first float operand's type."""
    if is_known(result):
        return ir.DataType.INT64 if holds_sizes(result) else ir.DataType.from_numpy(result.dtype)
    held = v.dtype(result) if isinstance(result, str) else "float32"
    floats = (found for _, found in operands if found and found.is_floating_point() and found.bitwidth >= 16)
    return next(floats, ir.DataType.FLOAT) if held == "float32" else _HELD_TYPES[held]
