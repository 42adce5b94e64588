"""Exports a BERT-family encoder to Intel's Neural Engine, in the dialect that its releases from 1.1.1 on read."""

from __future__ import annotations

from collections.abc import Sequence

from octavo.interop.huggingface.side_files import write_beside
from octavo.interop.neural_engine.exporter import fitting, running
from octavo.interop.neural_engine.exporter.layers import is_sparse, joined_outputs
from octavo.interop.neural_engine.exporter.writer import translate
from octavo.interop.target import Arrays, Export, Fit, counted


class NeuralEngine:
    runtime = "Neural Engine"

    def fits(self) -> Sequence[Fit]:
        return fitting.FITS

    def write(self, export: Export) -> list[str]:
        graph = export.graph
        document = translate(graph)
        document.save(export.path)
        layers = list(graph.nodes_of("linear"))
        sparse = sum(is_sparse(graph, layer) for layer in layers)
        notes = [f"It takes {', '.join(document.inputs)} as int32, in that order, padded on the right only."]
        if joined_outputs(graph):
            notes.append("Its one output is [batch, tokens, 2]: the start and the end logits.")
        if sparse:
            notes.append(
                f"{sparse} of its {counted(len(layers), 'linear layer')} are in the sparse form, so the engine needs "
                f"AVX-512 VNNI, and a length that is a multiple of {running.SPARSE_LENGTH}."
            )
        return [*notes, *write_beside(export.path, graph, export.settings)]

    def run(self, export: Export, inputs: Sequence[Arrays]) -> list[Arrays]:
        return running.run_export(export, inputs)
