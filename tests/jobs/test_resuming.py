import os
import subprocess
import sys
import time

import pytest
import tiny
from checks import as_lines

from octavo.jobs import work, workspace

ROWS = [{"id": index, "text": f"{text} {index}"} for index, text in enumerate(tiny.TEXTS * 60)]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "in.jsonl").write_text(as_lines(ROWS))
    return tmp_path / "in.jsonl"


class Scoring:
    """Counts the rows that are scored, and interrupts the job after `most` of them."""

    def __init__(self, score):
        self.score, self.rows, self.most = score, 0, None

    def __call__(self, model, items, options):
        if self.most is not None and self.rows >= self.most:
            self.most = None
            raise KeyboardInterrupt
        self.rows += len(items)
        return self.score(model, items, options)


@pytest.fixture
def scoring(monkeypatch):
    monkeypatch.setattr(work, "score", counted := Scoring(work.score))
    return counted


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv", ".npy"])
def test_a_resumed_job_writes_the_same_bytes_and_repeats_no_work(cli, embedder_file, data, scoring, suffix):
    command = ["run", embedder_file, data, *([] if suffix == ".npy" else ["--keep", "id"]), "-o"]
    out, whole = data.with_name(f"out{suffix}"), data.with_name(f"whole{suffix}")
    scoring.most = 100
    cli(*command, out, status=130)
    assert not out.exists()
    assert "resuming after 160 of 420" in cli(*command, out, "--threads", 1).err
    assert scoring.rows == len(ROWS)
    cli(*command, whole)
    assert out.read_bytes() == whole.read_bytes()
    assert not list(data.parent.glob(".*"))


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: data[:-5] + b"\0" * 99])
def test_a_torn_entry_is_done_again(cli, embedder_file, data, scoring, damage):
    out, scoring.most = data.with_name("out.jsonl"), 100
    cli("run", embedder_file, data, "-o", out, status=130)
    (journal,) = data.parent.glob(".*/*")
    journal.write_bytes(damage(journal.read_bytes()))
    assert "resuming after 32 " in cli("run", embedder_file, data, "-o", out).err
    assert out.read_text() == cli("run", embedder_file, data).out


@pytest.mark.parametrize("change", ["model", "option", "data"])
def test_it_never_resumes_another_job(cli, folders, embedder_file, data, scoring, change):
    out, scoring.most = data.with_name("out.jsonl"), 100
    cli("run", embedder_file, data, "-o", out, status=130)
    if change == "data":  # of the same size and date
        before = data.stat()
        data.write_text(data.read_text().replace("cat", "dog", 1))
        os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    model = folders.compiled_file("embedder", "float") if change == "model" else embedder_file
    command = ["run", model, data, *(["--prompt-name", "query"] if change == "option" else [])]
    assert "starts afresh" in cli(*command, "-o", out).err
    assert out.read_text() == cli(*command).out


def test_data_that_changes_under_a_job_is_an_error(cli, embedder_file, data, monkeypatch):
    def score(*arguments, real=work.score):
        data.write_text(as_lines(ROWS[:-1]))
        return real(*arguments)

    monkeypatch.setattr(work, "score", score)
    assert "changed while" in cli("run", embedder_file, data, "-o", data.with_name("out.jsonl"), status=2).err
    assert list(data.parent.iterdir()) == [data]


def test_two_jobs_cannot_write_one_file(cli, embedder_file, data):
    with workspace.workspace_for(data.with_name("out.jsonl")):
        assert "another job" in cli("run", embedder_file, data, "-o", data.with_name("out.jsonl"), status=2).err


def test_a_killed_process_resumes(cli, embedder_file, tmp_path):
    (tmp_path / "in.jsonl").write_text(as_lines(ROWS * 20))
    command = ["run", embedder_file, tmp_path / "in.jsonl", "--keep", "id", "--threads", 1]
    with subprocess.Popen(
        [sys.executable, "-m", "octavo", *map(str, command), "-o", tmp_path / "out.jsonl"]
    ) as process:
        while not any(journal.stat().st_size > 20_000 for journal in tmp_path.glob(".*/*.journal")):
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert "resuming" in cli(*command, "-o", tmp_path / "out.jsonl").err
    assert (tmp_path / "out.jsonl").read_text() == cli(*command).out
