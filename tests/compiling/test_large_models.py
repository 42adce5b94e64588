"""Compiling in bounded memory: lazy weights and stages, on small models that are made to count as large."""

import os
import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers
from checks import assert_same_bits, padded_tokens
from graphs import noise
from hypothesis import given
from hypothesis import strategies as st

import octavo
from octavo.compiler.pipeline import Source
from octavo.interop import imported
from octavo.interop.imported import SourceOptions
from octavo.interop.pytorch.importer.lazy_tensor import LazyTensor, as_constant
from octavo.interop.sources import import_source
from octavo.quantization import stages
from octavo.quantization.quantize import quantize
from octavo.runtime import Engine
from octavo.support import lazy_array, spool

TOKENS = padded_tokens([30, 11])
WIDE = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 256, "initializer_range": 0.03}
MATRIX_BYTES = 4 * 256 * 256


def count_as_large(monkeypatch):
    monkeypatch.setattr(imported, "_MOST_COPIED_WEIGHTS", 0)
    monkeypatch.setattr(stages, "STAGE_BYTES", 4 * MATRIX_BYTES)
    monkeypatch.setattr(spool, "_MOST_HELD_BYTES", 1000)


def saved(folder, head, family, dtype, **sizes):
    tiny.model(head, family, vocab_size=300, **WIDE, **sizes).to(dtype).save_pretrained(folder, max_shard_size="500KB")
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), "ForCausalLM", "Llama", torch.bfloat16, tie_word_embeddings=True)


@given(st.integers(1, 9), st.slices(9), st.lists(st.integers(0, 8), max_size=6))
def test_a_lazy_matrix_gives_what_an_array_does(slab_rows, rows, picked):
    values, picked = noise(0, 9, 5), np.array(picked, np.int64)
    lazy = lazy_array.lazy_matrix(values.shape, values.__getitem__)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy_array, "SLAB_VALUES", 5 * slab_rows)
        for use in (lambda x: x[rows], lambda x: x[picked], lambda x: 2 * x.T, lambda x: x - x[:, :1], np.abs):
            assert_same_bits(use(lazy), use(values))
        for matrix in (lazy, values):
            assert_same_bits(lazy_array.loaded(lazy_array.by_rows(matrix, np.fliplr)), np.fliplr(values))


@pytest.mark.parametrize("write", [lambda weight: weight.detach().mul_(2), lambda weight: weight[1].zero_()])
def test_a_write_to_a_lazy_tensor_is_kept_and_spares_its_source(write):
    values = noise(0, 3, 4)
    lazy, plain = LazyTensor.of(lazy_array.lazy_matrix(values.shape, values.__getitem__)), torch.tensor(values)
    with torch.no_grad():
        write(lazy), write(plain)
    assert_same_bits((lazy + 0).numpy(), plain.numpy())
    assert_same_bits(np.asarray(as_constant(lazy)), plain.numpy())
    assert_same_bits(values, noise(0, 3, 4))


@pytest.mark.parametrize(
    ("head", "family", "dtype"), [("LMHeadModel", "GPT2", torch.float16), ("Model", "Bert", torch.float32)]
)
def test_a_large_model_gets_the_bits_of_a_small_one_and_keeps_nothing_of_its_files(
    head, family, dtype, tmp_path, monkeypatch
):
    folder = saved(tmp_path / "model", head, family, dtype, num_hidden_layers=1)
    small = octavo.compile(folder)
    count_as_large(monkeypatch)
    large = octavo.compile(folder)
    shutil.rmtree(folder)
    for name, expected in small.run(TOKENS).items():
        assert_same_bits(large.run(TOKENS)[name], expected)


def test_weights_stay_in_the_checkpoint_and_are_held_a_stage_at_a_time(llama, monkeypatch):
    count_as_large(monkeypatch)
    source = Source.of(import_source(llama, None, SourceOptions(), lazily=True))
    matrices = [weight for weight in source.imported.reference.module.parameters() if weight.ndim == 2]
    assert len(matrices) == 15 and all(isinstance(weight, LazyTensor) for weight in matrices)
    exact = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    with torch.no_grad():
        expected = exact(**{name: torch.from_numpy(array) for name, array in TOKENS.items()}).logits
    assert_same_bits(source.imported.reference(TOKENS)["logits"], expected.numpy())

    held = []

    def prepare(part):
        held.append(sum(part.stored[layer.weight].nbytes for layer in part.nodes_of("linear")))
        return Engine(part).plan().run

    done = quantize(source.graph, octavo.Recipe(), source.samples(None).for_calibration(), prepare)
    assert len(held) > 3 and max(held) <= 4 * MATRIX_BYTES and not done.graph.is_lazy

    file = next(name for name in sorted(os.listdir(llama)) if name.endswith(".safetensors"))
    os.utime(os.path.join(llama, file), (0, 0))
    with pytest.raises(octavo.OctavoError, match="changed while it was being compiled"):
        source.graph.loaded()


def test_a_modules_later_changes_do_not_reach_its_model(monkeypatch):
    count_as_large(monkeypatch)
    layer, x = torch.nn.Linear(256, 256).eval(), noise(0, 3, 256)
    model = octavo.compile(layer, (x,), recipe="float")
    expected = layer(torch.from_numpy(x)).detach().numpy()
    layer.weight.data.zero_()
    np.testing.assert_allclose(model.run((x,))["output"], expected, atol=1e-5)
    assert model.graph.constants["weight"].any()


def test_a_pipe_sees_each_stage(folders, cli, tmp_path):
    lines = cli("compile", folders.folder("classifier"), "-o", tmp_path / "m.octavo").err.splitlines()
    assert lines[0].startswith("progress: Capturing the model (step 1 of") and "Quantizing" in lines[2]
