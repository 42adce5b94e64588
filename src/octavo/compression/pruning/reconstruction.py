"""Sequential reconstruction: each layer in turn is fitted, on the pruned model's inputs, to the original's results.

So a layer makes up for the cuts before it as well as its own. Where its result joins a residual stream, it aims at the
original's stream, and takes out the error that the stream has gathered.
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from octavo.compression.pruning.layers import Layer
from octavo.compression.pruning.moments import Moments, multiplied
from octavo.compression.pruning.patterns import Pattern
from octavo.compression.pruning.streams import Stream
from octavo.compression.pruning.student import Student
from octavo.compression.training.distillation import real_rows, residual_sum
from octavo.compression.training.precision import rounded_factors
from octavo.errors import OctavoError
from octavo.graph.ir import Array, Graph
from octavo.interop.pytorch.fx.eager import EagerGraph, as_tensor
from octavo.quantization.second_order import Factor, damping, thinned


class _Aim(NamedTuple):
    """What one use of a layer should give: the original's `target`, less the pruned model's `residual`."""

    input: str
    target: str
    residual: str | None


def steps_of(graph: Graph, layers: Sequence[Layer]) -> list[list[Layer]]:
    """The layers in the order that they run. Those that read the same rows go together."""
    steps: dict[str, list[Layer]] = {}
    for layer in layers:
        nodes = [graph.producers[name] for name in layer.nodes]
        is_alone = residual_sum(graph, nodes[0]) is not None  # it must wait for what it is added to
        steps.setdefault(repr([is_alone and layer.weight, [(node.input, node.attrs) for node in nodes]]), []).append(
            layer
        )
    return list(steps.values())


def work_of(graph: Graph, layers: Sequence[Layer], tokens: int, patterns: Mapping[Layer, Pattern]) -> float:
    """Roughly how long reconstructing takes, in weights times tokens."""
    return sum(_measuring_work(graph, [layer], tokens) + _solving_work(graph, layer, patterns) for layer in layers)


def _measuring_work(graph: Graph, step: Sequence[Layer], tokens: float) -> float:
    return tokens * sum(graph.constants[layer.weight].size for layer in step)


def _solving_work(graph: Graph, layer: Layer, patterns: Mapping[Layer, Pattern]) -> float:
    weight = graph.constants[layer.weight]
    return weight.size * sum(weight.shape) * (8 if layer in patterns else 0.3)


@dataclass(frozen=True)
class Reconstruction:
    """Fits a pruned model's layers in turn to the original's results.

    `patterns` are for the layers that get zeros, and `sensitivities` say which of their outputs matter.
    """

    batches: Sequence[Mapping[str, Array]]
    tokens: int
    patterns: Mapping[Layer, Pattern]
    sensitivities: Mapping[Layer, torch.Tensor]
    device: torch.device
    on_work: Callable[[float], None]

    def run(self, student: Student, steps: Sequence[Sequence[Layer]]) -> Iterator[Student]:
        """The student after each step. One that is resumed is given the steps that are left."""
        teacher = EagerGraph(student.original, self.device)
        with tempfile.TemporaryDirectory(prefix="octavo-") as folder:
            streams = [Stream(self.batches, Path(folder, name)) for name in ("ours", "theirs")]
            for step in steps:
                with torch.no_grad():
                    moments = self._measure(student, teacher, step, streams)
                    student = student.with_weights(self._solve(student, step, moments))
                yield student

    def _measure(
        self,
        student: Student,
        teacher: EagerGraph,
        step: Sequence[Layer],
        streams: Sequence[Stream],
    ) -> Moments:
        graph = student.graph
        aims = {layer: [_aim(student, name) for name in layer.nodes] for layer in step}
        every = [aim for uses in aims.values() for aim in uses]
        read = [name for aim in every for name in (aim.input, aim.residual) if name]
        ours = streams[0].advance(EagerGraph(graph, self.device), read)
        theirs = streams[1].advance(teacher, [aim.target for aim in every])
        moments = Moments(graph.constants[step[0].weight].shape[1], self.device)
        kept = {layer: as_tensor(student.places(layer)[0], self.device) for layer in step}
        for batch, seen, expected in zip(self.batches, ours, theirs, strict=True):
            rows = functools.partial(real_rows, graph, batch)
            for use, name in enumerate(step[0].nodes):
                results = {}
                for layer in step:
                    aim = aims[layer][use]
                    target = expected[aim.target]
                    target = target if len(kept[layer]) == target.shape[-1] else target.index_select(-1, kept[layer])
                    results[layer.weight] = rows(target if aim.residual is None else target - seen[aim.residual])
                node = graph.producers[name]
                moments.add(rows(multiplied(node, seen[node.input])), **results)
            self.on_work(_measuring_work(student.original, step, self.tokens / len(self.batches)))
        streams[0].forget_after([name for layer in step for name in layer.nodes])
        return moments

    def _solve(self, student: Student, step: Sequence[Layer], moments: Moments) -> dict[str, Array]:
        if not (moments.count and moments.mean.isfinite().all()):
            raise OctavoError(f"the data gives {step[0].path} no inputs, or NaN or infinity among them")
        found = {}
        for is_centred in {layer.bias is not None for layer in step}:
            covariance = moments.covariance(is_centred)
            added = damping(covariance.diagonal(), moments.count)
            covariance.diagonal().add_(added)
            root, inputs = (
                torch.linalg.cholesky(covariance),
                functools.cache(functools.partial(Factor, torch, covariance)),
            )
            for layer in (layer for layer in step if (layer.bias is not None) == is_centred):
                old, node = student.graph.constants, student.graph.producers[layer.nodes[0]]
                mean, crossed = moments.with_result(layer.weight, is_centred)
                if node.bias in old and not is_centred:  # a bias that stays as it is
                    crossed.addr_(as_tensor(old[node.bias or ""], self.device), moments.mean, alpha=-1)
                # Least squares, damped towards the old weights.
                weight = torch.cholesky_solve((crossed + as_tensor(old[layer.weight], self.device) * added).T, root).T
                if layer in self.patterns:
                    with rounded_factors():
                        weight = thinned(weight, inputs(), self._outputs(student, layer), self.patterns[layer])
                self.on_work(_solving_work(student.original, layer, self.patterns))
                found[layer.weight] = weight.contiguous().cpu().numpy()
                if layer.bias is not None:
                    found[layer.bias] = (mean - weight @ moments.mean).cpu().numpy()
        return found

    def _outputs(self, student: Student, layer: Layer) -> Factor:
        rows, sensitivity = as_tensor(student.places(layer)[0], self.device), self.sensitivities[layer]
        return Factor(torch, sensitivity[rows] if sensitivity.ndim == 1 else sensitivity[rows][:, rows])


def _aim(student: Student, name: str) -> _Aim:
    node = student.graph.producers[name]
    total = residual_sum(student.graph, node)
    if total is None:
        return _Aim(node.input, name, None)
    return _Aim(node.input, total.name, next(x for x in total.operands if name not in student.graph.ancestors([x])))
