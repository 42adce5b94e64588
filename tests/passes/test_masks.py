import pytest
from graphs import attention
from rewriting import BATCH, TOKENS, applied, graph_of, kinds, linear, numbers, reason

from octavo.compiler.passes.masks import read_masks


def with_bias(bias):
    def build(b, x, mask):
        behind = b.apply("sub", b.reshape(b.range(TOKENS), (TOKENS, 1)), b.range(TOKENS))
        return attention(b, x, x, x, 2, bias=b.with_rank(bias(b, behind, mask), 4))

    return graph_of(build, x=(BATCH, TOKENS, 8), mask=(BATCH, TOKENS))


def hiding(b, visible):
    return b.apply("where", visible, 0.0, -1e9)


def between(least, most):
    def bias(b, behind, mask):
        return hiding(b, b.apply("and", b.apply("less_equal", least, behind), b.apply("less_equal", behind, most)))

    return bias


def read(bias):
    (node,) = applied(read_masks, with_bias(bias)).nodes_of("attention")
    assert node.bias is None
    return node


def test_a_function_of_one_boolean_is_a_key_mask():
    def bias(b, behind, mask):
        return b.apply("mul", b.apply("sub", 1, b.convert(b.reshape(mask, (BATCH, 1, 1, TOKENS)), "float32")), -1e4)

    assert read(bias).operand("key_mask") == "mask"


@pytest.mark.parametrize(("least", "most", "expected"), [(0, 99, (True, None)), (0, 2, (True, 2)), (-2, 2, (False, 2))])
def test_a_band_is_causality_and_a_window(least, most, expected):
    attrs = read(between(least, most)).attrs
    assert (attrs["causal"], attrs["window"]) == expected


def test_a_function_of_distance_is_a_table():
    assert read(lambda b, behind, mask: b.apply("mul", b.convert(behind, "float32"), -0.5)).optional("distance_bias")


@pytest.mark.parametrize(
    ("bias", "why"),
    [
        (between(-1, 3), "its window does not reach as far ahead as back"),
        (lambda b, behind, _: hiding(b, b.apply("not", b.apply("equal", behind, 1))), "a mask in it is not one of"),
        (lambda b, _, mask: b.convert(b.reshape(mask, (BATCH, 1, 1, TOKENS)), "float32"), "a term in it is neither"),
    ],
)
def test_a_bias_says_why_it_stays(bias, why):
    assert reason(read_masks, with_bias(bias)).startswith(f"Attention adds a whole bias, because {why}")


def by_head(b, x, heads, seed):
    return b.swap_axes(b.reshape(linear(b, x, heads * 4, seed=seed), (BATCH, TOKENS, heads, 4)), 1, 2)


def by_token(b, x):
    return b.reshape(b.swap_axes(x, 1, 2), (BATCH, TOKENS, b.shape(x)[1] * 4))


@pytest.mark.parametrize(
    ("change", "transposes"),
    [(lambda b, x: b.apply("mul", x, numbers(b, 4)), 0), (lambda b, x: b.emit("cumsum", x, axis=2), 2)],
)
def test_work_on_heads_moves_to_the_layout_by_token_where_it_can(change, transposes):
    def build(b, x):
        return attention(b, by_token(b, change(b, by_head(b, x, 2, "q"))), x, x, 2)

    assert kinds(applied(read_masks, graph_of(build, x=(BATCH, TOKENS, 8)))).count("transpose") == transposes


@pytest.mark.parametrize(("shape", "key_heads"), [((BATCH, TOKENS, 2, 1, 4), 2), ((BATCH, TOKENS, 1, 2, 4), 4)])
def test_heads_that_each_repeat_in_place_are_grouped(shape, key_heads):
    def build(b, x, shared):
        repeated = b.reshape(b.broadcast(b.reshape(shared, shape), (BATCH, TOKENS, 2, 2, 4)), (BATCH, TOKENS, 16))
        return attention(b, x, repeated, repeated, 4)

    graph = graph_of(build, x=(BATCH, TOKENS, 16), shared=(BATCH, TOKENS, 8))
    assert applied(read_masks, graph).nodes[-1].attrs["key_heads"] == key_heads
