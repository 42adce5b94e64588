from __future__ import annotations

from typing import Annotated, Any

import typer

from octavo.cli import options
from octavo.cli.terminal import print_json, print_table, progress_bar
from octavo.inspection.bench import bind_shape, measure
from octavo.model import load
from octavo.runtime.cpu import measure_int8_limit


def command(
    file: options.ModelFile,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="Batch x tokens, or a number of images; the default is 1x128, or 1. May be repeated."),
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Give the time of each step.")] = False,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each shape.")] = 1.5,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Time a model, and compare it with this CPU's int8 limit."""
    model = load(file, threads)
    shapes = [bind_shape(model, one) for one in shape] if shape else [bind_shape(model, None)]
    with progress_bar() as bar:
        limit = measure_int8_limit(model.isa, model.threads)
        results = [
            measure(model, symbols, limit, seconds, profile) for symbols in bar.track(shapes, description="Timing")
        ]
    if as_json:
        print_json({"isa": model.isa, "threads": model.threads, "int8_limit": limit, "results": results})
        return
    for result in results if profile else ():
        _print_profile(result)
    headers = ("shape", "ms", "items/s", "of limit")
    rows = [
        (r["shape"], f"{r['ms']:.2f}", f"{r['items_per_second']:.1f}", _share(r["share_of_limit"])) for r in results
    ]
    print_table(rows, headers, numbers=headers[1:])
    print(f"{model.isa}, threads: {model.threads}. The int8 limit here is {limit / 1e9:.0f} G multiply-adds a second.")


def _share(share: float | None) -> str:
    return f"{share:.0%}" if share else ""


def _print_profile(result: dict[str, Any]) -> None:
    steps = result["steps"]
    total = sum(step["ms"] for step in steps) or 1
    by_kind: dict[str, list[dict[str, Any]]] = {}
    for step in steps:
        by_kind.setdefault(step["kind"], []).append(step)

    def cells(group: list[dict[str, Any]]) -> tuple[str, str, str]:
        ms = sum(step["ms"] for step in group)
        share = sum(step["ms"] * (step["share_of_limit"] or 0) for step in group) / (ms or 1)
        return f"{ms:.3f}", f"{ms / total:.1%}", _share(share)

    numbers = ("ms", "of time", "of limit")
    print_table(
        [(*cells([step]), step["kind"], step["module"]) for step in steps],
        (*numbers, f"step at {result['shape']}", "module"),
        numbers,
    )
    print()
    groups = sorted(by_kind.items(), key=lambda entry: -sum(step["ms"] for step in entry[1]))
    print_table(
        [(*cells(group), kind, len(group)) for kind, group in groups],
        (*numbers, "kind of step", "count"),
        (*numbers, "count"),
    )
    print()
