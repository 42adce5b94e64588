import json

import numpy as np
import pytest
import scipy.stats
import tiny
import torch
from checks import as_lines, assert_same_bits, decibels
from debugging.faults import batches, float_layers, plant_outlier_weights, stack
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo.compression.tuning.search import Offer, Search

DATA, FRESH = batches(4, (32, 64)), batches(1, (300, 64))[0] * -1


def sqnr(model, module):
    return decibels(model.run((FRESH,))["output"], module(FRESH).detach().numpy())


@pytest.mark.parametrize("place", [2, 4])
@pytest.mark.parametrize("calibration", [None, DATA])
def test_a_fault_is_repaired_and_the_other_layers_stay_quantized(place, calibration):
    module = stack(64)
    plant_outlier_weights(module[place - 2], module[place], size=40.0)
    assert sqnr(octavo.compile(module, (DATA[0],)), module) < 30
    model = octavo.tune(module, (DATA[0],), data=iter(DATA), min_sqnr=33, calibration=calibration)
    assert sqnr(model, module) > 32.5 and set(float_layers(model)) <= {str(place)}
    again = octavo.compile(module, (DATA[0],), recipe=model.recipe, calibration=calibration)
    assert_same_bits(again.run((FRESH,))["output"], model.run((FRESH,))["output"])


def test_a_looser_budget_gives_a_smaller_model():
    module = stack(64)
    models = {
        least: octavo.tune(module, (DATA[0],), data=DATA, min_sqnr=least, prefer="size")
        for least in (5, 19, 33, 42, 80)
    }
    sizes = [sum(own.nbytes for own in model.graph.stored.values()) for model in models.values()]
    assert sizes == sorted(set(sizes)) and all(sqnr(model, module) > least - 0.5 for least, model in models.items())
    assert {codes.bits for codes in models[5].graph.codes.values() if codes.length == 64} == {4}


def test_a_drop_in_accuracy_is_held_for_a_module_with_labels():
    module = stack(64)
    plant_outlier_weights(module[2], module[4], size=40.0)
    labelled = [(x, module(x).argmax(1)) for x in batches(20, (32, 64))]
    model = octavo.tune(module, (DATA[0],), data=labelled, max_drop=8)
    assert np.mean(model.run((FRESH,))["output"].argmax(1) == module(FRESH).argmax(1).numpy()) > 0.9
    assert len(float_layers(model)) < 4


def test_held_out_data_is_not_searched_on_until_it_misses(monkeypatch):
    from octavo.compression.judges import NoiseJudge

    judged, figure = [], NoiseJudge.figure
    monkeypatch.setattr(
        NoiseJudge,
        "figure",
        lambda self, model, cases: judged.append({case.number for case in cases}) or figure(self, model, cases),
    )
    octavo.tune(stack(64), (DATA[0],), data=DATA, min_sqnr=20)
    assert judged[-1] and all(judged[-1].isdisjoint(earlier) for earlier in judged[:-1])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "one budget"),
        ({"min_sqnr": 20, "max_drop": 1}, "one budget"),
        ({"min_sqnr": float("nan")}, "number"),
        ({"min_sqnr": 20, "prefer": "sise"}, "size"),
        ({"min_sqnr": 20, "recipes": "int4"}, "option for tune"),
        ({"min_sqnr": 20, "data": [torch.zeros(1, 64)]}, "hold out"),
        ({"max_drop": 1}, "label"),
    ],
)
def test_errors_name_their_cause(options, words):
    with pytest.raises(octavo.OctavoError, match=words):
        octavo.tune(stack(64, 1), (DATA[0],), **{"data": DATA} | options)


def test_the_command_writes_a_recipe_that_reproduces_it_or_says_that_it_cannot(cli, folders, tmp_path):
    texts = [" ".join(np.random.default_rng(seed).choice(tiny.VOCABULARY[-20:], 12)) for seed in range(40)]
    labels = [result["label"] for result in folders.compiled("classifier").predict(texts)]
    (data := tmp_path / "data.jsonl").write_text(
        as_lines({"text": text, "label": label} for text, label in zip(texts, labels, strict=True))
    )
    source, file = folders.folder("classifier"), tmp_path / "tuned.octavo"
    assert (
        "cannot be met" in cli("tune", source, data, "-o", file, "--min-sqnr", 180, status=1).err and not file.exists()
    )
    assert "in accuracy on 10 rows" in cli("tune", source, data, "-o", file, "--max-drop", 20).out
    report = json.loads(cli("tune", source, data, "-o", file, "--min-sqnr", 33, "--prefer", "size", "--json").out)
    assert report["searched"] >= 33 and len(report["choices"]) > 1
    assert octavo.compile(source, recipe=report["recipe"]).predict(texts) == octavo.load(file).predict(texts)


@pytest.mark.slow
def test_a_reranker_keeps_its_order_or_the_command_fails_and_lists_the_worst_layers(cli, folders, tmp_path):
    words = np.random.default_rng(0).choice(tiny.VOCABULARY[-20:], (800, 2, 4))
    pairs = [{"text": " ".join(query), "text_pair": " ".join(passage)} for query, passage in words]
    scored = [pair | found for pair, found in zip(pairs, folders.compiled("reranker").predict(pairs), strict=True)]
    (data := tmp_path / "pairs.jsonl").write_text(as_lines(scored))
    source, file = folders.folder("reranker"), tmp_path / "tuned.octavo"
    assert "in spearman on 200 rows" in cli("tune", source, data, "-o", file, "--max-drop", 1).out
    found = [result["score"] for result in octavo.load(file).predict(pairs)]
    assert scipy.stats.spearmanr(found, [row["score"] for row in scored]).statistic >= 0.99
    failed = cli("compile", source, "-o", tmp_path / "never.octavo", "--min-sqnr", 90, status=1)
    assert "encoder.layer." in failed.out + failed.err and not (tmp_path / "never.octavo").exists()


@given(st.lists(st.tuples(st.floats(0.01, 1), st.floats(0.1, 1)), min_size=1, max_size=6), st.floats(0, 1))
def test_the_search_passes_at_most_one_step_above_the_best_price(units, share):
    offers = {key: [Offer("float", 1 + extra, 0), Offer("int8", 1, noise)] for key, (noise, extra) in enumerate(units)}
    limit = share * sum(noise for noise, _ in units)

    def passes(mix):
        return sum(offer.noise for offer in mix.values()) <= limit

    found = Search(offers, {key: own[0] for key, own in offers.items()}).cheapest(passes)
    every = [{key: own[bits >> key & 1] for key, own in offers.items()} for bits in range(1 << len(units))]
    best = min(sum(offer.price for offer in mix.values()) for mix in every if passes(mix))
    assert passes(found) and sum(offer.price for offer in found.values()) <= best + max(e for _, e in units) + 1e-9
