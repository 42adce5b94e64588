"""Steps for convolutions and pools, between which images stay codes wherever they can."""

from __future__ import annotations

import math
from collections.abc import Collection

from octavo import _core
from octavo.graph import sizes
from octavo.graph.casts import byte_scaling
from octavo.graph.ir import Cast, Node
from octavo.graph.uncasting import bias_of
from octavo.runtime.lowering.assembler import Deferred, Tensor
from octavo.runtime.lowering.context import Context
from octavo.runtime.lowering.image_fusion import Convolution, find_convolutions, pooled_cast, wanted_forms

_SCALE_BYTES = 8


def _window(node: Node) -> object:
    return _core.Window(*(node.attrs[name] for name in ("kernel", "stride", "dilation", "before")))


class ImageSteps:
    """Emits a graph's convolutions and pools. `taken` are the nodes that other steps compute."""

    def __init__(self, context: Context, taken: Collection[str]) -> None:
        self._context, self._graph = context, context.graph
        convolutions = find_convolutions(self._graph, taken)
        self._groups = {node.name: group for group in convolutions for node in group.nodes}
        self._forms = wanted_forms(self._graph, convolutions) if convolutions else {}
        self._codes: dict[tuple[str, Cast], Deferred] = {}

    def takes(self, node: Node) -> bool:
        return node.name in self._groups or node.op == "pool" or self._is_planar(node)

    def emit(self, node: Node) -> None:
        if node.op == "pool":
            self._pool(node)
        elif (group := self._groups.get(node.name)) and node is group.last:
            self._convolution(group)

    def _is_planar(self, node: Node | None) -> bool:
        """Whether it only puts an image's channels last on its way to codes, which quantizing does as it goes."""
        if node is None or node.op != "transpose" or None in self._forms.get(node.name, {None}):
            return False
        return node.attrs["order"] == (0, *range(2, len(node.attrs["order"])), 1)

    def _new_codes(self, value: str, cast: Cast) -> Deferred:
        shape, tensor = self._graph.types[value].shape, self._context.assembler.tensor
        fixed = byte_scaling(cast, self._graph.stored)
        tensors = tensor("bytes", shape), tensor("bytes", (shape[0], _SCALE_BYTES))
        self._codes[value, cast] = Deferred(_core.ImageCodes, *tensors, fixed and _core.RowScale(*fixed))
        return self._codes[value, cast]

    def _image(self, reader: Node, value: str, cast: Cast | None) -> Tensor | Deferred:
        if cast is None:
            return self._context.tensor(value)
        if (value, cast) not in self._codes:
            planar = self._is_planar(maker := self._graph.producers.get(value))
            floats = self._context.tensor(maker.input if maker and planar else value)
            codes = self._new_codes(value, cast)
            self._context.step(reader, _core.quantize_image_step, floats, planar, codes, kind="quantize image")
        return self._codes[value, cast]

    def _pool(self, node: Node) -> None:
        cast, reduction = pooled_cast(self._graph, node, self._forms), node.attrs["reduction"]
        image = self._image(node, node.input, cast)
        result = self._new_codes(node.name, cast) if cast else self._context.result(node)
        kind = f"{'int8' if cast else 'float'} {reduction} pool"
        self._context.step(node, _core.pool_step, image, _window(node), reduction == "max", result, kind=kind)

    def _convolution(self, group: Convolution) -> None:
        context, graph, layer, name = self._context, self._graph, group.layer, group.last.name
        image = self._image(layer, layer.input, layer.casts.get("input"))
        residual_cast = group.residual_cast.casts["input"] if group.residual_cast else None
        residual = group.residual and self._image(layer, group.residual, residual_cast)

        wanted = self._forms[name]
        cast = group.static_cast(wanted) or None
        floats = context.result(group.last) if wanted - {cast} or cast is None else None
        activation = group.activation.kind if group.activation else "none"
        codes = cast and self._new_codes(name, cast)
        end = Deferred(_core.ConvolutionEnd, _core.Activation[activation], residual, *group.bounds, floats, codes)

        packed, (outputs, depth) = context.weights.filters(layer), graph.stored[layer.weight].shape
        bias = bias_of(graph.stored, layer)
        matrices, depthwise = (packed, None) if isinstance(packed, list) else ([], context.assembler.constant(packed))
        filters = Deferred(
            _core.Filters, matrices, depthwise, context.weights.column_scales(layer).tolist(), bias.tolist()
        )
        after = {
            activation: group.activation,
            "residual": residual,
            "bounds": any(map(math.isfinite, group.bounds)),
            "quantize": cast,
        }
        form = f"{'int8' if layer.casts else 'float'} {'depthwise conv' if depthwise else 'conv'}"
        shape = f"{'x'.join(map(str, layer.attrs['kernel']))} {graph.types[layer.input].shape[-1]} -> {outputs}"
        context.step(
            layer,
            _core.convolution_step,
            image,
            _window(layer),
            filters,
            end,
            kind=", ".join([f"{form} {shape}", *(word for word, present in after.items() if present)]),
            multiply_adds=sizes.product(graph.types[name].shape) * depth,
        )
