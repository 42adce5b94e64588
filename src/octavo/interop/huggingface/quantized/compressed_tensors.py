"""The layouts of compressed-tensors, and transformers' own for FP8.

A layer has `weight_scale`, and its codes in `weight` or, if they are narrow, in `weight_packed`. Packed integers have
half their range added. The config's *schemes* say how many bits each layer has, and how its input is rounded.
"""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.errors import OctavoError, SourceWarning
from octavo.formats import BFLOAT16, INT8_GROUPS, NVFP4, Grid, Integer, Scaled, Scaling, parse_format
from octavo.formats.standard import E2M1, E4M3, E8M0, ScaledE4M3
from octavo.graph.builder import Builder
from octavo.graph.ir import Array, Cast
from octavo.graph.ops.record import expect
from octavo.interop.huggingface.quantized.shards import Shards, group_order, unpacked
from octavo.interop.quantized import Coded, cast_dynamically, cast_statically
from octavo.interop.source_casts import CastInput, QuantizedLayer, casting_to

Fields = Mapping[str, Any]

_LAYOUTS = "dense pack-quantized int-quantized float-quantized naive-quantized mixed-precision nvfp4-pack-quantized mxfp4-pack-quantized mxfp8-quantized"  # noqa: E501
_PARTS = (
    *(f"weight{part}" for part in ("", "_packed", "_shape", "_g_idx")),
    *(f"{side}_{part}" for side in ("weight", "input", "output") for part in ("scale", "zero_point", "global_scale")),
)
_CACHE_PARTS = [f"{side}_{part}" for side in "qkv" for part in ("scale", "zero_point")]


def _grid(fields: Fields) -> Grid:
    kind, bits = fields.get("type", "int"), fields.get("num_bits", 8)
    grid = (
        Integer(bits)
        if kind == "int" and bits in range(2, 9)
        else {("float", 8): E4M3, ("float", 4): E2M1}.get((kind, bits))
    )
    if grid is None:
        raise OctavoError(f"it has {kind} values of {bits} bits, which Octavo does not read")
    return grid


def _scheme_of(module: str, schemes: list[Fields]) -> Fields:
    """That of a quantized layer. A target that is its name goes before a pattern, and that before a class."""

    def rank(target: str) -> int:
        if target.startswith("re:"):
            return 3 if re.match(target.removeprefix("re:"), module) else 0
        is_class = target[:1].isupper() and "." not in target
        return 4 if target == module else is_class * (1 + (("Embed" in target) == ("embed" in module)))

    ranks = [max(map(rank, scheme["targets"]), default=0) for scheme in schemes]
    expect(any(ranks), f"no scheme in its config is for {module}")
    return schemes[int(np.argmax(ranks))]


def _block(fields: Fields, shape: tuple[int, ...]) -> tuple[int, ...]:
    group = fields.get("group_size") or -1
    strategy = fields.get("strategy") or ("group" if group > 0 else "channel" if fields.get("group_size") else "tensor")
    blocks = {"tensor": shape, "channel": (1, shape[1]), "block": tuple(fields.get("block_structure") or ())}
    blocks |= dict.fromkeys(("group", "tensor_group"), (1, group))
    expect(blocks.get(strategy), f"its weights are scaled by {strategy!r}, which Octavo does not read")
    return blocks[strategy]


def _shape(shards: Shards, module: str, grid: Grid) -> tuple[int, ...]:
    if f"{module}.weight_packed" not in shards.shapes:
        return shards.shapes[f"{module}.weight"]
    rows, pairs = shards.shapes[f"{module}.weight_packed"][-2:]
    return (rows, 2 * pairs) if grid == E2M1 else tuple(shards.read(f"{module}.weight_shape").tolist())


