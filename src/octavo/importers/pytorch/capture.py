"""Exports a module from an example, and checks that the trace holds for other sizes."""

from __future__ import annotations

import contextlib
import copy
import inspect
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from octavo.errors import OctavoError, first_line
from octavo.graph import sizes
from octavo.graph.interpreter import interpret
from octavo.graph.ir import Array, Graph, Input, Limits, Type
from octavo.importers.pytorch.symbols import TOKEN_INPUTS, Symbols, name_symbols, user_placeholders
from octavo.importers.pytorch.translate import to_numpy, translate

_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0}


class TorchModel:
    """A module with an example call, which can be repeated with other tensors in the example's places."""

    def __init__(self, module: Any, example: Any) -> None:
        half = (torch.float16, torch.bfloat16, torch.float64)
        if any(tensor.dtype in half or tensor.device.type != "cpu" for tensor in module.parameters()):
            module = copy.deepcopy(module).to("cpu").float()
        self.module = module
        if isinstance(example, Mapping):
            call: Any = ((), dict(example))
        else:
            call = (tuple(example) if isinstance(example, tuple | list) else (example,), {})
        paths, self._structure = pytree.tree_flatten_with_path(call)
        # Cloned, because export merges two inputs that are one object.
        self._leaves = [_as_example(leaf) for _, leaf in paths]
        self._places = {
            self._input_name(path): index
            for index, (path, _) in enumerate(paths)
            if torch.is_tensor(self._leaves[index])
        }
        if not self._places:
            raise OctavoError("the example has no tensors. Give a tuple or dict of the tensors that forward takes.")

    def _input_name(self, path: Any) -> str:
        group, first, *rest = path
        if group.idx == 1:
            return _join([first, *rest])
        parameters = inspect.signature(self.module.forward).parameters.values()
        positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return "_".join(
            filter(None, [positional[first.idx] if first.idx < len(positional) else f"input_{first.idx}", _join(rest)])
        )

    @property
    def example(self) -> dict[str, Array]:
        return {name: to_numpy(self._leaves[index]) for name, index in self._places.items()}

    def arguments(self, inputs: Mapping[str, Array]) -> Any:
        leaves = list(self._leaves)
        for name, index in self._places.items():
            leaves[index] = torch.tensor(inputs[name]).to(leaves[index].dtype)
        return pytree.tree_unflatten(leaves, self._structure)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """The caller's module gets its training flags back."""
        flags = [(module, module.training) for module in self.module.modules()]
        try:
            for module, _ in flags:
                module.training = False
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            for module, training in flags:
                module.training = training

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        arguments, options = self.arguments(inputs)
        with self.evaluating():
            paths, _ = pytree.tree_flatten_with_path(self.module(*arguments, **options))
        names = [_join(path) for path, _ in paths]
        return {
            name if name[:1].isalpha() else "_".join(filter(None, ["output", name])): to_numpy(leaf)
            for name, (_, leaf) in zip(names, paths, strict=True)
            if torch.is_tensor(leaf)
        }


