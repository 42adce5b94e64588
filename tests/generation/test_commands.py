"""`octavo generate`, `octavo chat`, and exports that generate."""

import csv
import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import tiny_generators as tiny
import transformers
from checks import as_lines, from_lines
from pyarrow import parquet

import octavo
from octavo.jobs import work

FLAGS = ("--max-new-tokens", 6, "--temperature", 0.9, "--seed", 4)
OPTIONS = {"max_new_tokens": 6, "do_sample": True, "temperature": 0.9, "seed": 4}


def test_typed_prompts_and_rows_of_every_kind(generators, cli, tmp_path):
    file, model = generators.file(), generators.model()
    assert from_lines(cli("generate", file, "--text", "x", "--text", "y", *FLAGS).out) == model.generate(
        ["x", "y"], **OPTIONS
    )
    printed = cli("generate", file, "--text", "Hi", "--system", "Be brief.", "--logprobs", *FLAGS).out
    assert from_lines(printed) == model.generate([tiny.CHAT], logprobs=True, **OPTIONS)

    rows = [{"text": "x"}, {"prompt": [5, 6]}, {"messages": tiny.CHAT}, {"text": "long " * 900}, {"other": 1}]
    rows.append({"prompt": "x", "text": "its answer"})
    found = from_lines(cli("generate", file, "-", "--on-error", *FLAGS, stdin=as_lines(rows)).out)
    assert [row["text"] for row in found] == [
        one["text"] for one in model.generate(["x", [5, 6], tiny.CHAT], **OPTIONS)
    ] + [None] * 3
    assert "takes at most" in found[3]["error"] and "no text" in found[4]["error"] and "--column" in found[5]["error"]
    assert "schema" in cli("generate", file, "--text", "x", "--on-error", "--json-schema", '{"type": 3}', status=2).err

    with (tmp_path / "in.csv").open("w", encoding="utf-8-sig", newline="") as table:
        csv.writer(table).writerows([["id", "messages"], ["a", json.dumps(tiny.CHAT)]])
    (tmp_path / "schema.json").write_text('{"type": "boolean"}', encoding="utf-16")
    cli(
        "generate",
        file,
        tmp_path / "in.csv",
        "-o",
        tmp_path / "out.json",
        "--keep",
        "id",
        "--json-schema",
        tmp_path / "schema.json",
    )
    (row,) = json.loads((tmp_path / "out.json").read_text())
    assert row["id"] == "a" and row["text"] in ("true", "false")


def test_a_job_resumes(generators, cli, tmp_path, monkeypatch):
    texts, scored = [f"prompt {number}" for number in range(40)], []
    (tmp_path / "in.jsonl").write_text(as_lines([{"text": text} for text in texts]))
    command = "generate", generators.file(), tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", *FLAGS

    def score(self, model, items, real=work.Generating.score):
        scored.append(len(items))
        if scored == [16, 24]:
            raise OSError("the power failed")
        return real(self, model, items)

    monkeypatch.setattr(work.Generating, "score", score)
    cli(*command, status=2)
    cli(*command)
    assert sum(scored[2:]) == 24
    assert from_lines((tmp_path / "out.jsonl").read_text("utf-8")) == generators.model().generate(texts, **OPTIONS)


@pytest.mark.slow
def test_a_job_runs_on_ray(generators, tmp_path):
    (tmp_path / "in.jsonl").write_text(as_lines([{"text": text} for text in tiny.TEXTS * 6]))
    command = "generate", generators.file(), tmp_path / "in.jsonl", "-o", tmp_path / "out.parquet", "--ray", *FLAGS
    subprocess.run([sys.executable, "-m", "octavo", *map(str, command)], check=True)
    assert parquet.read_table(tmp_path / "out.parquet").to_pylist() == generators.model().generate(
        tiny.TEXTS * 6, **OPTIONS
    )


def test_a_chat_remembers_what_fits(generators, cli, embedder_file):
    model, turns, answers = generators.model(), [tiny.CHAT[0]], []
    for line in ("Hi", "And then?"):
        turns.append({"role": "user", "content": line})
        answers.append(model.generate([turns], **OPTIONS)[0]["text"])
        turns.append({"role": "assistant", "content": answers[-1]})
    printed = cli("chat", generators.file(), "--system", "Be brief.", *FLAGS, stdin="Hi\n\nAnd then?\n")
    assert printed.out == "".join(f"{answer}\n" for answer in answers)
    assert "forgets its start" in cli("chat", generators.file(), *FLAGS, stdin=f"{'x' * 300}\n" * 2).err
    assert "cannot generate" in cli("chat", embedder_file, status=2).err


def test_an_onnx_export_generates_from_its_own_files(generators, cli, tmp_path):
    cli("export", generators.file(), "--to", "onnx", "--generate", "-o", tmp_path / "model.onnx")
    tokenizer, session = (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
    )
    assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == tiny.END
    past = {one.name: np.zeros((1, 0, one.shape[2]), np.float32) for one in session.get_inputs()[1:]}
    new, tokens = tokenizer.apply_chat_template(tiny.CHAT, add_generation_prompt=True)["input_ids"], []
    for _ in range(20):
        logits, *present = session.run(None, {"input_ids": np.array([new]), **past})
        past, new = dict(zip(past, present, strict=True)), [int(logits.argmax())]
        tokens += new
    assert logits.shape == (1, len(tokenizer))
    assert tokens == generators.model().generate([tiny.CHAT], eos_token_id=[])[0]["token_ids"]


@pytest.mark.parametrize(
    ("kind", "recipe", "to", "least"),
    [
        ("t5", "float", "onnx", 90),
        pytest.param("llama", "int8", "executorch", 25, marks=pytest.mark.slow),
    ],
)
def test_an_export_runs_twenty_tokens_in_its_runtime(generators, tmp_path, kind, recipe, to, least):
    path = tmp_path / ("model.onnx" if to == "onnx" else "model.pte")
    report = generators.model(kind, recipe).export(path, to, generate=True, quiet=True)
    assert report.checked_on == "20 new tokens" and report.sqnr > least
    assert (tmp_path / "model.encoder.onnx").exists() == (kind == "t5")


def test_exports_that_cannot_generate(generators, embedder, tmp_path):
    with pytest.raises(octavo.OctavoError, match="cannot generate"):
        generators.model().export(tmp_path / "engine", "neural-engine", generate=True)
    with pytest.raises(octavo.OctavoError, match="cannot generate"):
        embedder.export(tmp_path / "model.onnx", "onnx", generate=True)
    assert generators.model("t5").export(tmp_path / "encoder.onnx", "onnx", quiet=True).sqnr > 90
