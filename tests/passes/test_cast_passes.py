import pytest
from graphs import static_cast
from rewriting import BATCH, TOKENS, applied, conv, graph_of, kinds, linear, numbers, reason, rounded

from octavo.compiler.passes.casts import absorb_casts, lift_casts
from octavo.compiler.passes.layers import recognise_layers
from octavo.compiler.passes.through_casts import recognise_through_casts
from octavo.formats import UINT8_TOKEN, Format
from octavo.graph.ir import Cast

ROWS, HALF, BY_ROW = (BATCH, TOKENS, 4), Cast(Format.parse("float16")), Cast(UINT8_TOKEN)


@pytest.mark.parametrize(
    ("cast", "expected"), [(HALF, ["identity", "transpose"]), (BY_ROW, ["identity", "transpose", "identity"])]
)
def test_only_a_uniform_cast_rises_above_a_view_and_meets_its_repeat(cast, expected):
    graph = graph_of(lambda b, x: rounded(b, b.swap_axes(rounded(b, x, cast), 1, 2), cast), x=ROWS)
    assert kinds(applied(lift_casts, graph)) == expected


def test_a_linear_layer_takes_its_inputs_cast_and_smoothing():
    def build(b, x):
        return linear(b, rounded(b, b.apply("mul", b.apply("sub", x, numbers(b, 4)), numbers(b, 4, seed="m")), BY_ROW))

    (layer,) = applied(absorb_casts, graph_of(build, x=ROWS)).nodes
    assert layer.casts["input"].format == UINT8_TOKEN and layer.casts["input"].offset


@pytest.mark.parametrize(("cast", "slots"), [(HALF, ["input"]), (BY_ROW, [])])
def test_a_convolution_takes_only_a_pointwise_cast_through_a_transpose(cast, slots):
    graph = graph_of(lambda b, x: conv(b, b.transpose(rounded(b, x, cast), (0, 2, 3, 1))), x=(BATCH, 3, 5, 5))
    assert list(applied(absorb_casts, graph).nodes[-1].casts) == slots


@pytest.mark.parametrize(("is_output", "expected"), [(False, ["linear", "exp"]), (True, ["linear", "identity", "exp"])])
def test_a_cast_becomes_its_makers_unless_the_value_is_needed_uncast(is_output, expected):
    def build(b, x):
        y = linear(b, x)
        result = b.apply("exp", rounded(b, y, static_cast(b, 0.05, 128)))
        return (result, y) if is_output else result

    assert kinds(applied(absorb_casts, graph_of(build, x=ROWS))) == expected


def test_a_cast_inside_an_activation_hides_it_unless_it_may_be_dropped():
    fine = Cast(Format.parse("float32"))  # so that dropping it keeps the meaning
    graph = graph_of(lambda b, x: b.apply("mul", x, rounded(b, b.apply("sigmoid", x), fine)), x=ROWS)
    assert reason(recognise_layers, graph) == "An activation is spelled out, because there are casts inside it"
    assert kinds(applied(recognise_through_casts, graph)) == ["silu"]
