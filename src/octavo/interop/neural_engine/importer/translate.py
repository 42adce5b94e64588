"""Translates the engine's operators one by one. The passes then cancel its flattening and its transposes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Container
from dataclasses import replace

from octavo.errors import blaming, unknown
from octavo.graph import sizes
from octavo.graph.ir import INPUT_DEFAULTS, Graph, Input, Limits, Origin, Type
from octavo.graph.ops.attention import HIDDEN
from octavo.graph.ops.record import broadcast_shapes, expect, resized
from octavo.graph.sizes import Size
from octavo.interop.neural_engine.dialect import ACTIVATIONS, TRANSPOSED_EPSILON
from octavo.interop.neural_engine.importer import products
from octavo.interop.neural_engine.importer.files import Files, Operator
from octavo.interop.neural_engine.importer.tensors import BATCH, TOKENS, Tensors, without_shape_source

_BINARY = {"add": "add", "sub": "sub", "mul": "mul", "div": "div"}
_PARAMETER = re.compile(r"(.+)\.(?:weight|bias)(?::0)?")


def translate(files: Files, by_token: bool) -> Graph:
    tensors = Tensors(files)
    _declare_inputs(tensors)
    for operator in products.fuse_attention(files.operators, files.outputs):
        with blaming(str(operator)):
            if operator.kind not in _OPERATORS:
                raise unknown("operator type", operator.kind, _OPERATORS)
            is_dynamic = operator.kind == "Quantize" and len(operator.outputs) == 3
            expect(not is_dynamic, "it is dynamic quantization, which Octavo does not read. Use the fp32 model.")
            expect(len(operator.outputs) == 1 or operator.kind == "Split", "it must have one output")
            least, translator = _OPERATORS[operator.kind]
            expect(len(without_shape_source(operator)) >= least, f"it needs at least {least} inputs")
            tensors.builder.stand_for(operator.name, Origin(_module_of(operator), operator.kind, operator.name))
            translator(tensors, operator)
    outputs: dict[str, str] = {}
    for name in files.outputs:
        expect(name not in tensors.codings, f"the output {name!r} is 8-bit codes, and Octavo's outputs are floats")
        value = tensors.value(name)
        outputs[_plain_name(name, outputs)] = tensors.by_token(value) if by_token else value
    return replace(tensors.builder.graph(outputs), ranges=tensors.ranges).pruned()


def _plain_name(name: str, taken: Container[str]) -> str:
    return name if name.removesuffix(":0") in taken else name.removesuffix(":0")


def _module_of(operator: Operator) -> str:
    """An operator's PyTorch module, from its parameters' names or else its own, such as /encoder/layer.0/Add."""
    named = (found[1] for name in operator.inputs if (found := _PARAMETER.fullmatch(name)))
    return next(named, None) or operator.name.rpartition("/")[0].strip("/").replace("/", ".") or operator.name


def _text_roles(files: Files) -> dict[str, str]:
    """The usual names for a text model's inputs, going by their use. The largest table is the vocabulary."""
    roles, origins, tables = {}, {name: name for name in files.inputs}, {}
    for operator in files.operators:
        source = origins.get(operator.inputs[0]) if operator.inputs else None
        if source and operator.kind == "Reshape":
            origins |= dict.fromkeys(operator.outputs, source)
        elif source and operator.kind == "PaddingSequence":
            roles["attention_mask"] = source
        elif source and operator.kind == "Gather" and operator.inputs[1:] and operator.inputs[1] in files.constants:
            tables[source] = files.constants[operator.inputs[1]].size
    if len(tables) <= 2 and all(len(shape) == 2 for _, shape in files.inputs.values()):
        by_size = sorted(tables, key=tables.__getitem__, reverse=True)
        roles |= dict(zip(("input_ids", "token_type_ids"), by_size, strict=False))
    return {name: role for role, name in roles.items()}


