import numpy as np
import pytest
import tiny
import torch
from checks import decibels, padded_tokens, run_torch
from graphs import requantized
from torch import nn

import octavo
from octavo import Recipe, Rule
from octavo.graph.casts import stored_scaling
from octavo.model import contents_of
from octavo.quantization.statistics import Channels, Needs

METHODS = ("minmax", "percentile", "mse", "auto")


def input_ranges(model):
    """The lowest and highest value that each static uint8 input can hold."""
    scalings = [stored_scaling(node.casts["input"], model.graph.stored) for node in model.graph.nodes_of("linear")]
    return np.array([(np.array([0, 255]) - zero_point) * scale for scale, zero_point in scalings])


def static_input(method):
    return Recipe("float", [Rule(input="uint8:tensor:static")], ranges=method)


@pytest.fixture(scope="module")
def layer():
    torch.manual_seed(0)
    return octavo.compile(nn.Linear(64, 64), (torch.ones(2, 64),), recipe="float")


@pytest.mark.parametrize("rarity", [1e-3, 2e-5])
def test_rare_spikes_cost_neither_the_negative_side_nor_the_automatic_choice(layer, rarity):
    random = np.random.default_rng(0)
    seen, held_out = np.where(random.random((2, 8000, 64)) < rarity, 60, random.uniform(-8, 1, (2, 8000, 64)))
    figures, expected = {}, layer.run((held_out,))["output"]
    for method in METHODS:
        model = requantized(layer, static_input(method), [(part,) for part in np.split(seen, 40)])
        (lowest, highest), (clipped,) = input_ranges(model)[0], contents_of(model).main.clipped.values()
        assert lowest < -7.8
        assert clipped == pytest.approx(((seen < lowest - 0.2) | (seen > highest + 0.2)).mean(), abs=3e-4)
        assert highest > 55 or (method == "percentile" and clipped > 0)
        figures[method] = decibels(model.run((held_out,))["output"], expected)
    assert figures["auto"] >= figures["minmax"]


def test_the_automatic_choice_clips_where_that_helps(layer):
    seen, held_out = np.random.default_rng(0).laplace(size=(2, 8000, 64))
    models = [
        requantized(layer, Recipe("float", [Rule(input="int4:tensor:static")], ranges=method), [(seen,)])
        for method in ("minmax", "auto")
    ]
    figures = [decibels(model.run((held_out,))["output"], layer.run((held_out,))["output"]) for model in models]
    assert figures[1] > figures[0] + 4


def test_a_sample_of_rows_stands_for_all_of_them_in_constant_memory():
    rows = np.random.default_rng(0).standard_t(3, (20_000, 8)).astype(np.float32) + 3
    channels = Channels(Needs(300, rare_rows=True))
    for part in np.split(rows, 200):
        channels.add(part, True)
    sampled = channels.sampled
    assert len(sampled.rows) == 300 and np.abs(sampled.rows).max() == np.abs(rows).max()
    assert sampled.power(sampled.rows) == pytest.approx(np.square(rows).sum(), rel=0.15)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.after = nn.Linear(32, 96), nn.Linear(32, 64)

    def forward(self, x, mask):
        query, key, value = self.before(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, mask[:, None, None])
        return self.after(mixed.transpose(1, 2).flatten(2))


def test_padding_and_the_spelling_of_its_mask_change_no_scale():
    x, lengths = torch.randn(4, 12, 32, generator=torch.manual_seed(1)), [12, 5, 9, 2]
    real = torch.arange(12) < torch.tensor(lengths)[:, None]
    shapes = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}] * 2
    boolean, additive = (
        octavo.compile(Attending(), (x, mask), dynamic_shapes=shapes, recipe="float")
        for mask in (real, torch.where(real, 0, -1e4))
    )
    recipe = Recipe("int8-static")
    unpadded = requantized(boolean, recipe, [(x[row, None, :n], real[row, None, :n]) for row, n in enumerate(lengths)])
    padded = [requantized(boolean, recipe, [(x.masked_fill(~real[..., None], np.nan), real)])]
    for fill in (-1e4, torch.finfo(torch.float32).min, -np.inf):
        padded.append(
            requantized(additive, recipe, [(x.masked_fill(~real[..., None], 50), torch.where(real, 0, fill))])
        )
    for model in padded:
        np.testing.assert_allclose(input_ranges(model), input_ranges(unpadded), rtol=1e-4)
        np.testing.assert_allclose(list(model.graph.ranges.values()), list(unpadded.graph.ranges.values()), rtol=1e-4)

    x[1, 4, 0] = np.nan
    with pytest.raises(octavo.OctavoError, match=r"sample 0 gives NaN .* first seen in the input 'x'"):
        requantized(boolean, recipe, [(x, real)])


def test_int8_static_keeps_the_range_of_every_linear_output_and_attention_operand(folders, tmp_path):
    inputs, source, seen = padded_tokens([30, 7]), tiny.model(), {}
    for name, module in source.named_modules():
        module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output}))
    run_torch(source, inputs)
    octavo.compile(folders.folder("base"), recipe="int8-static", calibration=[inputs]).save(tmp_path / "m")
    graph = octavo.load(tmp_path / "m").graph
    for node in graph.nodes_of("linear"):
        output = seen[node.origin.module]
        output = output[inputs["attention_mask"] == 1] if output.ndim == 3 else output
        np.testing.assert_allclose(graph.ranges[node.name], (output.min(), output.max()), atol=1e-4)
    assert all(name in graph.ranges for node in graph.nodes_of("attention") for name in node.operands[:3])


def test_static_scales_without_data_are_refused():
    with pytest.raises(octavo.OctavoError, match="need calibration data"):
        octavo.compile("any model", recipe="int8-static")


@pytest.mark.parametrize("format", ["int4:group32", "uint3:channel", "mxfp4", "BFP12_16", "XP[5,+7](CSN)"])
def test_corrected_rounding_beats_nearest_on_other_data(layer, format):
    random = np.random.default_rng(0)
    seen, held_out = random.standard_normal((2, 1000, 64)) * 0.9 ** np.arange(64) @ random.standard_normal((64, 64))
    figures = []
    for rounding in ("nearest", "gptq"):
        model = requantized(layer, Recipe("float", [Rule(weight=format, rounding=rounding)]), [(seen,)])
        figures.append(decibels(model.run((held_out,))["output"], layer.run((held_out,))["output"]))
    assert figures[1] > figures[0] + 4


def test_int4_packs_tables_too_with_bfloat16_scales(folders):
    graph = requantized(folders.compiled("base"), Recipe("int4"), [padded_tokens([30] * 8)]).graph
    for node in (next(graph.nodes_of("embedding")), *graph.nodes_of("linear")):
        weight, scale = graph.codes[node.operands[1]], graph.codes[node.casts["weight"].scale]
        assert (weight.nbytes * 2, scale.bits) == (np.prod(weight.shape), 16) and not node.casts["weight"].zero_point
