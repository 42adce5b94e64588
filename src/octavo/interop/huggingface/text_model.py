"""What capturing a transformers model needs: an example, its optional inputs, and the limit of its positions."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from octavo.errors import OctavoError
from octavo.graph.interpreter import evaluate
from octavo.graph.ir import Graph
from octavo.interop.huggingface.checkpoint import Checkpoint, image_channels
from octavo.interop.pytorch.importer.torch_model import TorchModel
from octavo.storage.image_settings import Preparation

_USUAL_IMAGE_SIZE = 224
_POSITION_OFFSETS = 8  # RoBERTa's positions start at 2, so its table is two longer than its longest input


def has_segments(model: Any) -> bool:
    takes_them = "token_type_ids" in inspect.signature(model.forward).parameters
    return takes_them and bool(getattr(model.config, "type_vocab_size", None))


def ignores_segments(model: Any) -> bool:
    """Whether segment ids have no effect. GPT-2 has no table of them, but looks them up among its words."""
    takes_them = "token_type_ids" in inspect.signature(model.forward).parameters
    return not takes_them or getattr(model.config, "type_vocab_size", None) == 0


def made_up_example(model: Any, image: Preparation | None) -> dict[str, Any]:
    name, config, random = model.main_input_name, model.config, torch.Generator().manual_seed(0)
    if name == "input_ids":
        vocabulary, end = model.get_input_embeddings().weight.shape[0], getattr(config, "eos_token_id", None)
        ids = torch.arange(5, 19).reshape(2, 7) % vocabulary
        if isinstance(end, int) and 0 <= end < vocabulary:
            # BART's classifier needs one end token in each row. It comes first, to stay when the example is cut short.
            ids[ids == end] = (end + 1) % vocabulary
            ids[:, 0] = end
        return {name: ids}
    if name == "pixel_values":
        config = getattr(config, "vision_config", config)
        size = np.broadcast_to(getattr(config, "image_size", None) or _USUAL_IMAGE_SIZE, 2).tolist()
        return {name: torch.randn(2, *(image.shape if image else (image_channels(config), *size)), generator=random)}
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        # Whisper's convolutions halve the frames, and it takes no other number of them.
        return {name: torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions, generator=random) / 2}
    raise OctavoError(f"{type(model).__name__} takes {name}. Load it, and compile it with an example of that.")


def without_cache(model: TorchModel, dynamic_shapes: Any) -> tuple[TorchModel, Any]:
    """Turns off a decoder's key-value cache, which it would return in an object that export refuses."""
    parameters, (_, options) = inspect.signature(model.module.forward).parameters, model.arguments(model.example)
    if "use_cache" not in parameters or "use_cache" in options:
        return model, dynamic_shapes
    if isinstance(dynamic_shapes, tuple | list):
        dynamic_shapes = dict(zip(model.example, dynamic_shapes, strict=False))
    if isinstance(dynamic_shapes, Mapping):
        dynamic_shapes = {**dynamic_shapes, "use_cache": None}
    added: dict[str, Any] = {"use_cache": False}
    return model.with_inputs(added), dynamic_shapes


def sees_ahead(model: TorchModel) -> bool:
    """Whether a token's logits depend on later tokens, as those of a BERT with a language model's head do."""
    ids = model.example.get("input_ids")
    if ids is None or ids.shape[-1] < 2:
        return False
    other = ids.copy()
    other[..., -1] = other[..., -1] == 0
    inputs = {name: np.ones_like(x) if name == "attention_mask" else x for name, x in model.example.items()}
    first, second = (next(iter(model(inputs | {"input_ids": tokens}).values()))[:, :-1] for tokens in (ids, other))
    return not np.allclose(first, second, 0, 1e-5 * np.abs(first).max())


def with_optional_inputs(model: TorchModel) -> TorchModel:
    """Adds the mask and the segment ids where the example lacks them, so that the graph honours them."""
    ids = model.example.get("input_ids")
    if ids is None:
        return model
    optional = {"attention_mask": np.ones_like(ids)}
    if has_segments(model.module):
        optional["token_type_ids"] = np.zeros_like(ids)
    return model.with_inputs({name: array for name, array in optional.items() if name not in model.example})


def without_untrained_outputs(graph: Graph, checkpoint: Checkpoint) -> Graph:
    """Drops a side output, such as a pooler, whose weights the checkpoint lacks. The main output must have its own."""
    lacking = {output: graph.ancestors([value]) & set(checkpoint.missing) for output, value in graph.outputs.items()}
    if absent := sorted(next(iter(lacking.values()))):
        raise OctavoError(
            f"{checkpoint.name} has no trained weights for {checkpoint.task or 'its head'}: "
            f"it lacks {', '.join(absent[:4])}{' and more' if len(absent) > 4 else ''}. "
            "Choose a model fine-tuned for this task, or another task."
        )
    return replace(
        graph, outputs={output: value for output, value in graph.outputs.items() if not lacking[output]}
    ).pruned()


def with_position_limit(graph: Graph, config: Any) -> Graph:
    """Finds the longest input whose positions fit their table, where export recorded no limit."""
    declared = getattr(config, "max_position_embeddings", None)
    limits = graph.limits.get("tokens")
    if limits is None or limits.most is not None or not isinstance(declared, int) or declared < 1:
        return graph
    if any(spec.type.rank != 2 for spec in graph.inputs.values()):
        return graph
    lookups = [
        node
        for node in graph.nodes_of("embedding")
        if node.operand("ids") in graph.producers
        and graph.types[node.operand("ids")].rank <= 2
        and graph.types[node.weight].shape[0] in range(declared, declared + _POSITION_OFFSETS)
    ]
    real_token = (getattr(config, "pad_token_id", None) or 0) + 1

    def fits(length: int) -> bool:
        given = {
            name: np.full((1, length), real_token if spec.default is None else spec.default, spec.type.dtype)
            for name, spec in graph.inputs.items()
        }
        try:
            evaluate(graph, [node.name for node in lookups], given, dict.fromkeys(graph.limits, 1) | {"tokens": length})
        except OctavoError:
            return False
        return True

    if fits(declared + _POSITION_OFFSETS):
        return graph
    most = next(filter(fits, range(declared + _POSITION_OFFSETS, max(0, declared - _POSITION_OFFSETS), -1)), None)
    return replace(graph, limits={**graph.limits, "tokens": replace(limits, most=most)})
