"""Each case is a graph that lowering optimizes, and a near miss for which it must give one reason."""

import numpy as np
import pytest
from graphs import attention, codes, int8_linear, static_cast
from rewriting import BATCH, TOKENS, conv, graph_of, linear, numbers, rounded

from octavo.formats import Format
from octavo.graph.ir import Cast
from octavo.runtime import Engine
from octavo.runtime.lowering.emulation import emulated_casts, missed_casts


def rotated(b, x, miss):
    q, k, v = (linear(b, x, seed=seed) for seed in "qkv")
    return attention(b, b.apply("mul", q, numbers(b, 4)) if miss else q, k, v, 2)


def from_other_inputs(b, x, miss):
    return attention(b, linear(b, x, seed="q"), linear(b, x, seed="k"), linear(b, b.apply("exp", x) if miss else x), 2)


def gated(b, x, miss):
    up = linear(b, x, seed="up")
    y = b.apply("mul", b.apply("silu", linear(b, x, seed="gate")), up)
    return (y, up) if miss else y


def activated(b, x, miss):
    y = linear(b, x)
    return (b.apply("gelu", y), y) if miss else b.apply("gelu", y)


def with_residual(b, x, miss):
    return b.apply("add", linear(b, x), b.reduce("sum", x, 1) if miss else x)


def with_shortcut(b, x, miss):
    first = conv(b, b.reshape(x, (BATCH, TOKENS, 1, 4)))
    return b.apply("add", b.apply("exp", b.apply("neg", first)) if miss else conv(b, first), first)


def static_pair(b, x, miss):
    weight, scale = codes("w", 4, 4), np.full(4, 0.01, np.float32)
    y = int8_linear(b, x, weight, scale, cast=None if miss else static_cast(b, 0.05, 128))
    return int8_linear(b, y, weight, scale, cast=static_cast(b, 0.1, 128))


def first_token(b, x, miss):
    y = linear(b, attention(b, x, x, x, 2))
    return (b.slice(y, 1, 0, 1), y) if miss else b.slice(y, 1, 0, 1)


def last_token(b, x, miss):
    return b.slice(linear(b, attention(b, x, x, x, 2)), 1, TOKENS - 1 if miss else 0, 1)


def summed(b, x, miss):
    return b.emit("cumsum", x, axis=0 if miss else 1)


def computed_weight(b, x, miss):
    return b.emit("linear", x, b.apply("exp", numbers(b, 4, 4)) if miss else numbers(b, 4, 4), None)


def odd_format(b, x, miss):
    return rounded(b, x, Cast(Format.parse("mxfp4" if miss else "float16")))


CASES = {
    rotated: ("Q, K and V are not one product", "the query is not a run of its layer's columns"),
    gated: ("A gate's two layers are not one product", "their layers have other readers"),
    from_other_inputs: ("Q, K and V are not one product", "their layers have different inputs"),
    activated: ("An activation is not in its layer's epilogue", "the layer's result has other readers"),
    with_residual: ("An addition is not in its layer's epilogue", "its other operand is broadcast"),
    with_shortcut: ("An addition is not in its layer's epilogue", "the layer's result has other readers"),
    static_pair: ("A static cast is not in its layer's epilogue", "the layer's own input has no static scale"),
    first_token: ("Tokens that a slice drops are computed", "an output or another node reads the other tokens"),
    last_token: ("Tokens that a slice drops are computed", "a start that depends on the length"),
    summed: ("A batch runs whole", "cumsum 'value.cumsum' may let its rows affect each other"),
    computed_weight: ("A step runs in NumPy", "the weight or the bias of this linear is computed at run time"),
    odd_format: ("A step runs in NumPy", "no kernel rounds to mxfp4"),
}


@pytest.mark.parametrize("build", CASES, ids=lambda build: build.__name__)
def test_only_the_near_miss_has_a_reason(build):
    hit, miss = (
        list(
            Engine(graph_of(lambda b, x, miss=miss: build(b, x, miss), x=(BATCH, TOKENS, 4)), 1).plan().lowered.missed()
        )
        for miss in (False, True)
    )
    what, why = CASES[build]
    assert not hit and [missed.what for missed in miss] == [what] and why in miss[0].why


def test_an_emulated_cast_names_its_slot_and_its_format():
    def build(b, x):
        return b.emit("linear", x, numbers(b, 4, 4), None, casts={"input": Cast(Format.parse("mxfp4"))})

    graph = graph_of(build, x=(BATCH, 4))
    (missed,) = missed_casts(graph, emulated_casts(graph))
    assert missed.why == "no kernel runs linear with its input in mxfp4_e2m1"
