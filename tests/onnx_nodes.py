"""Runs the node tests of the installed onnx package through the importer, the passes and the engine."""

import copy
import re
import warnings

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper
from onnx.backend.test.case import node

from octavo import OctavoError
from octavo.compiler.passes import run_passes
from octavo.interop.onnx.importer.translate import translate
from octavo.runtime import Engine

RIGHT, REFUSED = "right", "refused"
_LEFT_OUT = re.compile(r"sce_|nllloss|string|strnorm|regex|tfidf|adagrad|adam|momentum|training")
# Where a case's inputs or results are of a type, the error that holding and computing them in float32 explains.
_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}
_FLOAT32_NOISE = 1e-5


def cases():
    """Every case, but for losses, strings and training."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in node.collect_testcases() if not _LEFT_OUT.search(case.name)]


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _held(array):
    """An array in the one of Octavo's dtypes that holds it."""
    kind = ir.DataType.from_numpy(np.asarray(array).dtype)
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(
            np.float32 if kind.is_floating_point() else np.int64 if kind.is_integer() else bool
        )


def _run(model, inputs, constants):
    model = copy.deepcopy(model)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(inputs[name]), name) for name in constants)
    graph = run_passes(translate(ir.from_proto(model)), drops_inner_casts=True)
    return list(Engine(graph, 1).plan().run({name: _held(inputs[name]) for name in graph.inputs}).values())


def _fault(case, found, expected):
    """What is wrong with one output, if anything."""
    slack, expected = _TOLERANCES.get(np.asarray(expected).dtype.name, 0), _held(expected)
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"{found.dtype}{found.shape} is not {expected.dtype}{expected.shape}"
    if expected.dtype != np.float32:
        is_near = found == expected
    else:
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        noise = max(case.atol, min(largest, 1) * max(slack, _FLOAT32_NOISE))
        is_near = np.isclose(found, expected, max(case.rtol, slack), noise, equal_nan=True)
    return None if is_near.all() else f"{found[~is_near][:4]} is not {expected[~is_near][:4]}"


def outcome(case):
    """RIGHT, REFUSED, or what is wrong. A crash is raised.

    Octavo needs shapes, axes and some weights to be constants. So a refused case is tried again with its inputs after
    the first as constants, and if the first is a list of integers, such as a shape, with that too.
    """
    (given, expected), names = case.data_sets[0], [value.name for value in case.model.graph.input]
    inputs = dict(zip(names, map(_array, given), strict=True))
    tries = [[]]
    if all(isinstance(value, np.ndarray | np.generic) and value.dtype != object for value in inputs.values()):
        is_shape = [value.ndim < 2 and value.dtype.kind == "i" for value in inputs.values()][:1] == [True]
        tries += [constants for constants in (names[1:], names if is_shape else []) if constants]
    for constants in tries:
        try:
            found = _run(case.model, inputs, constants)
        except OctavoError as error:
            if "it is not valid" in str(error):  # every case is, so a translator has crashed
                raise
            continue
        faults = (_fault(case, ours, _array(theirs)) for ours, theirs in zip(found, expected, strict=True))
        return next(filter(None, faults), RIGHT)
    return REFUSED
