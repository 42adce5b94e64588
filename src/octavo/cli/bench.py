from __future__ import annotations

import statistics
from typing import Annotated, Any

import typer

from octavo.cli import options
from octavo.cli.opening import opened
from octavo.cli.terminal import print_json, print_table, progress_bar
from octavo.inspection.bench import bind_shape, measure
from octavo.model import route_of


def command(
    file: options.ModelFile,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="Batch x tokens, or a number of images; the default is 1x128, or 1. May be repeated."),
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kind of step, and each step.")] = False,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each shape.")] = 1.5,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
    route: options.Route = None,
) -> None:
    """Time a model, and compare it with this CPU's int8 limit."""
    model = route_of(opened(file, threads), route)
    shapes = [bind_shape(model, one) for one in shape] if shape else [bind_shape(model, None)]
    with progress_bar() as bar:
        results = [measure(model, symbols, seconds, profile) for symbols in bar.track(shapes, description="Timing")]
    limit = statistics.median(result["int8_limit"] for result in results)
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
    total = sum(step["ms"] for step in result["steps"]) or 1

    def cells(part: dict[str, Any]) -> tuple[str, str, str, str]:
        return f"{part['ms']:.3f}", f"{part['ms'] / total:.1%}", _share(part["share_of_limit"]), part["kind"]

    numbers = ("ms", "of time", "of limit")
    print_table(
        [(*cells(kind), kind["count"]) for kind in result["kinds"]],
        (*numbers, f"kind of step at {result['shape']}", "count"),
        (*numbers, "count"),
    )
    print()
    print_table(
        [(*cells(step), step["module"]) for step in result["steps"]],
        (*numbers, f"step at {result['shape']}", "module"),
        numbers,
    )
    print()
