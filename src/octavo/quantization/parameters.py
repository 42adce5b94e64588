"""Gives each weight and bias its stored form, once however many nodes share it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from octavo.errors import OctavoError
from octavo.formats import Format
from octavo.graph.builder import Builder
from octavo.graph.casts import value_in
from octavo.graph.ir import Array, Cast, Graph, Node
from octavo.quantization.assignment import Choice
from octavo.quantization.correlations import JointCorrelations
from octavo.quantization.encoding import Gptq, check_finite, encode
from octavo.quantization.observe import Observations
from octavo.quantization.sparsity import DENSE, Mask, corrected
from octavo.quantization.tables import rotation_for
from octavo.support.lazy_array import MOST_WHOLE_VALUES, loaded


class Parameter(NamedTuple):
    """A stored weight or bias, with its cast. `gain` names the constant that undoes its smoothing, after rotation."""

    name: str
    cast: Cast | None
    gain: str | None = None
    rotated: bool = False


class Parameters:
    def __init__(self, graph: Graph, observed: Observations) -> None:
        self.builder, self._graph, self._observed = Builder.beside(graph), graph, observed
        self._made: dict[tuple[str, Format | None, Mask, bool], Parameter] = {}

    def masked(self, node: Node, name: str, mask: Mask) -> tuple[Array, Array | None]:
        """The float values, and which of them the mask keeps. With data, those make up for the rest."""
        values = self.builder.constants[name]
        values = values if values.size > MOST_WHOLE_VALUES and mask == DENSE else loaded(values)
        check_finite(name, values)
        try:
            kept = None if mask == DENSE else mask.keeps(values)
        except OctavoError as error:
            raise OctavoError(f"{node}: {error}") from None
        if kept is None:
            return values, None
        if values[~kept].any() and (seen := self._hessian(name)):
            values = corrected(values, mask, *seen)
            return values, values != 0
        return np.where(kept, values, np.float32(0)), kept

    def _hessian(self, weight: str) -> tuple[Array, int] | None:
        """The Hessian of the layers that read a weight, and its count of tokens. A table has none, so its rows stay."""
        users = self._graph.users[weight]
        if not self._observed.had_data or any(user.op != "linear" for user in users):
            return None
        inputs, channels = dict.fromkeys(user.input for user in users), self._observed.channels
        seen = JointCorrelations(channels[name].correlations for name in inputs if name in channels)
        hessian = seen.hessian_about(0)
        return (hessian, seen.count) if hessian is not None and np.isfinite(hessian).all() else None

    def store(self, name: str, values: Array, format: Format | None, gptq: Gptq | None = None) -> Parameter:
        if format is not None:
            return Parameter(*encode(self.builder, name, values, format, gptq))
        unchanged = np.array_equal(values, self.builder.constants.get(name, ()))
        return Parameter(name if unchanged else self.builder.constant(values, f"{name}:changed"), None)

    def offer(self, name: str, choice: Choice, weight: Parameter) -> None:
        """Lets other nodes share a linear layer's weight."""
        self._made[name, choice.format("weight"), choice.mask, weight.gain is not None] = weight

    def for_slot(self, node: Node, slot: str, choice: Choice) -> Parameter:
        """The stored form of a slot's constant. A table tied to a linear layer shares even its smoothed codes."""
        name = value_in(node, slot) or ""
        key = name, choice.format(slot), choice.mask if slot == "weight" else DENSE
        is_table = node.op == "embedding"
        if is_table and not node.optional("gain") and (*key, True) in self._made:
            return self._made[(*key, True)]
        if (*key, False) not in self._made:
            gptq = Gptq() if is_table and choice.rounding == "gptq" else None
            values, format = self.masked(node, name, key[2])[0], key[1]
            may_rotate = is_table and choice.tentative and choice.rotate and key[2] == DENSE
            if format and may_rotate and (rotation := rotation_for(values, format)):
                gain = self.builder.constant(rotation.multiplier, f"{name}:signs")
                stored = self.store(name, rotation.weight(values), format, gptq)
                return self._made.setdefault((*key, True), stored._replace(gain=gain, rotated=True))
            self._made[(*key, False)] = self.store(name, values, format, gptq)
        return self._made[(*key, False)]
