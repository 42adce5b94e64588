"""Groups the nodes that one convolution step computes, and finds which images are needed only as codes."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from octavo import _core
from octavo.graph.builder import Declined, Missed
from octavo.graph.casts import byte_scaling
from octavo.graph.epilogues import Epilogue
from octavo.graph.ir import Cast, Graph, Node
from octavo.graph.patterns import producer
from octavo.runtime.lowering.fusion import STATIC_CAST_APART, cannot_write_codes
from octavo.runtime.lowering.support import has_kernel

Forms = set[Cast | None]  # None is floats


class Convolution(Epilogue):
    """A layer, and after it any of: an activation, a residual, and bounds."""

    def __init__(self, graph: Graph, layer: Node, taken: Collection[str]) -> None:
        super().__init__(graph, layer, lambda _, follower: follower.name not in taken)
        self.take_activation(_core.Activation.__members__)
        self.take_residual()
        self.take_bounds(finite=True)
        self.residual_cast: Node | None = None  # through which the residual is read as codes
        carrier = producer(graph, self.residual or "", "identity")
        cast = carrier.carried_cast if carrier and graph.sole_user(carrier.name) and layer.casts else None
        if carrier and cast and cast.is_pointwise and byte_scaling(cast, graph.stored):
            self.residual, self.residual_cast = carrier.input, carrier

    @property
    def nodes(self) -> list[Node]:
        return [*self.chain, self.residual_cast] if self.residual_cast else self.chain

    def static_cast(self, wanted: Forms) -> Cast | Declined | None:
        """The static cast among the forms wanted of its result whose codes it writes itself."""
        static = [cast for cast in wanted if cast and byte_scaling(cast, self._graph.stored)]
        if not static:
            return None
        if self.residual and not self.residual_cast:
            return Declined("the epilogue adds a residual in float")
        declined = cannot_write_codes(self._graph, self)
        return min(static, key=lambda cast: cast.constants) if declined is None else declined


def find_convolutions(graph: Graph, taken: Collection[str]) -> list[Convolution]:
    taken, found = set(taken), []
    for layer in graph.nodes_of("conv"):
        if has_kernel(graph, layer):
            found.append(Convolution(graph, layer, taken))
            taken.update(node.name for node in found[-1].nodes)
    return found


def missed_convolutions(graph: Graph, convolutions: Collection[Convolution]) -> Iterator[Missed]:
    """The static casts that these convolutions leave apart."""
    forms = wanted_forms(graph, convolutions)
    for group in convolutions:
        if isinstance(cast := group.static_cast(forms[group.last.name]), Declined):
            yield Missed(group.layer, STATIC_CAST_APART, cast.why)


def wanted_forms(graph: Graph, convolutions: Collection[Convolution]) -> dict[str, Forms]:
    """The forms in which each value is read. The largest of some codes is the code of the largest value."""
    readers = {node.name for group in convolutions for node in (group.layer, group.residual_cast) if node}
    forms: dict[str, Forms] = {name: {None} for name in graph.results}
    for node in reversed(graph.nodes):
        cast = node.casts.get("input") if node.name in readers else pooled_cast(graph, node, forms)
        for place, name in enumerate(node.operands):
            forms.setdefault(name, set()).add(None if place else cast)
    return forms


def pooled_cast(graph: Graph, node: Node, forms: dict[str, Forms]) -> Cast | None:
    """The cast whose codes a pool can work on."""
    wanted = forms.get(node.name, set()) if node.op == "pool" and node.attrs["reduction"] == "max" else set()
    cast = next(iter(wanted)) if len(wanted) == 1 else None
    return cast if cast and byte_scaling(cast, graph.stored) else None
