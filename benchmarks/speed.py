"""Races Octavo against its peers, and measures its start-up and memory.

Parts: squad, minilm, predict, resnet, vit, resources.
"""

from __future__ import annotations

import dataclasses

from benchmarks import plot, race
from benchmarks.models import cpu_description, print_markdown, setup_from_arguments
from benchmarks.resources import measure_resources
from octavo.runtime.cpu import choose_isa, measure_int8_limit

_TITLES = {"squad": "DistilBERT", "minilm": "MiniLM-L6", "predict": "predict", "resnet": "ResNet-50", "vit": "ViT-B/16"}


def main() -> None:
    setup, isa = setup_from_arguments(__doc__), choose_isa()
    machine = f"{cpu_description()}, {isa}, {setup.threads} threads"
    limit = max(measure_int8_limit(isa, setup.threads) for _ in range(100))  # a busy host can halve one try
    print(f"{machine}. The int8 limit is {limit / 1e9:.0f} G multiply-adds a second.\n")
    if parts := {part: title for part, title in _TITLES.items() if setup.wants(part)}:
        races = {}
        with race.engine_processes() as processes:
            for part, title in parts.items():
                results = (
                    race.race_predict(setup, processes)
                    if part == "predict"
                    else race.race_run(part, setup, processes, limit)
                )
                race.print_results(title, results)
                setup.record(f"speed-{part}", list(map(dataclasses.asdict, results)))
                races[title] = results
        plot.draw(races, machine, setup.cache / "speed.png")
    if setup.wants("resources"):
        print_markdown(["measure", "result"], measure_resources(setup))


if __name__ == "__main__":
    main()
