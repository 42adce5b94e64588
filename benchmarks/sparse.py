"""Sparse models. Parts: race (against Neural Engine), curve (speed against sparsity), and, if named, prune (two hours).

The race and the curve use DistilBERT with its smallest blocks zeroed. NEURAL_ENGINE_MODEL names another folder to race.
"""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import octavo
from benchmarks import plot
from benchmarks.models import MODELS, Setup, cpu_description, print_markdown, setup_from_arguments, spread
from benchmarks.neural_engine import answers_in_engine, engine_turn
from octavo.data.files import Row
from octavo.formats.codes import BLOCK_ROWS
from octavo.graph.ir import Graph
from octavo.inspection.evaluate import evaluate
from octavo.interop.neural_engine.exporter.running import EngineProcess
from octavo.interop.target import NoRuntimeError
from octavo.model import contents_of
from octavo.runtime import Engine
from octavo.runtime.cpu import choose_isa
from octavo.runtime.signature import made_up_inputs
from octavo.support.timing import time_in_turns

_SHAPES = [(1, 32), (1, 128), (1, 384), (8, 128)]
_SPARSITIES = (0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_PRUNED = [("sst2", 0.8, 35), ("squad", 0.5, 6), ("squad", 0.7, 18), ("squad", 0.8, 42)]  # with their minutes
_SCORED_ROWS = 2000
_ROUNDS, _TURN_SECONDS = 7, 0.25


def _thinned(graph: Graph, sparsity: float) -> Graph:
    codes = dict(graph.codes)
    for name in {layer.operands[1] for layer in graph.nodes_of("linear")} & codes.keys():
        blocks = codes[name].data.view(np.int8).reshape(-1, BLOCK_ROWS, codes[name].length)
        sizes = np.square(blocks, dtype=np.int32).sum(axis=1, keepdims=True)
        kept = blocks * (sizes >= np.quantile(sizes, sparsity))
        codes[name] = replace(codes[name], data=kept.view(np.uint8).reshape(codes[name].data.shape))
    return replace(graph, codes=codes)


def _calibration(setup: Setup) -> list[Any]:
    return spread(setup.rows("squad-train"), 128)


def _raced_folder(setup: Setup) -> Path:
    if given := os.environ.get("NEURAL_ENGINE_MODEL"):
        return Path(given)
    dense = octavo.load(setup.octavo_file("squad", "int8-static", _calibration(setup)))
    contents = contents_of(dense)
    sparse = octavo.Model(contents.with_main(replace(contents.main, graph=_thinned(dense.graph, 0.8))))
    return Path(sparse.export(setup.cache / "neural-engine", to="neural-engine", quiet=True).path)


def race(setup: Setup) -> None:
    folder = _raced_folder(setup)
    graph = octavo.compile(folder).graph
    plans = {"Octavo": Engine(graph, setup.threads).plan(), "dense": Engine(graph, setup.threads, sparse=False).plan()}
    rows = []
    with contextlib.ExitStack() as stack:
        engine = None
        try:
            engine = stack.enter_context(contextlib.closing(EngineProcess(folder, setup.threads)))
        except NoRuntimeError as reason:
            print(f"Neural Engine cannot run ({reason}), so the race is only against Octavo's dense kernels.\n")
        for batch, tokens in _SHAPES:
            inputs, turns = made_up_inputs(graph, {"batch": batch, "tokens": tokens}), []
            for _ in range(_ROUNDS):
                calls = {name: lambda plan=plan, inputs=inputs: plan.run(inputs) for name, plan in plans.items()}
                turns.append(time_in_turns(calls, 1, _TURN_SECONDS, settling_seconds=0))
                turns[-1] |= {"Neural Engine": engine_turn(engine, inputs, _TURN_SECONDS)} if engine else {}
            ours, *others = (1000 * statistics.median(turn[name] for turn in turns) for name in turns[0])
            rows.append([f"{batch}x{tokens}", f"{ours:.2f}", *(f"{ms:.2f} ({ms / ours:.2f}x)" for ms in others)])
    print_markdown(["ms", "Octavo", "its dense kernels", *["Neural Engine"] * bool(engine)], rows)


def curve(setup: Setup, machine: str) -> None:
    graph = setup.octavo("squad").graph
    plans = {share: Engine(_thinned(graph, share), setup.threads).plan() for share in _SPARSITIES}
    curves = {}
    for batch, tokens in [(1, 16), *_SHAPES[:3]]:
        inputs = made_up_inputs(graph, {"batch": batch, "tokens": tokens})
        calls = {share: lambda plan=plan, inputs=inputs: plan.run(inputs) for share, plan in plans.items()}
        seconds = time_in_turns(calls, _ROUNDS, 0.06, settling_seconds=0)
        curves[f"{batch}x{tokens}"] = {share: seconds[0] / taken for share, taken in seconds.items()}
    rows = [[shape, *(f"{gain:.2f}" for gain in gains.values())] for shape, gains in curves.items()]
    print_markdown(["speed over dense", *(f"{share:.0%}" for share in _SPARSITIES)], rows)
    plot.draw_sparsity(curves, machine, setup.cache / "sparsity.png")


def _pruned_folder(setup: Setup, name: str, sparsity: float, minutes: int) -> tuple[Path, Mapping[str, Any]]:
    folder = setup.cache / f"{name}-{100 * sparsity:.0f}"
    if not folder.exists():
        arguments = ["prune", MODELS[name], setup.data / f"{name}-train.jsonl", "-o", folder, "--json"]
        arguments += ["--sparsity", sparsity, "--minutes", minutes, "--threads", setup.threads]
        done = subprocess.run(
            [sys.executable, "-m", "octavo", *map(str, arguments)], stdout=subprocess.PIPE, check=True
        )
        folder.with_suffix(".json").write_bytes(done.stdout)
    return folder, json.loads(folder.with_suffix(".json").read_text())


def _score(model: octavo.Model, items: list[Any], results: list[Any] | None = None) -> str:
    found = evaluate(model, [Row("", item) for item in items], lambda _: results or model.predict(items))
    return f"{next(iter(found.scores.values())):.2f}"


def prune(setup: Setup) -> None:
    rows = []
    for name, sparsity, minutes in _PRUNED:
        folder, report = _pruned_folder(setup, name, sparsity, minutes)
        octavo.compile(folder).save(file := folder.with_suffix(".octavo"))
        model, dense = octavo.load(file, setup.threads), setup.octavo(name)
        items, inputs = spread(setup.rows(name), _SCORED_ROWS), made_up_inputs(model.graph, {"batch": 1, "tokens": 128})
        seconds = time_in_turns(
            {timed: lambda timed=timed, x=inputs: timed.run(x) for timed in (model, dense)}, _ROUNDS
        )
        work = f"{report['minutes']:.0f} minutes, {report['steps']:,} steps"
        speed, size = f"{seconds[dense] / seconds[model]:.2f}x", f"{file.stat().st_size / 1e6:.0f}"
        rows.append([f"{name} {sparsity:.0%}", work, _score(model, items), speed, size])
    print_markdown(["model", "pruning", "score in int8", "speed over dense at 1x128", "MB"], rows)

    static = octavo.compile(folder, recipe="int8-static", calibration=_calibration(setup))
    print(static.export(exported := setup.cache / "pruned-neural-engine", to="neural-engine", quiet=True), "\n")
    rows = [["Octavo, int8-static", _score(static, items)], ["read back", _score(octavo.compile(exported), items)]]
    with contextlib.suppress(NoRuntimeError):
        rows.append(["Neural Engine", _score(static, items, answers_in_engine(static, exported, items, setup.threads))])
    print_markdown([folder.name, "F1"], rows)


def main() -> None:
    setup = setup_from_arguments(__doc__)
    machine = f"{cpu_description()}, {choose_isa()}, {setup.threads} threads"
    print(f"{machine}\n")
    if setup.wants("race"):
        race(setup)
    if setup.wants("curve"):
        curve(setup, machine)
    if "prune" in setup.only:
        prune(setup)


if __name__ == "__main__":
    main()