def _declare_inputs(tensors: Tensors) -> None:
    builder, roles = tensors.builder, _text_roles(tensors.files)
    expect(tensors.files.inputs, "it has no run-time input")
    for name, (dtype, declared) in tensors.files.inputs.items():
        expect(dtype.itemsize == 4, f"the input {name!r} is 8-bit codes, and Octavo's inputs are floats or ids")
        # The engine does not hold an input to its declared sizes.
        declared = [-1, -1] if name in roles and len(declared) == 2 else declared
        varying = iter([BATCH, TOKENS, *(sizes.symbol(f"size{axis}") for axis in range(2, len(declared)))])
        shape = tuple(next(varying) if size == -1 else size for size in declared)
        builder.limits |= {symbol: Limits() for symbol in sorted(sizes.symbols_in(shape))}
        plain = builder.fresh_name(roles.get(name) or name.removesuffix(":0"))
        kind = Type("int64" if dtype.kind == "i" else "float32", shape)
        tensors.define(name, builder.input(plain, Input(kind, INPUT_DEFAULTS.get(plain), plain == "attention_mask")))


def _padding_sequence(tensors: Tensors, operator: Operator) -> None:
    """An additive mask in which every zero hides its key. The engine hides only those at the end of a row."""
    b, mask = tensors.builder, tensors.plain(operator.inputs[0])
    pattern, dims = operator.ints("dst_shape"), operator.ints("dims")
    fits = b.types[mask].rank == 2 and pattern.count(-1) == 2 and pattern[0] == pattern[-1] == -1 <= min(pattern)
    expect(fits and dims[: pattern.count(0)] == [1] * pattern.count(0), "its dst_shape must be like -1,12,0,-1")
    batch, length = b.shape(mask)
    real = b.reshape(b.convert(mask, "bool"), (batch, *[1] * (len(pattern) - 2), length))
    bias = b.apply("where", real, 0.0, operator.number("padding_value", HIDDEN))
    tensors.define(operator.output, b.broadcast(bias, (batch, *(size or length for size in pattern[1:-1]), length)))


def _reshape(tensors: Tensors, operator: Operator) -> None:
    b, name = tensors.builder, operator.inputs[0]
    value = tensors.value(name)
    shape, before = tensors.pattern(operator, ("dst_shape", "dims"), value), b.shape(value)
    if sizes.product(shape) != sizes.product(before):  # it keeps the leading elements, such as the first positions
        rows = sizes.divide_exactly(sizes.product(shape), sizes.product(before[1:]))
        if not sizes.is_polynomial(rows) or sizes.product((rows, *before[1:])) != sizes.product(shape):
            value, rows = b.reshape(value, (sizes.product(before),)), sizes.product(shape)
        value = _leading_rows(tensors, value, rows)
    tensors.define(operator.output, b.reshape(value, shape), tensors.codings.get(name))


def _leading_rows(tensors: Tensors, value: str, rows: Size) -> str:
    b, most = tensors.builder, tensors.builder.shape(value)[0]
    if isinstance(most, int):
        expect(not isinstance(rows, int) or rows <= most, f"its shape has more elements than {b.types[value]}")
        if symbol := sizes.symbol_name(rows):
            b.limits[symbol] = Limits(most=min(most, b.limits[symbol].most or most))
    if value in b.constants and b.types[value].rank == 2 and b.dtype(value) == "float32":
        return b.emit("embedding", b.reshape(b.range(rows), (1, rows)), value, None)
    return b.slice(value, 0, 0, rows)


