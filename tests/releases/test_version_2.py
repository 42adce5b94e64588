"""Format version 2, pinned. Never write the files in v2 again: they stand for those that users have.

They hold what version 1 could not: three entries over one pool, a chat template, scatter and the 16-bit roundings,
and routes, query expansion, skipped tokens, sparse pooling and two towers, and models that generate.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from releases.fixtures import as_json

import octavo
from octavo.model import entry_of

V2 = Path(__file__).parent / "v2"


def test_a_model_and_a_pickle_of_version_2_give_their_bits(isa, monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", isa)
    recorded = json.loads((V2 / "outputs.json").read_text())
    unpickled, recipe, format = pickle.loads((V2 / "objects.pickle").read_bytes())
    assert recipe == octavo.Recipe("int8", [octavo.Rule(family="linear", weight="mxfp4")])
    assert format == octavo.Format.parse("mxfp4")
    for model in (octavo.load(V2 / "entries.octavo"), unpickled):
        found = {name: entry_of(model, name).predictor.predict(recorded["items"], {}) for name in ("main", "short")}
        found["scatter"] = entry_of(model, "scatter").plan.run((np.float32(recorded["x"]),))
        assert as_json(found) == recorded["results"]


@pytest.mark.parametrize("name", ["splade", "colbert", "siglip"])
def test_a_model_for_search_gives_its_bits_on_each_route(name, isa, monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", isa)
    model, recorded = octavo.load(V2 / f"{name}.octavo"), json.loads((V2 / "search.json").read_text())[name]
    found = {route: model.predict(recorded["items"], route=route) for route in ("query", "document")}
    assert as_json(found) == recorded["results"]


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_a_model_that_generates_gives_its_words(name, isa, monkeypatch):
    monkeypatch.setenv("OCTAVO_ISA", isa)
    model = octavo.load(V2 / f"{name}.octavo")
    for call in json.loads((V2 / "generated.json").read_text())[name]:
        assert model.generate(call["items"], **call["options"]) == call["results"]