def _as_example(leaf: Any) -> Any:
    leaf = torch.from_numpy(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf
    if not torch.is_tensor(leaf):
        return leaf
    return leaf.detach().cpu().to(torch.float32 if leaf.is_floating_point() else leaf.dtype, copy=True)


def _join(path: Any) -> str:
    return "_".join(str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", key)))) for key in path)


@dataclass(frozen=True)
class _Axis:
    """What the caller said of a dynamic axis."""

    name: str | None = None
    least: int = 1
    most: int | None = None


def capture(model: TorchModel, dynamic_shapes: Any = None, text: bool = False) -> Graph:
    """Without `dynamic_shapes`, first axes are dynamic, and for a `text` model, token axes too."""
    example = model.example
    if dynamic_shapes is None:
        axes = _default_axes(example, text)
    else:
        axes = _declared_axes(model, dynamic_shapes)
    # Export fixes any size that is 1 in the example.
    example = {
        name: _resized(array, {a: 2 for n, a in axes if n == name and array.shape[a] == 1})
        for name, array in example.items()
    }
    try:
        outputs = model(example)
    except Exception as error:
        grown = any(array.shape != model.example[name].shape for name, array in example.items())
        hint = " with its axes of 1 doubled. Pass dynamic_shapes to say which axes may vary" if grown else ""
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
        with model.evaluating(), _quiet():
            program = torch.export.export(model.module, arguments, options, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise OctavoError(f"torch.export cannot capture {type(model.module).__name__}: {first_line(error)}") from error

    names = list(example)
    chosen = {(names.index(owner), axis): spec.name for (owner, axis), spec in axes.items() if spec.name}
    symbols = name_symbols(program, names, chosen)
    inputs = {
        name: _describe_input(name, array, symbols.shape(node.meta["val"]))
        for (name, array), node in zip(example.items(), user_placeholders(program), strict=True)
    }
    with _quiet():
        graph = translate(program, symbols, inputs, list(outputs))
    declared = {
        symbols.axes[key]: spec
        for (owner, axis), spec in axes.items()
        if (key := (names.index(owner), axis)) in symbols.axes
    }
    return _with_checked_limits(graph, model, example, symbols, declared)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Export logs, and prints half-built graphs, when it fails. Our error says what matters."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _default_axes(example: Mapping[str, Array], text: bool) -> dict[tuple[str, int], _Axis]:
    axes = {(name, 0): _Axis() for name, array in example.items() if array.ndim}
    token_inputs = [
        name for name, array in example.items() if array.ndim == 2 and (name in TOKEN_INPUTS or len(example) == 1)
    ]
    return axes | {(name, 1): _Axis("tokens") for name in token_inputs if text}


def _declared_axes(model: TorchModel, dynamic_shapes: Any) -> dict[tuple[str, int], _Axis]:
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
        for axis, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            fixed = dim is None or isinstance(dim, int) or getattr(getattr(dim, "type", None), "name", "") == "STATIC"
            if not fixed and isinstance(axis, int) and axis < model.example[name].ndim:
                label, most = getattr(dim, "__name__", ""), getattr(dim, "max", None)
                axes[name, axis] = _Axis(
                    label if label.isidentifier() else None,
                    int(getattr(dim, "min", None) or 1),
                    int(most) if most is not None and most < 2**62 else None,
                )
    return axes


def _describe_input(name: str, example: Array, shape: sizes.Shape) -> Input:
    binary = example.ndim == 2 and np.isin(example, (0, 1)).all() and (example.any() or example.dtype.kind != "f")
    is_mask = "mask" in name and bool(binary)
    default = _DEFAULTS.get(name) if is_mask or name == "token_type_ids" else None
    return Input(Type(example.dtype.name, shape), default, is_mask)


def _resized(array: Array, lengths: Mapping[int, int]) -> Array:
    for axis, length in lengths.items():
        array = np.take(array, np.arange(length), axis, mode="wrap")
    return array


def _with_checked_limits(
    graph: Graph, model: TorchModel, example: Mapping[str, Array], symbols: Symbols, declared: Mapping[str, _Axis]
) -> Graph:
    """Runs the module wherever the trace may not hold. Its own limits are kept; a different path is refused."""
    limits = {name: Limits(declared.get(name, _Axis()).least, traced.most) for name, traced in symbols.limits.items()}
    for name, size in symbols.doubtful_sizes():
        allowed, traced = declared.get(name, _Axis()), symbols.limits[name]
        if size < allowed.least or size > (allowed.most or size):
            continue
        lengths = {**symbols.example, name: size}
        inputs = {
            input_name: _resized(
                example[input_name], dict(enumerate(sizes.evaluate(length, lengths) for length in spec.type.shape))
            )
            for input_name, spec in graph.inputs.items()
        }
        if "attention_mask" in inputs and graph.inputs["attention_mask"].is_mask:
            inputs["attention_mask"] = np.ones_like(inputs["attention_mask"])
        try:
            expected = model(inputs)
        except Exception:
            if size < traced.least:
                limits[name] = replace(limits[name], least=size + 1)
            continue
        if _agrees(graph, inputs, expected):
            continue
        if size < traced.least and not _runs(graph, inputs) and size <= 2:
            limits[name] = replace(limits[name], least=size + 1)  # such as x[:, 1:], which is empty there
            continue
        raise OctavoError(
            f"the module computes something else when {name} is {size} than when it is {symbols.example[name]}, as in "
            "the example, and one graph cannot do both. Remove the branch on that size, or give dynamic_shapes a Dim "
            "whose min and max keep to one side of it."
        )
    return replace(graph, limits=limits)


def _runs(graph: Graph, inputs: Mapping[str, Array]) -> bool:
    try:
        interpret(graph, inputs)
    except OctavoError:
        return False
    return True


def _agrees(graph: Graph, inputs: Mapping[str, Array], expected: Mapping[str, Array]) -> bool:
    """Shapes may differ by axes of 1, which a module's `squeeze()` drops and we keep."""
    try:
        found = interpret(graph, inputs)
    except OctavoError:
        return False
    for name, theirs in expected.items():
        ours, scale = found.get(name), np.abs(theirs[np.isfinite(theirs)].astype(np.float64)).max(initial=0)
        if (
            ours is None
            or ours.size != theirs.size
            or not np.allclose(ours.ravel(), theirs.ravel(), 0, 1e-3 * scale + 1e-6, True)
        ):
            return False
    return True
