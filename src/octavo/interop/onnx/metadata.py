"""What the importer and the exporter agree on: metadata keys (PyTorch's, but for three) and the order of gates."""

from pathlib import Path

PRODUCER = "octavo"

NAMESPACE = "namespace"
CLASS_HIERARCHY = "pkg.torch.onnx.class_hierarchy"
NAME_SCOPES = "pkg.torch.onnx.name_scopes"
FX_NODE = "pkg.torch.onnx.fx_node"
STACK_TRACE = "pkg.torch.onnx.stack_trace"
ORIGINAL_NAME = "pkg.torch.onnx.original_node_name"
INPUT_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
INPUT_PERSISTENT = "pkg.torch.export.graph_signature.InputSpec.persistent"
OUTPUT_KIND = "pkg.torch.export.graph_signature.OutputSpec.kind"

# On a Softmax or a MatMul: the export left out Octavo's own casts here, which an import may put back.
DROPPED_CASTS = "octavo.dropped_casts"
# On the model: the most that each named size may be, as JSON.
LIMITS = "octavo.limits"
# On the model: the places where a coarse function was written as the exact one, one to a line.
COARSE = "octavo.coarse"

# For each of ONNX's gates, its place in PyTorch's order.
GATE_ORDERS = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "tanh": (0,), "relu": (0,)}


def serialization_of(path: Path) -> str:
    return "textproto" if path.suffix == ".textproto" else "protobuf"


def runtime_source(path: Path) -> str | bytes:
    """What ONNX Runtime takes for a file. It cannot read the text form."""
    import onnx

    return onnx.load(path).SerializeToString() if serialization_of(path) == "textproto" else str(path)
