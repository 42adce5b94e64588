"""Runs a compiled model against its source, so that no recipe fails silently."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from octavo.compiler.fidelity import Fidelity, measure_fidelity
from octavo.data.samples.comparison import Comparison
from octavo.graph.ir import Array, Graph
from octavo.model import Model, entry_of
from octavo.support.timing import speed_up

Reference = Callable[[Mapping[str, Array]], Mapping[str, Array]]
Inputs = Sequence[Mapping[str, Array]]

POOR_SQNR = 20.0  # dB; a cosine of 0.995
_POOR_ITEM_SQNR, _POOR_COSINE, _POOR_KL = 10.0, 0.95, 0.2
_LEAST_FLOAT_SQNR = 60.0
_LIKELY_SPEED_UP = 20  # an idle Zen 5 gives DistilBERT about 13


@dataclass(frozen=True)
class Check:
    """A compiled model's comparison with its source."""

    model: Model
    inputs: Inputs
    checked_on: str
    fidelity: Fidelity
    advice: str

    @property
    def sqnr(self) -> float:
        return self.fidelity.sqnr

    @property
    def warning(self) -> str | None:
        found = self.fidelity
        whole = f"signal-to-noise against the float model is only {found.sqnr:.1f} dB on {self.checked_on}"
        if self.model.recipe.changes_nothing and not self.model.graph.has_casts:
            fault = "The captured graph does not compute what the source does."
            return None if found.sqnr >= _LEAST_FLOAT_SQNR else f"{whole}. {fault}"
        is_poor = found.worst_cosine is not None and found.worst_cosine < _POOR_COSINE
        if found.sqnr < POOR_SQNR:
            complaint = whole
        elif found.worst_item_sqnr < _POOR_ITEM_SQNR:
            complaint = f"signal-to-noise is only {found.worst_item_sqnr:.1f} dB on the worst item of {self.checked_on}"
        elif is_poor or (found.kl or 0) > _POOR_KL:
            complaint = f"the model is far from float on {self.checked_on}"
        else:
            return None
        terms = f" ({found.in_task_terms})" if found.in_task_terms else ""
        return f"{complaint}{terms}, so answers may change. {self.advice}"

    def speed_up(self, reference: Reference) -> float:
        """The speed-up over the source in float, on the same inputs, and as many threads unless one is faster."""
        timed = self.inputs[:: max(1, len(self.inputs) // 4)]

        def measured(threads: int) -> float:
            with contextlib.ExitStack() as restoring:
                if torch := sys.modules.get("torch"):
                    restoring.callback(torch.set_num_threads, torch.get_num_threads())
                    torch.set_num_threads(threads)
                return speed_up(reference, self.model.run, timed, rounds=2, turn_seconds=0.1)

        found = measured(self.model.threads)
        # On a busy machine PyTorch's threads spin for one another, and one thread can be a hundred times as fast.
        return min(found, measured(1)) if found > _LIKELY_SPEED_UP and self.model.threads > 1 else found


def check_against_source(
    model: Model,
    exact: Graph,
    run_source: Callable[[Inputs], Iterable[Mapping[str, Array]]],
    samples: Iterable[Any],
    checked_on: str,
    advice: str,
) -> Check:
    comparison = Comparison(entry_of(model).engine, model.task, samples)
    fidelity = measure_fidelity(
        exact, model.graph, entry_of(model).settings, comparison.beside(run_source(comparison.inputs))
    )
    return Check(model, comparison.inputs, checked_on, fidelity, advice)
