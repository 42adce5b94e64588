"""ONNX's node tests. Each case is right or is refused; none is wrong, and none crashes."""

import random

import onnx_nodes
import pytest


@pytest.fixture(scope="module")
def cases():
    return sorted(onnx_nodes.cases(), key=lambda case: case.name)


def share_that_is_right(cases):
    outcomes = {case.name: onnx_nodes.outcome(case) for case in cases}
    assert {
        name: fault for name, fault in outcomes.items() if fault not in (onnx_nodes.RIGHT, onnx_nodes.REFUSED)
    } == {}
    right = list(outcomes.values()).count(onnx_nodes.RIGHT)
    print(f"Of {len(cases)} cases, {right} are right and {len(cases) - right} are refused.")
    return right / len(cases)


def test_a_seeded_part(cases):
    assert share_that_is_right(random.Random(0).sample(cases, 120)) >= 0.8


@pytest.mark.conformance
def test_all(cases):
    assert share_that_is_right(cases) >= 0.879
