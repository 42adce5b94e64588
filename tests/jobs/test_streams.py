"""The real process, with its standard streams where a shell can put them."""

import os
import shlex
import subprocess
import sys

import pytest
from checks import as_lines, from_lines

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a shell and /dev/full")


@pytest.fixture
def shell(embedder_file, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_text(as_lines(["a cat", 5, *["a dog"] * 200]))

    def run(line):
        line = line.replace("octavo", f"{shlex.quote(sys.executable)} -m octavo").replace("MODEL", str(embedder_file))
        return subprocess.run(["sh", "-c", line], cwd=tmp_path, capture_output=True, text=True, timeout=60)

    return run


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("octavo run MODEL in > in/results.jsonl", "standard output is also an input"),
        ("octavo run MODEL - < in/a.jsonl >> in/a.jsonl", "standard output is also an input"),
        ("octavo run MODEL --text a > /dev/full", "cannot write to standard output: No space"),
        ("octavo inspect MODEL --json >&-", "cannot write to standard output"),
        ("octavo run MODEL - <&-", "cannot read standard input"),
    ],
)
def test_a_stream_that_cannot_be_used_is_one_message(shell, line, message):
    done = shell(line)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and message in done.stderr


@pytest.mark.parametrize("streams", ["2>&- >&-", "2> /dev/full"])
def test_a_job_does_not_need_its_messages(shell, tmp_path, streams):
    assert shell(f"octavo run MODEL in --on-error -o out.jsonl {streams}").returncode == 0
    assert len(from_lines((tmp_path / "out.jsonl").read_text())) == 202


def test_a_job_that_runs_out_of_room_says_so_and_resumes(shell, cli, embedder_file, tmp_path):
    (tmp_path / "in/a.jsonl").write_text(as_lines(f"a cat {index}" for index in range(200)))
    done = shell("ulimit -f 40; octavo run MODEL in -o out.parquet")
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "cannot write out.parquet" in done.stderr
    assert "resuming" in cli("run", embedder_file, tmp_path / "in", "-o", tmp_path / "out.parquet").err


def test_a_reader_that_stops_early_is_no_failure(shell):
    assert shell("{ octavo run MODEL in --on-error; echo status $? >&2; } | true").stderr.endswith("status 0\n")


def test_a_shard_that_starts_empty_is_not_read_once_it_fills(shell, tmp_path):
    done = shell(": > in/z.jsonl; octavo run MODEL in --on-error --keep text | tee in/z.jsonl")
    assert len(from_lines(done.stdout)) == 202
