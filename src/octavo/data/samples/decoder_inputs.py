"""Lifelike inputs for an encoder-decoder's decoder, made from the samples of its encoder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from octavo.graph.ir import Array, Graph
from octavo.quantization.stages import Prepare, Sample, run_in_stages
from octavo.storage.generation_settings import GenerationSettings

_MOST_TOKENS = 128  # of an answer, each of which has logits for the whole vocabulary


def decoder_inputs(
    encoder: Graph, settings: GenerationSettings, samples: Iterable[Sample], prepare: Prepare
) -> Iterator[tuple[Array, Array]]:
    """The decoder's ids and the encoder's states in float. No answers are at hand, so each text stands for its own."""
    start = settings.defaults.get("decoder_start_token_id", settings.defaults.get("bos_token_id", 0))
    part = encoder.extract({"states": encoder.outputs[settings.encoder_output or ""]})
    ids = next(iter(part.inputs))
    mask = next((name for name, spec in part.inputs.items() if spec.is_mask), "")
    chosen = [sample for sample in samples if sample.representative]
    for sample, found in zip(chosen, run_in_stages(part, chosen, prepare), strict=True):
        tokens = sample.inputs[ids]
        for row, is_real, states in zip(
            tokens, sample.inputs.get(mask, tokens >= 0) != 0, found["states"], strict=True
        ):
            if is_real.any():
                yield np.array([[start, *row[is_real][:-1][:_MOST_TOKENS]]], np.int64), states[None, is_real]
