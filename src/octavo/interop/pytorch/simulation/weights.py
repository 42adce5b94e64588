"""A graph's weights as parameters, which are rounded on their way into each forward pass.

A weight that the graph has as codes becomes a latent float tensor. Its codes are that tensor rounded by the scales that
compiling chose, and their gradient goes straight through to it. What the codes are multiplied by may move too: it is
those scales times the exponential of a parameter, so that any optimizer keeps it positive.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.errors import OctavoError
from octavo.formats import Codes, Format, Scaled, Scaling
from octavo.graph.builder import Builder
from octavo.graph.casts import PARAMETER_SLOTS, apply_cast, bound_format, slots_of, stored_scaling, value_in
from octavo.graph.ir import Array, Cast, Graph, Node
from octavo.graph.stored_casts import store_scaling
from octavo.interop.pytorch.fx.eager import Tensors
from octavo.interop.pytorch.fx.operators import straight_through
from octavo.interop.pytorch.fx.rounding import blocks_of, joined, kept_scale, quantize_scaled


class Start(NamedTuple):
    """What compiling knew of a weight: its values before rounding, and for a sparse one, which of them may change."""

    unrounded: Array | None = None
    kept: Array | None = None


@dataclass(frozen=True)
class Weight:
    """Where one constant's tensors are: under the submodule at `path`, by names that begin with `name`."""

    path: str
    name: str
    format: Format | None  # None if the graph has it in float

    def key(self, part: str = "") -> str:
        return f"{self.path}.{self.name}{part}".lstrip(".")


SCALE, ZERO_POINT, LOG_GAIN, MASK = "_scale", "_zero_point", "_log_gain", "_mask"
_AFFINE = {"mul": "weight", "div": "weight", "add": "bias"}


def _coded_slots(graph: Graph, node: Node) -> dict[str, str]:
    return {slot: value for slot in node.casts if (value := value_in(node, slot)) and value in graph.codes}


def without_codes(graph: Graph) -> Graph:
    """The graph with an empty float constant in the place of each one's codes, whose values must then be given."""
    nodes = tuple(
        replace(node, casts={slot: cast for slot, cast in node.casts.items() if slot not in _coded_slots(graph, node)})
        for node in graph.nodes
    )
    empty = {name: np.broadcast_to(np.float32(0), codes.shape) for name, codes in graph.codes.items()}
    return replace(graph, nodes=nodes, constants={**graph.constants, **empty}, codes={}).pruned()


def _is_vector(values: Array) -> bool:
    return values.size > 1 and values.size in values.shape


def _trainable(graph: Graph, others: Collection[str]) -> Iterator[tuple[str, str, Cast | None]]:
    """Each constant that training may change, with its name in a module, and the cast that decodes it."""
    owners = {name.rpartition(".")[0] for name in others} - {""}
    for node in graph.nodes:
        coded = {value: node.casts[slot] for slot, value in _coded_slots(graph, node).items()}
        slots = {value_in(node, slot): slot for slot in PARAMETER_SLOTS if slot in slots_of(node)}
        for value in node.operands:
            if value in graph.stored and (value in slots or value in coded):
                yield value, f"{node.origin.module}.{slots.get(value, 'values')}", coded.get(value)
            elif value in graph.constants and graph.types[value].dtype == "float32":
                if value in others:
                    yield value, value, None
                elif node.kind in _AFFINE and node.origin.module in owners and _is_vector(graph.constants[value]):
                    yield value, f"{node.origin.module}.{_AFFINE[node.kind]}", None  # a pass reshaped and renamed it


def _holder(root: torch.nn.Module, wanted: str) -> tuple[torch.nn.Module, str, str]:
    """The submodule for a tensor of about this name, with its path, and a name that is free in it."""
    *parents, name = (re.sub(r"\W", "_", part) for part in wanted.split(".") if part)
    holder, path = root, []
    for part in parents:
        while hasattr(holder, part) and part not in holder._modules:
            part += "_"
        if part not in holder._modules:
            holder.add_module(part, torch.nn.Module())
        holder = holder._modules[part]
        path.append(part)
    while hasattr(holder, name):
        name += "_"
    return holder, ".".join(path), name


