"""The stages of compiling, in order."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from octavo.compiler.advice import advice_for
from octavo.compiler.agreement import check_agreement
from octavo.compiler.check import Check, Inputs, Reference, check_against_source
from octavo.compiler.passes import run_passes
from octavo.compiler.passes.dead_units import remove_dead_units
from octavo.compiler.remedies import MOST_TRIED_WEIGHTS, Remedied, remedy
from octavo.compiler.trials import Trials, preparing
from octavo.data.samples import Samples
from octavo.data.samples.decoder_inputs import decoder_inputs
from octavo.data.samples.user_data import texts_and_images
from octavo.errors import AccuracyWarning, OctavoError, blaming, first_line
from octavo.graph.coarse import coarse_at
from octavo.graph.ir import Array, Graph
from octavo.graph.stepping import failed_proof
from octavo.graph.uncasting import without_casts
from octavo.graph.verify import verify
from octavo.interop.imported import Imported, SourceOptions, is_simulation
from octavo.interop.sources import import_source
from octavo.model import Model, contents_of, with_sqnr
from octavo.quantization.assignment import has_match
from octavo.quantization.bases import BASES, KEEP_SOURCE
from octavo.quantization.quantize import Quantized, quantize
from octavo.quantization.recipe import Recipe, as_recipe, uses_gptq
from octavo.quantization.rule import Rule
from octavo.quantization.stages import Sample, run_in_stages
from octavo.runtime import Engine
from octavo.storage.contents import MAIN, Contents, Entry
from octavo.storage.generation_settings import DECODER
from octavo.support.noise import SignalAndNoise
from octavo.support.system import trim_heap
from octavo.tasks.loaded_entry import LoadedEntry, link_routes

STAGES = (
    "Capturing the model",
    "Checking it against its library",
    "Quantizing",
    "Trying its choices on the worst inputs",
    "Checking against the float model",
)
_MOST_TIMED_BYTES = 1 << 30

OnStage = Callable[[str, float], None]  # takes what is being done, and the share of that which is done


def _quietly(stage: str, share: float) -> None:
    pass


@dataclass(frozen=True)
class Compiled:
    model: Model
    check: Check
    float_bytes: int
    layer_noise: Mapping[str, float]
    source: Source
    spared: tuple[str, ...]  # the modules that trials gave more bits
    is_too_large_for_trials: bool
    others: Mapping[str, Compiled]  # the model's other entries, each by itself

    @property
    def least_sqnr(self) -> float:
        return min(one.check.sqnr for one in (self, *self.others.values()))

    @property
    def warning(self) -> str | None:
        others = [f"in the {name}, {one.warning}" for name, one in self.others.items() if one.warning]
        return " Also, ".join(filter(None, [self.check.warning, *others])) or None

    def speed_up(self) -> tuple[float, str] | None:
        """Over the source in float, and the runtime that ran that. None if its weights are too large to hold."""
        if self.source.in_float.is_lazy and self.float_bytes > _MOST_TIMED_BYTES:
            return None
        reference, runs_in = self.source.reference(self.model.threads)
        trim_heap()
        with self.source.imported.holding_weights():
            return self.check.speed_up(reference), runs_in

    def noisiest_layers(self, count: int = 5) -> list[tuple[str, float]]:
        """Module paths, each with the signal-to-noise of its own output in dB, worst first."""
        nodes = self.model.graph.producers
        worst = sorted(self.layer_noise.items(), key=lambda entry: -entry[1])[:count]
        return [(nodes[name].origin.module or name, SignalAndNoise(1, noise).decibels) for name, noise in worst]


@dataclass(frozen=True)
class Source:
    """An imported model, ready to quantize. `graph` is simplified, and has any casts that the source came with."""

    imported: Imported
    graph: Graph
    checked_against: str | None = None
    others: Mapping[str, Source] = field(default_factory=dict)  # the model's other entries, by name
    has_cache: bool = False  # whether it is the graph that a generating model decodes with

    @classmethod
    def of(cls, imported: Imported) -> Source:
        graph = imported.graph
        graph = graph if imported.recipe else remove_dead_units(run_passes(graph, imported.has_inner_casts))
        others = {name: cls.of(other) for name, other in imported.others.items()}
        graph, generation = _with_only_matrices_lazy(graph), imported.generation
        if not (generation and generation.encoder_output):
            return cls(imported, graph, others=others, has_cache=bool(generation) and not failed_proof(graph))
        if error := failed_proof(others[DECODER].graph):
            return cls(imported.without_decoder(error), graph)
        return cls(imported, graph, others={DECODER: replace(others[DECODER], has_cache=True)})

    def checked(self, samples: Samples, threads: int | None) -> Source:
        """The same source, once it has been seen to answer as its own library does."""
        others = {name: other.checked(other.samples(None), threads) for name, other in self.others.items()}
        entries = {
            name: LoadedEntry(
                Engine(source.in_float if source.imported.twin else source.graph, threads), source.imported.settings
            )
            for name, source in {MAIN: self, **others}.items()
        }
        link_routes(entries)
        verdict = check_agreement(self.imported.name, entries[MAIN], self.imported.judges, samples.for_checking)
        return replace(self, checked_against=verdict, others=others)

    def with_graph(self, graph: Graph) -> Source:
        """The same source, with a pruned form of its graph."""
        return replace(self, graph=remove_dead_units(graph))

    @cached_property
    def in_float(self) -> Graph:
        if not self.graph.has_casts:
            return self.graph
        if self.imported.twin is not None:
            return _with_only_matrices_lazy(remove_dead_units(run_passes(self.imported.twin)))
        return remove_dead_units(run_passes(without_casts(self.graph)))  # casts can hide patterns

    def samples(self, calibration: Any) -> Samples:
        return Samples(self.graph, self.imported.settings, self.imported.example, calibration)

    def quantized(
        self,
        recipe: Recipe,
        samples: Samples,
        threads: int | None,
        carefully: bool = False,
        on_progress: Callable[[float], None] = lambda share: None,
    ) -> Quantized:
        if self.is_finished_by(recipe):
            return Quantized(coarse_at(self.graph.loaded(), self.imported.coarse_places), {}, {})
        recipe = replace(recipe, rules=tuple(filter(self._takes, recipe.rules)))
        calibration = samples.for_calibration(at_length=carefully or uses_gptq(recipe))
        quantized = quantize(
            self.in_float, recipe, calibration, preparing(threads), carefully, on_progress, self.has_cache
        )
        verify(quantized.graph)
        return quantized

    def is_finished_by(self, recipe: Recipe) -> bool:
        """Whether the recipe asks for just the casts that the source has."""
        return recipe == Recipe(KEEP_SOURCE) or recipe.to_dict() == self.imported.recipe

    def _takes(self, rule: Rule) -> bool:
        """A rule for an encoder-decoder need match only one half. If it matches neither, the encoder says so."""
        if self.imported.generation is None:
            return not self.has_cache or has_match(self.in_float, rule)
        decoder = self.others.get(DECODER)
        return decoder is None or has_match(self.in_float, rule) or not has_match(decoder.in_float, rule)

    def model(
        self,
        graph: Graph,
        recipe: Recipe,
        threads: int | None,
        clipped: Mapping[str, float] | None = None,
        others: Mapping[str, Entry] | None = None,
    ) -> Model:
        """The model with this as its main graph. Its other entries are as they were imported, unless given."""
        others = others or {name: Entry(other.graph, other.imported.settings) for name, other in self.others.items()}
        entry = Entry(graph, self.imported.settings, clipped=clipped or {}, checked_against=self.checked_against)
        entries = {MAIN: entry, **others}
        return Model(Contents(self.imported.name, recipe.to_dict(), entries, self.imported.generation), threads)

    def reference(self, threads: int | None) -> tuple[Reference, str]:
        """A function that runs it in float, and the name of the runtime that does so."""
        if self.imported.reference is None or (self.graph.has_casts and not self.imported.twin):
            return Engine(self.in_float.loaded(), threads).plan().run, "Octavo"
        return self.imported.reference, "PyTorch"

    def results(self, inputs: Inputs, checked_on: str, threads: int | None) -> Iterable[Mapping[str, Array]]:
        """The outputs in float.

        PyTorch reads all of a lazy model's weights at each call. So if the graph has agreed with its library, PyTorch
        takes only the smallest and the largest input, and the graph the rest, a stage at a time.
        """
        run = blaming(f"the source model fails on {checked_on}", Exception)(self.reference(threads)[0])
        if not (self.in_float.is_lazy and self.checked_against):
            return map(run, inputs)
        ranked = sorted(inputs, key=lambda one: sum(array.size for array in one.values()))
        direct, graph = {id(ranked[0]), id(ranked[-1])}, self.in_float.extract(self.in_float.outputs)
        others = (Sample(checked_on, one) for one in inputs if id(one) not in direct)
        staged = run_in_stages(graph, others, preparing(threads))
        return (run(one) if id(one) in direct else next(staged) for one in inputs)

    def remedied(self, recipe: Recipe, samples: Samples, threads: int | None, on_stage: OnStage = _quietly) -> Remedied:
        """The recipe's graph, with the base's choices revised by trials if there are lifelike inputs for them."""
        integers, tried = BASES[recipe.base].integers, samples.for_trials()
        plainly = partial(self.quantized, recipe, samples, threads, on_progress=partial(on_stage, STAGES[2]))
        if integers is None or not tried or self.is_finished_by(recipe):
            return Remedied(plainly())
        if sum(x.size for x in self.in_float.constants.values()) > MOST_TRIED_WEIGHTS:
            return Remedied(plainly(), is_too_large=True)

        def quantized(carefully: bool) -> Quantized:
            if carefully:
                return self.quantized(recipe, samples, threads, carefully, partial(on_stage, STAGES[3]))
            first = plainly()
            on_stage(STAGES[3], 0)
            return first

        task = self.imported.settings.task if self.imported.settings else None
        trials = Trials(self.in_float, task, tried, threads)
        return remedy(self.in_float, quantized, integers, trials, samples.has_text_or_data)


def _with_only_matrices_lazy(graph: Graph) -> Graph:
    return graph.loaded(but_for={node.weight for node in graph.nodes if node.op in ("linear", "embedding")})


def compile_and_check(
    source: Any,
    example: Any = None,
    *,
    recipe: Any = None,
    calibration: Any = None,
    threads: int | None = None,
    on_stage: OnStage = _quietly,
    **source_options: Any,
) -> Compiled:
    chose_recipe, recipe = recipe is not None, as_recipe(recipe)
    if not is_simulation(source):
        check_calibration(recipe, calibration)
    with naming_failures(source):
        on_stage(STAGES[0], 0)
        options = SourceOptions(**source_options)
        opened = Source.of(import_source(source, example, options, lazily=True, with_decoder=True))
        on_stage(STAGES[1], 0)
        if not chose_recipe and (opened.graph.has_casts or opened.imported.recipe):
            recipe = Recipe.from_dict(opened.imported.recipe or {"base": KEEP_SOURCE})
        if not opened.is_finished_by(recipe):
            check_calibration(recipe, calibration)
        samples = _samples_by_entry(opened, calibration, recipe, threads)
        opened = opened.checked(samples[MAIN], threads)
        others = {
            name: quantize_and_check(other, recipe, samples[name], threads, on_stage)
            for name, other in opened.others.items()
        }
        return quantize_and_check(opened, recipe, samples[MAIN], threads, on_stage, others)


def check_calibration(recipe: Recipe, calibration: Any) -> None:
    if recipe.needs_calibration and calibration is None:
        raise OctavoError(
            f"the recipe {str(recipe)!r} has static scales, which need calibration data: a hundred or so inputs like "
            'your real ones. Give them with the calibration option, or use "int8", which needs none.'
        )


def compile_and_warn(source: Any, **options: Any) -> Model:
    """The model alone, with a warning if it is far from its source."""
    compiled = compile_and_check(source, **options)
    if compiled.warning:
        warnings.warn(compiled.warning, AccuracyWarning, stacklevel=3)
    return compiled.model


def _samples_by_entry(source: Source, calibration: Any, recipe: Recipe, threads: int | None) -> dict[str, Samples]:
    """Each route of text gets all the calibration data, and each of two towers the items that it takes."""
    sources, generation = {MAIN: source, **source.others}, source.imported.generation
    if generation and generation.encoder_output:
        own = source.samples(calibration)
        inputs = decoder_inputs(source.in_float, generation, own.for_calibration(uses_gptq(recipe)), preparing(threads))
        return {MAIN: own, DECODER: sources[DECODER].samples(inputs if own.has_text_or_data else None)}
    takes_images = {name: bool(one.imported.settings and one.imported.settings.image) for name, one in sources.items()}
    if calibration is None or len(set(takes_images.values())) == 1:
        is_read_once = isinstance(calibration, Iterator) and source.others
        calibration = list(calibration) if is_read_once else calibration
        return {name: one.samples(calibration) for name, one in sources.items()}
    texts, images = texts_and_images(calibration, "calibration")
    if not (texts and images if recipe.needs_calibration else texts or images):
        raise OctavoError(f"the calibration data has no {'images' if texts else 'text'}, which that tower needs")
    return {name: one.samples((images if takes_images[name] else texts) or None) for name, one in sources.items()}


@contextlib.contextmanager
def naming_failures(source: object) -> Iterator[None]:
    """Turns any other library's failure into an OctavoError that names the model, and has that failure as its cause."""
    try:
        yield
    except (OctavoError, Warning, BrokenPipeError):  # a warning is raised only if the caller asked for that
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # from a library in Rust
            raise
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__
        raise OctavoError(f"cannot compile {name}: {type(error).__name__}: {first_line(error)}") from error


