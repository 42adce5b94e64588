"""Rotary positions, head norms and gates fuse however they are spelled, with the bits of their separate steps."""

import numpy as np
import pytest
from checks import assert_close, assert_same_bits
from graphs import attention, codes, int8_linear, noise, with_inputs
from hypothesis import given
from hypothesis import strategies as st

from octavo.graph.interpreter import interpret
from octavo.runtime import Engine


def layer(b, x, columns, seed, int8):
    weight, scale = codes(seed, columns, b.shape(x)[-1]), np.full(columns, 0.01, np.float32)
    if int8:
        return int8_linear(b, x, weight, scale, noise(seed, columns))
    return b.emit("linear", x, b.constant(weight * scale[:, None]), None)


def side_by_side(b, x, widths, joined, int8):
    if not joined:
        return [layer(b, x, width, seed, int8) for seed, width in enumerate(widths)]
    wide = layer(b, x, sum(widths), "joined", int8)
    return [b.slice(wide, 2, sum(widths[:at]), width) for at, width in enumerate(widths)]


def halves(b, x, pairs):
    return b.slice(x, 3, 0, pairs), b.slice(x, 3, pairs, pairs)


def neighbours(b, x, pairs):
    return b.slice(x, 3, 0, pairs, 2), b.slice(x, 3, 1, pairs, 2)


def join(b, parts, split):
    if split is halves:
        return b.emit("concat", *parts, axis=3)
    *outer, pairs = b.shape(parts[0])
    columns = [b.reshape(part, (*outer, pairs, 1)) for part in parts]
    return b.reshape(b.emit("concat", *columns, axis=4), (*outer, 2 * pairs))


def by_feature(b, x, pairs, split, sign="neg"):
    first, second = split(b, x, pairs)
    turned = join(b, [b.apply(sign, second) if sign else second, first], split)
    return b.apply("add", b.apply("mul", "sin", turned), b.apply("mul", b.slice(x, 3, 0, 2 * pairs), "cos"))


def by_pair(b, x, pairs, split):
    first, second = split(b, x, pairs)
    parts = [
        b.apply("sub", b.apply("mul", first, "cos"), b.apply("mul", second, "sin")),
        b.apply("add", b.apply("mul", first, "sin"), b.apply("mul", second, "cos")),
    ]
    return join(b, parts, split)


def rotary_attention(rotate, split, depth, pairs, tokens, joined=False, normed=False, int8=False, table_rows=2):
    entries = pairs if rotate is by_pair else 2 * pairs
    inputs = {"x": noise("x", 2, tokens, 24)} | {
        name: noise(name, table_rows, tokens, 1, entries) for name in ("cos", "sin")
    }
    b = with_inputs(**inputs)
    *turned, value = side_by_side(b, "x", [4 * depth, 2 * depth, 2 * depth], joined, int8)

    def heads(flat):
        x = b.reshape(flat, (2, tokens, b.shape(flat)[-1] // depth, depth))
        if normed:
            x = b.emit("norm", x, *(b.constant(noise(flat + part, depth)) for part in "gs"), epsilon=1e-5, centre=False)
        parts = [rotate(b, x, pairs, split)] + [b.slice(x, 3, 2 * pairs, rest) for rest in [depth - 2 * pairs] if rest]
        return b.reshape(b.emit("concat", *parts, axis=3), b.shape(flat))

    return b.graph({"y": attention(b, *map(heads, turned), value, 4, key_heads=2, scale=0.02)}), inputs


def fused_steps(graph, inputs, isa):
    """The kinds of step, once the result has been checked against a plan that must keep every value apart."""
    engine = Engine(graph, 2, isa)
    plan, apart = engine.plan(), engine.plan({**graph.outputs, **{node.name: node.name for node in graph.nodes}})
    assert_same_bits(plan.run(inputs)["y"], apart.run(inputs)["y"])
    if not graph.has_casts:
        assert_close(plan.run(inputs)["y"], interpret(graph, inputs)["y"])
    return [step.kind for step in plan.lowered.steps if step.kind != "broadcast"]


@given(
    st.sampled_from([by_feature, by_pair]),
    st.sampled_from([halves, neighbours]),
    st.sampled_from([(2, 1), (7, 2), (32, 16), (40, 20), (80, 17)]),
    st.integers(1, 40),
    st.tuples(st.booleans(), st.booleans(), st.booleans(), st.integers(1, 2)),
)
def test_rotary_positions_are_in_the_products_epilogue(isa, rotate, split, head, tokens, options):
    *_, product, last = steps = fused_steps(*rotary_attention(rotate, split, *head, tokens, *options), isa)
    _, normed, int8, _ = options
    assert len(steps) == 2 + int8 and product.endswith(", norm" * normed + ", rotate") and "attention" in last


def test_other_arithmetic_on_pairs_is_no_rotation(isa):
    def reflected(b, x, pairs, split):
        return by_feature(b, x, pairs, split, sign=None)

    assert not any("rotate" in kind for kind in fused_steps(*rotary_attention(reflected, halves, 8, 4, 5), isa))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "sigmoid"])
@pytest.mark.parametrize(("joined", "int8", "width"), [(False, True, 150), (True, True, 64), (True, False, 7)])
def test_a_gate_is_one_product_and_one_row_step(isa, activation, joined, int8, width):
    inputs = {"x": noise("x", 2, 9, 24)}
    b = with_inputs(**inputs)
    up, gate = side_by_side(b, "x", [width, width], joined, int8)
    graph = b.graph({"y": layer(b, b.apply("mul", up, b.apply(activation, gate)), 24, "down", int8)})
    steps = fused_steps(graph, inputs, isa)
    assert len(steps) == 3 + int8 and steps[-2] == f"{activation} gate" + ", quantize" * int8
