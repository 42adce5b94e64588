"""Reads checkpoints that are quantized already, with none of the packages that wrote them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from octavo.errors import OctavoError, blaming
from octavo.interop.huggingface.quantized import compressed_tensors, gptq
from octavo.interop.huggingface.quantized.shards import Shards
from octavo.interop.source_casts import QuantizedLayer

_READERS: dict[str, Callable[[Shards, Mapping[str, Any]], Iterator[QuantizedLayer]]] = {
    "compressed-tensors": compressed_tensors.read_layers,
    "fp8": compressed_tensors.read_fp8_layers,
    "gptq": gptq.read_gptq_layers,
    "awq": gptq.read_awq_layers,
}
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt")  # whose blocks hold their weights as [inputs, outputs]


def is_read_here(config: Mapping[str, Any]) -> bool:
    """Whether a config.json is of a checkpoint in one of these layouts. transformers is left to load any other."""
    settings = config.get("quantization_config")
    return isinstance(settings, Mapping) and str(settings.get("quant_method")).lower() in _READERS


class QuantizedCheckpoint:
    """The `layers` of some safetensors files, by their weights' names, and the tensors that are `parts` of those."""

    def __init__(self, name: str, config: Mapping[str, Any], files: Sequence[Path]) -> None:
        settings, self.files = config["quantization_config"], files
        method = str(settings["quant_method"]).lower()
        self._explaining = functools.partial(blaming, f"cannot read the {method} checkpoint {name}", Exception)
        with self._explaining():
            layers = list(_READERS[method](shards := Shards(files), settings))
        if not layers:
            raise OctavoError(f"config.json says that {name} is quantized by {method}, and none of its layers is")
        self._latest = functools.lru_cache(1)(lambda read: read())  # a large weight is read a slab at a time
        is_turned = config.get("model_type") in _WITH_CONV1D
        self.layers = {layer.name: self._ready(layer, is_turned and ".c_" in layer.name) for layer in layers}
        self.parts = shards.claimed

    def _ready(self, layer: QuantizedLayer, is_turned: bool) -> QuantizedLayer:
        def read() -> Any:
            with self._explaining(), blaming(layer.name, Exception):
                return self._latest(layer.read)

        return replace(layer, read=read, is_turned=is_turned, shape=layer.shape[::-1] if is_turned else layer.shape)
