"""Writes a fitted graph as the engine's operators.

The engine flattens the batch. A dense layer takes *rows*, [tokens, features], and a sparse one *columns*,
[features, tokens]. A value stays as its maker left it, and is turned when a reader needs the other layout.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.casts import byte_scaling, stored_scaling
from octavo.graph.interpreter import evaluate
from octavo.graph.ir import Array, Cast, Graph, Node
from octavo.graph.patterns import producer
from octavo.graph.uncasting import bias_of, plain_weight, stored_values
from octavo.interop.neural_engine.dialect import TRANSPOSED_EPSILON, Coding
from octavo.interop.neural_engine.exporter.document import Document
from octavo.interop.neural_engine.exporter.layers import APPENDED, TARGET, activation_after, is_sparse, joined_outputs
from octavo.interop.target import cannot_hold

_SPARSE_HEAD_STEP = 8
_LARGEST_BIAS = 2**30  # in units of a sum, to which the sparse kernel rounds it


@dataclass(frozen=True)
class _Form:
    """How a value is held. With `heads`, its features and its tokens each have two axes."""

    in_columns: bool = False
    coding: Coding | None = None
    heads: int | None = None


def translate(graph: Graph) -> Document:
    graph = graph.extract(graph.outputs)
    kinds = {spec.type for spec in graph.inputs.values()}
    if len(kinds) != 1 or any(kind.dtype != "int64" or kind.rank != 2 for kind in kinds):
        found = ", ".join(f"{name} {spec.type}" for name, spec in graph.inputs.items())
        raise OctavoError(f"{TARGET} export is for encoders that take token ids, and this model takes {found}")
    if "tokens" not in graph.limits:
        raise OctavoError(f"{TARGET} export needs a model that takes any length. Compile it with a tokenizer.")
    writer, joined = _Writer(graph), joined_outputs(graph)
    for name, value in ({"logits": joined} if joined else graph.outputs).items():
        writer.write_output(name, value)
    return writer.document


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.document = graph, Document(list(graph.inputs))
        self.sizes = f"{next(iter(graph.inputs))}:0"  # where reshapes find the batch and the length
        self.held: dict[str, dict[_Form, str]] = {}
        self.masks: dict[tuple[str, int], str] = {}

    def emit(self, node: Node, kind: str, inputs: list[str], **attrs: Any) -> str:
        path = node.origin.module.replace(".", "/") or node.name
        return self.document.operator(f"/{path}/{kind}", kind, inputs, **attrs)

    def parameter(self, node: Node, kind: str, values: Array) -> str:
        return self.document.constant(f"{node.origin.module or node.name}.{kind}", values)

    def bounds(self, node: Node, coding: Coding | None) -> list[str]:
        """Adds a tensor's min and max. The engine expects them even for a float output, where it ignores them."""
        lowest, highest = (coding.lowest, coding.highest) if coding else self.graph.ranges.get(node.name, (0, 1))
        return self.document.bounds(node.name, lowest, highest)

    def width(self, value: str) -> Any:
        return self.graph.types[value].shape[-1]

    def write_output(self, name: str, value: str) -> None:
        for node in self.graph.extract({name: value}).nodes_of("norm"):  # in order, which keeps the recursion shallow
            self.made(node.name)
        rows, per_token = self.tensor(value), self.graph.types[value].rank == 3
        shape, dims = ((-1, -1, self.width(value)), (0, 1)) if per_token else ((-1, self.width(value)), (0,))
        self.document.outputs.append(
            self.document.operator(name, "Reshape", [rows, self.sizes], dst_shape=shape, dims=dims)
        )

    def made(self, value: str, wanted: _Form = _Form()) -> _Form:
        """Writes the value's maker, which gives the `wanted` form if it can, and returns the form that it gave."""
        if value not in self.held:
            node = self.graph.producers.get(value)
            if node is None:
                raise OctavoError(f"{TARGET} cannot hold a model that uses {value!r} as it does")
            is_alone = len(self.graph.users[value]) == 1 and value not in self.graph.results
            form, name = self._write(node, wanted if is_alone else _Form())
            self.held[value] = {form: name}
        return next(iter(self.held[value]))

    def tensor(self, value: str, form: _Form = _Form()) -> str:
        first = self.made(value, form)
        held, node = self.held[value], self.graph.producers[value]
        if form in held:
            return held[form]
        if form.heads:
            source = self.tensor(value, _Form(form.in_columns, form.coding))
            held[form] = self.emit(node, "Reshape", [source, self.sizes], dst_shape=self.by_head(value, form), dims=0)
        elif form.coding != first.coding:
            assert form.coding is not None
            source = self.tensor(value, _Form(form.in_columns))
            held[form] = self.emit(
                node, "Quantize", [source, *self.bounds(node, form.coding)], output_dtype=form.coding.dtype
            )
        else:
            held[form] = self.emit(node, "Reorder", [held[first]], src_perm=(0, 1), dst_perm=(1, 0))
        return held[form]

    def by_head(self, value: str, form: _Form) -> tuple[int, ...]:
        features = (form.heads or 1, self.width(value) // form.heads)
        return (*features, -1, -1) if form.in_columns else (-1, -1, *features)

    def _write(self, node: Node, wanted: _Form) -> tuple[_Form, str]:
        graph = self.graph
        layers = [
            layer for name in node.operands if (layer := producer(graph, name, "linear")) and graph.sole_user(name)
        ]
        if node.op == "dropout":
            return _Form(), self.tensor(node.input)
        if node.op == "linear":
            return self._linear(node, wanted)
        if layers and activation_after(graph, layers[0]) is node:
            return self._linear(layers[0], wanted, activation=node)
        if node.kind == "add" and layers and len({graph.types[name] for name in node.operands}) == 1:
            addend = next(name for name in node.operands if name != layers[0].name)
            return self._linear(layers[0], wanted, addend=addend)
        if node.op == "attention":
            return self._attention(node, wanted)
        if node.op == "norm" and node.attrs["centre"]:
            return self._norm(node)
        if node.kind == "add":
            return _Form(), self._sum(node)
        if node.op == "embedding" and node.operand("ids") in graph.inputs:
            return _Form(), self._lookup(node)
        if node.op == "reshape" and (first := producer(graph, node.input, "slice")):
            return _Form(), self._first_token(node, first)
        raise cannot_hold(TARGET, node, f"its {node.kind} is not part of a BERT-family encoder")

    def coding_of(self, cast: Cast) -> Coding:
        scale, zero_point = byte_scaling(cast, self.graph.stored) or (0, 0)
        lowest = -zero_point * scale + (float(self.graph.constants[cast.offset][0]) if cast.offset else 0)
        return Coding("u8", lowest, lowest + 255 * scale)

    def _linear(
        self, layer: Node, wanted: _Form, activation: Node | None = None, addend: str | None = None
    ) -> tuple[_Form, str]:
        graph, sparse = self.graph, is_sparse(self.graph, layer)
        if not all(name in graph.stored for name in layer.parameters):
            raise cannot_hold(TARGET, layer, "its weight is not a constant")
        reads = self.coding_of(layer.casts["input"]) if layer.casts else None
        # The engine's kernels get the other pairs of activation and 8-bit output wrong.
        is_right = wanted.coding and (wanted.coding.dtype == "u8") == bool(activation)
        writes = wanted.coding if reads and not addend and is_right else None
        form = _Form(sparse, writes, wanted.heads if (wanted.in_columns, wanted.coding) == (sparse, writes) else None)
        source = self.tensor(layer.input, _Form(sparse, reads))
        addends = [self.tensor(addend, _Form(sparse))] if addend else []

        if reads:
            weight, bias, absmax = self._codes(layer)
        else:
            weight, bias, absmax = stored_values(graph.stored, layer, "weight"), bias_of(graph.stored, layer), None
        operands = [source, self.parameter(layer, "weight", weight if sparse else weight.T)]
        ranges = []
        if absmax is not None:
            pairs = [self.bounds(layer, reads), self.document.bounds(f"{layer.name}.weight", -absmax, absmax)]
            ranges = [*pairs[sparse], *pairs[not sparse], *self.bounds(layer, writes)]
        inputs = [*operands[:: -1 if sparse else 1], self.parameter(layer, "bias", bias), *addends, *ranges]
        return form, self.emit(
            layer,
            "InnerProduct",
            [*inputs, self.sizes] if form.heads else inputs,
            src1_perm=None if sparse else (1, 0),
            append_op="sum" if addend else activation and APPENDED[activation.kind],
            output_dtype=writes and writes.dtype,
            reshape=form.heads and self.by_head(layer.name, form),
            reshape_dims=form.heads and "0",
        )

    def _codes(self, layer: Node) -> tuple[Array, Array, Array]:
        """The int8 weight, the bias with the input's zero point folded in, and each channel's absmax."""
        stored, bias = self.graph.stored, bias_of(self.graph.stored, layer)
        codes = self.graph.codes[layer.weight].data.view(np.int8)
        scaling = stored_scaling(layer.casts["weight"], stored)
        step, zero_point = byte_scaling(layer.casts["input"], stored) or (0, 0)
        assert scaling is not None
        given = np.broadcast_to(scaling.scale.ravel(), len(codes)).astype(np.float64)
        # A channel with next to no weights gets a coarser scale, in whose units its bias fits 32 bits.
        scales = np.maximum(given, np.maximum(np.abs(bias) / step / _LARGEST_BIAS * 2, 1e-10))
        if (scales > given).any():
            codes = np.rint(codes * (given / scales)[:, None]).astype(np.int8)
        bias = bias - zero_point * step * codes.sum(axis=1, dtype=np.int64) * scales
        return codes, bias.astype(np.float32), 127 * scales

    def _norm(self, node: Node) -> tuple[_Form, str]:
        graph, epsilon = self.graph, node.attrs["epsilon"]
        if not all(name in graph.constants for name in node.parameters):
            raise cannot_hold(TARGET, node, "its gain is not a constant")
        form = _Form(self.made(node.input).in_columns and epsilon == TRANSPOSED_EPSILON)
        source = self.tensor(node.input, form)
        gain, shift = (self.parameter(node, name, graph.constants[node.operand(name)]) for name in ("weight", "bias"))
        mode = "1, 0" if form.in_columns else None
        return form, self.emit(node, "LayerNorm", [source, gain, shift], epsilon=epsilon, transpose_mode=mode)

    def _attention(self, node: Node, wanted: _Form) -> tuple[_Form, str]:
        graph, attrs, heads = self.graph, node.attrs, node.attrs["heads"]
        operands = [node.operand(name) for name in ("query", "key", "value")]
        extras = {
            "a bias on its scores": node.bias or node.optional("distance_bias") or node.optional("position_rows"),
            "a cap on its scores": attrs["soft_cap"],
            "a mask on its queries": attrs["masks_queries"],
            "a causal mask or a window": attrs["causal"] or attrs["window"] is not None,
            "grouped heads": attrs["key_heads"] != heads,
            "operands of different shapes": len({graph.types[name] for name in operands}) != 1,
        }
        if extra := next((extra for extra, is_there in extras.items() if is_there), None):
            raise cannot_hold(TARGET, node, f"its attention has {extra}")
        absmax = 127 * graph.constants[node.casts["value"].scale or ""].item() if node.casts else None
        coded, writes = None if absmax is None else Coding("s8", -absmax, absmax), wanted.coding if node.casts else None
        masks = [self._mask(node, mask)] if (mask := node.optional("key_mask")) else []
        makers = [producer(graph, name, "linear") for name in map(node.operand, ("query", "key"))]
        # The engine's fast attention takes columns, and only this one form of them.
        in_columns = bool(writes and masks) and self.width(node.name) // heads % _SPARSE_HEAD_STEP == 0
        in_columns = in_columns and all(layer and is_sparse(graph, layer) for layer in makers)
        query, key, value = (
            self.tensor(name, _Form(in_columns, coding, heads))
            for name, coding in zip(operands, (None, None, coded), strict=True)
        )
        by_head, keys_last = ((2, 0, 3, 1), (2, 0, 1, 3)) if in_columns else ((0, 2, 1, 3), (0, 2, 3, 1))
        scores = self.emit(
            node,
            "Matmul",
            [query, key, *masks],
            src0_perm=by_head,
            src1_perm=keys_last,
            output_scale=attrs["scale"],
            format_any=False,
            append_op="binary_add" if masks else None,
        )
        unit = coded and Coding("u8", 0, 1)
        weights = self.emit(
            node, "Softmax", [scores, *(self.bounds(node, unit) if unit else ())], output_dtype=unit and "u8"
        )
        ranges = [name for coding in (unit, coded, writes) for name in self.bounds(node, coding)] if coded else []
        return _Form(in_columns, writes), self.emit(
            node,
            "Matmul",
            [weights, value, *ranges],
            src1_perm=by_head,
            dst_perm=(1, 3, 0, 2) if in_columns else by_head,
            output_dtype=writes and writes.dtype,
            reshape=(self.width(node.name), -1) if in_columns else (-1, self.width(node.name)),
        )

    def _mask(self, node: Node, mask: str) -> str:
        made = producer(self.graph, mask, "convert")
        if made is None or made.input not in self.graph.inputs:
            raise cannot_hold(TARGET, node, "its mask is not the attention_mask input")
        key = made.input, node.attrs["heads"]
        if key not in self.masks:
            self.masks[key] = self.document.operator(
                "padding_sequence", "PaddingSequence", [f"{key[0]}:0"], dst_shape=(-1, key[1], 0, -1), dims=1
            )
        return self.masks[key]

    def _lookup(self, node: Node) -> str:
        ids = self.emit(node, "Reshape", [f"{node.operand('ids')}:0"], dst_shape=-1)
        table = self.parameter(node, "weight", plain_weight(self.graph.stored, node))
        return self.emit(node, "Gather", [ids, table], axis=0, batch_dims=0)

    def _sum(self, node: Node) -> str:
        graph, width = self.graph, self.width(node.name)
        fixed = [name for name in node.operands if not graph.ancestors([name]) & graph.inputs.keys()]
        varying = [self.tensor(name) for name in node.operands if name not in fixed]
        if not fixed and len(set(varying)) == 2 and len({graph.types[name] for name in node.operands}) == 1:
            return self.emit(node, "BinaryAdd", varying)
        most = graph.limits["tokens"].most
        if most is None:
            raise cannot_hold(TARGET, node, "its positions have no known limit")
        if len(fixed) != 1 or graph.types[node.name].rank != 3:
            raise cannot_hold(TARGET, node, "its addition is neither of two sequences nor of a table of positions")
        table, shorter = (
            np.broadcast_to(
                evaluate(graph, fixed, {}, dict.fromkeys(graph.limits, 1) | {"tokens": n})[0], (1, n, width)
            )[0]
            for n in (most, most // 2 or 1)
        )
        if not np.array_equal(table[: len(shorter)], shorter):
            raise cannot_hold(TARGET, node, "what it adds to a position depends on the length")
        owner = graph.producers.get(fixed[0], node)
        positions = self.emit(
            owner, "Reshape", [self.parameter(owner, "weight", table), self.sizes], dst_shape=(1, -1, width), dims=1
        )
        tokens = self.emit(node, "Reshape", [*varying, self.sizes], dst_shape=(-1, -1, width), dims=(0, 1))
        return self.emit(node, "Reshape", [self.emit(node, "BinaryAdd", [tokens, positions])], dst_shape=(-1, width))

    def _first_token(self, node: Node, taken: Node) -> str:
        source, width = taken.input, self.width(node.name)
        is_first = [taken.attrs[key] for key in ("axis", "start", "length")] == [1, 0, 1]
        if not is_first or self.graph.types[source].shape[::2] != self.graph.types[node.name].shape:
            raise cannot_hold(TARGET, node, "its slice is not each sequence's first token")
        tokens = self.emit(node, "Reshape", [self.tensor(source), self.sizes], dst_shape=(-1, -1, width), dims=(0, 1))
        first = self.document.constant(f"{node.name}.column", np.zeros(1, np.int32))
        picked = self.emit(node, "Gather", [first, tokens], axis=0, batch_dims=1)
        return self.emit(node, "Reshape", [picked], dst_shape=(-1, width))
