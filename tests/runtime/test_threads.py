import os
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from checks import assert_same_bits

import octavo
from octavo import _core
from octavo.support import system


def in_new_process(model_file, script, **environment):
    """A process of its own has no threads but those that Octavo starts."""
    prelude = f"import os, sys, time, octavo\nPATH = {str(model_file)!r}\nTEXTS = {tiny.TEXTS!r}\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(script)],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


SPLIT_HIERARCHIES = {"proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/jobs/ours\n3:memory:/other\n0::/unified\n"}


def cfs_quota(group, cpus):
    folder = f"sys/fs/cgroup/{group}"
    return {f"{folder}/cpu.cfs_quota_us": f"{cpus * 100000}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"sys/fs/cgroup/cpu.max": "200000 100000\n"}, 2),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "0::/pod/box\n",
                "sys/fs/cgroup/pod/cpu.max": "300000 100000",
                "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
            },
            3,
        ),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000\n", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}, 64),
        (SPLIT_HIERARCHIES | cfs_quota("cpu,cpuacct/other", 1), 64),
        (SPLIT_HIERARCHIES | cfs_quota("cpu,cpuacct/other", 1) | cfs_quota("cpu,cpuacct/jobs/ours", 5), 5),
        (SPLIT_HIERARCHIES | cfs_quota("cpu/jobs", 4) | cfs_quota("cpu/unified", 1), 4),
        (SPLIT_HIERARCHIES | cfs_quota("cpu,cpuacct", 3), 3),  # a container has its own group mounted as the root
    ],
)
def test_threads_follow_the_cgroup_quota(embedder_file, tmp_path, monkeypatch, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert octavo.load(embedder_file).threads == expected


def test_one_allowed_cpu_means_one_thread_for_engine_and_tokenizer(embedder_file):
    script = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        model = octavo.load(PATH)
        print(len(model.predict(TEXTS * 100)), model.threads, len(os.listdir("/proc/self/task")))
    """
    assert in_new_process(embedder_file, script) == ["700", "1", "1"]


def test_models_share_one_pool_which_sleeps_when_idle(embedder_file):
    script = """
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # a call gets all of more threads than CPUs
        for _ in range(3):
            octavo.load(PATH, threads=3).predict(TEXTS)
        def states():
            others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            return [open(f"/proc/self/task/{task}/stat").read().rpartition(")")[2].split()[0] for task in others]
        while set(states()) != {"S"}:
            time.sleep(0.01)
        print(*states())
    """
    assert in_new_process(embedder_file, script) == ["S", "S"]


def test_forked_children_run_while_the_parent_is_busy(embedder_file):
    script = """
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        model = octavo.load(PATH, threads=4)
        answer = lambda: b"".join(vector.tobytes() for vector in model.predict(TEXTS))
        expected = answer()
        busy = threading.Thread(target=lambda: [answer() for _ in range(100)])
        busy.start()
        children = []
        for _ in range(3):
            if not (child := os.fork()):
                os._exit(answer() != expected)
            children.append(child)
        print(answer() == expected, *(os.waitpid(child, 0)[1] for child in children))
        busy.join()
    """
    assert in_new_process(embedder_file, script) == ["True", "0", "0", "0"]


def test_the_process_exits_cleanly_while_a_daemon_thread_is_in_a_call(embedder_file):
    script = """
        import threading
        model = octavo.load(PATH)
        def work():
            while True:
                model.run({"input_ids": [[7] * 90] * 64})
        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.2)
        print("done")
    """
    assert in_new_process(embedder_file, script) == ["done"]


def test_a_pickled_model_runs_in_a_spawned_process(embedder, embedder_file):
    script = """
        import multiprocessing
        model = octavo.load(PATH)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(model.predict, (TEXTS,))[0].tobytes() == model.predict(TEXTS)[0].tobytes())
    """
    assert in_new_process(embedder_file, script) == ["True"]
    assert_same_bits(pickle.loads(pickle.dumps(embedder)).predict(tiny.TEXTS), embedder.predict(tiny.TEXTS))


def test_eight_threads_share_one_model_with_different_lengths(embedder):
    def call(number):
        return embedder.predict(tiny.TEXTS[2:5], max_length=4 + number % 23)

    expected = [call(number) for number in range(23)]
    with ThreadPoolExecutor(8) as pool:
        for number, found in enumerate(pool.map(call, range(1600))):
            assert_same_bits(found, expected[number % 23])


def test_running_imports_neither_torch_nor_transformers(embedder_file):
    script = """
        octavo.load(PATH).predict(TEXTS)
        import octavo.cli
        print("loaded:", *{"torch", "transformers", "huggingface_hub", "ml_dtypes"} & set(sys.modules))
    """
    assert in_new_process(embedder_file, script) == ["loaded:"]


def test_compiling_without_torch_says_what_to_install(embedder_file):
    script = """
        sys.modules["torch"] = None
        try:
            octavo.compile("any/model")
        except octavo.OctavoError as error:
            print(error)
    """
    assert '".[torch]"' in in_new_process(embedder_file, script)


def test_an_instruction_set_that_is_absent_or_unknown_is_an_error(embedder_file, monkeypatch):
    monkeypatch.setattr(_core, "instruction_sets", lambda: [("avx512vnni", False), ("portable", True)])
    for name, message in (("avx512vnni", "this CPU lacks"), ("sse9", "unknown instruction set")):
        monkeypatch.setenv("OCTAVO_ISA", name)
        with pytest.raises(octavo.OctavoError, match=message):
            octavo.load(embedder_file)
