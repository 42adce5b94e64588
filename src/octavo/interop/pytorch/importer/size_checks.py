"""Checks that a trace holds at sizes other than the example's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.interpreter import interpret
from octavo.graph.ir import Array, Graph, Limits
from octavo.interop.pytorch.importer.markers import without_markers
from octavo.interop.pytorch.importer.stand_ins import NoBagsError, checked_bags
from octavo.interop.pytorch.importer.symbols import Symbols
from octavo.interop.pytorch.importer.torch_model import TorchModel

_LONG = 512  # a limit of this size or more is no surprise to a caller


def resized(array: Array, lengths: Mapping[int, int]) -> Array:
    for axis, length in lengths.items():
        array = np.take(array, np.arange(length), axis, mode="wrap")
    return array


def with_checked_limits(
    graph: Graph,
    model: TorchModel,
    example: Mapping[str, Array],
    symbols: Symbols,
    declared: Mapping[str, Limits],
) -> Graph:
    """Sets the graph's size limits by running the module wherever the trace may not hold. A branch is refused."""
    limits = {name: Limits(declared.get(name, Limits()).least, traced.most) for name, traced in symbols.limits.items()}
    for name, size in symbols.doubtful_sizes():
        allowed, traced = declared.get(name, Limits()), symbols.limits[name]
        if size < allowed.least or size > (allowed.most or size):
            continue
        if size > (traced.most or size) >= _LONG:
            continue  # such as a table of positions that grows. The limit keeps these sizes out
        lengths = {**symbols.example, name: size}
        inputs = {
            input_name: resized(
                example[input_name], dict(enumerate(sizes.evaluate(length, lengths) for length in spec.type.shape))
            )
            for input_name, spec in graph.inputs.items()
        }
        if "attention_mask" in inputs and graph.inputs["attention_mask"].is_mask:
            inputs["attention_mask"] = np.ones_like(inputs["attention_mask"])
        try:
            with checked_bags():
                expected = model(inputs)
        except NoBagsError:
            continue  # resizing broke the offsets, which says nothing about this size
        except Exception:
            if size < traced.least:
                limits[name] = replace(limits[name], least=size + 1)
            continue
        found = _try_running(without_markers(graph), inputs)
        if found is not None and all(_agrees(found.get(output), array) for output, array in expected.items()):
            continue
        if size < traced.least and found is None and size <= 2:
            limits[name] = replace(limits[name], least=size + 1)  # such as x[:, 1:], which is empty there
            continue
        raise OctavoError(
            f"the module computes something else when {name} is {size} than when it is {symbols.example[name]}, as in "
            "the example, and one graph cannot do both. Remove the branch on that size, or give dynamic_shapes a Dim "
            "whose min and max keep to one side of it."
        )
    return replace(graph, limits=limits)


def _try_running(graph: Graph, inputs: Mapping[str, Array]) -> Mapping[str, Array] | None:
    try:
        return interpret(graph, inputs)
    except OctavoError:
        return None


def _agrees(ours: Array | None, theirs: Array) -> bool:
    """Whether two results are close. Shapes may differ by axes of 1, which a module's `squeeze()` drops and we keep."""
    if ours is None or ours.size != theirs.size:
        return False
    scale = np.abs(theirs[np.isfinite(theirs)].astype(np.float64)).max(initial=0)
    return np.allclose(ours.ravel(), theirs.ravel(), 0, 1e-3 * scale + 1e-6, True)
