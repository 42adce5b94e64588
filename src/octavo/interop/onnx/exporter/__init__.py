"""Exports to ONNX, in the forms that ONNX Runtime turns into integer kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from octavo.errors import first_line
from octavo.interop import shared_fits
from octavo.interop.huggingface.side_files import write_beside
from octavo.interop.onnx.exporter import fitting
from octavo.interop.onnx.exporter.running import kernel_notes, open_session
from octavo.interop.onnx.exporter.saving import save
from octavo.interop.onnx.exporter.writer import translate
from octavo.interop.target import Arrays, Export, Fit, NoRuntimeError
from octavo.runtime.cpu import usable_isas

_FORMS = {
    False: "Its 8-bit weights are unsigned, which is right on every CPU. With VNNI, signed ones are faster.",
    True: (
        "Its 8-bit weights are signed, which is fast. On an x86 CPU without VNNI, ONNX Runtime saturates and "
        "gives WRONG answers. For such CPUs, export with --unsigned-weights (signed_weights=False)."
    ),
}


@dataclass(frozen=True)
class Onnx:
    """The ONNX target. By default, its 8-bit weights take the faster form that is right on this CPU."""

    signed_weights: bool | None = None
    runtime = "ONNX Runtime"

    def fits(self) -> Sequence[Fit]:
        return (
            shared_fits.drop_dynamic_image_casts,
            fitting.refuse_other_formats,
            shared_fits.drop_attention_casts,
            fitting.leave_rounding_to_4_bit_kernel,
            fitting.add_output_casts,
            fitting.drop_implied_bounds,
            shared_fits.spell_out_smoothing,
            shared_fits.spell_out_table_rotation,
        )

    def write(self, export: Export) -> list[str]:
        adds_exactly = bool(set(usable_isas()) - {"avx2", "portable"})
        signed = adds_exactly if self.signed_weights is None else bool(self.signed_weights)
        document = translate(export, signed)
        data_file = save(document.model(), export.path)
        notes = [_FORMS[signed]] if document.has_integer_products else []
        notes += [f"Its weights are in {data_file}, which must stay beside it."] if data_file else kernel_notes(export)
        return [*notes, *write_beside(export.path.parent, export.graph, export.settings, export.generation)]

    def run(self, export: Export, inputs: Sequence[Arrays]) -> list[Arrays]:
        return list(map(self.open(export), inputs))

    def open(self, export: Export) -> Callable[[Arrays], Arrays]:
        session = open_session(export.path)
        names = [output.name for output in session.get_outputs()]

        def run(sample: Arrays) -> Arrays:
            try:
                return dict(zip(export.outputs, session.run(names, dict(sample)), strict=True))
            except Exception as error:
                raise NoRuntimeError(f"it fails there ({first_line(error)})") from error

        return run
