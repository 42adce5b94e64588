"""A decoding step as a graph that other runtimes can hold: one sequence, whose KV cache is inputs and outputs."""

from __future__ import annotations

import math
from dataclasses import replace

from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Graph, Input, Limits, Node, Type
from octavo.graph.stepping import LOGITS, PICKS, ROWS, SOURCE_ROWS, Step, with_sizes

PAST, PRESENT = "past_", "present_"  # start the names of an input and of the output to give it in the next call

_TOKENS, _PAST_TOKENS, _SOURCE_TOKENS = map(sizes.symbol, ("tokens", "past_tokens", "source_tokens"))
_SIZES: dict[str, sizes.Size] = {str(ROWS): _TOKENS, str(SOURCE_ROWS): _SOURCE_TOKENS, str(PICKS): 1}


def with_cache_as_values(step: Step) -> Graph:
    """The step as a graph for one sequence.

    It takes new tokens and the past ones' keys and values. It gives the last one's logits, and all of those.
    """
    graph, builder = step.graph, Builder.beside(step.graph)
    builder.inputs, builder.limits = {}, {str(_TOKENS): Limits(), str(_PAST_TOKENS): Limits(0)}
    for name in filter(None, (step.ids, step.source)):
        builder.input(name, Input(replace(graph.types[name], shape=sizes.substitute(graph.types[name].shape, _SIZES))))
    if step.source:
        builder.limits[str(_SOURCE_TOKENS)] = Limits()
    builder.add(Node(step.positions, "reshape", (builder.range(_TOKENS, _PAST_TOKENS),), {"shape": (1, _TOKENS)}))
    builder.add(Node(step.picked, "range", (), {"start": _TOKENS - 1, "length": 1}))
    presents: dict[str, str] = {}
    layer = 0
    for node in graph.nodes:
        builder.stand_for(node.name, node.origin)
        node = with_sizes(node, _SIZES)
        if node.op == "attention" and node.attrs["causal"]:
            node, layer = _attending_to_past(builder, node, layer, presents), layer + 1
        builder.add(node, merge=False)
    logits = builder.reshape(graph.outputs[LOGITS], (1, step.vocabulary))
    return builder.successor_to(graph, outputs={LOGITS: logits, **presents}, ignored_inputs=())


def _attending_to_past(builder: Builder, node: Node, layer: int, presents: dict[str, str]) -> Node:
    def with_past(operand: str, axis: int) -> str:
        new, name = node.operand(operand), f"{operand}_{layer}"
        shape = tuple(_PAST_TOKENS if place == axis else size for place, size in enumerate(builder.shape(new)))
        past = builder.input(PAST + name, Input(Type("float32", shape)))
        presents[PRESENT + name] = builder.emit("concat", past, new, axis=axis)
        return presents[PRESENT + name]

    keys, values = with_past("key", 1), with_past("value", 1)
    queries = builder.reshape(builder.range(_TOKENS, _PAST_TOKENS), (_TOKENS, 1))
    behind = builder.apply("sub", queries, builder.range(_PAST_TOKENS + _TOKENS))
    bias = builder.apply("where", builder.apply("less", behind, 0), -math.inf, 0.0)
    if (window := node.attrs["window"]) is not None:
        bias = builder.apply("where", builder.apply("less", window, behind), -math.inf, bias)
    bias = builder.with_rank(bias, 4)
    if table := node.optional("distance_bias"):
        places = builder.apply("add", behind, sizes.evaluate(builder.shape(table)[1], {}) // 2)
        bias = builder.apply("add", bias, builder.emit("gather", table, places, axis=1))
    if node.bias:
        bias = builder.apply("add", bias, with_past("bias", 3))
    node = node.with_operands(key=keys, value=values, bias=bias, distance_bias=None)
    return replace(node, attrs={**node.attrs, "causal": False, "window": None})
