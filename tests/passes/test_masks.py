from functools import partial, reduce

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


def pairs(join, fill):
    def bias(b, _, mask):
        sides = (b.convert(b.reshape(mask, shape), "int64") for shape in ((BATCH, 1, TOKENS, 1), (BATCH, 1, 1, TOKENS)))
        return b.apply("where", b.convert(b.apply(join, *sides), "bool"), 0.0, fill)

    return bias


def causal_pairs(b, behind, mask):
    causal = b.apply("where", b.apply("less_equal", 0, behind), 0.0, -1e38)
    return b.apply("add", pairs("mul", -1e38)(b, behind, mask), causal)


@pytest.mark.parametrize("join", ["mul", "minimum"])
def test_a_mask_of_queries_and_keys_alike_is_a_key_mask(join):
    node = read(pairs(join, -3e38))
    assert node.operand("key_mask") == "mask" and node.attrs["masks_queries"]


@pytest.mark.parametrize(
    "bias",
    [
        pairs("mul", -1e4),  # which leaves a masked query its own scores
        pairs("maximum", -3e38),
        causal_pairs,
    ],
)
def test_other_masks_of_pairs_stay(bias):
    assert "a mask in it is not one of" in reason(read_masks, with_bias(bias))


@pytest.mark.parametrize("fill", [-1e9, -3e38])
def test_a_mask_that_hides_whole_queries_is_never_split(fill):
    def bias(b, behind, mask):
        sides = (b.reshape(mask, shape) for shape in ((BATCH, 1, TOKENS, 1), (BATCH, 1, 1, TOKENS)))
        causal = b.apply("where", b.apply("less_equal", 0, behind), 0.0, -1e38)
        return b.apply("add", b.apply("where", b.apply("and", *sides), 0.0, fill), causal)

    (node,) = read_masks(with_bias(bias)).nodes_of("attention")
    assert node.bias and not node.optional("key_mask")


def with_positions(sides, bucket=lambda b, behind: behind):
    """Attention whose bias gathers from `(tokens, is transposed)` times a table, for each of the sides."""

    def build(b, query, key):
        places = b.reshape(b.range(TOKENS), (TOKENS, 1))
        index = b.apply("minimum", b.apply("maximum", bucket(b, b.apply("sub", places, b.range(TOKENS))), -3), 2)
        terms = []
        for name, is_turned in sides:
            heads = b.swap_axes(b.reshape({"query": query, "key": key}[name], (BATCH, TOKENS, 2, 4)), 1, 2)
            table = b.broadcast(numbers(b, 2, 4, 6, seed=name), (BATCH, 2, 4, 6))
            term = b.emit("gather", b.emit("matmul", heads, table), places, index, axis=2)
            terms.append(b.swap_axes(term, 2, 3) if is_turned else term)
        return attention(b, query, key, key, 2, bias=b.apply("div", reduce(partial(b.apply, "add"), terms), 3))

    return graph_of(build, query=(BATCH, TOKENS, 8), key=(BATCH, TOKENS, 8))


@pytest.mark.parametrize("sides", [[("query", False)], [("key", True)], [("key", True), ("query", False)]])
def test_products_that_are_gathered_by_distance_are_position_tables(sides):
    (node,) = applied(read_masks, with_positions(sides)).nodes
    tables = {"query": node.optional("position_keys"), "key": node.optional("position_queries")}
    assert {name for name, table in tables.items() if table} == {name for name, _ in sides}


@pytest.mark.parametrize(
    "graph",
    [
        with_positions([("key", False)]),
        with_positions([("query", True)]),
        with_positions([("query", False)] * 2),
        with_positions([("query", False)], lambda b, behind: b.apply("add", behind, b.range(TOKENS))),
    ],
)
def test_other_gathers_stay(graph):
    assert "a term in it is neither" in reason(read_masks, graph)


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
