"""What training through the casts wins back, and how well advice is forecast.

Parts: int4 and 3-bit, which train for 20 minutes each; and planted, minilm and smollm2, which follow advice.
"""

from __future__ import annotations

import time
import warnings

import numpy as np
import torch

import octavo
from benchmarks.models import MODELS, Setup, print_markdown, setup_from_arguments, spread
from benchmarks.results import machine
from octavo import Recipe, Rule
from octavo.interop.imported import Imported
from octavo.interop.pytorch.simulation.module import Simulation
from octavo.model import contents_of
from octavo.support.noise import SignalAndNoise

_MINUTES = 20
_TRAINED = {"int4": Recipe("int4"), "3-bit": Recipe("int4", [Rule(family="linear", weight="int3:group32:bfloat16")])}
_PLANTED = Recipe("int8", [Rule("encoder.layer.3.intermediate", weight="int2")])
_ADVISED = {
    "planted": (MODELS["minilm"], _PLANTED),
    "minilm": (MODELS["minilm"], Recipe("int4")),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", Recipe("int4")),
}


def _held_out(setup: Setup) -> dict[str, list[str]]:
    """SQuAD's dev set is from other articles than its training set."""
    paragraphs = [row["text"] for row in setup.rows("wikitext2") if len(row["text"]) > 200]
    return {
        "SQuAD dev": [row["context"] for row in spread(setup.rows("squad"), 100)],
        "WikiText-2": spread(paragraphs, 100),
        "STS-B": [row["text"] for row in spread(setup.rows("stsb"), 300)],
    }


def _figures(exact: octavo.Model, model: octavo.Model, texts: list[str]) -> list[float]:
    """The signal-to-noise of the vectors, of the tokens' states, and of those in the model's simulation."""
    contents, totals = contents_of(model), [SignalAndNoise() for _ in range(3)]
    simulation = Simulation(contents, {}, Imported(contents.source, model.graph, None))
    totals[0].add(np.stack(exact.predict(texts)), np.stack(model.predict(texts)))
    for encoded in exact.tokenizer.encode_batch(texts):
        ids, name = (np.array([encoded.ids[:256]]),), exact.outputs[0]
        expected = exact.run(ids)[name]
        totals[1].add(expected, model.run(ids)[name])
        with torch.no_grad():
            simulated = simulation(torch.tensor(ids[0]))
        totals[2].add(expected, (simulated[name] if isinstance(simulated, dict) else simulated).numpy())
    return [total.decibels for total in totals]


def _training(label: str, setup: Setup) -> list[list[str]]:
    source, recipe, rows = MODELS["minilm"], _TRAINED[label], setup.rows("squad-train")
    texts = list(dict.fromkeys(row[field] for field in ("context", "question") for row in rows))
    torch.set_num_threads(setup.threads)
    trained = octavo.tune(source, data=texts, recipe=recipe, minutes=_MINUTES, threads=setup.threads)
    trained.save(file := setup.cache / f"minilm-{label}-trained.octavo")
    models = {
        "GPTQ": octavo.compile(source, recipe=recipe),
        "GPTQ on the training text": octavo.tune(source, data=texts, recipe=recipe, minutes=0),
        "Trained": octavo.load(file),
    }
    exact, table = setup.octavo("minilm", "float"), []
    for name, model in models.items():
        found = [_figures(exact, model, held_out) for held_out in _held_out(setup).values()]
        gap = max(abs(states - simulated) for _, states, simulated in found)
        table.append([label, name, *(f"{vectors:.1f}, {states:.1f}" for vectors, states, _ in found), f"{gap:.2f}"])
    return table


def _advice(label: str, setup: Setup) -> list[str]:
    (source, recipe), texts = _ADVISED[label], [row["text"] for row in spread(setup.rows("stsb"), 64)]
    model, start = octavo.compile(source, recipe=recipe), time.time()
    report = octavo.compare(source, model, texts, threads=setup.threads)
    taken, first = time.time() - start, report.advice[0]
    report.save(setup.cache / f"{label}.html")
    print(report.verdict, *report.advice_lines(), sep="\n", end="\n\n", flush=True)
    followed = octavo.compare(source, octavo.compile(source, recipe=first.recipe), texts, advice=False)
    return [label, first.text, *(f"{sqnr:.1f}" for sqnr in (report.sqnr, first.sqnr, followed.sqnr)), f"{taken:.0f}"]


def main() -> None:
    setup = setup_from_arguments(__doc__)
    warnings.simplefilter("ignore", octavo.AccuracyWarning)
    print(f"{machine(setup)}\n", flush=True)
    if advised := [_advice(label, setup) for label in filter(setup.wants, _ADVISED)]:
        print_markdown(["model", "first advice", "dB", "forecast", "followed", "seconds to compare"], advised)
    if trained := [row for label in filter(setup.wants, _TRAINED) for row in _training(label, setup)]:
        print_markdown(["weights", "model", *_held_out(setup), "from its simulation"], trained)


if __name__ == "__main__":
    main()
