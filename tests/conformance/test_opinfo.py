"""PyTorch's own samples of its operators: each is right or refused, and no fewer are right than before."""

import random
from collections import Counter

import pytest
from conformance import opinfo

SEEDED_OPERATORS = 24


def share_right(names):
    """The share of these operators' cases that are right. It fails if any is wrong or crashes."""
    outcomes = {
        f"{name}, case {number}": opinfo.outcome_of(case)
        for name in names
        for number, case in enumerate(opinfo.cases(name))
    }
    faults = [f"{name}: {found.detail}" for name, found in outcomes.items() if found.verdict in opinfo.FAULTS]
    assert not faults, "\n".join(faults)
    counts = Counter(found.verdict for found in outcomes.values())
    print(f"Of {len(outcomes)} cases of {len(names)} operators: {dict(counts)}")
    return counts[opinfo.RIGHT] / len(outcomes)


def test_a_seeded_part():
    assert share_right(random.Random(0).sample(sorted(opinfo.operators()), SEEDED_OPERATORS)) >= 0.77


@pytest.mark.conformance
def test_every_operator():
    assert share_right(opinfo.operators()) >= 0.859
