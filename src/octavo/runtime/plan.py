"""A lowered graph, ready to call with any shape and from any thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from octavo import _core
from octavo.errors import OctavoError
from octavo.graph import sizes
from octavo.graph.ir import Array
from octavo.runtime.lowering import Lowered
from octavo.runtime.machine import Machine
from octavo.runtime.signature import Signature
from octavo.runtime.workload import Workload

# A larger batch runs in groups, so that activations stay in cache and memory stays flat.
_TOKENS_PER_THREAD = 256
_LEAST_GROUP_TOKENS = 512
# The values of an image that count as one token. Each thread then gets one usual image at a time: more gain nothing
# by sharing a read of the weights, and crowd the last cache.
_VALUES_A_TOKEN = 600


class Plan:
    def __init__(self, lowered: Lowered, threads: int, machine: Machine, check_weights: Callable[[], None]) -> None:
        graph = lowered.graph
        self.lowered = lowered
        self._check_weights = check_weights
        self.signature = Signature(graph)
        self._threads, self._machine, self._workload = threads, machine, Workload(lowered)
        first_input = list(graph.inputs)[:1]
        self._has_images = any(graph.nodes_of("conv")) and any(
            graph.types[name].dtype != "int64" for name in first_input
        )
        self._output_names = list(graph.outputs)
        self._output_dtypes = [np.dtype(graph.types[value].dtype) for value in graph.outputs.values()]
        self._batched = [spec.type.shape[:1] == (lowered.batch,) for spec in graph.inputs.values()]
        self._batch_index = list(graph.limits).index(sizes.symbol_name(lowered.batch) or "") if lowered.batch else None
        masks = [index for index, spec in enumerate(graph.inputs.values()) if spec.is_mask and self._batched[index]]
        self._mask_index = masks[0] if masks and lowered.packing.skips_padding else None

    def run(
        self, inputs: Any, threads: int | None = None, seconds: Array | None = None, saved: Array | None = None
    ) -> dict[str, Array]:
        """The outputs by name, for inputs by name or in order.

        If they are given, each step adds its time to `seconds`, and to the int64 `saved` the multiply-adds that its
        kernel found a way not to do.
        """
        try:
            arrays, shapes = self.signature.bind(inputs)
        except MemoryError:
            raise OctavoError("out of memory while converting the inputs. Send smaller ones.") from None
        threads = threads or self._threads
        spare = self._machine.memory - shapes.bytes
        self._check_weights()
        try:
            if spare < 0:
                raise MemoryError
            outputs = list(map(np.empty, shapes.outputs, self._output_dtypes))
            groups = self._groups(arrays, shapes.symbols, threads)
            if groups is None:
                self._call(shapes.symbols, arrays, outputs, threads, spare, seconds, saved)
            for rows in groups or ():
                symbols = [
                    rows.stop - rows.start if i == self._batch_index else n for i, n in enumerate(shapes.symbols)
                ]
                parts = [
                    array[rows] if batched else array for array, batched in zip(arrays, self._batched, strict=True)
                ]
                self._call(symbols, parts, [output[rows] for output in outputs], threads, spare, seconds, saved)
        except _core.RunError as error:
            self.signature.explain_values(arrays)
            raise OctavoError(f"the model cannot take these inputs: {error}") from None
        except MemoryError:
            given = ", ".join(str(list(shape)) for shape in shapes.inputs)
            raise OctavoError(f"out of memory for inputs of shape {given}. Send smaller ones.") from None
        self._check_weights()
        return dict(zip(self._output_names, outputs, strict=True))

    def _call(
        self,
        symbols: list[int],
        inputs: list[Array],
        outputs: list[Array],
        threads: int,
        memory: int,
        seconds: Array | None,
        saved: Array | None,
    ) -> None:
        machine, work = self._machine, self._workload.at(symbols)
        team = machine.team_size(work, self._workload.steps, threads)
        self.lowered.program.run(symbols, inputs, outputs, team, machine.cpus, work, memory, seconds, saved)

    def _groups(self, arrays: list[Array], symbols: list[int], threads: int) -> Iterator[slice] | None:
        """Runs of rows with about equal numbers of tokens, or None if one call should take them all."""
        if self._batch_index is None or symbols[self._batch_index] <= 1:
            return None
        rows, first = symbols[self._batch_index], arrays[self._batched.index(True)]
        length = first.shape[1] if first.ndim > 2 or (first.ndim == 2 and first.dtype.kind != "f") else 1
        if self._has_images:
            length = max(1, first[0].size // _VALUES_A_TOKEN)
        budget = max(_LEAST_GROUP_TOKENS, _TOKENS_PER_THREAD * threads)
        if rows * length <= budget:
            return None
        if self._mask_index is None:
            tokens = np.full(rows, length)
        else:
            tokens = np.count_nonzero(arrays[self._mask_index].reshape(rows, -1), axis=1)
        ends = np.cumsum(np.maximum(tokens, 1))
        count = -(-int(ends[-1]) // budget)
        cuts = np.unique([0, *np.searchsorted(ends, ends[-1] * np.arange(1, count) / count, "right"), rows]).tolist()
        return map(slice, cuts, cuts[1:])
