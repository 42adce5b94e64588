import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo import DataWarning, OctavoError
from octavo.data.files import Data, Wanted, json_rows, without_faults

pytestmark = pytest.mark.filterwarnings("ignore::octavo.DataWarning")

TEXT, PAIR = Wanted(("text",), 1), Wanted(("question", "context"), 2)
TEXTS = ["Café, s’il vous plaît", "007", 'She said "no"', "NA"]
JSON_LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CSV = 'text,label\n"Café, s’il vous plaît",1\n007,0\n"She said ""no""",1\nNA,0\n'
FILES = {
    "plain.jsonl": JSON_LINES.encode(),
    "windows.jsonl": ("\n" + JSON_LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in JSON_LINES.splitlines(keepends=True)),
    "zipped.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "array.json": json.dumps(TEXTS, indent=2).encode(),
    "objects.json": "".join(json.dumps({"Text": text}, indent=2) + "\n" for text in TEXTS).encode(),
    "no suffix": JSON_LINES.encode(),
    "lines.txt": "\r\n".join(TEXTS).encode("utf-16"),
    "plain.csv": CSV.encode(),
    "excel.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "old mac.csv": CSV.replace("\n", "\r").encode(),
    "unmarked.csv": CSV.encode("utf-16-le"),
    "titled.CSV": ("Reviews\n\n" + CSV.replace("text,label", " Text ,LABEL") + ",\n").encode("utf-8-sig"),
    "title like a header.csv": ("Text\n" + CSV).encode(),
    "other names.csv": ("Reviews,\n" + CSV.replace("text,label", "Review,Stars")).encode(),
    "semicolons.csv": 'sep=;\ntext;label\nCafé, s’il vous plaît;1\n007;0\n"She said ""no""";1\nNA;0\n'.encode(),
    "spaced.csv": 'id, text\n1, "Café, s’il vous plaît"\n2, 007\n3, "She said ""no"""\n4, NA\n'.encode(),
    "excel unicode.txt": CSV.replace(",1", "\t1").replace(",0", "\t0").replace(",label", "\tlabel").encode("utf-16"),
    "padded title.csv": ("Text,\n" + CSV).encode(),
    "title with a comma.csv": ("Reviews, March\n" + CSV.replace("text,label", "review,stars")).encode(),
    "wrapped heading.csv": ("Survey\n" + CSV.replace("label", '"2023\n(1-5)"')).encode(),
    "one column.csv": ("text\n" + "\n\n".join(TEXTS)).encode(),
    "lone header.txt": ("text\n" + "\n".join(TEXTS)).encode(),
    "table with an id": b"id,review\n" + "".join(f"1,{line[:-2]}\n" for line in CSV.splitlines()[1:]).encode(),
    "table of other names": CSV.replace("text,label", "Review Body,Stars").encode(),
    "titled table": ("Reviews of May\n\n" + CSV).encode(),
    "spaced table": 'id, body\n1, "Café, s’il vous plaît"\n2, 007\n3, "She said ""no"""\n4, NA\n'.encode(),
    "unquoted.tsv": ("text\tlabel\n" + "".join(f"{text}\t1\n" for text in TEXTS)).encode(),
}


def texts_in(path, *columns):
    return [row.fields["text"] for row in without_faults(Data.find(path, columns).rows(TEXT))]


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert texts_in(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("excel.csv", "read as Windows-1252"),
        ("titled.CSV", "'Reviews' above it"),
        ("lone header.txt", "taken as a header"),
        ("other names.csv", "'review' is used"),
    ],
)
def test_each_guess_is_told(tmp_path, name, message):
    (tmp_path / name).write_bytes(FILES[name])
    with pytest.warns(DataWarning, match=message):
        texts_in(tmp_path / name)