def quantize_and_check(
    source: Source,
    recipe: Recipe,
    samples: Samples,
    threads: int | None,
    on_stage: OnStage = _quietly,
    others: Mapping[str, Compiled] | None = None,
) -> Compiled:
    on_stage(STAGES[2], 0)
    remedied = source.remedied(recipe, samples, threads, on_stage)
    on_stage(STAGES[4], 0)
    return checked_model(source, remedied, recipe, samples, threads, others)


def checked_model(
    source: Source,
    remedied: Remedied,
    recipe: Recipe,
    samples: Samples,
    threads: int | None,
    others: Mapping[str, Compiled] | None = None,
) -> Compiled:
    others = others or {}
    quantized, checked_on = remedied.quantized, samples.checked_on
    entries = {name: contents_of(other.model).main for name, other in others.items()}
    model = source.model(quantized.graph, recipe, threads, quantized.clipped, entries)
    run_source = partial(source.results, checked_on=checked_on, threads=threads)
    advice = advice_for(recipe, remedied, samples)
    checked = samples.for_checking(after_gptq=remedied.took_care or uses_gptq(recipe))
    check = check_against_source(model, source.in_float, run_source, checked, checked_on, advice)
    float_bytes = sum(array.nbytes for array in source.in_float.constants.values())
    spared = dict.fromkeys(node.origin.module or node.name for one in remedied.spared for node in one.nodes)
    model = with_sqnr(model, check.sqnr)
    return Compiled(model, check, float_bytes, quantized.noise, source, tuple(spared), remedied.is_too_large, others)
