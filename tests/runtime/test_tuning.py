"""Tuning takes only clear wins, is measured once, and is kept in the weight cache. No test here reads a clock."""

import numpy as np
import pytest
from graphs import codes, int8_linear, with_inputs

from octavo import _core
from octavo.runtime import Engine
from octavo.runtime.cpu import choose_isa
from octavo.runtime.lowering import tuning
from octavo.runtime.lowering.weight_store import WeightStore
from octavo.support import cache

ISA = choose_isa()


def with_times(monkeypatch, default, rival):
    def best_times(runs):
        for run in runs:
            run()
        return [default, rival]

    monkeypatch.setattr(tuning, "best_times", best_times)


def test_a_rival_must_win_clearly(monkeypatch):
    with_times(monkeypatch, 1.0, 0.97)
    assert tuning.measure_choices(ISA, 2) == {}
    with_times(monkeypatch, 1.0, 0.8)
    assert tuning.measure_choices(ISA, 2) == {
        "block_rows": _core.block_rows(ISA) // 2,
        "least_own_rows": 16,
        "least_chain_rows": 256,
        "sparse_percent": 125,
    }


@pytest.mark.parametrize(
    "damage", [b"{", b'{"block_rows": 0}', b'{"tiles": 3}', b'{"block_rows": 1' + b"0" * 30 + b"}"]
)
def test_choices_are_measured_once_unless_their_file_is_damaged(monkeypatch, tmp_path, damage):
    monkeypatch.setenv("OCTAVO_CACHE", str(tmp_path))
    measured = iter([{"least_own_rows": 7}, {"least_own_rows": 9}])
    monkeypatch.setattr(tuning, "measure_choices", lambda *_: next(measured))
    assert tuning.kept_tuning(ISA, 2).least_own_rows == 32  # there is nowhere to keep any
    cache.folder().mkdir()
    assert [tuning.kept_tuning(ISA, 2).least_own_rows for _ in range(2)] == [7, 7]
    (file,) = cache.listing()
    file.path.unlink()
    file.path.write_bytes(damage)
    assert tuning.kept_tuning(ISA, 2).least_own_rows == 9


@pytest.mark.parametrize(("percent", "kernel"), [(70, "int8"), (130, "sparse int8")])
def test_the_sparse_threshold_follows_its_tuning(percent, kernel):
    weight, store = codes("w", 8, 400) | 1, WeightStore(ISA)
    weight[:, _core.most_sparse_blocks(ISA, 4, 400) :] = 0
    store.tuning = tuning.as_tuning({"sparse_percent": percent})
    b = with_inputs(x=np.zeros((1, 400), np.float32))
    graph = b.graph({"y": int8_linear(b, "x", weight, np.ones(8, np.float32))})
    assert Engine(graph, 1, store=store).plan().lowered.steps[-1].kind.startswith(f"{kernel} linear")
