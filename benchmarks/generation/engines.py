"""Each engine's way to decode greedily, with no speculation and no end token. It lives in that engine's process."""

from __future__ import annotations

import ctypes
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import octavo
from benchmarks.models import Setup
from benchmarks.peers import llama_build
from octavo.graph.ir import Array
from octavo.model import entry_of, generator_of
from octavo.storage.generation_settings import DECODER

Prompts = list[list[int]]


class Seconds(NamedTuple):
    prefill: float  # until every prompt has its first token
    step: float  # for each later token of all the prompts


class OctavoDecoder:
    def __init__(self, file: Path, threads: int) -> None:
        self._model = octavo.load(file, threads)

    def settings(self) -> list[str]:
        return [""]

    def time(self, _setting: str, prompts: Prompts, steps: int) -> Seconds:
        generator = generator_of(self._model)
        asked = {"max_new_tokens": 1000, "do_sample": False, "speculate": False, "eos_token_id": []}
        options, scheduler = generator.options(asked), generator.scheduler
        scheduler.cache.clear()  # or it would reuse the last round's prompts
        began = time.perf_counter()
        searches = [generator.search(prompt, options) for prompt in prompts]
        for search in searches:
            scheduler.submit(search)
        scheduler.run_until(lambda: searches[-1].choices)
        started = time.perf_counter()
        scheduler.run_until(lambda: len(searches[-1].choices) > steps)
        ended = time.perf_counter()
        for search in searches:
            scheduler.cancel(search)
        scheduler.run_until(lambda: scheduler.is_idle)
        return Seconds(started - began, (ended - started) / max(steps, 1))

    def logits(self, ids: list[int]) -> Array:
        return self._model.run({"input_ids": [ids]})["logits"][0]

    def python_seconds(self, prompt: list[int], steps: int) -> float:
        """For each token, all the time outside the native call."""
        plan, inside = generator_of(self._model).plan, list[float]()
        real = plan.program

        class Timed:
            def run(self, *arguments: Any) -> None:
                began = time.perf_counter()
                real.run(*arguments)
                inside.append(time.perf_counter() - began)

        plan.program = Timed()  # type: ignore[assignment]
        whole = self.time("", [prompt], steps).step
        plan.program = real
        return whole - sum(inside[-steps:]) / steps

    def bytes_read(self, context: int) -> float:
        """The weights and the cache that one token's step reads."""
        plan = generator_of(self._model).plan
        return sum(step.weight_bytes for step in plan.lowered.steps) + plan.page_bytes * context / 16


class LlamaDecoder:
    """Through its C interface, as llama-bench and llama-batched-bench call it."""

    def __init__(self, setup: Setup, file: Path) -> None:
        self._api = api = llama_build.bindings(setup)
        self._model = api.llama_model_load_from_file(bytes(file), api.llama_model_default_params())
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._threads = setup.threads

    def settings(self) -> list[str]:
        return [f"{kind} attention{cache}" for kind in ("flash", "plain") for cache in ("", ", one cache")]

    def _context(self, setting: str, sequences: int, tokens: int) -> Any:
        options = self._api.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_seq_max = sequences * -(-tokens // 256) * 256, 2048, sequences
        options.n_threads = options.n_threads_batch = self._threads
        options.flash_attn_type, options.kv_unified = int("flash" in setting), "one cache" in setting
        return self._api.llama_init_from_model(self._model, options)

    def _decode(self, context: Any, ids: Prompts, starts: list[int], all_logits: bool = False) -> Array:
        counts = list(map(len, ids))
        sequences = np.repeat(np.arange(len(ids), dtype=np.int32), counts)
        wanted = np.full(sum(counts), all_logits, np.int8)
        wanted[np.cumsum(counts) - 1] = 1
        positions = [start + place for start, count in zip(starts, counts, strict=True) for place in range(count)]
        arrays = llama_build.batch_arrays(np.concatenate(ids), np.array(positions), sequences, wanted)
        if status := self._api.llama_decode(context, llama_build.batch_of(self._api, arrays)):
            raise RuntimeError(f"llama_decode returned {status}")
        rows = ctypes.cast(self._api.llama_get_logits(context), ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(rows, (int(wanted.sum()), self._vocabulary))

    def time(self, setting: str, prompts: Prompts, steps: int) -> Seconds:
        lengths = list(map(len, prompts))
        context = self._context(setting, len(prompts), max(lengths) + steps)
        self._decode(context, [prompt[:8] for prompt in prompts], [0] * len(prompts))  # its first call sets itself up
        self._api.llama_memory_clear(self._api.llama_get_memory(context), True)
        began = time.perf_counter()
        tokens = self._decode(context, prompts, [0] * len(prompts)).argmax(axis=1)
        started = time.perf_counter()
        for step in range(steps):
            tokens = self._decode(context, tokens[:, None].tolist(), [n + step for n in lengths]).argmax(axis=1)
        ended = time.perf_counter()
        self._api.llama_free(context)
        return Seconds(started - began, (ended - started) / max(steps, 1))

    def logits(self, ids: list[int]) -> Array:
        context = self._context("plain attention", 1, len(ids))
        found = self._decode(context, [ids], [0], all_logits=True).copy()
        self._api.llama_free(context)
        return found


class OctavoTranslator:
    def __init__(self, file: Path, threads: int) -> None:
        self._model = octavo.load(file, threads)

    def translate(self, sources: Prompts, beams: int, tokens: int) -> None:
        self._model.generate(sources, num_beams=beams, max_new_tokens=tokens, min_new_tokens=tokens, speculate=False)

    def greedy_logits(self, source: list[int], tokens: int) -> tuple[list[int], Array]:
        ids = self._model.generate([source], max_new_tokens=tokens)[0]["token_ids"]
        states = next(iter(self._model.run({"input_ids": [source]}).values()))
        return ids, entry_of(self._model, DECODER).plan.run(([[0, *ids[:-1]]], states))["logits"][0]


class CTranslator:
    def __init__(self, folder: Path, words: list[str], workers: int, threads: int) -> None:
        import ctranslate2

        self._translator = ctranslate2.Translator(
            str(folder), compute_type="int8", inter_threads=workers, intra_threads=threads
        )
        self._workers = workers
        self._words, self._ids = words, {word: token for token, word in enumerate(words)}

    def _run(self, sources: Prompts, **options: Any) -> Any:
        return self._translator.translate_batch([[self._words[token] for token in ids] for ids in sources], **options)

    def translate(self, sources: Prompts, beams: int, tokens: int) -> None:
        share = -(-len(sources) // self._workers)
        self._run(
            sources, max_batch_size=share, beam_size=beams, max_decoding_length=tokens, min_decoding_length=tokens
        )

    def greedy_logits(self, source: list[int], tokens: int) -> tuple[list[int], Array]:
        options = {"max_decoding_length": tokens, "min_decoding_length": 0, "return_end_token": True}
        (result,) = self._run([source], beam_size=1, return_logits_vocab=True, **options)
        ids = [self._ids[word] for word in result.hypotheses[0]]
        return ids, np.array([np.array(row).ravel() for row in result.logits[0]])[: len(ids)]
