"""Octavo by itself: scaling, start-up, memory and the cost of a call."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import octavo
from benchmarks.models import MODELS, Setup
from octavo.model import entry_of
from octavo.runtime.signature import made_up_inputs
from octavo.support.timing import time_in_turns

Figure = tuple[str, str]

# VmHWM starts afresh in a new program, where getrusage would report the parent's peak.
_MEGABYTES = """
import json, sys, time, octavo
def megabytes(field):
    return int(next(line for line in open("/proc/self/status") if line.startswith(field)).split()[1]) / 1000
"""
_FIRST_ANSWER = """
octavo.load(sys.argv[1], int(sys.argv[2])).predict([{"question": "Where is it?", "context": "It is in Lyon."}])
print(json.dumps([time.time() - float(sys.argv[3]), megabytes("VmHWM")]))
"""
_WORKER = """
octavo.load(sys.argv[1], int(sys.argv[2])).predict([{"question": "Where is it?", "context": "It is in Lyon."}])
fields = dict(line.split()[:2] for line in open("/proc/self/smaps_rollup"))
print(sum(int(fields[name]) for name in ("Private_Clean:", "Private_Dirty:")) / 1000, flush=True)
sys.stdin.read()
"""
_MANY_SHAPES = """
import numpy as np
model, random, seen = octavo.load(sys.argv[1], int(sys.argv[2])), np.random.default_rng(0), []
for call in range(3000):
    model.run({"input_ids": random.integers(1000, 9000, (random.integers(1, 5), random.integers(1, 100)))})
    seen.append(megabytes("VmRSS"))
print(json.dumps([seen[299], seen[-1]]))
"""
_CALIBRATION = """
import pathlib
def samples():
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of capturing the model
    yield from (f"Sample {number} of many is a sentence of ordinary length." for number in range(int(sys.argv[2])))
    print(megabytes("VmHWM"))
octavo.compile(sys.argv[1], recipe=sys.argv[3], calibration=samples())
"""


def in_new_process(script: str, *arguments: Path | str | float) -> Any:
    """What the script prints, as JSON."""
    command = [sys.executable, "-c", _MEGABYTES + script, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout)


def _call(model: octavo.Model, rows: int, tokens: int) -> Callable[[], object]:
    return functools.partial(model.run, made_up_inputs(model.graph, {"batch": rows, "tokens": tokens}))


def _scaling(setup: Setup) -> Iterator[Figure]:
    for name in ("squad", "minilm"):
        seconds = time_in_turns(
            {count: _call(setup.octavo(name, threads=count), 1, 128) for count in {1, setup.threads}}, rounds=9
        )
        yield f"{setup.threads} threads over one, {name} at 1x128", f"{seconds[1] / seconds[setup.threads]:.2f}x"
    model = setup.octavo("minilm")
    seconds = time_in_turns({rows: _call(model, rows, 32) for rows in (10, 40, 160, 320)}, rounds=3, least_calls=1)
    yield (
        "ms a sequence of 32 tokens, minilm, in batches of 10, 40, 160, 320",
        ", ".join(f"{1000 * taken / rows:.2f}" for rows, taken in seconds.items()),
    )
    exact, leads = setup.octavo("minilm", "float"), []
    for shape in ((1, 8), (1, 128), (32, 128)):
        pair = time_in_turns({"float": _call(exact, *shape), "int8": _call(model, *shape)}, rounds=3, least_calls=1)
        leads.append(f"{pair['float'] / pair['int8']:.1f}x")
    yield '"int8" over "float", minilm at 1x8, 1x128, 32x128', ", ".join(leads)


def _convolutions_over_float(setup: Setup) -> Iterator[Figure]:
    """A stack so small that quantizing could cost more than it saves."""
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(inputs, 32, 3, padding=1) for inputs in (3, 32, 32)]
    stack = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.ReLU()))).eval()
    image, calls = torch.randn(1, 3, 32, 32).numpy(), {}
    for recipe in ("float", "int8"):
        octavo.compile(stack, (image,), recipe=recipe).save(setup.cache / "stack.octavo")
        calls[recipe] = functools.partial(octavo.load(setup.cache / "stack.octavo", setup.threads).run, (image,))
    seconds = time_in_turns(calls)
    yield (
        '"int8" over "float", three convolutions of 32 channels on 32x32',
        f"{seconds['float'] / seconds['int8']:.1f}x",
    )


def _call_overhead(setup: Setup) -> Iterator[Figure]:
    """All that `run` does outside the plan's own steps: Python, the binding, and leasing threads."""
    model = setup.octavo("minilm")
    inputs, outside = made_up_inputs(model.graph, {"batch": 1, "tokens": 16}), []
    for _ in range(500):
        steps, start = np.zeros(len(entry_of(model).plan.lowered.steps)), time.perf_counter()
        entry_of(model).plan.run(inputs, seconds=steps)
        outside.append(time.perf_counter() - start - steps.sum())
    yield (
        "time outside the steps, minilm at 1x16, whose weights flush the caches",
        f"{1e6 * statistics.median(outside):.0f} µs",
    )
    row = np.ones((1, 16), np.float32)
    trivial = octavo.compile(torch.nn.Linear(16, 16), (row,))
    seconds = time_in_turns({"run": functools.partial(trivial.run, {"input": row})})["run"]
    yield "a whole call of a model with almost no work", f"{1e6 * seconds:.0f} µs"


def _start_up(setup: Setup) -> Iterator[Figure]:
    file, cold, warm = setup.octavo_file("squad"), [], []
    for _ in range(9):
        with tempfile.TemporaryDirectory(dir=setup.cache) as empty, mock.patch.dict(os.environ, OCTAVO_CACHE=empty):
            cold.append(in_new_process(_FIRST_ANSWER, file, setup.threads, time.time()))
            warm.append(in_new_process(_FIRST_ANSWER, file, setup.threads, time.time()))
    for label, runs in (("a new process to DistilBERT's first answer", warm), ("the same, with an empty cache", cold)):
        seconds, peaks = zip(*runs, strict=True)
        yield label, f"{statistics.median(seconds):.2f} s, {max(peaks):.0f} MB"
    with contextlib.ExitStack() as running:
        for _ in range(3):
            command = [sys.executable, "-c", _MEGABYTES + _WORKER, str(file), str(setup.threads)]
            worker = running.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            private = float(worker.stdout.readline() if worker.stdout else "nan")
    yield "private memory of a third process that has answered with DistilBERT", f"{private:.0f} MB"


def _memory(setup: Setup) -> Iterator[Figure]:
    early, late = in_new_process(_MANY_SHAPES, setup.octavo_file("minilm"), setup.threads)
    yield "memory after 300 and 3,000 calls of random shape, minilm", f"{early:.0f} MB, {late:.0f} MB"
    for recipe in ("int8", "int8-static"):
        few, many = (in_new_process(_CALIBRATION, MODELS["minilm"], count, recipe) for count in (128, 2048))
        yield f'peak memory calibrating minilm for "{recipe}" on 128 and 2,048 samples', f"{few:.0f} MB, {many:.0f} MB"


def measure_resources(setup: Setup) -> list[list[str]]:
    parts = _scaling, _convolutions_over_float, _call_overhead, _start_up, _memory
    return [list(figure) for part in parts for figure in part(setup)]
