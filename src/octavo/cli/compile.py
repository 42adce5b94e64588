from __future__ import annotations

import dataclasses
from typing import Annotated

import typer

from octavo.cli import options
from octavo.cli.stages import showing_stages
from octavo.cli.terminal import complain, miss_budget, print_json, print_table
from octavo.data.files import Data
from octavo.errors import OctavoError
from octavo.inspection.describe import emulated_layers
from octavo.model import contents_of
from octavo.quantization.bases import BASES
from octavo.runtime.cpu import choose_isa
from octavo.support.atomic import check_writable

_RECIPE_HELP = f"A YAML file, or one of {', '.join(BASES)}. The default is int8, or source for a quantized source."
_TIMING = "Timing"


def command(
    source: options.Source,
    output: options.OutputFile,
    recipe: Annotated[str | None, typer.Option(help=_RECIPE_HELP)] = None,
    calibration: options.Calibration = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    task: options.Task = None,
    min_sqnr: Annotated[
        float | None, typer.Option(metavar="DB", help="Below this signal-to-noise, write nothing and exit with 1.")
    ] = None,
    tokenizer: options.Tokenizer = None,
    image_processor: options.ImageProcessor = None,
    prompts: options.Prompts = None,
    max_length: options.MaxLength = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Compile a model, and check the result against the float model."""
    from octavo.compiler.pipeline import STAGES, compile_and_check

    check_writable(output)
    choose_isa()
    if column and not calibration:
        raise OctavoError("--column picks a column of the --calibration data, and there is none")
    if encoding and not calibration:
        raise OctavoError("--encoding is that of the --calibration data, and there is none")
    with showing_stages([*STAGES, _TIMING]) as on_stage:
        compiled = compile_and_check(
            source,
            recipe=recipe,
            calibration=calibration and Data.find(calibration, column or (), encoding=encoding),
            threads=threads,
            on_stage=on_stage,
            **options.for_source(locals()),
        )
        on_stage(_TIMING, 0)
        model, check = compiled.model, compiled.check
        timed, recipe = compiled.speed_up(), recipe or str(model.recipe)
    passed = min_sqnr is None or compiled.least_sqnr >= min_sqnr
    if passed:
        model.save(output)

    size = output.stat().st_size if passed else sum(array.nbytes for array in model.graph.stored.values())
    float_bytes = sum(one.float_bytes for one in (compiled, *compiled.others.values()))
    worst = [] if passed and not compiled.warning else compiled.noisiest_layers()
    clipped = max(contents_of(model).main.clipped.values(), default=None)
    agreed = contents_of(model).main.checked_against
    emulated, found = len(emulated_layers(model)), check.fidelity
    if as_json:
        report = {
            "file": str(output) if passed else None,
            "task": model.task,
            "recipe": recipe,
            "bytes": size,
            "float_bytes": float_bytes,
            "speed_up": timed and timed[0],
            **dataclasses.asdict(found),
            "spared_layers": compiled.spared,
            "too_large_for_trials": compiled.is_too_large_for_trials,
            "clipped": clipped,
            "emulated_layers": emulated,
            "checked_on": check.checked_on,
            "checked_against": agreed,
            "warning": compiled.warning,
            "other_routes": {name: dataclasses.asdict(other.check.fidelity) for name, other in compiled.others.items()},
            "noisiest_layers": dict(worst),
        }
        print_json(report)
    else:
        speed = f"{timed[0]:.1f}x over {timed[1]} in float" if timed else "not timed, as float needs too much memory"
        rows = [
            ("File", f"{output if passed else 'not written'} ({model.task or 'no task'}, {recipe})"),
            ("Size", f"{size / 1e6:.1f} MB, from {float_bytes / 1e6:.1f} MB in float"),
            ("Speed-up", f"{speed} ({model.isa}, threads: {model.threads})"),
            ("Signal-to-noise", f"{check.sqnr:.1f} dB against the float model, on {check.checked_on}"),
            ("Worst item", f"{found.worst_item_sqnr:.1f} dB, of {found.items}"),
        ]
        if found.in_task_terms:
            rows.append(("Answers", found.in_task_terms))
        for name, other in compiled.others.items():
            figures = [f"{other.check.sqnr:.1f} dB on {other.check.checked_on}", other.check.fidelity.in_task_terms]
            rows.append((name.capitalize(), "; ".join(filter(None, figures))))
        if compiled.is_too_large_for_trials:
            rows.append(
                ("Trials", "none at this size. For int8, a rule with `rounding: gptq` is slow but comes closer")
            )
        if compiled.spared:
            rows.append(("Given more bits", ", ".join(compiled.spared)))
        rows.append(("End to end", f"in float it agrees with {agreed}" if agreed else "not checked against a library"))
        if clipped is not None:
            rows.append(("Clipped", f"at most {clipped:.4%} of the calibration values under a static scale"))
        if emulated:
            rows.append(("Emulated", f"{emulated} layers run in float, and `inspect --layers` lists them"))
        for place, (name, decibels) in enumerate(worst):
            rows.append(("" if place else "Noisiest layers", f"{decibels:.1f} dB {name}"))
        print_table(rows)
    if compiled.warning:
        complain("warning", compiled.warning)
    if not passed:
        figure = f"signal-to-noise is {compiled.least_sqnr:.1f} dB"
        miss_budget(f"{figure}, below --min-sqnr {min_sqnr:g}, so {output} was not written")
