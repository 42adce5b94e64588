"""Each peer's int8 model, built and run the way that its own manual recommends."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.models import MODELS, VISION, Setup, spread
from octavo.graph.ir import Array

Batch = dict[str, Array]
Runner = Callable[[Batch], list[Array]]

REFERENCE = "PyTorch float"
_HEADS = {
    "squad": ("AutoModelForQuestionAnswering", ("start_logits", "end_logits")),
    "reranker": ("AutoModelForSequenceClassification", ("logits",)),
    **dict.fromkeys(VISION, ("AutoModelForImageClassification", ("logits",))),
}
_CALIBRATION_SAMPLES = 128

transformers.utils.logging.disable_progress_bar()


class Source:
    """A reference model in PyTorch, with its tokenizer or its image processor."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._loader, self.outputs = _HEADS.get(name, ("AutoModel", ("last_hidden_state",)))
        self.is_vision, self.has_attention = name in VISION, name != "resnet"
        if self.is_vision:
            self.processor, self.inputs = (
                transformers.AutoImageProcessor.from_pretrained(MODELS[name]),
                ["pixel_values"],
            )
        else:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
            self.inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (name == "reranker")]

    def model(self, **options: Any) -> Any:
        return getattr(transformers, self._loader).from_pretrained(MODELS[self.name], **options).eval()

    def encode(self, *texts: list[str], max_length: int = 512) -> Batch:
        encoded = self.tokenizer(*texts, padding=True, truncation=True, max_length=max_length, return_tensors="np")
        return {name: encoded[name].astype(np.int64) for name in self.inputs}

    def pixels(self, paths: list[str]) -> Batch:
        images = [Image.open(path).convert("RGB") for path in paths]
        return {"pixel_values": np.asarray(self.processor(images, return_tensors="np")["pixel_values"], np.float32)}

    def positional(self, **options: Any) -> Any:
        """Exporters want plain tensors in and out."""
        model, inputs, outputs = self.model(**options), self.inputs, self.outputs

        class Positional(torch.nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, *tensors: Any) -> tuple[Any, ...]:
                result = self.model(**dict(zip(inputs, tensors, strict=True)))
                return tuple(result[name] for name in outputs)

        return Positional().eval()

    def example(self) -> tuple[Any, ...]:
        if self.is_vision:
            return (torch.zeros(2, 3, 224, 224),)
        return tuple(map(torch.from_numpy, self.encode(["a short line", "and a longer line than that"]).values()))

    def calibration(self, setup: Setup) -> list[Batch]:
        """From training or development data, so never the rows that are timed."""
        if self.is_vision:
            return [self.pixels([path]) for path in setup.calibration_images()]
        if self.name == "minilm":
            return [self.encode([row["text"]]) for row in spread(setup.rows("stsb-dev"), _CALIBRATION_SAMPLES)]
        fields = ("context",) if self.name == "e5" else ("question", "context")
        rows = spread(setup.rows("squad-train"), _CALIBRATION_SAMPLES)
        return [self.encode(*([row[field]] for field in fields), max_length=384) for row in rows]


def _needs_seven_bit_weights() -> bool:
    """Without VNNI, ONNX Runtime's 8-bit products saturate, and its manual asks for `reduce_range`."""
    flags = Path("/proc/cpuinfo").read_text()
    return "avx2" in flags and "vnni" not in flags


