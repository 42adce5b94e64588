"""Runs a model in Intel's engine, if NEURAL_ENGINE_PYTHON names an interpreter that has it."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from octavo.errors import OctavoError
from octavo.graph.ir import Array
from octavo.interop.neural_engine.exporter.layers import is_sparse, joined_outputs
from octavo.interop.target import Arrays, Export, NoRuntimeError
from octavo.runtime.cpu import usable_isas

PYTHON_VARIABLE = "NEURAL_ENGINE_PYTHON"
SPARSE_LENGTH = 32

_OLD_DIALECT = ("1.0", "1.0.0", "1.0.1", "1.1", "1.1.0")


class EngineProcess:
    """Intel's engine in a subprocess. A call repeats for `least_seconds`, and `seconds` has each repeat's time."""

    def __init__(self, folder: Path, threads: int | None = None) -> None:
        python = os.environ.get(PYTHON_VARIABLE)
        if not python:
            raise NoRuntimeError(f"{PYTHON_VARIABLE} does not name a Python that has it")
        if "avx512vnni" not in usable_isas():  # its sparse kernels would crash, and its dense int8 ones may saturate
            raise NoRuntimeError("this CPU lacks AVX-512 VNNI")
        settings = {"GLOG_minloglevel": "2"} | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.seconds: list[float] = []
        try:
            self.process = subprocess.Popen(
                [python, "-I", Path(__file__).with_name("engine_process.py"), folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | settings,
            )
        except OSError as error:
            raise NoRuntimeError(f"{PYTHON_VARIABLE} cannot be started ({error.strerror})") from error
        version = self._reply()
        if version is None or version in _OLD_DIALECT:
            self.close()
            found = "no engine" if version is None else "a release for the older dialect"
            raise NoRuntimeError(f"{python} has {found}")

    def _reply(self) -> Any:
        assert self.process.stdout is not None
        try:
            return pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            raise OctavoError(f"Neural Engine stopped with status {self.close()}. {''.join(last)}") from None

    def __call__(self, arrays: Sequence[Array], least_seconds: float = 0) -> list[Array]:
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            inputs = [(array.shape, array.astype(np.int32).tobytes()) for array in arrays]
            pickle.dump((inputs, least_seconds), self.process.stdin, 4)
            self.process.stdin.flush()
        self.seconds, outputs = self._reply()
        return [np.frombuffer(data, np.float32).reshape(shape) for shape, data in outputs]

    def close(self) -> int:
        with self._log, contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()
        return self.process.wait()


def run_export(export: Export, inputs: Sequence[Arrays]) -> list[Arrays]:
    graph = export.graph
    step = SPARSE_LENGTH if any(is_sparse(graph, layer) for layer in graph.nodes_of("linear")) else 1
    most = graph.limits["tokens"].most
    results: list[Arrays] = []
    with contextlib.closing(EngineProcess(export.path)) as engine:
        for sample in inputs:
            length = next(iter(sample.values())).shape[1]
            short = -length % step
            if short and ("attention_mask" not in sample or length + short > (most or length + short)):
                raise NoRuntimeError(f"it cannot be given {length} tokens padded to a multiple of {step}")
            outputs = engine([np.pad(array, ((0, 0), (0, short))) for array in sample.values()])
            outputs = [output[:, :length] if output.ndim == 3 else output for output in outputs]
            outputs = list(np.moveaxis(outputs[0], 2, 0)) if joined_outputs(graph) else outputs
            results.append(dict(zip(graph.outputs, outputs, strict=True)))
    return results
