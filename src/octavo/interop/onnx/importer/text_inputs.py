"""Supplies a text model's inputs that no tokenizer gives: positions, and a decoder's cache of earlier tokens."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from octavo.graph.ops.record import expect
from octavo.interop.onnx.importer.values import Values, dtype_for
from octavo.interop.pytorch.origins import TOKEN_INPUTS

Batch = TypeVar("Batch")

_CACHE_INPUTS, _CACHE_OUTPUTS = ("past_key_values", "past_"), ("present",)
_SWITCHES = ("use_cache_branch", "num_logits_to_keep")  # 0 means no cache, and every token's logits
# transformers' model types whose positions count on from the padding token's id.
_POSITIONS_AFTER_PADDING = (
    "camembert data2vec-text esm ibert longformer luke markuplm mpnet roberta roberta-prelayernorm xlm-roberta "
    "xlm-roberta-xl xmod"
)


def first_position(folder: Path) -> int:
    """The position of a text's first token, for the model whose config.json is in a folder."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        model_type, padding = config["model_type"], config.get("pad_token_id")
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return 0  # a damaged file is reported when the model's settings are read
    if model_type not in _POSITIONS_AFTER_PADDING.split():
        return 0
    return padding + 1 if isinstance(padding, int) else 2


def suppliable(inputs: Sequence[ir.Value]) -> list[ir.Value]:
    """The inputs to supply, if a tokenizer gives all the others."""
    names = [str(value.name) for value in inputs]
    supplied = [name == "position_ids" or name in _SWITCHES or name.startswith(_CACHE_INPUTS) for name in names]
    takes_text = "input_ids" in names and all(
        is_supplied or name in TOKEN_INPUTS for name, is_supplied in zip(names, supplied, strict=True)
    )
    return [value for value, is_supplied in zip(inputs, supplied, strict=True) if is_supplied and takes_text]


def is_cache_output(value: ir.Value) -> bool:
    return str(value.name).startswith(_CACHE_OUTPUTS)


def supplied(v: Values, value: ir.Value, first: int) -> Any:
    """What an input is for a whole text with nothing before it."""
    b, name, (batch, tokens) = v.builder, str(value.name), v.shape("input_ids")
    assert value.dtype is not None and value.shape is not None
    if name == "position_ids":
        expect(len(value.shape) == 2, "its position_ids are not [batch, tokens]")
        return b.broadcast(b.reshape(b.range(tokens, first), (1, tokens)), (batch, tokens))
    if name in _SWITCHES:
        return np.zeros((1,) * len(value.shape), value.dtype.numpy())
    shape = empty_cache_shape(list(value.shape), batch)
    expect(0 in shape, f"its cache {name!r} has a fixed length")
    return b.filled(0, dtype_for(value.dtype), shape)


def empty_cache_shape(declared: Sequence[object], batch: Batch) -> list[int | Batch]:
    """A cache's shape with no tokens in it. Of several dynamic axes, the first is the batch."""
    dynamic = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
    batch_axis = dynamic[0] if dynamic[1:] else None
    return [size if isinstance(size, int) else batch if axis == batch_axis else 0 for axis, size in enumerate(declared)]
