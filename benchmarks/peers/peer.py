"""What the race needs to know about a peer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from benchmarks.peers.source import Batch, Source
from octavo.graph.ir import Array

Runner = Callable[[Batch], list[Array]]

USUAL = ""  # the name of a peer's only setting


@dataclass(frozen=True)
class Peer:
    name: str
    runtime: str
    load: Callable[[Source], Mapping[str, Runner]]  # by setting; the race takes the fastest at each shape
    build: Callable[[Source], None] = lambda _: None  # makes what the source's folder lacks
    lacks: Callable[[Source], str | None] = lambda _: None  # why it cannot run a model
    exists_here: Callable[[], bool] = lambda: True


def needs_linear_layers(source: Source) -> str | None:
    return None if source.reference.has_attention else "dynamic quantization is for linear layers"
