import math

import pytest
from rewriting import BATCH, TOKENS, applied, graph_of, kinds, numbers, reason

from octavo.compiler.passes.attention import recognise_attention
from octavo.compiler.passes.layers import recognise_layers

ROWS, HEADS = (BATCH, TOKENS, 6), (BATCH, 3, TOKENS, 4)


def gelu(b, x):
    return b.apply("mul", b.apply("mul", x, 0.5), b.apply("add", b.apply("erf", b.apply("div", x, math.sqrt(2))), 1))


def test_an_activation_is_recognised_by_its_values():
    assert kinds(applied(recognise_layers, graph_of(gelu, x=ROWS))) == ["gelu"]
    silu = graph_of(lambda b, x: b.apply("div", x, b.apply("add", b.apply("exp", b.apply("neg", x)), 1)), x=ROWS)
    assert kinds(applied(recognise_layers, silu)) == ["silu"]


def test_an_approximation_says_how_far_off_it_is():
    quick = graph_of(lambda b, x: b.apply("mul", x, b.apply("sigmoid", b.apply("mul", x, 1.702))), x=ROWS)
    assert reason(recognise_layers, quick) == "An activation is spelled out, because it differs from gelu by up to 0.02"


def norm(b, x, count=6, epsilon_inside=True):
    x = b.apply("sub", x, b.apply("div", b.reduce("sum", x, 2), 6))
    variance = b.apply("div", b.reduce("sum", b.apply("mul", x, x), 2), count)
    if epsilon_inside:
        return b.apply("div", x, b.apply("sqrt", b.apply("add", variance, 1e-5)))
    return b.apply("div", x, b.apply("add", b.apply("sqrt", variance), 1e-5))


def test_a_norm_takes_one_gain_and_then_one_shift():
    def build(b, x):
        shifted = b.apply("add", b.apply("mul", norm(b, x), numbers(b, 6)), numbers(b, 6, seed="shift"))
        return b.apply("mul", shifted, numbers(b, 6, seed="late"))

    after = applied(recognise_layers, graph_of(build, x=ROWS))
    assert kinds(after) == ["norm", "mul"] and after.nodes[0].attrs["centre"]


@pytest.mark.parametrize(
    ("change", "why"),
    [({"count": 5}, "its variance is not the mean square"), ({"epsilon_inside": False}, "its epsilon is added after")],
)
def test_a_norm_says_why_it_is_spelled_out(change, why):
    graph = graph_of(lambda b, x: norm(b, x, **change), x=ROWS)
    assert reason(recognise_layers, graph).startswith(f"A norm is spelled out, because {why}")


def attend(b, q, k, v, scores=lambda b, x: x, probabilities=lambda b, x: x):
    product = b.apply("div", b.emit("matmul", q, b.swap_axes(k, -1, -2)), 2)
    return b.emit("matmul", probabilities(b, b.emit("softmax", scores(b, product))), v)


def test_attention_takes_its_scale_its_bias_and_its_fill():
    def build(b, q, k, v, bias, mask):
        def scores(b, x):
            return b.apply("where", mask, b.apply("mul", b.apply("add", bias, x), 3), -1e9)

        return attend(b, b.apply("mul", q, 0.5), k, v, scores)

    graph = graph_of(build, q=HEADS, k=HEADS, v=HEADS, bias=(TOKENS, TOKENS), mask=(BATCH, 1, 1, TOKENS))
    (node,) = applied(recognise_attention, graph).nodes_of("attention")
    assert node.attrs["scale"] == 0.75 and node.bias


@pytest.mark.parametrize("factor", [3, -3])
def test_a_tanh_between_scales_is_a_soft_cap(factor):
    def build(b, q, k, v, bias):
        return attend(b, q, k, v, lambda b, x: b.apply("add", b.apply("mul", factor, b.apply("tanh", x)), bias))

    graph = graph_of(build, q=HEADS, k=HEADS, v=HEADS, bias=(TOKENS, TOKENS))
    (node,) = applied(recognise_attention, graph).nodes_of("attention")
    assert (node.attrs["soft_cap"], node.attrs["scale"]) == (3, factor / 2)


def test_a_factor_on_the_queries_joins_the_scale_from_either_side():
    def scale(factored):
        graph = graph_of(lambda b, q, k, v: attend(b, factored(b, q), k, v), q=HEADS, k=HEADS, v=HEADS)
        return next(iter(applied(recognise_attention, graph).nodes_of("attention"))).attrs["scale"]

    plain = scale(lambda b, q: q)
    assert scale(lambda b, q: b.apply("mul", q, 4)) == scale(lambda b, q: b.apply("mul", 4, q)) == 4 * plain


def test_heads_that_were_merged_into_the_batch_are_parted():
    def build(b, *operands):
        return attend(b, *(b.reshape(x, (BATCH * 3, TOKENS, 4)) for x in operands))

    (node,) = applied(recognise_attention, graph_of(build, q=HEADS, k=HEADS, v=HEADS)).nodes_of("attention")
    assert node.attrs["heads"] == 3


@pytest.mark.parametrize(
    ("change", "keys", "why"),
    [
        ({"scores": lambda b, x: b.apply("mul", b.apply("erf", x), 30)}, HEADS, "its scores go through erf"),
        (
            {"scores": lambda b, x: b.apply("tanh", b.apply("add", x, 1))},
            HEADS,
            "its scores go through tanh after a bias",
        ),
        ({"probabilities": lambda b, x: b.apply("mul", x, 0.9)}, HEADS, "its probabilities go through mul"),
        ({}, (BATCH, 1, TOKENS, 4), "its queries, keys and values are not all"),
    ],
)
def test_attention_says_why_it_is_spelled_out(change, keys, why):
    graph = graph_of(lambda b, *operands: attend(b, *operands, **change), q=HEADS, k=keys, v=keys)
    assert reason(recognise_attention, graph).startswith(f"Attention is spelled out, because {why}")
