"""The inputs that compiling runs: the user's data if there is any, else built-in text or images, else the example."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.data.samples import sample_text
from octavo.data.samples.sample_images import made_up_image
from octavo.data.samples.user_data import InputReader
from octavo.errors import OctavoError
from octavo.graph.ir import Array, Graph
from octavo.quantization.stages import Sample
from octavo.runtime.signature import Signature, made_up_inputs
from octavo.storage.task_settings import TaskSettings
from octavo.support.spool import Spool
from octavo.tasks import images

_CHECKED_SAMPLES, _HELD_OUT_STEP = 64, 4
_STAND_IN_ROWS, _STAND_IN_LENGTH = 4, 32
_MADE_UP_IMAGES = 4


class Samples:
    def __init__(
        self, graph: Graph, settings: TaskSettings | None, example: Mapping[str, Array] | None, calibration: Any
    ) -> None:
        self._graph, self._example = graph.extract(graph.outputs), example
        self._reader = reader = InputReader(graph, settings, "calibration")
        self._task = reader.task
        self._user_data = None if calibration is None else reader.samples(reader.items(calibration))
        self._first: list[Sample] = []
        self._later = Spool[Sample]()  # the user's data may be a generator
        if self._user_data is not None:
            self._first = list(itertools.islice(self._user_data, _CHECKED_SAMPLES))
            if not self._first:
                raise OctavoError("the calibration data is empty. If it is a generator, was it used up already?")
            if len(self._first) >= 2 * _HELD_OUT_STEP:
                held = slice(_HELD_OUT_STEP - 1, None, _HELD_OUT_STEP)
                self._first[held] = [replace(sample, held_out=True) for sample in self._first[held]]

    @property
    def checked_on(self) -> str:
        if self._first:
            return "the first samples of the data"
        if self._image_shape:
            return "made-up images"
        return "built-in text" if self._task else "the example" if self._example is not None else "random inputs"

    @property
    def has_text_or_data(self) -> bool:
        """Whether there are inputs to take statistics from."""
        return bool(self._first or self._task)

    def for_calibration(self, at_length: bool = False) -> Iterator[Sample]:
        """The samples, however often they are asked for. `at_length`, the built-in text is enough for GPTQ."""
        if self._user_data is not None:
            yield from itertools.chain(self._first, self._later)
            for sample in self._user_data:
                self._later.append(sample)
                yield sample
        elif self._task is not None:
            yield from self._built_in(sample_text.FOR_STATISTICS)
            yield from self._documents() if at_length else ()
        elif self._image_shape:  # smoothing by their statistics would cost ViT 9 dB on photographs
            for seed in range(_MADE_UP_IMAGES):
                yield Sample("made-up images", self._made_up_image(seed), representative=False)
        else:
            yield Sample("the example", self._stand_in(), representative=False, lifelike=False)
        if self._task is not None:
            # Int8 attention is at its worst on long inputs, which the data may not have.
            passages = [passage.text for passage in sample_text.FOR_STATISTICS]
            for inputs in self._reader.encode([(" ".join(passages[start:]), None) for start in (0, 8)]):
                yield Sample("long built-in text", inputs, representative=False)

    def for_trials(self) -> list[Sample]:
        """Lifelike samples on which to compare choices. Built-in ones are not those of the check."""
        if self._first:
            return self._unfitted
        if self._task:
            return list(self._built_in(sample_text.FOR_STATISTICS))
        return list(self.for_calibration()) if self._image_shape else []

    @property
    def _unfitted(self) -> list[Sample]:
        """The first of the user's samples that GPTQ is not given, or all, if there are too few to hold any out."""
        return [sample for sample in self._first if sample.held_out] or self._first

    def for_checking(self, after_gptq: bool = False) -> list[Any]:
        if self._first and after_gptq:
            return [sample.inputs for sample in self._unfitted]
        if self._first or self._task:
            return [sample.inputs for sample in self._first or self._built_in(sample_text.FOR_CHECKING)]
        if self._image_shape:
            return [self._made_up_image(_MADE_UP_IMAGES + seed) for seed in range(_MADE_UP_IMAGES)]
        stand_in = self._stand_in()
        masks = {name: np.array(array) for name, array in stand_in.items() if self._graph.inputs[name].is_mask}
        for mask in masks.values():  # an example often has no padding, and real inputs will
            mask[-1, mask.shape[1] // 2 + 1 :] = not mask[-1, 0]
        return [stand_in, {**stand_in, **masks}] if masks else [stand_in]

    @property
    def _image_shape(self) -> tuple[int, ...] | None:
        """The shape of one image, if the model has a processor, or has no example and can only take images."""
        if self._reader.image:
            return self._reader.image.shape
        if not self._graph.inputs:
            return None
        kind, *others = (spec.type for spec in self._graph.inputs.values())
        shape = tuple(size for size in kind.shape[1:] if isinstance(size, int))
        takes_one = kind.rank == 4 and kind.dtype == "float32" and (kind.shape[0] == 1 or self._reader.splits_batches)
        return shape if takes_one and len(shape) == 3 and shape[0] in (1, 3) and not (others or self._example) else None

    def _made_up_image(self, seed: int) -> dict[str, Array]:
        assert self._image_shape is not None
        channels, height, width = self._image_shape
        pixels = made_up_image(seed, height, width).transpose(2, 0, 1)[:channels]
        # Without a processor, about what ImageNet's mean and deviation give.
        values = images.normalized(pixels, self._reader.image) if self._reader.image else (pixels - 115.0) / 58
        return {next(iter(self._graph.inputs)): values[None].astype(np.float32, order="C")}

    def _stand_in(self) -> Mapping[str, Any]:
        if self._example is not None:
            return dict(zip(self._graph.inputs, Signature(self._graph).bind(self._example)[0], strict=True))
        lengths = {name: _STAND_IN_ROWS if name == "batch" else _STAND_IN_LENGTH for name in self._graph.limits}
        return made_up_inputs(
            self._graph, {name: allowed.nearest(lengths[name]) for name, allowed in self._graph.limits.items()}
        )

    def _documents(self) -> Iterator[Sample]:
        assert self._task is not None
        questions = itertools.cycle(passage.question for passage in sample_text.FOR_STATISTICS)
        texts = [(next(questions), text) if self._task.needs_pair else (text, None) for text in sample_text.documents()]
        return (Sample("built-in text", inputs) for inputs in self._reader.encode(texts))

    def _built_in(self, passages: Sequence[sample_text.Passage]) -> Iterator[Sample]:
        assert self._task is not None
        texts: list[tuple[str, str | None]] = []
        for index, passage in enumerate(passages):
            if self._task.needs_pair:  # with a question that it answers, and one that it does not
                texts += [(passage.question, passage.text), (passages[index - 1].question, passage.sentences[0])]
            else:
                texts += [(text, None) for text in (passage.text, passage.question, *passage.sentences[-2:])]
        return (Sample("built-in text", inputs) for inputs in self._reader.encode(texts))
