"""A row's result depends on nothing but the row."""

from pathlib import Path

import graphs
import numpy as np
import pytest
import tiny
from checks import assert_same_bits, decibels, padded_tokens, run_torch
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo.graph.interpreter import interpret
from octavo.runtime import Engine

RECIPES = ["float", "int8", "int8-static", "int4"]


@pytest.fixture(scope="module", params=RECIPES)
def plan(request):
    return Engine(graphs.encoder(request.param), threads=2).plan()


@given(st.lists(st.integers(1, 70), min_size=1, max_size=40), st.integers(0, 60))
def test_batch_mates_and_right_padding_change_nothing(plan, lengths, extra):
    inputs = padded_tokens(lengths, max(lengths) + extra)
    together = plan.run(inputs)
    for row in {0, len(lengths) // 2, len(lengths) - 1}:
        alone = plan.run({"input_ids": inputs["input_ids"][row : row + 1, : lengths[row]]})
        assert_same_bits(together["tokens"][row, : lengths[row]], alone["tokens"][0])
        assert_same_bits(together["head"][row], alone["head"][0])
        assert not together["tokens"][row, lengths[row] :].any()


@pytest.mark.parametrize("shape", [(1, 7), (3, 129), (32, 64)])
def test_the_thread_count_changes_nothing(plan, shape):
    inputs = padded_tokens([shape[1]] * shape[0])
    hashes = {hash(plan.run(inputs, threads)["tokens"].tobytes()) for threads in (1, 2, 3, 7, 16) for _ in range(20)}
    assert len(hashes) == 1


@pytest.mark.parametrize("recipe", RECIPES)
def test_fusing_packing_and_narrowing_change_nothing(recipe):
    """Asking for every value stops fusion, and asking for the head alone narrows the last layer."""
    graph = graphs.encoder(recipe)
    engine, inputs = Engine(graph), padded_tokens([20, 9])
    usual = engine.plan().run(inputs)
    unfused = engine.plan({node.name: node.name for node in graph.nodes}).run(inputs)
    assert_same_bits(unfused[graph.outputs["head"]], usual["head"])
    assert_same_bits(engine.plan({"head": graph.outputs["head"]}).run(inputs)["head"], usual["head"])


def test_a_plan_can_start_from_any_value():
    graph = graphs.encoder("int8")
    engine, inputs = Engine(graph), padded_tokens([20, 9])
    middle = [node.name for node in graph.nodes_of("norm")][2]
    found = engine.plan({"middle": middle}).run(inputs)["middle"]
    rest = engine.plan(graph.outputs, [middle]).run({middle: found, "attention_mask": inputs["attention_mask"]})
    assert_same_bits(rest["tokens"], engine.plan().run(inputs)["tokens"])


def test_predict_gives_one_vector_whatever_the_company_or_instruction_set(embedder, embedder_file, isa, monkeypatch):
    sentence, others = tiny.TEXTS[2], (tiny.TEXTS * 90)[:620]  # enough to be split among lanes
    expected = embedder.predict([sentence])[0]
    monkeypatch.setenv("OCTAVO_ISA", isa)
    model = octavo.load(embedder_file, threads=3)
    assert model.isa == isa
    vectors = model.predict([sentence, *others[: 31 if isa == "portable" else None], sentence])
    assert_same_bits(vectors[0], expected)
    assert_same_bits(vectors[-1], expected)


def test_amx_gives_the_same_bits_or_says_why_it_cannot_run(embedder, embedder_file, monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", "amx")
    cpu = Path("/proc/cpuinfo")
    if cpu.exists() and "amx_int8" in cpu.read_text().split():
        model = octavo.load(embedder_file)
        assert model.isa == "amx"
        assert_same_bits(np.stack(model.predict(tiny.TEXTS * 9)), np.stack(embedder.predict(tiny.TEXTS * 9)))
    else:
        with pytest.raises(octavo.OctavoError, match=r"OCTAVO_ISA is amx, but this (CPU|system) .* choose from"):
            octavo.load(embedder_file)


def test_numpy_and_the_kernels_are_equally_far_from_float(folders, embedder):
    inputs = padded_tokens([60] * 4) | {"token_type_ids": np.zeros((4, 60), np.int64)}
    expected = run_torch(tiny.model(), inputs).last_hidden_state
    ours, numpy = embedder.run(inputs)["last_hidden_state"], interpret(embedder.graph, inputs)["last_hidden_state"]
    assert decibels(ours, expected) > 25
    assert abs(decibels(ours, expected) - decibels(numpy, expected)) < 1
