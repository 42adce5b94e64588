from __future__ import annotations

import re
from typing import Annotated, Any

import typer

from octavo.cli import options
from octavo.cli.opening import opened
from octavo.cli.terminal import print_json, print_table
from octavo.errors import OctavoError
from octavo.inspection import describe
from octavo.model import file_size_of, route_of

_LONGEST_LIST = 12


def command(
    file: options.ModelFile,
    graph: Annotated[bool, typer.Option("--graph", help="Print the compiler graph, with every cast.")] = False,
    layers: Annotated[bool, typer.Option("--layers", help="List each layer's formats, and how it runs.")] = False,
    plan: Annotated[bool, typer.Option("--plan", help="List the steps that run, and why not fewer.")] = False,
    module: Annotated[str, typer.Option(metavar="PATH", help="Only what came from this module of the source.")] = "",
    as_json: options.AsJson = False,
    route: options.Route = None,
) -> None:
    """Show what a file holds, and how it will run."""
    if graph + layers + plan > 1:
        raise OctavoError("give only one of --graph, --layers and --plan")
    whole = opened(file)
    model = route_of(whole, route)
    report: Any
    if plan:
        report, show = describe.describe_plan(model, module), _print_plan
    elif graph:
        report, show = {"nodes": describe.graph_rows(model, module)}, _print_graph
    elif layers or module:
        report, show = {"layers": describe.layer_rows(model, module)}, _print_layers
    else:
        report, show = {"bytes": file_size_of(whole), **describe.summarize(model)}, _print_summary
    (print_json if as_json else show)(report)


def _spell(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{key}: {item}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(value[:_LONGEST_LIST]) + (f", ... ({len(value)} in all)" if len(value) > _LONGEST_LIST else "")
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _print_summary(report: dict[str, Any]) -> None:
    shown = {"size": f"{report['bytes'] / 1e6:.1f} MB"} | {
        key: value for key, value in report.items() if key != "bytes"
    }
    shown["sqnr"] = report["sqnr"] and f"{report['sqnr']:.1f} dB against the float model, when compiled"
    if report["clipped"] is not None:
        shown["clipped"] = f"at most {report['clipped']:.4%} of the calibration values under a static scale"
    shown["depends_on_batch"] = (
        "yes, through a cast that is stochastic or scaled by the whole batch" if report["depends_on_batch"] else None
    )
    shown["sparsity"] = report["sparsity"] and f"{report['sparsity']:.1%} of the 4x1 blocks in linear layers"
    shown["emulated"] = list(dict.fromkeys(report["emulated"]))
    shown["prompts"] = report["prompts"] and {name: repr(text) for name, text in report["prompts"].items()}
    print_table((key.replace("_", " "), _spell(value)) for key, value in shown.items() if value not in (None, [], {}))


def _print_graph(report: dict[str, Any]) -> None:
    headers = ("opcode", "name", "target", "args", "kwargs")
    print_table(([node[header] for header in headers] for node in report["nodes"]), headers)


def _print_layers(report: dict[str, Any]) -> None:
    rows = (
        (
            layer["module"] or layer["name"],
            layer["family"],
            layer["runs_as"]
            + (f", coarse {layer['coarse']}" if layer["coarse"] else "")
            + (f", {layer['sparsity']:.0%} sparse" if layer["sparsity"] else ""),
            "" if layer["clipped"] is None else f"{layer['clipped']:.4%}",
            ", ".join(
                f"{slot}={cast}{' (emulated)' if slot in layer['emulated'] else ''}"
                for slot, cast in layer["casts"].items()
            ),
        )
        for layer in report["layers"]
    )
    print_table(rows, ("module", "family", "runs as", "clipped", "casts"), numbers=["clipped"])


def _print_plan(report: dict[str, Any]) -> None:
    rows = (
        (
            step["step"],
            step["kind"],
            "packed" if step["packed"] else "",
            report["isa"] if step["native"] else "NumPy",
            step["module"],
        )
        for step in report["steps"]
    )
    print_table(rows, ("step", "kind", "tokens", "runs on", "module"), numbers=["step"])
    print()
    if report["skips_padding"]:
        print("Padding is skipped: the packed steps compute only real tokens.")
    for reason in report["padded_because"]:
        print(f"Runs padded, because {reason}.")
    for row in report["declined"]:
        print(f"{row['what']}, because {row['why']}.")
        if modules := row["modules"]:
            numbered = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", path) for path in modules))
            print(f"  In {modules[0]}" if len(modules) == 1 else f"  In {len(modules)} modules: {_spell(numbered)}")
    if not all(step["native"] for step in report["steps"]):
        print("NumPy steps are slower, and their last bits may differ between machines.")
