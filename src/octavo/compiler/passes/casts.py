"""Absorbs the identity nodes that carry an imported model's casts into the slots of the nodes around them."""

from __future__ import annotations

from dataclasses import replace

from octavo.graph.builder import Builder, rewrite
from octavo.graph.casts import OUTPUT, slots_of
from octavo.graph.ir import Cast, Graph, Node, Trait
from octavo.graph.patterns import call, match, producer


def lift_casts(graph: Graph) -> Graph:
    """Moves a cast that is the same everywhere above the views before it, and drops one that repeats the last."""

    def lifted(builder: Builder, x: str, cast: Cast) -> str:
        maker = builder.producers.get(x)
        if maker is not None and maker.carried_cast == cast:
            return x
        if maker is None or not maker.has(Trait.REARRANGES) or not builder.types[maker.input].rank:
            return builder.cast(x, cast)
        return builder.emit_like(maker.with_operands(input=lifted(builder, maker.input, cast)))

    def rule(builder: Builder, node: Node) -> str | None:
        cast = node.carried_cast
        is_uniform = cast is not None and (cast.is_pointwise or (cast.format.whole_tensor and not cast.offset))
        return lifted(builder, node.input, cast) if cast and is_uniform else None

    return rewrite(graph, rule) if any(graph.nodes_of("identity")) else graph


def absorb_casts(graph: Graph) -> Graph:
    return _into_outputs(rewrite(graph, _into_input)) if any(graph.nodes_of("identity")) else graph


def _into_input(builder: Builder, node: Node) -> str | None:
    """Moves a cast into a layer's input slot, where the integer kernels need it."""
    if not node.has(Trait.GEMM) or "input" in node.casts:
        return None
    found = (_before_convolution if node.has(Trait.WINDOWED) else _before_linear)(builder, node.input)
    return found and builder.emit_like(
        replace(node.with_operands(input=found[0]), casts={**node.casts, "input": found[1]})
    )


def _before_linear(builder: Builder, x: str) -> tuple[str, Cast] | None:
    """A linear layer's input without its cast, and that cast. Smoothing before it becomes part of it."""
    view = producer(builder, x, "reshape")
    carrier = producer(builder, view.input if view else x, "identity")
    if carrier is None or carrier.carried_cast is None or builder.shape(x)[-1:] != builder.shape(carrier.name)[-1:]:
        return None
    cast, source = carrier.carried_cast, carrier.input
    if found := match(builder, source, call("mul", call("sub", "x", "offset"), "multiplier")):
        vectors = [builder.constants.get(found[name]) for name in ("offset", "multiplier")]
        if all(vector is not None and vector.shape == builder.shape(found["x"])[-1:] for vector in vectors):
            cast, source = replace(cast, offset=found["offset"], multiplier=found["multiplier"]), found["x"]
    return builder.reshape(source, builder.shape(x)), cast


def _before_convolution(builder: Builder, x: str) -> tuple[str, Cast] | None:
    """A convolution's input without its cast, and that cast."""
    maker = builder.producers.get(x)
    if maker and maker.carried_cast:
        return maker.input, maker.carried_cast
    found = _before_convolution(builder, maker.input) if maker and maker.has(Trait.REARRANGES) else None
    if maker is None or found is None or not found[1].is_pointwise:
        return None
    return builder.emit_like(maker.with_operands(input=found[0])), found[1]


def _into_outputs(graph: Graph) -> Graph:
    """Moves the remaining casts into their makers' output slots. Layers that round the same way keep their own."""

    def others_need_it_uncast(carrier: Node) -> bool:
        source, cast = carrier.input, carrier.casts["input"]
        return source in graph.results or any(
            user.casts.get("input") != cast or not (user.carried_cast or user.has(Trait.GEMM))
            for user in graph.users[source]
        )

    absorbed = {
        node.input: node
        for node in graph.nodes_of("identity")
        if "input" in node.casts
        and (maker := graph.producers.get(node.input))
        and OUTPUT in slots_of(maker).keys() - maker.casts.keys()
        and not others_need_it_uncast(node)
        and (len(graph.users[maker.name]) == 1 or node.casts["input"].is_pointwise)
    }

    def rule(builder: Builder, node: Node) -> str | None:
        if node.name in absorbed:
            return builder.add(
                replace(node, casts={**node.casts, OUTPUT: absorbed[node.name].casts["input"]}), merge=False
            )
        return node.input if node.name in carriers else None

    carriers = {node.name for node in absorbed.values()}
    return rewrite(graph, rule)
