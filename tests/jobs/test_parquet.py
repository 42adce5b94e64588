"""Values that Parquet holds and Python does not, and files that older readers must open."""

import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from checks import as_lines, from_lines

MOMENT = 1_577_934_245_123_456_789
TIMES = {
    "naive": (pa.timestamp("ns"), MOMENT, "2020-01-02T03:04:05.123456789"),
    "whole": (pa.timestamp("ns"), MOMENT - 123_456_789, "2020-01-02T03:04:05"),
    "zoned": (pa.timestamp("ns", "+01:00"), MOMENT, "2020-01-02T03:04:05.123456789Z"),
    "clock": (pa.time64("ns"), 1, "00:00:00.000000001"),
    "lasted": (pa.duration("ns"), -1_000_000_001, "-PT1.000000001S"),
    "far": (pa.date32(), 2_932_897, "10000-01-01"),
    "nested": (pa.list_(pa.struct({"at": pa.time64("ns")})), [{"at": 1}], [{"at": "00:00:00.000000001"}]),
    "mapped": (pa.map_(pa.string(), pa.time64("ns")), [("at", 1)], [["at", "00:00:00.000000001"]]),
}


@pytest.mark.parametrize("has_pandas", [False, True])
def test_times_are_kept_whole(cli, embedder_file, tmp_path, has_pandas):
    times = {name: pa.array([value, None], kind) for name, (kind, value, _) in TIMES.items()}
    pq.write_table(pa.table({"text": ["a", "b"], **times}), tmp_path / "in.parquet")
    (tmp_path / "pandas.py").write_text("raise ImportError")
    without_pandas = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    for output in ("out.parquet", "out.jsonl"):
        command = ["run", embedder_file, tmp_path / "in.parquet", "--keep", ",".join(TIMES), "-o", tmp_path / output]
        if has_pandas:
            cli(*command)
        else:
            subprocess.run([sys.executable, "-m", "octavo", *command], env=without_pandas, check=True)
    kept, given = (pq.read_table(tmp_path / name, columns=list(TIMES)) for name in ("out.parquet", "in.parquet"))
    assert kept.equals(given)
    first, second = from_lines((tmp_path / "out.jsonl").read_text())
    for name, (kind, _, text) in TIMES.items():
        assert second[name] is None
        if not (has_pandas and (pa.types.is_timestamp(kind) or pa.types.is_duration(kind))):  # those it prints itself
            assert first[name] == text
    assert first["naive"].endswith(".123456789")


def test_shards_times_take_the_finest_unit(cli, embedder_file, tmp_path):
    for unit in ("ms", "ns"):
        pq.write_table(pa.table({"text": ["a"], "at": pa.array([1], pa.timestamp(unit))}), tmp_path / f"{unit}.parquet")
    cli("run", embedder_file, tmp_path, "--keep", "at", "-o", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["at"].cast("int64").to_pylist() == [1_000_000, 1]


@pytest.mark.parametrize(("last", "kind"), [("b", pa.list_(pa.float32(), 48)), (5, pa.list_(pa.float32()))])
def test_no_list_of_fixed_size_is_null(cli, embedder, embedder_file, tmp_path, last, kind):
    """pyarrow up to 25 cannot read one."""
    cli(
        "run",
        embedder_file,
        "-",
        "--on-error",
        "-o",
        tmp_path / "a.parquet",
        stdin=as_lines([{"text": "a"}, {"text": last}]),
    )
    vectors = pq.read_table(tmp_path / "a.parquet")["embedding"]
    assert vectors.type == kind and vectors.null_count == (last == 5)
    assert vectors[0].as_py() == embedder.predict(["a"])[0].tolist()


@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: {"n": [value]}], ids=["plain", "nested"])
@pytest.mark.parametrize("gap", [0, 1100])
@pytest.mark.parametrize("step", [1, -1])
def test_large_ids_are_not_rounded_for_a_nan(cli, embedder_file, tmp_path, wrap, gap, step):
    rows = [{"text": "", "id": wrap(value)} for value in (2**62 + 1, *[1] * gap, float("nan"))][::step]
    told = cli("run", embedder_file, "-", "--keep", "id", "-o", tmp_path / "a.parquet", stdin=as_lines(rows))
    assert told.err.count("\n") == 1 and "written as text" in told.err
    first, *_, last = pq.read_table(tmp_path / "a.parquet")["id"].to_pylist()[::step]
    assert (json.loads(first), last and json.loads(last)) == (wrap(2**62 + 1), wrap(None))
