"""Builds a graph of a few nodes, and checks what a pass does to it against the NumPy interpreter."""

import numpy as np
from graphs import noise

from octavo.compiler.passes.declines import missed_rewrites
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.interpreter import interpret
from octavo.graph.ir import Input, Limits, Type
from octavo.graph.verify import verify

BATCH, TOKENS = sizes.symbol("batch"), sizes.symbol("tokens")
_SIZES = {"batch": 2, "tokens": 7}


def graph_of(build, **shapes):
    """The graph of `build(builder, *inputs)`, which gives one output or a tuple. The input `mask` is boolean."""
    b = Builder()
    b.limits = {name: Limits(most=16) for name in sorted(sizes.symbols_in(tuple(shapes.values())))}
    kinds = {name: Type("bool" if name == "mask" else "float32", shape) for name, shape in shapes.items()}
    results = build(b, *(b.input(name, Input(kind)) for name, kind in kinds.items()))
    return b.graph({f"y{i}": value for i, value in enumerate(results if isinstance(results, tuple) else [results])})


def kinds(graph):
    return [node.kind for node in graph.nodes]


def applied(step, graph):
    """The graph after a pass, which must have kept its meaning."""
    after, inputs = step(graph), {}
    verify(after)
    for name, spec in graph.inputs.items():
        values = noise(name, *(sizes.evaluate(size, _SIZES) for size in spec.type.shape))
        inputs[name] = values > -0.5 if spec.type.dtype == "bool" else values
    expected, found = interpret(graph, inputs), interpret(after, inputs)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5, strict=True)
    return after


def reason(step, graph):
    """Why a pass leaves a near miss as it is."""
    after = applied(step, graph)
    (missed,) = missed_rewrites(after)
    return f"{missed.what}, because {missed.why}"


def numbers(b, *shape, seed="numbers"):
    return b.constant(noise(seed, *shape))


def linear(b, x, outputs=4, bias=False, seed="weight"):
    weight = numbers(b, outputs, b.shape(x)[-1], seed=seed)
    return b.emit("linear", x, weight, numbers(b, outputs) if bias else None)


def conv(b, x, outputs=4):
    window = {"kernel": (1, 1), "stride": (1, 1), "dilation": (1, 1), "before": (0, 0), "after": (0, 0)}
    return b.emit("conv", x, numbers(b, outputs, b.shape(x)[-1]), None, **window)


def rounded(b, x, cast):
    return b.emit("identity", x, casts={"input": cast})
