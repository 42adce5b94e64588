"""A quantized model as the training loop sees it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch

from octavo.compression.training.examples import Batch
from octavo.compression.training.loop import step_size
from octavo.compression.training.precision import run_fast
from octavo.formats import SAME, Integer
from octavo.graph.coarse import exact_form
from octavo.graph.ir import Cast, Graph, Trait
from octavo.interop.pytorch.fx.eager import EagerGraph, Tensors, as_tensor
from octavo.interop.pytorch.simulation.weights import LOG_GAIN, Start, TrainableWeights, without_codes
from octavo.runtime import Engine
from octavo.runtime.lowering.narrowing import compute_only_used_tokens

# Rates, as multiples of pruning's. A code that changes adds noise, so what is continuous may move faster.
_FOR_CODES, _FOR_SCALES, _FOR_FLOATS = 3.0, 10.0, 4.0


def _is_fine(cast: Cast) -> bool:
    return cast.scale is None and isinstance(cast.format.grid, Integer) and cast.format.grid.bits >= 8


def _for_training(graph: Graph) -> Graph:
    """The graph without the activations' dynamic 8-bit casts and coarse functions, which would double a step's time.

    Their error is noise that no weight can learn to make up for. Smoothing and rotation stay.
    """
    nodes = []
    for node in graph.nodes:
        casts = {slot: replace(cast, format=SAME) if _is_fine(cast) else cast for slot, cast in node.casts.items()}
        casts = {slot: cast for slot, cast in casts.items() if cast.format != SAME or cast.offset}
        nodes.append(replace(exact_form(node) or node, casts=casts))
    return compute_only_used_tokens(replace(graph, nodes=tuple(nodes)))


def _step_sizes(graph: Graph, simulated: TrainableWeights) -> Iterator[tuple[str, float]]:
    """The step size of each constant that is trained.

    A table is not trained: most of its rows are never seen, and it is slow to round.
    """
    for node in graph.nodes:
        if (node.has(Trait.GEMM) or node.op == "norm") and (weight := simulated.by_constant.get(node.weight or "")):
            values = simulated.get_parameter(weight.key()).detach().cpu().numpy()
            size = float(np.abs(values).mean()) if node.op == "norm" else step_size(values)
            for name in filter(simulated.by_constant.__contains__, node.parameters):
                is_rounded = name in graph.codes or (name == node.weight and node.op != "norm")
                yield name, size * (_FOR_CODES if is_rounded else _FOR_FLOATS)


class _OnKernels:
    """A graph that the engine runs, so that what is judged is what users will get."""

    def __init__(self, graph: Graph, threads: int | None, device: torch.device) -> None:
        self._engine, self._device = Engine(graph, threads), device

    def run(self, inputs: Batch, wanted: Iterable[str]) -> Tensors:
        found = self._engine.plan({name: name for name in wanted}).run(inputs)
        return {name: as_tensor(array, self._device) for name, array in found.items()}


class RoundedLearner:
    """Trains the layers' codes, scales and biases, and the norms."""

    def __init__(self, graph: Graph, starts: Mapping[str, Start], threads: int | None, device: torch.device) -> None:
        self._graph, self._threads, self._device = graph, threads, device
        self._simulated = simulated = TrainableWeights(graph, starts).to(device)
        runnable = _for_training(without_codes(graph))
        self._model = EagerGraph(runnable, device, lean=not any(node.casts for node in runnable.nodes_of("attention")))
        self._trained, parameters = dict(_step_sizes(graph, simulated)), dict(simulated.named_parameters())
        self.step_sizes: dict[str, float] = {}
        for name, size in self._trained.items():
            weight = simulated.by_constant[name]
            sizes = {weight.key(): size, weight.key(LOG_GAIN): _FOR_SCALES}
            self.step_sizes |= {key: size for key, size in sizes.items() if key in parameters}
        self.weights = {key: parameters[key] for key in self.step_sizes}
        with torch.no_grad():
            self._model.constants |= simulated.rounded(simulated.by_constant.keys() - self._trained.keys())

    def run(self, inputs: Batch, wanted: Iterable[str]) -> Tensors:
        return run_fast(self._model, inputs, wanted, self._simulated.rounded(self._trained))

    def constrain(self) -> None:
        """Rounding and masks are part of each pass, so any weights will do."""

    def graph_with(self, weights: Tensors) -> Graph:
        return self._simulated.written_into(self._graph, weights)

    def with_weights(self, weights: Tensors) -> _OnKernels:
        return _OnKernels(self.graph_with(weights), self._threads, self._device)
