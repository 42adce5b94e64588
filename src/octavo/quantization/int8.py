"""The default recipe: int8 weights for each output channel, and 8-bit activations scaled for each token."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from octavo.errors import OctavoError
from octavo.formats import INT8_CHANNEL, UINT8_TOKEN
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Cast, Graph, Node
from octavo.graph.ops.attention import INT8_CASTS
from octavo.quantization.observe import Observations, Prepare, Sample, observe
from octavo.quantization.smoothing import Smoothing, int8_noise, propose_smoothing

# Shares of a layer's own output power. One that loses more stays in float.
_MOST_LINEAR_NOISE = 10 ** (-20 / 10)
_MOST_ATTENTION_NOISE = 10 ** (-30 / 10)

_TINY_HEAD_OUTPUTS = 32
_TINY_TABLE_ROWS = 16  # such as segment embeddings, whose error every token would share
_UNEVEN_COLUMNS = 30
_DEEPEST = 65536  # past this, sums of codes could overflow 32 bits


def quantize_int8(graph: Graph, samples: Iterable[Sample], prepare: Prepare) -> tuple[Graph, dict[str, float]]:
    """Smooths only with representative samples, and uses int8 attention only where samples show that it is safe.

    Also returns, for each int8 layer that was measured, the share of its own output's power that is error.
    """
    layers = _layers_to_quantize(graph)
    # Int8 attention takes its scales from the whole sequence, through which a causal model would see ahead.
    attentions = [node.name for node in graph.nodes_of("attention") if not node.attrs["causal"]]
    observed = observe(graph, dict.fromkeys(layer.operands[0] for layer in layers), attentions, samples, prepare)

    quantizer = _Quantizer(graph)
    for group in _sharing_groups(layers):
        quantizer.quantize_linears(group, observed)
    for node in graph.nodes_of("embedding"):
        quantizer.quantize_lookup(node)
    if any(channels.count for channels in observed.channels.values()):
        for name, noise in observed.attention_noise.items():
            if noise <= _MOST_ATTENTION_NOISE:
                quantizer.changed[name] = replace(graph.producers[name], casts=INT8_CASTS)
                quantizer.noise[name] = noise
    return quantizer.result(), quantizer.noise


def _layers_to_quantize(graph: Graph) -> list[Node]:
    """All linear layers but tiny heads, which cost no time and whose error no later layer averages out."""
    layers = [node for node in graph.nodes_of("linear") if all(name in graph.constants for name in node.operands[1:])]
    weights = {layer.name: graph.constants[layer.operands[1]] for layer in layers}
    inner = graph.ancestors(layer.operands[0] for layer in layers)
    total = sum(weight.size for weight in weights.values())

    def is_tiny_head(name: str) -> bool:
        return name not in inner and len(weights[name]) <= _TINY_HEAD_OUTPUTS and weights[name].size * 20 <= total

    return [layer for layer in layers if not is_tiny_head(layer.name) and weights[layer.name].shape[1] <= _DEEPEST]


def _sharing_groups(layers: Sequence[Node]) -> list[list[Node]]:
    """Layers that share an input or a weight must share their smoothing. Q, K and V then stay one product."""
    groups: list[list[Node]] = []
    for layer in layers:
        joined = [
            group for group in groups if any(set(other.operands[:2]) & set(layer.operands[:2]) for other in group)
        ]
        groups = [group for group in groups if group not in joined]
        groups.append([*(other for group in joined for other in group), layer])
    return groups


class _Quantizer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.builder = Builder.beside(graph)
        self.changed: dict[str, Node] = {}
        self.noise: dict[str, float] = {}
        self._weights: dict[str, tuple[str, Cast, str | None]] = {}  # float name -> codes, cast, what undoes smoothing

    def result(self) -> Graph:
        graph = self.graph
        for node in graph.nodes:
            self.builder.add(self.changed.get(node.name, node), merge=False)
        return self.builder.successor_to(graph)

    def quantize_linears(self, layers: Sequence[Node], observed: Observations) -> None:
        weights = {layer.operands[1]: self._finite(layer.operands[1]) for layer in layers}
        inputs = {layer.operands[0]: observed.channels[layer.operands[0]] for layer in layers}
        uses = [
            (rows, weights[layer.operands[1]])
            for layer in layers
            if (rows := inputs[layer.operands[0]].rows) is not None
        ]
        if not any(channels.count for channels in inputs.values()) and any(
            map(self._may_read_unscaled_features, layers)
        ):
            return
        smoothing = None
        if uses:
            options = [None, *filter(None, [propose_smoothing(list(inputs.values()), list(weights.values()))])]
            noise, smoothing = min(((int8_noise(uses, option), option) for option in options), key=lambda pair: pair[0])
            if noise > _MOST_LINEAR_NOISE:
                return
            self.noise.update({layer.name: noise for layer in layers})

        input_cast = Cast(UINT8_TOKEN)
        if smoothing is not None:
            stem = layers[0].operands[1]
            offset = self.builder.constant(smoothing.offset, f"{stem}:input_offset")
            input_cast = Cast(
                UINT8_TOKEN,
                offset=offset,
                multiplier=self.builder.constant(smoothing.multiplier, f"{stem}:input_multiplier"),
            )
        for name, weight in weights.items():
            self._store(name, weight if smoothing is None else smoothing.weight(weight), input_cast.multiplier)
        biases = {layer.inputs[1:]: layer.inputs[2] for layer in layers}
        if smoothing is not None:
            biases = {pair: self._smoothed_bias(smoothing, *pair) for pair in biases}
        for layer in layers:
            codes, weight_cast, _ = self._weights[layer.operands[1]]
            operands = (layer.inputs[0], codes, biases[layer.inputs[1:]])
            self.changed[layer.name] = replace(
                layer, inputs=operands, casts={"input": input_cast, "weight": weight_cast}
            )

    def quantize_lookup(self, node: Node) -> None:
        """A table that is tied to a linear layer shares that layer's smoothed codes, and undoes the smoothing."""
        table = node.operands[1]
        if table not in self.graph.constants or len(self.graph.constants[table]) <= _TINY_TABLE_ROWS or node.inputs[2]:
            return
        if table not in self._weights:
            self._store(table, self._finite(table), None)
        codes, cast, gain = self._weights[table]
        self.changed[node.name] = replace(node, inputs=(node.inputs[0], codes, gain), casts={"weight": cast})

    def _may_read_unscaled_features(self, layer: Node) -> bool:
        """A first layer with some far smaller weight columns is a sign of raw features that are far larger.

        Int8 would lose the others, and an example that is only a placeholder cannot show it.
        """
        graph = self.graph
        before = [graph.producers[name].op for name in graph.ancestors(layer.operands[:1]) if name in graph.producers]
        columns = np.abs(graph.constants[layer.operands[1]]).max(axis=0)
        uneven = ((columns > 0) & (columns * _UNEVEN_COLUMNS < np.median(columns))).any()
        return bool(uneven) and not {"linear", "norm", "embedding"}.intersection(before)

    def _finite(self, name: str) -> Array:
        if not np.isfinite(self.graph.constants[name]).all():
            raise OctavoError(f"the weight {name!r} holds NaN or infinity, which int8 cannot")
        return self.graph.constants[name]

    def _smoothed_bias(self, smoothing: Smoothing, weight: str | None, bias: str | None) -> str:
        constants = self.graph.constants
        folded = smoothing.bias(constants[weight or ""], None if bias is None else constants[bias])
        return self.builder.constant(folded, f"{bias or weight}:smoothed_bias")

    def _store(self, name: str, weight: Array, gain: str | None) -> None:
        scale, _ = INT8_CHANNEL.choose_scale(weight)
        codes = np.empty(weight.shape, np.int8)
        step = max(1, 2**18 // weight.shape[1])  # in slabs, to keep temporaries small beside a huge table
        for first in range(0, len(weight), step):
            codes[first : first + step] = INT8_CHANNEL.encode(weight[first : first + step], scale[first : first + step])
        cast = Cast(INT8_CHANNEL, self.builder.constant(scale[:, 0], f"{name}:scale"))
        self._weights[name] = (self.builder.constant(codes, f"{name}:codes"), cast, gain)