class TrainableWeights(torch.nn.Module):  # type: ignore[misc]
    """The weights and biases of a graph's layers, and its `others` constants, under the source's module paths."""

    def __init__(self, graph: Graph, starts: Mapping[str, Start], others: Collection[str] = ()) -> None:
        super().__init__()
        self._weights: dict[str, Weight] = {}
        for constant, wanted, cast in _trainable(graph, others):
            if constant not in self._weights:
                self._add(graph, constant, wanted, cast, starts.get(constant, Start()))

    def _add(self, graph: Graph, constant: str, wanted: str, cast: Cast | None, start: Start) -> None:
        holder, path, name = _holder(self, wanted)
        stored, format = graph.stored[constant], bound_format(cast, graph.stored) if cast else None
        values = torch.tensor(np.asarray(apply_cast(stored, cast, graph.stored) if cast else stored))
        weight = self._weights[constant] = Weight(path, name, format)
        holder.register_parameter(name, torch.nn.Parameter(values))
        if start.kept is not None:
            holder.register_buffer(name + MASK, torch.tensor(start.kept))
        scaling = cast and stored_scaling(cast, graph.stored, stored)
        for part, array in zip((SCALE, ZERO_POINT), scaling or (), strict=False):
            holder.register_buffer(name + part, None if array is None else torch.tensor(array[..., None]))
        if scaling and isinstance(format, Scaled):
            gains = torch.zeros(scaling.scale[:: format.rows].shape)[..., None]
            holder.register_parameter(name + LOG_GAIN, torch.nn.Parameter(gains))
        if format and start.unrounded is not None:  # where that rounds alike, it says how near the next code is
            tensors, unrounded = self.tensors_of(weight), torch.tensor(start.unrounded)
            is_alike = _elements(weight, tensors | {weight.key(): unrounded}) == _elements(weight, tensors)
            values.copy_(torch.where(joined(is_alike, values.shape[-1]), unrounded, values))

    @property
    def by_constant(self) -> Mapping[str, Weight]:
        return self._weights

    def tensors_of(self, weight: Weight) -> Tensors:
        holder, parts = self.get_submodule(weight.path), ("", SCALE, ZERO_POINT, LOG_GAIN, MASK)
        found = {weight.key(part): getattr(holder, weight.name + part, None) for part in parts}
        return {key: tensor for key, tensor in found.items() if tensor is not None}

    def rounded(self, constants: Collection[str]) -> Tensors:
        """The values that the graph's nodes read, with gradients."""
        weights = {name: self._weights[name] for name in constants}
        return {name: _values(weight, self.tensors_of(weight)) for name, weight in weights.items()}

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def written_into(self, graph: Graph, changed: Mapping[str, Tensor] | None = None) -> Graph:
        """The graph that it was made from, with the present weights, or with `changed` parameters in their place."""
        builder, casts = Builder.beside(graph), {}
        for constant, weight in self._weights.items():
            tensors = {key: (changed or {}).get(key, x).float() for key, x in self.tensors_of(weight).items()}
            if any((~x.isfinite() if weight.format else x.isnan()).any() for x in tensors.values()):
                raise OctavoError(f"{weight.key()} holds NaN or infinity, so its training has diverged")
            if weight.format is None:
                builder.constants[constant] = _array(_values(weight, tensors))
                continue
            elements = joined(_elements(weight, tensors), tensors[weight.key()].shape[-1])
            if (codes := Codes.of(_array(elements), weight.format.grid)) is None:
                raise OctavoError(f"{weight.key()} has grown beyond what {weight.format} can store")
            scale, zero_point = _scale(weight, tensors), tensors.get(weight.key(ZERO_POINT))
            scaling = None if scale is None else Scaling(scale, zero_point).map(lambda part: _array(part[..., 0]))
            builder.codes[constant], casts[constant] = codes, store_scaling(builder, constant, weight.format, scaling)
        for node in graph.nodes:
            new = {slot: casts[value] for slot, value in _coded_slots(graph, node).items()}
            builder.add(replace(node, casts={**node.casts, **new}), merge=False)
        return builder.successor_to(graph)


def _array(tensor: Tensor) -> Array:
    return (tensor.detach().cpu() + 0.0).numpy()  # a copy, with no -0


def _latent(weight: Weight, tensors: Tensors) -> Tensor:
    latent, mask = tensors[weight.key()].float(), tensors.get(weight.key(MASK))
    return latent if mask is None else latent * mask


def _elements(weight: Weight, tensors: Tensors) -> Tensor:
    """The weight's elements of its grid, in blocks."""
    assert weight.format is not None
    blocks = blocks_of(weight.format, _latent(weight, tensors).detach())
    scale = tensors.get(weight.key(SCALE), blocks.new_ones(()))
    divisor = torch.where(scale == 0, torch.inf, scale.float())
    return quantize_scaled(weight.format.grid, blocks, divisor, tensors.get(weight.key(ZERO_POINT)))


def _scale(weight: Weight, tensors: Tensors) -> Tensor | None:
    """What the elements are multiplied by, as it is stored."""
    scale, gains = tensors.get(weight.key(SCALE)), tensors.get(weight.key(LOG_GAIN))
    if gains is None or scale is None or not isinstance(weight.format, Scaled):
        return scale
    scale = scale.float() * gains.float().exp().repeat_interleave(weight.format.rows, 0)[: len(scale)]
    return straight_through(scale, kept_scale(weight.format, scale.detach()))


def _values(weight: Weight, tensors: Tensors) -> Tensor:
    latent = _latent(weight, tensors)
    if weight.format is None:
        return latent
    elements, scale = _elements(weight, tensors), _scale(weight, tensors)
    if (zero_point := tensors.get(weight.key(ZERO_POINT))) is not None:
        elements = elements - zero_point
    return straight_through(latent, joined(elements if scale is None else elements * scale, latent.shape[-1]))
