"""Races Octavo against its peers, and measures its start-up and memory.

Parts: squad, minilm, modernbert, deberta, resnet, mobilenet, vit, predict, pruned, resources, and for generation
smollm2, llama-1b and flan-t5.
Two more words measure nothing: `build` only builds the parts' models, and `report` prints and plots their last results.
"""

from __future__ import annotations

import dataclasses

from benchmarks import race
from benchmarks.catalogue import CATALOGUE
from benchmarks.field import engine_processes
from benchmarks.generation.decoders import race_decoder
from benchmarks.generation.text_to_text import race_text_to_text
from benchmarks.models import Setup, print_markdown, setup_from_arguments
from benchmarks.peers import build_peers
from benchmarks.peers.source import Source
from benchmarks.pruned import CASES, RACED
from benchmarks.results import Race, machine, print_race, record, recorded, results_folder
from octavo.runtime.cpu import choose_isa, measure_int8_limit

_RACES = (*(name for name, reference in CATALOGUE.items() if reference.workloads), "predict", "pruned")
_GENERATING = {"smollm2": race_decoder, "llama-1b": race_decoder, "flan-t5": race_text_to_text}
_WORDS = (*_RACES, *_GENERATING, "resources", "build", "report")


def _build(parts: list[str], setup: Setup) -> None:
    several = {"predict": race.PREDICT_MODELS, "pruned": [CASES[label].model for label in RACED]}
    names = (name for part in parts for name in several.get(part, [part]))
    for name in dict.fromkeys(names):
        ready, _ = build_peers(Source(name, setup))
        setup.usual_octavo_file(name)
        print(f"{name} is built for Octavo, {', '.join(ready)}.", flush=True)


def _race(parts: list[str], setup: Setup) -> None:
    limit = 0.0
    with engine_processes() as processes:
        for part in parts:
            # A busy host can halve any one try.
            limit = max(limit, *(measure_int8_limit(choose_isa(), setup.threads) for _ in range(30)))
            if part == "predict":
                title, results = part, race.race_predict(setup, processes)
            elif part == "pruned":
                title, results = part, race.race_pruned(setup, processes, limit)
            else:
                title, results = CATALOGUE[part].title, race.race_run(part, setup, processes, limit)
            if results:
                record(part, finished := Race(title, machine(setup), limit, results), setup)
                print_race(finished)


def _plot(setup: Setup) -> None:
    """Of every race of like against like that has been run on this machine, in this run or an earlier one."""
    from benchmarks import plot

    if races := recorded((part for part in _RACES if part != "pruned"), setup):
        plot.draw(races, path := results_folder(setup) / "speed.png")
        print(f"The plot is {path}.\n")


def main() -> None:
    asked = setup_from_arguments(__doc__)
    if unknown := [word for word in asked.only if word not in _WORDS]:
        raise SystemExit(f"There is no part named {unknown[0]}. Choose from: {', '.join(_WORDS)}.")
    setup = dataclasses.replace(asked, only=[word for word in asked.only if word not in ("build", "report")])
    parts = list(filter(setup.wants, _RACES))
    print(f"{machine(setup)}\n", flush=True)
    if "build" in asked.only:
        _build(parts, setup)
    elif "report" in asked.only:
        for finished in recorded(parts, setup):
            print_race(finished)
        _plot(setup)
    else:
        if parts:
            _race(parts, setup)
            _plot(setup)
        for name in filter(setup.wants, _GENERATING):
            _GENERATING[name](setup, name)
        if setup.wants("resources"):
            from benchmarks.resources import measure_resources  # not above, or each engine's process would load PyTorch

            print_markdown(["measure", "result"], measure_resources(setup))


if __name__ == "__main__":
    main()
