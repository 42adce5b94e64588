import math
import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo import OctavoError
from octavo.graph import sizes

VALUES = {"batch": 3, "tokens": 11}
LEAVES = st.sampled_from([(sizes.symbol(name), value) for name, value in VALUES.items()]) | st.integers(-5, 5).map(
    lambda n: (n, n)
)


def combined(children):
    arithmetic = st.builds(
        lambda op, a, b: (op(a[0], b[0]), op(a[1], b[1])),
        st.sampled_from([operator.add, operator.sub, operator.mul]),
        children,
        children,
    )
    extremes = st.builds(
        lambda op, a, b: (sizes.apply(op.__name__, a[0], b[0]), op(a[1], b[1])),
        st.sampled_from([min, max]),
        children,
        children,
    )
    divided = st.builds(lambda a, by: (sizes.apply("floordiv", a[0], by), a[1] // by), children, st.integers(1, 4))
    factors = st.sampled_from([0.7, 1.5, -1.1])
    scaled = st.builds(lambda a, by: (sizes.scale(a[0], by), math.floor(a[1] * by)), children, factors)
    return arithmetic | extremes | divided | scaled


@given(st.recursive(LEAVES, combined, max_leaves=6))
def test_expressions_evaluate_as_integers_do_and_survive_printing(pair):
    size, expected = pair
    assert sizes.evaluate(size, VALUES) == expected
    assert sizes.parse(str(size)) == size


def test_sizes_that_are_equal_by_algebra_compare_equal():
    batch, tokens = map(sizes.symbol, VALUES)
    assert (tokens + 1) * batch - batch == batch * tokens
    assert tokens - tokens == 0
    assert sizes.apply("floordiv", 6 * tokens, 3) == tokens + tokens


@pytest.mark.parametrize("text", ["", "tokens ** 2", "__import__('os')", "1.5", "floordiv(1, 0)", "(" * 500])
def test_anything_else_is_refused(text):
    with pytest.raises(OctavoError, match="not a size"):
        sizes.parse(text)
