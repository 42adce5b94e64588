"""Groups the nodes that one product step computes."""

from __future__ import annotations

from dataclasses import dataclass

from octavo import _core
from octavo.graph.ir import Graph, Node
from octavo.graph.ops.attention import VALUE
from octavo.runtime.lowering.packing import Packing
from octavo.runtime.lowering.support import has_kernel


@dataclass(frozen=True)
class Product:
    """Linear layers side by side on one input, or one layer with an activation and a residual after it."""

    layers: tuple[Node, ...]
    activation: Node | None = None
    addition: Node | None = None
    residual: str | None = None

    @property
    def nodes(self) -> list[Node]:
        return [node for node in (*self.layers, self.activation, self.addition) if node is not None]

    @property
    def weights(self) -> tuple[str, ...]:
        return tuple(layer.operands[1] for layer in self.layers)

    @property
    def anchor(self) -> Node:
        """The node whose turn the step takes: all its operands exist by then, and no reader has run."""
        return self.addition or self.activation or self.layers[0]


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
        return node.inputs[0], node.casts.get("input"), node.name in packing, attention_fed_by(node)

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
            product = Product((layer,), activation)
            if after is not None and after.kind == "add":
                residual = next(name for name in after.operands if name != last.name)
                if graph.types[residual] == graph.types[after.name]:
                    product = Product((layer,), activation, after, residual)
        products.append(product)
        taken.update(node.name for node in product.nodes)
    return products
