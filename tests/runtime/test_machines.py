"""Made-up large machines: their topology, and how many of their threads a call takes."""

import os

import graphs
import numpy as np
import pytest
from checks import assert_same_bits, padded_tokens

from octavo import _core
from octavo.graph import sizes
from octavo.graph.builder import Builder
from octavo.graph.ir import Input, Limits, Type
from octavo.runtime import Engine, machine
from octavo.runtime.machine import Machine
from octavo.support import system


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    """Two nodes of two caches of four cores, with CPUs 16 to 31 as their siblings. Gives what the pool hears."""

    def listed(cpu, cores):
        first = cpu % 16 // cores * cores
        return ",".join(f"{at}-{at + cores - 1}" if cores > 1 else str(at) for at in (first, first + 16)) + "\n"

    files = {f"node/node{node}/cpulist": listed(8 * node, 8) for node in range(2)} | {"node/node2/cpulist": "\n"}
    for cpu in range(32):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = listed(cpu, 1)
        files[f"cpu/cpu{cpu}/cache/index3/shared_cpu_list"] = listed(cpu, 4)
    for name, text in files.items():
        (path := tmp_path / "sys/devices/system" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    heard = []
    monkeypatch.setattr(system, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)))
    monkeypatch.setattr(machine, "_place_threads_on", heard.append)
    return heard


def test_the_topology_is_read_within_the_affinity_mask(sysfs, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 17, 21, 30})
    found = machine.this_machine()
    assert (found.cpus, found.cores) == (4, 3)
    assert sysfs == [((1, 1, 0, 0), (17, 1, 0, 0), (21, 5, 4, 0), (30, 14, 12, 8))]


@pytest.mark.parametrize(("quota", "expected"), [(20, (20, 16)), (6, (6, 6))])
def test_a_quota_limits_the_cores_and_leaves_them_all_to_choose_from(sysfs, tmp_path, quota, expected):
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/cpu.max").write_text(f"{quota}00000 100000")
    found = machine.this_machine()
    assert (found.cpus, found.cores) == expected and len(sysfs[0]) == 32


def test_placement_is_left_to_the_system_if_it_is_unknown_pointless_or_unwanted(sysfs, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("OCTAVO_PLACE_THREADS", "0")
        assert machine.this_machine().cores == 16
        patch.delenv("OCTAVO_PLACE_THREADS")
        patch.setattr(os, "sched_getaffinity", lambda _: {4, 5, 22})
        assert machine.this_machine().cores == 3
    for cpu in (3, 19):
        (tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").write_text("3-x")
    assert machine.this_machine().cores == 32
    assert sysfs == [(), (), ()]


def seats_taken(plan, inputs, threads=None):
    (seats,) = {seats for _, _, seats, _ in _core.rehearse(lambda: plan.run(inputs, threads))}
    return seats


def test_a_call_takes_threads_by_its_work_and_cores_before_siblings():
    b = Builder()
    b.limits = {"length": Limits()}
    x = b.input("x", Input(Type("float32", (1, sizes.symbol("length"), 16))))
    plan = Engine(b.graph({"y": graphs.attention(b, x, x, x, 1)}), machine=Machine(32, 16, 1 << 30)).plan()
    inputs = [{"x": np.ones((1, 2**power, 16), np.float32)} for power in range(3, 13)]
    seats = [seats_taken(plan, given) for given in inputs]
    assert seats == sorted(seats) and (seats[0], seats[-1]) == (2, 32) and 16 in seats
    assert any(2 < count < 16 for count in seats)
    assert [seats_taken(plan, inputs[-1], 5), seats_taken(plan, inputs[0], 1)] == [5, 1]


def test_weights_that_are_read_once_count_as_work():
    def seats(width):
        b = Builder()
        x = b.input("x", Input(Type("float32", (1, width))))
        y = b.emit("linear", x, b.constant(np.ones((width, width), np.float32)), None)
        plan = Engine(b.graph({"y": y}), machine=Machine(64, 64, 1 << 30)).plan()
        return seats_taken(plan, {"x": np.ones((1, width), np.float32)})

    assert (seats(32), seats(512) > 8) == (2, True)


def test_steps_that_are_split_for_64_threads_give_the_same_bits():
    plan, inputs, found = (
        Engine(graphs.encoder("int8"), 1, machine=Machine(1, 1, 1 << 30)).plan(),
        padded_tokens([40, 3, 17]),
        {},
    )
    steps = _core.rehearse(lambda: found.update(plan.run(inputs, 64)))
    assert_same_bits(found, plan.run(inputs))
    assert steps[-1][0] == len(plan.lowered.steps) and any(rounds for *_, rounds in steps)
