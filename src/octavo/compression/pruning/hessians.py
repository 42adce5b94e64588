"""Estimates the loss's Hessian for each layer: how much a change to its weights would raise the loss.

The estimate is Kronecker-factored. A change D costs `trace(S D C D') / 2`, where C is the covariance of the layer's
inputs, and S, its *sensitivity*, that of the loss's gradient at its outputs. So it compares cuts across layers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from octavo.compression.pruning.layers import Layer
from octavo.compression.pruning.moments import Gram, Moments, multiplied
from octavo.compression.training.distillation import Distillation, real_rows
from octavo.compression.training.precision import as_float32, run_fast
from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.interop.pytorch.fx.eager import EagerGraph, as_tensor

_SHRINKAGE = 0.3  # towards outputs that all matter alike, which is the safer guess for inputs unlike the data
_WIDEST_IN_FULL = 2048


class Hessian(NamedTuple):
    """The two factors of a layer's Hessian.

    `sensitivity` is a matrix, or only its diagonal for a layer that widens, whose activation leaves little else.
    """

    inputs: Moments
    sensitivity: torch.Tensor

    @property
    def by_output(self) -> torch.Tensor:
        return self.sensitivity if self.sensitivity.ndim == 1 else self.sensitivity.diagonal()


def measure_hessians(
    model: EagerGraph,
    distillation: Distillation,
    layers: Sequence[Layer],
    batches: Iterable[Mapping[str, Array]],
    on_batch: Callable[[], None],
) -> dict[Layer, Hessian]:
    graph, device, random = model.graph, model.device, torch.Generator().manual_seed(0)
    nodes = {layer: [graph.producers[name] for name in layer.nodes if name in distillation.reached] for layer in layers}
    reads = {layer: repr([(node.input, node.attrs) for node in uses]) for layer, uses in nodes.items()}
    shapes = {layer: graph.constants[layer.weight].shape for layer in layers}
    inputs = {reads[layer]: Moments(shapes[layer][1], device) for layer in layers}
    squares = {layer: torch.zeros(shapes[layer][0], device=device) for layer in layers}
    grams = {
        layer: Gram(outputs, device)
        for layer, (outputs, depth) in shapes.items()
        if outputs <= min(1.5 * depth, _WIDEST_IN_FULL)
    }
    for layer in layers:
        model.constants[layer.weight] = as_tensor(graph.constants[layer.weight], device).requires_grad_()
    results = [node.name for uses in nodes.values() for node in uses]
    count = 0
    for batch in batches:
        wanted = [*distillation.outputs, *results, *(graph.producers[name].input for name in results)]
        values = run_fast(model, batch, wanted)
        probe = distillation.probe(batch, as_float32({name: values[name] for name in distillation.outputs}), random)
        if not probe.isfinite():
            raise OctavoError("the model gives NaN or infinity on some of the data")
        if not probe.requires_grad:
            raise OctavoError("pruning needs gradients, and no output of the model has any")
        found = torch.autograd.grad(probe, [values[name] for name in results], materialize_grads=True)
        gradients, seen, count = dict(zip(results, found, strict=True)), set(), count + 1
        for layer, uses in nodes.items():
            for node in uses:
                rows = real_rows(graph, batch, gradients[node.name]).float()
                squares[layer] += rows.square().sum(0)
                if layer in grams:
                    grams[layer].add(rows)
                if (reads[layer], node.input) not in seen:
                    seen.add((reads[layer], node.input))
                    # Rows that the loss depends on count more. All count a little, or too few would count at all.
                    pull = rows.norm(dim=1)
                    x = real_rows(graph, batch, multiplied(node, values[node.input].detach())).float()
                    inputs[reads[layer]].add(x, 0.5 + pull / pull.mean().clamp(min=1e-30))
        on_batch()
    totals = {layer: grams.pop(layer).total() if layer in grams else squares[layer] for layer in layers}
    return {layer: Hessian(inputs[reads[layer]], _shrunk(total / count)) for layer, total in totals.items()}


def _shrunk(sensitivity: torch.Tensor) -> torch.Tensor:
    diagonal = sensitivity if sensitivity.ndim == 1 else sensitivity.diagonal()
    even = _SHRINKAGE * diagonal.mean().clamp(min=1e-30)
    sensitivity *= 1 - _SHRINKAGE
    diagonal += even
    return sensitivity
