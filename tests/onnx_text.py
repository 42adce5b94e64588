"""Small ONNX models written as text, and run both in Octavo and in ONNX Runtime."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from checks import assert_close
from onnx import helper, numpy_helper

from octavo.compiler.passes import run_passes
from octavo.interop.onnx.importer.translate import translate
from octavo.runtime import Engine


def model_of(body, inputs, constants=None, opset=21, axes=None, outputs="y", functions=""):
    """A model of these nodes. `axes` gives an input's declared shape, in place of its array's."""
    imports = f'["": {opset}, "com.microsoft": 1, "local": 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> g () => () {{ {body} }} {functions}")
    for name, array in inputs.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, (axes or {}).get(name, array.shape)))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()
    )
    return model


def graph_of(model):
    return run_passes(translate(ir.from_proto(model)), drops_inner_casts=True)


def run_graph(graph, inputs):
    return list(Engine(graph, 1).plan().run(inputs).values())


def in_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, inputs)


def assert_agrees(body, inputs, constants=None, share=1e-5, where=..., **options):
    """Compares every output with ONNX Runtime's, at the places `where`, and gives Octavo's graph."""
    model = model_of(body, inputs, constants, **options)
    graph = graph_of(model)
    for ours, theirs in zip(run_graph(graph, inputs), in_runtime(model, inputs), strict=True):
        assert ours.shape == theirs.shape
        assert_close(ours[where], theirs[where], share if theirs.dtype.kind == "f" else 0)
    return graph
