"""Groups the nodes that one product step computes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from octavo import _core
from octavo.graph.builder import Declined, Missed
from octavo.graph.casts import byte_scaling, stored_scaling
from octavo.graph.epilogues import Epilogue
from octavo.graph.ir import Cast, Graph, Node, Trait
from octavo.graph.ops.attention import QUERY_KEY_VALUE
from octavo.graph.patterns import producer
from octavo.runtime.lowering.features import FeatureFlow, Features, is_read_only_by
from octavo.runtime.lowering.head_fusion import Heads, heads_of
from octavo.runtime.lowering.packing import Packing
from octavo.runtime.lowering.pooled_products import PooledProduct, find_pooled_products
from octavo.runtime.lowering.support import has_kernel
from octavo.runtime.lowering.weight_formats import weight_format

_LARGEST_FUSED = 1e8
STATIC_CAST_APART = "A static cast is not in its layer's epilogue"


@dataclass(frozen=True)
class Gate:
    """A gated activation, `activation(gate) * up`, whose halves are runs of one product's columns."""

    activation: Node
    result: Node
    gate: Features
    up: Features

    @property
    def between(self) -> frozenset[str]:
        return self.gate.nodes | self.up.nodes | {self.activation.name}


@dataclass(frozen=True)
class Product:
    """One GEMM: one layer with its epilogue, or layers side by side on one input, for attention or for a gate."""

    layers: tuple[Node, ...]
    epilogue: Epilogue
    nodes: tuple[Node, ...]  # it runs in the turn of the last, when all operands exist and no reader has run
    cast: Cast | None = None  # if it has one, the step writes only the codes that the next layers read
    heads: tuple[Heads, ...] = ()
    gate: Gate | None = None
    pooled: PooledProduct | None = None


def find_products(graph: Graph, packing: Packing) -> list[Product]:
    flow, taken = FeatureFlow(graph, packing), set[str]()
    order = {node.name: at for at, node in enumerate(graph.nodes)}

    def accepts(last: Node, follower: Node) -> bool:
        return follower.name not in taken and (follower.name in packing) == (last.name in packing)

    def side_by_side(names: Iterable[str]) -> Product:
        nodes = tuple(graph.producers[name] for name in sorted(set(names), key=order.__getitem__))
        layers = tuple(node for node in nodes if node.op == "linear")
        return Product(layers, Epilogue(graph, layers[0], accepts), nodes)

    products = [
        Product((pooled.layer,), Epilogue(graph, pooled.layer, accepts), pooled.nodes, pooled=pooled)
        for pooled in find_pooled_products(graph)
    ]
    for node in graph.nodes:
        if gate := _as_gate(graph, packing, flow, node):
            products.append(replace(side_by_side([*gate.between, node.name]), gate=gate))
        elif node.op == "attention" and has_kernel(graph, node):
            groups: dict[object, list[Heads]] = {}
            for heads in heads_of(graph, flow, node).values():
                if isinstance(heads, Heads):
                    groups.setdefault(tuple(_shared(graph, packing, heads.features.layer).values()), []).append(heads)
            for group in groups.values():
                names = (name for heads in group for name in heads.features.nodes)
                products.append(replace(side_by_side(names), heads=tuple(group)))
    taken.update(node.name for product in products for node in product.nodes)
    for layer in graph.nodes_of("linear"):
        if layer.name in flow and layer.name not in taken:
            epilogue = Epilogue(graph, layer, accepts)
            epilogue.take_activation(_core.Activation.__members__)
            epilogue.take_residual()
            cast = _next_static_cast(graph, packing, epilogue) or None
            products.append(Product((layer,), epilogue, tuple(epilogue.chain), cast))
            taken.update(node.name for node in epilogue.chain)
    return sorted(products, key=lambda product: order[product.layers[0].name])


def _as_gate(graph: Graph, packing: Packing, flow: FeatureFlow, node: Node) -> Gate | Declined | None:
    if node.kind != "mul" or node.casts:
        return None
    for activated, up in (node.operands, node.operands[::-1]):
        activation = producer(graph, activated, *_core.Activation.__members__)
        if not activation or activation.casts or activation.input not in flow or up not in flow:
            continue
        gate = Gate(activation, node, flow[activation.input], flow[up])
        halves = gate.gate, gate.up
        are_runs = all(half.first_column is not None and not half.norm and half.terms.ndim == 2 for half in halves)
        if not are_runs or graph.types[activated] != graph.types[up] or gate.gate.layer.input != gate.up.layer.input:
            return None
        if len({name in packing for name in (*gate.between, node.name)}) > 1:
            return Declined("their layers have different padding")
        if not is_read_only_by(graph, gate.between, node, {activated, up}):
            return Declined("their layers have other readers")
        why = _difference(graph, packing, [half.layer for half in halves])
        return gate if why is None else Declined(why)
    return None


