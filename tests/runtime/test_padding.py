"""Padding is skipped exactly where the graph proves that it is ignored."""

import math

import numpy as np
import pytest
import torch
from checks import assert_close, assert_same_bits, kinds, plan_of, run_torch
from torch import nn

import octavo
from octavo.quantization.observe import Observer
from octavo.quantization.stages import Sample
from octavo.quantization.statistics import Needs
from octavo.runtime import Engine

LOWEST = torch.finfo(torch.float32).min
MASKINGS = {
    "additive": lambda scores, mask: scores + (1.0 - mask[:, None, None, :].float()) * -1e4,
    "lowest": lambda scores, mask: scores + (1.0 - mask[:, None, None, :].float()) * LOWEST,
    "infinite": lambda scores, mask: scores + torch.where(mask.bool(), 0.0, -math.inf)[:, None, None, :],
    "boolean": lambda scores, mask: scores.masked_fill(mask[:, None, None, :] == 0, -math.inf),
    "expanded": lambda scores, mask: scores.masked_fill(~mask.bool()[:, None, None, :].expand_as(scores), LOWEST),
}
ENDINGS = {
    "tokens": lambda x, mask: x,
    "first": lambda x, mask: x[:, 0],
    "last": lambda x, mask: x[:, -1],
    "masked mean": lambda x, mask: (x * mask.unsqueeze(-1)).sum(1) / mask.sum(1, keepdim=True),
    "masked max": lambda x, mask: x.masked_fill(mask[..., None] == 0, -1e9).max(1).values,
    "plain mean": lambda x, mask: x.mean(1),
    "padding only": lambda x, mask: (x * (1 - mask).unsqueeze(-1)).sum(1),
    "shifted": lambda x, mask: x.cumsum(1),
}


class Block(nn.Module):
    def __init__(self, masking="boolean", ending="tokens"):
        super().__init__()
        torch.manual_seed(0)
        self.masking, self.ending = MASKINGS[masking], ENDINGS[ending]
        self.qkv, self.out, self.norm = nn.Linear(16, 48), nn.Linear(16, 16), nn.LayerNorm(16)

    def attend(self, x, source, mask):
        query, key, value = (
            self.qkv(y).chunk(3, -1)[i].unflatten(-1, (2, 8)).transpose(1, 2) for i, y in enumerate((x, source, source))
        )
        weights = self.masking(query @ key.transpose(-1, -2) / math.sqrt(8), mask).softmax(-1)
        return self.norm(x + self.out((weights @ value).transpose(1, 2).flatten(2)))

    def forward(self, x, mask):
        return self.ending(self.attend(x, x, mask), mask)


def ragged(length=9):
    """Right padding, left padding and holes."""
    mask = np.ones((4, length), np.int64)
    mask[1, 5:] = mask[2, :3] = mask[3, 1::2] = 0
    return {"x": np.random.default_rng(0).standard_normal((4, length, 16), np.float32), "mask": mask}


def compiled(module, **options):
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    return octavo.compile(module, ragged(7), dynamic_shapes={"x": axes, "mask": axes}, **{"recipe": "float", **options})


@pytest.mark.parametrize("masking", MASKINGS)
def test_every_spelling_of_a_mask_is_understood(masking):
    module, inputs = Block(masking), ragged()
    model, real = compiled(module), inputs["mask"] == 1
    assert plan_of(model).packing.skips_padding and "softmax" not in kinds(model)
    found = model.run(inputs)["output"]
    assert_close(found[real], run_torch(module, inputs)[real])
    assert not found[~real].any()


@pytest.mark.parametrize("ending", [name for name in ENDINGS if name != "tokens"])
def test_what_reads_padding_runs_padded_and_what_does_not_is_packed(ending):
    module = Block(ending=ending)
    model, reads_padding = compiled(module), ending in ("plain mean", "padding only", "shifted")
    assert_close(model.run(ragged())["output"], run_torch(module, ragged()))
    assert plan_of(model).packing.skips_padding != reads_padding
    assert any("reads padded positions" in reason for reason in plan_of(model).packing.reasons) == reads_padding


def test_another_sequence_of_the_same_length_keeps_all_its_tokens():
    class Cross(Block):
        def forward(self, x, source, mask):
            return self.attend(x, self.attend(source, source, mask), mask)

    module, inputs = Cross(), ragged() | {"source": ragged()["x"][::-1].copy()}
    assert_close(octavo.compile(module, inputs, recipe="float").run(inputs)["output"], run_torch(module, inputs))


def test_queries_from_another_part_of_the_same_input_keep_all_their_tokens():
    class Halves(Block):
        def forward(self, x, mask):
            return self.attend(x[:, :9], x[:, 9:], mask)

    module, inputs = Halves(), {"x": ragged(18)["x"], "mask": ragged()["mask"]}
    assert_close(octavo.compile(module, inputs, recipe="float").run(inputs)["output"], run_torch(module, inputs))


def test_a_row_with_no_tokens_is_finite():
    inputs = ragged()
    inputs["mask"][0] = 0
    for ending in ("tokens", "first"):
        model = compiled(Block(ending=ending))
        assert np.isfinite(model.run(inputs)["output"]).all()
        assert np.isfinite(model.run({**inputs, "mask": np.zeros_like(inputs["mask"])})["output"]).all()


def test_calibration_sees_the_same_tokens_however_they_are_padded_or_masked():
    real = ragged()["x"][:1, :6]
    padded = {
        "x": np.concatenate([real, np.full((1, 3, 16), np.nan, np.float32)], 1),
        "mask": np.array([[1] * 6 + [0] * 3]),
    }

    def statistics(masking, sample):
        graph = compiled(Block(masking)).graph
        values = {node.operands[0]: Needs(rows=1) for node in graph.nodes_of("linear")}
        observer = Observer(graph, values, [])
        list(observer.stages([Sample("sample", sample)], lambda part: Engine(part).plan().run))
        seen = observer.observations
        assert {channels.count for channels in seen.channels.values()} == {6}
        return np.stack([channels.squares for channels in seen.channels.values()])

    expected = statistics("boolean", {"x": real, "mask": np.ones((1, 6), np.int64)})
    for masking in MASKINGS:
        assert_same_bits(statistics(masking, padded), expected)


def test_nan_in_a_real_calibration_token_names_the_sample_and_the_tensor():
    spoiled = ragged()
    spoiled["x"][0, 0, 0] = np.nan
    with pytest.raises(octavo.OctavoError, match=r"calibration sample 1 .*NaN.*input 'x'"):
        compiled(Block(), recipe="int8", calibration=[ragged(), spoiled])


def test_a_large_batch_is_split_only_if_its_rows_are_independent():
    class Centred(nn.Module):
        def forward(self, x):
            return x - x.mean(0)

    x = torch.randn(5000, 3)
    for module, independent in ((nn.Sequential(nn.Linear(3, 4), nn.Softmax(1)), True), (Centred(), False)):
        model = octavo.compile(module, (x[:4],), recipe="float")
        assert (plan_of(model).batch is not None) == independent
        assert_close(model.run((x,))["output"], module(x))
