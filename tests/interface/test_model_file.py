import json
import resource
import signal

import pytest
import safetensors.numpy
import tiny
from checks import assert_same_bits
from hypothesis import given, settings
from hypothesis import strategies as st

import octavo
from octavo.storage import model_file


def rewritten(source, target, change, checksum=True):
    """A copy with its JSON changed, and by default its checksum made right again."""
    tensors = safetensors.numpy.load_file(source)
    with safetensors.safe_open(source, "np") as file:
        envelope = json.loads(file.metadata()["octavo"])
    change(envelope)
    if checksum:
        envelope["checksum"] = model_file.checksum(envelope["model"], tensors)
    safetensors.numpy.save_file(tensors, target, {"octavo": json.dumps(envelope)})
    return target


def test_saving_what_was_loaded_gives_the_same_file_and_answers(embedder, embedder_file, tmp_path):
    embedder.save(tmp_path / "again.octavo")
    assert (tmp_path / "again.octavo").read_bytes() == embedder_file.read_bytes()
    again = octavo.load(tmp_path / "again.octavo")
    (tmp_path / "again.octavo").write_bytes(b"")  # a model does not need its file once it is loaded
    assert_same_bits(again.predict(tiny.TEXTS, prompt_name="query"), embedder.predict(tiny.TEXTS, prompt_name="query"))
    assert again.recipe == octavo.Recipe("int8")
    assert str(embedder_file.parent).encode() not in embedder_file.read_bytes()


@pytest.mark.parametrize("kept", [0, 5, 300, -1])
def test_a_file_that_is_cut_short_is_refused_by_name(embedder_file, tmp_path, kept):
    (tmp_path / "cut.octavo").write_bytes(embedder_file.read_bytes()[:kept])
    with pytest.raises(octavo.OctavoError, match=r"cut\.octavo is damaged"):
        octavo.load(tmp_path / "cut.octavo")


@settings(max_examples=200)
@given(st.data())
def test_any_flipped_bit_is_refused(embedder_file, data):
    content = bytearray(embedder_file.read_bytes())
    header = int.from_bytes(content[:8], "little")
    content[data.draw(st.integers(0, header) | st.integers(header, len(content) - 1))] ^= 1 << data.draw(
        st.integers(0, 7)
    )
    flipped = embedder_file.with_name("flipped.octavo")
    flipped.write_bytes(content)
    with pytest.raises(octavo.OctavoError, match=r"flipped\.octavo"):
        octavo.load(flipped)


def main_graph(envelope):
    return envelope["model"]["entries"]["main"]["graph"]


def first_node(envelope, op):
    return next(node for node in main_graph(envelope)["nodes"] if node["op"] == op)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.update(version=3), "format version 3.*Upgrade"),
        (lambda file: first_node(file, "norm").update(op="teleport"), "unknown operator 'teleport'"),
        (lambda file: first_node(file, "norm")["attrs"].update(colour=1), "unknown attribute 'colour'"),
        (lambda file: first_node(file, "attention")["attrs"].update(heads=5, key_heads=5), "do not fit 5 heads"),
        (lambda file: first_node(file, "linear").update(casts={}), "need a cast"),
        (lambda file: first_node(file, "linear")["casts"]["input"].update(format="int3:moon"), "int3:moon"),
        (lambda file: next(iter(file["model"]["constants"].values())).update(encoding="zip"), "unknown encoding 'zip'"),
        (lambda file: main_graph(file)["nodes"].reverse(), "not defined before it"),
        (lambda file: file["model"].update(plugins=[]), "unknown field `plugins`"),
        (lambda file: main_graph(file).update(plugins=[]), "unknown field `plugins`.*entries"),
        (lambda file: main_graph(file)["constants"].update(lost="nowhere"), "the constant 'nowhere' is missing"),
        (lambda file: file["model"]["entries"].update(other=file["model"]["entries"].pop("main")), "no entry named"),
        (lambda file: first_node(file, "attention")["attrs"].pop("heads"), "the attribute 'heads' is missing"),
    ],
)
def test_what_this_version_does_not_know_is_refused_by_name(embedder_file, tmp_path, change, message):
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.load(rewritten(embedder_file, tmp_path / "odd.octavo", change))


def test_other_files_are_named_for_what_they_are(folders, tmp_path):
    for path, message in (
        (tmp_path / "absent", "there is no file"),
        (tmp_path, "has no .octavo file"),
        (f"{folders.folder('base')}/model.safetensors", "not an Octavo model"),
    ):
        with pytest.raises(octavo.OctavoError, match=message):
            octavo.load(path)


def test_a_save_that_fails_midway_leaves_the_old_file_whole(embedder, tmp_path):
    target = tmp_path / "model.octavo"
    target.write_bytes(b"the old file")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(octavo.OctavoError, match=r"cannot write .*model\.octavo"):
            embedder.save(target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert target.read_bytes() == b"the old file" and list(tmp_path.iterdir()) == [target]
