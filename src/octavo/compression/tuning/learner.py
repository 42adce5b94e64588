"""A quantized model as the training loop sees it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from octavo.compression.training.examples import Batch
from octavo.compression.training.loop import step_size
from octavo.compression.training.precision import run_fast
from octavo.formats import Integer
from octavo.graph.coarse import exact_form
from octavo.graph.ir import Cast, Graph, Trait
from octavo.interop.pytorch.fx.eager import EagerGraph, Tensors, as_tensor
from octavo.interop.pytorch.simulation.weights import LOG_GAIN, Start, TrainableWeights, without_codes
from octavo.runtime import Engine
from octavo.runtime.lowering.narrowing import compute_only_used_tokens

E = lambda k, d: float(os.environ.get(k, d))


def _is_fine(cast: Cast) -> bool:
    return cast.scale is None and isinstance(cast.format.grid, Integer) and cast.format.grid.bits >= 8


def _for_training(graph: Graph) -> Graph:
    """The graph without the activations' dynamic 8-bit casts and coarse functions, which would double a step's time.

    Their error is noise that no weight can learn to make up for. Smoothing and rotation stay.
    """
    from octavo.formats import SAME

    nodes = []
    for node in graph.nodes:
        casts = {slot: replace(cast, format=SAME) if _is_fine(cast) else cast for slot, cast in node.casts.items()}
        casts = {slot: cast for slot, cast in casts.items() if cast.format != SAME or cast.offset}
        nodes.append(replace(exact_form(node) or node, casts=casts))
    return compute_only_used_tokens(replace(graph, nodes=tuple(nodes)))


class _OnKernels:
    """A graph that the engine runs, so that what is judged is what users will get."""

    def __init__(self, graph: Graph, threads: int | None, device: torch.device) -> None:
        self._engine, self._device = Engine(graph, threads), device

    def run(self, inputs: Batch, wanted: Iterable[str]) -> Tensors:
        found = self._engine.plan({name: name for name in wanted}).run(inputs)
        return {name: as_tensor(array, self._device) for name, array in found.items()}


class RoundedLearner:
    def __init__(self, graph: Graph, starts: Mapping[str, Start], threads: int | None, device: torch.device) -> None:
        self._graph, self._threads, self._device = graph, threads, device
        if E("CENTRE", 0):
            starts = {k: s._replace(unrounded=None) for k, s in starts.items()}
        self._simulated = simulated = TrainableWeights(graph, starts).to(device)
        runnable = _for_training(without_codes(graph))
        has_inner_casts = any(node.casts for node in runnable.nodes_of("attention"))
        self._model = EagerGraph(runnable, device, lean=not has_inner_casts)
        self.weights, self.step_sizes = Tensors(), dict[str, float]()
        self._trained = set()
        for node in graph.nodes:
            if (
                node.has(Trait.GEMM)
                or node.op == "norm"
                or (node.op == "embedding" and (E("TABLE", 0) or node.weight not in graph.codes))
            ):
                for name in [node.weight] if node.op == "embedding" else node.parameters:
                    if weight := simulated.by_constant.get(name):
                        tensors = simulated.tensors_of(weight)
                        first = (
                            simulated.tensors_of(simulated.by_constant[node.weight])[
                                simulated.by_constant[node.weight].key()
                            ]
                            .detach()
                            .cpu()
                            .numpy()
                        )
                        size = step_size(first) if node.op != "norm" else float(abs(first).mean())
                        self._trained.add(name)
                        mult = E("W", 1) if name in graph.codes else E("N", 1) if node.op == "norm" else E("B", 1)
                        if node.op == "embedding" and name in graph.codes:
                            mult = E("TABLE", 0)
                        self.weights[weight.key()], self.step_sizes[weight.key()] = tensors[weight.key()], size * mult
                        if weight.key(LOG_GAIN) in tensors:
                            self.weights[weight.key(LOG_GAIN)], self.step_sizes[weight.key(LOG_GAIN)] = (
                                tensors[weight.key(LOG_GAIN)],
                                E("S", 1),
                            )
        with torch.no_grad():
            self._model.constants |= simulated.rounded(simulated.by_constant.keys() - self._trained)

    def run(self, inputs: Batch, wanted: Iterable[str]) -> Tensors:
        return run_fast(self._model, inputs, wanted, self._simulated.rounded(self._trained))

    def constrain(self) -> None:
        pass

    def graph_with(self, weights: Tensors) -> Graph:
        return self._simulated.written_into(self._graph, weights) if weights else self._graph

    def with_weights(self, weights: Tensors) -> _OnKernels:
        return _OnKernels(self.graph_with(weights), self._threads, self._device)
