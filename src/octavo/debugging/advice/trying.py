"""Measures a model on a sample of the comparison's data."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from typing import NamedTuple

from octavo.data.samples.comparison import outputs_read
from octavo.debugging.probe import output_rows
from octavo.debugging.statistics import Agreement
from octavo.debugging.subjects.graph_subject import GraphSubject
from octavo.debugging.subjects.subject import Arrays, inputs_for
from octavo.graph.ir import Array
from octavo.model import Model, contents_of
from octavo.storage import model_file
from octavo.support.noise import worst_decibels
from octavo.support.timing import time_in_turns

_KEPT_INPUTS, _TIMED_INPUTS = 64, 4
_FEWEST_TRIED, _MOST_TRIED_ROWS, _MOST_TRIED_BYTES = 4, 2048, 1 << 28
_FLOATS_A_ROW = 1024  # of an image or features, which are about the work of one token


class Kept:
    """A uniform sample of the inputs that stream past, in no order."""

    def __init__(self) -> None:
        self.inputs: list[Arrays] = []
        self._count, self._chance = 0, random.Random(0)

    def add(self, inputs: Arrays) -> None:
        self._count += 1
        if (place := self._chance.randrange(self._count)) < _KEPT_INPUTS:
            self.inputs.insert(place, {name: array.copy() for name, array in inputs.items()})
            if len(self.inputs) > _KEPT_INPUTS:
                del self.inputs[self._chance.choice([other for other in range(len(self.inputs)) if other != place])]

    def named_for(self, model: Model) -> list[Arrays]:
        required = [name for name in model.inputs if model.graph.inputs[name].default is None]
        return [inputs_for(model.inputs, required, one, "the model") for one in self.inputs]


class Figures(NamedTuple):
    sqnr: float
    size: int
    ms: float


class Trial:
    """Holds the reference's outputs for as many of the inputs as a steady figure needs."""

    def __init__(self, reference: GraphSubject, inputs: list[Arrays], task: str | None) -> None:
        self._reference, self._names = reference, outputs_read(reference.outputs, task)
        self._expected: list[tuple[Arrays, Arrays]] = []
        values, rows, size = [reference.outputs[name] for name in self._names], 0, 0
        for one in inputs:
            if size > _MOST_TRIED_BYTES or (rows >= _MOST_TRIED_ROWS and len(self._expected) >= _FEWEST_TRIED):
                break
            self._expected.append((one, seen := reference.observe(one, values)))
            tokens = [array.size for array in one.values() if array.dtype.kind != "f"]
            rows += max(tokens, default=sum(array.size for array in one.values()) // _FLOATS_A_ROW + 1)
            size += sum(array.nbytes for array in seen.values())

    def figures(self, model: Model) -> Figures:
        subject, timed = GraphSubject(model), [one for one, _ in self._expected[:_TIMED_INPUTS]]
        outputs = (
            subject.outputs
            if self._names[0] in subject.outputs
            else dict(zip(self._reference.outputs, subject.outputs.values(), strict=False))
        )
        wanted = {name: outputs[name] for name in self._names if name in outputs}
        run = functools.partial(subject.run, wanted=list(wanted.values()), given={})

        def results() -> Iterator[tuple[str, Array, Array]]:
            for one, seen in self._expected:
                found = run(one)
                for name, value in wanted.items():
                    yield name, *output_rows(self._reference, self._reference.outputs[name], seen, found[value])

        sqnr = worst_decibels(results(), Agreement)
        seconds = time_in_turns({"": lambda: list(map(run, timed))}, rounds=1, turn_seconds=0.005, least_calls=2)[""]
        return Figures(sqnr, len(model_file.to_bytes(contents_of(model))), 1000 * seconds / len(timed))
