"""Absorbs the identity nodes that carry an imported model's casts into the slots of the nodes around them."""

from __future__ import annotations

from dataclasses import replace

from octavo.graph.builder import Builder, rewrite
from octavo.graph.casts import OUTPUT, slots_of
from octavo.graph.ir import Cast, Graph, Node
from octavo.graph.patterns import call, match, producer


def lift_casts(graph: Graph) -> Graph:
    """Moves a cast that is the same everywhere above the views before it, and drops one that repeats the last."""

    def lifted(builder: Builder, x: str, cast: Cast) -> str:
        maker = builder.producers.get(x)
        if maker is not None and maker.op == "identity" and maker.casts.get("input") == cast:
            return x
        if maker is None or maker.op not in ("reshape", "transpose") or not builder.types[maker.operands[0]].rank:
            return builder.emit("identity", x, casts={"input": cast})
        return builder.emit(maker.op, lifted(builder, maker.operands[0], cast), **maker.attrs)

    def rule(builder: Builder, node: Node) -> str | None:
        cast = node.casts.get("input") if node.op == "identity" else None
        is_uniform = cast is not None and (cast.is_pointwise or (cast.format.whole_tensor and not cast.offset))
        return lifted(builder, node.operands[0], cast) if cast and is_uniform else None

    return rewrite(graph, rule) if any(graph.nodes_of("identity")) else graph


def absorb_casts(graph: Graph) -> Graph:
    return _into_outputs(rewrite(graph, _into_input)) if any(graph.nodes_of("identity")) else graph


def _into_input(builder: Builder, node: Node) -> str | None:
    """A linear layer's input is where the integer kernels need a cast. Smoothing before it goes with it."""
    if node.op == "conv" and "input" not in node.casts:
        return _into_convolution(builder, node)
    x = node.operands[0] if node.op == "linear" and "input" not in node.casts else ""
    view = producer(builder, x, "reshape")
    carrier = producer(builder, view.operands[0] if view else x, "identity")
    if (
        carrier is None
        or "input" not in carrier.casts
        or (view and builder.shape(x)[-1:] != builder.shape(carrier.name)[-1:])
    ):
        return None
    cast, source = carrier.casts["input"], carrier.operands[0]
    if found := match(builder, source, call("mul", call("sub", "x", "offset"), "multiplier")):
        vectors = [builder.constants.get(found[name]) for name in ("offset", "multiplier")]
        if all(vector is not None and vector.shape == builder.shape(found["x"])[-1:] for vector in vectors):
            cast, source = replace(cast, offset=found["offset"], multiplier=found["multiplier"]), found["x"]
    return builder.emit(
        "linear", builder.reshape(source, builder.shape(x)), *node.inputs[1:], casts={**node.casts, "input": cast}
    )


def _into_convolution(builder: Builder, node: Node) -> str | None:
    def uncast(value: str) -> tuple[str, Cast] | None:
        maker = producer(builder, value, "identity", "reshape", "transpose")
        if maker is None or maker.op == "identity":
            return (maker.operands[0], maker.casts["input"]) if maker and "input" in maker.casts else None
        found = uncast(maker.operands[0])
        return (builder.emit(maker.op, found[0], **maker.attrs), found[1]) if found and found[1].is_pointwise else None

    found = uncast(node.operands[0])
    return found and builder.emit(
        "conv", found[0], *node.inputs[1:], casts={**node.casts, "input": found[1]}, **node.attrs
    )


def _into_outputs(graph: Graph) -> Graph:
    """A cast that others read too becomes its maker's output cast. Layers that round the same way keep their own."""

    def others_need_it_uncast(carrier: Node) -> bool:
        source, cast = carrier.operands[0], carrier.casts["input"]
        return source in graph.results or any(
            user.casts.get("input") != cast or user.op not in ("identity", "linear", "conv")
            for user in graph.users[source]
        )

    absorbed = {
        node.operands[0]: node
        for node in graph.nodes_of("identity")
        if "input" in node.casts
        and (maker := graph.producers.get(node.operands[0]))
        and OUTPUT in slots_of(maker).keys() - maker.casts.keys()
        and not others_need_it_uncast(node)
        and (len(graph.users[maker.name]) == 1 or node.casts["input"].is_pointwise)
    }

    def rule(builder: Builder, node: Node) -> str | None:
        if node.name in absorbed:
            return builder.add(
                replace(node, casts={**node.casts, OUTPUT: absorbed[node.name].casts["input"]}), merge=False
            )
        return node.operands[0] if node.op == "identity" and node.name in carriers else None

    carriers = {node.name for node in absorbed.values()}
    return rewrite(graph, rule)
