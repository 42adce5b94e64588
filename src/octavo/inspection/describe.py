"""What `inspect` shows, as plain data."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any

from octavo.compiler.passes.declines import missed_rewrites
from octavo.errors import unknown
from octavo.graph.casts import family_of
from octavo.graph.coarse import approximated
from octavo.graph.ir import Cast, Graph, Node, Trait
from octavo.interop.pytorch.fx.graph import to_fx_table
from octavo.model import Model, contents_of, entry_of
from octavo.runtime import Plan
from octavo.runtime.lowering.emulation import missed_casts
from octavo.runtime.lowering.support import native_casts
from octavo.runtime.lowering.weight_formats import weight_format
from octavo.storage.task_settings import TaskSettings
from octavo.tasks.task import Role

_ALWAYS_LISTED = ("linear", "embedding", "attention")


def _main_plan(model: Model) -> Plan:
    """The plan behind `predict`, or behind `run` for a model with no task."""
    return entry_of(model).predictor.plan if model.task else entry_of(model).plan


def _runs_as(graph: Graph, node: Node, emulated: Container[str]) -> str:
    """The kernel of the node itself. Emulating only its output's cast does not change that."""
    native = native_casts(graph, node)
    if not native:
        return "emulated" if node.name in emulated else "int8" if node.casts else "float"
    format = weight_format(graph, node) if node.has(Trait.GEMM) else None
    return format.name.split()[0] if format else str(native["weight"].format.grid) if "weight" in native else "int8"


def _sparsity(graph: Graph, layers: list[Node]) -> float | None:
    """The share of the integer weights' 4x1 blocks that are zero, if that is more than chance."""
    weights = [graph.codes[name] for name in {layer.weight for layer in layers} if name in graph.codes]
    share = sum(codes.sparsity * codes.nbytes for codes in weights) / max(1, sum(codes.nbytes for codes in weights))
    return share if share >= 0.01 else None


def _emulated(model: Model) -> dict[str, list[str]]:
    return _main_plan(model).lowered.emulated(model.graph)


def _module_paths(graph: Graph, names: Iterable[str]) -> list[str]:
    return [graph.producers[name].origin.module or name for name in names]


def emulated_layers(model: Model) -> list[str]:
    """The layers with a cast that no integer kernel applies."""
    return _module_paths(model.graph, _emulated(model))


def summarize(model: Model) -> dict[str, Any]:
    graph, contents, lowered = model.graph, contents_of(model), _main_plan(model).lowered
    emulated = _emulated(model)
    layers = [node for node in graph.nodes if node.op in _ALWAYS_LISTED or node.casts]
    settings, is_embedder = contents.main.settings, entry_of(model).kind.role is Role.EMBEDDER
    return {
        "source": contents.source,
        "task": model.task,
        "recipe": str(model.recipe),
        "sqnr": contents.main.sqnr,
        "checked_against": contents.main.checked_against,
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
        **(_search_settings(settings) if settings else {}),
        "layers": dict(Counter(f"{_runs_as(graph, node, emulated)} {family_of(node)}" for node in layers)),
        "coarse": dict(Counter(filter(None, map(approximated, graph.nodes)))),
        "sparsity": _sparsity(graph, list(graph.nodes_of("linear"))),
        "emulated": _module_paths(graph, emulated),
        "clipped": max(contents.main.clipped.values(), default=None),
        "depends_on_batch": any(cast.mixes_vectors for node in lowered.graph.nodes for cast in node.casts.values()),
        "skips_padding": lowered.packing.skips_padding,
        "numpy_steps": sorted({step.kind for step in lowered.steps if not step.native}),
    }


def _search_settings(settings: TaskSettings) -> dict[str, Any]:
    """Those that the model has, of the settings that tell queries from documents."""
    found = {
        "routes": list(settings.routes),
        "route_lengths": dict(settings.route_lengths),
        "expansion": settings.expansion and dataclasses.asdict(settings.expansion),
        "token_filter": settings.token_filter and dataclasses.asdict(settings.token_filter),
        "max_active_dims": settings.max_active_dims,
        "similarity": settings.similarity,
    }
    return {name: value for name, value in found.items() if value}


def _is_within(path: str, module: str) -> bool:
    return not module or f"{path}.".startswith(f"{module}.")


def _within(module: str, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kept = [row for row in rows if _is_within(row["module"], module)]
    if not kept and module:
        raise unknown("module", module, sorted({row["module"] for row in rows if row["module"]}, key=len)[:12])
    return kept


def spell_cast(cast: Cast) -> str:
    words = {"smoothed": cast.offset, "rotated": cast.rotated, "centred": cast.centred}
    return " ".join([str(cast.format), *(word for word, holds in words.items() if holds)])


def layer_rows(model: Model, module: str = "") -> list[dict[str, Any]]:
    graph, emulated = model.graph, _emulated(model)
    rows = [
        {
            "name": node.name,
            "module": node.origin.module,
            "family": family_of(node),
            "runs_as": _runs_as(graph, node, emulated),
            "coarse": approximated(node),
            "casts": {slot: spell_cast(cast) for slot, cast in node.casts.items()},
            "sparsity": _sparsity(graph, [node] if node.op == "linear" else []),
            "emulated": emulated.get(node.name, []),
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


def _declined(model: Model, module: str) -> list[dict[str, Any]]:
    """The optimizations that nearly applied: one row for each reason, with the modules that it holds for."""
    lowered = _main_plan(model).lowered
    groups: dict[tuple[str, str], dict[str, None]] = {}
    casts = missed_casts(model.graph, _emulated(model))
    for node, what, why in (*missed_rewrites(model.graph), *casts, *lowered.missed()):
        if node is None:
            groups[what, why] = {}
        elif _is_within(node.origin.module, module):
            groups.setdefault((what, why), {})[node.origin.module or node.name] = None
    return [{"what": what, "why": why, "modules": list(modules)} for (what, why), modules in groups.items()]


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
        "declined": _declined(model, module),
    }
