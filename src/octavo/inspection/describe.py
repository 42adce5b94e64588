"""What `inspect` shows, as plain data."""

from __future__ import annotations

from collections import Counter
from typing import Any

from octavo.errors import unknown
from octavo.graph.casts import family_of
from octavo.graph.ir import Cast, Graph, Node
from octavo.interop.pytorch.fx.graph import to_fx_table
from octavo.model import Model, contents_of, entry_of
from octavo.runtime import Plan
from octavo.runtime.lowering.emulation import emulated_slots
from octavo.runtime.lowering.support import native_casts, weight_kernel

_ALWAYS_LISTED = ("linear", "embedding", "attention")


def _main_plan(model: Model) -> Plan:
    """The one behind `predict`, if there is one."""
    return entry_of(model).predictor.plan if model.task else entry_of(model).plan


def _runs_as(graph: Graph, node: Node) -> str:
    """The kernel of the node itself. Emulating only its output's cast does not change that."""
    native = native_casts(graph, node)
    if not native:
        return "emulated" if node.casts else "float"
    kernel = (
        weight_kernel(graph, node)
        if node.op == "linear"
        else native["weight"].format.grid
        if node.op == "embedding"
        else "int8"
    )
    return str(kernel)


def _sparsity(graph: Graph, layers: list[Node]) -> float | None:
    """The share of the integer weights' 4x1 blocks that are zero, if that is more than chance."""
    weights = [graph.codes[name] for name in {layer.operands[1] for layer in layers} if name in graph.codes]
    share = sum(codes.sparsity * codes.nbytes for codes in weights) / max(1, sum(codes.nbytes for codes in weights))
    return share if share >= 0.01 else None


def emulated_layers(model: Model) -> list[str]:
    """Those with a cast that no integer kernel applies."""
    return [node.origin.module or node.name for node in model.graph.nodes if emulated_slots(model.graph, node)]


def summarize(model: Model) -> dict[str, Any]:
    graph, contents, lowered = model.graph, contents_of(model), _main_plan(model).lowered
    layers = [node for node in graph.nodes if node.op in _ALWAYS_LISTED or node.casts]
    settings, is_embedder = contents.main.settings, model.task == "embedding"
    return {
        "source": contents.source,
        "task": model.task,
        "recipe": str(model.recipe),
        "sqnr": contents.main.sqnr,
        "isa": model.isa,
        "inputs": {name: str(graph.types[name]) for name in model.inputs},
        "outputs": {name: str(graph.types[value]) for name, value in graph.outputs.items()},
        "max_length": model.max_length,
        "images": str(settings.image) if settings and settings.image else None,
        "labels": model.labels,
        "dimension": model.dimension,
        "pooling": list(settings.pooling) if settings and is_embedder else None,
        "normalized": settings.normalized if settings and is_embedder else None,
        "prompts": dict(settings.prompts) if settings and settings.prompts else None,
        "default_prompt": settings.default_prompt if settings else None,
        "layers": dict(Counter(f"{_runs_as(graph, node)} {family_of(node)}" for node in layers)),
        "sparsity": _sparsity(graph, list(graph.nodes_of("linear"))),
        "emulated": emulated_layers(model),
        "clipped": max(contents.main.clipped.values(), default=None),
        "depends_on_batch": any(cast.mixes_vectors for node in lowered.graph.nodes for cast in node.casts.values()),
        "skips_padding": lowered.packing.skips_padding,
        "numpy_steps": sorted({step.kind for step in lowered.steps if not step.native}),
    }


def _within(module: str, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kept = [row for row in rows if not module or f"{row['module']}.".startswith(f"{module}.")]
    if not kept and module:
        raise unknown("module", module, sorted({row["module"] for row in rows if row["module"]}, key=len)[:12])
    return kept


def spell_cast(cast: Cast) -> str:
    return str(cast.format) + " smoothed" * (cast.offset is not None) + " centred" * cast.centred


def layer_rows(model: Model, module: str = "") -> list[dict[str, Any]]:
    graph = model.graph
    rows = [
        {
            "name": node.name,
            "module": node.origin.module,
            "family": family_of(node),
            "runs_as": _runs_as(graph, node),
            "casts": {slot: spell_cast(cast) for slot, cast in node.casts.items()},
            "sparsity": _sparsity(graph, [node] if node.op == "linear" else []),
            "emulated": emulated_slots(graph, node),
            "clipped": contents_of(model).main.clipped.get(node.name),
            "range": graph.ranges.get(node.name),
            "type": str(graph.types[node.name]),
            "source_line": node.origin.source_line,
        }
        for node in graph.nodes
        if node.casts or family_of(node) not in ("shape", "elementwise")
    ]
    return _within(module, rows)


def graph_rows(model: Model, module: str = "") -> list[dict[str, Any]]:
    """The compiler graph's table."""
    rows = [{**vars(row), "args": repr(row.args), "kwargs": repr(row.kwargs)} for row in to_fx_table(model.graph).rows]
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
