import pytest
from rewriting import BATCH, applied, conv, graph_of, kinds, numbers, reason

from octavo.compiler.passes.folding import fold_into_weights
from octavo.compiler.passes.layout import keep_channels_last
from octavo.compiler.passes.padding import fold_padding
from octavo.compiler.passes.simplify import simplify
from octavo.graph.ir import Origin

IMAGE = (BATCH, 5, 4, 3)


@pytest.mark.parametrize(
    ("between", "transposes"),
    [
        (lambda b, x: b.slice(b.apply("mul", x, numbers(b, 4, 1, 1)), 1, 1, 2), 0),
        (lambda b, x: b.emit("softmax", x), 2),
    ],
)
def test_transposes_between_convolutions_cancel_unless_a_node_needs_the_layout(between, transposes):
    def build(b, x):
        return conv(b, b.transpose(between(b, b.transpose(conv(b, x), (0, 3, 1, 2))), (0, 2, 3, 1)))

    after = applied(lambda graph: simplify(keep_channels_last(graph)), graph_of(build, x=IMAGE))
    assert kinds(after).count("transpose") == transposes


def padded(b, x, axis, before, after, fill=0.0):
    def margin(width):
        return b.broadcast(b.scalar(fill, "float32"), (*b.shape(x)[:axis], width, *b.shape(x)[axis + 1 :]))

    return b.emit("concat", *[margin(before)] * (before > 0), x, *[margin(after)] * (after > 0), axis=axis)


@pytest.mark.parametrize(
    ("around", "left"),
    [
        (lambda b, x: padded(b, padded(b, x, 1, 0, 1), 2, 2, 1), 0),
        (
            lambda b, x: b.transpose(
                padded(b, padded(b, b.transpose(x, (0, 3, 1, 2)), 3, 1, 0), 2, 1, 2), (0, 2, 3, 1)
            ),
            0,
        ),
        (lambda b, x: padded(b, padded(b, x, 1, 1, 1, fill=1.0), 2, 1, 1), 1),
        (lambda b, x: padded(b, b.slice(x, 3, 0, 2), 3, 1, 0), 1),
        (lambda b, x: b.emit("concat", x, x, axis=1), 1),
    ],
)
def test_zeros_around_an_image_become_the_convolution_s_padding(around, left):
    after = applied(lambda graph: simplify(fold_padding(graph)), graph_of(lambda b, x: conv(b, around(b, x)), x=IMAGE))
    assert kinds(after).count("concat") == left


def scaled_and_shifted(b, x, shape=(4,), module_class="BatchNorm2d"):
    b.stand_for("norm", Origin("norm", module_class))
    return b.apply("add", b.apply("mul", x, numbers(b, *shape, seed="gain")), numbers(b, *shape, seed="shift"))


def test_a_batch_norm_is_folded_and_a_learned_scale_is_not():
    assert kinds(applied(fold_into_weights, graph_of(lambda b, x: scaled_and_shifted(b, conv(b, x)), x=IMAGE))) == [
        "conv"
    ]
    learned = graph_of(lambda b, x: scaled_and_shifted(b, conv(b, x), module_class="LayerScale"), x=IMAGE)
    assert kinds(fold_into_weights(learned)) == ["conv", "mul", "add"]


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (lambda b, y: scaled_and_shifted(b, b.apply("relu", y)), "it does not directly follow a convolution"),
        (lambda b, y: (scaled_and_shifted(b, y), y), "the result of the layer before it has other readers"),
        (lambda b, y: scaled_and_shifted(b, y, (4, 1)), "it does not run along the channels"),
    ],
)
def test_a_batch_norm_says_why_it_is_not_folded(build, why):
    graph = graph_of(lambda b, x: build(b, conv(b, x)), x=IMAGE)
    assert reason(fold_into_weights, graph).startswith(f"A batch norm is not folded, because {why}")
