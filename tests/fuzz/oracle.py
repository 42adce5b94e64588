"""What a right result is, for a graph that nobody has seen before."""

import numpy as np
from checks import assert_same_bits

from octavo.graph import sizes
from octavo.graph.interpreter import run_node
from octavo.runtime import Engine
from octavo.runtime.cpu import usable_isas

# Past this, rounding in a long sum or a softmax may rightly show.
TAME = 300


def is_tame(*arrays):
    return all((np.abs(array) < TAME).all() for array in arrays if getattr(array, "dtype", None) == np.float32)


def assert_same_results(ours, theirs):
    """Which NaN an operation gives is the CPU's choice."""
    for name, expected in theirs.items():
        assert_same_bits(
            *(
                np.where(own != own, own.dtype.type("nan" if own.dtype.kind == "f" else 0), own)
                for own in (ours[name], expected)
            )
        )


def assert_near(found, expected, share, what, *operands):
    assert found.shape == expected.shape, what
    if expected.dtype != np.float32:
        assert (found == expected).all(), what
    elif is_tame(expected, *operands):
        reach = max(
            np.abs(own).max(initial=1) for own in (expected, *operands) if getattr(own, "dtype", None) == np.float32
        )
        assert (np.abs(found - expected) <= share * reach).all(), f"{what} is off by {np.abs(found - expected).max()}"


def check_every_instruction_set(chance, graph, inputs):
    expected = Engine(graph, 1, "portable").plan().run(inputs)
    for isa in usable_isas()[:-1]:
        engine = Engine(graph, chance.randint(1, 3), isa, sparse=chance.choice((None, True)))
        assert_same_results(engine.plan().run(inputs), expected)


def check_each_step(graph, inputs):
    """Each node against its NumPy meaning on the same operands, and then the fused plan against those steps."""
    engine, graph = Engine(graph, 2), graph.extract(graph.outputs)
    fused = engine.plan().run(inputs)
    found = engine.plan({node.name: node.name for node in graph.nodes}).run(inputs) if graph.nodes else {}
    values = {**graph.stored, **inputs, **found}
    symbols = {
        sizes.symbol_name(size): length
        for name, spec in graph.inputs.items()
        for size, length in zip(spec.type.shape, inputs[name].shape, strict=True)
    }
    for node in graph.nodes:
        operands = [name and values[name] for name in node.inputs]
        stored = [values[name] for cast in node.casts.values() for name in cast.constants]
        # A value on the edge between two codes may fall either way.
        share = 0.26 if "output" in node.casts else 0.1 if node.casts else 1e-3
        if is_tame(*stored):
            assert_near(found[node.name], run_node(node, operands, graph.stored, symbols), share, node, *operands)
    assert_same_results(fused, {name: values[value] for name, value in graph.outputs.items()})
