"""How close a compiled model's answers are to the float model's, in the terms of its task."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from octavo.data.samples.comparison import SideBySide
from octavo.graph.ir import Array, Graph
from octavo.runtime import Engine
from octavo.storage.task_settings import EMBEDDING, TOKEN_VECTORS, TaskSettings
from octavo.support.lazy_array import slabs
from octavo.support.noise import MOST_DECIBELS, SignalAndNoise
from octavo.tasks.registry import task_class
from octavo.tasks.task import Role


@dataclass(frozen=True)
class Fidelity:
    """A compiled model's closeness to the float one.

    Signal-to-noise is in dB, for the worst of the outputs that the task reads. A task has only some of the rest.
    """

    sqnr: float
    worst_item_sqnr: float  # that item's error, against the items' mean signal
    items: int
    mean_cosine: float | None = None  # of an embedder's vectors
    worst_cosine: float | None = None
    changed_answers: int | None = None
    answers: int | None = None
    answer_kind: str | None = None
    kl: float | None = None  # from the float model's distribution of tokens, in nats a token
    worst_item_kl: float | None = None
    top1_agreement: float | None = None

    @property
    def in_task_terms(self) -> str | None:
        if self.worst_cosine is not None:
            return f"cosine with the float vectors is {self.mean_cosine:.5f}, and {self.worst_cosine:.5f} at worst"
        if self.kl is not None:
            return (
                f"KL divergence is {self.kl:.2g} a token, and {self.worst_item_kl:.2g} on the worst item; "
                f"top-1 agreement is {self.top1_agreement:.1%}"
            )
        return None if self.answers is None else f"{self.changed_answers} of {self.answers} {self.answer_kind} changed"


class ItemNoise:
    """Each item's error in each output, as a share of that output's mean power over all the items."""

    def __init__(self) -> None:
        self._sums: dict[str, list[tuple[SignalAndNoise, int]]] = defaultdict(list)

    def add(self, output: str, reference: Array, other: Array) -> None:
        total = SignalAndNoise()
        for parts in zip(slabs(reference.reshape(-1, 1)), slabs(other.reshape(-1, 1)), strict=True):
            total.add(*parts)
        self._sums[output].append((total, max(1, reference.size)))

    @property
    def decibels(self) -> float:
        """The signal-to-noise of all the items together, in their worst output."""
        return min(
            (
                SignalAndNoise(sum(one.signal for one, _ in sums), sum(one.noise for one, _ in sums)).decibels
                for sums in self._sums.values()
            ),
            default=MOST_DECIBELS,
        )

    @property
    def by_item(self) -> list[float]:
        """Each item's signal-to-noise in dB, worst first."""
        found: dict[int, float] = {}
        for sums in self._sums.values():
            power = sum(one.signal for one, _ in sums) / sum(size for _, size in sums)
            for item, (one, size) in enumerate(sums):
                found[item] = min(found.get(item, MOST_DECIBELS), SignalAndNoise(power, one.noise / size).decibels)
        return sorted(found.values()) or [MOST_DECIBELS]


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def divergences(reference: Array, other: Array) -> Array:
    """The KL divergence from each row's softmax to the other's, in nats."""
    found = []
    for parts in zip(slabs(reference), slabs(other), strict=True):
        exact, rounded = (log_softmax(part.astype(np.float64)) for part in parts)
        found.append(np.where(np.isneginf(exact), 0, np.exp(exact) * (exact - rounded)).sum(axis=-1))
    return np.concatenate(found).clip(0) if found else np.zeros(0)


class _Pooling:
    """An embedder's vectors, or those of a multi-vector model's real tokens, from the source's outputs."""

    def __init__(self, graph: Graph, output: str) -> None:
        self._values = {name: value for name, value in graph.outputs.items() if value in graph.producers}
        given = [*graph.inputs, *dict.fromkeys(self._values.values())]
        self._plan = Engine(graph.extract({EMBEDDING: graph.extra_outputs[output]}, given), 1).plan()

    def __call__(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Array:
        found = self._plan.run({**inputs, **{value: outputs[name] for name, value in self._values.items()}})[EMBEDDING]
        return found if found.ndim == 2 else found[inputs.get("attention_mask", np.ones(found.shape[:2])) != 0]


def _cosines(first: Array, second: Array) -> list[float]:
    first, second = first.astype(np.float64), second.astype(np.float64)
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    cosines = np.where((first == second).all(axis=1), 1, np.nan_to_num((first * second).sum(axis=1) / norms))
    return cosines.clip(-1, 1).tolist()


def measure_fidelity(
    exact: Graph, rounded: Graph, settings: TaskSettings | None, runs: Iterable[SideBySide]
) -> Fidelity:
    task = settings.task if settings else None
    kind, noise = task_class(task), ItemNoise()
    vectors = EMBEDDING if kind.pools else TOKEN_VECTORS if kind.role is Role.MULTI_VECTOR else None
    poolings = (_Pooling(exact, vectors), _Pooling(rounded, vectors)) if vectors else None
    cosines: list[float] = []
    tokens: list[Array] = []  # each item's divergences
    changed: list[bool] = []
    scores: list[tuple[float, float]] = []
    with np.errstate(all="ignore"):
        for run in runs:
            if poolings:
                cosines += _cosines(poolings[0](run.inputs, run.theirs), poolings[1](run.inputs, run.ours))
            for item in run.items:
                for name, pair in item.items():
                    noise.add(name, *pair)
                theirs, ours = next(iter(item.values()))
                if task is None or kind.pools or kind.embeds or not theirs.size:
                    continue
                if kind.label_count == 1 or (kind.has_labels and theirs.shape[-1] == 1):
                    scores.append((theirs.mean(), ours.mean()))
                    continue
                if settings and settings.activation == "sigmoid":  # each label is an answer of its own
                    changed += np.ravel((theirs > 0) != (ours > 0)).tolist()
                    continue
                changed += np.any([np.ravel(a.argmax(-1) != b.argmax(-1)) for a, b in item.values()], axis=0).tolist()
                if kind.is_causal or kind.needs_mask:
                    tokens.append(divergences(theirs, ours))
    ranked = noise.by_item
    whole = Fidelity(noise.decibels, ranked[0], len(ranked))
    if cosines:
        return replace(whole, mean_cosine=float(np.mean(cosines)), worst_cosine=min(cosines))
    if tokens:
        kl, worst = float(np.concatenate(tokens).mean()), float(max(item.mean() for item in tokens))
        return replace(whole, kl=kl, worst_item_kl=worst, top1_agreement=1 - float(np.mean(changed)))
    if scores:
        before, after = (np.sign(np.subtract.outer(side, side)) for side in np.transpose(scores))
        changed = (before != after)[np.triu_indices(len(scores), 1)].tolist()
    noun = "orders of two items" if scores else "labels of tokens" if kind.per_token and kind.has_labels else "answers"
    return replace(whole, changed_answers=sum(changed), answers=len(changed), answer_kind=noun) if changed else whole
