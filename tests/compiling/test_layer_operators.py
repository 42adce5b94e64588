"""PyTorch's standard layers and functions with their options. Each group is compiled once and run on many shapes."""

import functools

import pytest
import torch
import torch.nn.functional as F
from checks import assert_close, decibels, kinds, plan_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import octavo
from octavo.compiler.pipeline import Source, quantize_and_check
from octavo.interop.imported import SourceOptions
from octavo.interop.sources import import_source
from octavo.quantization.recipe import as_recipe

pytestmark = pytest.mark.filterwarnings("ignore")
AUTO, WIDTH, ROWS = torch.export.Dim.AUTO, 40, 40


class Group(nn.Module):
    """Gives a list of results, from the inputs and the layers. Their weights are not the neutral initial ones."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        generator = torch.Generator().manual_seed(0)
        for name, tensor in self.state_dict().items():
            if tensor.is_floating_point():
                tensor.normal_(0, tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.3, generator=generator)
                tensor += 1.5 * (name.endswith("var") or (name.endswith("weight") and tensor.ndim == 1))
        self.eval()

    def forward(self, x, other):
        return self.function(x, other, *self.layers)


def each(*layers):
    return Group(lambda x, _, *layers: [layer(x) for layer in layers], *layers)


def weight(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def images(batch, height, width):
    return 3 * torch.randn(batch, 8, height, width), torch.randn(batch, 8, height, width)


def sequences(batch, length, _):
    """With a mask that is true at padding."""
    return torch.randn(batch, length, WIDTH), torch.arange(length) >= torch.randint(1, length + 1, (batch, 1))


def ids(batch, length, _):
    return torch.randint(ROWS, (batch, length)).clamp(min=8), torch.rand(batch, length)


def runs(bags, length, _):
    offsets = torch.randint(3 * length + 1, (bags + 1,)).sort().values
    offsets[0], offsets[-1] = 0, 3 * length
    return torch.randint(ROWS, (3 * length,)).clamp(min=8), offsets


def division(x, y):
    whole = (4 * x).long()
    return [
        *(x // y, x // 0.1, (10 * x).round() // 0.1, torch.div(x, y, rounding_mode="trunc"), whole // -3, whole // 1.5),
        *(x % y, x % -0.7, (1e8 * x) % 0.3, 2 % y, x.fmod(y), whole % -3, whole.fmod(3), x.trunc()),
        *(x.abs().log1p(), (x / 1e6).log1p(), (x / 1e6).expm1(), x.abs().log2(), y.exp2(), (1 / whole).isinf()),
        *(x.clamp(y, y + 1), (x > 0) ^ (y > 0), (x > 0) * (y > 0), x.lerp(y, 0.3), x / x.shape[2] ** 0.5),
    ]


def movement(x, y):
    assigned, ties = x.clone(), x.round()
    assigned[:, 1:6:2], assigned[:, -1] = y[:, :3], 5
    return [
        *(*x.chunk(3, 1), x.narrow(1, -3, 2), x[:, :1].squeeze(1), x.flatten(1), x.movedim(1, -1), assigned),
        *(x.flip(1, 3), x.roll((3, -1), (1, 2)), x.roll(5), x.unfold(1, 3, 2)),
        *(x.repeat_interleave(2, 2), x.repeat_interleave(3), F.pixel_shuffle(x, 2)),
        x[:, :3].repeat_interleave(torch.tensor([2, 0, 3]), 1, output_size=5),
        F.pixel_unshuffle(x.repeat(1, 1, 2, 2), 2),
        *(*x.sort(2), *ties.sort(dim=1, descending=True, stable=True), ties.long().argsort(stable=True)),
        *(*x.topk(3, 1), *x.topk(2, largest=False), *x.min(2)),
        *(x.var(1), x.std((2, 3), correction=0), *torch.var_mean(x, 2, keepdim=True), x.var(False)),
        *(y[:, :7].prod(1), x.logsumexp(1), x.norm(3, 1), x.norm(torch.inf, 2)),
    ]


def padding(x, _):
    amounts = [(x[..., 0], (2, 1)), (x, (1, 2, 0, 2)), (x[:, None], (1, 0, 1, 1, 3, 2)), (x, (-1, 1, 2, -1))]
    return [F.pad(*pair, mode) for pair in amounts for mode in ("constant", "reflect", "replicate", "circular")]


def resizing(x, _):
    inputs = {"linear": x[..., 0], "bilinear": x, "bicubic": x, "trilinear": x[:, None]}
    targets = [{"size": 7}, {"size": 1}, {"scale_factor": 1.5}, {"scale_factor": 2}]
    return [
        *(F.interpolate(x, mode=mode, **target) for mode in ("nearest", "nearest-exact") for target in targets),
        *(
            F.interpolate(own, mode=mode, align_corners=corners, **target)
            for mode, own in inputs.items()
            for corners, target in zip((False, True, False, True), targets, strict=True)
        ),
    ]


def assignment(x, y):
    places, rows = (y.abs() * 5).long() % 8, torch.tensor([5, 0, 5, 2])
    masked, by_row, listed, apart, filled = (x.clone() for _ in range(5))
    masked[masked < 0], by_row[y[..., 0] > 0], listed[:, [0, -2]] = 0, 7, y[:, :2]
    apart[:, rows, :, torch.tensor([-1, 0, 1, 2])] = y[:, 0, :, 0]
    filled[:, torch.arange(8) % 3 == 0] = y[:, :3]
    return [
        *(masked, by_row, listed, apart, filled, x.masked_scatter(y > 0, y), x.index_fill(1, rows - 3, 2)),
        *(x.index_put((places[:, 0, 0, :1] * 0, places[:, 0, 0]), y[0, 0], True), x.index_put((y > 0,), y.max(), True)),
        *(x.scatter(1, places, y), x.scatter(1, places[:, :2, 1:], 1.5), x.scatter_add(1, places, y)),
        *(places.scatter_add(1, places, places), x.index_add(1, rows, y[:, :4], alpha=2)),
        *(x.scatter_reduce(1, places, y, name, include_self=len(name) == 4) for name in ("sum", "prod", "amax")),
        *(x.scatter_reduce(1, places, y, name, include_self=False) for name in ("mean", "amin")),
        *(x.index_copy(1, rows[1:], y[:, :3]), (x > 0).scatter(1, places, y > 0)),
    ]


def grid_sampling(x, y):
    grid, options = y[:, :2].movedim(1, -1), {"padding_mode": "reflection", "align_corners": True}
    return [
        *(F.grid_sample(x, grid, mode, align_corners=False) for mode in ("bilinear", "nearest", "bicubic")),
        *(F.grid_sample(x, grid, "bilinear", "border", True), F.grid_sample(x, grid, "bicubic", "reflection", False)),
        F.grid_sample(x[:, None], y[:, None, :3].movedim(2, -1), **options),
    ]


def searching(x, y):
    square, bounds = y[:, :3, 0, :1] * y[:, None, 3:6, 0, 0] / 9 + 2 * torch.eye(3).flip(0), torch.linspace(-2, 2, 6)
    pooled, places = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    return [
        *(torch.linalg.inv(square), torch.linalg.det(square), torch.bucketize(x, bounds), *x.median(2), *x.cummax(1)),
        *(pooled, places, F.adaptive_max_pool2d(x, 2, return_indices=True)[1], y.cumprod(3)),
    ]


def uneven_resizing(x, _):
    targets = [{"size": (3, 11)}, {"scale_factor": (0.7, 2.1)}]
    options = [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "area"},
        {"mode": "bicubic", "align_corners": True},
    ]
    options += [{"mode": mode, "antialias": smooth} for mode in ("bilinear", "bicubic") for smooth in (False, True)]
    barely = [F.interpolate(x, scale_factor=1.1, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear")]
    return [*barely, *(F.interpolate(x, **target, **chosen) for target in targets for chosen in options)]


STACK, MATRIX = weight(2, 20, 40), weight(40, WIDTH)


def products(x, _, bilinear):
    heads = x.unflatten(2, (2, 20))
    return [
        *(torch.einsum("btf,of->bto", x, MATRIX), torch.einsum("of,...f", MATRIX, x), MATRIX @ x.mT),
        *(torch.einsum("bthd,hde->bthe", heads, STACK), heads.transpose(1, 2) @ STACK, x @ MATRIX.T[None]),
        *(torch.einsum("btf,of,bsf->bso", x, MATRIX, x), torch.einsum("btii->bi", heads[..., :2])),
        *(torch.einsum("bt,bs->bts", x[..., 0], x[..., 1]), torch.tensordot(x, MATRIX.T, 1), bilinear(x, x[..., :8])),
    ]


def real(padded, x):
    """Octavo leaves the padded positions of a masked sequence undefined."""
    return x.masked_fill(padded[..., None], 0)


def attention(x, padded, plain, extended, tokens_first):
    length, turned = x.shape[1], x.transpose(0, 1)
    ahead = torch.ones(length, length, dtype=torch.bool).triu(1)
    by_head = (x[..., :1] * x[..., :1].mT).tanh().repeat_interleave(4, 0)
    mixed, shares = plain(x, x, x, padded, attn_mask=ahead)
    return [
        *(real(padded, mixed), shares, *plain(x[:, :1], x, x, average_attn_weights=False)),
        plain(x, x, x, attn_mask=by_head)[0],
        plain(x[0], x[0], x[0], None, False, ahead, is_causal=True)[0],
        *extended(x, x[..., :24], x[..., 8:28], padded),
        tokens_first(turned, turned, turned, padded)[0],
    ]


def multihead(**options):
    return nn.MultiheadAttention(WIDTH, 4, **{"batch_first": True, **options})


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 48, **options), 1, enable_nested_tensor=False)


def encoders(x, padded, after, before):
    ahead = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
    return [real(padded, after(x, src_key_padding_mask=padded)), before(x.transpose(0, 1), ahead)]


def bags(**options):
    return [nn.EmbeddingBag(ROWS, WIDTH, mode=mode, **options) for mode in ("sum", "mean", "max")]


def lookups(x, weights, *layers):
    from_end = (
        F.embedding_bag(x, layers[0].weight, padding_idx=8 - ROWS),
        F.embedding_bag(x.clamp(min=35), MATRIX, padding_idx=-1),
    )
    return [*from_end, layers[0](x, per_sample_weights=weights), *(layer(x) for layer in layers)]


def bags_by_offsets(x, offsets, *layers):
    weighted = layers[0](x, offsets, per_sample_weights=x / 7)
    return [weighted, *(layer(x, offsets) for layer in layers)]


# Each group's module, what makes its inputs, and how many of its sizes vary.
GROUPS = {
    "activations": lambda: (
        each(
            *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.2), nn.PReLU(), nn.PReLU(8), nn.ELU(0.7), nn.SELU(), nn.CELU(2)),
            *(nn.GELU(), nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(), nn.Hardtanh(-2, 0.5), nn.Sigmoid()),
            *(nn.Tanh(), nn.Softmax(1), nn.Softplus(2, 5), nn.LogSigmoid(), nn.GLU(1), nn.Softsign(), nn.Identity()),
            *(nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout()),
        ),
        images,
        3,
    ),
    "norms": lambda: (
        each(
            *(nn.BatchNorm2d(8), nn.BatchNorm2d(8, affine=False), nn.BatchNorm2d(8, track_running_stats=False)),
            *(nn.GroupNorm(2, 8), nn.GroupNorm(8, 8, affine=False), nn.InstanceNorm2d(8)),
            *(nn.InstanceNorm2d(8, affine=True), nn.InstanceNorm2d(8, track_running_stats=True)),
            nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(8), nn.InstanceNorm1d(8), nn.GroupNorm(1, 8)),
        ),
        images,
        3,
    ),
    "division": lambda: (Group(division), images, 3),
    "movement": lambda: (Group(movement), images, 3),
    "padding": lambda: (Group(padding), images, 3),
    "resizing": lambda: (Group(resizing), images, 3),
    "uneven resizing": lambda: (Group(uneven_resizing), images, 3),
    "assignment": lambda: (Group(assignment), images, 3),
    "searching": lambda: (Group(searching), images, 3),
    "grid sampling": lambda: (Group(grid_sampling), images, 3),
    "products": lambda: (Group(products, nn.Bilinear(WIDTH, 8, 6)), sequences, 2),
    "attention": lambda: (
        Group(
            attention,
            multihead(),
            multihead(kdim=24, vdim=20, bias=False, add_bias_kv=True, add_zero_attn=True),
            multihead(batch_first=False),
        ),
        sequences,
        2,
    ),
    "encoders": lambda: (
        Group(encoders, encoder(batch_first=True), encoder(norm_first=True, activation="gelu")),
        sequences,
        2,
    ),
    "lookups": lambda: (
        Group(
            lookups,
            *(*bags(), *bags(padding_idx=8), nn.EmbeddingBag(ROWS, WIDTH, max_norm=0.9)),
            *(nn.Embedding(ROWS, WIDTH, padding_idx=8), nn.Embedding(ROWS, WIDTH, max_norm=4, norm_type=1)),
        ),
        ids,
        2,
    ),
    "offsets": lambda: (Group(bags_by_offsets, *bags(), *bags(padding_idx=8, include_last_offset=True)), runs, 2),
}
WITH_WEIGHTS = ("products", "attention", "encoders", "lookups", "offsets")
TRACED = (3, 5, 6)


@functools.cache
def compiled(group):
    """The module, what makes its inputs, and its float and int8 models, which share one capture."""
    module, make, varying = GROUPS[group]()
    example = make(*TRACED)
    axes = {images: (0, 2, 3)[:varying], runs: (0,)}.get(make, (0, 1))
    options = SourceOptions(dynamic_shapes=(dict.fromkeys(axes, AUTO),) * 2)
    source = Source.of(import_source(module, example, options))
    models = [
        quantize_and_check(source, as_recipe(recipe), source.samples(None), 1).model for recipe in ("float", "int8")
    ]
    return module, lambda sizes: make(*sizes[:varying], *TRACED[varying:]), *models


@pytest.fixture(scope="module", params=GROUPS)
def group(request):
    return compiled(request.param)


@settings(max_examples=8)
@given(sizes=st.tuples(st.integers(1, 5), st.integers(3, 19), st.integers(3, 19)))
def test_operators_match_pytorch_in_float_and_stay_close_in_int8(group, sizes):
    module, make, in_float, in_int8 = group
    torch.manual_seed(sum(sizes))
    inputs = make(sizes)
    found = [model.run(inputs).values() for model in (in_float, in_int8)]
    with torch.no_grad():
        expected = module(*(x.clone() for x in inputs))
    for index, (exact, rounded, theirs) in enumerate(zip(*found, expected, strict=True)):
        assert exact.dtype == theirs.numpy().dtype, index
        assert_close(exact, theirs, 2e-5)
        assert (rounded == exact).all() or decibels(rounded, theirs) >= 28, index
    assert all(step.native for model in (in_float, in_int8) for step in plan_of(model).steps)


@pytest.mark.parametrize("name", WITH_WEIGHTS)
def test_weights_are_quantized(name):
    graph = compiled(name)[-1].graph
    assert graph.codes and all(
        node.operands[1] in graph.codes for node in graph.nodes if node.op in ("linear", "embedding")
    )
    assert not any(name in graph.constants for node in graph.nodes_of("matmul") for name in node.operands)


def test_a_transformer_encoders_masks_become_attentions_fields():
    model = compiled("encoders")[2]
    padded, causal = model.graph.nodes_of("attention")
    assert padded.inputs[3] and causal.attrs["causal"] and not padded.inputs[4] and not causal.inputs[4]
    assert padded.origin.module == "layers.0.layers.0.self_attn" and "stand_ins" not in padded.origin.source_line
    assert "softmax" not in kinds(model) and padded.name in plan_of(model).packing


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_is_captured_for_any_length(layer):
    # The addition in place makes the importer trace the program a second time.
    module = Group(lambda x, _, own: own(x)[0].add_(1), layer(WIDTH, 6, batch_first=True, bidirectional=True))
    axes = dict.fromkeys((0, 1), AUTO)
    model, inputs = (
        octavo.compile(module, sequences(*TRACED), recipe="float", dynamic_shapes=(axes, axes)),
        sequences(2, 9, 0),
    )
    assert_close(model.run(inputs)["output"], module(*inputs))


def test_compiling_leaves_a_table_with_max_norm_as_it_was_and_refuses_one_that_is_read_whole():
    table, example = nn.Embedding(ROWS, WIDTH, max_norm=1), ids(2, 3, 0)
    tied = Group(lambda x, _, table: F.linear(table(x), table.weight), table)
    before = table.weight.clone()
    octavo.compile(table, example[:1])
    assert torch.equal(table.weight, before)
    with pytest.raises(octavo.OctavoError, match=r"changes 'layers\.0\.weight'"):
        octavo.compile(tied, example)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, _: x.index_put(((x > 0).byte(),), x.max(), True), "mask of bytes"),
        (lambda x, _: x.mT.as_strided((2,), (1,)), "laid out otherwise"),
        (lambda x, _: x.prod(0), "prod.*axis that varies"),
        (
            lambda x, _: torch.embedding_bag(MATRIX, x.flatten().long() * 0, torch.tensor([0]))[1],
            "result number 2 is used",
        ),
    ],
)
def test_what_is_missing_is_named(function, cause):
    with pytest.raises(octavo.OctavoError, match=cause):
        octavo.compile(Group(function), images(*TRACED))
