"""From a budget to the fastest pruned model."""

import copy
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import tiny
import torch
from checks import as_lines, decibels
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo.compression.pruning import open_job, search
from octavo.compression.pruning.allocation import Part, ladder
from octavo.compression.pruning.costs import Curve
from octavo.compression.pruning.index_check import check_index
from octavo.compression.pruning.layers import layers_of
from octavo.compression.pruning.pruner import open_pruner
from octavo.compression.pruning.request import Request
from octavo.compression.tuning.stages import tune_source
from octavo.interop.imported import SourceOptions

RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(RANDOM.choice(tiny.VOCABULARY[-20:], RANDOM.integers(3, 20))) for _ in range(400)]


@pytest.fixture(scope="module")
def wide():
    """Far more neurons than its few features need."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(32, 512), torch.nn.GELU(), torch.nn.Linear(512, 16)).eval()
    return layers, torch.randn(3000, 6) @ torch.randn(6, 32)


def weights_in(model):
    return sum(np.prod(model.graph.stored[node.weight].shape) for node in model.graph.nodes_of("linear"))


@given(st.lists(st.tuples(st.floats(0.1, 10), st.floats(0.1, 10)), min_size=1, max_size=4))
def test_the_ladder_cuts_first_where_time_is_cheapest(knobs):
    shares = np.array([0, 0.5])
    curves = {place: Curve(shares, np.array([0, cost])) for place, (cost, _) in enumerate(knobs)}
    rungs = list(ladder(curves, [Part(seconds, {place: 1 - shares}) for place, (_, seconds) in enumerate(knobs)]))
    rates = np.diff([rung.cost for rung in rungs]) / -np.diff([rung.price for rung in rungs])
    np.testing.assert_allclose(rates, sorted(2 * cost / seconds for cost, seconds in knobs))


def test_the_ladder_skips_sparsities_that_save_nothing():
    curves = {"layer": Curve(np.array([0, 0.2, 0.4, 0.8]), np.array([0, 1, 2, 9]))}
    assert [rung.levels for rung in ladder(curves, [Part(1, {"layer": np.array([1, 1, 1, 0.4])})])] == [(0,), (3,)]


def test_a_looser_budget_gives_a_smaller_model_and_both_hold_on_unseen_rows(wide):
    (layers, rows), sizes = wide, []
    unseen, data = rows[2500:], [(row[None],) for row in rows[:2500]]
    for budget in (30, 15):
        pruned = octavo.prune(layers, data=data, min_sqnr=budget, structure="units", minutes=0)
        model = octavo.compile(pruned, (unseen,))
        assert decibels(model.run((unseen,))["output"], layers(unseen).detach().numpy()) > budget - 1
        sizes.append(weights_in(model))
    assert 512 * 48 > sizes[0] > sizes[1]


def test_tune_keeps_the_labels_within_the_drop(wide):
    layers, rows = wide
    labels = layers(rows).argmax(1)
    data = [{"input": row[None], "label": int(label)} for row, label in zip(rows[:2000], labels, strict=False)]
    model = octavo.tune(layers, (rows[:2],), data=data, max_drop=5, prune=True, minutes=0)
    assert np.mean(model.run((rows[2000:],))["output"].argmax(1) == labels[2000:].numpy()) > 0.92
    assert weights_in(model) < 512 * 48 or not model.graph.codes[model.graph.nodes_of("linear")[0].weight].data.all()


def test_tuning_for_size_prunes_and_narrows(wide, tmp_path):
    layers, rows = wide
    data, sizes = [(row[None],) for row in rows[:2000]], []
    for pruning in ({}, {"prune": True, "minutes": 0}):
        model = octavo.tune(layers, (rows[:2],), data=data, min_sqnr=15, prefer="size", **pruning)
        assert decibels(model.run((rows[2000:],))["output"], layers(rows[2000:]).detach().numpy()) > 14
        model.save(tmp_path / "small.octavo")
        sizes.append((tmp_path / "small.octavo").stat().st_size)
    assert sizes[1] < sizes[0]


def test_a_budget_that_is_only_weakly_held_says_so(wide):
    layers, rows = wide
    data = [{"input": row[None], "label": int(layers(row).argmax())} for row in rows[:80]]
    with pytest.warns(octavo.AccuracyWarning, match="only 10 rows confirmed"):
        octavo.tune(layers, (rows[:2],), data=data, max_drop=9, prune=True, minutes=1e-6)
    redundant = copy.deepcopy(layers)
    redundant[2].weight.data[:, 64:] *= 1e-5
    with pytest.warns(octavo.AccuracyWarning, match='only with the recipe "float"'):
        octavo.prune(redundant, data=[(row[None],) for row in rows[:400]], min_sqnr=48, structure="units", minutes=0)


def test_a_resumed_search_judges_by_the_labels_that_it_has_now(wide, tmp_path, monkeypatch):
    layers, rows = wide

    def curve(labels):
        data = [{"input": row[None], "label": int(label)} for row, label in zip(rows[:400], labels, strict=False)]
        options = {"max_drop": 20, "prune": True, "minutes": 1e-6, "checkpoint": tmp_path / "work"}
        return tune_source(layers, (rows[:2],), data=data, **options).pruning.curve

    monkeypatch.setattr(search, "_FIRST_PRICE", 0.0)  # so that the first model gives many wrong answers
    before, after = curve([99] * 400), curve(layers(rows).argmax(1))
    assert before[-1].figure == 0 and after[-1].removed == before[-1].removed and after[-1].figure > 0


def test_heads_that_do_not_fill_whole_blocks_can_go():
    built = tiny.model("ForSequenceClassification", hidden_size=72, num_attention_heads=4)
    job = open_job(built, None, TEXTS[:60], SourceOptions(tokenizer=tiny.tokenizer()), asked := Request(min_sqnr=5))
    layers = layers_of(job.source.in_float)
    with open_pruner(job.source, layers, job.parted().batches(), asked, asked.progress(id), None) as pruner:
        student = pruner.reconstructed(dict.fromkeys(pruner.survey.curves, 0.25), "cut")
    assert [node.attrs["heads"] for node in student.graph.nodes_of("attention")] == [3, 3]


def test_a_budget_that_no_cut_meets_is_refused(wide):
    with pytest.raises(octavo.BudgetError, match="cannot be met"):
        octavo.prune(wide[0], data=[(row[None],) for row in wide[1][:200]], min_sqnr=110, minutes=0)


def test_the_command_resumes_and_shows_the_curve_and_the_old_index(folders, cli, tmp_path, monkeypatch):
    (tmp_path / "rows.jsonl").write_text(as_lines({"text": text} for text in TEXTS))
    command = ["tune", folders.folder("embedder"), tmp_path / "rows.jsonl", "-o", tmp_path / "fast.octavo", "--prune"]
    command += ["--min-sqnr", 15, "--rows", 80, "--minutes", 0, "--threads", 1]
    made, add = [], search.Search._add

    def interrupted(self, *arguments):
        made.append(add(self, *arguments))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(search.Search, "_add", interrupted)
        assert "Run the same command" in cli(*command, status=130).err
    finished = cli(*command, "--json")
    report = json.loads(finished.out)
    assert "resuming" in finished.err and not (tmp_path / "fast.octavo.checkpoint").exists()
    assert made[0].speed_up in [point["speed_up"] for point in report["curve"]]
    (chosen,) = (point for point in report["curve"] if point["is_chosen"])
    assert chosen["removed"] > 0 and chosen["figure"] >= 15 and report["index"]["mean_cosine"] > 0.97

    models = octavo.load(tmp_path / "fast.octavo"), folders.compiled("embedder")
    assert decibels(*(np.stack(model.predict(TEXTS[::4])) for model in models)) > 14
    labels = [text.text for text in ElementTree.parse(tmp_path / "fast.curve.svg").iterfind("{*}text")]
    assert any(f"{chosen['removed']:.0%}" in label for label in labels)


def test_turned_vectors_need_a_new_index():
    class Embedder:
        def __init__(self, matrix):
            self.predict = lambda items: vectors[items] @ matrix

    vectors, items = RANDOM.standard_normal((200, 16)), list(range(200))
    turn, nudge = np.linalg.qr(RANDOM.standard_normal((16, 16)))[0], np.eye(16) + 0.01 * RANDOM.random((16, 16))
    turned, nudged = (check_index(Embedder(np.eye(16)), Embedder(matrix), items) for matrix in (turn, nudge))
    assert turned.found_in_new_index == 1 and "should be built again" in str(turned)
    assert nudged.old_index_works