def _scale(shards: Shards, module: str) -> tuple[Array, Grid]:
    name = f"{module}.weight_scale"
    scale = shards.read(name)
    if f"{module}.weight_global_scale" in shards.shapes:  # which divides
        second = np.float32(1) / shards.read(f"{module}.weight_global_scale").reshape(())
        return scale * second, ScaledE4M3(float(second))
    return (E8M0.from_bits(scale), BFLOAT16) if scale.dtype == np.uint8 else (scale, shards.grid_of(name))


def _check_parts(shards: Shards, module: str, fields: Fields, grid: Grid) -> None:
    """Refuses a layer that lacks a tensor which its scheme needs, since a default would give other weights."""
    needs = {"zero_point": fields.get("symmetric") is False, "g_idx": fields.get("actorder") in ("group", True)}
    for part, is_needed in needs.items():
        expect(
            not is_needed or f"{module}.weight_{part}" in shards.shapes, f"it lacks the tensor {module}.weight_{part}"
        )
    may_be_exponents = not isinstance(grid, Integer) or "uint8" in str(fields.get("scale_dtype"))
    if not (may_be_exponents and shards.dtypes[f"{module}.weight_scale"] == "U8"):
        shards.expect_floats(f"{module}.weight_scale")


def _read(shards: Shards, module: str, grid: Grid, block: tuple[int, ...], order: Array | None) -> Coded:
    (rows, columns), (scale, scale_grid) = _shape(shards, module, grid), _scale(shards, module)
    is_packed, name = f"{module}.weight_packed" in shards.shapes, f"{module}.weight_zero_point"
    zero_point = shards.read(name) if name in shards.shapes else None

    def signed(values: Array) -> Array:
        return (values - np.uint8(2 ** (grid.bits - 1))).view(np.int8)

    if zero_point is not None and zero_point.dtype == np.int32 and zero_point.ndim == 2:
        zero_point = signed(unpacked(zero_point.T, grid.bits, rows)).T
    if is_packed:
        bits = unpacked(shards.read(f"{module}.weight_packed"), grid.bits, columns)
        elements = signed(bits) if isinstance(grid, Integer) else grid.from_bits(bits)
    else:
        elements = shards.read(f"{module}.weight")
    counts = [-(-size // step) for size, step in zip(elements.shape, block, strict=True)]
    for part in (scale, scale if zero_point is None else zero_point):
        fits = part.squeeze().shape == tuple(count for count in counts if count > 1)
        expect(fits, f"its scales or zero points are {list(part.shape)}, and its config makes them {counts}")
    for codes in (elements, zero_point):
        if codes is not None and codes.dtype.kind != "f" and isinstance(grid, Integer):
            expect(grid.lowest <= codes.min() and codes.max() <= grid.highest, f"its codes do not fit {grid.bits} bits")
    coded = Coded.of(elements if order is None else elements[:, order], grid, scale, zero_point, block, scale_grid)
    if is_packed or shards.dtypes[f"{module}.weight"] not in ("F16", "BF16", "F32", "F64"):
        return coded
    scaling = Scaling(coded.scale, coded.zero_point).map(coded.spread)  # it was saved before it was compressed
    return replace(coded, elements=grid.quantize_scaled(coded.elements, scaling, 0))


def _input_cast(shards: Shards, module: str, fields: Fields | None, weights: Grid) -> CastInput | None:
    if not fields:
        return casting_to(INT8_GROUPS) if isinstance(weights, Integer) else None
    grid, strategy, group = _grid(fields), fields.get("strategy") or "tensor", fields.get("group_size")
    if f"{module}.input_global_scale" in shards.shapes:
        second = np.float32(1) / shards.read(f"{module}.input_global_scale").reshape(1)

        def to_nvfp4(builder: Builder, x: str) -> str:
            cast = Cast(NVFP4, second_scale=builder.shared_constant(second, f"{x}:second_scale"))
            return builder.emit("identity", x, casts={"input": cast})

        return to_nvfp4
    if not fields.get("dynamic"):
        name = f"{module}.input_zero_point"
        scaling = Scaling(shards.read(f"{module}.input_scale"), shards.read(name) if name in shards.shapes else None)
        expect(scaling.scale.size == 1, f"the input of {module} has static scales by {strategy}")
        return lambda builder, x: cast_statically(builder, x, grid, scaling)
    per: str | int = fields["group_size"] if strategy == "group" else strategy
    expect(strategy in ("token", "tensor", "group"), f"the input of {module} has dynamic scales by {strategy}")
    if isinstance(grid, Integer):
        return lambda builder, x: cast_dynamically(builder, x, per, fields.get("symmetric", True), 2**grid.bits)
    is_mx = "uint8" in str(fields.get("scale_dtype"))
    return casting_to(parse_format(f"mxfp{grid.bits}:group{group}") if is_mx else Scaled(grid, per))


def read_layers(shards: Shards, settings: Fields) -> Iterator[QuantizedLayer]:
    schemes = list((settings.get("config_groups") or {}).values())
    layouts = [settings.get("format"), *(scheme.get("format") for scheme in schemes)]
    for layout in filter(None, layouts):
        expect(layout in _LAYOUTS.split(), f"its layout {layout!r} is not one of: {', '.join(_LAYOUTS.split())}")
    sparse_layout = (settings.get("sparsity_config") or {}).get("format", "dense")
    expect(sparse_layout == "dense", f"its sparse layout {sparse_layout!r} is not read")
    expect(not settings.get("transform_config"), "it has a transform_config, whose rotations Octavo does not apply")
    if settings.get("kv_cache_scheme") or any(scheme.get("output_activations") for scheme in schemes):
        message = "the checkpoint also rounds its KV cache or its layers' outputs, which Octavo leaves in float"
        warnings.warn(message, SourceWarning, stacklevel=1)
        for module in shards.modules_with("k_scale"):
            shards.claim(module, *_CACHE_PARTS)

    for module in shards.modules_with("weight_scale"):
        shards.claim(module, *_PARTS)
        scheme = _scheme_of(module, [scheme for scheme in schemes if scheme.get("weights")])
        _check_parts(shards, module, scheme["weights"], grid := _grid(scheme["weights"]))
        expect(len(shape := _shape(shards, module, grid)) == 2, f"the weight of {module} is no matrix")
        block, order = _block(scheme["weights"], shape), None
        if f"{module}.weight_g_idx" in shards.shapes and (groups := shards.read(f"{module}.weight_g_idx")).min() >= 0:
            order = group_order(groups, block[1])
        cast_input = _input_cast(shards, module, scheme.get("input_activations"), grid)
        read = functools.partial(_read, shards, module, grid, block, order)
        yield QuantizedLayer(f"{module}.weight", shape, read, cast_input, order)


def read_fp8_layers(shards: Shards, settings: Fields) -> Iterator[QuantizedLayer]:
    """E4M3 in tiles, as DeepSeek's and Qwen's are published. Despite its name, `weight_scale_inv` multiplies."""

    def read(module: str, block: tuple[int, ...]) -> Coded:
        return Coded.of(shards.read(f"{module}.weight"), E4M3, shards.read(f"{module}.weight_scale_inv"), None, block)

    expect(settings.get("activation_scheme", "dynamic") == "dynamic", "its activations have static scales")
    for module in shards.modules_with("weight_scale_inv"):
        shards.claim(module, "weight", "weight_scale_inv")
        expect(len(shape := shards.shapes[f"{module}.weight"]) == 2, f"the weight of {module} is no matrix")
        expect(shards.dtypes[f"{module}.weight_scale_inv"] in ("F32", "BF16", "F16"), "its scales are no floats")
        block = tuple(settings.get("weight_block_size") or shape)
        cast_input = casting_to(Scaled(E4M3, block[1] if block != shape else "token"))
        yield QuantizedLayer(f"{module}.weight", shape, functools.partial(read, module, block), cast_input)