def _build_onnxruntime(source: Source, folder: Path, calibration: list[Batch]) -> None:
    import onnx
    from onnxruntime import quantization
    from onnxruntime.transformers.optimizer import optimize_model

    module, plain, fused, ready = (
        source.positional(attn_implementation="eager"),
        *(str(folder / f"{name}.onnx") for name in ("float", "fused", "ready")),
    )
    axes = {name: {0: "batch"} if source.is_vision else {0: "batch", 1: "tokens"} for name in source.inputs}
    torch.onnx.export(
        module,
        source.example(),
        plain,
        input_names=source.inputs,
        output_names=list(source.outputs),
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    weights = {"per_channel": True, "reduce_range": _needs_seven_bit_weights()}
    if source.has_attention:
        config = module.model.config  # attention is only fused when its sizes are given
        kind = "vit" if source.is_vision else "bert"
        optimized = optimize_model(plain, kind, config.num_attention_heads, config.hidden_size, opt_level=0)
        # None of its optimizer's model types finds the attention in ViT as transformers 5 writes it.
        if not source.is_vision and optimized.get_fused_operator_statistics()["Attention"] != config.num_hidden_layers:
            raise SystemExit("ONNX Runtime did not fuse attention, so the race would be unfair to it")
        optimized.save_model_to_file(fused)
        quantization.quantize_dynamic(
            fused,
            folder / "dynamic.onnx",
            op_types_to_quantize=["MatMul", "Attention", "Gemm"],
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            **weights,
        )
    batches = iter(calibration)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Batch | None:
            return next(batches, None)

    quantization.quant_pre_process(plain, ready, skip_symbolic_shape=True)
    quantization.quantize_static(
        ready,
        folder / "static.onnx",
        Reader(),
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["MatMul", "Gemm"] if source.has_attention else None,
        extra_options={"MatMulConstBOnly": True},
        **weights,
    )


def _build_openvino(source: Source, folder: Path, calibration: list[Batch]) -> None:
    import nncf
    import openvino

    model = openvino.convert_model(
        source.positional(),
        example_input=source.example(),
        input=[[-1, *tensor.shape[1:]] if source.is_vision else [-1, -1] for tensor in source.example()],
    )
    data = nncf.Dataset([list(batch.values()) for batch in calibration])
    quantized = nncf.quantize(
        model,
        data,
        subset_size=len(calibration),
        model_type=nncf.ModelType.TRANSFORMER if source.has_attention else None,
    )
    openvino.save_model(quantized, folder / "openvino.xml", compress_to_fp16=False)


def _build_ctranslate2(source: Source, folder: Path, _calibration: list[Batch]) -> None:
    import ctranslate2

    body = folder / "body"  # it converts the encoder alone
    source.model().base_model.save_pretrained(body)
    source.tokenizer.save_pretrained(body)
    ctranslate2.converters.TransformersConverter(str(body)).convert(
        str(folder / "ctranslate2"), quantization="int8", force=True
    )


def _onnxruntime(file: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(file, options)
    dtypes = {spec.name: np.int32 if "int32" in spec.type else None for spec in session.get_inputs()}
    return lambda batch: session.run(None, {name: np.asarray(batch[name], dtype) for name, dtype in dtypes.items()})


def _openvino(file: Path, threads: int, precision: str) -> Runner:
    """`precision` is that of the layers that are not int8."""
    import openvino

    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = openvino.Core().compile_model(file, "CPU", config).create_infer_request()
    return lambda batch: list(request.infer(list(batch.values())).values())


def _ctranslate2(source: Source, folder: Path, threads: int) -> Runner:
    import ctranslate2

    encoder = ctranslate2.Encoder(str(folder), compute_type="int8", intra_threads=threads)
    head = [module for module in source.model().modules() if isinstance(module, torch.nn.Linear)][-1]
    weight, bias = head.weight.detach().numpy(), head.bias.detach().numpy()

    def run(batch: Batch) -> list[Array]:
        lengths = batch["attention_mask"].sum(axis=1)
        rows = {
            name: [row[:length].tolist() for row, length in zip(array, lengths, strict=True)]
            for name, array in batch.items()
        }
        result = encoder.forward_batch(rows["input_ids"], token_type_ids=rows.get("token_type_ids"))
        if source.name == "reranker":
            return [np.array(result.pooler_output) @ weight.T + bias]
        hidden = np.array(result.last_hidden_state)
        # einsum, since NumPy's BLAS would leave threads spinning beside the peer's own.
        return (
            list(np.einsum("bsf,of->obs", hidden, weight) + bias[:, None, None]) if source.name == "squad" else [hidden]
        )

    return run


def _pytorch(module: Any, batch: Batch) -> list[Array]:
    with torch.inference_mode():
        return [tensor.numpy() for tensor in module(*map(torch.from_numpy, batch.values()))]


def _pytorch_int8(source: Source) -> Runner:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        configs = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        return functools.partial(_pytorch, torch.ao.quantization.quantize_dynamic(source.positional(), configs))


_LOADERS: dict[str, Callable[[Source, Path, int], Runner]] = {
    REFERENCE: lambda source, _folder, _threads: functools.partial(_pytorch, source.positional()),
    "PyTorch int8": lambda source, _folder, _threads: _pytorch_int8(source),
    "ORT static": lambda _, folder, threads: _onnxruntime(folder / "static.onnx", threads),
    "ORT dynamic": lambda _, folder, threads: _onnxruntime(folder / "dynamic.onnx", threads),
    "OpenVINO": lambda _, folder, threads: _openvino(folder / "openvino.xml", threads, "f32"),
    "OpenVINO bf16": lambda _, folder, threads: _openvino(folder / "openvino.xml", threads, "bf16"),
    "CTranslate2": lambda source, folder, threads: _ctranslate2(source, folder / "ctranslate2", threads),
}


def peer_names() -> list[str]:
    import openvino

    has_bfloat16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return [name for name in _LOADERS if has_bfloat16 or "bf16" not in name]


def suits(peer: str, source: Source) -> bool:
    """CTranslate2 has no vision models, and dynamic quantization is for linear layers."""
    return not (source.is_vision and peer == "CTranslate2") and (
        source.has_attention or peer not in ("ORT dynamic", "PyTorch int8")
    )


def build_peers(source: Source, setup: Setup) -> None:
    """Builds what the cache lacks, which takes a minute or two for each model."""
    folder = setup.cache / "peers" / source.name
    folder.mkdir(parents=True, exist_ok=True)
    builders = {
        "static.onnx": _build_onnxruntime,
        "openvino.xml": _build_openvino,
        "ctranslate2/model.bin": _build_ctranslate2,
    }
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        for product, build in builders.items():
            if not (folder / product).exists() and not (source.is_vision and build is _build_ctranslate2):
                build(source, folder, source.calibration(setup))


def load_peer(peer: str, source: Source, setup: Setup) -> Runner:
    torch.set_num_threads(setup.threads)
    return _LOADERS[peer](source, setup.cache / "peers" / source.name, setup.threads)
