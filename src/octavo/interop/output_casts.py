"""Gives static layers the 8-bit output that other runtimes' integer kernels must have."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from octavo.formats import FLOAT16, UINT8_STATIC, Integer, Scaled
from octavo.graph.builder import Builder
from octavo.graph.casts import OUTPUT, byte_scaling, slot_at, stored_scaling
from octavo.graph.epilogues import Epilogue
from octavo.graph.ir import Cast, Graph, Node, Trait
from octavo.graph.uncasting import stored_values
from octavo.interop.shared_fits import change_nodes, static_cast, with_casts
from octavo.interop.target import Fitted, cannot_hold


def is_integer_layer(node: Node) -> bool:
    return node.has(Trait.GEMM) and "input" in node.casts and isinstance(node.casts["input"].format.grid, Integer)


def bounded(graph: Graph, layer: Node) -> Epilogue:
    """The layer, and the ReLU or the two halves of a hardtanh after it, which become bounds on its output."""

    def accepts(last: Node, bound: Node) -> bool:
        cast = last.casts.get(OUTPUT)  # rounding to float16 keeps the order of values, so it can wait
        return bound.input == last.name and (cast is None or cast.format == FLOAT16)

    epilogue = Epilogue(graph, layer, accepts)
    epilogue.take_bounds(finite=False)
    return epilogue


def with_output_casts(graph: Graph, target: str, trait: Trait) -> Fitted | None:
    """Casts the output of each static layer that has this trait to 8 bits."""
    epilogues = [
        bounded(graph, node)
        for node in graph.nodes
        if node.has(trait) and is_integer_layer(node) and node.casts["input"].scale
    ]
    needing = {one.last.name: one for one in epilogues if not _has_static_output(graph, one.last)}

    def change(builder: Builder, node: Node) -> Node | None:
        if node.name not in needing:
            return None
        chain, (floor, ceiling) = needing[node.name].chain, needing[node.name].bounds
        readers = {
            user.casts.get(slot or "") for user in graph.users[node.name] for slot in _slots_reading(user, node.name)
        }
        shared = readers.pop() if len(readers) == 1 and node.name not in graph.results else None
        if shared and shared.is_pointwise and byte_scaling(shared, graph.stored):
            return with_casts(node, output=shared)
        if chain[0].name not in graph.ranges:
            raise cannot_hold(target, chain[0], "the file has no range for its output", '"int8-static" or "int8"')
        lowest, highest = graph.ranges[chain[0].name]
        lowest, highest = max(lowest, floor), min(highest, ceiling)
        if (
            len(chain) == 1
            and (peaks := graph.peaks.get(node.name))
            and max(-lowest, highest) > 2 * min(peaks.values())
        ):
            return _with_even_channels(builder, node, {int(key): peak for key, peak in peaks.items()}, lowest, highest)
        return with_casts(node, output=static_cast(builder, node.name, UINT8_STATIC, lowest, highest))

    return change_nodes(graph, change, "layer", "The output gets an 8-bit cast from its stored range, in {}")


def _slots_reading(node: Node, value: str) -> list[str | None]:
    return [slot_at(node, index) for index, name in enumerate(node.inputs) if name == value]


def _has_static_output(graph: Graph, node: Node) -> bool:
    return OUTPUT in node.casts and byte_scaling(node.casts[OUTPUT], graph.stored) is not None


def _with_even_channels(builder: Builder, layer: Node, peaks: dict[int, float], lowest: float, highest: float) -> Node:
    """Scales outlying output channels down before the cast, and back up after it."""
    name, cast, absmax = layer.weight, layer.casts["weight"], min(peaks.values())
    scaling, gains = (
        stored_scaling(cast, builder.stored, builder.codes[name]),
        np.ones(builder.codes[name].shape[0], np.float32),
    )
    assert scaling is not None
    gains[list(peaks)] = np.array(list(peaks.values())) / absmax
    bias = layer.bias and builder.constant(stored_values(builder.stored, layer, "bias") / gains, f"{name}:bias")
    scale = builder.constant(scaling.scale.reshape(-1, 1) / gains[:, None], f"{name}:scale")
    even = with_casts(
        replace(layer.with_operands(bias=bias), name=builder.fresh_name(f"{layer.name}.even")),
        weight=Cast(Scaled(cast.format.grid, "channel"), scale),
        bias=None,
        output=static_cast(builder, layer.name, UINT8_STATIC, max(lowest, -absmax), min(highest, absmax)),
    )
    operands = builder.add(even), builder.constant(gains, f"{name}:gains")
    return Node(layer.name, "elementwise", operands, {"function": "mul"}, {}, layer.origin)
