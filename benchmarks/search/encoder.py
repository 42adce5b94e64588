"""One engine's `encode`, in a process of its own, which may be of an environment without Octavo.

It takes the engine, a model's name, a folder for what it builds, and the threads. For each line of JSON on standard
input it encodes those texts with that batch size, and answers with the seconds and the first vectors.
"""

from __future__ import annotations

import json
import os
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Encode = Callable[[list[str], int], Any]

CALIBRATION = "calibration"  # the folder, beside the engines' own, that has train.jsonl
_INT8_ONNX = "onnx/model_int8.onnx"
_CALIBRATION_SAMPLES, _RETURNED_VECTORS = 32, 32


def _encoding(model: Any) -> Encode:
    return lambda texts, batch: model.encode(texts, batch_size=batch)


def _octavo(name: str, folder: Path, threads: int) -> Encode:
    from octavo.integrations.sentence_transformers import SentenceTransformer

    return _encoding(SentenceTransformer(name, threads=threads))


def _pytorch(name: str, folder: Path, threads: int) -> Encode:
    from sentence_transformers import SentenceTransformer

    return _encoding(SentenceTransformer(name, device="cpu"))


def _onnx(name: str, folder: Path, threads: int) -> Encode:
    import onnxruntime
    from sentence_transformers import SentenceTransformer, export_dynamic_quantized_onnx_model

    if not (folder / "onnx" / _INT8_ONNX).exists():
        model = SentenceTransformer(name, backend="onnx", model_kwargs={"export": True})
        model.save(str(folder / "onnx"), create_model_card=False)
        has_vnni = "avx512_vnni" in Path("/proc/cpuinfo").read_text()
        kind = "arm64" if platform.machine() == "aarch64" else "avx512_vnni" if has_vnni else "avx2"
        export_dynamic_quantized_onnx_model(model, kind, str(folder / "onnx"), file_suffix="int8")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    settings = {"file_name": _INT8_ONNX, "session_options": options, "provider": "CPUExecutionProvider"}
    return _encoding(SentenceTransformer(str(folder / "onnx"), backend="onnx", model_kwargs=settings))


def _openvino(name: str, folder: Path, threads: int) -> Encode:
    from optimum.intel import OVQuantizationConfig
    from sentence_transformers import SentenceTransformer, export_static_quantized_openvino_model

    saved, file = folder / "openvino", "openvino/openvino_model_qint8_quantized.xml"
    if not (saved / file).exists():
        model = SentenceTransformer(name, backend="openvino", model_kwargs={"export": True})
        model.save(str(saved), create_model_card=False)
        data = str(folder / CALIBRATION), "default", "train", "text"
        export_static_quantized_openvino_model(
            model, OVQuantizationConfig(num_samples=_CALIBRATION_SAMPLES), str(saved), *data
        )
    settings = {"file_name": file, "ov_config": {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}}
    return _encoding(SentenceTransformer(str(saved), backend="openvino", model_kwargs=settings))


def _fastembed(name: str, folder: Path, threads: int, file: str = "onnx/model.onnx") -> Encode:
    """On the files of the ONNX back end. It does not sort by length, so that is done for it."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    saved = folder / "onnx"
    # With these it would pad to 128 tokens, and cut longer texts there, where the model's own limit is higher.
    for settings, key in ((saved / "tokenizer.json", "padding"), (saved / "tokenizer_config.json", "max_length")):
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {key: None}))
    width = json.loads((saved / "config.json").read_text())["hidden_size"]
    TextEmbedding.add_custom_model("own", PoolingType.MEAN, True, ModelSource(hf=name), width, file)
    model = TextEmbedding("own", threads=threads, specific_model_path=str(saved))

    def encode(texts: list[str], batch: int) -> list[Any]:
        order = sorted(range(len(texts)), key=lambda place: len(texts[place]))
        found = dict(zip(order, model.embed([texts[place] for place in order], batch), strict=True))
        return [found[place] for place in range(len(texts))]

    return encode


ENGINES: dict[str, Callable[[str, Path, int], Encode]] = {
    "PyTorch": _pytorch,
    "ONNX int8": _onnx,
    "OpenVINO int8": _openvino,
    "FastEmbed": _fastembed,
    "FastEmbed int8": lambda name, folder, threads: _fastembed(name, folder, threads, _INT8_ONNX),
    "Octavo": _octavo,
}


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the libraries print as they build
    engine, name, folder, threads = sys.argv[1:]
    encode = ENGINES[engine](name, Path(folder), int(threads))
    for line in sys.stdin:
        texts, batch, apart = json.loads(line)
        began = time.perf_counter()
        vectors = [encode([text], batch)[0] for text in texts] if apart else encode(texts, batch)
        seconds = time.perf_counter() - began
        print(json.dumps([seconds, [vector.tolist() for vector in vectors[:_RETURNED_VECTORS]]]), file=answers)


if __name__ == "__main__":
    main()
