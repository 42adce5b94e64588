"""Dynamic scales that span a sequence leave its padding out, in models whose padding cannot be skipped."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from checks import assert_close, assert_same_bits, decibels, padded_tokens, run_torch
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import nn

import octavo
from octavo.compiler import passes
from octavo.compiler.passes.masks import read_masks
from octavo.compiler.pipeline import Source
from octavo.graph.ops.attention import INT8_CASTS
from octavo.interop.imported import SourceOptions
from octavo.interop.sources import import_source
from octavo.model import entry_of
from octavo.runtime import Engine, lowering

LOWEST = torch.finfo(torch.float32).min
BATCH = padded_tokens([17, 1, 40, 5])


def assert_padding_moves_no_bit(graph):
    run = Engine(graph).plan().run
    together = run(BATCH)
    for row, length in enumerate(BATCH["attention_mask"].sum(axis=1)):
        alone, with_one = (
            run({name: array[row : row + 1, :end] for name, array in BATCH.items()}) for end in (length, length + 1)
        )
        for name, real in alone.items():
            assert_same_bits(with_one[name][:, : real.shape[1]], real)
            assert_same_bits(together[name][row : row + 1, : real.shape[1]], real)


def assert_unpadded_bits_are_the_kernels(graph, monkeypatch):
    """Against the graph as it stands, which is how the first release ran it."""
    inputs = padded_tokens([17, 17])
    found = Engine(graph).plan().run(inputs)
    monkeypatch.setattr(lowering, "scale_by_real_tokens", lambda graph: graph)
    assert_same_bits(found, Engine(graph).plan().run(inputs))


def with_int8_attention(graph):
    """The graph as the first release quantized it."""
    nodes = (replace(node, casts=INT8_CASTS) if node.op == "attention" else node for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


@pytest.fixture(scope="module")
def deberta():
    settings = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16}
    source = tiny.model(family="DebertaV2", num_hidden_layers=1, conv_kernel_size=3, **settings)
    imported = import_source(source, padded_tokens([7, 5]), SourceOptions())

    def compiled(reads_bias):
        """The first releases left its mask and its positions in the bias."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(passes, "PASSES", [step for step in passes.PASSES if reads_bias or step is not read_masks])
            opened = Source.of(imported)
        return opened.quantized(octavo.Recipe("int8"), opened.samples([BATCH]), None).graph

    return compiled


def test_deberta_keeps_its_bits_under_padding(deberta):
    graph = deberta(True)
    assert [bool(node.casts) for node in graph.nodes_of("conv")] == [True]  # its input is zero at padding
    assert_padding_moves_no_bit(graph)
    assert_padding_moves_no_bit(with_int8_attention(graph))


def test_a_deberta_file_with_int8_attention_is_mended_and_keeps_its_unpadded_bits(deberta, monkeypatch):
    graph = with_int8_attention(deberta(False))
    assert_padding_moves_no_bit(graph)
    assert_unpadded_bits_are_the_kernels(graph, monkeypatch)


def test_squeezebert_keeps_its_bits_and_runs_each_int8_convolution_once(monkeypatch):
    source = tiny.model(family="SqueezeBert", num_hidden_layers=1, embedding_size=48)
    graph = octavo.compile(source, padded_tokens([7, 5])).graph
    plan = Engine(graph).plan()
    assert sum(step.kind.startswith("int8 conv") for step in plan.lowered.steps) == 6
    assert_padding_moves_no_bit(graph)
    on_the_left = {name: array[:, ::-1].copy() for name, array in BATCH.items()}  # the pooler then reads padding
    assert decibels(plan.run(on_the_left)["pooler_output"], run_torch(source, on_the_left).pooler_output) > 25
    assert_unpadded_bits_are_the_kernels(graph, monkeypatch)


class Tokens(nn.Module):
    """An embedding and then one layer, whose result at padding is an output too."""

    def __init__(self, layer):
        super().__init__()
        self.table, self.layer = nn.Embedding(90, 32), layer

    def forward(self, input_ids, attention_mask):
        return self.layer(self.table(input_ids), attention_mask)


