"""Measures of agreement."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

from octavo.graph.ir import Array


def spearman(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Spearman's rank correlation, or None where it is undefined, as when one side is constant."""

    def ranks(values: Sequence[float]) -> Array:
        _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
        return (np.cumsum(counts) - counts / 2)[group]  # ties share their mean rank

    if min(len(set(first)), len(set(second))) < 2:
        return None
    return float(np.corrcoef(ranks(first), ranks(second))[0, 1])


def f1(right: int, predicted: int, expected: int) -> float:
    return 2 * right / (predicted + expected) if predicted + expected else 1.0


def answer_words(answer: str) -> list[str]:
    """An answer's words as SQuAD compares them: without case, punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(str.maketrans("", "", string.punctuation))).split()


def answer_f1(answer: str, expected: str) -> float:
    ours, theirs = Counter(answer_words(answer)), Counter(answer_words(expected))
    return f1((ours & theirs).total(), ours.total(), theirs.total())


def ndcg_at_10(scores: Array, relevant: Sequence[int]) -> float:
    """nDCG@10 of scores [queries, passages], with one relevant passage a query. Ties count against it."""
    of_relevant = scores[np.arange(len(scores)), relevant]
    ahead = (~(scores < of_relevant[:, None])).sum(axis=1) - 1
    return float(np.where(ahead < 10, 1 / np.log2(ahead + 2), 0).mean())
