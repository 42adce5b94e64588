"""OpenVINO, quantized by NNCF. The layers that are not int8 run in float32, or in bfloat16 where the CPU has it."""

from __future__ import annotations

import functools
from typing import Any

from benchmarks.catalogue import Images
from benchmarks.peers.peer import USUAL, Peer, Runner
from benchmarks.peers.source import Batch, Source
from octavo.graph.ir import Array

_ANY_SHAPE = 0


def _build(source: Source) -> None:
    if (source.folder / "openvino.xml").exists():
        return
    import nncf
    import openvino

    example = source.example()
    shapes = [[-1, *tensor.shape[1:]] if source.reference.is_vision else [-1, -1] for tensor in example]
    quantized = nncf.quantize(
        openvino.convert_model(source.positional(), example_input=example, input=shapes),
        nncf.Dataset([list(batch.values()) for batch in source.calibration]),
        subset_size=len(source.calibration),
        model_type=nncf.ModelType.TRANSFORMER if source.reference.has_attention else None,
    )
    openvino.save_model(quantized, source.folder / "openvino.xml", compress_to_fp16=False)


def _load(source: Source, precision: str) -> dict[str, Runner]:
    """It is faster with fixed shapes, so each number of images is compiled by itself. Text has too many shapes."""
    import openvino

    core, threads = openvino.Core(), source.setup.threads
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}

    def request(images: int) -> Any:
        model = core.read_model(source.folder / "openvino.xml")
        if images != _ANY_SHAPE:
            model.reshape(openvino.PartialShape([images, *list(model.input().partial_shape)[1:]]))
        return core.compile_model(model, "CPU", config).create_infer_request()

    counts = [workload.count for workload in source.reference.workloads if isinstance(workload, Images)]
    requests = {count: request(count) for count in counts or [_ANY_SHAPE]}

    def run(batch: Batch) -> list[Array]:
        inputs = list(batch.values())
        return list(requests[len(inputs[0]) if counts else _ANY_SHAPE].infer(inputs, share_inputs=True).values())

    return {USUAL: run}


def _has_bfloat16() -> bool:
    import openvino

    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


FLOAT32 = Peer("OpenVINO", "OpenVINO", functools.partial(_load, precision="f32"), _build)
BFLOAT16 = Peer(
    "OpenVINO bf16", "OpenVINO", functools.partial(_load, precision="bf16"), _build, exists_here=_has_bfloat16
)
