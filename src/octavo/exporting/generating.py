"""Exports a decoding step, and checks it by generating with it in the target's runtime."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from octavo.data.samples import Samples
from octavo.errors import OctavoError
from octavo.exporting import Change, ExportReport, export, fit_graph, open_target, write_export
from octavo.generation.generator import Generator
from octavo.graph import sizes
from octavo.graph.ir import Array, Graph
from octavo.graph.stepping import LOGITS, derive_step
from octavo.interop.cached_graph import PAST, PRESENT, with_cache_as_values
from octavo.interop.target import Arrays, Export, NoRuntimeError, SteppingTarget
from octavo.runtime import Engine
from octavo.storage.contents import MAIN, Contents
from octavo.storage.generation_settings import DECODER
from octavo.support.noise import worst_decibels

_PROMPT_TOKENS, _NEW_TOKENS = 12, 20
_PLANNED_TOKENS = 1024  # for a target that plans its memory, unless it is told otherwise
_GREEDY = {"do_sample": False, "num_beams": 1, "eos_token_id": [], "max_new_tokens": _NEW_TOKENS}


def export_generating(
    contents: Contents,
    engines: Mapping[str, Engine],
    generator: Generator,
    path: Path,
    to: str,
    data: Any,
    options: Mapping[str, Any],
    on_stage: Callable[[str], None],
) -> ExportReport:
    """Exports a model's decoding step. An encoder-decoder's encoder is a second file."""
    target, settings = open_target(to, options), contents.main.settings
    if not isinstance(target, SteppingTarget):
        raise OctavoError(f"{target.runtime} cannot generate. Export to onnx or executorch.")
    samples = Samples(contents.main.graph, settings, None, data)
    answer = _Answer(engines, generator, samples)
    notes = [f"Each call takes the new tokens, and as {PAST}* the last call's {PRESENT}*, which start with no tokens."]
    if contents.has_decoder:
        beside = path.with_suffix(f".encoder{path.suffix}")
        first = export(contents, engines[MAIN], beside, to, data, options, on_stage, generator.settings)
        notes += [f"It also takes the {generator.settings.encoder_output} of the encoder:", *str(first).splitlines()]
        notes[2:] = [f"  {line}" for line in notes[2:]]

    on_stage("Fitting the graph")
    # The generator's own step will not do: it is of the graph that lowering has taken emulated casts off.
    original = with_cache_as_values(derive_step(answer.decoder.graph))
    graph, steps = fit_graph(original, target)
    on_stage("Writing")
    written = Export(graph, original, settings, path, generator.settings, min(_PLANNED_TOKENS, generator.longest))
    notes += write_export(target, written)
    on_stage("Measuring the changes")
    changes = [
        Change(name, fitted.change, answer.compare(Engine(fitted.graph, answer.decoder.threads).plan().run, graph)[0])
        for name, fitted in steps
    ]
    on_stage(f"Running it in {target.runtime}")
    report = ExportReport(str(path), target.runtime, changes, notes, f"{len(answer.tokens)} new tokens", None, None)
    try:
        sqnr, same = answer.compare(target.open(written), graph)
    except NoRuntimeError as reason:
        return replace(report, not_run=str(reason))
    agreement = f"Along Octavo's greedy answer, it chose the same token {same} times of {len(answer.tokens)}."
    return replace(report, notes=[*notes, agreement], sqnr=sqnr)


class _Answer:
    """Octavo's greedy tokens for one sample, and the logits that its whole pass gives for them."""

    def __init__(self, engines: Mapping[str, Engine], generator: Generator, samples: Samples) -> None:
        ids = next(iter(samples.for_checking()[0].values()))[0, :_PROMPT_TOKENS].tolist()
        step, output = generator.plan.step, generator.settings.encoder_output
        self.decoder, self._ids = engines[DECODER if output else MAIN], step.ids
        self.tokens = generator.generate([ids], _GREEDY)[0]["token_ids"]
        self._prompt = generator.search(ids, generator.options(_GREEDY)).request.prompt
        self._source = {step.source: engines[MAIN].plan().run(([ids],))[output]} if step.source and output else {}
        whole = self.decoder.plan().run({step.ids: [self._prompt + self.tokens[:-1]], **self._source})
        self._logits: Array = next(iter(whole.values()))[0, len(self._prompt) - 1 :]

    def compare(self, run: Callable[[Arrays], Arrays], graph: Graph) -> tuple[float, int]:
        """The signal-to-noise of another way to run the steps, with its own cache, and how many tokens it agrees on."""
        empty = dict.fromkeys(graph.limits, 0)
        past = {
            name: np.zeros([sizes.evaluate(size, empty) for size in spec.type.shape], np.float32)
            for name, spec in graph.inputs.items()
            if name.startswith(PAST)
        }
        rows = []
        for new in (self._prompt, *([token] for token in self.tokens[:-1])):
            found = run({self._ids: np.array([new], np.int64), **self._source, **past})
            past = {name: found[PRESENT + name.removeprefix(PAST)] for name in past}
            rows.append(found[LOGITS][0])
        logits = np.array(rows)
        return worst_decibels([(LOGITS, self._logits, logits)]), int((logits.argmax(1) == self._logits.argmax(1)).sum())
