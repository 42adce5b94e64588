"""Finds a layer's epilogue: the pointwise nodes after it that its kernel can apply before it writes its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from octavo.graph.builder import Missed
from octavo.graph.ir import Graph, Node
from octavo.graph.patterns import number_in


class Epilogue:
    """Starts as the layer alone. Call each `take_*` that the kernel has a stage for, in the kernel's order.

    `accepts(last, follower)` is the caller's own condition on each node that would join.
    """

    def __init__(self, graph: Graph, layer: Node, accepts: Callable[[Node, Node], bool]) -> None:
        self._graph, self._accepts = graph, accepts
        self.layer, self.chain = layer, [layer]
        self.activation: Node | None = None
        self.residual: str | None = None
        self.bounds = [-math.inf, math.inf]
        self.missed: list[Missed] = []

    @property
    def last(self) -> Node:
        return self.chain[-1]

    def take_activation(self, kinds: Collection[str]) -> None:
        self.activation = self._follower(kinds, "An activation")
        if self.activation:
            self.chain.append(self.activation)

    def take_residual(self) -> None:
        if addition := self._follower(("add",), "An addition"):
            if self._graph.types[other := self._other_operand(addition)] == self._graph.types[addition.name]:
                self.residual = other
                self.chain.append(addition)
            elif other not in self._graph.stored:  # the passes explain a constant
                self._miss(addition, "An addition", "its other operand is broadcast")

    def take_bounds(self, finite: bool) -> None:
        """Takes a ReLU or a lower bound, and then an upper bound. With `finite`, not one that is infinite."""
        if self.activation and self.activation.kind == "relu" and not self.residual:  # it costs nothing as a bound
            self.activation, self.bounds[0] = None, 0.0
        for end, kinds in enumerate((("relu", "maximum"), ("minimum",))):
            if math.isinf(self.bounds[end]) and (bound := self._follower(kinds)):
                number = 0.0 if bound.kind == "relu" else number_in(self._graph, self._other_operand(bound))
                if number is not None and (math.isfinite(number) or not finite):
                    self.bounds[end] = number
                    self.chain.append(bound)

    def _follower(self, kinds: Collection[str], called: str = "") -> Node | None:
        """The next node, if it is of one of these kinds and may join. A near miss is noted if it is `called` a name."""
        graph, last = self._graph, self.last
        user = next((user for user in graph.users[last.name] if user.kind in kinds and self._accepts(last, user)), None)
        if user is None or graph.types[user.name] != graph.types[last.name]:
            return None
        if graph.sole_user(last.name):
            return user
        if called:
            self._miss(user, called, "the layer's result has other readers")
        return None

    def _other_operand(self, node: Node) -> str:
        return next(name for name in node.operands if name != self.last.name)

    def _miss(self, node: Node, called: str, why: str) -> None:
        self.missed.append(Missed(node, f"{called} is not in its layer's epilogue", why))
