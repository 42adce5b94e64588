"""Chains of row steps give the same bits a tile at a time as a step at a time, however they are tuned."""

import numpy as np
import pytest
from checks import assert_same_bits
from graphs import codes, encoder, noise, with_inputs
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.graph.interpreter import interpret
from octavo.runtime import Engine
from octavo.runtime.lowering.tuning import as_tuning
from octavo.runtime.lowering.weight_store import WeightStore

NEVER = 2**31 - 1


def plan_with(graph, threads, isa, **tuning):
    store = WeightStore(isa)
    store.tuning = as_tuning(tuning)
    return Engine(graph, threads, store=store).plan()


@settings(max_examples=8)
@given(
    st.sampled_from(["float", "int8", "int8-static", "int4"]),
    st.lists(st.integers(1, 70), min_size=1, max_size=3),
    st.integers(1, 3),
    st.sampled_from([1, 8, 20]),
    st.sampled_from([1, 32, NEVER]),
)
def test_no_tuning_changes_a_bit(isa, recipe, lengths, threads, block_rows, least_own_rows):
    graph, mask = encoder(recipe), (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    inputs = {"input_ids": np.abs(codes("ids", *mask.shape).astype(np.int64)) % 90, "attention_mask": mask}
    expected = plan_with(graph, 1, isa, least_chain_rows=NEVER).run(inputs)
    tuning = {"block_rows": block_rows, "least_own_rows": least_own_rows, "least_chain_rows": 1}
    for name, found in plan_with(graph, threads, isa, **tuning).run(inputs).items():
        assert_same_bits(found, expected[name])


@pytest.mark.parametrize("shape", [(), (6,), (1, 6), (40, 1), (40, 6), (3, 1, 6), (3, 40, 1), (3, 40, 6)])
def test_an_operand_that_is_broadcast_reaches_the_right_rows(isa, shape):
    inputs = {"x": noise("x", 3, 40, 6), "other": noise("other", *shape)}
    b, weight = with_inputs(**inputs), np.eye(6, dtype=np.float32)[::-1].copy()
    first = b.emit("linear", b.apply("neg", "x"), b.constant(weight), None)
    graph = b.graph({"y": b.emit("linear", b.apply("mul", first, "other"), b.constant(weight), None)})
    found = plan_with(graph, 2, isa, block_rows=8, least_chain_rows=1).run(inputs)["y"]
    np.testing.assert_array_equal(found, interpret(graph, inputs)["y"])


def test_a_profile_has_a_time_for_each_step_of_a_chain(isa):
    plan = plan_with(encoder("int8"), 2, isa, block_rows=8, least_chain_rows=1)
    seconds = np.zeros(len(plan.lowered.steps))
    plan.run({"input_ids": np.ones((2, 50), np.int64)}, seconds=seconds)
    assert all(taken > 0 for taken, step in zip(seconds, plan.lowered.steps, strict=True) if step.multiply_adds)
