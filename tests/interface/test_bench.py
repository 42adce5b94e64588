"""What `octavo bench` counts, and what it divides by. No test here depends on how fast anything runs."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from graphs import attention, codes, encoder, int8_linear, int8_weight, noise, static_cast, with_inputs
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo.inspection import bench
from octavo.storage.contents import MAIN, Contents, Entry


def model_of(graph):
    return octavo.Model(Contents("a test", octavo.Recipe().to_dict(), {MAIN: Entry(graph)}), threads=1)


@given(st.integers(1, 20), st.integers(1, 20), st.booleans(), st.none() | st.integers(0, 12), st.integers(0, 25))
def test_attention_counts_only_the_keys_in_reach(queries, keys, causal, window, start):
    builder = with_inputs(q=noise("q", 3, queries, 8), k=noise("k", 3, keys, 4), v=noise("v", 3, keys, 5))
    result = attention(builder, "q", "k", "v", 2, key_heads=1, causal=causal, window=window, query_start=start)
    pairs = sum(
        (key <= query or not causal) and (window is None or abs(query - key) <= window)
        for query, key in itertools.product(range(start, start + queries), range(keys))
    )
    assert sum(bench.multiply_adds(model_of(builder.graph({"y": result})), {})) == 3 * 2 * pairs * (4 + 5)


def test_a_sparse_layer_counts_only_the_blocks_that_it_keeps():
    weight = np.where(np.arange(400) % 10 == 0, codes("weight", 32, 400) | 1, 0).astype(np.int8)
    builder = with_inputs(x=noise("x", 7, 400))
    result = int8_linear(builder, "x", weight, np.ones(32, np.float32))
    assert sum(bench.multiply_adds(model_of(builder.graph({"y": result})), {})) == 7 * np.count_nonzero(weight)


@pytest.mark.parametrize(("side", "stride", "tiles"), [(16, 1, 4 * 4), (18, 1, 5 * 5), (2, 1, None), (16, 2, None)])
def test_a_convolution_counts_the_products_of_the_method_that_it_takes(isa, monkeypatch, side, stride, tiles):
    monkeypatch.setenv("OCTAVO_ISA", isa)
    builder = with_inputs(x=noise("x", 2, side, side, 32))
    name, cast = int8_weight(builder, codes("weight", 24, 3 * 3 * 32), np.ones(24, np.float32))
    window = {"kernel": (3, 3), "stride": (stride, stride), "dilation": (1, 1), "before": (1, 1), "after": (1, 1)}
    casts = {"input": static_cast(builder, 0.1, 128), "weight": cast}
    result = builder.emit("conv", "x", name, None, groups=1, casts=casts, **window)
    products = tiles * 6 * 6 if tiles and isa == "avx2" else (side // stride) ** 2 * 3 * 3
    assert sum(bench.multiply_adds(model_of(builder.graph({"y": result})), {})) == 2 * products * 32 * 24


def test_a_convolution_does_not_count_the_zeros_that_it_skips(isa, monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", isa)
    builder = with_inputs(x=noise("x", 1, 8, 8, 256))
    kept = builder.constant((np.arange(256) % 16 < 2).astype(np.float32))
    x = builder.apply("mul", builder.apply("add", builder.apply("sigmoid", "x"), 0.5), kept)
    name, cast = int8_weight(builder, codes("weight", 256, 256), np.ones(256, np.float32))
    window = {"kernel": (1, 1), "stride": (1, 1), "dilation": (1, 1), "before": (0, 0), "after": (0, 0)}
    casts = {"input": static_cast(builder, 0.1, 0), "weight": cast}
    model = model_of(builder.graph({"y": builder.emit("conv", x, name, None, groups=1, casts=casts, **window)}))
    assert sum(bench.multiply_adds(model, {})) == 64 * 256 * (32 if isa == "avx2" else 256)


@pytest.mark.parametrize("slow_from", [0, 0.05, 0.5, 2])
def test_a_slow_spell_of_the_machine_does_not_change_the_share_of_the_limit(monkeypatch, slow_from):
    model, symbols, now = model_of(encoder("int8")), {"batch": 1, "tokens": 4}, 0.0
    work = sum(bench.multiply_adds(model, symbols))

    def speed():
        return 1 if now < slow_from else 0.5

    def run(_model, _inputs):
        nonlocal now
        now += 0.01 / speed()

    monkeypatch.setattr(octavo.Model, "run", run)
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: now))
    monkeypatch.setattr(bench, "measure_int8_limit", lambda _isa, _threads: work / 0.006 * speed())
    assert bench.measure(model, symbols, 1.5, profile=False)["share_of_limit"] == pytest.approx(0.6)


def test_the_profile_sums_the_steps_of_each_kind():
    report = bench.measure(model_of(encoder("int8")), {"batch": 2, "tokens": 9}, 0, profile=True)
    times = [kind["ms"] for kind in report["kinds"]]
    assert times == sorted(times, reverse=True)
    assert sum(kind["count"] for kind in report["kinds"]) == len(report["steps"]) > len(report["kinds"])
    for kind in report["kinds"]:
        steps = [step for step in report["steps"] if step["kind"] == kind["kind"]]
        assert kind["ms"] == pytest.approx(sum(step["ms"] for step in steps))
        weighted = sum(step["ms"] * (step["share_of_limit"] or 0) for step in steps)
        assert kind["ms"] * (kind["share_of_limit"] or 0) == pytest.approx(weighted)
