"""Groups the nodes that one product step computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from octavo import _core
from octavo.graph.casts import byte_scaling, stored_scaling
from octavo.graph.ir import Cast, Graph, Node
from octavo.graph.ops.attention import VALUE
from octavo.runtime.lowering.packing import Packing
from octavo.runtime.lowering.support import has_kernel, weight_kernel

_LARGEST_FUSED = 1e8


@dataclass(frozen=True)
class Product:
    """Linear layers side by side on one input, or one layer with an activation and then a residual or a `cast`.

    With a cast, the step writes only the codes that the next layers read.
    """

    layers: tuple[Node, ...]
    activation: Node | None = None
    addition: Node | None = None
    residual: str | None = None
    cast: Cast | None = None

    @property
    def nodes(self) -> list[Node]:
        return [node for node in (*self.layers, self.activation, self.addition) if node is not None]

    @property
    def anchor(self) -> Node:
        """The node whose turn the step takes: all its operands exist by then, and no reader has run."""
        return self.addition or self.activation or self.layers[0]


def _next_static_cast(graph: Graph, packing: Packing, layer: Node, last: Node) -> Cast | None:
    """The one static cast through which a layer's result is read, if its epilogue can apply that."""
    users = graph.users[last.name]
    casts = {
        user.casts.get("input") if user.op == "linear" and (user.name in packing) == (layer.name in packing) else None
        for user in users
    }
    cast = casts.pop() if len(casts) == 1 and last.name not in graph.results else None
    is_static = cast is not None and byte_scaling(cast, graph.stored) is not None
    return cast if cast and is_static and may_write_codes(graph, layer, last, [cast.offset, cast.multiplier]) else None


def may_write_codes(graph: Graph, layer: Node, activation: Node | None, constants: Sequence[str | None] = ()) -> bool:
    """An epilogue cannot mark codes as NaN by itself, so nothing in it may overflow or be NaN."""
    scale = byte_scaling(layer.casts["input"], graph.stored) if "input" in layer.casts else None
    if scale is None:
        return False
    weight_scaling = stored_scaling(layer.casts["weight"], graph.stored)
    numbers = [graph.constants[name] for name in (layer.inputs[2], *constants) if name]
    numbers += [np.asarray(scale[0]), np.asarray(weight_scaling and weight_scaling.scale)]
    return not (activation and activation.kind == "exp") and all(np.abs(own).max() < _LARGEST_FUSED for own in numbers)


def find_products(graph: Graph, packing: Packing) -> list[Product]:
    taken: set[str] = set()
    products = []

    def follower(node: Node) -> Node | None:
        user = graph.sole_user(node.name)
        alike = (
            user is not None
            and graph.types[user.name] == graph.types[node.name]
            and (user.name in packing) == (node.name in packing)
        )
        return user if user is not None and alike and user.name not in taken else None

    def attention_fed_by(node: Node) -> str | None:
        user = graph.sole_user(node.name)
        feeds = (
            user is not None
            and user.op == "attention"
            and node.name in user.inputs[: VALUE + 1]
            and has_kernel(graph, user)
        )
        return user.name if user is not None and feeds else None

    def grouping(node: Node) -> object:
        return (
            node.inputs[0],
            node.casts.get("input"),
            weight_kernel(graph, node),
            node.name in packing,
            attention_fed_by(node),
        )

    layers = [node for node in graph.nodes_of("linear") if has_kernel(graph, node)]
    groups: dict[object, list[Node]] = {}
    for layer in layers:
        groups.setdefault(grouping(layer), []).append(layer)
    for layer in layers:
        if layer.name in taken:
            continue
        if attention_fed_by(layer):  # attention reads its operands out of a wider tensor in place
            product = Product(tuple(groups[grouping(layer)]))
        else:
            after = follower(layer)
            activation = after if after is not None and after.kind in _core.Activation.__members__ else None
            last, after = (activation, follower(activation)) if activation else (layer, after)
            product = Product((layer,), activation, cast=_next_static_cast(graph, packing, layer, last))
            if after is not None and after.kind == "add":
                residual = next(name for name in after.operands if name != last.name)
                if graph.types[residual] == graph.types[after.name]:
                    product = Product((layer,), activation, after, residual)
        products.append(product)
        taken.update(node.name for node in product.nodes)
    return products
