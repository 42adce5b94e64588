"""`tune` with minutes, which trains through the casts."""

import json

import pytest
import torch
from checks import as_lines, assert_same_bits, decibels
from debugging.faults import stack

import octavo
from octavo import Recipe, Rule
from octavo.compression.training import loop
from octavo.compression.tuning.stages import tune_source
from octavo.compression.tuning.variants import Variants

THREE_BITS = Recipe("float", [Rule(family="linear", weight="int3:group32")])
MIXING = torch.randn(4, 32, generator=torch.Generator().manual_seed(2)) / 2


def rows(count, seed):
    """Inputs that lie in a few directions, as real ones do."""
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(seed)) @ MIXING


DATA, UNSEEN = list(rows(4096, 0).split(8)), rows(256, 1)


def sqnr(model):
    return decibels(model.run(UNSEEN)["output"], stack()(UNSEEN).detach())


def tuned(**options):
    return tune_source(stack(), (DATA[0],), data=iter(DATA), rows=64, **options)


def test_training_gains_on_inputs_that_it_never_saw():
    untrained, trained = (tuned(recipe=THREE_BITS, minutes=minutes) for minutes in (0, 0.03))
    assert trained.training.is_kept and trained.training.before == untrained.held_out < trained.held_out
    assert sqnr(trained.model) > sqnr(untrained.model) + 0.1
    assert trained.model.recipe == THREE_BITS and trained.choices == {"int3": 4}


def test_training_that_does_harm_is_undone(monkeypatch):
    monkeypatch.setattr(loop, "_RATE", 1e4)
    untrained, trained = (tuned(recipe=THREE_BITS, minutes=minutes) for minutes in (0, 0.005))
    assert trained.training.steps and not trained.training.is_kept
    assert_same_bits(trained.model.run(UNSEEN), untrained.model.run(UNSEEN))


def test_a_budget_holds_with_training():
    assert sqnr(tuned(min_sqnr=30, prefer="size", minutes=0.01).model) > 29
    with pytest.raises(octavo.BudgetError, match="after training"):
        tuned(recipe=THREE_BITS, min_sqnr=60, minutes=0.002)
    with pytest.raises(octavo.OctavoError, match="needs minutes"):
        tuned(recipe="int4", min_sqnr=20)


def test_an_interrupted_job_goes_on(tmp_path):
    seen = []

    def interrupt(status):
        if status.doing.startswith("Fine-tuning: step 5,"):
            raise KeyboardInterrupt

    options = {"recipe": THREE_BITS, "checkpoint": tmp_path / "work"}
    with pytest.raises(KeyboardInterrupt):
        tuned(minutes=1, on_status=interrupt, **options)
    tuned(minutes=0.02, on_status=lambda status: seen.append(status.doing), **options)
    assert "Resuming" in seen and not any("step 1," in doing for doing in seen)


def test_the_command_trains_int4_with_no_budget(cli, folders, tmp_path):
    (tmp_path / "texts.jsonl").write_text(as_lines({"text": f"the cat sat {'on a mat ' * n}"} for n in range(40)))
    arguments = "tune", folders.folder("embedder"), tmp_path / "texts.jsonl", "-o", tmp_path / "m.octavo"
    found = json.loads(cli(*arguments, "--minutes", 0.005, "--json").out)
    assert found["training"]["steps"] and found["held_out"] >= found["training"]["before"]
    assert octavo.load(tmp_path / "m.octavo").recipe == Recipe("int4")
    assert not list(tmp_path.glob("*.checkpoint"))


def test_a_recipe_that_compiles_worse_than_its_mix_is_not_the_end(monkeypatch):
    monkeypatch.setattr(Variants, "mixed", lambda self, choices: self.graphs["float"])
    assert sqnr(tuned(min_sqnr=50, prefer="size").model) > 50
