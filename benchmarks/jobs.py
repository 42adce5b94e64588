"""`octavo run` over a large file, against `predict` on the same sentences in memory."""

from __future__ import annotations

import contextlib
import itertools
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.models import Setup, print_markdown

_FEW, _MANY = 10_000, 100_000
_SUFFIXES = (".jsonl", ".parquet")
_TURN_SECONDS = 0.5

_PEAK = """
import atexit, json, sys, octavo.cli
atexit.register(lambda: print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]))
"""
_JOB = "octavo.cli.main()"
_PREDICT = "octavo.load(sys.argv[1], int(sys.argv[3])).predict([json.loads(line) for line in open(sys.argv[2])])"


def _run_in_turns(commands: Mapping[str, Sequence[object]]) -> dict[str, tuple[float, float]]:
    """Each process's seconds and peak MB. They are paused in turn, so that a noisy machine slows them all alike."""
    seconds, peaks = dict.fromkeys(commands, 0.0), dict[str, float]()
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, (script, *arguments) in commands.items():
            command = [sys.executable, "-c", f"{_PEAK}{script}", *map(str, arguments)]
            processes[name] = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            processes[name].send_signal(signal.SIGSTOP)
            stack.callback(processes[name].kill)
        while running := [name for name in processes if name not in peaks]:
            for name in running:
                began = time.perf_counter()
                processes[name].send_signal(signal.SIGCONT)
                try:
                    printed, _ = processes[name].communicate(timeout=_TURN_SECONDS)
                    assert processes[name].returncode == 0, f"{name} failed"
                    peaks[name] = int(printed) / 1000
                except subprocess.TimeoutExpired:
                    processes[name].send_signal(signal.SIGSTOP)
                seconds[name] += time.perf_counter() - began
    return {name: (seconds[name], peaks[name]) for name in commands}


def measure_jobs(setup: Setup) -> None:
    sentences = [row[field] for row in setup.rows("stsb") for field in ("text", "text_pair")]
    model, found = setup.octavo_file("minilm"), {}
    with tempfile.TemporaryDirectory(dir=setup.cache) as folder:
        for count in (_FEW, _MANY):
            data = Path(folder, "sentences.jsonl")
            rows = zip(range(count), itertools.cycle(sentences))
            data.write_text("".join(json.dumps({"id": index, "text": text}) + "\n" for index, text in rows))
            job = [_JOB, "run", model, data, "--keep", "id", "--threads", setup.threads, "-o"]
            commands = {suffix: [*job, Path(folder, f"out{suffix}")] for suffix in _SUFFIXES}
            found[count] = _run_in_turns(commands | {"predict": [_PREDICT, model, data, setup.threads]})
    print_markdown(
        [f"{_MANY:,} sentences", "rows a second", "of predict", "peak MB", f"peak MB for {_FEW:,}"],
        [
            [
                name,
                f"{_MANY / taken:.0f}",
                f"{found[_MANY]['predict'][0] / taken:.0%}",
                f"{peak:.0f}",
                f"{found[_FEW][name][1]:.0f}",
            ]
            for name, (taken, peak) in found[_MANY].items()
        ],
    )
