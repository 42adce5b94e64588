"""What each cut would save, timed on the real kernels with inputs like the user's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from octavo.compression.pruning.allocation import Part
from octavo.compression.pruning.layers import Layer
from octavo.compression.pruning.scope import Knob
from octavo.compression.pruning.survey import Survey
from octavo.formats.codes import BLOCK_ROWS
from octavo.graph.ir import Array, Graph, Trait
from octavo.runtime import Engine
from octavo.runtime.plan import Plan

_TIMED_SPARSITIES = 0.4, 0.85
_ROUNDS = 5
_WORTH_IT = 0.9  # of the dense product's time


def thinned_codes(graph: Graph, sparsity: float) -> Graph:
    """An int8 graph with this share of each linear layer's smallest blocks zero. It is good only for timing."""
    codes = dict(graph.codes)
    for name in {layer.weight for layer in graph.nodes_of("linear")} & codes.keys():
        if codes[name].bits == 8 and codes[name].shape[0] % BLOCK_ROWS == 0:
            blocks = codes[name].data.view(np.int8).reshape(-1, BLOCK_ROWS, codes[name].length)
            sizes = np.square(blocks, dtype=np.int32).sum(axis=1, keepdims=True)
            kept = blocks * (sizes >= np.quantile(sizes, sparsity))
            codes[name] = replace(codes[name], data=kept.view(np.uint8).reshape(codes[name].data.shape))
    return replace(graph, codes=codes)


def parts_by_time(
    graph: Graph, survey: Survey, inputs: Sequence[Mapping[str, Array]], threads: int
) -> list[Part[Knob]]:
    """The time of each node of a quantized graph, and what each knob does to it."""
    layers = [knob for knob in survey.curves if isinstance(knob, Layer)]
    engines = [Engine(graph, threads)]
    engines += [Engine(thinned_codes(graph, share), threads, sparse=True) for share in _TIMED_SPARSITIES if layers]
    dense, *sparse = _node_seconds([engine.plan() for engine in engines], inputs)
    zeros = {}
    for layer in layers:
        before, denser, sparser = (sum(times[node] for node in layer.nodes) for times in (dense, *sparse))
        slope = min(0.0, sparser - denser) / (_TIMED_SPARSITIES[1] - _TIMED_SPARSITIES[0])
        shares = survey.curves[layer].shares
        ratios = np.maximum(denser + slope * (shares - _TIMED_SPARSITIES[0]), sparser / 2) / max(before, 1e-12)
        zeros[layer] = np.where((ratios < _WORTH_IT) & (shares > 0), ratios, 1.0)
    return [survey.part(node, seconds, zeros) for node, seconds in dense.items()]


def _node_seconds(plans: Sequence[Plan], inputs: Sequence[Mapping[str, Array]]) -> list[dict[str, float]]:
    """The plans take turns, and each step counts with its best time, since noise only ever adds."""
    timings = [np.zeros((len(inputs), _ROUNDS, len(plan.lowered.steps))) for plan in plans]
    for turn in range(_ROUNDS):
        for plan, seconds in zip(plans, timings, strict=True):
            for index, one in enumerate(inputs):
                plan.run(one, seconds=seconds[index, turn])
    return [_by_node(plan, seconds.min(1).sum(0)) for plan, seconds in zip(plans, timings, strict=True)]


def _by_node(plan: Plan, seconds: Array) -> dict[str, float]:
    """A step's time goes to its layers by their widths, or if it has none, to its nodes alike."""
    graph, found = plan.lowered.graph, defaultdict[str, float](float)
    for step, taken in zip(plan.lowered.steps, seconds.tolist(), strict=True):
        nodes = [graph.producers[name] for name in step.nodes]
        widths = {
            node.name: graph.stored[node.weight].shape[0]
            for node in nodes
            if node.has(Trait.GEMM) and node.weight in graph.stored
        }
        widths = widths or dict.fromkeys(step.nodes or ("",), 1)
        for name, width in widths.items():
            found[name] += taken * width / sum(widths.values())
    return found
