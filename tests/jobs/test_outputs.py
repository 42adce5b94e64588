import csv
import datetime
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny
from checks import as_lines, assert_same_bits, from_lines

TEXTS = [f"{text} {index}" if text else "" for index, text in enumerate(tiny.TEXTS * 30)]


def read_back(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    if path.suffix in (".csv", ".tsv"):
        with path.open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))
    return json.loads(path.read_text()) if path.suffix == ".json" else from_lines(path.read_text())


def vector_in(record):
    if "embedding" in record:
        return record["embedding"]
    cells = [record[f"embedding_{index}"] for index in range(48)]
    return list(map(float, cells)) if any(cells) else None


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet"])
def test_every_format_has_the_bits_of_predict_and_bad_rows_keep_their_place(
    cli, embedder, embedder_file, tmp_path, suffix
):
    lines = as_lines({"ID": f"{index:03}", "body": text} for index, text in enumerate(TEXTS)).splitlines()
    lines[40], lines[150] = '{"ID": "040", "body": 5}', "{broken"
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    out = tmp_path / f"out{suffix}"
    logged = cli(
        "run", embedder_file, tmp_path / "in.jsonl", "--column", "body", "--keep", "id", "--on-error", "-o", out
    ).err
    assert "line 41:" in logged and "line 151:" in logged and "2 of 210" in logged
    records = read_back(out)
    assert [record["id"] or None for record in records] == [None if n == 150 else f"{n:03}" for n in range(210)]
    assert [index for index, record in enumerate(records) if record.get("error")] == [40, 150]
    expected = [None if index in (40, 150) else own.tolist() for index, own in enumerate(embedder.predict(TEXTS))]
    assert list(map(vector_in, records)) == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", out.name]


def test_npy_is_one_array_with_nan_for_a_bad_row(cli, embedder, embedder_file, folders, tmp_path):
    cli(
        "run",
        embedder_file,
        "-",
        "-o",
        tmp_path / "a.npy",
        "--dimensions",
        8,
        "--on-error",
        "null",
        stdin=as_lines([{"text": 1}, *TEXTS]),
    )
    found = np.load(tmp_path / "a.npy")
    assert np.isnan(found[0]).all()
    assert_same_bits(found[1:], embedder.predict(TEXTS, dimensions=8))
    classifier = folders.compiled_file("classifier", "float")
    assert "holds only one vector" in cli("run", classifier, "--text", "a", "-o", tmp_path / "b.npy", status=2).err


@pytest.mark.parametrize(
    ("kind", "item", "flags"),
    [
        ("classifier", {"text": "a cat"}, []),
        ("classifier", {"text": "a cat"}, ["--top-k", "all"]),
        ("reranker", {"text": "who?", "text_pair": "a cat"}, []),
        ("answerer", {"question": "who?", "context": "a cat"}, []),
        ("tagger", {"text": "a cat in lyon"}, []),
    ],
)
def test_parquet_holds_every_tasks_result(cli, folders, tmp_path, kind, item, flags):
    command = ["run", folders.compiled_file(kind, "float"), "-", *flags]
    cli(*command, "-o", tmp_path / "a.parquet", stdin=as_lines([item]))
    assert read_back(tmp_path / "a.parquet") == from_lines(cli(*command, stdin=as_lines([item])).out)


def test_parquet_keeps_types_and_has_fixed_size_vectors(cli, embedder_file, tmp_path):
    table = pyarrow.table(
        {
            "text": ["a", "b"],
            "n": pyarrow.array([None, 2**64 - 1], pyarrow.uint64()),
            "day": [datetime.date(2020, 1, 2)] * 2,
        }
    )
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    cli(
        "run", embedder_file, tmp_path / "in.parquet", "--keep", "text,n", "--keep", "day", "-o", tmp_path / "a.parquet"
    )
    found = pyarrow.parquet.read_table(tmp_path / "a.parquet")
    assert found.drop_columns("embedding").equals(table)
    assert found.schema.field("embedding").type == pyarrow.list_(pyarrow.float32(), 48)

    rows = [{"text": "", "late": None, "mixed": 1}] * 1100 + [{"text": "", "late": 0.5, "mixed": "x"}]
    told = cli("run", embedder_file, "-", "--keep", "late,mixed", "-o", tmp_path / "b.parquet", stdin=as_lines(rows))
    assert "fit no one type" in told.err
    first, *_, last = read_back(tmp_path / "b.parquet")
    assert (first["late"], first["mixed"], last["late"], last["mixed"]) == (None, "1", 0.5, "x")


def test_text_in_csv_does_not_become_a_formula(cli, embedder_file, tmp_path):
    texts = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", " =1", "-5", 'a;"=1"\nb']
    cli(
        "run",
        embedder_file,
        "-",
        "--keep",
        "text",
        "-o",
        tmp_path / "a.csv",
        stdin=as_lines({"text": text} for text in texts),
    )
    assert [record["text"] for record in read_back(tmp_path / "a.csv")] == [
        *("'" + text for text in texts[:6]),
        *texts[6:],
    ]


def test_a_kept_column_never_hides_a_result_or_is_hidden(cli, folders):
    command = ["run", folders.compiled_file("classifier", "float"), "-"]
    row = as_lines([{"text": "unused", "body": "a cat", "label": 7}])
    (record,) = from_lines(cli(*command, "--column", "body", "--keep", "label,text", stdin=row).out)
    assert record == {"input_label": 7, "text": "unused", **folders.compiled("classifier").predict(["a cat"])[0]}
    assert "Did you mean 'label'" in cli(*command, "--keep", "lable", stdin=row, status=2).err


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_no_rows_give_a_file_with_none(cli, embedder_file, tmp_path, suffix):
    cli("run", embedder_file, "-", "-o", tmp_path / f"a{suffix}")
    assert read_back(tmp_path / f"a{suffix}") == []


def test_eval_and_calibration_take_columns(cli, folders, tmp_path):
    (tmp_path / "a.csv").write_bytes("Title;Body;Stars\nx;café;0\ny;a cat;2\n".encode("utf-16"))
    model, columns = tmp_path / "m.octavo", ["--column", "body"]
    cli("compile", folders.folder("classifier"), "-o", model, "--calibration", tmp_path / "a.csv", *columns)
    report = json.loads(cli("eval", model, tmp_path / "a.csv", *columns, "--column", "label=stars", "--json").out)
    plain = as_lines([{"text": "café", "label": 0}, {"text": "a cat", "label": 2}])
    assert report == json.loads(cli("eval", model, "-", "--json", stdin=plain).out)
