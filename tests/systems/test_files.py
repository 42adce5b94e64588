"""Windows will not remove or replace a file that is open or mapped, nor open some a second time."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from releases.fixtures import PREDICTIONS, V1, assert_recorded_predictions

import octavo
from octavo.jobs.workspace import workspace_for
from octavo.support import atomic, cache

EMBEDDER = V1 / "embedder.octavo"


@pytest.fixture(autouse=True)
def small_files_are_mapped(monkeypatch):
    monkeypatch.setattr(cache, "_LEAST_MAPPED_BYTES", 0)


def test_a_model_goes_on_while_its_file_is_replaced_and_its_cache_cleared(command):
    model = octavo.load(shutil.copy(EMBEDDER, "模型.octavo"))
    assert_recorded_predictions(model, "embedder")
    octavo.load(V1 / "tagger.octavo").save("模型.octavo")
    command("cache", "clear")
    assert_recorded_predictions(model, "embedder")
    assert_recorded_predictions(octavo.load("模型.octavo"), "tagger")


def test_a_damaged_cache_file_is_written_again(command):
    command("run", EMBEDDER, "--text", "a")
    sound = {file.path: file.path.read_bytes() for file in cache.listing() if file.path.suffix == ".octavo"}
    ((path, content),) = sound.items()
    path.chmod(0o644)
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert_recorded_predictions(octavo.load(EMBEDDER), "embedder")
    assert path.read_bytes() == content


def test_saving_waits_for_a_reader_of_the_old_file():
    model = octavo.load(EMBEDDER)
    with open(shutil.copy(V1 / "tagger.octavo", "model.octavo"), "rb") as reader:
        threading.Timer(0.5, reader.close).start()
        model.save("model.octavo")
    assert_recorded_predictions(octavo.load("model.octavo"), "embedder")


def test_a_file_that_stays_open_is_replaced_or_left_whole_with_the_reason():
    (target := Path("kept.txt")).write_text("old")
    with target.open():
        try:
            with atomic.replacing(target) as temporary:
                temporary.write_text("new")
        except octavo.OctavoError as error:
            assert os.name == "nt" and "another program has it open" in str(error) and target.read_text() == "old"
        else:
            assert target.read_text() == "new"
    assert os.listdir() == ["kept.txt"]


def test_a_read_only_file_leaves_nothing_behind():
    (target := Path("kept.txt")).write_text("old")
    target.chmod(0o444)
    with atomic.replacing(target) as temporary:
        temporary.write_text("new")
    assert (os.listdir(), target.read_text(), target.stat().st_mode & 0o222) == (["kept.txt"], "new", 0)


def test_an_empty_folder_may_be_filled():
    (target := Path("pruned")).mkdir()
    with atomic.new_folder(target) as temporary:
        (temporary / "config.json").touch()
    assert (os.listdir(), os.listdir(target)) == (["pruned"], ["config.json"])


def test_a_job_writes_typed_items_and_a_pattern_of_files_and_leaves_only_its_output(command):
    texts, vectors = (PREDICTIONS["embedder"][part] for part in ("items", "results"))
    Path("données").mkdir()
    for index, text in enumerate(texts):
        Path(f"données/{index}.jsonl").write_bytes(json.dumps({"text": text}).encode() + b"\r\n")
    for arguments, expected in ((["--text", texts[0]], vectors[:1]), ([Path("données/*.jsonl")], vectors)):
        command("run", EMBEDDER, *arguments, "-o", "out.jsonl")
        found = [json.loads(line)["embedding"] for line in Path("out.jsonl").read_bytes().splitlines()]
        assert found == [pytest.approx(vector, rel=1e-7) for vector in expected]
        assert sorted(os.listdir()) == ["cache", "données", "out.jsonl"]


def test_a_second_job_cannot_write_the_same_output(command):
    with workspace_for(Path("out.jsonl")):
        assert "another job" in command("run", EMBEDDER, "--text", "a", "-o", "out.jsonl", status=2)
    assert os.listdir() == ["cache"]


def test_a_job_whose_data_changes_under_it_says_so_and_keeps_nothing(monkeypatch):
    from octavo.cli import app
    from octavo.jobs.journal import Journal

    (data := Path("in.txt")).write_text("a cat\n")
    monkeypatch.setattr(Journal, "replay", lambda _: [os.utime(data, (0, 0))][:0])
    with pytest.raises(octavo.OctavoError, match="the data changed"):
        app(["run", str(EMBEDDER), "in.txt", "-o", "out.jsonl"])
    assert sorted(os.listdir()) == ["cache", "in.txt"]


def test_a_whole_path_to_nothing_is_not_taken_for_a_name_on_the_hub(folder):
    with pytest.raises(octavo.OctavoError, match="there is no file"):
        octavo.load(folder / "missing.octavo")
