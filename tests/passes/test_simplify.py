import functools
import importlib

import pytest
from rewriting import BATCH, TOKENS, applied, graph_of, kinds, linear, numbers, reason

from octavo.compiler.passes import products
from octavo.compiler.passes.simplify import drop_inner_dropout, simplify
from octavo.graph.builder import rewrite

rewrites = importlib.import_module("octavo.compiler.passes.simplify")  # the package has a function of that name


def turned_twice(b, x, order):
    flat = b.reshape(b.transpose(x, (0, 2, 1)), (BATCH, 2, 2, TOKENS))
    return b.transpose(flat, order)


def in_order(b, x, start):
    return b.emit("gather", x, b.range(4 - start, start), axis=2)


def by_flat_index(b, x, width):
    rows, columns = b.reshape(b.range(BATCH * TOKENS), (BATCH * TOKENS, 1)), b.reshape(b.range(4), (1, 4))
    places = b.apply("add", b.apply("mul", rows, b.range(1, width)), columns)
    flat = b.reshape(b.reshape(x, (BATCH * TOKENS, 4)), (BATCH * TOKENS * 4,))
    return b.emit("gather", flat, places, axis=0)


def part_of_turned(b, x, length):
    return b.reshape(b.slice(b.transpose(x, (2, 0, 1)), 0, 1, length), (BATCH * length, TOKENS))


# For each rewrite: a graph of x [batch, tokens, 4] with one knob, a setting at which it fires and the nodes that it
# then leaves, and a setting at which it must not.
CASES = {
    rewrites._fold_constants: (
        lambda b, x, n: b.apply("add", numbers(b, n, 1), numbers(b, 1, n)),
        (8, []),
        100,
    ),
    rewrites._merge_views: (
        lambda b, x, second: second(b, b.transpose(x, (1, 0, 2))),
        (lambda b, x: b.transpose(x, (0, 2, 1)), ["transpose"]),
        lambda b, x: b.reshape(x, (TOKENS * BATCH, 4)),
    ),
    rewrites._cancel_transposes: (turned_twice, ((0, 3, 1, 2), ["reshape"]), (0, 3, 2, 1)),
    rewrites._drop_identities: (lambda b, x, n: b.apply("sub", b.apply("mul", n, x), n - 1), (1.0, []), 2.0),
    rewrites._sink_broadcasts: (
        lambda b, x, then: then(b, b.broadcast(x, (3, BATCH, TOKENS, 4))),
        (lambda b, x: b.apply("exp", x), ["exp", "broadcast"]),
        lambda b, x: b.reduce("sum", x, 0),
    ),
    rewrites._decide_position_tests: (
        lambda b, x, least: b.apply("less_equal", least, b.range(TOKENS)),
        (0, ["broadcast"]),
        1,
    ),
    rewrites._unflatten_gathers: (by_flat_index, (4, ["range", "reshape", "range", "reshape", "reshape", "gather"]), 3),
    rewrites._drop_identity_gathers: (in_order, (0, []), 1),
    rewrites._select_before_transposing: (part_of_turned, (1, ["slice", "reshape"]), 2),
    products.as_linear: (
        lambda b, x, constant: b.emit("matmul", x, numbers(b, 4, 3) if constant else b.swap_axes(x, 1, 2)),
        (True, ["transpose", "linear"]),
        False,
    ),
    products.absorb_bias: (lambda b, x, n: b.apply("add", linear(b, x), numbers(b, n)), (4, ["linear"]), 1),
    products._keep_rows_unflattened: (
        lambda b, x, width: linear(b, b.reshape(x, (BATCH * TOKENS * (4 // width), width))),
        (4, ["linear", "reshape"]),
        2,
    ),
}


def of_x(build):
    return graph_of(build, x=(BATCH, TOKENS, 4))


@pytest.mark.parametrize("attempt", rewrites._REWRITES, ids=lambda attempt: attempt.__name__)
def test_each_rewrite_fires_and_leaves_a_near_miss_alone(attempt):
    build, (hit, expected), miss = CASES[attempt]
    graph = of_x(lambda b, x: build(b, x, hit))
    assert kinds(applied(lambda graph: rewrite(graph, attempt), graph)) == expected != kinds(graph)
    graph = of_x(lambda b, x: build(b, x, miss))
    assert rewrite(graph, attempt).nodes == graph.nodes


def test_simplify_repeats_until_nothing_changes():
    def build(b, x):
        product = b.emit("matmul", b.reshape(x, (BATCH * TOKENS, 4)), b.swap_axes(numbers(b, 3, 4), 0, 1))
        return b.reshape(b.apply("add", product, numbers(b, 3)), (BATCH, TOKENS, 3))

    assert kinds(applied(simplify, of_x(build))) == ["linear"]


def test_dropout_goes_unless_it_gives_an_output():
    graph = of_x(lambda b, x: b.emit("dropout", b.apply("exp", b.emit("dropout", x, p=0.1)), p=0.1))
    assert kinds(applied(drop_inner_dropout, graph)) == ["exp", "dropout"]


@pytest.mark.parametrize(
    ("has_bias", "shape", "why"),
    [
        (False, (1,), "it is not one value for each of the layer's outputs"),
        (True, (4,), "the layer has a bias already"),
    ],
)
def test_a_constant_says_why_it_is_no_bias(has_bias, shape, why):
    graph = of_x(lambda b, x: b.apply("add", linear(b, x, bias=has_bias), numbers(b, *shape)))
    assert reason(simplify, graph) == f"An added constant is not a layer's bias, because {why}"


def test_a_small_stack_of_weights_becomes_layers_and_a_tall_one_says_why_not():
    def build(count, b, x):
        return b.emit("matmul", x, numbers(b, count, 4, 3))

    assert kinds(applied(simplify, graph_of(functools.partial(build, 2), x=(2, 5, 4)))).count("linear") == 2
    assert "more than 32" in reason(simplify, graph_of(functools.partial(build, 33), x=(33, 5, 4)))
