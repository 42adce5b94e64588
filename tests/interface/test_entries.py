"""Format version 2: named entries over one pool of constants, and the schema that holds them."""

import copy
import dataclasses
import json
import pickle

import msgspec
import numpy as np
import pytest
import safetensors.numpy
import tiny
import torch
from checks import assert_same_bits
from releases.fixtures import V1

import octavo
from octavo.graph import ir
from octavo.model import contents_of, entry_of
from octavo.runtime import engine
from octavo.storage import contents, image_settings, schema, task_settings
from octavo.storage.contents import Contents


def document_of(path):
    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["octavo"])


def joined(**models):
    """One model with an entry for each. The copies share no array, as if they had been compiled apart."""
    first = contents_of(models["main"])
    entries = {name: copy.deepcopy(contents_of(model).main) for name, model in models.items()}
    return octavo.Model(Contents(first.source, first.recipe, entries))


def test_entries_keep_their_own_graphs_settings_and_bits(tmp_path, monkeypatch):
    monkeypatch.chdir(V1)
    models = {name: octavo.load(f"{file}.octavo") for name, file in [("main", "embedder"), ("judge", "classifier")]}
    models["eyes"] = octavo.load("images.octavo")
    joined(**models).save(tmp_path / "all.octavo")
    loaded = octavo.load(tmp_path / "all.octavo")
    for model in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_same_bits(model.predict(tiny.TEXTS), models["main"].predict(tiny.TEXTS))
        assert entry_of(model, "judge").predictor.predict(tiny.TEXTS, {}) == models["judge"].predict(tiny.TEXTS)
        assert entry_of(model, "eyes").predictor.predict(["image.png"], {}) == models["eyes"].predict(["image.png"])
    with pytest.raises(octavo.OctavoError, match="unknown entry 'ears'"):
        entry_of(loaded, "ears")


def test_constants_of_one_name_and_different_values_stay_apart(tmp_path):
    torch.manual_seed(0)
    x = np.ones((2, 32), np.float32)
    first, second = (octavo.compile(torch.nn.Linear(32, 32), (x,)) for _ in range(2))
    assert first.graph.stored.keys() == second.graph.stored.keys()
    both = joined(main=first, second=second)
    both.save(tmp_path / "both.octavo")
    for model in (both, octavo.load(tmp_path / "both.octavo"), octavo.load(tmp_path / "both.octavo")):
        assert_same_bits(model.run((x,)), first.run((x,)))
        assert_same_bits(entry_of(model, "second").plan.run((x,)), second.run((x,)))


def test_equal_constants_are_stored_and_packed_once(embedder, embedder_file, tmp_path):
    joined(main=embedder, query=embedder).save(tmp_path / "two.octavo")
    one, two = (safetensors.numpy.load_file(path) for path in (embedder_file, tmp_path / "two.octavo"))
    assert sum(array.nbytes for array in two.values()) <= sum(array.nbytes for array in one.values())
    model = octavo.load(tmp_path / "two.octavo")
    vectors = model.predict(tiny.TEXTS)
    packed = dict(model._store.packed)
    assert_same_bits(entry_of(model, "query").predictor.predict(tiny.TEXTS, {}), vectors)
    assert packed and model._store.packed == packed


def test_an_entry_is_lowered_on_first_use(embedder, tmp_path, monkeypatch):
    joined(main=embedder, query=embedder).save(tmp_path / "two.octavo")
    lowered, lower = [], engine.lower
    monkeypatch.setattr(engine, "lower", lambda graph, *others: lowered.append(graph) or lower(graph, *others))
    model = octavo.load(tmp_path / "two.octavo")
    assert model.inputs and model.dimension and not lowered
    model.predict(tiny.TEXTS)
    model.predict(tiny.TEXTS)
    assert len(lowered) == 1


def test_a_new_attribute_with_a_default_breaks_no_file_either_way(monkeypatch, tmp_path):
    expected = octavo.load(V1 / "embedder.octavo").predict(tiny.TEXTS)
    op = ir.OPS["attention"]
    grown = dataclasses.replace(op, attributes={**op.attributes, "cap": "float"}, defaults={**op.defaults, "cap": 0.0})
    with monkeypatch.context() as later:
        later.setitem(ir.OPS, "attention", grown)
        model = octavo.load(V1 / "embedder.octavo")
        assert {node.attrs["cap"] for node in model.graph.nodes_of("attention")} == {0.0}
        model.save(tmp_path / "later.octavo")
    assert_same_bits(octavo.load(tmp_path / "later.octavo").predict(tiny.TEXTS), expected)


@pytest.mark.parametrize("path", sorted(V1.glob("*.octavo")), ids=lambda path: path.stem)
def test_version_1_migrates_with_nothing_lost(path, tmp_path):
    octavo.load(path).save(tmp_path / "new.octavo")
    old, new = document_of(path), document_of(tmp_path / "new.octavo")
    assert (old["version"], new["version"]) == (1, 2)
    ((name, entry),) = new["model"].pop("entries").items()
    graph = entry.pop("graph")
    assert name == "main" and graph.pop("constants") == {name: name for name in old["model"]["constants"]}
    for node in (*graph["nodes"], *old["model"]["nodes"]):
        if attrs := {**ir.OPS[node["op"]].defaults, **node.get("attrs", {})}:
            node["attrs"] = attrs
    assert {**new["model"], **entry, **graph} == old["model"]
    before, after = map(safetensors.numpy.load_file, (path, tmp_path / "new.octavo"))
    assert_same_bits(after, before)


@pytest.mark.parametrize(
    ("record", "kind", "derived"),
    [
        (schema.Graph, ir.Graph, {"types", "codes"}),
        (schema.Settings, task_settings.TaskSettings, set()),
        (schema.Image, image_settings.Preparation, set()),
        (schema.Chat, task_settings.ChatFormat, set()),
        (schema.Entry, contents.Entry, set()),
        *((getattr(schema, name), getattr(ir, name), set()) for name in ("Input", "Limits", "Cast", "Origin", "Node")),
    ],
)
def test_the_schema_has_a_place_for_every_field(record, kind, derived):
    stored = {field.name for field in msgspec.structs.fields(record)}
    assert stored == {field.name for field in dataclasses.fields(kind)} - derived
