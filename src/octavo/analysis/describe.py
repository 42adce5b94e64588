"""What `inspect` shows, as plain data."""

from __future__ import annotations

from collections import Counter
from typing import Any

from octavo.errors import unknown
from octavo.graph.ir import Cast
from octavo.graph.ops import op_of
from octavo.model import Model
from octavo.runtime import Plan


def _main_plan(model: Model) -> Plan:
    """The one behind `predict`, if there is one."""
    return model._engine.plan(model._predictor.task.outputs() if model._predictor else None)


def summarize(model: Model) -> dict[str, Any]:
    graph, contents, lowered = model.graph, model._contents, _main_plan(model).lowered
    layers = [node for node in graph.nodes if op_of(node).slots]
    text, is_embedder = contents.text, model.task == "embedding"
    return {
        "source": contents.source,
        "task": model.task,
        "recipe": str(model.recipe),
        "sqnr": contents.sqnr,
        "isa": model.isa,
        "inputs": {name: str(graph.types[name]) for name in model.inputs},
        "outputs": {name: str(graph.types[value]) for name, value in graph.outputs.items()},
        "max_length": model.max_length,
        "labels": model.labels,
        "dimension": model.dimension,
        "pooling": list(text.pooling) if text and is_embedder else None,
        "normalized": text.normalized if text and is_embedder else None,
        "prompts": dict(text.prompts) if text and text.prompts else None,
        "default_prompt": text.default_prompt if text else None,
        "layers": dict(Counter(f"{'int8' if node.casts else 'float'} {op_of(node).family}" for node in layers)),
        "skips_padding": lowered.packing.skips_padding,
        "numpy_steps": sorted({step.kind for step in lowered.steps if not step.native}),
    }


def _within(module: str, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kept = [row for row in rows if not module or f"{row['module']}.".startswith(f"{module}.")]
    if not kept and module:
        raise unknown("module", module, sorted({row["module"] for row in rows if row["module"]}, key=len)[:12])
    return kept


def _spell(cast: Cast) -> str:
    return str(cast.format) + " smoothed" * (cast.offset is not None) + " centred" * cast.centred


def graph_rows(model: Model, module: str = "") -> list[dict[str, Any]]:
    rows = [
        {
            "name": node.name,
            "op": node.kind,
            "inputs": node.operands,
            "casts": {slot: _spell(cast) for slot, cast in node.casts.items()},
            "type": str(model.graph.types[node.name]),
            "module": node.origin.module,
            "source_line": node.origin.source_line,
        }
        for node in model.graph.nodes
    ]
    return _within(module, rows)


def describe_plan(model: Model, module: str = "") -> dict[str, Any]:
    lowered = _main_plan(model).lowered
    steps = [
        {"step": number, "kind": step.kind, "module": step.module, "packed": step.packed, "native": step.native}
        for number, step in enumerate(lowered.steps)
    ]
    return {
        "isa": model.isa,
        "skips_padding": lowered.packing.skips_padding,
        "padded_because": list(lowered.packing.reasons),
        "independent_rows": lowered.batch is not None,
        "steps": _within(module, steps),
    }
