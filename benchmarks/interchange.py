"""Exports in their own runtimes, and ONNX files in Octavo. Parts: onnx, speed, executorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import onnxruntime
from onnxruntime import quantization

import octavo
from benchmarks.models import Setup, cpu_description, print_markdown, setup_from_arguments, spread
from octavo.graph.ir import Array
from octavo.inspection.metrics import spearman
from octavo.model import entry_of
from octavo.runtime.signature import made_up_inputs
from octavo.support.noise import SignalAndNoise
from octavo.support.timing import time_in_turns
from octavo.tasks import batching

_RECIPES = ("int8", "int8-static", "int4")
_DATA = {"sst2": ("sst2", "sst2-train"), "minilm": ("stsb", "stsb-dev")}
_BATCH = 8

Run = Callable[[Mapping[str, Array]], list[Array]]


def _model(setup: Setup, name: str, recipe: str) -> octavo.Model:
    texts = [row["text"] for row in spread(setup.rows(_DATA[name][1]), 256)] if recipe in _RECIPES[1:] else None
    return octavo.load(setup.octavo_file(name, recipe, texts), setup.threads)


def _in_onnxruntime(path: Path, threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return functools.partial(onnxruntime.InferenceSession(path, options).run, None)


def _in_executorch(path: Path, threads: int) -> Run:
    import torch
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    method = program.load_method("forward")
    return lambda inputs, kept=program: [
        x.numpy().copy() for x in method.execute(list(map(torch.tensor, inputs.values())))
    ]  # type: ignore[misc]


def _results(model: octavo.Model, run: Run, texts: list[str]) -> Array:
    """Each text's last output: its logits or its vector."""
    task = entry_of(model).text_predictor.task
    windows = [task.tokenize(text, None, task.request({})).windows[0] for text in texts]
    order = np.argsort([len(window.ids) for window in windows])
    parts = np.split(order, range(_BATCH, len(order), _BATCH))
    batches = (batching.pad([windows[index] for index in part], model.graph, task.settings) for part in parts)
    return np.concatenate([run({name: batch[name] for name in model.inputs})[-1] for batch in batches])[
        np.argsort(order)
    ]


def _in_octavo(model: octavo.Model) -> Run:
    plan = entry_of(model).engine.plan(dict(list(entry_of(model).text_predictor.task.outputs().items())[:1]))
    return lambda inputs: list(plan.run(inputs).values())


def accuracy(setup: Setup, to: str) -> None:
    table = []
    for name, (data, _) in _DATA.items():
        rows, exact = setup.rows(data), _model(setup, name, "float")
        texts = [row[field] for field in ("text", "text_pair") for row in rows if field in row]
        expected = _results(exact, _in_octavo(exact), texts)

        def score(run: Run, rows: Any = rows, texts: Any = texts, exact: Any = exact, expected: Any = expected) -> str:
            found, total = _results(exact, run, texts), SignalAndNoise()
            total.add(expected, found)
            if "label" in rows[0]:
                points = np.mean(found.argmax(axis=1) == [row["label"] for row in rows])
            else:
                points = spearman(np.prod(np.split(found, 2), axis=0).sum(axis=1), [row["score"] for row in rows])
            return f"{100 * (points or 0):.2f} ({total.decibels:.0f})"

        for recipe in _RECIPES:
            model, path = _model(setup, name, recipe), _path(setup, name, recipe, to)
            report = model.export(path, to=to, quiet=True)
            run = (_in_onnxruntime if to == "onnx" else _in_executorch)(path, setup.threads)
            size, note = f"{path.stat().st_size / 1e6:.0f}", "" if to == "onnx" else report.notes[0]
            table.append([f"{name} {recipe}", score(_in_octavo(model)), score(run), size, note])
            print(*table[-1], flush=True)
        if to == "onnx":
            exact.export(plain := _path(setup, name, "float", to), to=to, quiet=True)
            quantization.quantize_dynamic(plain, path := _path(setup, name, "dynamic", to), per_channel=True)
            table.append(
                [f"{name}, the runtime's dynamic int8", "", score(_in_onnxruntime(path, setup.threads)), "", ""]
            )
    print_markdown(["score (dB)", "Octavo", to, "MB", ""], table)


def _path(setup: Setup, name: str, recipe: str, to: str) -> Path:
    (folder := setup.cache / f"exported-{name}").mkdir(exist_ok=True)
    return folder / f"{recipe}.{'onnx' if to == 'onnx' else 'pte'}"


def _timed(title: str, runs: Mapping[str, Callable[[Any], object]], inputs: Mapping[str, Array]) -> list[str]:
    seconds = time_in_turns({name: functools.partial(run, inputs) for name, run in runs.items()}, 5, 0.2)
    first = next(iter(seconds.values()))
    return [title, ", ".join(f"{name} {1000 * taken:.1f} ({first / taken:.2f}x)" for name, taken in seconds.items())]


def speed(setup: Setup) -> None:
    """After the onnx part, whose files it times."""
    table = []
    for name in _DATA:
        inputs = made_up_inputs(
            setup.octavo(name).graph.extract(setup.octavo(name).graph.outputs), {"batch": 1, "tokens": 128}
        )
        runs = {
            recipe: _in_onnxruntime(_path(setup, name, recipe, "onnx"), setup.threads)
            for recipe in ("float", *_RECIPES, "dynamic")
        }
        table.append(_timed(f"{name} in ONNX Runtime", runs, inputs))
    models = {"from the hub": setup.octavo("minilm")}
    for file in (
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "onnx/model.onnx",
        "onnx/model_quantized.onnx",
    ):
        path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", file)
        models |= {Path(file).name: octavo.compile(path)} if file.endswith(".onnx") else {}
    table.append(_timed("Xenova's MiniLM in Octavo", {name: model.run for name, model in models.items()}, inputs))
    print_markdown(["ms at 1x128", ""], table)


def main() -> None:
    setup = setup_from_arguments(__doc__)
    print(f"{cpu_description()}, {setup.threads} threads\n")
    if setup.wants("onnx"):
        accuracy(setup, "onnx")
    if setup.wants("speed"):
        speed(setup)
    if setup.wants("executorch"):
        accuracy(setup, "executorch")


if __name__ == "__main__":
    main()
