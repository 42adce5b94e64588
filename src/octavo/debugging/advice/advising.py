"""Tries the changes, and ranks them by the decibels that they gain for the size and time that they cost.

Compiling each recipe could take minutes. So a change to some layers is tried by grafting them into the model, from the
float graph or from the one int8 model that is really compiled.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from octavo.compiler.pipeline import Source
from octavo.debugging.advice.changes import changes_for
from octavo.debugging.advice.trying import Figures, Kept, Trial
from octavo.debugging.matching import Pair
from octavo.debugging.records import CLOSE, EXACT, Advice
from octavo.debugging.report import Report
from octavo.debugging.subjects.graph_subject import GraphSubject
from octavo.debugging.subjects.opening import Sides
from octavo.graph.grafting import Graft, grafted
from octavo.graph.ir import Graph, Node
from octavo.model import Model, contents_of
from octavo.quantization.bases import KEEP_SOURCE
from octavo.quantization.recipe import Recipe, uses_gptq
from octavo.quantization.rule import Rule

_MOST, _FEWEST = 3, 2
_LEAST_GAIN = 0.5  # dB
_AMPLE = 45.0  # dB, beyond which a gain is worth nothing more
_TROUBLE = 0.25  # the cost of making any change, beside its shares of the size and the time
_TIMING_NOISE = 0.15
_FOR_WHOLE = 0.8  # the worth of giving up the user's recipe, beside that of mending it
_LARGE_GAIN, _FEW_WEIGHTS = 3.0, 5_000_000
_INT8, _FLOAT = Recipe("int8"), Recipe("float")


class _Tried(NamedTuple):
    text: str
    recipe: Recipe
    figures: Figures
    is_grafted: bool = False


def with_advice(report: Report, sides: Sides, pairs: Sequence[Pair], kept: Kept) -> Report:
    """The report with the changes that are most worth making.

    It gets none if the models agree, or if the reference is not a float model that Octavo can compile.
    """
    source = sides.source() if report.sqnr < EXACT else None
    if source is None or source.graph.has_casts:
        return report
    return _Advisor(report, sides, source, kept).advised(pairs)


class _Advisor:
    def __init__(self, report: Report, sides: Sides, source: Source, kept: Kept) -> None:
        self._report, self._sides = report, sides
        self._model = sides.model.model if isinstance(sides.model, GraphSubject) else None
        self._threads = self._model.threads if self._model else None
        self._recipe = self._model.recipe if self._model else Recipe(KEEP_SOURCE)
        plain = source.model(source.graph, _FLOAT, self._threads)
        inputs = kept.named_for(plain)
        self._source = replace(source, imported=replace(source.imported, example=dict(inputs[0])))
        self._calibration = inputs if self._was_calibrated(plain) else None
        reference = sides.reference if isinstance(sides.reference, GraphSubject) else GraphSubject(plain)
        self._trial = Trial(reference, inputs, plain.task)
        self._now = self._trial.figures(self._model) if self._model else None
        self._sqnr = self._now.sqnr if self._now else report.sqnr

    def _was_calibrated(self, plain: Model) -> bool:
        """Whether following the advice will take calibration data, as making the model did. Text needs none."""
        nodes = self._model.graph.nodes if self._model and self._recipe.base != KEEP_SOURCE else ()
        shows_data = any(cast.offset or cast.format.is_static for node in nodes for cast in node.casts.values())
        return self._recipe.needs_calibration or (
            plain.tokenizer is None and (shows_data or any(rule.rounding == "gptq" for rule in self._recipe.rules))
        )

    def _compiled(self, recipe: Recipe) -> Graph:
        return self._source.remedied(recipe, self._source.samples(self._calibration), self._threads).quantized.graph

    @functools.cached_property
    def _in_int8(self) -> Graph:
        return self._compiled(_INT8)

    def _whole(self, text: str, recipe: Recipe, graph: Graph) -> _Tried:
        return _Tried(text, recipe, self._trial.figures(self._source.model(graph, recipe, self._threads)))

    def _with_rules(self, *rules: Rule) -> Recipe:
        return Recipe(self._recipe.base, [*self._recipe.rules, *rules], ranges=self._recipe.ranges)

    def _mended(self, pairs: Sequence[Pair]) -> Iterator[_Tried]:
        """Tries the changes to some layers, each by grafting.

        A foreign model's casts are no recipe's, so no rule can change some and keep the rest.
        """
        ours, theirs = self._sides.reference, self._sides.model
        if (
            not (isinstance(ours, GraphSubject) and isinstance(theirs, GraphSubject))
            or self._recipe.base == KEEP_SOURCE
        ):
            return
        partners: dict[str, Node] = {}  # the reference's node for each of the model's
        nodes_of: dict[str, Node] = {}
        for pair in pairs:
            plain, node = ours.spans[pair.reference[0].name].nodes[0], theirs.spans[pair.model[0].name].nodes[0]
            if plain.op == node.op:
                partners[node.name], nodes_of[pair.reference[0].name] = plain, node
        graph, contents, seen = theirs.model.graph, contents_of(theirs.model), set()
        has_masks = any(rule.mask for rule in self._recipe.rules)
        for change in changes_for(graph, self._report.layers, nodes_of, has_masks):
            if (key := (change.nodes, change.to_int8)) in seen:
                continue
            seen.add(key)
            donor = self._in_int8 if change.to_int8 else self._source.graph
            grafts = {
                name: Graft(donor, donor.producers[partners[name].name]) for name in change.nodes & partners.keys()
            }
            model = Model(contents.with_main(replace(contents.main, graph=grafted(graph, grafts))), self._threads)
            yield _Tried(change.text, self._with_rules(*change.rules), self._trial.figures(model), True)

    def _recompiled(self) -> Iterator[_Tried]:
        recipe, is_close = self._recipe, self._report.sqnr >= CLOSE
        if recipe.base == KEEP_SOURCE:
            yield self._whole('Compile the reference with "int8", in place of this model.', _INT8, self._in_int8)
        elif recipe != _INT8:
            and_rules = " and its rules" if recipe.rules else ""
            text = (
                "Drop the recipe's rules."
                if recipe.base == _INT8.base
                else f'Use plain "int8", in place of "{recipe.base}"{and_rules}.'
            )
            yield self._whole(text, _INT8, self._in_int8)
        elif not is_close:
            again = self._whole(
                "Compile it again: its recipe gives a better model than this one.", _INT8, self._in_int8
            )
            if again.figures.sqnr > self._sqnr + _LARGE_GAIN:
                yield again
        has_data = self._source.samples(self._calibration).has_text_or_data
        has_weights = (
            any("weight" in node.casts for node in self._model.graph.nodes_of("linear")) if self._model else False
        )
        if (
            has_data
            and has_weights
            and self._report.is_spread
            and not (is_close or uses_gptq(recipe) or recipe.base == KEEP_SOURCE)
        ):
            careful = self._with_rules(Rule(family="linear", rounding="gptq"))
            yield self._whole(
                "Round the weights by GPTQ, which costs only compiling time.", careful, self._compiled(careful)
            )

    def _worth(self, tried: _Tried) -> float:
        found, now = tried.figures, self._now or tried.figures
        cost = max(0.0, found.size / now.size - 1) + max(0.0, found.ms / now.ms - 1 - _TIMING_NOISE)
        gain = min(found.sqnr, max(_AMPLE, self._sqnr + 10)) - self._sqnr
        return gain / (_TROUBLE + cost) * (1 if tried.is_grafted else _FOR_WHOLE)

    def _confirmed(self, tried: _Tried) -> _Tried:
        """Compiling takes more care over a poor model, so after a large gain, its other layers may change too."""
        is_quick = (
            not uses_gptq(tried.recipe) or sum(x.size for x in self._source.graph.constants.values()) < _FEW_WEIGHTS
        )
        if not (tried.is_grafted and is_quick and tried.figures.sqnr > self._sqnr + _LARGE_GAIN):
            return tried
        return self._whole(tried.text, tried.recipe, self._compiled(tried.recipe))._replace(is_grafted=True)

    def advised(self, pairs: Sequence[Pair]) -> Report:
        tried = [*self._mended(pairs), *self._recompiled()]
        helpful = [one for one in tried if one.figures.sqnr >= self._sqnr + _LEAST_GAIN]
        best: list[_Tried] = []
        beaten: list[_Tried] = []
        for one in sorted(helpful, key=self._worth, reverse=True):
            (beaten if any(_is_as_good(other.figures, one.figures) for other in best) else best).append(one)
        chosen = list(map(self._confirmed, [*best, *beaten][: max(_FEWEST, min(len(best), _MOST))]))
        if len(chosen) < _FEWEST:
            chosen.append(self._whole('Use "float", which rounds nothing.', _FLOAT, self._source.graph))
        advice = list(map(self._as_advice, chosen))
        return replace(self._report, advice=advice, size=self._now and self._now.size, ms=self._now and self._now.ms)

    def _as_advice(self, tried: _Tried) -> Advice:
        note = " Give calibration data like this data." if self._calibration and tried.recipe != _FLOAT else ""
        sqnr, size, ms = tried.figures
        return Advice(tried.text + note, tried.recipe, self._forecast(sqnr), size, ms)

    def _forecast(self, sqnr: float) -> float:
        """The signal-to-noise to expect on all the data, from that on the sample.

        What is left of the model's error differs between them as all of it does.
        """
        return sqnr + (self._report.sqnr - self._sqnr) * 10 ** (min(0.0, self._sqnr - sqnr) / 10)


def _is_as_good(first: Figures, second: Figures) -> bool:
    return first.sqnr > second.sqnr - _LEAST_GAIN and first.size < 1.02 * second.size
