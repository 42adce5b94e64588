"""The weight cache: processes share it, and nothing that happens to it or to a model's file changes an answer."""

import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from checks import assert_same_bits
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from releases.fixtures import V1, assert_recorded_outputs

import octavo
from octavo.runtime.lowering import packed_cache
from octavo.runtime.lowering.weight_store import WeightStore
from octavo.support import cache

X = (np.random.default_rng(0).standard_normal((3, 1100)).astype(np.float32),)
RUN = """
import sys, numpy, octavo
x = numpy.random.default_rng(0).standard_normal((3, 1100)).astype("float32")
model = octavo.load(sys.argv[1], 1)
print(next(iter(model.run((x,)).values())).tobytes().hex(), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two files of one size and different weights, large enough to be mapped, and each one's answer."""
    folder, made = tmp_path_factory.mktemp("twins"), []
    for seed in (0, 1):
        torch.manual_seed(seed)
        model = octavo.compile(torch.nn.Linear(1100, 1100), X)
        model.save(folder / f"{seed}.octavo")
        made.append((folder / f"{seed}.octavo", model.run(X)))
    return made


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/weights"


@pytest.fixture
def packings(monkeypatch):
    """One entry for each time that weights are packed."""
    calls, pack = [], WeightStore._pack
    monkeypatch.setattr(WeightStore, "_pack", lambda *arguments: calls.append(1) or pack(*arguments))
    return calls


def answers(twin):
    assert_same_bits(octavo.load(twin[0]).run(X), twin[1])


def cached(folder, suffix):
    (path,) = folder.glob(f"*{suffix}")
    path.chmod(0o644)
    return path


def test_weights_are_packed_once_for_all_loads_and_pickles(twins, packings):
    answers(twins[0])
    answers(twins[0])
    assert_same_bits(pickle.loads(pickle.dumps(octavo.load(twins[0][0]))).run(X), twins[0][1])
    assert len(packings) == 1


def test_every_kernel_gives_its_bits_from_the_cache(isa, monkeypatch, packings):
    for name in ("portable", isa, isa):
        monkeypatch.setenv("OCTAVO_ISA", name)
        packings.clear()
        for model in ("kernels", "formats", "primitives"):
            assert_recorded_outputs(octavo.load(V1 / f"{model}.octavo"), model)
    assert not packings


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_processes_that_start_together_agree_and_later_ones_map_the_same_files(twins, folder):
    def start(count):
        command = [sys.executable, "-c", RUN, twins[0][0]]
        started = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(count)]
        for process in started:
            assert process.stdout.readline().strip().decode() == next(iter(twins[0][1].values())).tobytes().hex()
        return started

    together, (later,) = start(3), start(1)
    with open(f"/proc/{later.pid}/maps") as maps:
        mapped = {line.split()[-1]: line.split()[1] for line in maps if str(folder) in line}
    assert mapped == {str(path): "r--s" for path in folder.iterdir()} and len(mapped) == 2
    for process in (*together, later):
        process.communicate()
        assert process.returncode == 0


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([".octavo", ".packed"]), st.sampled_from(["flip", "cut", "grow"]), st.data())
def test_a_damaged_file_is_made_again(twins, folder, suffix, harm, data):
    answers(twins[0])
    path = cached(folder, suffix)
    sound = path.read_bytes()
    content = bytearray(sound)
    place = data.draw(st.integers(-300, 300) | st.integers(0, len(content) - 1))
    if harm == "flip":
        content[place] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes({"flip": content, "cut": content[:place], "grow": content + b"x"}[harm])
    answers(twins[0])
    assert cached(folder, suffix).read_bytes() == sound


@pytest.mark.parametrize("suffix", [".octavo", ".packed"])
def test_another_models_sound_file_under_this_ones_name_is_not_used(twins, folder, tmp_path, suffix):
    answers(twins[1])
    other = cached(folder, suffix).read_bytes()
    shutil.rmtree(folder)
    answers(twins[0])
    cached(folder, suffix).write_bytes(other)
    answers(twins[0])


def test_another_build_packs_afresh(twins, monkeypatch, packings):
    answers(twins[0])
    monkeypatch.setattr(packed_cache, "LAYOUT", packed_cache.LAYOUT ^ 1)
    answers(twins[0])
    assert len(packings) == 2


def test_a_damaged_model_is_refused_though_the_cache_has_it_whole(twins, tmp_path):
    answers(twins[0])
    content = bytearray(twins[0][0].read_bytes())
    content[-5] ^= 1
    (tmp_path / "m.octavo").write_bytes(content)
    with pytest.raises(octavo.OctavoError, match="checksum does not match"):
        octavo.load(tmp_path / "m.octavo")
    answers(twins[0])


