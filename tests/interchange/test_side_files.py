"""An export replaces or removes only those files beside it that are just as an earlier export wrote them."""

import pytest

from octavo.interop.huggingface.side_files import write_beside
from octavo.model import entry_of


@pytest.fixture
def write(folders, tmp_path):
    def write(kind):
        model = folders.compiled(kind or "classifier", "int8")
        return " ".join(write_beside(tmp_path, model.graph, entry_of(model).settings if kind else None))

    return write


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_an_earlier_exports_files_make_way_with_a_note(write, tmp_path):
    assert write("embedder") == write("embedder") == ""
    notes = write("classifier")
    assert "Replaced an earlier export's config.json" in notes
    assert "Removed an earlier export's modules.json" in notes
    assert "fair" in contents(tmp_path)["config.json"]
    assert "Removed" in write(None)
    assert contents(tmp_path) == {}


def test_files_that_were_edited_or_added_stay(write, tmp_path):
    write("classifier")
    own = {"config.json": '{"edited": true}', "modules.json": "[]"}
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    for kind in ("embedder", "classifier", None):
        assert "Left alone" in write(kind)
        assert contents(tmp_path).items() >= own.items()
    assert contents(tmp_path) == own


def test_another_models_folder_gets_nothing(write, tmp_path):
    (tmp_path / "tokenizer.json").write_text("theirs")
    assert "exists already" in write("classifier")
    assert contents(tmp_path) == {"tokenizer.json": "theirs"}
