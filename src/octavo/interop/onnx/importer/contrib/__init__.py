"""ONNX Runtime's contrib operators, which its optimizer and its quantizers write."""

from __future__ import annotations

import functools

from octavo.interop.onnx.importer.call import Translator
from octavo.interop.onnx.importer.contrib.attention import ATTENTION
from octavo.interop.onnx.importer.contrib.block_weights import BLOCK_WEIGHTS
from octavo.interop.onnx.importer.contrib.fused import FUSED
from octavo.interop.onnx.importer.contrib.quantized import QUANTIZED
from octavo.interop.onnx.importer.norms import layer_norm

# In the domain com.microsoft.
CONTRIB: dict[str, Translator] = {**ATTENTION, **BLOCK_WEIGHTS, **FUSED, **QUANTIZED}

# In ONNX's domain, at opsets that do not have them.
UNOFFICIAL: dict[str, Translator] = {
    "LayerNormalization": functools.partial(layer_norm, True),
    "SimplifiedLayerNormalization": functools.partial(layer_norm, False),
}
