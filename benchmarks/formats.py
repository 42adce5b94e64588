"""Recipes and number formats on DistilBERT SST-2. Parts: recipes, speed, formats."""

from __future__ import annotations

import functools
import warnings

import octavo
from benchmarks.accuracy import signal_to_noise, task_metric
from benchmarks.models import MODELS, Setup, cpu_description, print_markdown, setup_from_arguments, spread
from octavo.support.timing import time_in_turns

CALIBRATION_SENTENCES = 128
NATIVE = ("int8", "int8-static", "int4")
RECIPES = ("float", *NATIVE, "float16", "int8-float16", "BASIC", "FP8")
WEIGHT_FORMATS = (
    *("bfloat16", "mxfp8_e4m3", "BFP16_64", "int8:channel", "float8_e4m3:channel", "mxfp6_e2m3"),
    *("int4:group32:bfloat16", "SBFP<XP[4,0](CSN)><FP[0|4|4,12](FN)>{16}", "mxfp4", "int4:channel"),
    *("int3:group32:bfloat16", "uint2:group32:bfloat16"),
)


def _sentences(setup: Setup) -> list[str]:
    return [row["text"] for row in spread(setup.rows("sst2-train"), CALIBRATION_SENTENCES)]


def _calibrated(setup: Setup, recipe: str) -> octavo.Model:
    return octavo.load(setup.octavo_file("sst2", recipe, _sentences(setup)), setup.threads)


def _scores(setup: Setup, exact: octavo.Model, model: octavo.Model) -> list[str]:
    rows = setup.rows("sst2")
    return [
        f"{task_metric(model, rows)[1]:.2f}",
        "" if model is exact else f"{signal_to_noise(exact, model, rows):.1f}",
    ]


def compare_recipes(setup: Setup, exact: octavo.Model) -> None:
    table = []
    for recipe in RECIPES:
        size = setup.octavo_file("sst2", recipe, _sentences(setup)).stat().st_size
        model = exact if recipe == "float" else _calibrated(setup, recipe)
        table.append([recipe, f"{size / 1e6:.1f}", *_scores(setup, exact, model)])
    print_markdown(["recipe", "MB", "accuracy", "dB"], table)


def time_recipes(setup: Setup) -> None:
    models = {recipe: _calibrated(setup, recipe) for recipe in RECIPES}
    ids, columns = models["int8"].tokenizer.encode(" ".join(_sentences(setup))).ids, []
    for length in (16, 128):
        calls = {name: functools.partial(model.run, {"input_ids": [ids[:length]]}) for name, model in models.items()}
        # The integer recipes are closer to each other than a machine's drift, so they take many short turns.
        close = {name: calls.pop(name) for name in (*NATIVE, "int8-float16")}
        seconds = time_in_turns(close, rounds=200, turn_seconds=0, settling_seconds=0) | time_in_turns(calls)
        columns.append([f"{seconds[recipe] / seconds['int8']:.2f}x" for recipe in RECIPES])
    print_markdown(["recipe", "time at 1x16", "time at 1x128"], list(map(list, zip(RECIPES, *columns, strict=True))))


def compare_formats(setup: Setup, exact: octavo.Model) -> None:
    """For the weights of all linear layers and tables, with activations in float."""
    table = []
    for name in WEIGHT_FORMATS:
        bits, cells = octavo.Format.parse(name).bits_per_value(768), []
        for rounding in ("nearest", "gptq") if bits < 5 else ("nearest",):
            rule = octavo.Rule(family=["linear", "embedding"], weight=name, rounding=rounding)
            model = octavo.compile(MODELS["sst2"], recipe=octavo.Recipe("float", [rule]), calibration=_sentences(setup))
            cells += _scores(setup, exact, model)
        table.append([name.replace("|", r"\|"), f"{bits:.2f}", *cells, *[""] * (4 - len(cells))])
    print_markdown(["weights", "bits", "accuracy", "dB", "accuracy with gptq", "dB with gptq"], table)


def main() -> None:
    setup = setup_from_arguments(__doc__)
    warnings.simplefilter("ignore", octavo.AccuracyWarning)  # the table says so
    exact = _calibrated(setup, "float")
    print(f"{cpu_description()}, {exact.isa}, {setup.threads} threads\n")
    if setup.wants("recipes"):
        compare_recipes(setup, exact)
    if setup.wants("speed"):
        time_recipes(setup)
    if setup.wants("formats"):
        compare_formats(setup, exact)


if __name__ == "__main__":
    main()
