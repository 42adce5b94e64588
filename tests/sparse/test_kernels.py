import json

import numpy as np
import pytest
import safetensors.numpy
import tiny
from checks import assert_same_bits, padded_tokens, plan_of
from graphs import codes, encoder, int8_linear, noise, with_inputs
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo.model import contents_of
from octavo.runtime import Engine
from octavo.storage.contents import MAIN, Contents, Entry
from octavo.storage.document import deserialize, serialize


def in_blocks(random, weight, density):
    kept = random.random((-(-len(weight) // 4), weight.shape[1])) < density
    return weight * np.repeat(kept, 4, axis=0)[: len(weight)]


def sparse_sums(rows, weight, isa, threads=2):
    """Each row spans 0 to 255 steps of 1, so its scale is 1 and the output is the integer sum."""
    builder = with_inputs(x=rows)
    result = int8_linear(builder, "x", weight.astype(np.int8), np.ones(len(weight), np.float32))
    plan = Engine(builder.graph({"y": result}), threads, isa, sparse=True).plan()
    assert any(step.kind.startswith("sparse") for step in plan.lowered.steps)
    return plan.run({"x": rows})["y"]


@given(
    st.integers(1, 200),
    st.integers(2, 300),
    st.integers(1, 140),
    st.sampled_from([0, 0.02, 0.2, 0.6, 1]),
    st.sampled_from([range(-128, 128), (-128, 127), (127,), (-128,), (64, 65)]),
    st.integers(0, 2**16),
)
def test_sums_are_exact(isa, count, depth, columns, density, weights, seed):
    random = np.random.default_rng(seed)
    rows = random.choice([0, 255, *random.integers(0, 256, 2)], (count, depth))
    rows[:, :2] = 0, 255
    rows = rows - random.integers(0, 256, (count, 1))
    weight = in_blocks(random, random.choice(weights, (columns, depth)), density)
    found = sparse_sums(rows.astype(np.float32), weight, isa, threads=1 + seed % 3)
    np.testing.assert_array_equal(found, (rows @ weight.T).astype(np.float32))


def test_the_deepest_product_is_exact(isa):
    rows = np.full((2, 65536), 255, np.float32)
    assert (sparse_sums(rows, np.full((5, 65536), -128), isa) == np.float32(-255 * 128 * 65536)).all()


@pytest.mark.parametrize("recipe", ["int8", "int8-static"])
def test_every_epilogue_has_the_dense_bits(isa, recipe):
    plans = [Engine(encoder(recipe), 3, isa, sparse).plan() for sparse in (True, False)]
    for lengths in ([1], [31], [33, 2, 16, 17], [150, 65]):
        sparse, dense = (plan.run(padded_tokens(lengths)) for plan in plans)
        for name in dense:
            assert_same_bits(sparse[name], dense[name])


@pytest.mark.parametrize(("density", "is_sparse"), [(0.2, True), (0.9, False)])
def test_lowering_picks_the_kernel_by_the_weights(isa, density, is_sparse):
    builder = with_inputs(x=noise("x", 3, 256))
    weight = in_blocks(np.random.default_rng(0), codes("w", 64, 256), density)
    result = int8_linear(builder, "x", weight, np.ones(64, np.float32))
    steps = Engine(builder.graph({"y": result}), 1, isa).plan().lowered.steps
    assert steps[-1].kind.startswith("sparse") == is_sparse


@pytest.fixture(scope="module")
def sparse_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("sparse") / "model.octavo"
    built = tiny.zero_blocks(tiny.model(hidden_size=96, intermediate_size=256), 0.85, dense=["value"])
    octavo.compile(built, tokenizer=tiny.tokenizer()).save(path)
    return path


def test_the_file_holds_only_the_blocks_that_are_not_zero(sparse_file):
    model, tensors = octavo.load(sparse_file), safetensors.numpy.load_file(sparse_file)
    name, weight = next(entry for entry in model.graph.codes.items() if "intermediate" in entry[0])
    assert 0.1 < tensors[f"constants/{name}"].size / weight.data.size < 0.2
    again = deserialize(*serialize(contents_of(model)))[0].main.graph
    assert all(np.array_equal(again.codes[name].data, own.data) for name, own in model.graph.codes.items())


@given(st.integers(1, 13), st.integers(1, 20), st.integers(0, 99))
def test_blocks_of_any_shape_come_back(rows, columns, seed):
    weight = in_blocks(np.random.default_rng(seed), codes(seed, rows, columns), 0.3)
    builder = with_inputs(x=noise("x", 1, columns))
    graph = builder.graph({"y": int8_linear(builder, "x", weight, np.ones(rows, np.float32))})
    again = deserialize(*serialize(Contents("", {}, {MAIN: Entry(graph)})))[0].main
    np.testing.assert_array_equal(again.graph.codes["codes"].data.view(np.int8), weight)


@pytest.mark.parametrize("part", ["kept/", "constants/"])
def test_blocks_that_do_not_fit_are_refused(sparse_file, part):
    document, tensors = serialize(contents_of(octavo.load(sparse_file)))
    name = next(name for name, entry in document["constants"].items() if entry["encoding"] == "blocks")
    tensors[part + name] = tensors[part + name][:, 1:]
    with pytest.raises(octavo.OctavoError, match="not of its declared shape"):
        deserialize(document, tensors)


def test_a_sparse_model_skips_padding_and_says_what_it_is(sparse_file, cli):
    model = octavo.load(sparse_file)
    assert plan_of(model).packing.skips_padding
    assert any(step.kind.startswith("sparse int8 linear 256") for step in plan_of(model).steps)
    assert 0.7 < json.loads(cli("inspect", sparse_file, "--json").out)["sparsity"] < 0.85
    assert "% sparse" in cli("inspect", sparse_file, "--layers").out
