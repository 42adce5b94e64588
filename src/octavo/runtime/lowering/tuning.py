"""Chooses tiles, splits and the sparse threshold by timing a made-up feed-forward block on this CPU.

No choice changes a bit. Each keeps its default unless a rival is clearly faster, so a busy machine can cost little.
"""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import time
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from octavo import _core
from octavo.runtime.lowering.assembler import Assembler, Deferred, StepInfo
from octavo.runtime.lowering.packed_cache import LAYOUT
from octavo.support import cache, system

_WIDTH, _HIDDEN = 768, 3072
_MOST_THREADS = 8
_ROUNDS = 4
_CLEARLY = 0.94  # of the default's time
_SPARSE_ROWS, _SPARSE_PERCENTS = 32, range(50, 141)

Choices = dict[str, int]  # the fields of `_core.Tuning` that leave their defaults
Run = Callable[[], None]


def as_tuning(choices: Choices) -> _core.Tuning:
    tuning = _core.Tuning()
    for name, value in choices.items():
        setattr(tuning, name, value)
    return tuning


def kept_tuning(isa: str, threads: int) -> _core.Tuning:
    """The choices that the cache has for this CPU. If it has none but could keep them, they are measured."""
    threads = min(threads, _MOST_THREADS)
    name = hashlib.sha256(repr((system.cpu_name(), isa, threads, LAYOUT)).encode()).hexdigest() + cache.TUNING
    if file := cache.find(name, lambda _: True):
        try:
            tuning = as_tuning(msgspec.json.decode(file.data.data, type=Choices))
            _core.Program(isa, tuning)  # which checks their ranges
            return tuning
        except (ValueError, TypeError, AttributeError, _core.RunError):
            cache.discard(file.path)
    if not os.access(cache.folder(), os.W_OK):
        return _core.Tuning()
    text = msgspec.json.encode(choices := measure_choices(isa, threads))
    cache.add(name, len(text), [text])
    return as_tuning(choices)


def best_times(runs: Sequence[Run]) -> list[float]:
    """The least of each one's times, taking turns. Noise only ever adds time."""

    def timed(run: Run) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return list(map(min, zip(*([timed(run) for run in runs] for _ in range(_ROUNDS)), strict=True)))


def measure_choices(isa: str, threads: int) -> Choices:
    packer, random, default = _core.WeightPacker(isa), np.random.default_rng(0), _core.Tuning()
    square = (
        np.clip(32 * random.standard_normal((_WIDTH, _WIDTH), np.float32), -127, 127).astype(np.int8).view(np.uint8)
    )
    wide = np.tile(square, (_HIDDEN // _WIDTH, 1))
    block = [packer.pack("int8", values, None, values.shape[1]) for values in (wide, wide.reshape(_WIDTH, _HIDDEN))]
    choices: Choices = {}

    def consider(rows_a_thread: int, **rival: int) -> None:
        runs = [_layers(isa, block, rows_a_thread * threads, threads, choices | each) for each in ({}, rival)]
        as_it_is, with_rival = best_times(runs)
        if with_rival < _CLEARLY * as_it_is:
            choices.update(rival)

    tile, own = _core.block_rows(isa), default.least_own_rows
    consider(tile, block_rows=tile // 2)
    if threads > 1:
        consider(own // 2, least_own_rows=own // 2, least_chain_rows=own // 2)
        if "least_own_rows" not in choices:
            consider(own, least_own_rows=2 * own, least_chain_rows=2 * own)
        consider(2 * own, least_chain_rows=8 * own)

    # At the default threshold, the two products should take the same time.
    blocks = (_WIDTH // 4, 1, _WIDTH)
    is_kept = random.random(blocks) < _core.most_sparse_blocks(isa, _WIDTH, _WIDTH) / np.prod(blocks)
    pruned = (square.reshape(-1, 4, _WIDTH) * is_kept).reshape(square.shape)
    packed = [packer.pack(format, pruned, None, _WIDTH) for format in ("int8", "sparse int8")]
    dense, sparse = best_times([_layers(isa, [weights] * 2, _SPARSE_ROWS, 1, {}) for weights in packed])
    if min(dense, sparse) < _CLEARLY * max(dense, sparse):
        choices["sparse_percent"] = min(max(round(100 * dense / sparse), _SPARSE_PERCENTS[0]), _SPARSE_PERCENTS[-1])
    return choices


def _layers(isa: str, layers: Sequence[_core.PackedWeights], rows: int, threads: int, choices: Choices) -> Run:
    """Runs int8 layers one after another, as a plan would."""
    assembler = Assembler(isa, [], as_tuning(choices))
    values = np.random.default_rng(0).standard_normal((rows, layers[0].depth), np.float32)
    x = assembler.constant(values)
    for weights in layers:
        info = StepInfo("tuning", multiply_adds=rows * weights.multiply_adds, by_row=True)
        codes = assembler.tensor("bytes", (rows, _core.quantized_row_bytes(weights.depth)))
        plainly = Deferred(_core.Quantization, None, None, None, codes, False, False)
        assembler.add(info, _core.row_step, x, None, plainly)
        x, ones = assembler.tensor("float32", (rows, weights.columns)), np.ones(weights.columns, np.float32)
        assembler.add(info, _core.linear_step, codes, weights, ones, ones, _core.Activation["none"], None, x, [])
    assembler.finish()
    return functools.partial(
        assembler.program.run, [], [], [], threads, system.usable_cpus(), 0, sys.maxsize, None, None
    )
