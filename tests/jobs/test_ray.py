import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tiny
from checks import as_lines, assert_same_bits

import octavo
from octavo.jobs.on_ray import LOCAL_ENVIRONMENT

ROWS = [{"id": index, "text": f"{text} {index}"} for index, text in enumerate(tiny.TEXTS * 4000)]
ROWS[500]["text"] = None

_TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, object_store_memory=100 << 20, include_dashboard=False)
print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in cluster.list_all_nodes()), flush=True)
sys.stdin.read()
cluster.shutdown()
"""
# Most versions of Ray Data fail under Ray Client, so a job must not need it.
_WITHOUT_RAY_DATA = "import sys; sys.modules['ray.data'] = None; from octavo.cli import main; main()"
_MAP_BATCHES = """
import sys, numpy, octavo, ray
ray.init(sys.argv[1])
mapped = ray.data.from_items([{"body": "a cat"}, {"body": "a dog"}]).map_batches(
    octavo.BatchPredictor, fn_constructor_args=(sys.argv[2], "body"), compute=ray.data.ActorPoolStrategy(size=1)
)
numpy.save(sys.argv[3], [row["embedding"] for row in sorted(mapped.take_all(), key=lambda row: row["body"])])
"""


def python(*arguments, **options):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=os.environ | LOCAL_ENVIRONMENT, text=True, **options
    )


@pytest.fixture(scope="module")
def cluster():
    """Its address, and the process of each node."""
    with python("-c", _TWO_NODES, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        address, *nodes = process.stdout.readline().split()
        assert address.startswith("127.0.0.1:")
        yield address, nodes


def scoring_workers(node):
    try:
        children = " ".join(path.read_text() for path in Path(f"/proc/{node}/task").glob("*/children")).split()
        return [int(pid) for pid in children if b"_score_block" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    except OSError:  # one has just ended
        return []


@pytest.mark.slow
def test_two_nodes_give_the_local_output_though_a_worker_is_killed(cli, cluster, embedder_file, tmp_path):
    (tmp_path / "in.jsonl").write_text(as_lines(ROWS))
    address, nodes = cluster
    command = ["run", embedder_file, tmp_path / "in.jsonl", "--keep", "id", "--on-error"]
    with python("-c", _WITHOUT_RAY_DATA, *command, "--ray", address, "-o", tmp_path / "ray.parquet") as job:
        for node in nodes:  # so each of them is seen to work
            while not (
                any(path.stat().st_size for path in tmp_path.glob(".*/*.journal")) and (busy := scoring_workers(node))
            ):
                assert job.poll() is None
                time.sleep(0.01)
        os.kill(busy[0], signal.SIGKILL)
    assert job.returncode == 0
    cli(*command, "-o", tmp_path / "local.parquet")
    assert (tmp_path / "ray.parquet").read_bytes() == (tmp_path / "local.parquet").read_bytes()


@pytest.mark.slow
def test_the_callable_works_in_map_batches(cluster, embedder, embedder_file, tmp_path):
    assert python("-c", _MAP_BATCHES, cluster[0], embedder_file, tmp_path / "found.npy").wait() == 0
    assert_same_bits(np.load(tmp_path / "found.npy"), embedder.predict(["a cat", "a dog"]))


@pytest.mark.slow
def test_with_no_address_it_starts_a_local_ray(cli, embedder_file, tmp_path):
    (tmp_path / "in.jsonl").write_text(as_lines(ROWS[:300]))
    found, _ = python(
        "-m", "octavo", "run", embedder_file, "--ray", tmp_path / "in.jsonl", stdout=subprocess.PIPE
    ).communicate()
    assert found == cli("run", embedder_file, tmp_path / "in.jsonl").out


def test_the_callable_keeps_the_batchs_columns(folders):
    model = folders.compiled("reranker")
    batch = {"q": np.array(["who?", "where?"]), "doc": ["a cat", "lyon"], "score": [1, 2]}
    found = octavo.BatchPredictor(model, ["q", "doc"])(batch)
    assert list(found) == ["q", "doc", "input_score", "score"] and found["input_score"] == [1, 2]
    assert [{"score": score} for score in found["score"]] == model.predict([("who?", "a cat"), ("where?", "lyon")])
    with pytest.raises(octavo.OctavoError, match="unknown column 'text'"):
        octavo.BatchPredictor(model)(batch)
