"""Reads the quantize and dequantize operators of PT2E: quantized_decomposed's, and torchao's affine ones."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from octavo.errors import OctavoError
from octavo.formats import Integer, Scaling
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ops.record import expect, resized
from octavo.graph.sizes import Shape
from octavo.interop.quantized import Coded, cast_dynamically, cast_statically

# The two libraries' names for the same arguments.
_ALIASES = {
    "scales": "scale",
    "zero_points": "zero_point",
    "qmin": "quant_min",
    "qmax": "quant_max",
    "input_dtype": "dtype",
    "target_dtype": "dtype",
}
_DEFAULT_GROUP = 128
_OTHER_ZERO_POINT = "it has another zero point than its input was quantized with"


def _name(node: Any) -> str:
    namespace, _, rest = str(getattr(node, "target", "")).partition(".")
    return rest.partition(".")[0].lstrip("_") if namespace in ("quantized_decomposed", "torchao") else ""


def is_dequantize(node: Any) -> bool:
    return _name(node).startswith(("dequantize_", "fake_quant_"))


def _arguments(node: Any) -> dict[str, Any]:
    names = [argument.name for argument in node.target._schema.arguments]
    given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return {_ALIASES.get(name, name): value for name, value in given.items()} | {"input": node.args[0]}


def _quantizer_of(node: Any) -> Any:
    return node if _name(node).startswith("fake_quant_") else node.args[0]


class Dequantizer:
    """Turns each dequantize into a cast or a constant. `stored` has each placeholder's tensor, but for inputs."""

    def __init__(self, builder: Builder, stored: Mapping[Any, Any]) -> None:
        self._builder, self._stored = builder, stored
        self._is_constant: dict[Any, bool] = {}
        self.coded: dict[str, Coded] = {}

    def _is_known(self, node: Any) -> bool:
        if node not in self._is_constant:
            is_call = node.op == "call_function" and all(map(self._is_known, node.all_input_nodes))
            self._is_constant[node] = node in self._stored or is_call
        return self._is_constant[node]

    def _known(self, argument: Any) -> Any:
        """Has PyTorch compute what depends on no input, such as the codes of a weight that was not folded."""

        def compute(node: Any) -> Any:
            expect(self._is_known(node), "its scale is neither a constant nor chosen from its own input")
            if node in self._stored:
                return self._stored[node].detach()
            return node.target(*self._known(node.args), **self._known(node.kwargs))

        return torch.fx.node.map_arg(argument, compute)

    def needs(self, node: Any) -> list[Any]:
        """The float node behind a dequantize, if it is not a constant."""
        source = _quantizer_of(node)
        return [source.args[0]] if _name(source) and not self._is_known(source) else []

    def translate(self, node: Any, value_of: Callable[[Any], str]) -> str:
        given, source = _arguments(node), _quantizer_of(node)
        if self._is_known(source):
            return self._constant(node, given)
        if not _name(source).startswith(("quantize_", "fake_quant_")):
            raise OctavoError("its input does not come straight from a quantize operator")
        made, x = _arguments(source), value_of(source.args[0])
        scale = made["scale"]
        chooser = scale.args[0] if getattr(scale, "target", None) is operator.getitem else None
        grid, ends = _grid({"dtype": source.meta["val"].dtype} | made if source is not node else made)
        expect(self._blocks(node, x) == self._blocks(source, x), "it has other blocks than its input was quantized in")
        if chooser is not None and "choose_qparams" in _name(chooser) and chooser.args[0] is source.args[0]:
            expect(given["scale"] is scale, "it has another scale than its input was quantized with")
            is_chosen = [chooser in getattr(args.get("zero_point"), "args", ()) for args in (made, given)]
            others = [
                args.get("zero_point") for args, chosen in zip((made, given), is_chosen, strict=True) if not chosen
            ]
            are_zero = all(other is None or not _array(self._known(other)).any() for other in others)
            expect(not others or (are_zero and _is_symmetric(chooser) and ends[0] < 0), _OTHER_ZERO_POINT)
            return self._dynamic(x, chooser, ends)
        scaling, read = (
            Scaling(
                *(_array(self._known(0 if args.get(key) is None else args[key])) for key in ("scale", "zero_point"))
            )
            for args in (made, given)
        )
        expect(_are_equal(scaling.scale, read.scale), "it has another scale than its input was quantized with")
        expect(_are_equal(scaling.zero_point, read.zero_point), _OTHER_ZERO_POINT)
        if scaling.scale.size == 1:
            return cast_statically(self._builder, x, grid, scaling, -1, ends)
        shape, block = self._builder.shape(x), self._blocks(source, x)
        cut = [axis for axis, (step, size) in enumerate(zip(block, shape, strict=True)) if step != size]
        is_per_channel = len(cut) == 1 and block[cut[0]] == 1 and scaling.scale.size == shape[cut[0]]
        expect(is_per_channel, "its stored scales are neither by tensor nor by channel")
        return cast_statically(self._builder, x, grid, scaling, cut[0], ends)

    def _blocks(self, node: Any, x: str) -> Shape:
        """How far one scale reaches along each axis. A step that is itself a size spans its axis."""
        given, shape = _arguments(node), self._builder.shape(x)
        if "block_size" in given:
            steps = zip(given["block_size"], shape, strict=True)
            return tuple(size if isinstance(step, torch.fx.Node) else step for step, size in steps)
        if "group" in _name(node) or "token" in _name(node):
            group = given.get("group_size", _DEFAULT_GROUP) if "group" in _name(node) else shape[-1]
            return (*[1] * (len(shape) - 1), sizes.apply("min", group, shape[-1]))
        return resized(shape, given["axis"] % len(shape), 1) if "axis" in given else shape

    def _dynamic(self, x: str, chooser: Any, ends: tuple[int, int]) -> str:
        name, given, shape = _name(chooser), _arguments(chooser), self._builder.shape(x)
        per: str | int = "token" if "token" in name else "tensor"
        if block := given.get("block_size"):
            by_row = all(step == 1 for step in block[:-1])
            steps = zip(block, shape, strict=True)
            is_whole = (isinstance(step, torch.fx.Node) or step == size for step, size in steps)
            expect(by_row or all(is_whole), "its blocks span tokens")
            per = "tensor" if not by_row else "token" if block[-1] == shape[-1] else block[-1]
        return cast_dynamically(self._builder, x, per, _is_symmetric(chooser), ends[1] - ends[0] + 1)

    def _constant(self, node: Any, given: dict[str, Any]) -> str:
        name, source = _name(node), node.args[0]
        if name.startswith("fake_quant_"):
            return self._builder.constant(_array(self._known(node)), source.name)
        codes, scale, zero_point = (self._known(given.get(key)) for key in ("input", "scale", "zero_point"))
        grid, (lowest, highest) = _grid(given | {"dtype": codes.dtype})
        if highest - lowest < 16 and lowest >= -8 and highest < (8 if lowest < 0 else 16):
            grid = Integer(4, lowest < 0)
        parts = codes.numpy(), grid, _array(scale), _array(zero_point)
        last = given.get("group_size") or (codes.shape[-1] if "token" in name else None)
        if block := given.get("block_size") or (last and (*[1] * (codes.ndim - 1), last)):
            coded = Coded.of(*parts, tuple(block))
        else:
            coded = Coded.along(*parts, given.get("axis"))
        values = self._builder.constant(coded.values(), source.name)
        self.coded[values] = coded
        return values


def _is_symmetric(chooser: Any) -> bool:
    name = _name(chooser)
    return not (
        "asymmetric" in name or name == "choose_qparams" or _arguments(chooser).get("mapping_type") == "ASYMMETRIC"
    )


def _are_equal(one: Any, other: Any) -> bool:
    return (one.size == other.size or 1 in (one.size, other.size)) and bool((one.ravel() == other.ravel()).all())


def _array(value: Any) -> Any:
    return None if value is None else torch.as_tensor(value).float().numpy()


def _grid(given: Mapping[str, Any]) -> tuple[Integer, tuple[int, int]]:
    """The integer type, and the codes of it that are used."""
    lowest, highest, dtype = given.get("quant_min"), given.get("quant_max"), given.get("dtype")
    expect(not any(isinstance(end, torch.fx.Node) for end in (lowest, highest)), "its range of codes is a tensor")
    expect(dtype is None or not dtype.is_floating_point, f"it rounds to whole numbers in {dtype}")
    if lowest is None or highest is None:
        lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    wide = max(8, int(max(highest, -1 - lowest)).bit_length() + (lowest < 0))
    return Integer(8 if wide <= 8 else 16 if wide <= 16 else 24, lowest < 0), (int(lowest), int(highest))
