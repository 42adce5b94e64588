"""The curve of speed against accuracy that a search found: as a table, as JSON and as a plot."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from octavo.cli.terminal import print_table
from octavo.compression.pruning.outcome import Found, Point
from octavo.support.atomic import replacing

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 400, 70, 610, 50, 340
_WITHIN, _BEYOND, _GRID = "#0b6e99", "#c4452d", "#dddddd"
_BAR = 24
_MISSES = "over budget, or too near to be sure"


def _remark(point: Point) -> str:
    notes = {"chosen": point.is_chosen, "fine-tuned": point.is_fine_tuned, _MISSES: not point.is_within_budget}
    return ", ".join(note for note, holds in notes.items() if holds)


def as_json(found: Found) -> dict[str, Any]:
    best = found.best
    index = best and best.index and asdict(best.index) | {"old_index_works": best.index.old_index_works}
    gains = {
        "removed": best.point.removed if best else 0.0,
        "speed_up_over_dense": best.point.speed_up if best else 1.0,
    }
    return gains | {"curve": list(map(asdict, found.curve)), "index": index}


def summary(found: Found) -> Iterator[tuple[str, str]]:
    if (best := found.best) is None:
        yield "Pruned", "nothing, since no pruned model in int8 met the budget"
        return
    yield "Pruned", f"{best.point.removed:.0%} of the layers' weights: {'; '.join(best.cuts.values())}"
    recipe = "float" if found.is_in_float else "int8"
    yield "Over dense", f"{best.point.speed_up:.2f}x as fast in {recipe}, on single rows of the data"
    if best.index:
        yield "An old index", str(best.index)


def print_curve(found: Found, spell: Callable[[float], str]) -> None:
    fastest = max(point.speed_up for point in found.curve)
    rows = [
        (
            f"{point.removed:.0%}",
            f"{point.speed_up:.2f}x",
            "#" * round(_BAR * point.speed_up / fastest),
            spell(point.figure),
            _remark(point),
        )
        for point in found.curve
    ]
    print()
    print_table(rows, ("removed", "speed", " ", f"on {found.searched_rows} rows", "  "), numbers=("removed", "speed"))


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that reach a little past both ends."""
    span = max(high - low, 0.1)
    step = min(size for size in np.outer(10.0 ** np.arange(-3, 7), (1, 2, 5)).ravel() if span / size <= 6)
    return (step * np.arange(np.floor(low / step - 0.2), np.ceil(high / step + 0.2) + 1) + 0.0).tolist()


def draw_curve(found: Found, title: str, path: Path) -> None:
    """Writes the plot as SVG. Better is up and to the right."""
    points = [point for point in found.curve if np.isfinite(point.figure)]
    speeds, figures = [1.0, *(point.speed_up for point in points)], [found.budget, *(point.figure for point in points)]
    across, up = _ticks(min(speeds), max(speeds)), _ticks(min(figures), max(figures))
    ends = (_BOTTOM, _TOP) if found.is_in_decibels else (_TOP, _BOTTOM)
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}")
    svg.set("style", "font: 12px sans-serif; background: white")

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        ElementTree.SubElement(svg, tag, named).text = text

    def x(speed: float) -> float:
        return round(float(np.interp(speed, (across[0], across[-1]), (_LEFT, _RIGHT))), 1)

    def y(figure: float) -> float:
        return round(float(np.interp(figure, (up[0], up[-1]), ends)), 1)

    add("text", title, x=_LEFT, y=24, font_size=14)
    for speed in across:
        add("line", x1=x(speed), x2=x(speed), y1=_TOP, y2=_BOTTOM, stroke=_GRID)
        add("text", f"{speed:.3g}x", x=x(speed), y=_BOTTOM + 18, text_anchor="middle")
    for figure in up:
        add("line", x1=_LEFT, x2=_RIGHT, y1=y(figure), y2=y(figure), stroke=_GRID)
        add("text", f"{figure:.4g}", x=_LEFT - 8, y=y(figure) + 4, text_anchor="end")
    add(
        "text",
        "speed over the dense model; labels give the weights removed",
        x=(_LEFT + _RIGHT) / 2,
        y=_BOTTOM + 42,
        text_anchor="middle",
    )
    measure = "signal-to-noise, dB" if found.is_in_decibels else "points lost"
    turned = f"translate(20 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    add("text", f"{measure}, on {found.searched_rows} rows", transform=turned, text_anchor="middle")
    add("line", x1=_LEFT, x2=_RIGHT, y1=y(found.budget), y2=y(found.budget), stroke=_BEYOND, stroke_dasharray="6 4")
    add("text", f"budget (red is {_MISSES})", x=_LEFT + 6, y=y(found.budget) - 6, fill=_BEYOND)
    line = " ".join(f"{x(point.speed_up)},{y(point.figure)}" for point in points if not point.is_fine_tuned)
    add("polyline", points=line, fill="none", stroke="#888888")
    for point in points:
        colour, at = _WITHIN if point.is_within_budget else _BEYOND, (x(point.speed_up), y(point.figure))
        add("circle", cx=at[0], cy=at[1], r=7 if point.is_chosen else 4, fill=colour)
        label = f"{point.removed:.0%}"
        if point.is_fine_tuned:
            label += ", fine-tuned"
        if point.is_chosen:
            label += ", chosen"
        add("text", label, x=at[0], y=at[1] + (20 if point.is_fine_tuned else -11), text_anchor="middle", fill=colour)
    with replacing(path) as temporary:
        ElementTree.ElementTree(svg).write(temporary, encoding="utf-8")
