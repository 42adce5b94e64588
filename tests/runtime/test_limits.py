"""Calls that are too long or too large, and a full disk."""

import errno
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import tiny
from checks import assert_same_bits
from graphs import attention, noise

import octavo
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Input, Limits, Type
from octavo.runtime import Engine
from octavo.support import system

LENGTH = sizes.symbol("length")


def plan_over(build, threads=2):
    b = Builder()
    b.limits = {"length": Limits()}
    x = b.input("x", Input(Type("float32", (1, LENGTH, 16))))
    return Engine(b.graph({"y": build(b, x)}), threads).plan()


@pytest.fixture
def signalled():
    """Has a handler run once, soon."""
    before, timer = signal.getsignal(signal.SIGINT), threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    yield lambda handler: (signal.signal(signal.SIGINT, handler), timer.start())
    timer.cancel()
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_call_inside_its_one_step(signalled, threads):
    plan, small = plan_over(lambda b, x: attention(b, x, x, x, 1), threads), {"x": noise("x", 1, 40, 16)}
    expected, seconds = plan.run(small)["y"], np.zeros(len(plan.lowered.steps))
    signalled(signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        plan.run({"x": np.ones((1, 200_000, 16), np.float32)}, seconds=seconds)
    assert seconds[-1] == 0  # a step's time is added when it ends
    assert_same_bits(plan.run(small)["y"], expected)


def test_a_signals_handler_that_runs_a_model_gets_an_error_and_no_deadlock(signalled):
    plan = plan_over(lambda b, x: attention(b, x, x, x, 1))
    signalled(lambda *_: plan.run({"x": noise("x", 1, 4, 16)}))
    with pytest.raises(octavo.OctavoError, match="handler cannot run a model"):
        plan.run({"x": np.ones((1, 200_000, 16), np.float32)})


@pytest.mark.parametrize("is_output", [False, True])
def test_a_call_that_needs_more_memory_than_there_is_is_refused_and_the_model_lives_on(monkeypatch, is_output):
    def scores(b, x):
        square = b.emit("matmul", x, b.swap_axes(x, 1, 2))
        return square if is_output else b.reduce("sum", square, 2)

    monkeypatch.setattr(system, "memory_bytes", lambda: 64 << 20)
    plan = plan_over(scores)
    with pytest.raises(octavo.OctavoError, match=r"out of memory for inputs of shape \[1, 5000, 16\]"):
        plan.run({"x": np.ones((1, 5000, 16), np.float32)})
    assert plan.run({"x": np.ones((1, 3000, 16), np.float32)})["y"].max() == (16 if is_output else 48000)


@pytest.mark.parametrize("file", ["sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes"])
def test_memory_follows_the_cgroup(monkeypatch, tmp_path, file):
    monkeypatch.setattr(system, "ROOT", tmp_path)
    assert system.memory_bytes() > 1 << 28
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("123456\n")
    assert system.memory_bytes() == 123456


def test_memory_follows_the_memory_controllers_path_and_no_other(monkeypatch, tmp_path):
    monkeypatch.setattr(system, "ROOT", tmp_path)
    files = {
        "proc/self/cgroup": "4:cpu,cpuacct:/other\n3:memory:/ours\n",
        "sys/fs/cgroup/memory/other/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/ours/memory.limit_in_bytes": "123456\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert system.memory_bytes() == 123456


def test_sizes_use_64_bits():
    def far_places(b, _x):
        return b.range(LENGTH, LENGTH * 2**33, 2**40)

    assert plan_over(far_places).run({"x": noise("x", 1, 2, 16)})["y"].tolist() == [2**34, 2**34 + 2**40]
    with pytest.raises(octavo.OctavoError, match="more than 1,099,511,627,776 elements"):
        plan_over(lambda b, _x: b.range(LENGTH * LENGTH * 2**39)).run({"x": noise("x", 1, 2, 16)})


@pytest.mark.parametrize("what", ["model.octavo", "recipe.yaml", "model.onnx", "vectors.jsonl"])
def test_a_full_disk_is_an_error_that_leaves_the_old_file(embedder, embedder_file, cli, monkeypatch, tmp_path, what):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (path := tmp_path / what).write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    if what == "vectors.jsonl":
        assert "No space left" in cli("run", embedder_file, "-", "-o", path, stdin="a\nb\n", status=2).err
    else:
        write = {"model.octavo": embedder.save, "recipe.yaml": embedder.recipe.save}.get(what)
        with pytest.raises(octavo.OctavoError, match="No space left"):
            write(path) if write else embedder.export(path, "onnx", quiet=True)
        assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"
    assert_same_bits(pickle.loads(pickle.dumps(embedder)).predict(tiny.TEXTS), embedder.predict(tiny.TEXTS))