def _shared(graph: Graph, packing: Packing, layer: Node) -> dict[str, object]:
    """What layers must have in common to be one product."""
    return {
        "inputs": layer.input,
        "input casts": layer.casts.get("input"),
        "weight formats": weight_format(graph, layer),
        "padding": layer.name in packing,
    }


def _difference(graph: Graph, packing: Packing, layers: Sequence[Node]) -> str | None:
    shared = [_shared(graph, packing, layer) for layer in layers]
    differing = (what for each in shared for what in each if each[what] != shared[0][what])
    return next((f"their layers have different {what}" for what in differing), None)


def _next_static_cast(graph: Graph, packing: Packing, epilogue: Epilogue) -> Cast | Declined | None:
    """The one static cast through which a layer's result is read, if its epilogue can apply that."""
    last = epilogue.last
    casts = {
        user.casts.get("input") if user.op == "linear" and (user.name in packing) == (last.name in packing) else None
        for user in graph.users[last.name]
    }
    cast = next((cast for cast in casts if cast and byte_scaling(cast, graph.stored)), None)
    if cast is None:
        return None
    if len(casts) > 1 or last.name in graph.results:
        return Declined("the layer's result is also read in another form")
    if epilogue.residual:
        return Declined("the epilogue adds a residual")
    declined = cannot_write_codes(graph, epilogue, [cast.offset, cast.multiplier])
    return cast if declined is None else declined


def cannot_write_codes(graph: Graph, epilogue: Epilogue, constants: Sequence[str | None] = ()) -> Declined | None:
    """Why an epilogue may not quantize, if so. It cannot mark codes as NaN, so nothing in it may overflow or be NaN."""
    layer = epilogue.layer
    scale = byte_scaling(layer.casts["input"], graph.stored) if "input" in layer.casts else None
    if scale is None:
        return Declined("the layer's own input has no static scale")
    weight_scaling = stored_scaling(layer.casts["weight"], graph.stored, graph.stored[layer.weight])
    numbers = [graph.constants[name] for name in (layer.bias, *constants) if name]
    numbers += [np.asarray(scale[0]), np.asarray(weight_scaling and weight_scaling.scale)]
    is_exp = epilogue.activation and epilogue.activation.kind == "exp"
    is_bounded = not is_exp and all(np.abs(array).max() < _LARGEST_FUSED for array in numbers)
    return None if is_bounded else Declined("the layer's result could overflow")


def missed_products(graph: Graph, packing: Packing, products: Sequence[Product]) -> Iterator[Missed]:
    """The static casts, and the layers of attention and of gates, that these products leave apart."""
    flow = FeatureFlow(graph, packing)
    for product in products:
        if isinstance(cast := _next_static_cast(graph, packing, product.epilogue), Declined):
            yield Missed(product.layers[0], STATIC_CAST_APART, cast.why)
    for node in graph.nodes:
        if isinstance(gate := _as_gate(graph, packing, flow, node), Declined):
            yield Missed(node, "A gate's two layers are not one product", gate.why)
        elif node.op == "attention" and has_kernel(graph, node) and (why := _why_apart(graph, packing, flow, node)):
            yield Missed(node, "Q, K and V are not one product", why)


def _why_apart(graph: Graph, packing: Packing, flow: FeatureFlow, attention: Node) -> str | None:
    layers, found = [], heads_of(graph, flow, attention)
    keys = graph.types[attention.operand("key")].shape[1]
    for operand in QUERY_KEY_VALUE:
        value, heads = attention.operand(operand), found.get(operand)
        if graph.types[value].shape[1] != keys:
            continue  # these queries are another sequence, or were narrowed
        if isinstance(heads, Declined):
            return heads.why
        if heads is None:
            while view := producer(graph, value, Trait.VIEW):
                value = view.input
            return f"the {operand} is changed after its layer" if value in graph.producers else None
        layers.append(heads.features.layer)
    return _difference(graph, packing, layers)
