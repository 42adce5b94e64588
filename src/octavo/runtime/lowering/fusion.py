"""Groups the nodes that one product step computes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from octavo import _core
from octavo.graph.builder import Declined, Missed
from octavo.graph.casts import byte_scaling, stored_scaling
from octavo.graph.epilogues import Epilogue
from octavo.graph.ir import Cast, Graph, Node, Trait
from octavo.graph.ops.attention import QUERY_KEY_VALUE
from octavo.graph.patterns import producer
from octavo.runtime.lowering.packing import Packing
from octavo.runtime.lowering.support import has_kernel
from octavo.runtime.lowering.weight_formats import weight_format

_LARGEST_FUSED = 1e8
STATIC_CAST_APART = "A static cast is not in its layer's epilogue"


@dataclass(frozen=True)
class Product:
    """One GEMM: linear layers side by side on one input, or one layer with its epilogue."""

    layers: tuple[Node, ...]
    epilogue: Epilogue  # the step runs in the turn of its last node, when all operands exist and no reader has run
    cast: Cast | None = None  # if it has one, the step writes only the codes that the next layers read

    @property
    def nodes(self) -> list[Node]:
        return [*self.layers, *self.epilogue.chain[1:]]


def find_products(graph: Graph, packing: Packing) -> list[Product]:
    taken: set[str] = set()

    def accepts(last: Node, follower: Node) -> bool:
        return follower.name not in taken and (follower.name in packing) == (last.name in packing)

    sharing = {
        n.name: tuple(_shared(graph, packing, n).values()) for n in graph.nodes_of("linear") if has_kernel(graph, n)
    }
    groups: dict[object, list[Node]] = {}
    for name, shared in sharing.items():
        groups.setdefault(shared, []).append(graph.producers[name])
    products = []
    for layer in (graph.producers[name] for name in sharing if name not in taken):
        epilogue = Epilogue(graph, layer, accepts)
        if _attention_fed_by(graph, layer):  # attention reads its operands out of a wider tensor in place
            products.append(Product(tuple(groups[sharing[layer.name]]), epilogue))
        else:
            epilogue.take_activation(_core.Activation.__members__)
            epilogue.take_residual()
            products.append(Product((layer,), epilogue, _next_static_cast(graph, packing, epilogue) or None))
        taken.update(node.name for node in products[-1].nodes)
    return products


def _attention_fed_by(graph: Graph, layer: Node) -> str | None:
    user = graph.sole_user(layer.name)
    feeds = user and user.op == "attention" and layer.name in map(user.operand, QUERY_KEY_VALUE)
    return user.name if user and feeds and has_kernel(graph, user) else None


def _shared(graph: Graph, packing: Packing, layer: Node) -> dict[str, object]:
    """What layers must have in common to be one product."""
    return {
        "inputs": layer.input,
        "input casts": layer.casts.get("input"),
        "weight formats": weight_format(graph, layer),
        "readers": _attention_fed_by(graph, layer),
        "padding": layer.name in packing,
    }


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
    weight_scaling = stored_scaling(layer.casts["weight"], graph.stored)
    numbers = [graph.constants[name] for name in (layer.bias, *constants) if name]
    numbers += [np.asarray(scale[0]), np.asarray(weight_scaling and weight_scaling.scale)]
    is_exp = epilogue.activation and epilogue.activation.kind == "exp"
    is_bounded = not is_exp and all(np.abs(array).max() < _LARGEST_FUSED for array in numbers)
    return None if is_bounded else Declined("the layer's result could overflow")


def missed_products(graph: Graph, packing: Packing, products: Sequence[Product]) -> Iterator[Missed]:
    """The static casts and the layers of attention that these products leave apart."""
    for product in products:
        if isinstance(cast := _next_static_cast(graph, packing, product.epilogue), Declined):
            yield Missed(product.layers[0], STATIC_CAST_APART, cast.why)
    for node in graph.nodes_of("attention"):
        if has_kernel(graph, node) and (why := _why_apart(graph, packing, node)):
            yield Missed(node, "Q, K and V are not one product", why)


def _why_apart(graph: Graph, packing: Packing, attention: Node) -> str | None:
    shared, keys = [], graph.types[attention.operand("key")].shape[1]
    for operand in QUERY_KEY_VALUE:
        value = attention.operand(operand)
        if graph.types[value].shape[1] != keys:
            continue  # these queries are another sequence, or were narrowed
        if not (layer := producer(graph, value, "linear")):
            while view := producer(graph, value, Trait.VIEW):
                value = view.input
            if value not in graph.producers or producer(graph, value, "slice"):
                return None  # there are no layers, or the source has joined them
            return f"the {operand} is changed after its layer, for example by rotary positions"
        shared.append(_shared(graph, packing, layer))
    differing = (what for what in shared[0] if len({each[what] for each in shared}) > 1)
    return next((f"their layers have different {what}" for what in differing), None)