def _gather(tensors: Tensors, operator: Operator) -> None:
    b, inputs, axis = tensors.builder, without_shape_source(operator), operator.int("batch_dims", 0)
    indices, table = map(tensors.plain, inputs[:2])
    expect(b.types[indices].rank == 1 and operator.int("axis", 0) == 0, "its indices must have one axis")
    picked = b.constants.get(indices)
    if picked is not None and picked.size == 1 and 0 <= axis < b.types[table].rank and picked.item() >= 0:
        result = b.slice(table, axis, int(picked.item()), 1)
    elif axis == 0 and table in b.constants and b.types[table].rank == 2:
        result = b.emit("embedding", _unflattened(tensors, indices), table, None)
    else:
        result = b.emit("gather", table, indices, axis=axis)
    shape = (*b.shape(table)[:axis], *b.shape(indices), *b.shape(table)[axis + 1 :])
    if after := operator.attrs.get("append_op"):
        expect(after == "binary_add" and len(inputs) == 3, f"it cannot take the append_op {after!r} with these inputs")
        addend, gathered = tensors.plain(inputs[2]), b.shape(result)
        size = sizes.product(b.shape(addend))
        tail = next(
            (gathered[first:] for first in range(len(gathered)) if sizes.product(gathered[first:]) == size), None
        )
        if tail is None:
            result, tail = b.reshape(result, (sizes.divide_exactly(sizes.product(gathered), size), size)), (size,)
        result = b.apply("add", result, b.with_rank(b.reshape(addend, tail), b.types[result].rank))
    tensors.define(operator.output, tensors.reshaped(b.reshape(result, shape), operator, first_axis=1))


def _unflattened(tensors: Tensors, ids: str) -> str:
    """The input itself where the ids are one, so that their bounds are known."""
    flattening = tensors.builder.producers.get(ids)
    return flattening.input if flattening is not None and flattening.op == "reshape" else ids


def _reorder(tensors: Tensors, operator: Operator) -> None:
    name, order = operator.inputs[0], operator.ints("src_perm")
    expect(order == sorted(order) and len(operator.inputs) == 1, "Octavo reads it only with one input, in plain order")
    tensors.define(
        operator.output, tensors.permuted(tensors.value(name), operator, "dst_perm"), tensors.codings.get(name)
    )


def _quantize(tensors: Tensors, operator: Operator) -> None:
    coding = tensors.coding(operator.output_dtype, operator.inputs[1:])
    tensors.define(operator.output, tensors.plain(operator.inputs[0]), coding)


def _layer_norm(tensors: Tensors, operator: Operator) -> None:
    b, is_transposed = tensors.builder, "transpose_mode" in operator.attrs
    x, gain, shift = map(tensors.plain, operator.inputs[:3])
    expect(operator.output_dtype == "fp32", "Octavo reads it only with an fp32 output")
    expect(not is_transposed or b.types[x].rank == 2, "its transposed input must be a matrix")
    rows = b.swap_axes(x, 0, 1) if is_transposed else x
    epsilon = TRANSPOSED_EPSILON if is_transposed else operator.number("epsilon", TRANSPOSED_EPSILON)
    result = b.reshape(b.emit("norm", tensors.by_token(rows), gain, shift, epsilon=epsilon, centre=True), b.shape(rows))
    tensors.define(operator.output, tensors.reshaped(b.swap_axes(result, 0, 1) if is_transposed else result, operator))


def _axis(tensors: Tensors, operator: Operator, value: str, default: int) -> int:
    axis, rank = operator.int("axis", default), tensors.builder.types[value].rank
    expect(-rank <= axis < rank, f"its axis {axis} is not one of {tensors.builder.types[value]}")
    return axis % rank


def _softmax(tensors: Tensors, operator: Operator) -> None:
    b, x = tensors.builder, tensors.plain(operator.inputs[0])
    coding = tensors.coding(operator.output_dtype, operator.inputs[1:])
    expect(not coding or coding.origin == 0, "the min of its output must be 0")
    axis = -1 if coding else _axis(tensors, operator, x, -1)
    tensors.define(operator.output, b.swap_axes(b.emit("softmax", b.swap_axes(x, axis, -1)), axis, -1), coding)


def _elementwise(tensors: Tensors, operator: Operator, function: str) -> None:
    b, values = tensors.builder, list(map(tensors.plain, operator.inputs))
    expect(len(values) <= (3 if function == "add" else 2), f"it cannot take {len(values)} inputs")
    shape = broadcast_shapes(*map(b.shape, values))
    operands = [_with_token_axis(tensors, tensors.by_token(b.with_rank(value, len(shape)))) for value in values]
    if len({b.types[value].rank for value in operands}) > 1 and shape[:1] != (BATCH * TOKENS,):
        operands = values
    combine = functools.partial(b.apply, function)
    result = combine(*operands) if len(values) < 3 else functools.reduce(combine, operands)
    tensors.define(operator.output, b.reshape(result, shape))


