"""Files that ask for too much, name a path outside their folder, or try to run code."""

import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from onnx import TensorProto, helper, numpy_helper

import octavo
from octavo.model import contents_of
from octavo.storage import model_file
from octavo.storage.document import serialize
from octavo.support import limits


def loaded_after(model, tmp_path, change):
    document, tensors = serialize(contents_of(model))
    document, tokenizer = json.loads(json.dumps(document)), json.loads(tensors["tokenizer.json"].tobytes())
    change(document["entries"]["main"]["graph"], tokenizer)
    tensors["tokenizer.json"] = np.frombuffer(json.dumps(tokenizer).encode(), np.uint8)
    envelope = {"version": 2, "checksum": model_file.checksum(document, tensors), "model": document}
    safetensors.numpy.save_file(tensors, tmp_path / "m.octavo", {"octavo": json.dumps(envelope)})
    return octavo.load(tmp_path / "m.octavo")


def with_range(length):
    node = {"name": "added", "op": "range", "inputs": [], "attrs": {"start": 0, "length": length, "step": 1}}
    return lambda model, _: (model["nodes"].append(node), model["outputs"].update(added="added"))


DOUBLING = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, _: model["nodes"].extend([{}] * limits.NODES), "more than 100,000 nodes"),
        (with_range(2**41), "more than 1,099,511,627,776 elements"),
        (with_range(2**39), "out of memory"),
        (with_range("*".join(f"({a}+{a}{a})" for a in "abcdefghijklmnopqrstuvwxyz")), "more than 1,000 characters"),
        (with_range("-" * 990 + "("), "not a size expression"),
        (with_range("__import__('os').getpid()"), "not a size expression"),
        (lambda model, _: model["inputs"]["input_ids"]["type"].update(shape=[1] * 9), "more than 8 axes"),
        (
            lambda _, tokenizer: tokenizer.update(normalizer={"type": "Sequence", "normalizers": [DOUBLING] * 60}),
            "characters for one",
        ),
        (lambda _, tokenizer: tokenizer["post_processor"].update(special_tokens={}), "tokenizer"),
    ],
)
def test_a_model_file_past_a_limit(embedder, tmp_path, change, message):
    with pytest.raises(octavo.OctavoError, match=message):
        model = loaded_after(embedder, tmp_path, change)
        model.predict(["a"]), model.run({"input_ids": [[1]]})


def test_a_tokenizers_own_padding_is_not_obeyed(embedder, tmp_path):
    padding = {"strategy": {"Fixed": 2**40}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "a"}
    model = loaded_after(embedder, tmp_path, lambda _, tokenizer: tokenizer.update(padding=padding))
    assert (model.predict(["a"])[0] == embedder.predict(["a"])[0]).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "more than 1,000,000 values",
        ),
        ("rules: &a [*a]", "more than 1,000,000 values"),
        ("[" * 65 + "]" * 65, "more than 64 levels"),
        ("#" * (limits.YAML_BYTES + 1), "bytes"),
        ("rules: [" + "{keep_float: true}, " * 10_001 + "]", "more than 10,000 rules"),
        ("base: !!python/object/apply:os.getpid []", "could not determine a constructor"),
    ],
    ids=range(6),
)
def test_a_recipe_past_a_limit(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.Recipe.load(tmp_path / "recipe.yaml")


def onnx_file(path, nodes, **constants):
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 1])] for name in "xy"]
    stored = [
        own if isinstance(own, TensorProto) else numpy_helper.from_array(np.asarray(own), name)
        for name, own in constants.items()
    ]
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "g", *ends, stored), opset_imports=[helper.make_opsetid("", 18)]),
        path,
    )
    return path


ADD = helper.make_node("Add", ["x", "c40"], ["y"])


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ([*(helper.make_node("Concat", [f"c{n}"] * 2, [f"c{n + 1}"], axis=0) for n in range(40)), ADD], {"c0": [True]}),
        (
            [helper.make_node("Range", ["a", "b", "s"], ["c40"]), ADD],
            {"a": np.float32(0), "b": np.float32(1e11), "s": np.float32(1)},
        ),
        (
            [helper.make_node("Range", ["a", "b", "s"], ["r"]), helper.make_node("Reshape", ["x", "r"], ["y"])],
            {"a": 0, "b": 2**36, "s": 1},
        ),
    ],
)
def test_a_small_onnx_file_cannot_have_a_huge_constant_worked_out(tmp_path, nodes, constants):
    with pytest.raises(octavo.OctavoError, match="constants that it computes"):
        octavo.compile(onnx_file(tmp_path / "m.onnx", nodes, **constants))