class MaskedPairs(nn.Module):
    def __init__(self, visible, fill):
        super().__init__()
        self.visible, self.fill, self.layers = visible, fill, nn.ModuleList(nn.Linear(32, 32) for _ in range(3))

    def forward(self, x, mask):
        query, key, value = (layer(x).unflatten(-1, (2, 16)).transpose(1, 2) for layer in self.layers)
        bias = torch.where(self.visible(mask[:, None, :, None], mask[:, None, None, :]), 0, self.fill)
        return ((query @ key.transpose(2, 3) / 4 + bias).softmax(-1) @ value).transpose(1, 2).flatten(2)


class Convolved(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv1d(32, 32, width)

    def forward(self, x, mask):
        earlier = nn.functional.pad(x.transpose(1, 2), (self.conv.kernel_size[0] - 1, 0))
        return self.conv(earlier).transpose(1, 2) + mask[..., None]


LAYERS = {
    "pairs": lambda: MaskedPairs(lambda query, key: query * key > 0, -1e20),
    "pairs, mildly": lambda: MaskedPairs(lambda query, key: query * key > 0, -1e4),
    "padding sees padding": lambda: MaskedPairs(lambda query, key: query == key, LOWEST),
    "pointwise convolution": lambda: Convolved(1),
    "causal convolution": lambda: Convolved(3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_real_tokens_keep_their_bits_and_padding_still_matches_pytorch(name):
    torch.manual_seed(0)
    source = Tokens(LAYERS[name]()).eval()
    axes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    graph = octavo.compile(source, BATCH, calibration=[BATCH], dynamic_shapes=dict.fromkeys(BATCH, axes)).graph
    expected, padding = run_torch(source, BATCH).numpy(), BATCH["attention_mask"] == 0
    for variant in (graph, with_int8_attention(graph)) if name.startswith("pairs") else (graph,):
        assert_padding_moves_no_bit(variant)
        found = Engine(variant).plan().run(BATCH)["output"]
        assert min(decibels(found[part], expected[part]) for part in (padding, np.logical_not(padding))) > 28


def test_predict_does_not_pad_a_model_that_reads_padding_before_its_first_layer():
    sizes = {"embedding_size": 16, "intra_bottleneck_size": 24, "num_feedforward_networks": 1}
    source = tiny.model(family="MobileBert", num_hidden_layers=1, **sizes)
    with torch.no_grad():
        source.embeddings.word_embeddings.weight[0] = 1  # the padding's, which a trained model need not have at zero
    model = octavo.compile(source, tokenizer=tiny.tokenizer(), recipe="float")
    for text, found in zip(tiny.TEXTS[:4], model.predict(tiny.TEXTS[:4]), strict=True):
        assert_same_bits(found, model.predict([text])[0])
        assert_close(found, run_torch(source, tiny.tokenizer()([text])).last_hidden_state[0].mean(0))


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.encoder, self.pool = tiny.model(num_hidden_layers=1), pool

    def forward(self, input_ids, attention_mask):
        return self.pool(self.encoder(input_ids, attention_mask).last_hidden_state, attention_mask[..., None])


@pytest.mark.parametrize(
    ("pool", "depends_on_length"),
    [
        (lambda x, mask: (x * mask).sum(1) / mask.sum(1), False),
        (lambda x, mask: x.masked_fill(mask == 0, -np.inf).amax(1), False),
        (lambda x, mask: (x * mask).amax(1), True),
        (lambda x, mask: x.masked_fill(mask == 0, 1).sum(1), True),
        (lambda x, mask: (x * mask).mean(1), True),
    ],
)
def test_pooling_lets_lengths_share_a_batch_only_if_it_passes_over_padding(pool, depends_on_length):
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=64)}
    model = octavo.compile(Pooled(pool).eval(), BATCH, dynamic_shapes=dict.fromkeys(BATCH, axes), recipe="float")
    assert Engine(model.graph).plan().lowered.packing.depends_on_length == depends_on_length


@pytest.mark.parametrize("mode", ["mean", "max", "weightedmean", "lasttoken", "cls"])
def test_an_embedder_s_texts_of_any_lengths_are_one_batch(folders, tmp_path, mode):
    folder = tiny.sentence_model(folders.folder("base"), tmp_path, Pooling(48, mode))
    model = octavo.compile(folder, recipe="float")
    assert not entry_of(model).predictor.plan.lowered.packing.depends_on_length
    assert_same_bits(np.array(model.predict(tiny.TEXTS)), np.array([model.predict([text])[0] for text in tiny.TEXTS]))
