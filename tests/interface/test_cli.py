import json
import subprocess
import sys

import numpy as np
import pytest
import scipy.stats
import tiny
import torch
from checks import as_lines, assert_same_bits, from_lines

import octavo


def test_compile_reports_size_speed_and_noise(cli, folders, tmp_path):
    target = tmp_path / "model.octavo"
    printed = cli("compile", folders.folder("base"), "-o", target, "--prompts", "query=query: ", "--max-length", 20).out
    assert all(word in printed for word in (" MB", "x over PyTorch", " dB"))
    summary = json.loads(cli("inspect", target, "--json").out)
    assert (summary["prompts"], summary["max_length"], summary["normalized"]) == ({"query": "query: "}, 20, False)
    assert summary["bytes"] == target.stat().st_size and 25 < summary["sqnr"] < 60


def test_a_missed_budget_is_status_1_lists_the_worst_layers_and_writes_nothing(cli, folders, tmp_path):
    data = as_lines({"text": "where?", "text_pair": text} for text in tiny.TEXTS)
    captured = cli(
        "compile",
        folders.folder("reranker"),
        "-o",
        tmp_path / "m",
        "--calibration",
        "-",
        "--min-sqnr",
        90,
        "--json",
        status=1,
        stdin=data,
    )
    report = json.loads(captured.out)
    assert report["sqnr"] < 90 and report["file"] is None and "below --min-sqnr" in captured.err
    assert len(report["noisiest_layers"]) == 5 and all(name.startswith("bert.") for name in report["noisiest_layers"])
    assert not list(tmp_path.iterdir())


def test_run_gives_exactly_what_predict_does(cli, embedder, embedder_file, tmp_path):
    texts = tiny.TEXTS * 50
    (tmp_path / "in.jsonl").write_text(as_lines({"text": text, "id": 1} for text in texts))
    assert (
        cli("run", embedder_file, tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--prompt-name", "query").out
        == ""
    )
    found = np.array([row["embedding"] for row in from_lines((tmp_path / "out.jsonl").read_text())], np.float32)
    assert_same_bits(found, embedder.predict(texts, prompt_name="query"))


@pytest.mark.parametrize(
    ("kind", "flags", "item", "options", "key"),
    [
        ("classifier", ["--text", "a cat"], "a cat", {}, None),
        ("classifier", ["--text", "a cat", "--top-k", "all"], "a cat", {"top_k": None}, "labels"),
        ("reranker", ["--text", "who?", "--text-pair", "a cat"], ("who?", "a cat"), {}, None),
        ("answerer", ["--question", "who?", "--context", "a cat"], {"question": "who?", "context": "a cat"}, {}, None),
        ("tagger", ["--text", "a cat in lyon"], "a cat in lyon", {}, "entities"),
        ("masked", ["--text", "a [MASK]", "--top-k", "2"], "a [MASK]", {"top_k": 2}, "labels"),
    ],
)
def test_run_writes_an_object_for_every_task(cli, folders, kind, flags, item, options, key):
    (expected,) = folders.compiled(kind).predict([item], **options)
    assert from_lines(cli("run", folders.compiled_file(kind, "float"), *flags).out) == [
        {key: expected} if key else expected
    ]


def test_a_bad_row_names_its_line_and_leaves_the_old_output(cli, embedder_file, tmp_path):
    (tmp_path / "out.jsonl").write_text("old")
    data = as_lines([{"text": "cat"}] * 600 + [{"text": 5}])
    assert (
        "standard input, line 601"
        in cli("run", embedder_file, "-", "-o", tmp_path / "out.jsonl", stdin=data, status=2).err
    )
    assert (tmp_path / "out.jsonl").read_text() == "old"


def test_run_never_overwrites_one_of_its_inputs(cli, embedder_file, tmp_path):
    (tmp_path / "a.jsonl").write_text('"cat"')
    assert "is also an input" in cli("run", embedder_file, tmp_path, "-o", tmp_path / "a.jsonl", status=2).err


def test_eval_gives_each_tasks_metric(cli, folders):
    def scores(kind, rows):
        return json.loads(cli("eval", folders.compiled_file(kind, "float"), "-", "--json", stdin=as_lines(rows)).out)

    texts = tiny.TEXTS[2:6]
    classifier = folders.compiled("classifier")
    best = [result["label"] for result in classifier.predict(texts)]
    labels = [best[0], classifier.labels.index(best[1]), best[2].upper(), (classifier.labels.index(best[3]) + 1) % 3]
    assert (
        scores("classifier", [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)])[
            "accuracy"
        ]
        == 75
    )

    vectors, given = folders.compiled("embedder").predict(["cat", *texts]), [1, 3, 3, 0]
    expected = scipy.stats.spearmanr([vectors[0] @ vector for vector in vectors[1:]], given).statistic
    rows = [{"text": "cat", "text_pair": text, "score": score} for text, score in zip(texts, given, strict=True)]
    assert scores("embedder", rows)["spearman"] == pytest.approx(100 * expected)
    assert scores("embedder", [{"question": text, "context": text} for text in texts])["ndcg_at_10"] == 100

    rows = [
        {"question": "who?", "context": "dog", "answers": answers}
        for answers in (["cat", "The dog!"], ["big dog"], ["cat"])
    ]
    found = scores("answerer", rows)
    assert (found["f1"], found["exact_match"]) == pytest.approx((100 * (1 + 2 / 3) / 3, 100 / 3))

    words = ["the", "cat", "sat", "in", "lyon", "on", "a", "mat"]
    text, tags = " ".join(words), ["O"] * len(words)
    entities = folders.compiled("tagger").predict([text], aggregation="first")[0]
    for entity in entities[1:]:
        for place in range(first := text[: entity["start"]].count(" "), text[: entity["end"]].count(" ") + 1):
            tags[place] = f"{'B' if place == first else 'I'}-{entity['entity_group']}"
    assert scores("tagger", [{"tokens": words, "tags": tags}])["f1"] == pytest.approx(
        200 * (len(entities) - 1) / (2 * len(entities) - 1)
    )