@given(
    st.lists(st.text(st.sampled_from('ab ,;\t"\n\ré€'), max_size=8), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_pythons_csv_writes_reads_back(tmp_path_factory, texts, delimiter, encoding):
    written, path = io.StringIO(), tmp_path_factory.mktemp("csv") / "a.csv"
    csv.writer(written, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    path.write_bytes(written.getvalue().encode(encoding))
    assert texts_in(path) == texts


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_read_in_pieces(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(json_rows, "_PIECE", 7)
    rows = [{"text": "é], {" * index, "id": 10**index} for index in range(20)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=indent, ensure_ascii=False), "utf-8")
    assert [row.fields for row in Data.find(tmp_path).rows()] == rows


def test_quotes_keep_their_meaning(tmp_path):
    (tmp_path / "a.csv").write_text('text\n"two\nlines"\n""\n')
    (tmp_path / "b.tsv").write_text('text\tlabel\n"an open quote\t1\n"a ""quoted"" cell"\t0\n')
    (tmp_path / "c.tsv").write_text('id\ttext\n1\t"two\nlines"\n2\t"open\n3\tclosed"\n')
    with pytest.warns(DataWarning, match="line 4: quotes join 2 lines"):
        assert texts_in(tmp_path / "c.tsv") == ["two\nlines", "open\n3\tclosed"]
    assert texts_in(tmp_path)[:4] == ["two\nlines", "", '"an open quote', 'a "quoted" cell']


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Well, it is 27", "Good morning, all"],
        ["Nice image, text", "Bad image, 2"],
        ["red,green", "blue,yellow"],
        ["你好,世界", "好的,谢谢"],
        ["yes,sir", "a good film", "a bad one, I think"],
        ["score", "", "goal"],
        ['"an open quote, text', "x" * 200_000],
    ],
)
def test_lines_with_commas_are_not_a_table(tmp_path, lines):
    (tmp_path / "a.txt").write_text("\n".join(lines), "utf-8")
    assert texts_in(tmp_path) == lines


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("middle", ["2,bad film", "2,bad, bad film", "\n2,bad film"])
def test_stray_quotes_that_join_rows_are_told(tmp_path, delimiter, middle):
    rows = f'1,"great film\n{middle}\n3,it is 27"\n'
    (tmp_path / "a.csv").write_text(f"id,text\n{rows * 9}".replace(",", delimiter))
    with pytest.warns(DataWarning, match="quotes join") as told:
        assert len(texts_in(tmp_path)) == 9
    assert len(told) == 5


@pytest.mark.filterwarnings("error")
def test_a_cell_of_several_lines_of_prose_is_not_doubted(tmp_path):
    (tmp_path / "a.csv").write_text('id,text\n1,"Dear sir, hello\nthanks, bye"\n')
    assert texts_in(tmp_path) == ["Dear sir, hello\nthanks, bye"]


def test_what_is_not_read_from_a_folder_is_listed(tmp_path):
    for name in ("in/a.jsonl", "in/b.jsonl.bz2", "in/x/y/c.xlsx", "in/x/y/d.jsonl", "in/_SUCCESS", "other/e.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(name))
    (tmp_path / "in/more").symlink_to(tmp_path / "other")
    with pytest.warns(DataWarning, match=r": b.jsonl.bz2, more \(a link to a folder\), x.y.c.xlsx\. "):
        assert texts_in(tmp_path / "in") == ["in/a.jsonl", "in/x/y/d.jsonl"]
    with pytest.warns(DataWarning, match=r"x \(a folder\)"):
        assert texts_in(tmp_path / "in/[ax]*") == ["in/a.jsonl"]
    assert texts_in(tmp_path / "in/**/d.jsonl") == ["in/x/y/d.jsonl"]
    (tmp_path / "in/x/y/d.jsonl").unlink()
    with pytest.raises(OctavoError, match=r"found no data .* only y.c.xlsx"):
        texts_in(tmp_path / "in/x")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("data", [[{"text": "a"}, {"text": "b"}], ["a", "b"], {"train": [{"body": "a"}]}])
def test_the_name_of_a_document_is_not_its_text(tmp_path, data, indent):
    (tmp_path / "a.json").write_text(json.dumps({"name": "reviews", "data": data}, indent=indent))
    with pytest.raises(OctavoError, match="nested in 'data'"):
        texts_in(tmp_path)
    assert texts_in(tmp_path, "name") == ["reviews"]


def test_rows_with_lists_still_give_their_only_text(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"review": "good", "topics": ["film"]}\n' * 2)
    assert texts_in(tmp_path) == ["good", "good"]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_name_for_two_columns_is_an_error_only_when_it_is_used(tmp_path, suffix):
    path, names, values = tmp_path / f"a{suffix}", ["id", "id", "Key", "KEY", "body", "body", "text"], "1234abc"
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table([[value] for value in values], names), path)
    elif suffix == ".csv":
        path.write_text(f"{','.join(names)}\n{','.join(values)}\n")
    else:
        path.write_text("{" + ",".join(f'"{name}":"{value}"' for name, value in zip(names, values, strict=True)) + "}")
    (row,) = Data.find(path, kept=["Key"]).rows(TEXT)
    assert (row.fields["text"], row.get("Key")) == ("c", "3")
    for choices, kept in (([], ["id"]), ([], ["ID"]), ([], ["key"]), (["body"], [])):
        with pytest.raises(OctavoError, match="twice"):
            list(Data.find(path, choices, kept).rows(TEXT))


def test_one_column_does_not_fill_both_texts(tmp_path):
    (tmp_path / "a.csv").write_text("text_pair,score\ngood,1\n")
    either = Wanted(("text", "text_pair"), 1)
    with pytest.raises(OctavoError, match="no column 'text'"):
        list(Data.find(tmp_path).rows(either))
    (row,) = Data.find(tmp_path, ["text_pair"]).rows(either)
    assert row.fields == {"text": "good", "score": "1"} and row.get("text_pair") == "good"


def test_shards_are_read_in_name_order(tmp_path):
    (tmp_path / "year=2").mkdir()
    for other in ("_metadata.json", "README.txt"):
        (tmp_path / other).write_text("{}")
    for name, texts in (("year=2/b", TEXTS[2:]), ("a10", TEXTS[1:2]), ("a9", TEXTS[:1])):
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / f"{name}.parquet")
    assert texts_in(tmp_path) == TEXTS and texts_in(tmp_path / "*.parquet") == TEXTS[:2]


