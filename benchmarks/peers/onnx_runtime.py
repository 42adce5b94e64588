"""ONNX Runtime, with dynamic and with static int8."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.peer import USUAL, Peer, Runner, needs_linear_layers
from benchmarks.peers.source import Batch, Source

# The dynamic model's file is named for how it computes attention, which is then reported with its times.
_ATTENTION = {
    "dynamic-optimized.onnx": "attention fused by its optimizer",
    "dynamic-exported.onnx": "attention exported as MultiHeadAttention, since its optimizer does not find it",
    "dynamic-unfused.onnx": "attention not fused, since it has no operator of this kind",
}


def _weight_options() -> dict[str, bool]:
    """Without VNNI, ONNX Runtime's 8-bit products saturate, and its manual asks for `reduce_range`."""
    flags = Path("/proc/cpuinfo").read_text()
    return {"per_channel": True, "reduce_range": "avx2" in flags and "vnni" not in flags}


def _export(source: Source, attention: str) -> str:
    import torch

    path, reference = source.folder / f"float-{attention}.onnx", source.reference
    if not path.exists():
        axes = {0: "batch"} if reference.is_vision else {0: "batch", 1: "tokens"}
        torch.onnx.export(
            source.positional(attn_implementation=attention),
            source.example(),
            str(path),
            input_names=list(reference.inputs),
            output_names=list(reference.outputs),
            dynamic_axes=dict.fromkeys(reference.inputs, axes),
            opset_version=17,
            dynamo=False,
        )
    return str(path)


def _register_multi_head_attention() -> str:
    """Gives transformers a kind of attention that is exported as ONNX Runtime's fused operator, and names it."""
    import torch
    import transformers

    class MultiHeadAttention(torch.autograd.Function):  # type: ignore[misc]
        """Keys and values are split into heads, and queries and results are not."""

        @staticmethod
        def forward(_context: Any, query: Any, key: Any, value: Any, heads: int, scale: float, *bias: Any) -> Any:
            split = query.unflatten(2, (heads, -1)).transpose(1, 2)
            result = torch.nn.functional.scaled_dot_product_attention(split, key, value, *bias, scale=scale)
            return result.transpose(1, 2).flatten(2)

        @staticmethod
        def symbolic(graph: Any, query: Any, key: Any, value: Any, heads: int, scale: float, *bias: Any) -> Any:
            absent = graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
            operands = [query, key, value, *([absent, absent, *bias] if bias else [])]
            result = graph.op("com.microsoft::MultiHeadAttention", *operands, num_heads_i=heads, scale_f=scale)
            return result.setType(query.type())

    def attend(module: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **_: Any) -> tuple[Any, None]:
        heads, width = module.config.num_attention_heads, module.config.hidden_size
        joined = query.transpose(1, 2).reshape(query.shape[0], -1, width)
        return MultiHeadAttention.apply(joined, key, value, heads, scaling, *([] if mask is None else [mask])), None

    transformers.AttentionInterface.register("multi_head", attend)
    transformers.AttentionMaskInterface.register("multi_head", transformers.AttentionMaskInterface()["eager"])
    return "multi_head"


def _optimize(source: Source, attention: str) -> Any:
    from onnxruntime.transformers.optimizer import optimize_model

    kind, config = "vit" if source.reference.is_vision else "bert", source.config  # it fuses only if given the sizes
    return optimize_model(_export(source, attention), kind, config.num_attention_heads, config.hidden_size, opt_level=0)


def _most_fused(source: Source) -> tuple[str, Any]:
    """The name of the dynamic model's file, and the optimized float model to make it from."""
    import transformers

    optimized = _optimize(source, "eager")
    if optimized.get_fused_operator_statistics()["Attention"] == source.config.num_hidden_layers:
        return "dynamic-optimized.onnx", optimized
    if transformers.MODEL_MAPPING[type(source.config)].is_backend_compatible():
        return "dynamic-exported.onnx", _optimize(source, _register_multi_head_attention())
    return "dynamic-unfused.onnx", optimized


def _build_dynamic(source: Source) -> None:
    if any((source.folder / name).exists() for name in _ATTENTION):
        return
    import onnx
    from onnxruntime import quantization

    (name, optimized), fused = _most_fused(source), source.folder / "fused.onnx"
    optimized.save_model_to_file(str(fused))
    quantization.quantize_dynamic(
        fused,
        source.folder / name,
        op_types_to_quantize=["MatMul", "Attention", "Gemm"],
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        **_weight_options(),
    )
    fused.unlink()


def _build_static(source: Source) -> None:
    if (source.folder / "static.onnx").exists():
        return
    from onnxruntime import quantization

    batches, ready = iter(source.calibration), source.folder / "ready.onnx"

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Batch | None:
            return next(batches, None)

    quantization.quant_pre_process(_export(source, "eager"), ready, skip_symbolic_shape=True)
    quantization.quantize_static(
        ready,
        source.folder / "static.onnx",
        Reader(),
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["MatMul", "Gemm"] if source.reference.has_attention else None,
        extra_options={"MatMulConstBOnly": True},
        **_weight_options(),
    )
    ready.unlink()


def _runner(file: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(file, options)
    dtypes = {spec.name: np.int32 if "int32" in spec.type else None for spec in session.get_inputs()}
    return lambda batch: session.run(None, {name: np.asarray(batch[name], dtype) for name, dtype in dtypes.items()})


def _load_static(source: Source) -> dict[str, Runner]:
    return {USUAL: _runner(source.folder / "static.onnx", source.setup.threads)}


def _load_dynamic(source: Source) -> dict[str, Runner]:
    name = next(name for name in _ATTENTION if (source.folder / name).exists())
    return {_ATTENTION[name]: _runner(source.folder / name, source.setup.threads)}


STATIC = Peer("ORT static", "ONNX Runtime", _load_static, _build_static)
DYNAMIC = Peer("ORT dynamic", "ONNX Runtime", _load_dynamic, _build_dynamic, needs_linear_layers)
