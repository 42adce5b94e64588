"""Intel's Neural Engine as a peer: timed in turns, and scored on a task."""

from __future__ import annotations

import contextlib
import signal
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import octavo
from octavo.graph.ir import Array
from octavo.interop.neural_engine.exporter.running import SPARSE_LENGTH, EngineProcess
from octavo.model import entry_of
from octavo.tasks import batching


@contextlib.contextmanager
def _awake(engine: EngineProcess) -> Iterator[None]:
    """Its threads would spin through the others' turns."""
    engine.process.send_signal(signal.SIGCONT)
    try:
        yield
    finally:
        engine.process.send_signal(signal.SIGSTOP)


def engine_turn(engine: EngineProcess, inputs: Mapping[str, Array], seconds: float) -> float:
    """The median call, by the clock in the engine's own process."""
    with _awake(engine):
        engine(list(inputs.values()), least_seconds=seconds)
    return statistics.median(engine.seconds)


def answers_in_engine(model: octavo.Model, folder: Path, items: Sequence[Any], threads: int) -> list[Any]:
    """Octavo's own tokenizing and choice of spans, around the engine's logits."""
    task = entry_of(model).text_predictor.task
    request = task.request({})
    tokenized = [task.tokenize(*task.texts(item), request) for item in items]
    windows = [(item, place, window) for item in tokenized for place, window in enumerate(item.windows)]
    with contextlib.closing(EngineProcess(folder, threads)) as engine:
        # By length, since the engine sets itself up again for each new shape.
        for item, place, window in sorted(windows, key=lambda entry: len(entry[2].ids)):
            inputs, length = batching.pad([window], model.graph, task.settings), len(window.ids)
            (logits,) = engine([np.pad(inputs[name], ((0, 0), (0, -length % SPARSE_LENGTH))) for name in model.inputs])
            item.outputs[place] = list(logits[0, :length].T)
    return task.results(tokenized, request)
