"""What every export target provides."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from octavo.errors import OctavoError
from octavo.graph.ir import Array, Graph, Node
from octavo.storage.generation_settings import GenerationSettings
from octavo.storage.task_settings import EMBEDDING, SCORES, TOKEN_VECTORS, TaskSettings

Arrays = Mapping[str, Array]


class Fitted(NamedTuple):
    graph: Graph
    change: str


# Brings a graph one step nearer to what a target can hold. It gives None if there is nothing to change.
Fit = Callable[[Graph], Fitted | None]


class NoRuntimeError(Exception):
    """The target's runtime cannot run the export here, for the reason given."""


@dataclass(frozen=True)
class Export:
    """One export in progress. `graph` is the `original`, fitted to the target."""

    graph: Graph
    original: Graph
    settings: TaskSettings | None
    path: Path
    generation: GenerationSettings | None = None  # if it is to generate
    usual_length: int | None = None  # to plan memory for, if not the length that `predict` keeps

    @property
    def outputs(self) -> dict[str, str]:
        """The outputs to write: the source's, and a pooled vector or score unless that needs an input of its own."""
        graph, pooled = self.graph, EMBEDDING in self.graph.extra_outputs and not self.graph.extra_inputs
        added = {"sentence_embedding": graph.extra_outputs[EMBEDDING]} if pooled else {}
        for name in () if graph.extra_inputs else (SCORES, TOKEN_VECTORS):
            if name in graph.extra_outputs:
                added[name] = graph.extra_outputs[name]
        return {**graph.outputs, **added}


class Target(Protocol):
    @property
    def runtime(self) -> str: ...

    def fits(self) -> Sequence[Fit]: ...

    def write(self, export: Export) -> list[str]:
        """Writes the files, and returns what the user should know about them."""

    def run(self, export: Export, inputs: Sequence[Arrays]) -> list[Arrays]:
        """Runs the written files in the target's own runtime, and names the results as the graph does."""


@runtime_checkable
class SteppingTarget(Target, Protocol):
    """One that can generate, since its runtime can be called with what it has just given."""

    def open(self, export: Export) -> Callable[[Arrays], Arrays]: ...


def cannot_hold(target: str, node: Node, reason: str, recipe: str | None = None) -> OctavoError:
    layer = f"the layer {node.origin.module!r}" if node.origin.module else str(node)
    advice = f" Compile the source with the recipe {recipe}." if recipe else ""
    return OctavoError(f"{target} cannot hold {layer}: {reason}.{advice}")


def claim_name(taken: set[str], wanted: str) -> str:
    """Adds `wanted` to `taken` and returns it, with a number after it if it was there already."""
    name, count = wanted, 1
    while name in taken:
        name, count = f"{wanted}_{count}", count + 1
    taken.add(name)
    return name


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