def _with_token_axis(tensors: Tensors, value: str) -> str:
    """Unflattens [batch or 1, tokens * features], in which the converter sums embeddings."""
    shape = tensors.builder.shape(value)
    width = sizes.divide_exactly(shape[1], TOKENS) if len(shape) == 2 and shape[0] in (1, BATCH) else None
    return tensors.builder.reshape(value, (shape[0], TOKENS, width)) if isinstance(width, int) and width > 1 else value


def _by_algorithm(choices: dict[str, str], default: str) -> Callable[[Tensors, Operator], None]:
    def translator(tensors: Tensors, operator: Operator) -> None:
        algorithm = operator.attrs.get("algorithm", default)
        if algorithm not in choices:
            raise unknown("algorithm", algorithm, choices)
        _elementwise(tensors, operator, choices[algorithm])

    return translator


def _split(tensors: Tensors, operator: Operator) -> None:
    b, name, parts = tensors.builder, operator.inputs[0], operator.ints("split")
    value = tensors.value(name)
    axis = _axis(tensors, operator, value, 0)
    fits = len(parts) == len(operator.outputs) and sum(parts) == b.shape(value)[axis] and min(parts) > 0
    expect(fits, f"its split does not fit {b.types[value]} and {len(operator.outputs)} outputs")
    rows = tensors.by_token(value) if axis else value
    for place, output in enumerate(operator.outputs):
        part = b.slice(rows, axis - b.types[value].rank + b.types[rows].rank, sum(parts[:place]), parts[place])
        tensors.define(output, b.reshape(part, resized(b.shape(value), axis, parts[place])), tensors.codings.get(name))


def _strided_slice(tensors: Tensors, operator: Operator) -> None:
    b, name = tensors.builder, operator.inputs[0]
    value, (begins, ends, steps) = tensors.value(name), map(operator.ints, ("begin", "end", "strides"))
    for key in ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask"):
        expect(operator.int(key, 0) == 0, f"Octavo reads it only with a {key} of 0")
    fits = len(begins) == len(ends) == len(steps) <= b.types[value].rank and all(step > 0 for step in steps)
    expect(fits, f"its begin, end and strides do not fit {b.types[value]}")
    for axis, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True)):
        size = b.shape(value)[axis]
        first: Size = 0 if operator.int("begin_mask", 0) >> axis & 1 else size + begin if begin < 0 else begin
        last: Size = size if operator.int("end_mask", 0) >> axis & 1 else size + end if end < 0 else end
        last = min(last, size) if isinstance(last, int) and isinstance(size, int) else last
        value = b.slice(value, axis, first, sizes.apply("floordiv", last - first + step - 1, step), step)
    tensors.define(operator.output, value, tensors.codings.get(name))


# Each operator's fewest inputs, and its translator.
_OPERATORS: dict[str, tuple[int, Callable[[Tensors, Operator], None]]] = {
    "BinaryAdd": (2, functools.partial(_elementwise, function="add")),
    "BinaryOp": (2, _by_algorithm(_BINARY, "")),
    "Gather": (2, _gather),
    "Gelu": (1, _by_algorithm({name: ACTIVATIONS[name] for name in ("gelu_tanh", "gelu_erf")}, "gelu_tanh")),
    "InnerProduct": (2, products.inner_product),
    "LayerNorm": (3, _layer_norm),
    "Matmul": (2, products.matmul),
    "Mul": (2, _by_algorithm(_BINARY, "mul")),
    "MultiHeadAttention": (3, products.attention),
    "PaddingSequence": (1, _padding_sequence),
    "Quantize": (1, _quantize),
    "Reorder": (1, _reorder),
    "Reshape": (1, _reshape),
    "Softmax": (1, _softmax),
    "Split": (1, _split),
    "StridedSlice": (1, _strided_slice),
}
