"""Exports to ExecuTorch, with linear layers and convolutions delegated to XNNPACK."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from octavo.errors import first_line, positive_integer
from octavo.interop import shared_fits
from octavo.interop.executorch import fitting
from octavo.interop.executorch.limits import size_limits
from octavo.interop.executorch.lowering import lower
from octavo.interop.huggingface.side_files import write_beside
from octavo.interop.target import Arrays, Export, Fit, NoRuntimeError, counted
from octavo.support import system
from octavo.support.atomic import check_writable, replacing
from octavo.support.quiet import quiet


@dataclass
class ExecuTorch:
    """The ExecuTorch target. Its memory is planned for the largest input, so every size has a limit."""

    max_batch: int | None = None
    max_length: int | None = None
    _planned_bytes: int = field(default=0, init=False)  # of the program that was written
    runtime = "ExecuTorch"

    def __post_init__(self) -> None:
        for name, limit in {"max_batch": self.max_batch, "max_length": self.max_length}.items():
            if limit is not None:
                positive_integer(name, limit)

    def _limits(self, export: Export) -> dict[str, int]:
        return size_limits(
            export.graph.extract(export.outputs),
            export.settings,
            self.max_batch,
            self.max_length or export.usual_length,
        )

    def fits(self) -> Sequence[Fit]:
        return (
            shared_fits.drop_attention_casts,
            shared_fits.drop_dynamic_image_casts,
            fitting.scale_by_token,
            fitting.refuse_other_casts,
            fitting.decode_lone_weights,
            fitting.round_group_scales,
            fitting.add_output_casts,
            shared_fits.spell_out_smoothing,
            shared_fits.spell_out_table_rotation,
        )

    def write(self, export: Export) -> list[str]:
        check_writable(export.path)
        limits = self._limits(export)
        lowered = lower(export.graph.extract(export.outputs), limits)
        self._planned_bytes = lowered.planned_bytes
        handles = export.path.with_name(f"{export.path.name}.handles.json")
        with replacing(export.path) as program, replacing(handles) as listing:
            program.write_bytes(lowered.program)
            listing.write_text(json.dumps(lowered.modules, indent=0), "utf-8")
        notes = []
        for noun, (delegated, left) in lowered.layers.items():
            if delegated or left:
                others = f", and not: {', '.join(left)}" if left else ""
                notes.append(f"XNNPACK has {delegated} of its {counted(delegated + len(left), noun)}{others}.")
        notes.append(f"ExecuTorch's portable kernels run: {', '.join(lowered.portable) or 'nothing'}.")
        if limits:
            notes.append(
                f"It takes {', '.join(f'{name} up to {most}' for name, most in limits.items())}, for which it plans "
                f"{lowered.planned_bytes / 1e6:,.1f} MB of memory. --max-batch and --max-length (max_batch and "
                "max_length) change that."
            )
        notes.append(f"{handles.name} gives each debug handle's module.")
        return [*notes, *write_beside(export.path.parent, export.graph, export.settings, export.generation)]

    def run(self, export: Export, inputs: Sequence[Arrays]) -> list[Arrays]:
        return list(map(self.open(export), inputs))

    def open(self, export: Export) -> Callable[[Arrays], Arrays]:
        if self._planned_bytes > system.memory_bytes() // 2:
            raise NoRuntimeError("the memory that it plans is more than half of this machine's")
        with quiet():
            from executorch.runtime import Runtime

            program = Runtime.get().load_program(export.path)
            try:
                method = program.load_method("forward")
            except RuntimeError as error:
                raise NoRuntimeError(
                    f"it cannot load the program, and may lack a kernel ({first_line(error)})"
                ) from error
        limits = self._limits(export)

        def run(sample: Arrays, _alive: object = program) -> Arrays:
            for name, array in sample.items():
                for size, length in zip(export.graph.types[name].shape, array.shape, strict=True):
                    if length > (most := limits.get(str(size), length)):
                        raise NoRuntimeError(f"the inputs to measure on have {size} = {length}, and it takes {most}")
            # NumPy's strides for an empty array would make ExecuTorch abort.
            tensors = [torch.tensor(array.ravel()).reshape(array.shape) for array in sample.values()]
            try:
                outputs = method.execute(tensors)
            except RuntimeError as error:
                raise NoRuntimeError(f"it fails there ({first_line(error)})") from error
            return {name: output.numpy().copy() for name, output in zip(export.outputs, outputs, strict=False)}

        return run
