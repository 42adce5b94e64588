"""llama.cpp as an embedder, in Q8_0, with flash attention and without."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import llama_build
from benchmarks.peers.peer import Peer, Runner
from benchmarks.peers.source import Batch, Source
from octavo.graph.ir import Array

_MODEL_TYPES = ("bert", "modernbert")  # the converter's encoders, among the reference models
# It computes attention between all the tokens of a call and then masks it, so short rows are best sent a few at a time.
_TOKENS_A_CALL = 128


def _lacks(source: Source) -> str | None:
    if not source.reference.is_encoder:
        return "it races as an embedder only"
    return None if source.config.model_type in _MODEL_TYPES else "its converter lacks this architecture"


def _build(source: Source) -> None:
    llama_build.build_library(source.setup)
    if not (source.folder / "q8_0.gguf").exists():
        with tempfile.TemporaryDirectory(dir=source.folder) as encoder:
            source.save_encoder(encoder)
            llama_build.convert(source.setup, encoder, "q8_0", file := Path(encoder, "q8_0.gguf"))
            file.rename(source.folder / file.name)


def _calls(lengths: list[int]) -> Iterator[slice]:
    """Runs of rows that share a call."""
    first = 0
    for row in range(1, len(lengths) + 1):
        if row == len(lengths) or sum(lengths[first : row + 1]) > _TOKENS_A_CALL:
            yield slice(first, row)
            first = row


class _Model:
    def __init__(self, source: Source) -> None:
        llama_cpp = llama_build.bindings(source.setup)
        self._api, self._contexts = llama_cpp, list[Any]()
        file = source.folder / "q8_0.gguf"
        self._model = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {file}")
        self._width = llama_cpp.llama_model_n_embd(self._model)

    def __del__(self) -> None:
        for context in self._contexts:
            self._api.llama_free(context)
        self._api.llama_model_free(self._model)

    def runner(self, threads: int, flash_attention: int) -> Runner:
        options = self._api.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = self._api.llama_model_n_ctx_train(self._model)
        options.n_threads = options.n_threads_batch = threads
        options.n_seq_max, options.kv_unified = _TOKENS_A_CALL // 2, True  # a row has at least its two special tokens
        options.embeddings, options.pooling_type = True, self._api.LLAMA_POOLING_TYPE_NONE
        options.flash_attn_type = flash_attention
        if not (context := self._api.llama_init_from_model(self._model, options)):
            raise RuntimeError("llama.cpp could not make a context")
        self._contexts.append(context)
        return functools.partial(self._run, context)

    def _run(self, context: Any, batch: Batch) -> list[Array]:
        real = batch["attention_mask"] == 1
        hidden = np.zeros((*real.shape, self._width), np.float32)
        for rows in _calls(real.sum(axis=1).tolist()):
            hidden[rows][real[rows]] = self._encode(context, batch["input_ids"][rows], real[rows])
        return [hidden]

    def _encode(self, context: Any, ids: Array, real: Array) -> Array:
        sequences, positions = (indices.astype(np.int32) for indices in np.nonzero(real))
        count = len(positions)
        arrays = llama_build.batch_arrays(ids[real], positions, sequences, np.ones(count))
        if status := self._api.llama_encode(context, llama_build.batch_of(self._api, arrays)):
            raise RuntimeError(f"llama_encode returned {status}")
        return np.ctypeslib.as_array(self._api.llama_get_embeddings(context), (count, self._width))


def _load(source: Source) -> dict[str, Runner]:
    model, threads = _Model(source), source.setup.threads
    return {"flash attention": model.runner(threads, 1), "plain attention": model.runner(threads, 0)}


Q8_0 = Peer("llama.cpp", "llama.cpp", _load, _build, _lacks)
