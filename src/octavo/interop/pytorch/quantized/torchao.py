"""Reads torchao's tensor subclasses, which `quantize_` leaves as weights, and its fake quantizers for QAT.

torchao is not imported: a module that uses it has done so, and its classes are known by name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from octavo.errors import OctavoError, blaming
from octavo.formats import Grid, Integer, Scaled, Scaling, parse_format
from octavo.graph.builder import Builder
from octavo.graph.ir import Array
from octavo.graph.ops.record import expect
from octavo.interop.quantized import Coded, cast_dynamically, cast_statically
from octavo.interop.source_casts import CastInput, QuantizedLayer, casting_to

Read = tuple[Coded, CastInput | None]


def _is_theirs(thing: object) -> bool:
    return type(thing).__module__.startswith("torchao.")


def is_used_in(module: Any) -> bool:
    return any(map(_is_theirs, (*module.modules(), *module.parameters())))


def is_prepared_pt2e(module: Any) -> bool:
    return any(type(part).__module__.startswith("torchao.quantization.pt2e.") for part in module.modules())


def converted_pt2e(module: Any) -> Any:
    """The program that a prepared one converts to, whose operators the importer reads."""
    from torchao.quantization.pt2e import move_exported_model_to_eval
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    return move_exported_model_to_eval(convert_pt2e(module))


def _array(tensor: Any) -> Array:
    return tensor.detach().cpu().float().numpy()


def _optional(tensor: Any) -> Array | None:
    return None if tensor is None else _array(tensor)


def _grid(dtype: Any) -> Grid:
    """PyTorch's `int4` and `float8_e4m3fn`, and torchao's `INT4`, have our names."""
    return parse_format(str(dtype).rpartition(".")[2].lower()).grid


def _per(granularity: Any) -> str | int:
    """What shares a dynamic scale of an activation."""
    name = type(granularity).__name__
    if name == "PerBlock" and set(granularity.block_size[:-1]) <= {1}:
        return granularity.block_size[-1]
    if name == "PerRow" and getattr(granularity, "dim", -1) == -1:
        return "token"
    found = {"PerToken": "token", "PerTensor": "tensor", "PerGroup": getattr(granularity, "group_size", None)}.get(name)
    if found is None:
        raise OctavoError(f"its input has scales by {granularity}, which Octavo lacks")
    return found


def _float8_input(dtype: Any, settings: Any) -> CastInput:
    expect(settings.hp_value_ub is None, "its input's scale has an upper bound, which Octavo lacks")
    return casting_to(Scaled(_grid(dtype), _per(settings.granularity)))


def _int8_tensor(weight: Any) -> Read:
    coded = Coded.of(
        _array(weight.qdata), Integer(8), _array(weight.scale), _optional(weight.zero_point), tuple(weight.block_size)
    )
    settings, gain = weight.act_quant_kwargs, _optional(weight.act_pre_scale)
    scale, zero_point = _optional(weight.act_quant_scale), _optional(weight.act_quant_zero_point)
    expect(gain is None, "its input is smoothed by act_pre_scale, which Octavo does not read")
    expect(scale is None or scale.size == 1, "its input has a static scale for each row")

    def cast_input(builder: Builder, x: str) -> str:
        half = 64 if settings.reduce_range else 128
        if scale is not None:
            return cast_statically(builder, x, Integer(8), Scaling(scale, zero_point), ends=(-half, half - 1))
        return cast_dynamically(
            builder, x, _per(settings.granularity), settings.mapping_type.name != "ASYMMETRIC", 2 * half
        )

    return coded, settings and cast_input


def _intx_tensor(weight: Any) -> Read:
    parts = _array(weight.scale), _optional(weight.zero_point), tuple(weight.block_size)
    grid = _grid(str(weight.target_dtype).replace("int1", "int2"))
    by_token = weight.activation_quantization is not None
    expect(not by_token or weight.activation_quantization == "int8_asym_per_token", "its input's cast is unknown")
    return Coded.of(_array(weight.qdata), grid, *parts), casting_to(parse_format("uint8:token")) if by_token else None


def _float8_tensor(weight: Any) -> Read:
    coded = Coded.of(
        _array(weight.qdata), _grid(weight.qdata.dtype), _array(weight.scale), None, tuple(weight.block_size)
    )
    settings = weight.act_quant_kwargs
    return coded, settings and _float8_input(settings.float8_dtype, settings)


_TENSORS: dict[str, Callable[[Any], Read]] = {
    "Int8Tensor": _int8_tensor,
    "IntxUnpackedToInt8Tensor": _intx_tensor,
    "Float8Tensor": _float8_tensor,
}


def _fake_quantized(quantizer: Any, weight: Any) -> Coded:
    """The codes behind what a fake quantizer makes of a weight."""
    values, config, kind = _array(quantizer(weight)), quantizer.config, type(quantizer).__name__
    rows = len(values)
    if kind == "Float8FakeQuantizer":
        from torchao.quantization.utils import get_block_size

        block, grid = tuple(get_block_size(weight.shape, config.granularity)), _grid(config.dtype)
        absmax = np.abs(values).reshape(rows // block[0], block[0], -1, block[1]).max(axis=(1, 3))
        coded = Coded.of(values, grid, np.where(absmax, absmax / np.float32(grid.highest), 1), None, block)
    elif kind == "Int4WeightFakeQuantizer":  # its zero points are not whole
        groups = values.reshape(rows, -1, config.group_size)
        scale = np.maximum(np.ptp(groups, axis=2), 1e-6) / 15
        coded = Coded.of(values, Integer(4, False), scale, -groups.min(axis=2) / scale, (1, config.group_size))
    else:
        scale, zero_point = _array(quantizer.scale), _array(quantizer.zero_point)
        coded = Coded.of(values, _grid(config.dtype), scale, np.rint(zero_point), (1, values.size // scale.size))
    coded = coded.rounded()
    is_exact = np.allclose(coded.values(), values, 0, 2 * torch.finfo(weight.dtype).eps * 4 * np.abs(values).max())
    expect(is_exact, f"Octavo has no format for its weights' {config}")
    return coded


def _fake_quantized_input(quantizer: Any) -> CastInput:
    config = quantizer.config
    if type(quantizer).__name__ == "Float8FakeQuantizer":
        return _float8_input(config.dtype, config)
    expect(config.is_dynamic, "its input has a static scale for each token of one batch")
    per, levels = _per(config.granularity), 2 ** _grid(config.dtype).bits
    return lambda builder, x: cast_dynamically(builder, x, per, config.is_symmetric, levels)


def _without_fake_quantizers(layer: Any) -> tuple[Coded | None, CastInput | None]:
    """Makes a layer that was prepared for QAT a plain one."""
    on_weight, on_input = (
        vars(layer)["_modules"].pop(f"{side}_fake_quantizer", None) for side in ("weight", "activation")
    )
    layer.__class__ = torch.nn.Linear if isinstance(layer, torch.nn.Linear) else torch.nn.Embedding
    coded = _fake_quantized(on_weight, layer.weight) if on_weight and on_weight.enabled else None
    return coded, _fake_quantized_input(on_input) if on_input and on_input.enabled else None


def dequantize(module: Any) -> Iterator[QuantizedLayer]:
    """Gives a module float weights in place, and yields the layers that they stand for."""
    floats: dict[int, Any] = {}  # so that tied weights stay tied
    for path, part in list(module.named_modules()):
        with blaming(path or "its top module"):
            weights = {name: weight for name, weight in part._parameters.items() if _is_theirs(weight)}
            for weight in weights.values():
                kind = type(weight).__name__
                expect(kind in _TENSORS, f"its weight is a {kind}, and Octavo reads {', '.join(_TENSORS)}")
            found = {name: _TENSORS[type(weight).__name__](weight) for name, weight in weights.items()}
            if _is_theirs(part) and hasattr(part, "weight_fake_quantizer"):
                coded, cast_input = _without_fake_quantizers(part)
                expect(coded or not cast_input, "it rounds its input and not its weight, which Octavo does not read")
                found = {"weight": (coded, cast_input)} if coded else {}
            for name, (coded, cast_input) in found.items():
                expect(not cast_input or coded.elements.ndim == 2, "it is a convolution that rounds its input by rows")
                values = torch.nn.Parameter(torch.from_numpy(coded.values()))
                part._parameters[name] = floats.setdefault(id(weights[name]), values) if weights else values
                part.__dict__.pop("extra_repr", None)
                yield QuantizedLayer.in_memory(f"{path}.{name}".lstrip("."), coded, cast_input)
    for path, part in module.named_modules():
        expect(not _is_theirs(part), f"{path} is a {type(part).__name__}, which Octavo does not read")
