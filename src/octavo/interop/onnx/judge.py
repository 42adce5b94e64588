"""ONNX Runtime as the judge of an ONNX file."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from octavo.graph.ir import Array, Graph
from octavo.interop.judge import Encode, OutputJudge, Run
from octavo.interop.onnx.importer.text_inputs import empty_cache_shape
from octavo.interop.onnx.metadata import runtime_source

_ROUNDED_TOLERANCE = 0.5  # two runtimes round apart, and a quantized model grows the difference to its own noise


class RuntimeJudge(OutputJudge):
    extra = "onnx"

    def __init__(self, path: Path, graph: Graph, task: str | None, encode: Encode | None, first_position: int) -> None:
        super().__init__("onnxruntime", functools.partial(_open_in_runtime, path, first_position), graph, task, encode)
        if graph.has_casts or _has_halves(path):
            self.tolerance = _ROUNDED_TOLERANCE


def _has_halves(path: Path) -> bool:
    """Whether the file has 16-bit weights, with which ONNX Runtime also computes in 16 bits."""
    kinds = {tensor.data_type for tensor in onnx.load(path, load_external_data=False).graph.initializer}
    return bool(kinds & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16})


def _open_in_runtime(path: Path, first_position: int) -> Run:
    """The file's function in ONNX Runtime, unfused. Inputs that the importer derived are made as Optimum makes them."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")  # or its int8 sums saturate without VNNI
    session = onnxruntime.InferenceSession(runtime_source(path), options, providers=["CPUExecutionProvider"])

    def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
        given = {wanted.name: _input(wanted, inputs, first_position) for wanted in session.get_inputs()}
        results = zip(session.get_outputs(), session.run(None, given), strict=True)
        # The runtime gives 8-bit floats as their bytes.
        return {output.name: found.view(_dtype_of(output)) for output, found in results}

    return run


def _dtype_of(value: Any) -> np.dtype[Any]:
    element = onnx.TensorProto.DataType.Value(value.type.removeprefix("tensor(").removesuffix(")").upper())
    return onnx.helper.tensor_dtype_to_np_dtype(element)


def _input(wanted: Any, inputs: Mapping[str, Array], first_position: int) -> Array:
    dtype, first = _dtype_of(wanted), next(iter(inputs.values()))
    if wanted.name in inputs:
        return np.asarray(inputs[wanted.name], dtype)
    if wanted.name == "position_ids":
        return np.broadcast_to(np.arange(first.shape[1], dtype=dtype) + first_position, first.shape).copy()
    return np.zeros(empty_cache_shape(wanted.shape, len(first)), dtype)  # or a switch that is off
