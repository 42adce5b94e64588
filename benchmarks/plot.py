"""The benchmarks' pictures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import OCTAVO, Race

_OURS = "#0b6e99"
_PEERS = {
    "ORT dynamic": "#d9730d",
    "ORT static": "#dfab01",
    "OpenVINO": "#6940a5",
    "OpenVINO bf16": "#b08bd9",
    "CTranslate2": "#0f7b6c",
    "llama.cpp": "#64473a",
    "PyTorch int8": "#e03e3e",
}


def draw(races: Sequence[Race], path: Path) -> None:
    heights = [len(race.results) for race in races]
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(races) + 0.22 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(races), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    legend = {}
    for panel, race in zip(panels, races, strict=True):
        for row, result in enumerate(race.results):
            legend[OCTAVO] = panel.barh(row, result.lead, 0.6, color=_OURS, alpha=0.35)
            panel.text(max(result.lead, 1) + 0.05, row, f"{result.lead:.2f}x", va="center", fontsize=9)
            for name, seconds in result.seconds.items():
                if name != OCTAVO:
                    speed = result.seconds[result.best_peer] / seconds
                    (legend[name],) = panel.plot(speed, row, "o", color=_PEERS.get(name, "grey"), markersize=5)
        panel.axvline(1, color="black", linewidth=0.6, zorder=0)
        panel.set_yticks(range(len(race.results)), [result.workload for result in race.results], fontsize=9)
        panel.set_title(race.title, loc="left", fontsize=10)
        panel.invert_yaxis()
        panel.margins(x=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel(f"speed over the fastest peer\n{races[0].machine}")
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def draw_sparsity(curves: Mapping[str, Mapping[float, float]], machine: str, path: Path) -> None:
    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    panel = figure.subplots()
    for shape, gains in curves.items():
        panel.plot([100 * share for share in gains], list(gains.values()), "o-", label=shape, markersize=4)
    panel.axhline(1, color="black", linewidth=0.6, zorder=0)
    panel.set(xlabel=f"zero 4x1 blocks, %\n{machine}", ylabel="speed over dense int8", ylim=(0, None))
    panel.set_title("DistilBERT, whole model", loc="left", fontsize=10)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    figure.savefig(path, dpi=110)
