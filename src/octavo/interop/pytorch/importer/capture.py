"""Exports a module from an example."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._dynamo import config as dynamo_config
from torch.utils import _pytree as pytree

from octavo.errors import OctavoError, first_line
from octavo.graph import sizes
from octavo.graph.ir import INPUT_DEFAULTS, Array, Graph, Input, Limits, Type
from octavo.interop.pytorch.importer.lazy_tensor import without_weights
from octavo.interop.pytorch.importer.size_checks import resized, with_checked_limits
from octavo.interop.pytorch.importer.stand_ins import plain_attention, without_unrolling
from octavo.interop.pytorch.importer.symbols import Symbols, name_symbols, root_limits, user_placeholders
from octavo.interop.pytorch.importer.torch_model import TorchModel
from octavo.interop.pytorch.importer.translate import translate
from octavo.interop.pytorch.origins import TOKEN_INPUTS
from octavo.support.quiet import quiet


class DeclaredAxis(NamedTuple):
    """What the caller said of a dynamic axis."""

    name: str | None = None
    limits: Limits = Limits()


def capture(model: TorchModel, dynamic_shapes: Any = None, text: bool = False) -> Graph:
    """Traces a module into a graph. By default first axes are dynamic, and for a `text` model token axes too."""
    example = model.example
    axes = _default_axes(example, text) if dynamic_shapes is None else _declared_axes(model, dynamic_shapes)
    # Export fixes any size that is 1 in the example. It grows to a size that no unrelated axis has.
    grown_to = min(set(range(2, len(axes) + 3)) - {example[name].shape[axis] for name, axis in axes})
    example = {
        name: resized(array, {a: grown_to for n, a in axes if n == name and array.shape[a] == 1})
        for name, array in example.items()
    }
    try:
        outputs = model(example)
    except Exception as error:
        grown = any(array.shape != model.example[name].shape for name, array in example.items())
        hint = " with its axes of 1 made longer. Pass dynamic_shapes to say which axes may vary" if grown else ""
        raise OctavoError(f"the module fails on the example{hint}: {first_line(error)}") from error
    if not outputs:
        raise OctavoError("the module returns no tensors")

    arguments, options = model.arguments(example)
    if dynamic_shapes is None:
        dynamic_shapes = torch.export.ShapesCollection()
        tensors = [leaf for leaf in pytree.tree_leaves((arguments, options)) if torch.is_tensor(leaf)]
        for name, tensor in zip(example, tensors, strict=True):
            dynamic_shapes[tensor] = {axis: torch.export.Dim.AUTO for owner, axis in axes if owner == name}
    try:
        with (
            without_weights(model.module),
            model.evaluating(),
            quiet(),
            plain_attention(),
            without_unrolling(),
            dynamo_config.patch(fake_tensor_cache_enabled=False),  # with symbolic sizes it costs more than it saves
        ):
            program = torch.export.export(model.module, arguments, options, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise OctavoError(f"torch.export cannot capture {type(model.module).__name__}: {first_line(error)}") from error

    names = list(example)
    chosen = {(names.index(owner), axis): spec.name for (owner, axis), spec in axes.items() if spec.name}
    graph, symbols = graph_of(program, example, list(outputs), chosen)
    declared: dict[str, Limits] = {}
    for (owner, axis), spec in axes.items():
        size = symbols.axes.get((names.index(owner), axis), 0)
        declared |= dict.fromkeys(sizes.symbols_in(size), root_limits(size, spec.limits))
    return with_checked_limits(graph, model, example, symbols, declared)


def graph_of(
    program: Any, example: Mapping[str, Array], outputs: list[str], chosen: Mapping[tuple[int, int], str]
) -> tuple[Graph, Symbols]:
    """Translates a program, and gives its symbols too. `chosen` are the names that the caller gave to axes."""
    symbols = name_symbols(program, list(example), chosen)

    def translated(symbols: Symbols) -> tuple[Graph, Symbols]:
        inputs = {}
        for (name, array), node in zip(example.items(), user_placeholders(program), strict=True):
            try:
                inputs[name] = _describe_input(name, array, symbols.shape(node.meta["val"]))
            except OctavoError as error:
                raise OctavoError(f"the input {name!r} is traced {error}") from None
        with quiet():
            return translate(program, symbols, inputs, outputs), symbols

    try:
        return translated(symbols)
    except OctavoError:
        if (in_steps := symbols.in_steps()) is None:
            raise
    return translated(in_steps)


def _default_axes(example: Mapping[str, Array], text: bool) -> dict[tuple[str, int], DeclaredAxis]:
    axes = {(name, 0): DeclaredAxis() for name, array in example.items() if array.ndim}
    token_inputs = [
        name for name, array in example.items() if array.ndim == 2 and (name in TOKEN_INPUTS or len(example) == 1)
    ]
    return axes | {(name, 1): DeclaredAxis("tokens") for name in token_inputs if text}


def _declared_axes(model: TorchModel, dynamic_shapes: Any) -> dict[tuple[str, int], DeclaredAxis]:
    names = list(model.example)
    if isinstance(dynamic_shapes, Mapping):
        by_input = dict(dynamic_shapes)
    elif isinstance(dynamic_shapes, tuple | list):
        by_input = dict(zip(names, dynamic_shapes, strict=False))
    else:
        raise OctavoError("dynamic_shapes must be a dict by input name or a tuple, as torch.export takes it")
    axes = {}
    for name in names:
        spec = by_input.get(name) or {}
        if not isinstance(spec, Mapping | tuple | list):
            raise OctavoError(f"dynamic_shapes for {name!r} must map axes to sizes, such as {{0: Dim.DYNAMIC}}")
        for axis, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            fixed = dim is None or isinstance(dim, int) or getattr(getattr(dim, "type", None), "name", "") == "STATIC"
            if not fixed and isinstance(axis, int) and axis < model.example[name].ndim:
                axes[name, axis] = _declared_axis(dim)
    return axes


def _declared_axis(dim: Any) -> DeclaredAxis:
    """What a Dim says. One that is derived, as `2 * Dim("h")` is, has its root's name."""
    root, derive = getattr(dim, "root", dim), getattr(dim, "fn", int)
    label, least, most = (getattr(root, field, None) for field in ("__name__", "min", "max"))
    limits = Limits(max(1, derive(int(least or 1))), derive(int(most)) if most is not None and most < 2**62 else None)
    return DeclaredAxis(label if label and label.isidentifier() else None, limits)


def _describe_input(name: str, example: Array, shape: sizes.Shape) -> Input:
    binary = example.ndim == 2 and np.isin(example, (0, 1)).all() and (example.any() or example.dtype.kind != "f")
    is_mask = name.lower().endswith("mask") and bool(binary)
    default = INPUT_DEFAULTS.get(name) if is_mask or name == "token_type_ids" else None
    return Input(Type(example.dtype.name, shape), default, is_mask)