def test_inspect_shows_the_layers_the_graph_and_the_plan(cli, embedder_file):
    assert "Padding is skipped" in cli("inspect", embedder_file, "--plan").out
    part = ["--module", "encoder.layer.1.intermediate"]
    layers = json.loads(cli("inspect", embedder_file, "--layers", *part, "--json").out)["layers"]
    assert [(layer["family"], layer["runs_as"]) for layer in layers] == [("linear", "int8"), ("activation", "float")]
    listing = cli("inspect", embedder_file, "--layers").out
    assert "weight=int8:channel" in listing and "float, coarse gelu" in listing
    header, *rows = cli("inspect", embedder_file, "--graph", *part).out.splitlines()
    assert header.split() == ["opcode", "name", "target", "args", "kwargs"]
    assert "octavo.coarse" in rows[-1] and sum("'int8:channel'" in row for row in rows) == 1


def test_inspect_prints_the_graph_without_pytorch(embedder_file):
    script = "import sys; sys.modules['torch'] = None; from octavo.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "inspect", embedder_file, "--graph"], capture_output=True)
    assert done.returncode == 0 and b"octavo.dequantize" in done.stdout


def test_a_recipe_file_is_followed_and_what_it_emulates_and_clips_is_shown(cli, folders, tmp_path):
    (tmp_path / "r.yaml").write_text("base: int8-static\nrules:\n- {module: '*.1.output.dense', weight: mxfp8}")
    options = ["--recipe", tmp_path / "r.yaml", "--calibration", "-", "-o", tmp_path / "m"]
    printed = cli("compile", folders.folder("base"), *options, stdin=as_lines(tiny.TEXTS)).out
    assert "Clipped" in printed and "Emulated" in printed
    assert json.loads(cli("inspect", tmp_path / "m", "--json").out)["emulated"] == ["encoder.layer.1.output.dense"]
    assert "weight=mxfp8_e4m3 (emulated)" in cli("inspect", tmp_path / "m", "--layers").out


def test_a_model_with_no_task_runs_on_raw_rows_and_its_plan_says_why_it_is_padded(cli, tmp_path):
    module = torch.nn.Linear(2, 1)
    octavo.compile(module, (torch.ones(1, 2),), recipe="float").save(tmp_path / "m")
    (found,) = from_lines(cli("run", tmp_path / "m", "-", stdin='{"input": [[0, 0]]}').out)
    assert found == {"output": [module.bias.tolist()]}
    assert "Runs padded, because it has no attention" in cli("inspect", tmp_path / "m", "--plan").out


def test_bench_reports_each_shape_and_step(cli, embedder_file):
    report = json.loads(
        cli("bench", embedder_file, "--shape", "2x9", "--shape", "1x3", "--profile", "--seconds", 0, "--json").out
    )
    assert [result["shape"] for result in report["results"]] == ["2x9", "1x3"]
    assert (
        sum("attention," in step["kind"] and step["share_of_limit"] > 0 for step in report["results"][0]["steps"]) == 2
    )
    assert report["int8_limit"] > 0
    printed = cli("bench", embedder_file, "--shape", "1x5", "--profile", "--seconds", 0).out
    assert printed.index("kind of step at 1x5") < printed.index("module") < printed.index("items/s")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "either DATA"),
        (["run", "--text", "a", "--top-k", "3"], "unknown option"),
        (["run", "absent.jsonl"], "found no data"),
        (["run", "--text", "a", "-o", "vectors.xlsx"], "cannot write .xlsx"),
        (["bench", "--shape", "big"], "batch x tokens"),
        (["bench", "--shape", "1x999"], "at most"),
        (["inspect", "--module", "decoder"], "unknown module"),
    ],
)
def test_a_users_error_is_one_message_and_status_2(cli, embedder_file, arguments, message):
    captured = cli(arguments[0], embedder_file, *arguments[1:], status=2)
    assert captured.out == "" and captured.err.count("\n") == 1 and message in captured.err


def test_the_real_process_has_no_traceback(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "octavo", "inspect", tmp_path / "absent"], capture_output=True, text=True
    )
    assert done.returncode == 2 and done.stderr.startswith("error: there is no file")
