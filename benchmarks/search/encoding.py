"""`encode` against sentence-transformers' own int8 back ends and FastEmbed."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.models import MODELS, Setup, print_markdown, spread
from benchmarks.search import encoder
from octavo.tasks.answers import unit_rows

# These two need other versions of transformers than Octavo does. The Makefile sets them up.
_OWN_ENVIRONMENTS = {"ONNX int8": "build/backends/onnx", "OpenVINO int8": "build/backends/openvino"}
_BATCH_SIZES, _ROUNDS = (4, 32), 3
_FLOAT, _OURS = "PyTorch", "Octavo"


class Workload(NamedTuple):
    texts: list[str]
    apart: bool = False  # whether each text is a call of its own


class Engine:
    """A process that is paused outside its turns, since an idle one's threads may spin."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def run(self, workload: Workload, batch: int) -> tuple[float, list[list[float]]]:
        assert self._process.stdin and self._process.stdout
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps([workload.texts, batch, workload.apart]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self._process.args!r} failed")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)


@contextlib.contextmanager
def _started(engine: str, name: str, folder: Path, threads: int) -> Iterator[Engine]:
    python = f"{_OWN_ENVIRONMENTS[engine]}/bin/python" if engine in _OWN_ENVIRONMENTS else sys.executable
    command = [python, encoder.__file__, engine, MODELS[name], str(folder.resolve()), str(threads)]
    # In a back end PyTorch only pools, and a second thread of its own would spin against the runtime's.
    settings = os.environ | {"OMP_NUM_THREADS": str(threads if engine == _FLOAT else 1), "PYTHONSAFEPATH": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=settings) as process:
        try:
            (started := Engine(process)).run(Workload(["A first call."]), 1)
            yield started
        finally:
            process.kill()


def _row(engines: dict[str, Engine], workload: Workload) -> list[str]:
    """Texts a second at each engine's better batch size, and in brackets its least cosine with the float vectors."""
    sample, sizes = workload._replace(texts=workload.texts[::2]), _BATCH_SIZES[: 1 if workload.apart else None]
    exact = unit_rows(np.array(engines[_FLOAT].run(workload._replace(texts=workload.texts[:32]), 32)[1]))
    timed = {name: engine for name, engine in engines.items() if name != _FLOAT}
    batches = {name: min(sizes, key=lambda size: engine.run(sample, size)[0]) for name, engine in timed.items()}
    rounds = [{name: engine.run(workload, batches[name]) for name, engine in timed.items()} for _ in range(_ROUNDS)]
    rates = {name: len(workload.texts) / statistics.median(one[name][0] for one in rounds) for name in timed}
    cosines = {name: (unit_rows(np.array(rounds[0][name][1])) * exact).sum(axis=1).min() for name in timed}
    lead = rates[_OURS] / max(rate for name, rate in rates.items() if name != _OURS)
    return [
        *(f"{rates[name]:.{0 if rates[name] > 50 else 1}f} ({cosines[name]:.3f})" for name in timed),
        f"{lead:.2f}x",
    ]


def race_encoders(setup: Setup) -> None:
    squad, table = setup.rows("squad"), []
    paragraphs = list(dict.fromkeys(row["context"] for row in squad))
    for name, share in (("minilm", 1), ("mpnet", 4)):
        workloads = {
            "sentences": Workload([row["text"] for row in spread(setup.rows("stsb"), 800 // share)]),
            "paragraphs": Workload(spread(paragraphs, 128 // share)),
            "one question a call": Workload([row["question"] for row in spread(squad, 200 // share)], apart=True),
        }
        folder = setup.cache / "search" / name
        (folder / encoder.CALIBRATION).mkdir(parents=True, exist_ok=True)
        lines = (json.dumps({"text": row["text"]}) + "\n" for row in spread(setup.rows("stsb-dev"), 64))
        (folder / encoder.CALIBRATION / "train.jsonl").write_text("".join(lines))
        with contextlib.ExitStack() as stack:
            engines = {one: stack.enter_context(_started(one, name, folder, setup.threads)) for one in encoder.ENGINES}
            table += [[f"{name}, {label}", *_row(engines, workload)] for label, workload in workloads.items()]
    print_markdown(["texts a second", *(name for name in encoder.ENGINES if name != _FLOAT), "lead"], table)
