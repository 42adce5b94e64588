import numpy as np
import onnxruntime
import pytest
import tiny
import torch
from checks import decibels, padded_tokens, run_torch
from torch import nn

import octavo


def with_outlier_channels():
    """The same function in float, with three channels of a norm 100 times as large."""
    source = tiny.model("ForMaskedLM", tie_word_embeddings=False)
    head = source.cls.predictions
    with torch.no_grad():
        head.transform.LayerNorm.weight[:3] *= 100
        head.transform.LayerNorm.bias[:3] *= 100
        head.decoder.weight[:, :3] /= 100
    return source


@pytest.mark.parametrize("has_data", [True, False])
def test_outlier_channels_are_smoothed_or_else_left_in_float(has_data):
    source, inputs = with_outlier_channels(), padded_tokens([30] * 4)
    model = octavo.compile(source, tokenizer=tiny.tokenizer() if has_data else None)
    assert decibels(model.run(inputs)["logits"], run_torch(source, inputs).logits) > 20  # a cosine of 0.995
    decoder = list(model.graph.nodes_of("linear"))[-1]
    assert (decoder.casts["input"].multiplier is not None) if has_data else not decoder.casts


def test_a_raw_feature_on_its_own_scale_survives_a_placeholder_example():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64)), torch.randn(50, 4)
    with torch.no_grad():
        module[0].weight[:, 0] /= 1e4
        x[:, 0] *= 1e4
    assert decibels(octavo.compile(module, (torch.randn(1, 4),)).run((x,))["output"], module(x).detach()) > 30


def test_without_data_or_a_tokenizer_nothing_is_smoothed_and_attention_stays_float():
    graph = octavo.compile(tiny.model()).graph
    assert all(node.casts["input"].multiplier is None for node in graph.nodes_of("linear"))
    assert not any(node.casts for node in graph.nodes_of("attention"))


def test_query_key_and_value_share_their_cast_and_a_tiny_head_stays_float(folders):
    *layers, head = folders.compiled("classifier", "int8").graph.nodes_of("linear")
    assert layers[0].casts["input"] == layers[1].casts["input"] == layers[2].casts["input"]
    assert all(layer.casts for layer in layers) and not head.casts


def test_a_tied_head_shares_one_table_with_the_lookup(folders):
    model, inputs = folders.compiled("masked", "int8"), padded_tokens([30] * 4)
    tables = [array for array in model.graph.stored.values() if array.shape == (len(tiny.VOCABULARY), 48)]
    assert len(tables) == 1 and tables[0].bits == 8
    assert next(model.graph.nodes_of("embedding")).inputs[2] is not None  # it is smoothed, and the lookup undoes that
    assert decibels(model.run(inputs)["logits"], run_torch(tiny.model("ForMaskedLM"), inputs).logits) > 25


@pytest.mark.parametrize("size", [1e-9, 1e-42, 0])
def test_a_channel_of_tiny_weights_keeps_its_bias(size):
    layer, x = nn.Linear(16, 8), torch.rand(64, 16) * 2 - 1
    with torch.no_grad():
        layer.weight[0], layer.bias[0] = size, 3.0
    model = octavo.compile(layer, (x,), calibration=[(x,)])
    assert next(model.graph.nodes_of("linear")).casts
    np.testing.assert_allclose(model.run((x,))["output"][:, 0], 3.0, atol=1e-6)


def test_calibration_takes_a_one_pass_generator_of_mixed_shapes_and_kinds(folders):
    seen = []

    def samples():
        for sample in [
            padded_tokens([5]),
            padded_tokens([40] * 8),
            padded_tokens([17, 2, 9]),
            "the cat",
            {"text": "a dog"},
        ] * 20:
            seen.append(sample)
            yield sample

    model = octavo.compile(folders.folder("base"), calibration=samples())
    assert len(seen) == 100 and any(node.casts["input"].multiplier for node in model.graph.nodes_of("linear"))


@pytest.mark.parametrize(
    ("calibration", "message"),
    [(iter(()), "is empty"), ([{"txt": "a"}], "sample 0.*'text'"), ("absent.jsonl", "found no data")],
)
def test_bad_calibration_data_is_named(folders, calibration, message):
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.compile(folders.folder("base"), calibration=calibration)


def test_a_poor_result_is_never_silent():
    class Cancelling(nn.Module):
        """Each layer is accurate, and their small difference is not."""

        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)
            self.second.load_state_dict(
                {name: value + 2e-4 * torch.randn_like(value) for name, value in self.first.state_dict().items()}
            )

        def forward(self, x):
            return self.first(x) - self.second(x)

    with pytest.warns(octavo.AccuracyWarning, match="signal-to-noise .* is only"):
        octavo.compile(Cancelling(), (torch.randn(8, 64),))


@pytest.mark.slow
def test_a_table_of_more_than_two_gigabytes(tmp_path):
    # Each row starts one value later than the last, so that the source itself takes little memory.
    table = nn.Embedding.from_pretrained(torch.linspace(0, 9e4, 2_201_024).sin().as_strided((2_200_000, 1024), (1, 1)))
    last = torch.tensor([2_199_999, 2_199_999])
    octavo.compile(table, (last,)).save(tmp_path / "table.octavo")
    assert (tmp_path / "table.octavo").stat().st_size > 2**31
    model = octavo.load(tmp_path / "table.octavo")
    np.testing.assert_allclose(model.run((last,))["output"][0], table.weight[-1], atol=1 / 250)

    (tmp_path / "here").mkdir()
    model.export(tmp_path / "here/table.onnx", to="onnx", quiet=True)
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert (moved / "table.onnx.data").stat().st_size > 2**31
    (found,) = onnxruntime.InferenceSession(moved / "table.onnx").run(None, {"input": last.numpy()})
    np.testing.assert_allclose(found[0], table.weight[-1], atol=1 / 250)
