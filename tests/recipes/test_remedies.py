"""The choices that trials revise, and what the check says of the result."""

import json
import warnings

import numpy as np
import pytest
import scipy.special
import tiny
import torch
from checks import decibels
from graphs import noise
from torch import nn

import octavo
from octavo import Recipe, Rule
from octavo.compiler import pipeline, remedies
from octavo.compiler.pipeline import Source, compile_and_check
from octavo.interop.imported import SourceOptions
from octavo.interop.sources import import_source
from octavo.quantization.sparing import spared

ROWS = [(row,) for row in np.split(noise(0, 256, 64), 16)]


class Cancelling(nn.Module):
    """Every layer is as accurate as the next, but the output is a small difference of two halves of one."""

    def __init__(self, bulk):
        super().__init__()
        torch.manual_seed(0)
        self.bulk = nn.Sequential(nn.Linear(64, bulk), nn.Tanh(), nn.Linear(bulk, bulk), nn.Tanh(), nn.Linear(bulk, 32))
        self.before, self.pair = nn.Tanh(), nn.Linear(64, 64, bias=False)
        self.pair.weight.data[32:] = self.pair.weight.data[:32] + 0.002 * torch.randn(32, 64)

    def forward(self, x):
        first, second = self.pair(self.before(x)).chunk(2, -1)
        return self.bulk(x) + 50 * (first - second)


def compiled(module, recipe=None):
    return compile_and_check(module.eval(), ROWS[0], recipe=recipe, calibration=iter(ROWS))


def in_float(model):
    return [node.origin.module for node in model.graph.nodes_of("linear") if not node.casts]


def test_the_layer_that_the_output_suffers_from_is_spared_though_its_own_error_is_small(monkeypatch):
    module, held_out = Cancelling(256), noise(1, 100, 64)
    found = compiled(module)
    monkeypatch.setattr(pipeline, "MOST_TRIED_WEIGHTS", 0)
    untried = compiled(module)
    expected = module(torch.from_numpy(held_out)).detach().numpy()
    ours, theirs = (decibels(one.model.run((held_out,))["output"], expected) for one in (found, untried))
    assert min(decibels for _, decibels in untried.noisiest_layers()) > 35 and theirs < 15
    assert in_float(found.model) == list(found.spared) == ["pair"] and ours > 35 and not found.check.warning


def test_a_rule_stands_whatever_it_costs():
    found = compiled(Cancelling(256), Recipe("int8", [Rule("pair", weight="int8")]))
    assert not in_float(found.model) and "own rules" in found.check.warning


def test_a_layer_that_is_too_costly_to_spare_is_named_in_a_rule_that_helps(monkeypatch):
    monkeypatch.setattr(remedies, "_ALLOWANCE_PER_DECIBEL", 0)
    found = compiled(Cancelling(64))
    rule = json.JSONDecoder().raw_decode(found.check.warning.partition("The rule ")[2])[0]
    assert not in_float(found.model) and "calibration data" not in found.check.warning
    assert compiled(Cancelling(64), Recipe("int8", [rule])).check.sqnr > found.check.sqnr + 15


def test_a_special_tokens_spike_is_rotated_away():
    built = tiny.model(hidden_size=128, num_attention_heads=2, num_hidden_layers=1, initializer_range=0.02)
    built.embeddings.word_embeddings.weight.data[tiny.VOCABULARY.index("[CLS]"), 5] = 4
    built.embeddings.LayerNorm.weight.data[5] = 0  # so that the rest of that row is what counts
    built.embeddings.LayerNorm.weight.data *= 10
    model, ids = octavo.compile(built, tokenizer=tiny.tokenizer()), tiny.tokenizer()("dog")["input_ids"]
    expected = built(torch.tensor([ids])).last_hidden_state[0, 0].detach().numpy()
    assert next(model.graph.nodes_of("embedding")).attrs["rotated"]
    assert decibels(model.run({"input_ids": [ids]})["last_hidden_state"][0, 0], expected) > 28


TEXTS = [text for text in tiny.TEXTS if 0 < len(text) < 100] + tiny.VOCABULARY[-20:]
HARSH = Recipe("float", [Rule(family="linear", weight="int3:channel")])


