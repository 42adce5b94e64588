"""The parts of a report. docs/reference/compression.md describes each field."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from octavo.quantization.recipe import Recipe

EXACT, CLOSE = 90.0, 30.0  # dB; float32's own rounding is below the first


@dataclass(frozen=True)
class LayerRecord:
    module: str
    op: str
    name: str
    includes: list[str]
    matched_by: str
    formats: str
    sqnr: float
    l2: float
    cosine: float
    max_error: float
    own_sqnr: float
    own_l2: float
    own_cosine: float
    own_max_error: float
    weight_sqnr: float | None
    output_sqnr: float
    share: float
    clipped: float | None
    outlier_channels: list[int]
    output_outlier_channels: list[int]
    ms: float
    cause: str
    candidates: dict[str, float]
    metrics: dict[str, float]
    histogram: dict[str, Any] = field(repr=False)
    channels: dict[str, Any] = field(repr=False)
    weight_part: float = 0.0

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release's pickles say only whether the weight makes most of the error."""
        vars(self).update({"weight_part": float(state["cause"].startswith("Its weights")), **state})

    @property
    def title(self) -> str:
        return self.module or self.name


@dataclass(frozen=True)
class Unmatched:
    side: str
    module: str
    op: str
    reason: str


@dataclass(frozen=True)
class Example:
    where: str
    text: str
    sqnr: float
    reference: str | None = None
    model: str | None = None


@dataclass(frozen=True)
class Kind:
    """The layers whose paths differ only in their numbers. Their shares are of the whole error."""

    name: str
    layers: int
    share: float
    weights: float
    activations: float


@dataclass(frozen=True)
class Advice:
    """A recipe, with its forecast signal-to-noise in dB, size in bytes, and time for one input."""

    text: str
    recipe: Recipe
    sqnr: float
    size: int
    ms: float
