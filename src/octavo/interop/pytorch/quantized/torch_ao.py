"""Reads torch.ao's modules, eager or FX: converted ones, and those that are prepared for QAT.

Each becomes its float counterpart. Where it rounds a result, a *marker* stands, which tracing turns into a cast.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.ao.nn import intrinsic
from torch.ao.nn import quantized as nnq
from torch.ao.quantization import FakeQuantizeBase, ObserverBase

from octavo.errors import OctavoError, blaming
from octavo.formats import UINT7_TENSOR, Integer
from octavo.graph.ops.record import expect
from octavo.interop.pytorch.importer.markers import marked
from octavo.interop.quantized import Coded
from octavo.interop.source_casts import CastInput, QuantizedLayer, casting_to

_F = nn.functional
_GRIDS = {torch.quint8: Integer(8, False), torch.qint8: Integer(8), torch.quint4x2: Integer(4, False)}
_GRIDS |= {torch.uint8: Integer(8, False), torch.int8: Integer(8)}
_CONVOLUTION = "in_channels out_channels kernel_size stride padding dilation groups padding_mode"
# What ends a fused module's class name, and what then follows its layer.
_AFTER: dict[str, Callable[[Any, Any], Any]] = {
    "LeakyReLU": lambda module, x: _F.leaky_relu(x, module.negative_slope),
    "ReLU": lambda module, x: x.relu(),
    "Tanh": lambda module, x: x.tanh(),
}
# The operators of `torch.ops.quantized` whose last two arguments are their result's scale and zero point.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": torch.add,
    "mul": torch.mul,
    "matmul": torch.matmul,
    "cat": torch.cat,
    "softmax": torch.softmax,
    "hardswish": _F.hardswish,
    "layer_norm": _F.layer_norm,
    "add_relu": lambda x, y: (x + y).relu(),
    "mul_relu": lambda x, y: (x * y).relu(),
}


def _is_quantizing(part: Any) -> bool:
    places = type(part).__module__.split(".")
    is_theirs = places[:2] == ["torch", "ao"] and "quantized" in places
    return isinstance(part, FakeQuantizeBase) or (is_theirs and not type(part).__name__.endswith("FloatFunctional"))


def _is_quantizing_call(node: Any) -> bool:
    is_operator = getattr(node.target, "_qualified_op_name", "").startswith("quantized::")
    return is_operator or node.target in (torch.quantize_per_tensor, torch.quantize_per_tensor_dynamic)


def is_used_in(module: Any) -> bool:
    graphs = (part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    return any(map(_is_quantizing, module.modules())) or any(_is_quantizing_call(n) for g in graphs for n in g.nodes)


class _Rounding(nn.Module):  # type: ignore[misc]
    """Marks a static cast. `ends` are the codes in use, if those are not all."""

    def __init__(self, scale: Any, zero_point: Any, dtype: Any = torch.quint8, ends: tuple[int, int] | None = None):  # noqa: ANN204
        super().__init__()
        expect(dtype in _GRIDS and torch.as_tensor(scale).numel() == 1, f"its result is not {dtype} with one scale")
        self.numbers, self.grid = (float(scale), int(zero_point)), _GRIDS[dtype]
        self.ends = None if ends == (self.grid.lowest, self.grid.highest) else ends

    def forward(self, x: Any) -> Any:
        scale, zero_point = self.numbers
        x = x.clamp(*((end - zero_point) * scale for end in self.ends)) if self.ends else x
        return marked(x, self.grid, scale, zero_point)


class _Functional(nn.Module):  # type: ignore[misc]
    """A `QFunctional`, whose methods are the operators of their names."""

    def __init__(self, rounding: _Rounding) -> None:
        super().__init__()
        self.rounding = rounding
        for name, function in _OPERATORS.items():
            setattr(self, name, functools.partial(self._rounded, function))
        self.add_scalar, self.mul_scalar = torch.add, torch.mul

    def _rounded(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self.rounding(function(*arguments, **options))


def _coded(weight: Any) -> Coded:
    """The codes and scales of a quantized tensor."""
    grid = _GRIDS[weight.dtype]
    if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return Coded.along(weight.int_repr().numpy(), grid, weight.q_scale(), weight.q_zero_point(), None)
    parts = weight.q_per_channel_scales().numpy(), weight.q_per_channel_zero_points().numpy()
    return Coded.along(weight.dequantize().numpy(), grid, *parts, weight.q_per_channel_axis()).rounded()


def _fake_quantized(quantizer: Any, weight: Any) -> Coded:
    values, grid = quantizer(weight).numpy(), _GRIDS[quantizer.dtype]
    coded = Coded.along(values, grid, quantizer.scale.numpy(), quantizer.zero_point.numpy(), max(quantizer.ch_axis, 0))
    return coded.rounded()


class _Dequantizer:
    def __init__(self) -> None:
        self.layers: list[QuantizedLayer] = []
        self.has_markers = False

    def rounding(self, *arguments: Any) -> _Rounding:
        self.has_markers = True
        return _Rounding(*arguments)

    def weight(self, path: str, coded: Coded, cast_input: CastInput | None = None) -> Any:
        self.layers.append(QuantizedLayer.in_memory(f"{path}.weight".lstrip("."), coded, cast_input))
        return nn.Parameter(torch.from_numpy(coded.values()))

    def twin_of(self, part: Any, path: str) -> Any:
        with blaming(f"{path or 'its top module'}, a {type(part).__name__}"):
            if isinstance(part, FakeQuantizeBase):
                return self._fake_quantize(part)
            if hasattr(part, "weight_fake_quant") and hasattr(part, "to_float"):
                return self._prepared_layer(part, path)
            if _is_quantizing(part):
                return self._converted(part, path)
            if isinstance(part, ObserverBase):
                return nn.Identity()
        for name, child in list(part._modules.items()):
            part._modules[name] = child if child is None else self.twin_of(child, f"{path}.{name}".lstrip("."))
        if isinstance(part, torch.fx.GraphModule):
            self._rewrite_calls(part, path)
        return part

    def _fake_quantize(self, quantizer: Any) -> Any:
        if not quantizer.fake_quant_enabled[0]:
            return nn.Identity()
        observer = quantizer.activation_post_process
        is_ranged = not hasattr(observer, "min_val") or (observer.min_val.numel() and observer.min_val.isfinite().all())
        expect(is_ranged or not quantizer.observer_enabled[0], "it has no range yet. Run the model on some data first.")
        return self.rounding(
            quantizer.scale, quantizer.zero_point, quantizer.dtype, (observer.quant_min, observer.quant_max)
        )

    def _prepared_layer(self, part: Any, path: str) -> Any:
        twin = part.to_float()  # with any batch norm folded in, as the weight is when it is rounded
        layer = twin[0] if isinstance(twin, intrinsic._FusedModule) else twin
        if part.weight_fake_quant.fake_quant_enabled[0]:
            layer.weight = self.weight(path, _fake_quantized(part.weight_fake_quant, layer.weight))
        if (after := getattr(part, "activation_post_process", None)) is not None:
            _follow(twin, self.twin_of(after, f"{path}.activation_post_process"))
        return twin

    def _converted(self, part: Any, path: str) -> Any:
        kind, is_dynamic = type(part).__name__, "dynamic" in type(part).__module__.split(".")
        if isinstance(part, nnq.DeQuantize | nnq.Dropout):
            return nn.Identity()
        if isinstance(part, nnq.Quantize):
            return self.rounding(part.scale, part.zero_point, part.dtype)
        if isinstance(part, nnq.QFunctional):
            return _Functional(self.rounding(part.scale, part.zero_point))
        plain = kind.replace("BNReLU", "BatchNormReLU")
        ending = next((ending for ending in _AFTER if ending in plain and not hasattr(nn, plain)), "")
        twin = self._float_layer(part, plain.replace(ending, ""), path, is_dynamic)
        if ending:
            _follow(twin, functools.partial(_AFTER[ending], part))
        prefix = "output_" if hasattr(part, "output_scale") else ""
        if not is_dynamic and getattr(part, f"{prefix}scale", None) is not None:
            _follow(twin, self.rounding(getattr(part, f"{prefix}scale"), getattr(part, f"{prefix}zero_point")))
        return twin

    def _float_layer(self, part: Any, kind: str, path: str, is_dynamic: bool) -> Any:
        float_class = getattr(nn, kind, None)
        if kind in ("LSTM", "GRU") and is_dynamic:
            return self._recurrent(part, float_class)
        if float_class is None or not (
            isinstance(part, float_class) or kind.startswith(("Linear", "Conv", "Embedding", "BatchNorm"))
        ):
            raise OctavoError("Octavo does not read it. Leave it in float.")
        if not callable(getattr(part, "weight", None)):
            twin = float_class.__new__(float_class)
            vars(twin).update(vars(part))
            if hasattr(part, "get_quantized_weight"):  # a reference module
                twin.weight = self.weight(path, _coded(part.get_quantized_weight()))
            return twin
        weight, cast_input = part.weight(), casting_to(UINT7_TENSOR) if is_dynamic and kind == "Linear" else None
        if kind == "Linear":
            twin = nn.Linear(part.in_features, part.out_features, device="meta")
        elif kind == "Embedding":
            twin = nn.Embedding(part.num_embeddings, part.embedding_dim, device="meta")
        else:
            expect(kind.startswith("Conv"), "Octavo does not read it. Leave it in float.")
            names = [*_CONVOLUTION.split(), *(["output_padding"] if "Transpose" in kind else [])]
            twin = float_class(**{name: getattr(part, name) for name in names}, device="meta")
        twin.weight = self.weight(path, _coded(weight), cast_input) if weight.is_quantized else nn.Parameter(weight)
        if kind != "Embedding":
            twin.bias = None if part.bias() is None else nn.Parameter(part.bias())
        return twin

    def _recurrent(self, part: Any, float_class: Any) -> Any:
        """The twin of a recurrent layer. Its weights keep their rounded values, in float."""
        settings = {name: getattr(part, name) for name in ("num_layers", "bias", "batch_first", "bidirectional")}
        twin = float_class(part.input_size, part.hidden_size, **settings)
        stored = {**part.get_weight(), **(part.get_bias() if part.bias else {})}
        twin.load_state_dict({name: x.dequantize() if x.is_quantized else x for name, x in stored.items()})
        return twin

    def _rewrite_calls(self, module: Any, path: str) -> None:
        """Replaces the quantized functions that FX graph mode calls."""
        graph = module.graph

        def stored(argument: Any) -> Any:
            is_stored = isinstance(argument, torch.fx.Node) and argument.op == "get_attr"
            return functools.reduce(getattr, argument.target.split("."), module) if is_stored else argument

        def called(name: str, submodule: Any, *arguments: Any) -> Any:
            module.add_module(name, submodule)
            return graph.call_module(name, arguments)

        for node in list(graph.nodes):
            name = getattr(node.target, "__name__", node.target)
            with graph.inserting_before(node), blaming(f"its call of {name} in {path or 'the top module'}"):
                if name == "dequantize" and node.op != "call_module":
                    result = node.args[0]
                elif not _is_quantizing_call(node):
                    continue
                elif node.target is torch.quantize_per_tensor:
                    result = called(f"{node.name}_cast", self.rounding(*map(stored, node.args[1:])), node.args[0])
                elif name in _OPERATORS and len(node.args) == 2 and not node.kwargs:  # with a number
                    result = graph.call_function(_OPERATORS[name], node.args)
                else:
                    *arguments, scale, zero_point = itertools.chain(node.args, node.kwargs.values())
                    expect(name in _OPERATORS, "Octavo does not read it. Use the layer's module, or leave it in float.")
                    result = graph.call_function(_OPERATORS[name], tuple(arguments))
                    result = called(f"{node.name}_cast", self.rounding(stored(scale), stored(zero_point)), result)
            node.replace_all_uses_with(result)
            graph.erase_node(node)
        module.recompile()


def _follow(module: Any, function: Callable[[Any], Any]) -> None:
    module.register_forward_hook(lambda _module, _arguments, result: function(result))


def dequantize(module: Any) -> tuple[Any, list[QuantizedLayer], bool]:
    """The float twin, for which the module is taken apart; its layers; and whether it has any markers."""
    dequantizer = _Dequantizer()
    return dequantizer.twin_of(module, ""), dequantizer.layers, dequantizer.has_markers