def test_a_row_that_holds_a_fields_name_is_not_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("id,message,type\nm1,see this,image\nm2,hello,text\nm3,bye,text\n")
    assert texts_in(tmp_path, "message") == ["see this", "hello", "bye"]
    with pytest.raises(OctavoError, match="ambiguous"):
        texts_in(tmp_path)


def test_windows_text_that_is_utf8_by_chance_is_unchanged(tmp_path):
    texts = ["Viel Spaß…", "schön", "NESTLÉ®", "für", "été"]
    (tmp_path / "a.txt").write_bytes("\n".join(texts).encode("cp1252"))
    assert texts_in(tmp_path) == texts


def test_columns_are_picked_by_name_and_never_between_two(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("Export of May\nID,Title,Main Body,text2\na1,hello,world,3\n")
    assert texts_in(path, "main body") == texts_in(path, "text=Main Body") == ["world"]
    (row,) = Data.find(path, ["context=title", "main_body"]).rows(PAIR)
    assert (row.fields["question"], row.fields["context"]) == ("world", "hello")
    with pytest.raises(OctavoError, match=r"ambiguous: 'title' or 'main_body'.*--column"):
        texts_in(path)
    with pytest.raises(OctavoError, match="Did you mean 'title'"):
        texts_in(path, "titel")
    with pytest.raises(OctavoError, match="one too many"):
        texts_in(path, "title", "id")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'"a"\n{"text": \n"b"\n', "not valid JSON"),
        ("a.jsonl", b'"a"\n["x", "y"]\n"b"\n', "must be an object or a text"),
        ("a.json", b'["a", 42, "b"]', "it is 42"),
        ("a.txt", "é\n".encode() + "café\nb".encode("cp1252"), "are not text"),
        ("a.txt", b"a\n\x81\nb", "are not text"),
        ("a.jsonl", b'"a"\n{"text": "x", "text": "y"}\n"b"\n', "'text' twice"),
        ("a.csv", b"text,label\na,1\none, two,1\nb,1\n", "3 cells"),
        ("a.csv", b'text,label\na,1\n"one" two,1\nb,1\n', "has a quote"),
    ],
)
def test_a_bad_row_keeps_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    first, bad, last = Data.find(tmp_path).rows(TEXT)
    assert not first.fault and last.fields["text"] == "b"
    assert message in bad.fault and bad.where.endswith(" 3" if name == "a.csv" else " 2")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[\n"a",\n"b"\n"c"]', "line 4 is not valid JSON"),
        ("a.json", b'["a", {"text": "b', "line 1 is not valid JSON"),
        ("a.csv", b'text,label\n"open,1\nb,0\n', "line 2: it has a quote"),
        ("a.csv", b"good film,1\n", "needs a header row"),
        ("a.csv", b"text,Text\na,b\n", "twice"),
        ("a.tsv", b"id,text\n1,a\n", "not by tabs"),
        ("a.txt", "abc".encode("utf-16")[:-1], "not valid UTF-16"),
        ("a.txt.gz", gzip.compress(b"a\n" * 99)[:-9], "cannot read"),
        ("a.xlsx", b"PK", "Save it as"),
        ("a.parquet", b"no", "not a readable Parquet file"),
    ],
)
def test_what_cannot_be_read_on_from_is_an_error(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(OctavoError, match=message):
        list(Data.find(tmp_path / name).rows(TEXT))