@pytest.mark.parametrize("location", ["data", "../data", "{folder}/data", "link"])
def test_onnx_data_must_lie_in_the_models_folder(tmp_path, location):
    (tmp_path / "model").mkdir()
    for folder in (tmp_path, tmp_path / "model"):
        (folder / "data").write_bytes(np.float32(7).tobytes())
    (tmp_path / "model/link").symlink_to(tmp_path / "data")
    tensor = TensorProto(name="c40", data_type=TensorProto.FLOAT, dims=[1], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location.format(folder=tmp_path))
    path = onnx_file(tmp_path / "model/m.onnx", [ADD], c40=tensor)
    if location == "data":
        assert octavo.compile(path).run({"x": [[1]]})["y"] == 8
    else:
        with pytest.raises(octavo.OctavoError, match="cannot be read"):
            octavo.compile(path)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def edited(text, old, new):
    assert old.encode() in text
    return text.replace(old.encode(), new.encode(), 1)


@pytest.mark.parametrize(
    ("member", "change"),
    [
        ("sample_inputs/model.pt", lambda _, mark: pickle.dumps(MakesFolder(mark), 2)),
        ("weights_config.json", lambda text, _: edited(text, '"use_pickle": false', '"use_pickle": true')),
        (
            "models/model.json",
            lambda text, mark: edited(text, '"expr_str": "', f"\"expr_str\": \"__import__('os').mkdir('{mark}') or "),
        ),
        ("models/model.json", lambda text, _: edited(text, "torch.ops.aten.linear.default", "torch.os.mkdir")),
        ("models/model.json", lambda text, _: edited(text, '"name": "linear"', '"name": "a = print(); b"')),
    ],
)
def test_a_pt2_file_that_could_run_code_needs_trust(tmp_path, member, change):
    sizes = [{0: torch.export.Dim("batch")}]
    torch.export.save(
        torch.export.export(torch.nn.Linear(4, 4), (torch.ones(2, 4),), dynamic_shapes=sizes), tmp_path / "good.pt2"
    )
    with zipfile.ZipFile(tmp_path / "good.pt2") as good, zipfile.ZipFile(tmp_path / "bad.pt2", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, change(good.read(name), tmp_path / "ran") if name.endswith(member) else good.read(name))
    assert octavo.compile(tmp_path / "good.pt2").run((np.ones((3, 4)),))
    with pytest.raises(octavo.OctavoError, match=r"could run code.*trust_remote_code"):
        octavo.compile(tmp_path / "bad.pt2")
    assert not (tmp_path / "ran").exists()


def test_an_ordinary_pt2_file_with_unusual_names_needs_no_trust(tmp_path):
    class Heads(torch.nn.ModuleDict):
        def forward(self, x):
            with torch.no_grad():
                frozen = self["größe"](x)
            return {"head/class scores": self["my task"](frozen)}

    module, x = Heads({name: torch.nn.Linear(4, 4) for name in ("größe", "my task")}), torch.randn(2, 4)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "m.pt2")
    found = octavo.compile(tmp_path / "m.pt2", recipe="float").run((x,))
    np.testing.assert_allclose(found["head/class scores"], module(x)["head/class scores"].detach(), atol=1e-5)


def test_a_tokenizer_may_replace_many_characters_one_for_one(embedder, tmp_path):
    steps = [{"type": "Replace", "pattern": {"String": chr(0x660 + n)}, "content": "a"} for n in range(40)]
    model = loaded_after(
        embedder, tmp_path, lambda _, own: own.update(normalizer={"type": "Sequence", "normalizers": steps})
    )
    assert (model.predict([chr(0x661)])[0] == embedder.predict(["a"])[0]).all()


def updated(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda modules: modules[1].update(path="../base"), "outside its folder"),
        ("tokenizer_config.json", lambda own: own.update(vocab="../vocab.txt"), "outside its folder"),
        (
            "tokenizer_config.json",
            lambda own: own.update(fast_tokenizer_files=["../tokenizer.4.0.json"]),
            "outside its folder",
        ),
        (
            "config.json",
            lambda own: own.update(transformers_weights="../model.safetensors"),
            "inside the model directory",
        ),
        ("config.json", lambda own: own.update(_attn_implementation="someone/kernel"), "trust_remote_code"),
        (
            "config.json",
            lambda own: own.update(model_type="own", auto_map={"AutoConfig": "own.Config"}),
            "trust_remote_code",
        ),
    ],
)
def test_a_model_folder_names_no_outside_path_and_no_code(folders, tmp_path, file, change, message):
    folder = shutil.copytree(folders.folder("embedder"), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    updated(folder / file, change)
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.compile(folder)
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_run_no_code(folders, tmp_path):
    folder = shutil.copytree(folders.folder("base"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"weight": MakesFolder(tmp_path / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(octavo.OctavoError, match="cannot load the weights"):
        octavo.compile(folder)
    assert not (tmp_path / "ran").exists()
