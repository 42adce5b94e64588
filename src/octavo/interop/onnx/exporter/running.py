"""Opens an export in ONNX Runtime, and finds out which kernels that gives it."""

from __future__ import annotations

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from octavo.errors import first_line
from octavo.graph.ir import Trait
from octavo.interop.onnx.metadata import runtime_source
from octavo.interop.target import Export, NoRuntimeError, counted

_INTEGER_KERNELS = (
    *("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulInteger", "QLinearMatMul", "QGemm"),
    *("MatMulNBits", "QLinearConv"),
)


def open_session(path: Path, optimized: Path | None = None) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise NoRuntimeError("it is not installed") from error
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if optimized is not None:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(optimized)
    try:
        return onnxruntime.InferenceSession(runtime_source(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise NoRuntimeError(f"it does not load the file ({first_line(error)})") from error


def kernel_notes(export: Export) -> list[str]:
    """Says which integer kernels the runtime chose. It is silent when it misses a fusion or rounds by itself."""
    graph = export.graph.extract(export.outputs)
    layers = sum(node.has(Trait.GEMM) and node.weight in graph.codes for node in graph.nodes)
    if not layers:
        return []
    with tempfile.TemporaryDirectory() as folder:
        try:
            open_session(export.path, optimized := Path(folder, "optimized.onnx"))
        except NoRuntimeError:
            return []
        import onnx

        found = Counter(node.op_type for node in onnx.load(optimized).graph.node if node.op_type in _INTEGER_KERNELS)
    listed = f" ({', '.join(f'{count} {kernel}' for kernel, count in found.items())})" if found else ""
    note = f"ONNX Runtime has integer kernels for {found.total()} of its {counted(layers, 'quantized layer')}{listed}."
    return [note, "MatMulNBits rounds its input to 8 bits by itself."] if "MatMulNBits" in found else [note]
