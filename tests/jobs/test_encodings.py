import json

import pytest
import typer
from checks import from_lines

import octavo
from octavo.cli import app
from octavo.data.files import Data, without_faults

# The second byte of 表 in Shift-JIS is a backslash, and that of 東 in GBK a bar.
TEXTS = {
    "shift_jis": ["良い映画", "表"],
    "gbk": ["好电影", "東"],
    "cp1251": ["хороший фильм", "да"],
    "latin-1": ["Ã©", "Ã¨"],
    "utf-16-be": ["映画", "é"],
    "utf-8": ["café", "🙂"],
}


def texts_in(data):
    return [row.fields["text"] for row in without_faults(data.rows())]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", TEXTS)
def test_a_named_encoding_reads_every_format_with_no_guess(tmp_path, encoding):
    texts = TEXTS[encoding]
    contents = {
        "a.csv": "id,text\r\n" + "".join(f"1,{text}\r\n" for text in texts),
        "b.json": json.dumps(texts, ensure_ascii=False),
        "c.txt": "\n".join(texts),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content.encode(encoding))
    assert texts_in(octavo.data_file(tmp_path, encoding=encoding)) == texts * 3


@pytest.mark.parametrize("encoding", ["utf-8", "shift_jis"])
def test_bytes_outside_the_named_encoding_are_a_bad_row(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(b"a\ncaf\xe9\nb\n")
    first, bad, last = Data.find(tmp_path, encoding=encoding).rows()
    assert (first.fields, last.fields) == ({"text": "a"}, {"text": "b"}) and "--encoding" in bad.fault


@pytest.mark.parametrize("encoding", ["klingon", "base64", "", 5])
def test_what_is_no_encoding_of_text_is_refused(tmp_path, encoding):
    with pytest.raises(octavo.OctavoError, match="unknown encoding"):
        octavo.data_file(tmp_path, encoding=encoding)


def test_the_warning_names_the_flag_that_mends_the_text(cli, embedder_file, tmp_path):
    (tmp_path / "a.csv").write_bytes("text\nфильм\n".encode("cp1251"))
    command = ["run", embedder_file, tmp_path / "a.csv", "--keep", "text"]
    assert "--encoding" in cli(*command).err
    told = cli(*command, "--encoding", "cp1251")
    assert not told.err and from_lines(told.out)[0]["text"] == "фильм"


def test_every_command_that_reads_data_takes_an_encoding():
    for command in typer.main.get_command(app).commands.values():
        names = {parameter.name for parameter in command.params}
        assert ("encoding" in names) == bool(names & {"data", "calibration"}), command.name
