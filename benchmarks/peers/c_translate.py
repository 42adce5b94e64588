"""CTranslate2 in int8. It runs the encoder, and NumPy the head."""

from __future__ import annotations

import tempfile

import numpy as np

from benchmarks.peers.peer import USUAL, Peer, Runner
from benchmarks.peers.source import Batch, Source
from octavo.graph.ir import Array


def _lacks(source: Source) -> str | None:
    from ctranslate2.converters.transformers import _MODEL_LOADERS

    return None if type(source.config).__name__ in _MODEL_LOADERS else "its converter lacks this architecture"


def _build(source: Source) -> None:
    if (source.folder / "last-layers.npz").exists():
        return
    import ctranslate2
    import torch

    with tempfile.TemporaryDirectory(dir=source.folder) as encoder:
        source.save_encoder(encoder)
        converter = ctranslate2.converters.TransformersConverter(encoder)
        converter.convert(str(source.folder / "ctranslate2"), quantization="int8", force=True)
    linears = [module for module in source.model().modules() if isinstance(module, torch.nn.Linear)]
    arrays = [parameter.detach().numpy() for layer in linears[-2:] for parameter in (layer.weight, layer.bias)]
    np.savez(source.folder / "last-layers.npz", *arrays)


def _load(source: Source) -> dict[str, Runner]:
    import ctranslate2

    folder, reference = source.folder, source.reference
    encoder = ctranslate2.Encoder(str(folder / "ctranslate2"), compute_type="int8", intra_threads=source.setup.threads)
    with np.load(folder / "last-layers.npz") as layers:
        inner_weight, inner_bias, weight, bias = layers.values()

    def run(batch: Batch) -> list[Array]:
        lengths = batch["attention_mask"].sum(axis=1)
        rows = {
            name: [row[:length].tolist() for row, length in zip(array, lengths, strict=True)]
            for name, array in batch.items()
        }
        result = encoder.forward_batch(rows["input_ids"], token_type_ids=rows.get("token_type_ids"))
        is_classifier = reference.outputs == ("logits",)
        if is_classifier and result.pooler_output is not None:
            return [np.array(result.pooler_output) @ weight.T + bias]
        hidden = np.array(result.last_hidden_state)
        if reference.is_encoder:
            return [hidden]
        # einsum, since NumPy's BLAS would leave threads spinning beside the peer's own.
        if is_classifier:  # DistilBERT's, which has a layer of its own in place of a pooler
            return [np.maximum(np.einsum("bf,of->bo", hidden[:, 0], inner_weight) + inner_bias, 0) @ weight.T + bias]
        return list(np.einsum("bsf,of->obs", hidden, weight) + bias[:, None, None])

    return {USUAL: run}


INT8 = Peer("CTranslate2", "CTranslate2", _load, _build, _lacks)
