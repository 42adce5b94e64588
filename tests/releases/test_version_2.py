"""Format version 2, pinned. Never write the files in v2 again: they stand for those that users have.

They hold what version 1 could not:

- `entries` has three entries over one pool, a chat template, scatter and the 16-bit roundings.
- `splade`, `colbert` and `siglip` have routes, sparse pooling, query expansion, skipped tokens and two towers.
- `llama` and `bart` generate, with rotated casts, a 6-bit head and a float16 cache.
- `casts` has an output for each new weight format, option of attention and coarse function.
"""

import pickle

import pytest
from releases.fixtures import CHECKS, V2, path_of

import octavo


@pytest.mark.parametrize("name", sorted(path.stem for path in V2.glob("*.octavo")))
def test_a_model_of_version_2_opens_whole_and_gives_its_bits(name, isa, monkeypatch, tmp_path):
    monkeypatch.setenv("OCTAVO_ISA", isa)
    model = octavo.load(path_of(name))
    model.save(tmp_path / "again.octavo")
    for same in (model, octavo.load(tmp_path / "again.octavo")):
        CHECKS[name](same, name)


def test_the_pickles_of_version_2_open_whole():
    model, recipe, format = pickle.loads((V2 / "objects.pickle").read_bytes())
    assert recipe == octavo.Recipe("int8", [octavo.Rule(family="linear", weight="mxfp4")])
    assert format == octavo.Format.parse("mxfp4")
    CHECKS["entries"](model, "entries")


def test_a_recipe_of_version_2_opens_whole():
    rules = [
        octavo.Rule(family="linear", module="*.mlp.*", weight="nf4", rotate=False),
        octavo.Rule(family="linear", module="*.q_proj", weight="nvfp4"),
        octavo.Rule(family="gelu", coarse=False),
    ]
    assert octavo.Recipe.load(V2 / "recipe.yaml") == octavo.Recipe("int4", rules)
