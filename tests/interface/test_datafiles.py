import json

import pyarrow
import pyarrow.parquet
import pytest

from octavo import OctavoError
from octavo.datafiles import read_rows

TEXTS = ["Café, s'il vous plaît", "007", 'She said "no"', "NA"]
JSON_LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CSV = 'text,label\n"Café, s\'il vous plaît",1\n007,0\n"She said ""no""",1\nNA,0\n'
FILES = {
    "plain.jsonl": JSON_LINES.encode(),
    "windows.jsonl": ("\n" + JSON_LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "array.json": json.dumps(TEXTS, indent=2).encode(),
    "no suffix": JSON_LINES.encode(),
    "lines.txt": "\r\n".join(TEXTS).encode("utf-16"),
    "plain.csv": CSV.encode(),
    "titled.CSV": ("Reviews\n\n" + CSV.replace("text,label", " Text ,LABEL") + ",\n").encode("utf-8-sig"),
    "semicolons.csv": 'text;label\nCafé, s\'il vous plaît;1\n007;0\n"She said ""no""";1\nNA;0\n'.encode(),
    "unquoted.tsv": ("text\tlabel\n" + "".join(f"{text}\t1\n" for text in TEXTS)).encode(),
}


def texts_in(path):
    return [row.fields["text"] for row in read_rows(path)]


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert texts_in(tmp_path / name) == TEXTS


def test_quotes_keep_their_meaning(tmp_path):
    (tmp_path / "a.csv").write_text('text\n"two\nlines"\n')
    (tmp_path / "b.tsv").write_text('text\tlabel\n"an open quote\t1\n"a ""quoted"" cell"\t0\n')
    assert texts_in(tmp_path) == ["two\nlines", '"an open quote', 'a "quoted" cell']


def test_parquet_shards_are_read_in_name_order(tmp_path):
    for name, texts in (("b", TEXTS[2:]), ("a", TEXTS[:2])):
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / f"{name}.parquet")
    assert texts_in(tmp_path) == texts_in(tmp_path / "*.parquet") == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', r"a\.jsonl, line 2 is not valid JSON"),
        ("a.jsonl", b"42\n", "line 1 is 42"),
        ("a.txt", "ok\ncafé\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", b"text,label\none, two,1\n", "line 2 has 3 cells"),
        ("a.csv", b'text,label\n"open,1\nb,0\n', "line 2 has a quote"),
        ("a.csv", b"good film,1\n", "needs a header row"),
        ("a.parquet", b"no", "not a readable Parquet file"),
    ],
)
def test_what_cannot_be_read_for_certain_names_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(OctavoError, match=message):
        texts_in(tmp_path / name)
