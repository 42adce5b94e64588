"""What a model holds, in memory: named entries, and the facts that they share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from octavo.graph.ir import Graph
from octavo.storage.generation_settings import DECODER, GenerationSettings
from octavo.storage.task_settings import TaskSettings

MAIN = "main"


@dataclass(frozen=True)
class Entry:
    """One way into a model, such as a tower of CLIP: a graph, the settings of its task, and what compiling measured."""

    graph: Graph
    settings: TaskSettings | None = None
    sqnr: float | None = None  # against the source, in dB
    # For each node with a static cast, the largest share of calibration values that one of its casts clips.
    clipped: Mapping[str, float] = field(default_factory=dict)
    checked_against: str | None = None  # the library that the model in float agreed with, end to end


@dataclass(frozen=True)
class Contents:
    """All that a .octavo file holds. `run` and `predict` use the entry named MAIN, which every model has."""

    source: str
    recipe: Mapping[str, object]
    entries: Mapping[str, Entry]
    generation: GenerationSettings | None = None

    @property
    def has_decoder(self) -> bool:
        """Whether it is an encoder-decoder, whose decoder serves `generate` alone."""
        return bool(self.generation and self.generation.encoder_output)

    @property
    def routed(self) -> dict[str, Entry]:
        """The entries that `predict` can reach."""
        return {name: entry for name, entry in self.entries.items() if not (self.has_decoder and name == DECODER)}

    @property
    def main(self) -> Entry:
        return self.entries[MAIN]

    def with_main(self, entry: Entry) -> Contents:
        return replace(self, entries={**self.entries, MAIN: entry})