def harsh_and_exact(folder):
    return compile_and_check(folder, recipe=HARSH, calibration=TEXTS), octavo.compile(folder, recipe="float")


def test_an_embedder_is_judged_by_its_vectors_cosines(folders):
    found, exact = harsh_and_exact(folders.folder("embedder"))
    cosines = np.sum(np.multiply(found.model.predict(TEXTS), exact.predict(TEXTS)), axis=1)
    fidelity = found.check.fidelity
    assert (fidelity.mean_cosine, fidelity.worst_cosine) == pytest.approx((cosines.mean(), cosines.min()), abs=1e-5)
    assert fidelity.items == len(TEXTS) and fidelity.worst_item_sqnr < fidelity.sqnr
    assert f"{cosines.min():.3f}"[:4] in found.check.warning


def test_a_tagger_is_judged_by_the_labels_that_change(folders):
    found, exact = harsh_and_exact(folders.folder("tagger"))
    inputs = [{"input_ids": [exact.tokenizer.encode(text).ids]} for text in TEXTS]
    ours, theirs = (np.hstack([one.run(x)["logits"].argmax(2) for x in inputs]) for one in (found.model, exact))
    assert (found.check.fidelity.changed_answers, found.check.fidelity.answers) == (np.sum(ours != theirs), ours.size)
    assert found.check.fidelity.changed_answers > 0


def test_a_decoder_is_judged_by_its_divergence(tmp_path):
    found, exact = harsh_and_exact(tiny.save_decoder(tmp_path, "ForCausalLM"))
    inputs = [{"input_ids": [exact.tokenizer.encode(text).ids]} for text in TEXTS]
    ours, theirs = (np.vstack([one.run(x)["logits"][0] for x in inputs]) for one in (found.model, exact))
    kl = scipy.special.rel_entr(*(scipy.special.softmax(x, axis=1) for x in (theirs, ours))).sum(axis=1)
    assert found.check.fidelity.kl == pytest.approx(kl.mean(), rel=1e-3)
    assert found.check.fidelity.top1_agreement == pytest.approx(np.mean(ours.argmax(1) == theirs.argmax(1)))
    assert found.check.fidelity.worst_item_kl > kl.mean()


def test_one_ruined_item_is_not_hidden_by_the_others():
    layer, rows = nn.Linear(64, 64).eval(), noise(0, 400, 64)
    rows[7] *= 3
    layer.weight.data[:, 0], rows[7, 0] = 0, 1000  # it takes all of that row's range, and means nothing
    recipe = Recipe("float", [Rule(family="linear", input="uint8:token")])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        octavo.compile(layer, (rows[:4],), recipe=recipe, calibration=[(rows,)])
    assert ["on the worst item" in str(one.message) for one in caught] == [True]


def test_gptq_is_checked_on_samples_that_it_was_not_fitted_to():
    torch.manual_seed(0)
    stack = nn.Sequential(*(part for _ in range(3) for part in (nn.Linear(128, 128), nn.Tanh()))).eval()
    rows, fresh = [(row,) for row in np.split(noise(0, 16, 128), 16)], noise(1, 200, 128)
    found = compile_and_check(stack, (fresh[:2],), recipe="int4", calibration=rows)
    true = decibels(found.model.run((fresh,))["output"], stack(torch.from_numpy(fresh)).detach().numpy())
    assert found.check.sqnr == pytest.approx(true, abs=3)


def test_a_scalar_input_is_no_batch():
    class Scaling(nn.Linear):
        def forward(self, factor, x):
            return factor * super().forward(x)

    assert compile_and_check(Scaling(64, 64), (torch.tensor(2.0), torch.randn(4, 64))).check.sqnr > 35


def test_a_spared_weight_that_is_shared_is_stored_once():
    layer = nn.Linear(64, 64)
    source = Source.of(import_source(nn.Sequential(layer, nn.Tanh(), layer), ROWS[0], SourceOptions()))
    quantized = source.quantized(Recipe("int4"), source.samples(ROWS), 1)
    codes = spared(source.graph, quantized, quantized.tentative).graph.codes
    assert [one.bits for one in codes.values()] == [8]
