"""Sparse models. Parts: race (against Neural Engine), curve (speed against sparsity), and exports.

The race and the curve use DistilBERT with its smallest blocks zeroed. NEURAL_ENGINE_MODEL names another folder to race.
The exports are of the SQuAD models that benchmarks.pruning has made.
"""

from __future__ import annotations

import contextlib
import functools
import os
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import octavo
from benchmarks import plot
from benchmarks.models import Setup, cpu_description, print_markdown, setup_from_arguments, spread
from benchmarks.neural_engine import answers_in_engine, engine_turn
from benchmarks.pruned import file_of
from octavo.compression.pruning.kernel_times import thinned_codes
from octavo.data.files import Row
from octavo.inspection.evaluate import evaluate
from octavo.interop.neural_engine.exporter.running import EngineProcess
from octavo.interop.target import NoRuntimeError
from octavo.model import contents_of
from octavo.runtime import Engine
from octavo.runtime.cpu import choose_isa
from octavo.runtime.signature import made_up_inputs
from octavo.support.timing import speed_up, time_in_turns

_SHAPES = [(1, 32), (1, 128), (1, 384), (8, 128)]
_SPARSITIES = (0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_EXPORTED, _SCORED_ROWS = ("squad-units-30", "squad-blocks-80"), 1000
_ROUNDS, _TURN_SECONDS = 7, 0.25


def _calibration(setup: Setup) -> list[Any]:
    return spread(setup.rows("squad-train"), 128)


def _raced_folder(setup: Setup) -> Path:
    if given := os.environ.get("NEURAL_ENGINE_MODEL"):
        return Path(given)
    dense = octavo.load(setup.octavo_file("squad", "int8-static", _calibration(setup)))
    contents = contents_of(dense)
    sparse = octavo.Model(contents.with_main(replace(contents.main, graph=thinned_codes(dense.graph, 0.8))))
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
    plans = {share: Engine(thinned_codes(graph, share), setup.threads).plan() for share in _SPARSITIES}
    curves = {}
    for batch, tokens in [(1, 16), *_SHAPES[:3]]:
        inputs = made_up_inputs(graph, {"batch": batch, "tokens": tokens})
        calls = {share: lambda plan=plan, inputs=inputs: plan.run(inputs) for share, plan in plans.items()}
        seconds = time_in_turns(calls, _ROUNDS, 0.06, settling_seconds=0)
        curves[f"{batch}x{tokens}"] = {share: seconds[0] / taken for share, taken in seconds.items()}
    rows = [[shape, *(f"{gain:.2f}" for gain in gains.values())] for shape, gains in curves.items()]
    print_markdown(["speed over dense", *(f"{share:.0%}" for share in _SPARSITIES)], rows)
    plot.draw_sparsity(curves, machine, setup.cache / "sparsity.png")


def _score(model: octavo.Model, items: list[Any], results: list[Any] | None = None) -> str:
    found = evaluate(model, [Row("", item) for item in items], lambda _: results or model.predict(items))
    return f"{next(iter(found.scores.values())):.2f}"


def _speed_in_onnx_runtime(models: Sequence[octavo.Model], setup: Setup) -> str:
    """The second's over the first's, at 1x128."""
    import onnxruntime

    options, runs = onnxruntime.SessionOptions(), []
    options.intra_op_num_threads = setup.threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or each would slow the other
    for place, model in enumerate(models):
        model.export(file := setup.cache / f"timed-{place}.onnx", to="onnx", quiet=True)
        runs.append(functools.partial(onnxruntime.InferenceSession(file, options).run, None))
    inputs = made_up_inputs(models[0].graph, {"batch": 1, "tokens": 128})
    return f"{speed_up(runs[0], runs[1], [inputs], rounds=_ROUNDS, settling_seconds=0):.2f}x"


def exports(setup: Setup) -> None:
    items, rows = spread(setup.rows("squad"), _SCORED_ROWS), []
    dense = octavo.load(setup.octavo_file("squad", "int8-static", _calibration(setup)))
    for label in _EXPORTED:
        if not (folder := file_of(label, setup).with_suffix("")).exists():
            print(f"{label} is left out: `make pruning` has not made it.\n")
            continue
        static = octavo.compile(folder, recipe="int8-static", calibration=_calibration(setup))
        static.export(exported := setup.cache / f"{label}-neural-engine", to="neural-engine", quiet=True)
        try:
            in_engine = _score(static, items, answers_in_engine(static, exported, items, setup.threads))
        except NoRuntimeError:
            in_engine = ""
        rows.append([label, _score(static, items), in_engine, _speed_in_onnx_runtime([dense, static], setup)])
    print_markdown(["int8-static", "F1 in Octavo", "in Neural Engine", "speed over dense in ONNX Runtime"], rows)


def main() -> None:
    setup = setup_from_arguments(__doc__)
    machine = f"{cpu_description()}, {choose_isa()}, {setup.threads} threads"
    print(f"{machine}\n")
    if setup.wants("race"):
        race(setup)
    if setup.wants("curve"):
        curve(setup, machine)
    if setup.wants("exports"):
        exports(setup)


if __name__ == "__main__":
    main()