@pytest.mark.parametrize("obstacle", ["file", "folders"])
def test_a_cache_that_cannot_be_written_is_done_without(twins, folder, obstacle):
    answers(twins[0])
    names = [path.name for path in folder.iterdir()]
    shutil.rmtree(folder)
    if obstacle == "file":
        folder.touch()
    else:
        for name in names:
            (folder / name).mkdir(parents=True)
    answers(twins[0])


def test_a_full_disk_leaves_nothing_behind(twins, folder):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        answers(twins[0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(folder.iterdir())


def test_a_partial_file_is_passed_over_and_removed_once_abandoned(twins, folder):
    answers(twins[0])
    path = cached(folder, ".packed")
    partial = path.rename(f"{path}.0badf00d.partial")
    os.truncate(partial, 1000)
    answers(twins[0])
    assert partial.exists()
    os.utime(partial, (0, 0))
    answers(twins[1])
    assert not partial.exists()


@pytest.mark.parametrize("gigabytes", ["1", "0"])
@pytest.mark.parametrize("fate", ["overwritten", "cut", "renamed over", "removed"])
def test_a_loaded_model_does_not_need_its_file(twins, tmp_path, monkeypatch, gigabytes, fate):
    monkeypatch.setenv("OCTAVO_CACHE_GB", gigabytes)
    path = shutil.copy(twins[0][0], tmp_path / "m.octavo")
    used, unused = octavo.load(path), octavo.load(path)
    used.run(X)
    if fate == "renamed over":
        octavo.load(twins[1][0]).save(path)
    elif fate == "removed":
        path.unlink()
    else:
        path.write_bytes(twins[1][0].read_bytes() if fate == "overwritten" else b"")
    for model in (used, unused):
        assert_same_bits(model.run(X), twins[0][1])
        model.save(tmp_path / "again.octavo")
        assert (tmp_path / "again.octavo").read_bytes() == twins[0][0].read_bytes()
    if fate in ("overwritten", "renamed over"):
        assert_same_bits(octavo.load(path).run(X), twins[1][1])


@pytest.mark.parametrize("suffix", [".octavo", ".packed"])
@pytest.mark.parametrize("harm", ["overwritten", "cut"])
def test_a_mapped_file_that_is_changed_in_place_gives_an_error(twins, folder, tmp_path, suffix, harm):
    model = octavo.load(twins[0][0])
    model.run(X)
    path = cached(folder, suffix)
    os.utime(path, (1, 1))  # a new time alone is no harm
    assert_same_bits(model.run(X), twins[0][1])
    path.write_bytes(bytes(path.stat().st_size if harm == "overwritten" else 0))
    for use in (lambda: model.run(X), lambda: model.save(tmp_path / "again.octavo")):
        with pytest.raises(octavo.OctavoError, match="overwritten while in use"):
            use()
    answers(twins[0])


def test_the_limit_removes_the_least_recently_used(twins, folder, monkeypatch, cli):
    def held():
        return json.loads(cli("cache", "--json").out)

    answers(twins[0])
    (first,) = held()["models"]
    monkeypatch.setenv("OCTAVO_CACHE_GB", str(1.2 * first["bytes"] / 1e9))
    answers(twins[1])
    (second,) = held()["models"]
    assert second["checksum"] != first["checksum"] and held()["bytes"] <= held()["limit_bytes"]
    monkeypatch.setenv("OCTAVO_CACHE_GB", "0.0001")
    answers(twins[0])
    assert [model["checksum"] for model in held()["models"]] == [second["checksum"]]
    monkeypatch.setenv("OCTAVO_CACHE_GB", "plenty")
    with pytest.raises(octavo.OctavoError, match="OCTAVO_CACHE_GB must be a number"):
        octavo.load(twins[0][0])


def test_the_command_shows_and_clears_under_a_running_model(twins, folder, cli):
    assert "holds 0.0 MB" in cli("cache").out
    model = octavo.load(twins[0][0])
    model.run(X)
    (folder / "notes.txt").write_text("not ours")
    assert "Linear" in cli("cache", "show").out and folder.stat().st_mode & 0o077 == 0
    assert "holds 0.0 MB" in cli("cache", "clear").out
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]
    assert_same_bits(model.run(X), twins[0][1])


@pytest.mark.parametrize("suffix", [".octavo", ".packed"])
def test_a_mapped_file_that_is_cut_between_two_prompts_gives_an_error(folder, monkeypatch, suffix):
    monkeypatch.setattr(cache, "_LEAST_MAPPED_BYTES", 1)
    model = octavo.load(V1.with_name("v2") / "llama.octavo")
    assert model.generate(["Once"], max_new_tokens=2)
    cached(folder, suffix).write_bytes(b"")
    with pytest.raises(octavo.OctavoError, match="overwritten while in use"):
        model.generate(["Once"], max_new_tokens=2)
